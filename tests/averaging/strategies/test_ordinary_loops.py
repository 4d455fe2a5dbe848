"""A script that trains alone trains the same with `attach` and `range`, and nothing else."""

import copy
import math
import random as pythons_random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import clip_grad, clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler as schedules

from averaging import DiLoCo, LocalSGD, NoGroupError, SyncGradients
from averaging.replica import randomness
from averaging.torch_glue.clipping import Clipping, clip
from averaging.training import own_data
from tests.averaging.strategies.trainee import Trainee, assert_one_model, batch, decaying, team, through_a_file
from tests.helpers import copies, eventually, random, together, wait_for_links

pytestmark = pytest.mark.simulated

LOCAL = [LocalSGD(2, max_delay=0), DiLoCo(2)]
each_kind = pytest.mark.parametrize("strategy", [SyncGradients(), *LOCAL], ids=lambda each: each.name)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05)


def rate_of(step):
    return 0.05 * math.cos(step / 30)


def used_rates(trainee):
    """Those that the optimizer really steps with. Call it before `attach`."""
    rates = []
    trainee.optimizer.register_step_post_hook(lambda it, *_: rates.append(float(it.param_groups[0]["lr"])))
    return rates


def by_hand(trainee, steps):
    for step in steps:
        trainee.optimizer.param_groups[0]["lr"] = rate_of(step)
        trainee.train([step])


@each_kind
def test_range_keeps_a_late_joiner_on_the_schedule_and_ends_on_one_model(run, strategy):
    first, late = Trainee(0), Trainee(1, seed=1)
    rates = used_rates(late)
    by_hand(first.attach(run, strategy), range(20))
    late.attach(run, strategy)
    together(lambda each: by_hand(each, each.handle.range(30)), [first, late])
    assert rates == [rate_of(step) for step in range(20, 30)]
    reference = Trainee()
    for step in range(30):
        reference.optimizer.param_groups[0]["lr"] = rate_of(step)
        reference.step(torch.cat([batch(rank, step) for rank in range(1 + (step >= 20))]))
    assert_one_model([first, late], reference if strategy.is_synchronous else None)


@each_kind
def test_a_counter_of_the_loop_s_own_is_refused_after_a_late_join(run, strategy):
    by_hand(Trainee().attach(run, strategy), range(20))
    late = Trainee(1).attach(run, strategy)
    before = copies(late.weights)
    with pytest.raises(ValueError, match=r"20 steps off the run's.*averager\.range"):
        by_hand(late, range(20))
    torch.testing.assert_close(late.weights, before, rtol=0, atol=0)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_scheduler_that_is_left_out_is_found_also_if_it_is_made_after_attach(run, when):
    def made(optimizer):
        parts = [schedules.LinearLR(optimizer, total_iters=4), schedules.ExponentialLR(optimizer, 0.9)]
        return schedules.SequentialLR(optimizer, parts, [4])

    def start(trainee):
        trainee.scheduler = made(trainee.optimizer) if when == "before" else None
        trainee.handle = run.attach(trainee.optimizer, DiLoCo(50))
        trainee.scheduler = trainee.scheduler or made(trainee.optimizer)

    first, late, reference = Trainee(), Trainee(1), Trainee(scheduler=made)
    rates, expected = used_rates(late), used_rates(reference)
    start(first), first.train(range(20)), start(late), late.train(range(3)), reference.train(range(23))
    assert rates == pytest.approx(expected[20:], rel=1e-12)


@each_kind
def test_peers_whose_plateaus_differ_step_at_one_rate(run, strategy):
    trainees = [Trainee(rank) for rank in range(2)]
    plateaus = [schedules.ReduceLROnPlateau(each.optimizer, factor=0.5, patience=0) for each in trainees]
    rates = list(map(used_rates, trainees))
    trainees[0].attach(run, strategy).train(range(4))
    trainees[1].attach(run, strategy)

    def train(each):
        for epoch in range(3):
            each.train(range(4))
            plateaus[each.rank].step(epoch if each.rank == 0 else -epoch)  # only the first stops improving
        each.train(range(4))

    together(train, trainees)
    assert rates[0][-2:] == rates[1][-2:] == [0.005] * 2
    trainees[0].handle.shutdown(), trainees[1].train(range(4))
    assert rates[1][-1] == 0.005


@pytest.mark.parametrize("strategy", LOCAL, ids=lambda each: each.name)
def test_a_peer_with_shorter_epochs_steps_at_the_run_s_rate(run, strategy):
    trainees = [Trainee(rank) for rank in range(2)]
    by_epoch, rates = [decaying(each.optimizer) for each in trainees], list(map(used_rates, trainees))
    trainees[0].attach(run, strategy).train(range(4))
    trainees[1].attach(run, strategy)

    def train(each):
        for step in range(1, 25):
            each.train([step])
            if step % [10, 3][each.rank] == 0:
                by_epoch[each.rank].step()

    together(train, trainees)
    assert rates[0][-2:] == rates[1][-2:] == pytest.approx([0.02 * 0.9**2] * 2)


CLIPS = {
    "norm": lambda weights: clip_grad_norm_(weights, 0.1),
    "largest": lambda weights: clip_grad_norm_(iter(weights), max_norm=0.05, norm_type="inf"),
    "value": lambda weights: clip_grad_value_(weights, 0.02),
    "parts": lambda weights: [clip_grad_norm_(weights[:2], 0.05), clip_grad_norm_(weights[2:], 0.2)],
    "in two calls": lambda weights: torch.nn.utils.clip_grads_with_norm_(
        weights, 0.1, torch.nn.utils.get_total_norm([each.grad for each in weights])
    ),
}


def clipped_step(trainee, inputs, clipping):
    trainee.optimizer.zero_grad()
    trainee.loss(inputs).backward()
    clipping(trainee.weights)
    trainee.optimizer.step()


@pytest.mark.parametrize("kind", CLIPS)
def test_clipping_in_the_loop_equals_one_process_also_on_a_peer_that_has_finished(run, kind):
    trainees, reference = team(run, SyncGradients(), 3, optimizer=sgd), Trainee(optimizer=sgd)
    lengths = [6, 6, 2]

    def train(each):
        for step in range(lengths[each.rank]):
            clipped_step(each, batch(each.rank, step), CLIPS[kind])
        each.handle.flush()

    together(train, trainees)
    for step in range(6):
        clipped_step(
            reference, torch.cat([batch(rank, step) for rank in range(3) if step < lengths[rank]]), CLIPS[kind]
        )
    assert_one_model(trainees, reference)


def test_with_a_target_batch_size_the_sum_is_clipped_and_shutdown_leaves_torch_as_it_was(run):
    real = clip_grad.clip_grad_norm_.__closure__[0].cell_contents
    trainee, reference = Trainee(optimizer=sgd).attach(run, SyncGradients(target_batch_size=3)), Trainee(optimizer=sgd)
    for step in range(3):
        clipped_step(trainee, batch(0, step), CLIPS["norm"])
    clipped_step(reference, torch.cat([batch(0, step) for step in range(3)]), CLIPS["norm"])
    assert_one_model([trainee], reference)
    trainee.handle.shutdown()
    assert clip_grad.clip_grad_norm_.__closure__[0].cell_contents is real


@settings(max_examples=40)
@given(st.lists(st.sampled_from(list(CLIPS)), min_size=1, max_size=3), st.floats(1e-3, 1e3), st.booleans())
def test_clips_are_undone_and_repeated_unless_the_loop_has_added_noise_since(kinds, scale, adds_noise):
    weights = [torch.zeros(5, dtype=torch.float64, requires_grad=True) for _ in range(4)]
    raw = [scale * random(5, seed=seed).double() for seed in range(4)]
    for weight, gradient in zip(weights, raw, strict=True):
        weight.grad = gradient.clone()
    watcher = Clipping(lambda: weights)
    try:
        [CLIPS[kind](weights) for kind in kinds], [each.grad.add_(1) for each in weights if adds_noise]
        clipped = copies(each.grad for each in weights)
        watcher.undo()
    finally:
        watcher.close()
    torch.testing.assert_close([each.grad for each in weights], clipped if adds_noise else raw)
    clip(weights, watcher.take())
    torch.testing.assert_close([each.grad for each in weights], clipped)


@each_kind
def test_a_peer_that_does_not_record_weighs_like_those_that_do(run, strategy):
    trainees = team(run, strategy, 3)
    handles, trainees[0].handle = [each.handle for each in trainees], None
    together(lambda each: each.train(range(2), 8), trainees)
    assert list(handles[1].last_round.weights.values()) == [8 if strategy.is_synchronous else 16] * 3
    if strategy.is_synchronous:
        reference = Trainee()
        [reference.step(torch.cat([batch(rank, step, 8) for rank in range(3)])) for step in range(2)]
        assert_one_model(trainees, reference)


def test_samplers_with_other_seeds_read_each_item_once_and_a_second_sampler_stays_apart(run):
    first, second = team(run, SyncGradients(), 2)
    indices = iter(first.handle.sampler(64, seed=7))
    seen = [next(indices) for _ in range(20)]
    together(lambda each: each.train(range(1)), [first, second])
    eventually(lambda: second.handle._trainer.data.passes())
    others = iter(second.handle.sampler(64, seed=8))
    seen += [next(others) for _ in range(44)]
    assert sorted(seen) == list(range(64))
    apart = iter(second.handle.sampler(64, seed=9))
    assert sorted(next(apart) for _ in range(64)) == list(range(64))


def draws():
    loader = torch.utils.data.DataLoader(range(99), shuffle=True, generator=torch.Generator().manual_seed(0))
    ranks = torch.utils.data.DistributedSampler(range(99), 1, 0)
    return lambda: [torch.rand(()).item(), np.random.rand(), pythons_random.random(), [*loader.sampler], [*ranks]]


@pytest.mark.parametrize(("process", "seed"), [(b"other", 0), (b"other", 1), (b"same", 0)])
def test_only_a_peer_with_another_s_seed_in_another_process_gets_new_streams(run, monkeypatch, process, seed):
    def seeded(seed, token):
        torch.manual_seed(seed), np.random.seed(seed), pythons_random.seed(seed)
        monkeypatch.setattr(randomness, "_TOKEN", token)
        return draws()

    first, second = Trainee(), Trainee(1)
    untouched = seeded(seed, process)()
    seeded(0, b"same"), first.attach(run, SyncGradients())
    draw = seeded(seed, process)
    second.attach(run, SyncGradients())
    are_equal = [ours == theirs for ours, theirs in zip(draw(), untouched, strict=True)]
    assert are_equal == [(process, seed) != (b"other", 0)] * 5


def test_a_peer_that_keeps_reading_another_s_batches_is_refused(run, monkeypatch):
    monkeypatch.setattr(own_data, "SAME_STEPS", 10)
    first, twin = Trainee().attach(run, DiLoCo(2)), Trainee()
    first.train(range(2)), twin.attach(run, DiLoCo(2))
    wait_for_links([first.handle, twin.handle])
    together(lambda each: each.train(range(2, 14)), [first, twin])
    with pytest.raises(ValueError, match=r"same batches.*averager\.sampler"):
        twin.train([14])
    first.train([14])


def sitting(run, lr, make_scheduler, steps, **options):
    trainee = Trainee(
        optimizer=lambda weights: torch.optim.AdamW(weights, lr, weight_decay=lr), scheduler=make_scheduler
    )
    with trainee.attach(run, SyncGradients(), **options).handle:
        trainee.train(range(steps))
        return through_a_file(trainee.handle.state_dict()), trainee.optimizer.param_groups[0]


def cosine(length):
    return lambda optimizer: schedules.CosineAnnealingLR(optimizer, length)


@pytest.mark.parametrize("before", [cosine(20), None], ids=["cosine", "none"])
@pytest.mark.parametrize("after", [cosine(40), decaying, None], ids=["longer", "another", "none"])
def test_an_edited_script_goes_on_as_if_it_had_always_been_so(run, before, after):
    saved, _ = sitting(run, 0.01, before, 10)
    _, group = sitting(run, 0.002, after, 3, resume=saved)
    _, expected = sitting(run, 0.002, after, 13)
    assert (group["lr"], group["weight_decay"]) == pytest.approx((expected["lr"], 0.002))


def test_a_rate_that_training_has_lowered_stays_unless_the_script_is_edited(run):
    def sit(lr, **options):
        trainee = Trainee(optimizer=lambda weights: torch.optim.Adam(weights, lr))
        plateau = schedules.ReduceLROnPlateau(trainee.optimizer, factor=0.5, patience=0)
        with run.attach(trainee.optimizer, SyncGradients(), **options) as handle:
            at_start = trainee.optimizer.param_groups[0]["lr"]
            trainee.train(range(2)), plateau.step(1), plateau.step(2)
            return copy.deepcopy(handle.state_dict()), at_start

    saved, _ = sit(0.01)
    assert (sit(0.01, resume=saved)[1], sit(0.1, resume=saved)[1]) == pytest.approx((0.005, 0.05))


def test_a_joiner_takes_the_live_run_s_rate_into_its_own_tensor(run):
    Trainee(optimizer=lambda weights: torch.optim.Adam(weights, 0.03)).attach(run, SyncGradients()).train(range(2))
    rate = torch.tensor(0.5)
    late = Trainee(optimizer=lambda weights: torch.optim.Adam(weights, rate)).attach(run, SyncGradients())
    assert late.optimizer.param_groups[0]["lr"] is rate and rate.item() == pytest.approx(0.03)


def test_a_scaled_loop_goes_on_after_an_error_in_its_step(run):
    trainee, scaler = Trainee().attach(run, SyncGradients(), min_peers=2, timeout=1), torch.amp.GradScaler("cpu")
    for step in range(2):
        scaler.scale(trainee.loss(batch(0, step))).backward()
        with pytest.raises(NoGroupError):
            scaler.step(trainee.optimizer)
        scaler.update()


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs a torch that has grad_dtype")
def test_gradients_of_a_wider_dtype_add_up_to_a_target(run):
    weight = torch.zeros(2, dtype=torch.bfloat16, requires_grad=True)
    weight.grad_dtype = torch.float32
    run.attach(optimizer := torch.optim.SGD([weight], 1), SyncGradients(target_batch_size=2))
    for value in (1.0, 3.0):
        weight.grad = torch.full([2], value)
        optimizer.step()
    assert weight.tolist() == [-2, -2]
