import json
import stat
import textwrap
import time
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import averaging
from averaging import AveragingError, SyncGradients
from peers.admission import access, gatekeeper
from peers.admission.invitations import Organiser, revocation_of
from peers.errors import LinkError
from peers.roles import Role
from tests.averaging.cli.tools import invoke
from tests.averaging.strategies.trainee import Trainee, assert_one_model, finish
from tests.helpers import eventually, roster_of, session_of

pytestmark = pytest.mark.simulated

ORGANISER = Organiser("pmo1_" + "07" * 32)
INVITATION = ORGANISER.invite("run", "Ada", ["/ip4/127.0.0.1/tcp/1/p2p/x"])


def failure_of(trainee):
    return eventually(lambda: session_of(trainee.handle).failure, 30)


def test_an_invitation_supplies_the_address_and_the_name(public, tmp_path, monkeypatch):
    monkeypatch.delenv("PEERMEAN_INITIAL_PEERS", raising=False)
    path = tmp_path / "ada.invite"
    assert public.command("invite", "--name", " Ada  Lovelace ", "-o", path).exit_code == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    own = public.join("", SyncGradients(), access_key=public.key, name="Host", min_peers=2)
    ada = Trainee(1)
    options = {"run": public.prefix, "strategy": SyncGradients(), "name": "Not Ada", "min_peers": 2}
    with averaging.attach(ada.optimizer, model=ada.model, access_key=path, **options) as ada.handle:
        finish([own, ada], range(3))
        (run,) = json.loads(invoke("status", "--key-file", path, "--json").stdout)["runs"]
    assert_one_model([own, ada])
    assert [(each["name"], each["samples"]) for each in run["contributors"]] == [("Ada Lovelace", 12), ("Host", 12)]


def test_a_revoked_peer_is_told_and_stays_out_after_restarts_until_it_is_invited_again(public, tmp_path, monkeypatch):
    old, away = public.invite("Eve"), public.invite("EVE")
    with public.serve(keep_dir=tmp_path):
        ada, eve = public.join("Ada", SyncGradients()), public.join("", SyncGradients(), access_key=old)
        assert "Revoked the invitation of eve" in public.command("revoke", "eve").stderr
        assert "revoked the invitation of Eve" in failure_of(eve)
        with pytest.raises(AveragingError, match="revoked"):
            eve.train([0])
        ada.train([0])
        assert len(ada.handle.last_round) == 1
        ada.handle.shutdown()

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "a new server"))
    with public.serve(keep_dir=tmp_path):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "a machine that was away"))
        with pytest.raises(
            AveragingError, match="cannot join the run: the organiser has revoked the invitation of EVE"
        ):
            public.join("", SyncGradients(), access_key=away)
        (again := tmp_path / "eve.invite").write_text(public.command("invite", "--name", "Eve").stdout)
        assert roster_of(public.join("", SyncGradients(), access_key=again).handle).keepers()


def test_a_revocation_ends_an_invitation_from_a_clock_that_runs_ahead(public):
    with mock.patch.object(time, "time_ns", return_value=time.time_ns() + 7200 * 10**9):
        early = public.invite("Eve")
    eve = public.join("", SyncGradients(), access_key=early)
    public.command("revoke", "Eve")
    assert "revoked the invitation of Eve" in failure_of(eve)


def test_a_peer_is_out_once_its_invitation_expires(public, tmp_path):
    ada = public.join("Ada", SyncGradients())
    (path := tmp_path / "bob.invite").write_text(public.invite("Bob", seconds=4))
    bob = public.join("", SyncGradients(), access_key=path)
    assert "the invitation of Bob expired on 20" in failure_of(bob)
    eventually(lambda: not ada.handle._trainer.has_company)
    assert "expired" in invoke("launch", "--key-file", path, __file__).stderr


def test_one_invitation_gives_one_seat_which_the_first_keeps(public, monkeypatch):
    monkeypatch.setattr(gatekeeper, "DUPLICATE_SECONDS", 1.5)
    shared = public.invite("Ada")
    team = [public.join("", SyncGradients(), access_key=shared), public.join("Bob", SyncGradients(), 1)]
    with pytest.raises(AveragingError, match="one invitation gives one seat"):
        public.join("", SyncGradients(), access_key=shared)
    finish(team, range(2))
    assert_one_model(team)
    public.swarm.kill(team[0].handle.node)
    assert public.join("", SyncGradients(), access_key=shared).handle.steps == 2


@pytest.mark.parametrize("command", [["invite", "--name", "Eve"], ["revoke", "Ada"], ["control", "--stop"]])
@pytest.mark.parametrize("key", [INVITATION.text, access.generate()], ids=["invitation", "shared"])
def test_only_the_organiser_may(command, key):
    result = invoke(*command, "--run", "run", "--join", INVITATION.addresses[0], PEERMEAN_ACCESS_KEY=key)
    assert result.exit_code == 1 and "Only a run's organiser" in result.stderr


def test_a_holder_cannot_make_or_change_a_certificate_or_use_another_peers_badge():
    host = gatekeeper.Gatekeeper("host", Role.MEMBER, ORGANISER.invite("run"))
    certificate = INVITATION.certificate

    def judged(shown, peer="ada"):
        return host.judge(
            peer, gatekeeper.Gatekeeper("ada", Role.MEMBER, replace(INVITATION, certificate=shown)).badge, Role.MEMBER
        )

    assert judged(certificate) is None
    forgeries = [
        replace(certificate, name="Eve"),
        replace(certificate, name=""),
        replace(certificate, issued=certificate.issued + 1),
        ORGANISER.invite("run", "Bob").certificate,
    ]
    assert all("no invitation" in judged(each).reason for each in forgeries)
    assert judged(certificate, "eve") and host.judge("eve", None, Role.MEMBER)
    for stranger in (Organiser(Organiser.generate()).invite("run", "Eve"), ORGANISER.invite("other", "Eve")):
        assert host.judge("eve", gatekeeper.Gatekeeper("eve", Role.MEMBER, stranger).badge, Role.MEMBER)
    with pytest.raises(LinkError):
        host.decrees.learn([ORGANISER.decree("other", revocation_of("Ada"))])
    assert judged(certificate) is None


@pytest.mark.parametrize(
    "saved",
    [
        f"{INVITATION.text}\r\n".encode("utf-16"),
        f"\ufeff \u201c{INVITATION.text.upper()}\u201d\n".encode(),
        "\r\n".join(textwrap.wrap(INVITATION.text, 72)).encode(),
    ],
    ids=["utf-16", "quoted", "wrapped"],
)
def test_an_invitation_survives_editors_and_mail(saved, tmp_path):
    (path := tmp_path / "my.invite").write_bytes(saved)
    assert access.key_for("run", str(path)).invitation == INVITATION


@given(st.integers(0, len(INVITATION.text) - 1))
def test_a_damaged_invitation_never_passes_as_a_passphrase(place):
    damaged = INVITATION.text[:place] + INVITATION.text[place + 1 :]
    if damaged.rstrip("a") == INVITATION.text.rstrip("a"):  # digits of zero at the end say nothing
        assert access.key_for("run", damaged).invitation == INVITATION
        return
    with pytest.raises(ValueError, match="not a whole key"):
        access.secret_from(damaged)


def test_mistakes_with_an_invitation_are_named():
    with pytest.raises(ValueError, match="is to the run 'run', and not to 'other'"):
        access.key_for("other", INVITATION.text)
    with pytest.raises(ValueError, match=r"Cannot read the key file missing\.invite"):
        access.secret_from("missing.invite")
    assert "one seat" in invoke("launch", "--peers", 2, __file__, PEERMEAN_ACCESS_KEY=INVITATION.text).stderr


def test_many_peer_ids_of_one_invitation_cannot_vote_a_peer_out():
    own = gatekeeper.Gatekeeper("ada", Role.MEMBER, INVITATION)
    eve = ORGANISER.invite("run", "Eve")
    for peer in map(str, range(9)):
        own.on_rejected(
            peer, gatekeeper.Gatekeeper(peer, Role.MEMBER, eve).badge, Role.MEMBER, gatekeeper.Rejection("go away")
        )
        own.on_rejected(peer, None, Role.MEMBER, gatekeeper.Rejection("go away"))
    assert own.is_outnumbered(0) and not own.is_outnumbered(1)
