"""Timeouts, cancellations and broken links at each phase of a round."""

import concurrent.futures
import shutil
import subprocess
import sys

import pytest
import torch

from averaging import AveragingError, NoGroupError, RoundInDoubtError
from peers import handshake, link
from tests.faults.tools import PATTERN, PHASES, Dam, always_lead, checked_round, finish_checked_step, start_checked_step
from tests.helpers import PATIENCE, eventually, roster_of, wait_for_links


@pytest.mark.parametrize("how", ["timeout", "cancel"])
@pytest.mark.parametrize("phase", PHASES)
def test_a_step_ends_in_any_phase_and_the_others_agree_without_it(run, phase, how):
    quitter, *others = averagers = [run.averager([PATTERN.clone()], target_group_size=3) for _ in range(3)]
    wait_for_links(averagers)
    always_lead(others[0])
    dams = [Dam(each, phase) for each in others]
    futures = [start_checked_step(each, 10 + rank) for rank, each in enumerate(others)]
    own = start_checked_step(quitter, 1, timeout=3 if how == "timeout" else None)

    if how == "cancel":
        eventually(lambda: any(dam.is_closed for dam in dams))
        assert own.cancel()
    with pytest.raises(AveragingError if how == "timeout" else concurrent.futures.CancelledError):
        own.result(PATIENCE)

    for dam in dams:
        dam.release_from_thread()
    results = [finish_checked_step(each, future) for each, future in zip(others, futures, strict=True)]
    assert results[0].digest == results[1].digest
    if how == "timeout" and quitter.peer_id in results[0]:
        assert isinstance(own.exception(), RoundInDoubtError), "it must not claim that nobody applied the round"
    with quitter.get_tensors() as (tensor,):
        assert torch.equal(tensor, PATTERN)


@pytest.mark.parametrize("setting", ["allreduce_timeout", "next_chunk_timeout"])
def test_without_retries_an_aborted_round_raises_with_the_reason(run, setting):
    averagers = run.group([[PATTERN.clone()], [PATTERN.clone()]], **{setting: 0.3})
    Dam(averagers[0], "Mean")
    futures = [start_checked_step(each, rank, allow_retries=False) for rank, each in enumerate(averagers)]
    with pytest.raises(AveragingError, match=r"nobody applied it.*(allreduce_timeout|no chunk)"):
        futures[1].result()


def test_one_broken_link_does_not_fail_every_retry(run, swarm):
    averagers = [run.averager([PATTERN.clone()], dht=swarm.add_node(), target_group_size=4) for _ in range(4)]
    wait_for_links(averagers)
    always_lead(averagers[2])
    one, other = map(roster_of, averagers[:2])

    def break_link():
        del one.send
        one._connector._refusal = other._connector._refusal = lambda peer: "the test keeps this link broken"
        one.links[other.me].drop("the test broke it")

    Dam(averagers[0], "Mean", on_closed=break_link)
    assert all(len(result) == 4 and result.attempts > 1 for result in checked_round(averagers))


def test_a_link_that_breaks_comes_back_by_itself(run):
    averagers = run.group([[PATTERN.clone()] for _ in range(3)])
    wait_for_links(averagers)
    roster = roster_of(averagers[0])
    Dam(averagers[0], "Mean", on_closed=lambda: _cut_all(roster))
    assert all(len(result) == 3 and result.attempts > 1 for result in checked_round(averagers))


def _cut_all(roster):
    del roster.send
    for each in roster.links.values():
        each.drop("the test broke it")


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


SLOW_ROUND = """
import sys, torch, averaging, averaging.testing
with averaging.testing.LocalSwarm(2, direct=sys.argv[1] == "grpc") as swarm:
    tensors = [torch.full([250_000], float(rank)) for rank in range(2)]
    averagers = [averaging.DecentralizedAverager([t], node, prefix="p") for t, node in zip(tensors, swarm.nodes)]
    results = [future.result() for future in [each.step(wait=False, timeout=120) for each in averagers]]
    print(results[0].attempts, results[1].attempts, tensors[0].unique().item(), results[0].seconds)
"""
SLOW_LOOPBACK = "ip link set lo up mtu 1500 && tc qdisc add dev lo root tbf rate 1mbit burst 8kb latency 400ms"


@pytest.mark.parametrize("route", ["grpc", "libp2p"])
def test_a_link_of_one_megabit_is_not_taken_for_dead(route):
    in_namespace = ["unshare", "--net", "sh", "-c", f'{SLOW_LOOPBACK} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*in_namespace, "true"], capture_output=True).returncode:
        pytest.skip("needs root and iproute2, to shape a network namespace")
    done = subprocess.run(
        [*in_namespace, sys.executable, "-c", SLOW_ROUND, route], capture_output=True, text=True, timeout=170
    )
    *outcome, seconds = done.stdout.split() or [0]
    assert outcome == ["1", "1", "0.5"], done.stderr
    assert float(seconds) > link.SILENCE_SECONDS, "the link was not slow"
