import asyncio
import concurrent.futures
import gc
import os
import random
import socket
import stat
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from averaging import AveragingError
from peers import Node, NodeError, addresses, loop
from peers.mesh import connector
from peers.node import running_host
from peers.transport.cap import Cap
from peers.transport.libp2p import _LiveCalls
from tests.conftest import exactly
from tests.helpers import PATIENCE, eventually, is_gone, step_all, wait_for_links


def daemon_of(node):
    return psutil.Process(running_host(node).network._daemon._process.pid)


@pytest.fixture
def dead_address():
    with Node() as node:
        return str(node.get_visible_maddrs()[0])


def test_by_default_a_node_listens_on_loopback_and_leaves_the_router_alone(swarm):
    node = swarm.add_node()
    assert all(str(address).startswith("/ip4/127.0.0.1/") for address in node.get_visible_maddrs())
    assert {"-natPortMap=0", "-autonat=0", "-relay=0"} <= set(daemon_of(node).cmdline())
    sockets = [*daemon_of(node).net_connections(), *psutil.Process().net_connections()]
    assert all(each.laddr.ip.endswith("127.0.0.1") for each in sockets if each.status == psutil.CONN_LISTEN)


def test_a_remote_initial_peer_widens_where_a_node_listens():
    assert addresses.default_hosts(["/dns4/localhost/tcp/1/p2p/x"]) == ["/ip4/127.0.0.1/tcp/0"]
    assert addresses.default_hosts(["/ip4/192.0.2.1/tcp/1/p2p/x"]) == ["/ip4/0.0.0.0/tcp/0"]


def test_shutdown_ends_the_daemon_and_may_be_repeated():
    with Node(start=False) as node:
        assert not node.is_alive()
        node.run_in_background()
        daemon, peer_id = daemon_of(node), node.peer_id
    node.shutdown()
    assert is_gone(daemon) and not node.is_alive() and node.peer_id == peer_id


@pytest.mark.parametrize("paste", ["{}", " '{}'\r\n", '["{}"]', "{0}, {0}", "\ufeff\u201c{}\u201d", "<Multiaddr {}>"])
def test_addresses_work_as_people_paste_them(shared_swarm, paste):
    (address,) = shared_swarm.initial_peers
    assert addresses.parse_peers(paste.format(address)) == addresses.parse_peers([paste.format(address)]) == [address]


@pytest.mark.parametrize(
    ("short", "long"),
    [("[::1]:9", "/ip6/::1/tcp/9"), ("127.0.0.1:9", "/ip4/127.0.0.1/tcp/9"), ("a.invalid:9", "/dns4/a.invalid/tcp/9")],
)
def test_a_host_and_port_stand_for_a_multiaddress(shared_swarm, short, long):
    tail = f"/p2p/{shared_swarm.bootstrap.peer_id}"
    assert addresses.parse_peers(short + tail) == [long + tail]


@pytest.mark.parametrize(
    ("address", "words"),
    [("/ip4/127.0.0.1/tcp/1", "no peer id"), ("localhost:80", "no peer id"), ("nonsense", "not a multiaddress")],
)
def test_a_bad_address_is_explained(address, words):
    with pytest.raises(ValueError, match=words):
        Node([address])


def test_an_identity_file_keeps_the_id_and_starts_only_one_daemon(swarm, tmp_path, monkeypatch):
    async def refuse(*command, **_):
        raise AssertionError(f"hivemind started a daemon of its own: {command}")

    monkeypatch.setattr(asyncio.subprocess, "create_subprocess_exec", refuse)
    path = tmp_path / "new folder" / "node.key"
    with swarm.add_node(identity_path=path) as first:
        key = path.read_bytes()
    assert swarm.add_node(identity_path=str(path)).peer_id == first.peer_id
    assert path.read_bytes() == key and not stat.S_IMODE(path.stat().st_mode) & 0o077


@pytest.mark.parametrize("content", [b"", b"my notes\n"])
def test_a_file_that_is_no_identity_is_refused_and_kept(tmp_path, content):
    (path := tmp_path / "notes").write_bytes(content)
    with pytest.raises(NodeError, match="not an identity file"):
        Node(identity_path=path)
    assert path.read_bytes() == content


def test_a_duplicate_identity_is_refused(swarm, tmp_path):
    first = swarm.add_node(identity_path=tmp_path / "key")
    for initial_peers in (swarm.initial_peers, first.get_visible_maddrs()):
        with pytest.raises(NodeError, match="Duplicate identity"):
            Node(initial_peers, identity_path=tmp_path / "key")


def test_a_busy_port_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(NodeError, match="address already in use"):
        Node(host_maddrs=f"/ip4/127.0.0.1/tcp/{taken.getsockname()[1]}")


def test_one_dead_initial_peer_does_not_matter(run, swarm, dead_address):
    nodes = [swarm.add_node(initial_peers=[dead_address, *swarm.initial_peers]), swarm.add_node()]
    assert len(step_all([run.averager([], dht=node, **exactly(2)) for node in nodes])[0]) == 2


def test_all_initial_peers_dead_is_an_error_that_names_them(dead_address):
    with pytest.raises(NodeError, match=f"None of the initial peers answered.*{dead_address}"):
        Node([dead_address])


def test_peers_that_seed_alike_still_meet(run, swarm):
    nodes = []
    for _ in range(3):
        random.seed(0)
        nodes.append(swarm.add_node())
    assert len({running_host(node).network._dht.node_id for node in nodes}) == 3
    assert len(step_all([run.averager([], dht=node, **exactly(3)) for node in nodes])[0]) == 3


def test_peers_that_start_at_the_same_instant_form_one_swarm(run, swarm):
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        averagers = list(pool.map(lambda _: run.averager([], dht=swarm.add_node(), **exactly(6)), range(6)))
    assert [len(result) for result in step_all(averagers)] == [6] * 6


def test_a_dead_daemon_fails_the_step_with_the_cause(run, swarm):
    node = swarm.add_node()
    averager = run.averager([torch.zeros(1)], dht=node)
    future = averager.step(wait=False)
    daemon_of(node).kill()
    with pytest.raises(AveragingError, match="daemon has died"):
        future.result(PATIENCE)
    with pytest.raises(AveragingError, match="daemon has died"):
        averager.step()
    eventually(lambda: not node.is_alive())


def test_a_lookup_sees_records_that_came_after_an_earlier_lookup(swarm):
    reader, *writers = [running_host(swarm.add_node()).records for _ in range(8)]
    for count, writer in enumerate(writers, 1):
        loop.run(writer.publish("key", b"here"))
        eventually(lambda count=count: len(loop.run(reader.fetch("key"))) == count)


def test_cancelled_dht_calls_do_not_kill_the_reader(swarm):
    overlay = running_host(swarm.add_node()).network
    control = overlay._p2p._client.control

    async def cancel_calls_at_every_stage():
        for turns in range(200):
            call = asyncio.create_task(overlay._dht.protocol.call_ping(swarm.bootstrap.peer_id))
            for _ in range(turns):
                await asyncio.sleep(0)
            for pending in list(control._pending_calls.values()):
                pending.cancel()
            await asyncio.wait([call])
        return await overlay._dht.protocol.call_ping(swarm.bootstrap.peer_id)

    assert isinstance(control._pending_calls, _LiveCalls)
    assert loop.run(cancel_calls_at_every_stage(), PATIENCE) is not None


def test_cancelled_lookups_leave_no_error_in_the_log_but_other_lost_tasks_do(swarm, caplog):
    overlay = running_host(swarm.add_node()).network

    async def cancel_lookups_at_every_stage():
        for turns in range(20):
            lookup = asyncio.create_task(overlay.store("key", "subkey", b"value", time.time() + 60))
            for _ in range(turns):
                await asyncio.sleep(0)
            lookup.cancel()
            await asyncio.wait([lookup])
        await overlay.get("key")

    async def forgotten():
        await asyncio.Future()

    def is_reported():
        gc.collect()
        return "forgotten()" in caplog.text

    loop.run(cancel_lookups_at_every_stage(), PATIENCE)
    loop.submit(forgotten())
    eventually(is_reported)
    assert "Event.wait" not in caplog.text


def test_a_duplicate_identity_on_a_client_is_found_through_its_peers(run, swarm, tmp_path, monkeypatch):
    monkeypatch.setattr(connector, "DUPLICATE_SECONDS", 1)
    nodes = [swarm.add_node(), *(swarm.add_node(identity_path=tmp_path / "key", client_mode=True) for _ in range(2))]
    wait_for_links([run.averager([], dht=node) for node in nodes[:2]])
    with pytest.raises(AveragingError, match="Duplicate identity"):
        run.averager([], dht=nodes[2]).step(timeout=PATIENCE)


def test_a_node_clears_away_the_socket_of_one_that_was_killed_with_its_daemon(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        with Node() as living:
            with socket.socket(socket.AF_UNIX) as dead:
                dead.bind(f"{folder}/peermean-{'0' * 16}")
            before = set(Path(folder).iterdir())
            [os.utime(path, (0, 0)) for path in before]
            with Node(living.get_visible_maddrs()):
                pass
            assert set(Path(folder).iterdir()) == before - {Path(folder, f"peermean-{'0' * 16}")} != set()


def test_a_capped_node_holds_its_dht_to_the_cap(swarm):
    """It waits for the page that it fetches, and soon tells strangers that it has none."""
    holder, capped = swarm.add_node(client_mode=True), swarm.add_node(client_mode=True)
    page = {f"entry {number}": bytes(2000) for number in range(20)}
    for name, value in page.items():
        loop.run(holder.host.records.mention("page", name, value))
    cap = Cap(1e6)
    with mock.patch.object(cap.down, "carry", wraps=cap.down.carry) as carry:
        capped.host.network.count_towards(cap)
        assert loop.run(capped.host.records.fetch("page")).keys() == page.keys()
    assert 40_000 < sum(call.args[0] for call in carry.call_args_list) < 45_000
    assert not capped.host.network._dht.protocol.cache
    swarm.bootstrap.host.network.count_towards(Cap(30_000))
    assert [len(loop.run(capped.host.records.fetch("page"))) for _ in range(2)] == [20, 0]
