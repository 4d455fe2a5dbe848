import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from averaging import DiLoCo, LocalSGD, SyncGradients
from tests.averaging.strategies.trainee import Trainee, decaying, team, through_a_file
from tests.helpers import all_same, eventually, history_of, together

pytestmark = pytest.mark.simulated

COMPRESSED = {"options": {"compression": "int2"}, "scheduler": decaying}


@pytest.mark.parametrize("strategy", [SyncGradients(), LocalSGD(2, max_delay=0), DiLoCo(2, delay=1)], ids=repr)
def test_a_compressed_run_resumes_with_all_that_its_rounding_owes(run, strategy):
    """At step 6 the delayed round has committed and is not applied, so its residual must not count yet."""
    trainees = team(run, strategy, 2, **COMPRESSED)
    together(lambda each: each.train(range(6)), trainees)
    before = [copy.deepcopy(each.handle._trainer.session.compression.residuals) for each in trainees]
    eventually(lambda: not any(history_of(each.handle).status.is_in_round for each in trainees))
    saved = [through_a_file(each.handle.state_dict()) for each in trainees]
    for each in trainees:
        each.handle.shutdown()

    resumed = team(run, strategy, 2, seed=5, **COMPRESSED)
    for each, state, owed in zip(resumed, saved, before, strict=True):
        each.handle.load_state_dict(state)
        assert owed and is_equal(each.handle._trainer.session.compression.residuals, owed)


def test_residuals_of_several_dtypes_go_into_one_file(run):
    def peer(rank):
        weights = [torch.nn.Parameter(torch.zeros(500, dtype=each)) for each in (torch.float32, torch.bfloat16)]
        optimizer = torch.optim.SGD(weights, 1.0)
        handle = run.attach(optimizer, SyncGradients(), compression="int4", min_peers=2, target_group_size=2)
        for each in weights:
            each.grad = torch.linspace(rank, 2, 500, dtype=each.dtype)
        return optimizer, handle

    peers = [peer(rank) for rank in range(2)]
    together(lambda each: each[0].step(), peers)
    owed = peers[0][1]._trainer.session.compression.residuals
    saved = through_a_file(peers[0][1].state_dict())["unsent"]["compression"]["residuals"]
    assert len(owed) == 2 and is_equal(saved, owed)


def test_what_is_too_small_for_int4_arrives_however_often_the_run_resumes(run, shared_swarm):
    gradient = torch.full([64, 256], 0.01)
    gradient[:, ::16] = 1
    states = [None, None]
    for _ in range(10):
        weights = [torch.nn.Parameter(torch.zeros_like(gradient)) for _ in states]
        optimizers = [torch.optim.SGD([each], 1.0) for each in weights]
        options = {"compression": "int4", "min_peers": 2, "target_group_size": 2}
        handles = [
            run.attach(each, SyncGradients(), node=node, **options)
            for each, node in zip(optimizers, shared_swarm.nodes, strict=False)
        ]
        for handle, state in zip(handles, states, strict=True):
            state and handle.load_state_dict(state)
        for _ in range(3):
            for weight in weights:
                weight.grad = gradient.clone()
            together(lambda optimizer: optimizer.step(), optimizers)
        states = [through_a_file(each.state_dict()) for each in handles]
        for handle in handles:
            handle.shutdown()
    assert -weights[0][:, 1].mean().item() == pytest.approx(0.3, abs=0.1)


def paths_in(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from paths_in(child, (*path, key))


def is_equal(one, other):
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(is_equal(one[key], other[key]) for key in one)
    if isinstance(one, list):
        return len(one) == len(other) and all(map(is_equal, one, other))
    return all_same([[one], [other]]) if isinstance(one, torch.Tensor) else one == other


@pytest.mark.parametrize(
    "strategy", [SyncGradients(target_batch_size=12), LocalSGD(2), DiLoCo(4, fragments=2, delay=1)], ids=repr
)
def test_a_state_that_is_damaged_anywhere_loads_whole_or_raises_value_error_and_changes_nothing(run, strategy):
    trainee = Trainee(scheduler=decaying).attach(run, strategy, compression="int8")
    trainee.train(range(4))
    old = through_a_file(trainee.handle.state_dict())
    trainee.train(range(4, 11))
    current, refused = through_a_file(trainee.handle.state_dict()), []

    @settings(max_examples=300)
    @given(st.sampled_from(list(paths_in(old))), st.sampled_from(["gone", None, "text", -1, [], torch.zeros(2, 7)]))
    def load_damaged(path, damage):
        part = state = copy.deepcopy(old)
        for key in path[:-1]:
            part = part[key]
        if isinstance(damage, str) and damage == "gone":
            del part[path[-1]]
        else:
            part[path[-1]] = damage
        try:
            trainee.handle.load_state_dict(state)
        except ValueError:
            refused.append(path[0])
            assert is_equal(trainee.handle.state_dict(), current)
        else:
            assert all_same([trainee.weights, old["tensors"]])
            trainee.handle.load_state_dict(current)

    load_damaged()
    assert set(refused) >= {"metadata", "tensors", "unsent"}
