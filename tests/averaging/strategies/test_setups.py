"""Models and optimizers as people have them: wrapped, quantised, complex, in low precision, or set up differently."""

import collections
import enum
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from averaging import DiLoCo, LocalSGD, SchemaMismatchError, SyncGradients
from averaging.replica import portable
from averaging.tensors import trees
from tests.averaging.strategies.trainee import (
    Trainee,
    assert_one_model,
    batch,
    each_strategy,
    finish,
    team,
    through_a_file,
)
from tests.conftest import Run
from tests.helpers import all_same, eventually, history_of, random, small_model, together

pytestmark = pytest.mark.simulated

ALONE = LocalSGD(1000)


def finish_together(donor, joiner, steps):
    """A donor that has yet to hear that the download is over would hold its next round alone."""
    others = history_of(donor.handle).known.others
    eventually(lambda: others.latest and not any(each.is_away for each in list(others.latest.values())))
    finish([donor, joiner], steps)


def with_norm(seed):
    return nn.Sequential(nn.BatchNorm1d(6), small_model(seed))


def compiled_in_part(seed):
    model = with_norm(seed)
    model[1] = torch.compile(model[1], backend="eager")
    return model


WRAPPED = {
    "compiled": lambda seed: torch.compile(with_norm(seed), backend="eager"),
    "in part": compiled_in_part,
    "parallel": lambda seed: nn.DataParallel(with_norm(seed)),
}


@pytest.mark.parametrize("strategy", [SyncGradients(), DiLoCo(2)], ids=lambda each: each.name)
@pytest.mark.parametrize("wrapper", WRAPPED)
def test_a_wrapper_on_one_peer_changes_nothing(run, shared_swarm, strategy, wrapper):
    options = {"min_peers": 2, "target_group_size": 2}
    trainees = [Trainee(rank, model=model) for rank, model in enumerate([with_norm, WRAPPED[wrapper]])]
    with torch.compiler.set_stance("force_eager"):
        finish([each.attach(run, strategy, **options) for each in trainees], range(3))
    with Run(shared_swarm.nodes) as other:
        finish(plain := team(other, strategy, 2, model=with_norm, options=options), range(3))
    assert all_same(each.model.state_dict().values() for each in trainees + plain)


def test_a_model_with_a_part_named_like_a_wrapper_keeps_its_tensors_apart(run):
    def build(seed):
        model = small_model(seed)
        model.module = nn.ModuleDict({"0": nn.Linear(2, 2)})
        return model

    donor, joiner = build(0), build(1)
    for model in (donor, joiner):
        run.attach(torch.optim.SGD(model[2].parameters(), 0.1), ALONE, model=model)
    assert all_same([donor.parameters(), joiner.parameters()])


def test_fused_beside_unfused_is_named_once_and_not_repaired_at_every_step(run, caplog):
    kinds = [lambda each, fused=fused: torch.optim.AdamW(each, 0.02, fused=fused) for fused in (False, True)]
    trainees = [Trainee(rank, optimizer=kinds[rank]).attach(run, SyncGradients(), min_peers=2) for rank in range(2)]
    together(lambda each: each.train(range(20)), trainees)
    assert caplog.text.count("fused on cpu and unfused on cpu") == 2 and "drifted" not in caplog.text
    together(lambda each: each.handle.flush(), trainees)
    reference = Trainee(optimizer=kinds[0])
    for step in range(20):
        reference.step(torch.cat([batch(0, step), batch(1, step)]))
    assert_one_model(trainees, reference)


@pytest.mark.parametrize(("name", "value"), [("compression", "int8"), ("aggregator", "clip")])
def test_a_newcomer_with_another_setting_is_refused(run, name, value):
    Trainee().attach(run, SyncGradients())
    with pytest.raises(SchemaMismatchError, match=f"its {name} is {value}"):
        Trainee().attach(run, SyncGradients(), **{name: value})


def test_of_two_peers_with_other_settings_that_meet_later_the_one_behind_is_refused(swarm, caplog):
    nodes = [swarm.add_node(), swarm.add_node()]
    swarm.partition([nodes[1]])
    with Run(nodes) as run:
        options = {"min_matchmaking_time": 0.1}
        trainees = [Trainee(0).attach(run, SyncGradients(), **options)]
        trainees.append(Trainee(1).attach(run, SyncGradients(), aggregator="clip", **options))
        trainees[0].train(range(3)), trainees[1].train(range(1))
        swarm.heal()
        eventually(lambda: all(each.handle._trainer.historian.view.statuses for each in trainees))
        trainees[0].train([3])
        with pytest.raises(SchemaMismatchError, match="cannot stay in the run: its aggregator is clip"):
            trainees[1].train([1])
    assert "goes on without another: its aggregator is mean" in caplog.text
    for each, steps in zip(trainees, (4, 1), strict=True):
        (alone := Trainee(each.rank)).train(range(steps))
        assert_one_model([each], alone)


def test_sparse_gradients_are_refused_where_they_would_be_averaged(run):
    table = nn.Sequential(nn.Embedding(8, 4, sparse=True))
    optimizer = torch.optim.SGD(table.parameters(), 0.1)
    with pytest.raises(TypeError, match=r"0\.weight has sparse gradients.*LocalSGD"):
        run.attach(optimizer, SyncGradients(), model=table)
    optimizer = torch.optim.SGD([bare := torch.zeros(8, 4, requires_grad=True)], 0.1)
    run.attach(optimizer, SyncGradients(target_batch_size=2))
    nn.functional.embedding(torch.tensor([1]), bare, sparse=True).sum().backward()
    with pytest.raises(TypeError, match=r"parameter 0\.grad is sparse"):
        optimizer.step()


# State for joiners


def test_a_dtype_a_function_and_a_float8_buffer_reach_a_joiner_and_a_file(run):
    def build(seed):
        trainee = Trainee(seed=seed)
        trainee.optimizer.param_groups[0].update(state_dtype=[torch.bfloat16, torch.half][seed], rule=lambda: seed)
        trainee.model.register_buffer("codes", random(4, seed=seed).to(torch.float8_e4m3fn))
        return trainee

    donor = build(0).attach(run, ALONE)
    donor.train(range(2))
    joiner = build(1).attach(run, ALONE)
    joiner.handle.load_state_dict(through_a_file(joiner.handle.state_dict()))
    group = joiner.optimizer.param_groups[0]
    assert (group["state_dtype"], group["rule"]()) == (torch.bfloat16, 1)
    assert all_same(each.model.state_dict().values() for each in (donor, joiner))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strategy", [SyncGradients(), LocalSGD(2)], ids=lambda each: each.name)
def test_quantisation_aware_training_joins_and_ends_on_one_model(run, strategy):
    class Quantised(Trainee):
        def __init__(self, rank):
            super().__init__(rank)
            self.model.float().qconfig = torch.ao.quantization.get_default_qat_qconfig()
            torch.ao.quantization.prepare_qat(self.model, inplace=True)

        def loss(self, inputs):
            return super().loss(inputs.float())

    donor = Quantised(0).attach(run, strategy)
    donor.train(range(2))
    joiner = Quantised(1).attach(run, strategy)
    assert all_same(each.model.state_dict().values() for each in (donor, joiner))
    finish_together(donor, joiner, range(4))
    assert all_same(each.model.state_dict().values() for each in (donor, joiner)) and joiner.handle.steps == 6


@pytest.mark.parametrize("strategy", [SyncGradients(), LocalSGD(2)], ids=lambda each: each.name)
def test_8_bit_state_stays_8_bit_on_a_joiner_through_rounds_and_in_a_file(run, strategy):
    from torchao.optim import AdamW8bit

    class Wide(Trainee):
        def __init__(self, rank):
            torch.manual_seed(0)
            super().__init__(rank, model=lambda _: nn.Sequential(nn.Linear(6, 2048), nn.Linear(2048, 3)))
            self.optimizer = AdamW8bit(self.model.float().parameters(), 0.01)

        def loss(self, inputs):
            return super().loss(inputs.float())

        def codes(self):
            return [self.optimizer.state[self.weights[0]][key].codes for key in ("exp_avg", "exp_avg_sq")]

    with torch.compiler.set_stance("force_eager"):
        donor = Wide(0).attach(run, strategy)
        donor.train(range(2))
        joiner = Wide(1).attach(run, strategy)
        joiner.handle.load_state_dict(through_a_file(joiner.handle.state_dict()))
        assert all_same([donor.codes(), joiner.codes()]) and joiner.codes()[0].dtype == torch.uint8
        finish_together(donor, joiner, range(4))
    assert_one_model([donor, joiner])
    assert torch.equal(donor.codes()[1], joiner.codes()[1]) and joiner.handle.steps == 6


def test_state_that_cannot_be_sent_stops_the_first_peer_by_name(run):
    trainee = Trainee()
    trainee.optimizer.param_groups[0]["guard"] = threading.Semaphore()
    with pytest.raises(TypeError, match=r"group\['guard'\] is a Semaphore, which cannot be sent"):
        trainee.attach(run, ALONE)

    class Late(torch.optim.SGD):
        def step(self):
            self.state[self.param_groups[0]["params"][0]]["rng"] = torch.Generator()

    with pytest.raises(TypeError, match=r"state of Late\[0\]\['rng'\] is a Generator"):
        Trainee(optimizer=lambda each: Late(each, 0.1)).attach(run, ALONE).train([0])


class Mode(enum.Enum):
    LEFT = "left"


LEAVES = st.none() | st.integers(-99, 99) | st.text(max_size=3) | st.complex_numbers(allow_nan=False)
LEAVES |= st.sampled_from([torch.bfloat16, torch.Size([2, 3]), Mode.LEFT]) | st.sets(st.integers(0, 9))


@given(
    st.recursive(
        LEAVES,
        lambda inner: (
            st.lists(inner)
            | st.tuples(inner, inner)
            | st.dictionaries(st.text(max_size=3), inner)
            | st.lists(inner).map(lambda items: collections.deque(items, 99))
        ),
        max_leaves=8,
    )
)
def test_odd_values_come_back_as_they_were(value):
    encoded = portable.encode(value, "it")
    assert portable.decode(trees.unpack(trees.pack(encoded))) == value == portable.decode(through_a_file(encoded))


@pytest.mark.parametrize("kind", ["object", "tensor", "enum"])
@pytest.mark.parametrize("name", ["subprocess:Popen", "this:s", "os:system"])
def test_a_donor_cannot_have_a_class_of_its_choice_built(kind, name):
    with pytest.raises(ValueError, match=name):
        portable.decode({portable.KIND: kind, "class": name, "attributes": {}, "parts": [], "name": "x"}, "tests")


# Precision


@pytest.mark.parametrize("delay", [0, 1])
def test_diloco_adds_up_mean_changes_below_one_step_of_bfloat16(run, delay):
    unit = 2**-7

    def train(peer):
        rank, value, optimizer, handle = peer
        for _ in range(32):
            value.grad = torch.full_like(value, -1 if rank == 0 else 0)
            handle.record(samples=[1, 7][rank])
            optimizer.step()
        handle.flush()
        return ((value.float() - 1) / unit).tolist()

    peers = []
    for rank in range(2):
        value = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
        optimizer = torch.optim.SGD([value], unit)
        strategy = DiLoCo(1, outer_lr=1, outer_momentum=0, delay=delay)
        peers.append((rank, value, optimizer, run.attach(optimizer, strategy, min_peers=2, target_group_size=2)))
    assert together(train, peers) == [[4, 4]] * 2


class Fourier(Trainee):
    def __init__(self, rank=0, **options):
        super().__init__(rank, model=lambda _: nn.Linear(6, 3), **options)
        for index, each in enumerate(self.weights):
            each.data = torch.complex(*random(2, *each.shape, seed=index).double())

    def loss(self, inputs):
        inputs = torch.complex(inputs, inputs.cos())
        return (self.model(inputs).conj() - inputs[:, :3]).abs().square().mean()


@pytest.mark.parametrize(
    "strategy",
    [SyncGradients(), LocalSGD(1, max_delay=0), DiLoCo(1, 1, 0)],
    ids=["sync", "local", "diloco"],
)
def test_complex_parameters_equal_pooled_training(run, strategy):
    details = {} if strategy.is_synchronous else {"optimizer": lambda each: torch.optim.SGD(each, 0.1)}
    trainees = [Fourier(rank, **details).attach(run, strategy, min_peers=2, target_group_size=2) for rank in range(2)]
    reference = Fourier(**details)
    for step in range(3):
        together(lambda each, step=step: each.train([step]), trainees)
        reference.step(torch.cat([batch(0, step), batch(1, step)]))
    assert_one_model(trainees, reference)


def test_complex_gradients_accumulate(run):
    trainee, reference = Fourier().attach(run, SyncGradients(target_batch_size=8)), Fourier()
    trainee.train(range(2))
    reference.step(torch.cat([batch(0, 0), batch(0, 1)]))
    assert_one_model([trainee], reference)


@each_strategy
def test_complex_parameters_with_adam_and_compression_join_resume_and_end_as_one(run, strategy):
    donor = Fourier(0).attach(run, strategy, compression="int8")
    donor.train(range(6))
    donor.handle.load_state_dict(through_a_file(donor.handle.state_dict()))
    joiner = Fourier(1).attach(run, strategy, compression="int8")
    before = donor.loss(batch(0, 0)).item()
    finish_together(donor, joiner, range(6))
    assert_one_model([donor, joiner])
    assert donor.loss(batch(0, 0)).item() < before
