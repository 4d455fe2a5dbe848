"""Timeouts, cancellations and broken links at each phase of a round."""

import concurrent.futures

import pytest
import torch

from averaging import AveragingError, NoGroupError, RoundInDoubtError
from peers.admission import handshake
from peers.timeouts import SILENCE_SECONDS
from tests.faults.tools import PATTERN, PHASES, always_lead, checked_round, finish_checked_step, start_checked_step
from tests.helpers import PATIENCE, eventually, step_all, wait_for_links

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize("how", ["timeout", "cancel"])
@pytest.mark.parametrize("phase", PHASES)
def test_a_step_ends_in_any_phase_and_the_others_agree_without_it(run, shared_swarm, phase, how):
    quitter, *others = averagers = [run.averager([PATTERN.clone()], target_group_size=3) for _ in range(3)]
    wait_for_links(averagers)
    always_lead(others[0])
    stalls = [shared_swarm.stall(each.dht, at=phase) for each in others]
    futures = [start_checked_step(each, 10 + rank) for rank, each in enumerate(others)]
    own = start_checked_step(quitter, 1, timeout=3 if how == "timeout" else None)

    if how == "cancel":
        eventually(lambda: any(stall.done() for stall in stalls))
        assert own.cancel()
    with pytest.raises(AveragingError if how == "timeout" else concurrent.futures.CancelledError):
        own.result(PATIENCE)

    for each in others:
        shared_swarm.resume(each.dht)
    results = [finish_checked_step(each, future) for each, future in zip(others, futures, strict=True)]
    assert results[0].digest == results[1].digest
    if how == "timeout" and quitter.peer_id in results[0]:
        assert isinstance(own.exception(), RoundInDoubtError), "it must not claim that nobody applied the round"
    with quitter.get_tensors() as (tensor,):
        assert torch.equal(tensor, PATTERN)


@pytest.mark.parametrize("setting", ["allreduce_timeout", "next_chunk_timeout"])
def test_without_retries_an_aborted_round_raises_with_the_reason(run, shared_swarm, setting):
    averagers = run.group([[PATTERN.clone()], [PATTERN.clone()]], **{setting: 0.3})
    shared_swarm.stall(0, at="reduce")
    futures = [start_checked_step(each, rank, allow_retries=False) for rank, each in enumerate(averagers)]
    with pytest.raises(AveragingError, match=r"nobody applied it.*(allreduce_timeout|no chunk)"):
        futures[1].result()


def test_one_broken_link_does_not_fail_every_retry(run, shared_swarm):
    averagers = [run.averager([PATTERN.clone()], target_group_size=4) for _ in range(4)]
    wait_for_links(averagers)
    always_lead(averagers[2])
    shared_swarm.partition(0, 1, at="reduce")
    assert all(len(result) == 4 and result.attempts > 1 for result in checked_round(averagers))


def test_a_link_that_breaks_comes_back_by_itself(run, shared_swarm):
    averagers = run.group([[PATTERN.clone()] for _ in range(3)])
    wait_for_links(averagers)
    shared_swarm.disconnect(0, at="reduce")
    assert all(len(result) == 3 and result.attempts > 1 for result in checked_round(averagers))


def test_each_side_of_a_partition_goes_on_and_they_meet_again_when_it_heals(run, shared_swarm):
    averagers = [run.averager([PATTERN.clone()], target_group_size=4) for _ in range(4)]
    wait_for_links(averagers)
    shared_swarm.partition([0, 1], [2, 3], at="contribute", after=1)
    sides = [{each.peer_id for each in side} for side in (averagers[:2], averagers[2:]) for _ in side]
    assert [set(result) for result in checked_round(averagers)] == sides
    shared_swarm.heal()
    wait_for_links(averagers)
    assert [len(result) for result in checked_round(averagers)] == [4] * 4


@pytest.mark.real
def test_another_protocol_version_gets_a_prompt_error_on_both_sides(run, swarm):
    def speak_the_future(peer, prefix):
        import averaging

        handshake.PROTOCOL_VERSION += 1
        averager = averaging.DecentralizedAverager([], peer.node, prefix=prefix)
        with pytest.raises(NoGroupError) as failure:
            averager.step()
        return str(failure.value)

    future = run.averager([], dht=swarm.add_node()).step(wait=False)
    ours = handshake.PROTOCOL_VERSION
    assert f"protocol version {ours} and this peer speaks {ours + 1}" in swarm.add_peer(
        speak_the_future, run.prefix
    ).result(120)
    with pytest.raises(NoGroupError, match=f"protocol version {ours + 1} .* same release"):
        future.result(PATIENCE)


@pytest.mark.real
@pytest.mark.parametrize("direct", [True, False])
def test_a_link_of_one_megabit_is_not_taken_for_dead(run, swarm, direct):
    tensors, nodes = (
        [torch.full([350_000], float(rank)) for rank in range(2)],
        [swarm.add_node(direct=direct) for _ in range(2)],
    )
    swarm.shape(nodes[0], mbit=1, delay=0.05)
    results = step_all(
        [run.averager([t], dht=node, target_group_size=2) for t, node in zip(tensors, nodes, strict=True)]
    )
    assert [each.attempts for each in results] == [1, 1] and tensors[0].unique().item() == 0.5
    assert results[0].seconds > SILENCE_SECONDS, "the link was not slow"
