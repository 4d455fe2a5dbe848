"""Every stranger here is a peer that the test itself has started, on loopback."""

import logging
import time

import msgspec
import pytest
import torch

from averaging import NoGroupError
from averaging.protocol.round import bans
from averaging.protocol.wire import encoding, messages
from averaging.watching.watcher import Watcher
from peers import loop
from peers.admission import access, handshake
from peers.discovery import reach, records
from peers.discovery.hints import Hints
from peers.errors import LinkError
from peers.limits import FAILED_DIALS_A_SECOND, MAX_DIAL_BACKS_FOR_ONE_PEER, MOST_FAILED_DIALS
from peers.node import running_host
from peers.roles import Profile
from peers.transport.libp2p import Libp2pStream
from tests.conftest import exactly
from tests.faults.tools import PATTERN, checked_round, start_checked_step
from tests.helpers import PATIENCE, eventually, roster_of, step_all, wait_for_links

KEY = access.generate()


@pytest.mark.parametrize(("key", "words"), [(None, "needs an access key"), ("guess", "another access key")])
def test_without_the_key_a_peer_gets_no_round_no_state_and_no_status(run, swarm, key, words):
    members = [run.averager([torch.ones(2)], dht=swarm.add_node(), access_key=KEY) for _ in range(2)]
    stranger = run.averager([torch.zeros(2)], dht=swarm.add_node(), access_key=key)
    future = stranger.step(wait=False, timeout=3)
    assert [len(result) for result in step_all(members)] == [2, 2]
    with pytest.raises(NoGroupError, match=words):
        future.result()
    assert stranger.load_state_from_peers() is None
    with Watcher(swarm.add_node(), run.prefix, key) as watcher:
        assert not {peer.id for peer in watcher.look()[0].peers} & {str(each.peer_id) for each in members}


def knock(node, target, shown_by, key):
    """Dial a member's run as the library would, but without asking the DHT first."""

    async def dial():
        where = map(str, await running_host(target.dht).network.addresses())
        protocol = roster_of(target)._connector._protocol
        stream = await running_host(node).network.dial(str(target.peer_id), where, protocol)
        await (await handshake.dial(stream, handshake.Credentials(shown_by, Profile(), key), None))[0].close()

    loop.run(dial(), PATIENCE)


def test_a_link_needs_a_proof_that_was_made_for_it(run, swarm, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    said, write = [], Libp2pStream.write
    monkeypatch.setattr(Libp2pStream, "write", lambda self, packet: said.append(packet) or write(self, packet))
    member = run.averager([], dht=swarm.add_node(), access_key=KEY)
    node, key = swarm.add_node(), access.key_for(run.prefix, KEY)
    me = str(node.peer_id)
    for name, wrong in [(me, None), (me, access.key_for("another run", KEY)), (str(swarm.bootstrap.peer_id), key)]:
        with pytest.raises(LinkError, match="access key"):
            knock(node, member, name, wrong)
        eventually(lambda: not roster_of(member)._connector._handshakes)
    proofs, prove = [], key.proof
    monkeypatch.setattr(key, "proof", lambda *parts: proofs.append(prove(*parts)) or proofs[-1])
    knock(node, member, me, key)
    eventually(lambda: not roster_of(member).links and not roster_of(member)._connector._handshakes)
    monkeypatch.setattr(key, "proof", lambda *parts: proofs[0])
    with pytest.raises(LinkError, match=r"refused.*access key"):
        knock(node, member, me, key)
    secret = KEY.removeprefix(access.PREFIX)
    assert secret not in caplog.text and not any(
        form in b"".join(said) for form in (secret.encode(), bytes.fromhex(secret))
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["{}", "{}\r\n", '  "{}"\n\n'])
def test_a_key_works_however_it_was_saved_or_passed(tmp_path, monkeypatch, encoding, form):
    (path := tmp_path / "secret").write_bytes(form.format(KEY).encode(encoding))
    found = [access.secret_from(given) for given in (path, str(path), form.format(KEY))]
    monkeypatch.setenv(access.KEY_FILE_VARIABLE, str(path))
    found.append(access.secret_from(None))
    monkeypatch.setenv(access.KEY_VARIABLE, form.format(KEY))
    assert {*found, access.secret_from(None)} == {KEY.encode()}


@pytest.mark.parametrize(
    ("given", "words"), [(" ", "empty"), (KEY[:-1], "not a whole key"), ("gone.key", "Cannot read")], ids=range(3)
)
def test_a_bad_key_is_explained_and_not_quoted(given, words):
    with pytest.raises(ValueError, match=words) as failure:
        access.secret_from(given)
    assert KEY[8:20] not in str(failure.value)


def test_nobody_can_overwrite_or_wipe_a_peer_s_record(run, swarm):
    member, forger = run.averager([], dht=swarm.add_node(), **exactly(2)), running_host(swarm.add_node())
    page, name, far_future = f"peermean/{run.prefix}", str(member.peer_id), time.time() + 1e6
    genuine = loop.run(forger.records.fetch(page))[name]
    signed = loop.run(forger.network.get(page))[records.SIGNED + name][0]

    async def forge():
        await forger.records.publish(page, b"o\x90")
        own = (await forger.network.get(page))[records.SIGNED + str(forger.network.peer_id)]
        for subkey, value, expiration in [
            (name, b"o\x90", far_future),
            *((records.SIGNED + name, *each) for each in [own, (signed, far_future), (b"x", far_future)]),
        ]:
            await forger.network.store(page, subkey, value, expiration)
        await forger.network._dht.store(page, b"wiped", far_future + 1)

    loop.run(forge())
    reader = swarm.add_node()
    seen = loop.run(running_host(reader).records.fetch(page))[name]
    assert seen.is_signed and seen.value == genuine.value and seen.expiration < far_future
    assert len(step_all([member, run.averager([], dht=reader, **exactly(2))])[0]) == 2


def test_hearsay_cannot_replace_a_peer_s_own_addresses():
    known = Hints()
    known.add("A", ("/own",), 0, is_own_word=True)
    known.add("A", tuple(f"/lie{n}" for n in range(8)), 0, is_own_word=False)
    assert known.addresses("A")[0] == "/own"


def test_endless_introductions_cause_a_bounded_number_of_dials():
    known, dials = Hints(), 0
    for second in range(100):
        for number in range(200):
            known.add(f"fake{second % 50}-{number}", ("/nowhere",), second, is_own_word=False)
        for peer in known.take_due(second, lambda peer: True, 10_000):
            known.on_failed(peer, second)
            dials += 1
    assert MOST_FAILED_DIALS <= dials <= MOST_FAILED_DIALS + 100 * FAILED_DIALS_A_SECOND
    known.add("real", ("/own",), 100, is_own_word=True, record=1.0)
    assert known.take_due(100, lambda peer: True, 1) == ["real"]


def test_a_helper_dials_back_only_the_asker_and_only_so_often(swarm):
    asker, helper = running_host(swarm.add_node()).reach, (str(swarm.bootstrap.peer_id), swarm.initial_peers)
    answers = [loop.run(asker.ask(*helper)) for _ in range(MAX_DIAL_BACKS_FOR_ONE_PEER)]
    assert all(each.host == "127.0.0.1" and each.open_ports and each.is_grpc_open for each in answers)
    with pytest.raises(LinkError):
        loop.run(asker.ask(*helper))
    assert [field.name for field in msgspec.structs.fields(reach.Request)] == ["libp2p_ports", "grpc_port"]


def test_a_peer_that_keeps_spoiling_is_left_out_for_growing_periods_and_taken_back(run, monkeypatch, caplog):
    monkeypatch.setattr(bans, "FIRST_BAN_SECONDS", 1.0)
    spoiler, *honest = averagers = [run.averager([PATTERN.clone()], target_group_size=4) for _ in range(4)]
    wait_for_links(averagers)
    roster = roster_of(spoiler)
    send = roster.send

    def send_cut_short(peer, parts, bulk_tag=None):
        is_data = isinstance(encoding.decode(memoryview(parts[0]))[0], messages.Contribution)
        send(peer, parts[:1] if is_data else parts, bulk_tag)

    roster.send, own = send_cut_short, []

    def next_round():
        if not own or own[-1].done():
            own.append(start_checked_step(spoiler, 100, timeout=None))
        return checked_round(honest)[0]

    def ban_lengths():
        return {each.args[1] for each in caplog.records if "left out for" in each.msg and each.args[0] == roster.me}

    assert spoiler.peer_id not in next_round()
    eventually(lambda: spoiler.peer_id not in next_round() and max(ban_lengths()) > 1)
    del roster.send
    eventually(lambda: spoiler.peer_id in next_round())


def test_whoever_stalls_is_left_out_and_not_whoever_s_timeout_runs_out(run, crowd, caplog):
    staller, *honest = averagers = [run.averager([PATTERN.clone()], target_group_size=3) for _ in range(3)]
    wait_for_links(averagers)
    for _ in range(3):
        crowd.stall(0, at="contribute")
        futures = [start_checked_step(each, 1, timeout=3 if each is honest[0] else None) for each in averagers]
        futures[1].exception(PATIENCE)
        for future in futures:
            future.cancel()
        crowd.resume(0)
    assert {each.args[0] for each in caplog.records if "left out for" in each.msg} == {str(staller.peer_id)}
