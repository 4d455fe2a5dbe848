"""Real processes that die, freeze, spin or leave."""

import itertools
import os
import signal
import time

import pytest
import torch

from averaging import DecentralizedAverager, RoundInDoubtError
from averaging.testing import LocalSwarm
from peers import link, loop
from tests.conftest import exactly
from tests.faults.tools import PATTERN, PHASES, Dam, always_lead, checked_round, finish_checked_step, start_checked_step
from tests.helpers import PATIENCE, eventually, roster_of, wait_for_links


def be_struck(peer, prefix, phase, number):
    """Lead a round, and take the signal halfway through one phase's messages."""
    averager = DecentralizedAverager([PATTERN.clone()], peer.node, prefix=prefix, target_group_size=4)
    peer.report(str(peer.node.get_visible_maddrs()[0]))
    wait_for_links([averager], 3)
    always_lead(averager)

    def strike():
        os.kill(os.getpid(), number)
        dam.release()

    dam = Dam(averager, phase, passes=1, on_closed=lambda: loop.event_loop().call_later(0.05, strike))
    peer.report("about to step")
    for value in range(100, 110):
        future = start_checked_step(averager, value, timeout=None)
        try:
            peer.report(finish_checked_step(averager, future))
        except RoundInDoubtError:
            assert torch.equal(averager._live_tensors()[0], PATTERN * value)


@pytest.mark.parametrize("route", ["grpc", "libp2p"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"])
@pytest.mark.parametrize("phase", PHASES)
def test_survivors_agree_when_their_leader_and_bootstrap_node_is_struck(run, swarm, phase, number, route):
    direct = route == "grpc"
    victim = swarm.add_peer(be_struck, run.prefix, phase, number, initial_peers=[], direct=direct)
    address = victim.next_report(120)
    nodes = [swarm.add_node(initial_peers=[address], direct=direct) for _ in range(3)]
    survivors = [run.averager([PATTERN.clone()], dht=node, target_group_size=4) for node in nodes]
    wait_for_links(survivors, 3)
    assert {each.route for each in roster_of(survivors[0]).links.values()} == {route}
    victim.next_report()

    results = checked_round(survivors)

    assert len({result.digest for result in results}) == 1
    assert set(results[0]) >= {each.peer_id for each in survivors}
    assert len(results[0]) == (4 if phase in ("Ready", "Accepted") else 3)
    wait_for_links(survivors, 2)
    assert [(len(result), result.attempts) for result in checked_round(survivors, 10)] == [(3, 1)] * 3
    if number == signal.SIGSTOP:
        victim.resume()
        wait_for_links(survivors, 3)
        later = (checked_round(survivors, 20 + attempt)[0] for attempt in range(20))
        reunion = next(result for result in later if len(result) == 4)
        applied = list(itertools.takewhile(reunion.digest.__ne__, iter(lambda: victim.next_report().digest, None)))
        assert applied in ([], [results[0].digest]), "it applies the round that it slept through at most once"


def test_a_trainer_that_spins_in_python_is_not_taken_for_dead(run, swarm):
    def spin(peer, prefix):
        averager = DecentralizedAverager([PATTERN.clone()], peer.node, prefix=prefix, **exactly(2))
        future, until = start_checked_step(averager, 5), time.monotonic() + 1.5 * link.SILENCE_SECONDS
        while time.monotonic() < until or not future.done():
            pass
        return finish_checked_step(averager, future).attempts

    averager = run.averager([PATTERN.clone()], dht=swarm.add_node(), **exactly(2))
    spinner = swarm.add_peer(spin, run.prefix)
    (first_link,) = eventually(lambda: list(roster_of(averager).links.values()), 120)
    time.sleep(1.2 * link.SILENCE_SECONDS)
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


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"])
def test_a_download_goes_on_when_its_donor_is_struck(run, swarm, number):
    def donate(peer, prefix):
        averager = DecentralizedAverager([torch.ones(5_000_000)], peer.node, prefix=prefix)
        averager.state_sharing_priority = 1
        Dam(averager, "Piece", passes=20, on_closed=lambda: os.kill(os.getpid(), number))
        peer.report("ready")
        time.sleep(150)

    favourite = swarm.add_peer(donate, run.prefix)
    averagers = [run.averager([PATTERN], dht=swarm.add_node()), run.averager([], dht=swarm.add_node())]
    favourite.next_report(120)
    wait_for_links(averagers, 2)
    assert torch.equal(averagers[1].load_state_from_peers()[1][0], PATTERN)
    assert len(roster_of(averagers[1]).links) == 1


def test_clocks_that_are_far_apart_or_jump_do_not_matter():
    def step_with_a_wrong_clock(peer):
        import hivemind.utils.timed_storage

        import peers

        real, offset = time.time, [-600, 600][peer.rank]
        time.time = lambda: real() + offset
        assert abs(hivemind.utils.timed_storage.get_dht_time() - real()) > 500
        with peers.Node(peer.node.initial_peers) as node:
            averager, sizes = DecentralizedAverager([PATTERN.clone()], node, prefix="clocks"), []
            for jump in (0, 86_400, -2 * 86_400):
                future = start_checked_step(averager, peer.rank + 1)
                offset += jump * (1 - 2 * peer.rank)
                sizes.append(len(finish_checked_step(averager, future)))
            assert averager.load_state_from_peers()
            peer.barrier()
        return sizes

    with LocalSwarm(2, processes=True) as swarm:
        assert swarm.run(step_with_a_wrong_clock) == [[2, 2, 2]] * 2
