import subprocess

import pytest
import torch

import averaging
from scripts.benchmarks import internet as network
from tests.helpers import COMMAND, output_of, roster_of, small_model, train_step, wait_for_links

pytestmark = [
    pytest.mark.skipif(not network.is_possible(), reason="needs root, iproute2 and nftables"),
    pytest.mark.timeout(400),
]


@pytest.fixture
def hosts(monkeypatch):
    monkeypatch.setenv("PEERMEAN_OPEN", "1")
    with network.Internet() as world:
        yield world


def start_node(hosts, host, *arguments):
    command = host.command(str(COMMAND), "node", "--host", host.address, "--open", *arguments)
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    hosts.callback(process.wait), hosts.callback(process.kill)
    return process, process.stdout.readline().strip()


def volunteer(peer):
    model = small_model(peer.rank)
    optimizer, strategy = torch.optim.Adam(model.parameters(), 0.01), averaging.SyncGradients()
    peer.report(peer.node.client_mode)
    peer.receive()
    with averaging.attach(optimizer, run="home", strategy=strategy, node=peer.node, min_peers=3) as averager:
        peer.report(averager.steps)
        while until := peer.receive():
            while averager.steps < until:
                train_step(model, optimizer, 1000 * peer.rank + averager.steps)
            peer.report(len(averager.last_round))
        averager.flush()
    return [each.detach() for each in model.parameters()]


def tell(peers, value):
    for peer in peers:
        peer.send(value)
    return [peer.next_report(200) for peer in peers]


def test_trainers_behind_routers_train_through_one_assistant_then_two_of_which_one_is_killed(swarm, hosts):
    first, address = start_node(hosts, hosts.server(), "--assist", "home")
    homes = [hosts.home() for _ in range(4)]
    *early, late = peers = [swarm.add_peer(volunteer, launcher=each.command(), initial_peers=address) for each in homes]
    assert [peer.next_report(200) for peer in peers] == [True] * 4, "each found out that it cannot be reached"
    assert tell(early, "join") == [0] * 3 and tell(early, 3) == [3] * 3
    assert tell([late], "join") == [3]

    _, second_address = start_node(hosts, hosts.server(), "--assist", "home", "--join", address)
    assert tell(peers, 6) == [4] * 4
    doctor = homes[0].command(str(COMMAND), "doctor", "--join", second_address, "--run", "home")
    assert "only dial out" in " ".join(output_of(subprocess.Popen(doctor, stdout=subprocess.PIPE, text=True)).split())
    first.kill()
    assert tell(peers, 9) == [4] * 4
    for peer in peers:
        peer.send(0)

    model = small_model(0)
    results = [peer.result() for peer in peers]
    assert all(torch.equal(*pair) for result in results for pair in zip(result, results[0], strict=True))
    assert not torch.equal(results[0][0], model[0].weight)


def average_rank(peer):
    value = torch.tensor(float(peer.rank))
    with averaging.DecentralizedAverager([value], peer.node, prefix="p", min_group_size=2) as averager:
        wait_for_links([averager], 1)
        (link,) = roster_of(averager).links.values()
        averager.step(timeout=120)
        return value.item(), averager.mode.name, link.route


def test_announced_addresses_that_are_loopback_or_wrong_and_blocked_grpc_ports(swarm, hosts):
    _, address = start_node(hosts, hosts.server())
    peers = []
    for announced in ("/ip4/127.0.0.1/tcp/4001", "/ip4/198.51.100.200/tcp/9"):
        network.block_port(host := hosts.server(), 4002)
        options = {"host_maddrs": "/ip4/0.0.0.0/tcp/4001", "grpc_port": 4002, "announce_maddrs": announced}
        peers.append(swarm.add_peer(average_rank, launcher=host.command(), initial_peers=address, **options))
    assert [peer.result(200) for peer in peers] == [(0.5, "NODE", "libp2p")] * 2


def test_a_swarm_with_only_ipv6(swarm, hosts):
    _, address = start_node(hosts, hosts.server(ipv6=True))
    machines = [hosts.server(ipv6=True) for _ in range(2)]
    peers = [swarm.add_peer(average_rank, launcher=host.command(), initial_peers=address) for host in machines]
    assert address.startswith("/ip6/") and [peer.result(200) for peer in peers] == [(0.5, "NODE", "tls")] * 2
