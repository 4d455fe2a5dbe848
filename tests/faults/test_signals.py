"""Real processes that die, freeze, spin or leave."""

import itertools
import os
import signal
import time

import pytest
import torch

from averaging import DecentralizedAverager, RoundInDoubtError
from peers.timeouts import SILENCE_SECONDS
from tests.conftest import exactly
from tests.faults.tools import PATTERN, PHASES, always_lead, checked_round, finish_checked_step, start_checked_step
from tests.helpers import PATIENCE, eventually, output_of, roster_of, start_script, wait_for_links


def lead(peer, prefix):
    averager = DecentralizedAverager([PATTERN.clone()], peer.node, prefix=prefix, target_group_size=4)
    peer.report(str(peer.node.get_visible_maddrs()[0]))
    wait_for_links([averager], 3)
    always_lead(averager)
    peer.report("about to step")
    for value in range(100, 110):
        future = start_checked_step(averager, value, timeout=None)
        try:
            peer.report(finish_checked_step(averager, future))
        except RoundInDoubtError:
            assert torch.equal(averager._live_tensors()[0], PATTERN * value)


def strikes():
    """Without the thorough ones, every phase still meets both faults and both routes."""
    for (i, phase), (j, fault), (k, route) in itertools.product(
        *map(enumerate, [PHASES, ["kill", "freeze"], ["tls", "libp2p"]])
    ):
        yield pytest.param(phase, fault, route, marks=[pytest.mark.thorough] * ((i + j + k) % 2))


@pytest.mark.parametrize(("phase", "fault", "route"), list(strikes()))
def test_survivors_agree_when_their_leader_and_bootstrap_node_is_struck(run, swarm, phase, fault, route):
    direct = route == "tls"
    victim = swarm.add_peer(lead, run.prefix, initial_peers=[], direct=direct)
    getattr(swarm, fault)(victim, at=phase, after=1)
    address = victim.next_report(120)
    nodes = [swarm.add_node(initial_peers=[address], direct=direct) for _ in range(3)]
    survivors = [run.averager([PATTERN.clone()], dht=node, target_group_size=4) for node in nodes]
    wait_for_links(survivors, 3)
    assert {each.route for each in roster_of(survivors[0]).links.values()} == {route}
    victim.next_report()

    results = checked_round(survivors)

    assert len({result.digest for result in results}) == 1
    assert set(results[0]) >= {each.peer_id for each in survivors}
    assert len(results[0]) == (4 if phase in ("ready", "commit") else 3)
    wait_for_links(survivors, 2)
    assert [(len(result), result.attempts) for result in checked_round(survivors, 10)] == [(3, 1)] * 3
    if fault == "freeze":
        victim.resume()
        wait_for_links(survivors, 3)
        later = (checked_round(survivors, 20 + attempt)[0] for attempt in range(20))
        reunion = next(result for result in later if len(result) == 4)
        applied = list(itertools.takewhile(reunion.digest.__ne__, iter(lambda: victim.next_report().digest, None)))
        assert applied in ([], [results[0].digest]), "it applies the round that it slept through at most once"


def test_a_trainer_that_spins_in_python_is_not_taken_for_dead(run, swarm):
    def spin(peer, prefix):
        averager = DecentralizedAverager([PATTERN.clone()], peer.node, prefix=prefix, **exactly(2))
        future, until = start_checked_step(averager, 5), time.monotonic() + 1.5 * SILENCE_SECONDS
        while time.monotonic() < until or not future.done():
            pass
        return finish_checked_step(averager, future).attempts

    averager = run.averager([PATTERN.clone()], dht=swarm.add_node(), **exactly(2))
    spinner = swarm.add_peer(spin, run.prefix)
    (first_link,) = eventually(lambda: list(roster_of(averager).links.values()), 120)
    time.sleep(1.2 * SILENCE_SECONDS)
    assert list(roster_of(averager).links.values()) == [first_link]
    assert checked_round([averager])[0].attempts == spinner.result(PATIENCE) == 1


@pytest.mark.parametrize("direct", [True, False])
def test_peers_that_exit_the_instant_their_round_ends_do_not_cost_the_last_one_its_round(run, swarm, direct):
    def step_and_vanish(peer, prefix):
        averager = DecentralizedAverager([PATTERN.clone()], peer.node, prefix=prefix, **exactly(3))
        start_checked_step(averager, 5, timeout=120).add_done_callback(lambda _: os._exit(0))
        time.sleep(120)

    for _ in range(2):
        swarm.add_peer(step_and_vanish, run.prefix, direct=direct)
    last = run.averager([PATTERN.clone()], dht=swarm.add_node(direct=direct), **exactly(3))
    assert len(finish_checked_step(last, start_checked_step(last, 1, timeout=120))) == 3


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_download_goes_on_when_its_donor_is_struck(run, swarm, fault):
    def donate(peer, prefix):
        averager = DecentralizedAverager([torch.arange(5e6)], peer.node, prefix=prefix)
        averager.state_sharing_priority = 1
        peer.report("ready")
        time.sleep(150)

    favourite = swarm.add_peer(donate, run.prefix)
    getattr(swarm, fault)(favourite, at="share", after=20)
    averagers = [run.averager([PATTERN], dht=swarm.add_node()), run.averager([], dht=swarm.add_node())]
    favourite.next_report(120)
    wait_for_links(averagers, 2)
    assert torch.equal(averagers[1].load_state_from_peers()[1][0], PATTERN)
    assert len(roster_of(averagers[1]).links) == 1


WRONG_CLOCK = """
import sys, time
real, offset = time.time, int(sys.argv[2])
time.time = lambda: real() + offset

import averaging, peers, torch
from hivemind.utils import get_dht_time
assert abs(get_dht_time() - real()) > 500
value = torch.tensor(float(offset))
averager = averaging.DecentralizedAverager([value], peers.Node(sys.argv[1]), prefix="clocks", target_group_size=2)
for factor in (1, 100, -100):
    future = averager.step(wait=False, timeout=100)
    offset *= factor
    print(len(future.result()), value.item())
"""


def test_clocks_that_are_far_apart_or_jump_do_not_matter(swarm):
    processes = [start_script(WRONG_CLOCK, swarm.initial_peers[0], offset) for offset in (-600, 600)]
    try:
        assert [output_of(process) for process in processes] == ["2 0.0\n" * 3] * 2
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("direct", [True, False])
def test_a_forked_child_does_not_hide_its_parent_s_death(run, swarm, direct):
    def fork_and_wait(peer, prefix):
        wait_for_links([DecentralizedAverager([], peer.node, prefix=prefix)], 1)
        if child := os.fork():
            peer.report(child)
        time.sleep(150)
        os._exit(0)

    averager = run.averager([], dht=swarm.add_node(direct=direct))
    parent = swarm.add_peer(fork_and_wait, run.prefix)
    child = parent.next_report(120)
    try:
        (connection,) = eventually(lambda: list(roster_of(averager).links.values()))
        parent.kill()
        assert eventually(lambda: connection._ended.done() and connection._ended.result()) == "its connection closed"
    finally:
        os.kill(child, signal.SIGKILL)
