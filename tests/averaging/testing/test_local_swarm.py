import os
import re
import subprocess
import sys
import time

import psutil
import pytest
import torch

from averaging import DecentralizedAverager
from averaging.testing import LocalSwarm, PeerFailedError
from tests.faults.tools import PATTERN, checked_round
from tests.helpers import eventually, is_gone, start_script, step_all, wait_for_links


@pytest.mark.parametrize("processes", [False, True])
def test_results_and_reports_come_back_by_rank(processes):
    def average(peer, scale):
        value = torch.tensor(scale * peer.rank)
        with DecentralizedAverager([value], peer.node, prefix="p", target_group_size=peer.size) as averager:
            peer.barrier()
            peer.report(value.item())
            averager.step(timeout=60)
        return peer.rank, value.item(), os.getpid()

    reports, children = {}, set(psutil.Process().children())
    with LocalSwarm(2, processes=processes) as swarm:
        results = swarm.run(average, 4.0, on_report=reports.__setitem__)
    assert [result[:2] for result in results] == [(0, 2), (1, 2)] and reports == {0: 0, 1: 4}
    assert all((pid != os.getpid()) == processes for *_, pid in results)
    assert set(psutil.Process().children()) <= children


@pytest.mark.parametrize("processes", [False, True])
def test_a_failure_brings_its_traceback_and_does_not_wait_for_the_others(processes):
    def stumble(peer):
        if peer.rank:
            raise KeyError("lost")
        peer.barrier()

    with LocalSwarm(2, processes=processes) as swarm, pytest.raises(PeerFailedError) as failure:
        swarm.run(stumble)
    assert list(failure.value.tracebacks) == [1]
    assert "in stumble" in str(failure.value) and "KeyError: 'lost'" in str(failure.value)


def test_a_process_that_dies_is_reported(swarm):
    with pytest.raises(PeerFailedError, match="status 3"):
        swarm.add_peer(lambda peer: os._exit(3)).result(120)


@pytest.mark.parametrize("processes", [False, True])
def test_a_hang_ends_in_a_timeout_with_every_peer_s_stack_and_nothing_left(processes):
    def hang_here(peer):
        peer.report("up")
        for _ in range(360_000):
            time.sleep(0.01)

    children = set(psutil.Process().children())
    with LocalSwarm(2, processes=processes) as swarm:
        peers = swarm.start(hang_here)
        assert [peer.next_report() for peer in peers] == ["up"] * 2
        with pytest.raises(TimeoutError, match=r"(?s)Peer 0:.*hang_here.*Peer 1:.*hang_here"):
            peers[0].result(0.1)
        with pytest.raises(TimeoutError, match=r"ranks \[0, 1\]"):
            swarm.run(hang_here, timeout=0.1)
    assert set(psutil.Process().children()) <= children
    eventually(lambda: all(peer.outcome.done() for peer in peers))


@pytest.mark.parametrize("processes", [False, True])
def test_a_kill_that_was_aimed_before_the_run_strikes_in_its_phase(processes):
    def average(peer):
        value = torch.full([100_000], float(peer.rank))
        with DecentralizedAverager([value], peer.node, prefix="p", target_group_size=3) as averager:
            wait_for_links([averager], 2)
            peer.barrier()
            attempts = averager.step(timeout=60).attempts
            peer.barrier()
            return attempts, value.unique().item()

    with LocalSwarm(3, processes=processes) as swarm:
        struck = swarm.kill(2, at="reduce")
        assert swarm.run(average) == [(1, 0.5), (1, 0.5), None] and struck.result(60) is None


def test_a_peer_that_was_killed_beforehand_gives_none_and_a_fault_that_never_strikes_is_called_off():
    with LocalSwarm(2) as swarm:
        swarm.kill(1)
        waiting = swarm.freeze(0, at="plan")
        assert swarm.run(lambda peer: peer.barrier() or peer.node.is_alive()) == [True, None]
    assert waiting.cancelled()


def test_a_frozen_node_is_dropped_and_comes_back_when_resumed(run, shared_swarm):
    averagers = [run.averager([PATTERN.clone()], target_group_size=3) for _ in range(3)]
    wait_for_links(averagers)
    shared_swarm.freeze(2)
    assert [len(result) for result in checked_round(averagers[:2])] == [2, 2]
    wait_for_links(averagers[:2])
    shared_swarm.resume(2)
    wait_for_links(averagers)
    assert len(checked_round(averagers)[0]) == 3


def test_a_delay_is_paid_by_every_message(run, shared_swarm):
    averagers = run.group([[torch.ones(1)], [torch.zeros(1)]])
    shared_swarm.shape(0, delay=0.3)
    assert step_all(averagers)[1].seconds > 2 * 0.3


def test_a_fault_for_an_unknown_peer_or_phase_is_explained(swarm):
    with pytest.raises(ValueError, match="not a rank"):
        swarm.kill(7)
    with pytest.raises(ValueError, match=r"announce.*commit"):
        swarm.freeze(swarm.bootstrap, at="lunch")


USER_TESTS = """
import sys, pytest

def test_unused_it_costs_nothing():
    assert "torch" not in sys.modules

def averagers(swarm):
    import averaging
    return [averaging.DecentralizedAverager([], node, prefix="p", target_group_size=2) for node in swarm.nodes]

@pytest.mark.local_swarm(peers=2)
def test_plain(local_swarm):
    assert [len(each.result()) for each in [a.step(wait=False) for a in averagers(local_swarm)]] == [2, 2]

@pytest.mark.asyncio
@pytest.mark.local_swarm(2)
async def test_async(local_swarm):
    assert [len(await each) for each in [a.step(wait=False) for a in averagers(local_swarm)]] == [2, 2]

@pytest.mark.local_swarm(1, timeout=3)
def test_hangs(local_swarm):
    averagers(local_swarm)[0].step()
"""


def test_the_fixture_works_in_another_project(tmp_path):
    (tmp_path / "test_theirs.py").write_text(USER_TESTS)
    out = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True, timeout=170
    ).stdout
    assert "1 failed, 3 passed" in out and re.search(r"(?s)The test hung for 3 s.*in test_hangs", out), out


def test_peers_end_when_the_swarm_s_owner_is_killed():
    script = """
        import time
        from averaging.testing import LocalSwarm
        swarm = LocalSwarm(2, processes=True)
        for peer in swarm.start(lambda peer: peer.report("up") or time.sleep(3600)):
            peer.next_report()
        swarm.freeze(1)
        print("up", flush=True)
        time.sleep(3600)
    """
    with start_script(script) as owner:
        try:
            assert owner.stdout.readline() == "up\n"
            children = psutil.Process(owner.pid).children(recursive=True)
            eventually(lambda: psutil.STATUS_STOPPED in [each.status() for each in children])
        finally:
            owner.kill()
    assert len(children) == 5
    eventually(lambda: all(map(is_gone, children)))
