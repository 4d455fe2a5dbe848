"""Rounds by the clock or by the swarm's samples, where each peer takes as many steps as it can."""

import time
from datetime import timedelta

import pytest
import torch

from averaging import DiLoCo, LocalSGD, SparseLoCo, SyncGradients
from averaging.protocol.wire.messages import AveragingMode
from averaging.protocol.wire.report_messages import Report
from averaging.watching.summary import summarise
from averaging.watching.watcher import Watcher
from tests.averaging.strategies.trainee import Trainee, assert_one_model, batch, team, through_a_file
from tests.helpers import history_of, together

pytestmark = pytest.mark.simulated

STEPS = 120
MOMENT = timedelta(seconds=0.2)


def one_cycle(optimizer):
    """It raises if it is stepped too often."""
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, STEPS)


@pytest.mark.parametrize(
    "strategy",
    [LocalSGD(MOMENT), DiLoCo(target_batch_size=100), SparseLoCo(MOMENT, fragments=2, delay=3)],
    ids=["local", "diloco", "sparse"],
)
def test_all_peers_count_the_fastest_one_s_steps_and_end_together_on_one_rate(run, strategy):
    trainees = team(run, strategy, 3, scheduler=one_cycle, options={"target_group_size": 3, "min_matchmaking_time": 5})

    def train(trainee):
        own_steps = 0
        while trainee.handle.steps < STEPS:
            time.sleep(0.05 if trainee.rank == 2 else 0.002)
            trainee.train([own_steps])
            own_steps += 1
            assert own_steps == 1 or trainee.scheduler.last_epoch == trainee.handle.steps
        trainee.handle.flush()
        return own_steps

    counts = together(train, trainees)
    assert_one_model(trainees)
    assert {(each.handle.steps, each.scheduler.last_epoch) for each in trainees} == {(STEPS, STEPS)}
    assert counts[2] < STEPS
    assert history_of(trainees[0].handle).known.progress.position.samples == 4 * sum(counts) * getattr(
        strategy, "fragments", 1
    )


def test_each_peer_s_change_weighs_as_its_samples(run):
    weights = [torch.nn.Parameter(torch.zeros(1, dtype=torch.float64)) for _ in range(2)]
    optimizers = [torch.optim.SGD([each], 1.0) for each in weights]
    strategy = DiLoCo(target_batch_size=30, outer_lr=1, outer_momentum=0)
    handles = [run.attach(each, strategy, min_peers=2, target_group_size=2) for each in optimizers]

    def train(rank):
        for steps in range(1, 100_000):
            time.sleep(0.02 * rank)
            weights[rank].grad = torch.full([1], 1.0 + rank, dtype=torch.float64)
            handles[rank].record(3)
            optimizers[rank].step()
            if handles[rank].last_round:
                return steps

    fast, slow = together(train, range(2))
    assert 3 * (fast + slow) >= 30 and sorted(handles[0].last_round.weights.values()) == sorted([3 * fast, 3 * slow])
    assert weights[0].item() == weights[1].item() == pytest.approx(-(fast * fast + slow * 2 * slow) / (fast + slow))


def test_a_peer_that_is_alone_holds_a_round_at_each_target_and_resumes_with_its_count(run):
    rounds = []
    first = Trainee().attach(run, LocalSGD(target_batch_size=10), on_round=rounds.append)
    first.train(range(5))
    saved = through_a_file(first.handle.state_dict())
    first.handle.shutdown()
    Trainee().attach(run, LocalSGD(target_batch_size=10), on_round=rounds.append, resume=saved).train([5])
    assert [sum(each.weights.values()) for each in rounds] == [12, 12]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DiLoCo(), "either every"),
        (lambda: SparseLoCo(5, target_batch_size=9), "either every"),
        (lambda: DiLoCo(timedelta(0)), "above 0"),
        (lambda: LocalSGD(MOMENT, statistics_every=3), "in the unit"),
        (lambda: LocalSGD(MOMENT, statistics_every=MOMENT * 1.5), "a multiple"),
    ],
)
def test_a_period_that_is_unclear_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_status_names_the_peer_that_the_others_wait_for(run, shared_swarm):
    trainees = team(run, SyncGradients(), 2, options={"target_group_size": 2, "min_matchmaking_time": 5})
    together(lambda each: [(time.sleep(0.3 * each.rank), each.step(batch(0, 0))) for _ in range(5)], trainees)
    with Watcher(shared_swarm.nodes[4], run.prefix, None) as watcher:
        (status,) = watcher.look()
    assert status.bottleneck.peer == str(trainees[1].handle.peer_id) and "target_batch_size" in status.bottleneck.remedy


@pytest.mark.parametrize(
    ("rates", "waiting", "named"), [([9, 9, 2], 0.6, "c"), ([9, 9, 2], 0.1, None), ([9] * 3, 0.6, None)]
)
def test_status_names_a_slow_link_only_where_the_others_wait(rates, waiting, named):
    reports = {
        peer: Report(AveragingMode.NODE, 1, 1.0, rate, 1, 0, (), pace=1.0, waiting=waiting)
        for peer, rate in zip("abc", rates, strict=True)
    }
    assert getattr(summarise("run", reports, (), "").bottleneck, "peer", None) == named
