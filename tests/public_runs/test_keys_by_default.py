"""What other machines can reach has a key, and what a node with no key can learn of it."""

import re

import pytest
import torch

from averaging import DecentralizedAverager, SyncGradients, attach
from averaging.testing import LocalSwarm
from peers import loop
from peers.admission import access, made_keys
from peers.transport.memory import MemoryNetwork
from scripts.benchmarks import internet as network
from tests.averaging.strategies.trainee import Trainee, assert_one_model, finish
from tests.conftest import Run
from tests.helpers import eventually, output_of, roster_of, start_script
from tests.public_runs.test_behind_routers import Machine, lines_on
from tests.public_runs.test_behind_routers import finish as end_of
from tests.test_docs import first_example


@pytest.fixture
def exposed(monkeypatch, internet):
    monkeypatch.setattr(MemoryNetwork, "is_exposed", True)
    with LocalSwarm(3, internet=internet) as swarm, Run(swarm.nodes) as run:
        yield swarm, run


@pytest.mark.simulated
def test_the_founder_s_user_finds_the_key_and_a_stranger_needs_it(exposed, tmp_path, monkeypatch):
    swarm, run = exposed
    first = Trainee().attach(run, SyncGradients())
    first.train(range(2))
    key = made_keys.found([str(swarm.bootstrap.peer_id)])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for enter in (
        lambda: Trainee().attach(run, SyncGradients(), node=swarm.nodes[2]),
        lambda: DecentralizedAverager([torch.zeros(1)], swarm.nodes[2], prefix=run.prefix),
    ):
        with pytest.raises(ValueError, match=r"no access key.*open=True"):
            enter()
    with Trainee(seed=1).attach(run, SyncGradients(), node=swarm.nodes[2], open=True).handle as stranger:
        assert stranger.steps == 0
    finish(team := [first, Trainee(1, seed=1).attach(run, SyncGradients(), access_key=key)], range(2))
    assert_one_model(team)


@pytest.mark.simulated
def test_peers_that_say_open_need_no_key(exposed, tmp_path, monkeypatch):
    _, run = exposed
    Trainee().attach(run, SyncGradients(), open=True).train(range(2))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path)), monkeypatch.setenv("PEERMEAN_OPEN", "1")
    assert Trainee(seed=1).attach(run, SyncGradients()).handle.steps == 2


def test_a_node_with_no_key_learns_no_member_s_id_from_the_dht(swarm):
    async def seen_by(host, page):
        dht = host.network._dht
        nearest = await dht.find_nearest_nodes([dht.node_id], k_nearest=99)
        routed = {str(peer) for found in nearest.values() for peer in found.values()}
        return routed | set(await host.records.fetch(page))

    key = access.generate()
    options = {"run": "secret", "strategy": SyncGradients(), "initial_peers": swarm.initial_peers, "access_key": key}
    with attach(Trainee().optimizer, **options) as one, attach(Trainee().optimizer, **options) as other:
        eventually(lambda: roster_of(one).links)
        stranger = swarm.add_node().host
        eventually(lambda: len(loop.run(stranger.records.fetch("peermean/secret"))) == 2)
        assert not loop.run(seen_by(stranger, "peermean/secret")) & {str(one.peer_id), str(other.peer_id)}


WRONG_CLOCK = """
    import sys, time
    real, real_ns = time.time, time.time_ns
    time.time, time.time_ns = lambda: real() + int(sys.argv[3]), lambda: real_ns() + int(sys.argv[3]) * 10**9
    import torch, averaging
    weight = torch.zeros(1, requires_grad=True)
    options = {"initial_peers": sys.argv[1], "run": sys.argv[2], "strategy": averaging.SyncGradients(), "timeout": 60}
    with averaging.attach(torch.optim.SGD([weight], 1), **options) as averager:
        print(averager.steps, weight.item())
"""


@pytest.mark.parametrize("hours", [2, pytest.param(-48, marks=pytest.mark.thorough)])
def test_a_peer_whose_clock_is_hours_off_finds_the_run(run, shared_swarm, hours):
    run.attach(optimizer := torch.optim.SGD([weight := torch.zeros(1, requires_grad=True)], 1), SyncGradients())
    weight.grad = torch.ones(1)
    optimizer.step()
    assert output_of(start_script(WRONG_CLOCK, *shared_swarm.initial_peers, run.prefix, 3600 * hours)) == "1 -1.0\n"


@pytest.mark.skipif(not network.is_possible(), reason="needs root, iproute2 and nftables")
@pytest.mark.timeout(400)
def test_the_quick_start_is_one_command_on_each_machine_and_keeps_strangers_out(tmp_path):
    with network.Internet() as internet:
        a, b = (Machine(internet, internet.server(), tmp_path / name) for name in "ab")
        for each in (a, b):
            (each.folder / "train.py").write_text(first_example("README.md"))
        first = a.start(lines_on("docs/quickstart.md")[0])
        printed = eventually(lambda: re.search(r"PEERMEAN_ACCESS_KEY=.* --join (\S+) SCRIPT", first.stderr.readline()))
        shown = b.start(f"peermean status --join {printed[1]} --run example")
        second = b.start("env " + printed[0].replace("SCRIPT", "train.py"))
        assert shown.wait() == 1
        ends = {end_of(each).splitlines()[0].removeprefix("[0] ") for each in (first, second)}
    assert len(ends) == 1 and ends.pop().startswith("2 peers")
