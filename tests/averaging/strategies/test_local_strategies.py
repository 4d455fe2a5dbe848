import copy

import pytest
import torch

from averaging import DiLoCo, LocalSGD
from tests.averaging.strategies.trainee import Trainee, assert_one_model, momentum_sgd, team
from tests.helpers import all_same, copies, eventually, history_of, together, weighted_mean

pytestmark = pytest.mark.simulated

SIZES = [2, 6]


def second_moments(trainee):
    return [trainee.optimizer.state[each]["exp_avg_sq"] for each in trainee.weights]


def round_has_ended(trainees):
    return eventually(lambda: all(history_of(each.handle)._round.is_over for each in trainees))


@pytest.mark.parametrize("statistics_every", [3, 6])
def test_local_sgd_matches_a_reference_that_merges_one_step_late(run, statistics_every):
    trainees = team(run, LocalSGD(every=3, statistics_every=statistics_every), 2)
    references, pending = [Trainee(rank) for rank in range(2)], None
    for step in range(1, 14):
        for each in [*trainees, *references]:
            each.train([step], SIZES[each.rank])
        for live, sent, mean, is_moment in pending or ():
            merged = mean + (live.data - sent)
            live.data.copy_(merged.maximum(mean.minimum(live.data)) if is_moment else merged)
        pending = None
        if step % 3 == 0:
            round_has_ended(trainees)
            kinds = [([each.weights for each in references], False)]
            kinds += [([second_moments(each) for each in references], True)] * (step % statistics_every == 0)
            pending = [
                (live, live.detach().clone(), weighted_mean(column, SIZES), is_moment)
                for lists, is_moment in kinds
                for column in zip(*lists, strict=True)
                for live in column
            ]
        for trainee, reference in zip(trainees, references, strict=True):
            torch.testing.assert_close(trainee.weights, reference.weights, rtol=1e-9, atol=1e-9)
            torch.testing.assert_close(second_moments(trainee), second_moments(reference), rtol=1e-9, atol=1e-12)


def test_a_fast_peer_trains_on_while_it_waits_and_loses_nothing(run):
    (fast, slow), alone = team(run, LocalSGD(every=2), 2, optimizer=momentum_sgd), Trainee(optimizer=momentum_sgd)
    fast.train(range(50)), alone.train(range(50))
    assert all_same([fast.weights, alone.weights]) and fast.handle.last_round is None
    slow.train(range(2))
    together(lambda each: each.handle.flush(), [fast, slow])
    assert_one_model([fast, slow])
    assert fast.handle.last_round.weights == {fast.handle.peer_id: 48 * 4, slow.handle.peer_id: 0}


def test_with_no_delay_local_sgd_is_plain_periodic_averaging(run):
    trainees = team(run, LocalSGD(every=2, max_delay=0), 2, optimizer=momentum_sgd)
    references = [Trainee(rank, optimizer=momentum_sgd) for rank in range(2)]
    together(lambda each: each.train(range(6)), trainees)
    for first in range(0, 6, 2):
        for each in references:
            each.train([first, first + 1])
        for one, other in zip(*(each.weights for each in references), strict=True):
            other.data.copy_(one.data.lerp_(other.data, 0.5))
    assert_one_model(trainees, references[0])


class DiLoCoReference:
    """Streaming DiLoCo in one process, with torch's own Nesterov SGD as the outer optimizer."""

    def __init__(self, fragments, every, delay):
        self.workers = [Trainee(rank) for rank in range(2)]
        self._anchors = copies(self.workers[0].weights)
        self._outer = torch.optim.SGD(self._anchors, 0.7, momentum=0.9, nesterov=True)
        self._fragments, self._every, self._delay, self._due = fragments, every, delay, {}

    def step(self, step, skips_round=False):
        for worker in self.workers:
            worker.train([step], SIZES[worker.rank])
        self._merge(step)
        for number, indices in enumerate(self._fragments, 1):
            if (step - number * self._every // len(self._fragments)) % self._every == 0 and not skips_round:
                self._due[step + self._delay] = {
                    i: [each.weights[i].detach().clone() for each in self.workers] for i in indices
                }
        self._merge(step)

    def _merge(self, step):
        sent = self._due.pop(step, {})
        for index, anchor in enumerate(self._anchors):
            anchor.grad = anchor - weighted_mean(sent[index], SIZES) if index in sent else None
        self._outer.step()
        for index, values in sent.items():
            for worker, value in zip(self.workers, values, strict=True):
                worker.weights[index].data.add_(self._anchors[index] - value)


@pytest.mark.parametrize(
    ("fragments", "delay"), [([[0, 1, 2, 3]], 0), ([[0, 1, 2, 3]], 4), ([[0], [1, 2, 3]], 0), ([[0], [1, 2, 3]], 1)]
)
def test_diloco_matches_the_reference(run, fragments, delay):
    trainees = team(run, DiLoCo(every=4, outer_lr=0.7, fragments=len(fragments), delay=delay), 2)
    reference = DiLoCoReference(fragments, 4, delay)
    for step in range(1, 15):
        together(lambda each, step=step: each.train([step], SIZES[each.rank]), trainees)
        reference.step(step)
        for trainee, worker in zip(trainees, reference.workers, strict=True):
            torch.testing.assert_close(trainee.weights, worker.weights, rtol=1e-8, atol=1e-8)
        if step % 4 == 0 and (len(fragments), delay) == (1, 0):
            assert_one_model(trainees)
    together(lambda each: each.handle.flush(), trainees)
    assert_one_model(trainees)


def test_a_failed_diloco_round_loses_no_local_work(run, caplog):
    trainees = team(run, DiLoCo(every=2, outer_momentum=0.9), 2, options={"timeout": 0.3})
    reference = DiLoCoReference([range(4)], 2, 0)
    for each in trainees:  # one after the other, so that both time out
        each.train([1, 2], SIZES[each.rank])
        history_of(each.handle).known.rules.timeout = None
    together(lambda each: each.train([3, 4], SIZES[each.rank]), trainees)
    for step in range(1, 5):
        reference.step(step, skips_round=step == 2)
    assert caplog.text.count("keeps its work") == 2
    assert_one_model(trainees, reference.workers[0])


@pytest.mark.parametrize("strategy", [LocalSGD(2, max_delay=0), DiLoCo(2, outer_lr=1, outer_momentum=0)], ids=repr)
def test_a_diverged_peer_is_left_out_and_takes_the_healthy_one_s_model(run, strategy):
    (diverged, healthy), alone = team(run, strategy, 2), Trainee(1)
    together(lambda each: each.train([0]), [diverged, healthy])
    diverged.weights[0].data.fill_(torch.nan)
    together(lambda each: each.train([1]), [diverged, healthy])
    alone.train([0, 1])
    assert_one_model([diverged, healthy], alone)
    assert list(healthy.handle.last_round.excluded) == [diverged.handle.peer_id]

    together(lambda each: each.train([2, 3]), [diverged, healthy])
    assert_one_model([diverged, healthy])
    assert list(healthy.handle.last_round.weights.values()) == [8, 8], "its optimizer's state was healed too"


def test_diloco_leaves_a_frozen_parameter_alone_until_one_peer_thaws_it(run):
    trainees = team(run, DiLoCo(every=1), 2)
    frozen = copy.deepcopy([each.weights[0].requires_grad_(False) for each in trainees])
    together(lambda each: each.train([0, 1]), trainees)
    assert all_same([frozen, [each.weights[0] for each in trainees]])
    trainees[1].weights[0].requires_grad_(True)
    together(lambda each: each.train([2, 3]), trainees)
    assert_one_model(trainees)
    assert not torch.equal(frozen[0], trainees[0].weights[0])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: LocalSGD(0), "every"),
        (lambda: LocalSGD(4, statistics_every=6), "multiple"),
        (lambda: DiLoCo(4, fragments=5), "fragments"),
        (lambda: DiLoCo(4, fragments=2, delay=3), "delay"),
        (lambda: DiLoCo(4, outer_momentum=1), "outer_momentum"),
    ],
)
def test_bad_settings_are_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()
