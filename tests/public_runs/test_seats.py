import os
import time

import pytest
from msgspec.structs import replace

from averaging import AveragingError, SyncGradients
from averaging.protocol.wire.desk_messages import PutRecipe
from averaging.roles.caller import RefusedError
from averaging.roles.helper import Helper
from averaging.roles.observer import Observer
from averaging.transfer.download import Downloader, DownloadRequest, NoStateError
from peers import loop
from peers.admission import access
from tests.averaging.strategies.trainee import assert_one_model, finish
from tests.helpers import eventually, history_of, session_of, together, wait_for_company

pytestmark = pytest.mark.simulated


def link_for(public, seats, *options):
    (link,) = public.command("invite", "--seats", seats, *options).stdout.split()
    return link


def seat(public, link, name, key=None):
    with public.caller(link) as caller:
        return caller.take_seat(key or os.urandom(32), name)


def test_a_link_admits_its_number_of_machines_however_they_crowd_and_across_a_restart(public, tmp_path, monkeypatch):
    public.serve(keep_dir=tmp_path / "kept")
    link = link_for(public, 5)

    def try_for(key):
        try:
            return seat(public, link, " Ada ", key).certificate.name
        except RefusedError as error:
            assert "all 5 seat(s)" in str(error)

    names = dict(zip(keys := [os.urandom(32) for _ in range(8)], together(try_for, keys), strict=True))
    assert sorted(filter(None, names.values())) == ["Ada", "Ada-2", "Ada-3", "Ada-4", "Ada-5"]
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    public.serve(keep_dir=tmp_path / "kept")
    assert {key: try_for(key) for key in keys} == names
    shown = public.command("status").stdout
    assert "has given 5 of 5" in shown and "Ada was turned away: all 5 seat(s)" in shown


def test_a_machine_is_revoked_without_the_others_and_so_is_the_link(public):
    link = link_for(public, 9)
    seats = {name: seat(public, link, name) for name in ("Ada", "Bob", "Cy")}
    ada, bob, cy = team = [
        public.join("", SyncGradients(), rank, access_key=each.text) for rank, each in enumerate(seats.values())
    ]
    wait_for_company([each.handle for each in team]), finish(team, [0])
    assert history_of(ada.handle).known.progress.credit == {"Ada": 4, "Bob": 4, "Cy": 4}

    assert public.command("revoke", "cy").exit_code == 0
    assert "revoked the invitation of Cy" in eventually(lambda: session_of(cy.handle).failure)
    for name, key in [("CY", None), ("Eve", seats["Cy"].private_key)]:
        with pytest.raises(RefusedError, match="revoked"):
            seat(public, link, name, key)
    cy.handle.shutdown()

    assert "The 3 machine(s) that it has admitted stay" in public.command("revoke", link).stderr
    with pytest.raises(RefusedError, match="revoked the link"):
        seat(public, link, "Di")
    finish([ada, bob], [1]), assert_one_model([ada, bob])
    assert public.command("revoke", "--with-seats", link).exit_code == 0
    eventually(lambda: all("revoked" in session_of(each.handle).failure for each in (ada, bob)))


def test_a_seat_expires_with_its_link_and_a_newer_link_renews_it(public):
    short = link_for(public, 1, "--days", 0.001)
    first = seat(public, short, "Ada")
    time.sleep(90)
    with pytest.raises(RefusedError, match=r"the link \S+ expired"):
        seat(public, short, "Bob")
    with pytest.raises(AveragingError, match="invitation of Ada expired"):
        public.join("", SyncGradients(), access_key=first.text)
    shown = public.command("status").stdout
    assert "Expired invitations: Ada" in shown and "Ada was turned away: the invitation of Ada expired" in shown
    renewed = seat(public, link_for(public, 1), "Another name", first.private_key)
    assert renewed.certificate.name == "Ada" and not renewed.certificate.expiry()


def test_renewing_by_another_link_frees_no_seat(public):
    first, second = link_for(public, 1, "--days", 1), link_for(public, 1)
    seat(public, second, "Ada", seat(public, first, "Ada").private_key)
    for link in (first, second):
        with pytest.raises(RefusedError, match="all 1 seat"):
            seat(public, link, "Bob")


def test_two_servers_count_the_same_seats(public):
    link = link_for(public, 1)
    with Helper(
        public.swarm.add_node(network=public.swarm.internet.server()), public.prefix, public.key, keep_dir=None
    ):
        seat(public, link, "Ada"), time.sleep(1), public.server.shutdown()
        with pytest.raises(RefusedError, match="all 1 seat"):
            seat(public, link, "Bob")


def test_a_link_by_itself_gets_no_weights_and_can_give_itself_nothing(public, tmp_path):
    public.serve(keep_dir=tmp_path)
    finish([public.join("Ada", SyncGradients())], [0])
    link = link_for(public, 1)
    with pytest.raises(ValueError, match="peermean join"):
        public.join("", SyncGradients(), access_key=link)
    key = access.RunKey(link.encode(), public.prefix)
    observer = loop.run(Observer.opened(public.swarm.add_node(client_mode=True).host, public.prefix, key))
    observer.switchboard.services.append(downloader := Downloader(observer.roster))
    with pytest.raises(NoStateError):
        loop.run(downloader.fetch(DownloadRequest(lambda state: state)))
    assert [each.run.credit for each in loop.run(observer.poll()).values()] == [{"Ada": 4}]
    with public.caller(link) as caller, pytest.raises(RefusedError, match="does not allow"):
        caller._ask(caller.desks()[0], PutRecipe(bytes(32), 1, 0, b"x"))
    with pytest.raises(RefusedError, match="does not allow"):
        seat(public, public.invite("Bob"), "Eve")
    for seats in (0, 99):
        forged = replace(key.invitation, certificate=replace(key.invitation.certificate, seats=seats))
        assert not key.invitation.vouches_for(forged.certificate)
