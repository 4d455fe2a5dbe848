"""Peers end on one model, and a joiner or a resumed peer computes its donor's function. `model=` is never passed."""

import pytest
import pytorch_optimizer
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune

from averaging import DiLoCo, LocalSGD, SparseLoCo, SyncGradients
from tests.averaging.cli.tools import invoke
from tests.averaging.strategies.trainee import Trainee, adam, assert_one_model, batch, finish, through_a_file
from tests.helpers import all_same, copies, random, small_model, together, wait_for_links

pytestmark = pytest.mark.simulated

KINDS = [SyncGradients(), LocalSGD(2, max_delay=0), DiLoCo(2)]
each_kind = pytest.mark.parametrize("strategy", KINDS, ids=lambda each: each.name)


class Odd(nn.Module):
    """Everything about it depends on `seed`, but for the parameters that it trains."""

    def __init__(self, seed):
        super().__init__()
        self.frozen = nn.Parameter(random(6, 6, seed=seed) / 3, requires_grad=False)
        self.register_buffer("drawn", random(6, seed=10 + seed))
        self.register_buffer("unsaved", random(6, seed=20 + seed), persistent=False)
        self.register_buffer("cache", torch.ones(1 + seed), persistent=False)
        self.norm, self.head, self.gain = nn.BatchNorm1d(6), small_model(0), 1.0 + seed

    def forward(self, inputs):
        return self.head(self.norm(inputs @ self.frozen) + self.drawn + self.unsaved) * self.gain

    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]


def trainee(rank, model=Odd, optimizer=adam):
    return Trainee(
        rank, seed=rank, model=model, optimizer=lambda weights: optimizer([w for w in weights if w.requires_grad])
    )


def joined(run, each, strategy, **options):
    each.handle = run.attach(each.optimizer, strategy, **options)
    return each


def pair(run, strategy, trainees, **options):
    wait_for_links([joined(run, each, strategy, min_peers=2, **options).handle for each in trainees])
    return trainees


def outputs(each):
    with torch.no_grad():
        found = each.model.eval()(batch(9, 9))
    each.model.train()
    return [found]


@each_kind
@pytest.mark.parametrize("how", ["join", "resume"])
def test_a_joiner_and_a_resumed_peer_compute_the_donor_s_function(run, strategy, how):
    donor = joined(run, trainee(0), strategy)
    donor.train(range(2))
    donor.model.gain = 0.5
    donor.model.load_state_dict({"frozen": random(6, 6, seed=7).double()}, strict=False, assign=True)
    donor.train(range(2))
    saved = through_a_file(donor.handle.state_dict()) if how == "resume" else None
    if saved:
        donor.handle.shutdown()
    other = joined(run, trainee(1), strategy, resume=saved)
    assert all_same(map(outputs, [donor, other])) and len(other.model.cache) == 2


def test_a_file_of_the_checkpoint_command_brings_the_function_back_and_takes_an_edited_rate(
    run, shared_swarm, tmp_path
):
    donor = joined(run, trainee(0), SyncGradients())
    donor.model.gain = 0.5
    donor.train(range(2))
    path = tmp_path / "model.safetensors"
    assert not invoke("checkpoint", "--join", *shared_swarm.initial_peers, "--run", run.prefix, "-o", path).exit_code
    donor.handle.shutdown()
    assert safetensors.torch.load_file(path).keys() == donor.model.state_dict().keys() - {"_extra_state"}
    other = joined(run, trainee(1, optimizer=lambda each: torch.optim.Adam(each, 0.5)), SyncGradients(), resume=path)
    assert all_same(map(outputs, [donor, other])) and other.optimizer.param_groups[0]["lr"] == 0.5


@each_kind
def test_peers_that_differ_only_in_their_buffers_take_one_peer_s_and_end_on_one_function(run, strategy):
    trainees = [trainee(0), trainee(1)]
    trainees[1].model.frozen.copy_(trainees[0].model.frozen)
    draws = copies(each.model.drawn for each in trainees)
    together(lambda each: joined(run, each, strategy, min_peers=2).train(range(4)), trainees)
    trainees[1].model.gain = 3.0
    finish(trainees, [])
    assert all_same(map(outputs, trainees))
    assert any(torch.allclose(trainees[0].model.drawn, each, rtol=0, atol=1e-12) for each in draws)


@each_kind
def test_parameters_may_be_listed_in_another_order(run, strategy):
    def made(rank, order):
        return Trainee(rank, optimizer=lambda weights: adam(list(weights)[::order]))

    ends = []
    for order in (1, -1):
        run.prefix += "!"
        first = joined(run, made(0, 1), strategy, node=run.averagers[0].node if ends else None)
        first.train(range(4))
        finish(both := [first, joined(run, made(1, order), strategy)], range(4, 8))
        assert_one_model(both)
        ends.append(first.weights)
    assert all_same(ends)


def test_a_model_that_another_optimizer_trains_too_is_not_taken_whole(run):
    def gan(seed):
        both = nn.ModuleList([small_model(seed), small_model(seed + 5)])
        return both, [adam(each.parameters()) for each in both]

    (first, ours), (second, theirs) = gan(0), gan(1)
    own = copies(second[1].parameters())
    run.attach(ours[0], SyncGradients()), run.attach(theirs[0], SyncGradients())
    assert all_same([first[0].parameters(), second[0].parameters()]) and all_same([own, second[1].parameters()])


@each_kind
def test_pruning_after_attach_ends_on_one_mask_and_reaches_a_joiner_that_has_not_pruned(run, strategy):
    trainees = pair(run, strategy, [Trainee(rank) for rank in range(2)])
    together(lambda each: each.train(range(3)), trainees)
    for each in trainees:
        prune.custom_from_mask(each.model[0], "weight", random(8, 6, seed=each.rank) > 0)
    finish(trainees, range(3))
    late = joined(run, Trainee(2, seed=2), strategy)
    assert all_same(map(outputs, [*trainees, late])) and late.model[0].weight_mask.unique().tolist() == [0, 1]


def test_a_checkpoint_from_before_the_pruning_undoes_it(run):
    one = joined(run, Trainee(), SyncGradients())
    one.train(range(2))
    saved, before = through_a_file(one.handle.state_dict()), outputs(one)
    prune.l1_unstructured(one.model[0], "weight", 0.5), one.train(range(2))
    one.handle.load_state_dict(saved)
    assert all_same([before, outputs(one)]) and not prune.is_pruned(one.model)


def test_a_trained_parameter_that_is_replaced_is_refused(run):
    one = joined(run, Trainee(), SyncGradients())
    one.model.load_state_dict(Trainee(seed=1).model.state_dict(), assign=True)
    with pytest.raises(RuntimeError, match=r"0\.weight was replaced"):
        one.train(range(1))


class Adapted(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.base = nn.Parameter(torch.zeros(6, 3), requires_grad=False)
        self.up = nn.Parameter(torch.zeros(6, 3))

    def forward(self, inputs):
        return inputs @ (self.base + self.up)

    def merge(self):
        self.base.data += self.up.data
        self.up.data.zero_()


@pytest.mark.parametrize("compression", [None, "int4"])
@pytest.mark.parametrize(
    "strategy", [LocalSGD(4, max_delay=0), DiLoCo(4), DiLoCo(4, fragments=2), SparseLoCo(4)], ids=str
)
def test_an_adapter_that_is_merged_within_a_period_leaves_the_mean_of_the_peers_functions(run, strategy, compression):
    trainees = [trainee(rank, Adapted, lambda weights: torch.optim.SGD(weights, 0.1)) for rank in range(2)]
    pair(run, strategy, trainees, compression=None if strategy.codec() else compression)
    together(lambda each: each.train(range(13)), trainees)
    mean = sum(each.model.base + each.model.up for each in trainees).detach() / 2
    [each.model.merge() for each in trainees]
    finish(trainees, [])
    assert_one_model(trainees)
    is_coded = compression and isinstance(strategy, LocalSGD)
    torch.testing.assert_close(
        trainees[0].model.base + trainees[0].model.up, mean, rtol=0, atol=0.1 if is_coded else 1e-12
    )


def test_a_mask_that_is_applied_at_every_step_is_part_of_training(run):
    optimizer = torch.optim.SGD([weight := torch.ones(1, dtype=torch.float64, requires_grad=True)], 1)
    run.attach(optimizer, DiLoCo(4, 1, 0.5))
    for _ in range(4):
        weight.data.fill_(1)
        weight.grad = torch.full_like(weight, 0.9)
        optimizer.step()
    assert weight.item() == pytest.approx(1 - 1.5 * 0.9)


@each_kind
def test_schedule_free_peers_evaluate_one_model_also_if_they_flush_in_that_mode(run, strategy):
    trainees = [Trainee(rank, optimizer=pytorch_optimizer.ScheduleFreeAdamW) for rank in range(2)]
    [each.optimizer.train() for each in trainees]
    pair(run, strategy, trainees)
    together(lambda each: (each.train(range(5 + 2 * each.rank)), each.optimizer.eval(), each.handle.flush()), trainees)
    assert_one_model(trainees)
    assert not trainees[0].optimizer.param_groups[0]["train_mode"]


def test_a_local_buffer_stays_each_peer_s_own_and_is_in_its_checkpoint(run):
    trainees = pair(run, DiLoCo(2), [trainee(0), trainee(1)], local_buffers=["dra*"])
    finish(trainees, range(4))
    own = [[random(6, seed=10 + rank).double()] for rank in range(2)]
    assert all(all_same([[each.model.drawn], own[each.rank]]) for each in trainees)
    trainees[0].handle.load_state_dict(through_a_file(trainees[1].handle.state_dict()))
    assert all_same([[trainees[0].model.drawn], own[1]])
    with pytest.raises(ValueError, match="local_buffers names 'queue', and the model has no such buffer"):
        joined(run, trainee(2), DiLoCo(2), local_buffers="queue")


@pytest.mark.parametrize("has_model", [True, False])
def test_a_joiner_follows_a_group_that_was_added_to_the_first_of_two_optimizers(run, has_model):
    def build(seed):
        weights = [nn.Parameter(random(3, seed=3 * seed + place)) for place in range(3)]
        return nn.ParameterList(weights) if has_model else weights, [adam([each]) for each in weights[:2]]

    def step(weights, optimizers):
        sum((place + 1) * each.square().sum() for place, each in enumerate(weights)).backward()
        [each.step() for each in optimizers]

    (first, ours), (second, theirs) = build(0), build(1)
    run.attach(ours, SyncGradients()), step(first, ours)
    ours[0].add_param_group({"params": [first[2]], "lr": 0.1}), step(first, ours)
    theirs[0].add_param_group({"params": [second[2]]}), run.attach(theirs, SyncGradients())
    together(lambda each: step(*each), [(first, ours), (second, theirs)])
    assert all_same([first, second]) and theirs[0].param_groups[1]["lr"] == 0.1


@pytest.mark.parametrize("holds_base", [False, True])
def test_a_quantised_base_reaches_a_joiner(run, holds_base):
    quantization = pytest.importorskip("torchao.quantization")

    def build(seed):
        model = small_model(seed)
        quantization.quantize_(model[0], quantization.Int8WeightOnlyConfig())
        model[0].requires_grad_(False)
        optimizer = adam((model if holds_base else model[2]).parameters())
        return model, optimizer, run.attach(optimizer, DiLoCo(1))

    donor, optimizer, _ = build(0)
    donor(random(4, 6, seed=0)).sum().backward(), optimizer.step()
    assert all_same([each(random(4, 6, seed=1))] for each in (donor, build(1)[0]))


@pytest.mark.parametrize("strategy", [SyncGradients(target_batch_size=12), DiLoCo(4)], ids=lambda each: each.name)
def test_a_state_of_the_second_format_that_knew_no_model_loads(run, strategy):
    first = Trainee(model=lambda seed: nn.Sequential(nn.BatchNorm1d(6, track_running_stats=False), small_model(seed)))
    first.handle = run.attach(first.optimizer, strategy, model=nn.Module(), compression="int8")
    first.train(range(7))
    saved = through_a_file(first.handle.state_dict()) | {"version": 2}
    assert (
        saved["metadata"].pop("loose")
        and saved["metadata"].pop("script")
        and "parameter 0" in saved["metadata"]["names"]
    )
    first.train(range(7, 12)), first.handle.shutdown()
    second = Trainee(seed=1, model=lambda seed: nn.Sequential(nn.BatchNorm1d(6), small_model(seed)))
    joined(run, second, strategy, resume=saved, compression="int8").train(range(7, 12))
    torch.testing.assert_close(second.weights, first.weights)
