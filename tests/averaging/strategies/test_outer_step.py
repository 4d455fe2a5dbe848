"""DiLoCo's default outer step."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from averaging import DiLoCo
from averaging.strategies import Outcome
from averaging.strategies.outer_rules import Following
from tests.averaging.strategies.trainee import Trainee, assert_one_model, decaying, team, through_a_file
from tests.helpers import all_same, copies, together, weighted_mean

pytestmark = pytest.mark.simulated

EVERY = 2


class Reference:
    """Workers in one process, and torch's Nesterov SGD with the rate and momentum that the manual gives."""

    def __init__(self, count):
        self.workers = [Trainee(rank) for rank in range(count)]
        self.anchors = copies(self.workers[0].weights)
        self.outer = torch.optim.SGD(self.anchors, 1, momentum=0.5, nesterov=True)
        self.rounds = 0

    def round(self, steps, sizes):
        """Return the mean of the workers' weights."""
        for worker, size in zip(self.workers, sizes, strict=False):
            worker.train(steps, size)
        columns = zip(*(each.weights for each in self.workers[: len(sizes)]), strict=True)
        means = [weighted_mean([each.detach() for each in column], sizes) for column in columns]
        peers = sum(sizes) ** 2 / sum(each**2 for each in sizes)
        momentum = min(1 - 1 / (2 * peers**0.5 - 1), self.rounds / (self.rounds + 3))
        self.outer.param_groups[0].update(lr=0.8 + 0.2 / peers, momentum=momentum)
        for anchor, mean in zip(self.anchors, means, strict=True):
            anchor.grad = anchor - mean
        self.outer.step()
        self.rounds += 1
        for worker in self.workers:
            torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(self.anchors), worker.weights)
        return means


def play(trainees, reference, rounds, sizes):
    for first in range(EVERY * rounds.start, EVERY * rounds.stop, EVERY):
        steps = range(first, first + EVERY)
        together(lambda each, steps=steps: each.train(steps, sizes[each.rank]), trainees)
        means = reference.round(steps, sizes)
        assert_one_model(trainees, reference.workers[0])
    return means


def flush(trainees):
    together(lambda each: each.handle.flush(), trainees)
    assert_one_model(trainees)


@pytest.mark.parametrize("sizes", [[4, 4], [4, 4, 4, 4], [1, 2, 30]], ids=str)
def test_it_follows_the_members_and_their_weights(run, sizes):
    play(team(run, DiLoCo(EVERY), len(sizes)), Reference(len(sizes)), range(9), sizes)


def test_it_follows_them_as_they_leave(run):
    trainees, reference = team(run, DiLoCo(EVERY), 4, options={"min_peers": 1, "target_group_size": 4}), Reference(4)
    play(trainees, reference, range(6), [4] * 4)
    for count, rounds in ((3, range(6, 8)), (2, range(8, 10)), (1, range(10, 12))):
        trainees.pop().handle.shutdown()
        play(trainees, reference, rounds, [4] * count)


@pytest.mark.parametrize("strategy", [DiLoCo(3), DiLoCo(4, fragments=2, delay=1)], ids=repr)
def test_a_peer_that_is_alone_trains_as_it_would_without_peermean(run, strategy):
    (alone,), plain = team(run, strategy, 1, scheduler=decaying), Trainee(scheduler=decaying)
    alone.train(range(25)), plain.train(range(25))
    flush([alone])
    assert_one_model([alone], plain)
    assert not alone.handle.state_dict()["metadata"]["strategy"]["velocities"]


def test_a_flush_after_a_round_takes_back_what_momentum_has_added_and_only_once(run):
    trainees, reference = team(run, DiLoCo(EVERY), 3), Reference(3)
    means = play(trainees, reference, range(6), [4] * 3)
    expected = [
        mean + (1 - (0.8 + 0.2 / 3)) * anchor.grad for mean, anchor in zip(means, reference.anchors, strict=True)
    ]
    flush(trainees)
    torch.testing.assert_close(trainees[0].weights, expected, rtol=1e-9, atol=1e-9)
    flushed = copies(trainees[0].weights)
    flush(trainees)
    assert all_same([flushed, trainees[0].weights])


def test_a_flush_within_a_period_takes_the_plain_mean_less_the_lead_that_was_not_trained_on(run):
    trainees, reference = team(run, DiLoCo(EVERY), 2), Reference(2)
    play(trainees, reference, range(6), [4, 4])
    lead = math.prod(reference.outer.param_groups[0][key] for key in ("lr", "momentum"))
    halves = [lead / 2 * reference.outer.state[each]["momentum_buffer"] for each in reference.anchors]
    together(lambda each: each.train([12]), trainees)
    flush(trainees)
    expected = [mean + half for mean, half in zip(reference.round([12], [4, 4]), halves, strict=True)]
    torch.testing.assert_close(trainees[0].weights, expected, rtol=1e-9, atol=1e-9)


def test_a_resumed_run_goes_on_with_its_momentum(run):
    trainees, reference = team(run, DiLoCo(EVERY), 2), Reference(2)
    play(trainees, reference, range(2), [4, 4])
    saved = [through_a_file(each.handle.state_dict()) for each in trainees]
    for each in trainees:
        each.handle.shutdown()
    trainees = team(run, DiLoCo(EVERY), 2, seed=5)
    for each, state in zip(trainees, saved, strict=True):
        each.handle.load_state_dict(state)
    play(trainees, reference, range(2, 5), [4, 4])


def test_one_explicit_setting_fixes_both():
    assert DiLoCo(2, outer_lr=0.5) == DiLoCo(2, 0.5, 0.9) and DiLoCo(2, outer_momentum=0) == DiLoCo(2, 0.7, 0)


@given(st.lists(st.floats(1, 10_000), min_size=40, max_size=40))
def test_no_sequence_of_sizes_makes_it_unstable_where_a_period_reaches_the_minimum(sizes):
    rule, position, velocity = Following(1), 1.0, 0.0
    for peers in sizes:
        step = rule.step(Outcome({}, 1.0, False, peers=peers), 0)
        velocity = step.momentum * velocity + position
        position -= step.rate * (position + step.lead * velocity)
    assert abs(position) < 1e-3
