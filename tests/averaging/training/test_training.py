import copy
import itertools
import math
import threading

import pytest
import torch
from torch import nn

from averaging import AveragingError, SchemaMismatchError
from tests.conftest import exactly
from tests.helpers import (
    PATIENCE,
    all_same,
    copies,
    finished,
    loss_of,
    random,
    small_model,
    start_steps,
    step_all,
    train_step,
    weighted_mean,
)

pytestmark = pytest.mark.simulated


def adam_peers(count, steps=1, **options):
    models = [small_model(rank) for rank in range(count)]
    optimizers = [torch.optim.Adam(model.parameters(), 0.01, **options) for model in models]
    for rank, _ in itertools.product(range(count), range(steps)):
        train_step(models[rank], optimizers[rank], seed=rank)
    return models, optimizers


def statistic(optimizer, name):
    return [optimizer.state[parameter][name] for parameter in optimizer.param_groups[0]["params"]]


def means(tensor_lists, weights=None):
    return [weighted_mean(column, weights) for column in zip(*tensor_lists, strict=True)]


@pytest.mark.parametrize("chosen", list(itertools.product([False, True], repeat=3))[1:])
def test_any_mix_is_averaged_and_the_rest_is_left_alone(run, chosen):
    models, optimizers = adam_peers(3)
    extras = [[random(4, seed=rank)] for rank in range(3)]
    kinds = [
        [list(model.parameters()) for model in models],
        [[each.grad for each in model.parameters()] for model in models],
        [statistic(optimizer, "exp_avg_sq") for optimizer in optimizers],
        [statistic(optimizer, "exp_avg") for optimizer in optimizers],
        extras,
    ]
    before = [[copies(own) for own in kind] for kind in kinds]
    averagers = [
        run.trainer(
            optimizer,
            average_parameters=chosen[0],
            average_gradients=chosen[1],
            average_opt_statistics=["exp_avg_sq"] * chosen[2],
            extra_tensors=own,
            **exactly(3),
        )
        for optimizer, own in zip(optimizers, extras, strict=True)
    ]

    step_all(averagers, [1, 2, 5])

    for is_averaged, kind, old in zip([*chosen, False, True], kinds, before, strict=True):
        if is_averaged:
            torch.testing.assert_close(kind[0], means(old, [1, 2, 5]))
            assert all_same(kind)
        else:
            assert all(all_same(pair) for pair in zip(kind, old, strict=True))
    assert [each.local_step for each in averagers] == [1, 1, 1]


def test_averaged_gradients_train_like_one_process_on_the_pooled_batch(run):
    models = [small_model(0) for _ in range(4)]
    *optimizers, reference = [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9) for model in models]
    averagers, sizes = run.trainers(optimizers, average_parameters=False, average_gradients=True), [2, 3, 11]
    for step in range(10):
        batch = random(sum(sizes), 6, seed=step)
        for model, inputs in zip(models, [*batch.split(sizes), batch], strict=True):
            model.zero_grad()
            model(inputs).square().mean().backward()
        step_all(averagers, sizes)
        for optimizer in [*optimizers, reference]:
            optimizer.step()
    torch.testing.assert_close(list(models[0].parameters()), list(models[3].parameters()))
    assert all_same(model.parameters() for model in models[:3])


def test_construction_changes_nothing(run):
    model = small_model(0)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    before, seed_state = copies(model.parameters()), torch.get_rng_state()
    run.trainer(optimizer, average_gradients=True, average_opt_statistics=["exp_avg_sq"])
    assert all_same([before, model.parameters()]) and torch.equal(seed_state, torch.get_rng_state())
    assert not optimizer.state and all(each.grad is None for each in model.parameters())
    assert copy.deepcopy(optimizer).state_dict() == optimizer.state_dict()


def test_a_round_that_ends_between_forward_and_backward_waits_for_the_optimizer_step(run):
    models, optimizers = adam_peers(2)
    averagers = run.trainers(optimizers)
    start, average = copies(models[0].parameters()), means([model.parameters() for model in models])
    twin, twin_optimizer = copy.deepcopy((models[0], optimizers[0]))
    train_step(twin, twin_optimizer, seed=7)

    optimizers[0].zero_grad()
    futures = start_steps(averagers)
    loss = loss_of(models[0], seed=7)
    finished(futures)
    loss.backward()
    optimizers[0].step()

    expected = [mean + (moved - old) for mean, moved, old in zip(average, twin.parameters(), start, strict=True)]
    assert all_same([models[0].parameters(), expected])


def test_free_running_trainers_lose_no_update(run):
    parameters = [nn.Parameter(torch.zeros(20_000, dtype=torch.float64)) for _ in range(3)]
    optimizers = [torch.optim.SGD([each], 1.0) for each in parameters]
    averagers, steps = run.trainers(optimizers), 0
    for _ in range(10):
        futures = start_steps(averagers)
        while not all(future.done() for future in futures):
            steps += 1
            for rank, optimizer in enumerate(optimizers):
                optimizer.zero_grad()
                (-(rank + 1) * parameters[rank].sum()).backward()
                optimizer.step()
    step_all(averagers)
    assert steps and all_same([each] for each in parameters)
    torch.testing.assert_close(parameters[0].detach(), torch.full([20_000], 2.0 * steps, dtype=torch.float64))


def test_a_second_moment_that_fell_during_the_round_stays_positive(run):
    _, optimizers = adam_peers(2)
    statistic(optimizers[0], "exp_avg_sq")[0].fill_(100)
    statistic(optimizers[1], "exp_avg_sq")[0].fill_(0)
    futures = start_steps(run.trainers(optimizers, average_opt_statistics=["exp_avg_sq"]))
    statistic(optimizers[0], "exp_avg_sq")[0].fill_(10)
    futures[0].result()
    assert statistic(optimizers[0], "exp_avg_sq")[0].eq(10).all()


def test_tensors_that_were_replaced_during_the_round_get_the_average(run):
    models, optimizers = adam_peers(2)
    futures = start_steps(run.trainers(optimizers, average_gradients=True, average_opt_statistics=["exp_avg_sq"]))
    optimizers[0].zero_grad()
    optimizers[0].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    for parameter in models[0].parameters():
        parameter.data = parameter.data.clone()
    for future in futures:
        future.result()
    assert all_same(model.parameters() for model in models)
    assert all_same([each.grad for each in model.parameters()] for model in models)
    assert all_same(statistic(optimizer, "exp_avg_sq") for optimizer in optimizers)


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        (torch.optim.Adam, {}, "exp_avg_sq"),
        (torch.optim.AdamW, {"amsgrad": True, "fused": True}, "exp_avg_sq"),
        (torch.optim.NAdam, {}, "exp_avg_sq"),
        (torch.optim.RMSprop, {"centered": True}, "square_avg"),
        (torch.optim.SGD, {"momentum": 0.9}, "momentum_buffer"),
    ],
)
def test_a_missing_statistic_is_taken_from_those_who_have_it(run, kind, options, name):
    models = [small_model(rank) for rank in range(3)]
    optimizers = [kind(model.parameters(), 0.01, **options) for model in models]
    for rank, seed in itertools.product([0, 1], range(3)):
        train_step(models[rank], optimizers[rank], seed)
    expected = means([statistic(optimizer, name) for optimizer in optimizers[:2]], [1, 3])

    step_all(run.trainers(optimizers, average_opt_statistics=[name]), [1, 3, 50])

    torch.testing.assert_close(statistic(optimizers[2], name), expected)
    assert all_same(statistic(optimizer, name) for optimizer in optimizers)
    train_step(models[2], optimizers[2], seed=9)
    assert all(each.isfinite().all() for each in models[2].parameters())
    assert all(state.get("step", 4) == 4 for state in optimizers[2].state.values())


def test_a_statistic_that_nobody_has_yet_stays_absent(run):
    _, optimizers = adam_peers(2, steps=0)
    step_all(run.trainers(optimizers, average_opt_statistics="exp_avg_sq"))
    assert not optimizers[0].state and not optimizers[1].state


def test_an_unknown_statistic_gets_an_error_that_lists_the_real_ones(run):
    (model,), (optimizer,) = adam_peers(1, steps=0)
    averager = run.trainer(optimizer, average_opt_statistics=["exp_avg_sqr"])
    train_step(model, optimizer, seed=0)
    words = "'exp_avg_sqr'.*exp_avg, exp_avg_sq, step"
    with pytest.raises(ValueError, match=words):
        averager.step()
    with pytest.raises(ValueError, match=words):
        run.trainer(optimizer, average_opt_statistics=["exp_avg_sqr"])


def test_an_optimizer_that_turns_out_to_keep_no_state_says_so(run):
    model = small_model(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    averager = run.trainer(optimizer, average_opt_statistics=["momentum_buffer"])
    train_step(model, optimizer, seed=0)
    with pytest.raises(ValueError, match="state has: nothing"):
        averager.step()


def test_a_gradient_of_one_peer_reaches_all_and_one_of_nobody_stays_none(run):
    parameters = [[nn.Parameter(torch.zeros(3)) for _ in range(2)] for _ in range(2)]
    parameters[0][0].grad = torch.full([3], 8.0)
    optimizers = [torch.optim.SGD(own, 0.1) for own in parameters]
    step_all(run.trainers(optimizers, average_gradients=True), [1, 3])
    assert all(own[0].grad.tolist() == [2, 2, 2] and own[1].grad is None for own in parameters)


def test_a_frozen_parameter_costs_nothing_and_may_be_unfrozen(run):
    frozen = [nn.Parameter(torch.full([1_000_000], float(rank)), requires_grad=False) for rank in range(2)]
    optimizers = [torch.optim.Adam([each, nn.Parameter(torch.zeros(2))]) for each in frozen]
    averagers = run.trainers(optimizers, average_gradients=True, average_opt_statistics=["exp_avg_sq"])

    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        results = step_all(averagers)
    assert max(event.cpu_memory_usage for event in profile.events()) < 10_000
    assert all(result.bytes_sent < 10_000 for result in results)
    assert frozen[0].eq(0).all() and frozen[1].eq(1).all() and frozen[0]._version == 0

    frozen[1].requires_grad_()
    step_all(averagers)
    assert frozen[0].eq(0.5).all() and frozen[1].eq(0.5).all()


def test_a_nan_in_a_parameter_that_is_frozen_only_here_is_excluded(run):
    parameters = [nn.Parameter(torch.tensor([math.nan]), requires_grad=False), nn.Parameter(torch.tensor([3.0]))]
    averagers = run.trainers([torch.optim.SGD([each], 0.1) for each in parameters])
    assert all(list(result.excluded) == [averagers[0].peer_id] for result in step_all(averagers))
    assert [each.item() for each in parameters] == [3, 3]


def test_a_diverged_trainer_stays_healed(run):
    models, optimizers = adam_peers(2)
    averagers = run.trainers(optimizers, average_opt_statistics=["exp_avg_sq"])
    (loss_of(models[0], seed=0) * math.nan).backward()
    optimizers[0].step()
    step_all(averagers)
    train_step(models[0], optimizers[0], seed=1)
    assert all(each.isfinite().all() for each in models[0].parameters())


def test_parameters_in_another_order_are_named(run):
    pairs = [("encoder", nn.Parameter(torch.zeros(2))), ("decoder", nn.Parameter(torch.zeros(2)))]
    optimizers = [torch.optim.SGD(pairs, 0.1), torch.optim.SGD([each for _, each in pairs[::-1]], 0.1)]
    first = run.trainer(optimizers[0], min_matchmaking_time=0.5)
    second = run.trainer(optimizers[1], parameter_names=["decoder", "encoder"], min_matchmaking_time=0.5)
    with pytest.raises(SchemaMismatchError, match=r"^encoder .*decoder float32 \(2,\)"):
        start_steps([first, second])[0].result()


def test_a_sparse_gradient_is_refused_by_name(run):
    table = nn.Embedding(4, 2, sparse=True)
    averager = run.trainer(torch.optim.SGD(table.named_parameters(), 0.1), average_gradients=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(TypeError, match=r"weight\.grad is sparse"):
        averager.step()


def test_with_a_data_lock_the_round_applies_as_soon_as_the_lock_is_free(run):
    models, optimizers = adam_peers(2)
    first, second = run.trainers(optimizers)
    lock, before = threading.Lock(), copies(models[0].parameters())
    future = first.step(lock, wait=False)
    with lock:
        second.step(timeout=PATIENCE)
        assert not future.done() and all_same([before, models[0].parameters()])
    finished([future])
    assert all_same(model.parameters() for model in models)


def test_a_step_can_start_while_its_caller_holds_the_data_lock(run):
    models, optimizers = adam_peers(2)
    first, second = run.trainers(optimizers)
    lock = threading.Lock()
    with lock:
        with pytest.raises(AveragingError, match="data_lock"):
            first.step(lock, wait=False, timeout=0.1).result(PATIENCE)
        future = first.step(lock, wait=False)
    second.step(threading.Lock(), timeout=PATIENCE)
    future.result(PATIENCE)
    assert all_same(model.parameters() for model in models)


def test_a_step_s_gradients_wait_for_its_result_even_past_the_next_step(run):
    parameters = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    averagers = run.trainers([torch.optim.SGD([each], 0.1) for each in parameters], average_gradients=True)
    rounds = []
    for scale in (1.0, 10.0):
        parameters[0].grad, parameters[1].grad = torch.tensor([scale]), torch.tensor([3 * scale])
        rounds.append(finished(start_steps(averagers)))
    assert [futures[0].result() and parameters[0].grad.item() for futures in rounds] == [2, 20]


def test_a_first_moment_taken_without_the_second_makes_no_huge_step(run):
    models, optimizers = adam_peers(2, steps=0)
    train_step(models[0], optimizers[0], seed=0)
    step_all(run.trainers(optimizers, average_opt_statistics=["exp_avg"]))
    before = copies(models[1].parameters())
    (0 * loss_of(models[1], seed=0)).backward()
    optimizers[1].step()
    torch.testing.assert_close(list(models[1].parameters()), before, atol=0.02, rtol=0)
