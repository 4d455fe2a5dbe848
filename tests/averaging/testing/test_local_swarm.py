import os
import time

import psutil
import pytest
import torch

from averaging import DecentralizedAverager
from averaging.testing import LocalSwarm, PeerFailedError
from tests.helpers import eventually, is_gone, start_script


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


def test_a_hang_ends_in_a_timeout():
    with LocalSwarm(1, processes=True) as swarm, pytest.raises(TimeoutError, match=r"ranks \[0\]"):
        swarm.run(lambda peer: time.sleep(3600), timeout=0.5)


def test_peers_end_when_the_swarm_s_owner_is_killed():
    script = """
        import time
        from averaging.testing import LocalSwarm
        LocalSwarm(1, processes=True).run(lambda peer: print("up", flush=True) or time.sleep(3600))
    """
    with start_script(script) as owner:
        try:
            assert owner.stdout.readline() == "up\n"
            children = psutil.Process(owner.pid).children(recursive=True)
        finally:
            owner.kill()
    assert len(children) == 3
    eventually(lambda: all(map(is_gone, children)))
