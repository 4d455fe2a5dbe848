import pytest
import torch
from torch import nn

from averaging import DiLoCo, LocalSGD, SchemaMismatchError, SyncGradients
from tests.averaging.strategies.trainee import assert_one_model, batch, team
from tests.conftest import exactly
from tests.helpers import all_same, copies, random, start_steps, step_all, together, weighted_mean

pytestmark = pytest.mark.simulated

BITS = {"fp16": 16, "bf16": 16, "int8": 8, "int4": 4, "int2": 2}
ERRORS = {"fp16": 0.001, "bf16": 0.005, "int8": 0.015, "int4": 0.25, "int2": 0.5}
each_compression = pytest.mark.parametrize("compression", BITS)


def relative_error(value, truth):
    return ((value.double() - truth.double()).norm() / truth.double().norm()).item()


def gradient_peers(run, count, size, **options):
    parameters = [nn.Parameter(torch.zeros(size)) for _ in range(count)]
    optimizers = [torch.optim.SGD([each], 1.0) for each in parameters]
    return parameters, run.trainers(optimizers, average_parameters=False, average_gradients=True, **options)


@each_compression
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_changes_travel_small_both_ways_and_members_stay_identical(run, compression, dtype):
    start = [1000 * random(300_001, seed=9, dtype=dtype), random(5, 7, seed=8, dtype=dtype)]
    tensors = [copies(start) for _ in range(3)]
    averagers = run.group(tensors, compression=compression)
    whole = step_all(averagers)[0].bytes_sent
    changes = [random(300_001, seed=rank, dtype=dtype) for rank in range(3)]
    for own, change in zip(tensors, changes, strict=True):
        own[0] += change

    results = step_all(averagers, [1, 2, 3])

    assert all_same(tensors) and all_same([[tensors[0][1]], [start[1]]]), "what is equal everywhere does not move"
    assert relative_error(tensors[0][0] - start[0], weighted_mean(changes, [1, 2, 3])) < ERRORS[compression]
    assert all(result.bytes_sent < 1.25 * whole * BITS[compression] / (8 * dtype.itemsize) for result in results)


@each_compression
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_weights_that_are_equal_everywhere_never_move(run, compression, dtype):
    start = random(10_000, seed=0, dtype=dtype)
    tensors = [[start.clone()] for _ in range(2)]
    averagers = run.group(tensors, compression=compression)
    for number in range(4):
        step_all(averagers, [1, 3])
        assert all_same([start[::2]] if own is None else [own[0][::2]] for own in [None, *tensors])
        tensors[number % 2][0][1::2] += 1  # their neighbours in every block do


@each_compression
def test_values_past_the_range_of_fp16_are_not_clamped(run, compression):
    parameters, averagers = gradient_peers(run, 2, 1000, compression=compression)
    for each, value in zip(parameters, (1e6, 3e38), strict=True):
        each.grad = torch.full([1000], value)
    step_all(averagers)
    assert relative_error(parameters[0].grad, torch.full([1000], 1.5e38)) < 0.01


@pytest.mark.parametrize(("compression", "left"), [("int4", 0.012), ("int2", 0.1)])
@pytest.mark.parametrize("with_retries", [False, True])
def test_rounding_errors_are_repaid_once_whatever_the_weights_and_retries(
    run, shared_swarm, with_retries, compression, left
):
    parameters, averagers = gradient_peers(run, 3, 50_000, compression=compression)
    gradients = [random(50_000, seed=rank) for rank in range(3)]
    received, owed, attempts = 0, 0, []
    for number in range(30):
        for each, gradient in zip(parameters, gradients, strict=True):
            each.grad = gradient.clone()
        weights = [1, 1 + number % 3, 2 * (number % 4)]
        if with_retries and number % 3 == 1:
            shared_swarm.disconnect(0, at="reduce", after=1)
        attempts.append(step_all(averagers, weights)[1].attempts)
        received, owed = received + parameters[0].grad, owed + weighted_mean(gradients, weights)
    # Without feedback the errors would add up. With it, only those of the last rounds remain.
    assert relative_error(received, owed) < left
    assert (max(attempts) > 1) == with_retries


def test_repeated_rounds_bring_parameters_to_the_true_mean(run):
    tensors = [[torch.zeros(20_000)] for _ in range(3)]
    averagers = run.group(tensors, compression="int4")
    step_all(averagers)
    for rank, own in enumerate(tensors):
        own[0] += random(20_000, seed=rank)
    truth = weighted_mean([own[0] for own in tensors])
    for _ in range(8):
        step_all(averagers)
    assert relative_error(tensors[0][0], truth) < 1e-4


@each_compression
def test_second_moments_keep_their_order_of_magnitude(run, compression):
    parameters = [nn.Parameter(torch.zeros(50_000)) for _ in range(3)]
    optimizers = [torch.optim.Adam([each]) for each in parameters]
    exponents = torch.rand(50_000, generator=torch.Generator().manual_seed(0)) * 14 - 12
    moments = [10**exponents * (1 + rank / 2) for rank in range(3)]
    for optimizer, parameter, moment in zip(optimizers, parameters, moments, strict=True):
        optimizer.state[parameter] = {"step": torch.tensor(1.0), "exp_avg": 0 * moment, "exp_avg_sq": moment}
    truth = weighted_mean(moments)
    options = {"average_parameters": False, "average_opt_statistics": ["exp_avg_sq"], "compression": compression}

    results = step_all(run.trainers(optimizers, **options))

    assert all_same([each] for each in moments)
    assert (moments[0] / truth - 1).abs().max() < (0.3 if "int" in compression else 0.003)
    assert results[0].bytes_sent < truth.nbytes * (0.45 if "int" in compression else 0.85)


def test_a_newcomer_a_client_and_a_helper_get_by_with_no_common_reference(run):
    tensors = [[random(60_000, seed=rank)] for rank in range(4)]
    modes = [{}, {"client_mode": True}, {"auxiliary": True}]
    options = {"compression": "int8", "min_matchmaking_time": 3600}
    averagers = [run.averager(own, **mode, **exactly(3), **options) for own, mode in zip(tensors, modes, strict=False)]
    for trainers in ([0, 1], [0, 1], [0, 3], [0, 3]):
        if trainers[1] == 3 and averagers[1].client_mode:
            averagers[1].shutdown()
            averagers[1] = run.averager(tensors[3], **exactly(3), **options)
        tensors[0][0] += random(60_000, seed=7)
        truth = weighted_mean([tensors[rank][0] for rank in trainers])
        step_all(averagers)
        assert all_same(tensors[rank] for rank in trainers) and relative_error(tensors[0][0], truth) < 0.015


def test_different_settings_get_a_clear_error(run):
    averagers = [run.averager([torch.zeros(1)], compression=name, min_matchmaking_time=0.5) for name in ("int8", None)]
    with pytest.raises(SchemaMismatchError, match=r"compression differs: here it is int8, .* it is none"):
        start_steps(averagers)[0].result()


@pytest.mark.parametrize(
    "strategy", [SyncGradients(), LocalSGD(4, max_delay=2), DiLoCo(4, outer_momentum=0.5)], ids=repr
)
@pytest.mark.parametrize("compression", ["int4", "int2"])
def test_attached_peers_learn_under_few_bits_and_end_on_one_model(run, strategy, compression):
    trainees = team(run, strategy, 2, options={"compression": compression})
    before = trainees[0].loss(batch(9, 9, 200))
    together(lambda each: (each.train(range(60), 16), each.handle.flush()), trainees)
    assert_one_model(trainees)
    assert trainees[0].loss(batch(9, 9, 200)) < before / 5
