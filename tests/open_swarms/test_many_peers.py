import contextlib

import pytest
import torch

from averaging import DiLoCo, LocalSGD, NoGroupError, SyncGradients
from averaging.protocol.round import topology
from tests.helpers import (
    all_same,
    eventually,
    history_of,
    random,
    roster_of,
    small_model,
    step_all,
    together,
    train_step,
    wait_for_links,
    weighted_mean,
)

pytestmark = pytest.mark.simulated


def spread(tensors):
    return (torch.stack(tensors).amax(0) - torch.stack(tensors).amin(0)).max()


def test_16_peers_in_groups_of_4_reach_the_weighted_mean_and_regroup_when_some_leave(run):
    tensors, weights = [random(50, seed=n, dtype=torch.float64) for n in range(16)], list(range(1, 17))
    averagers, mean = [run.averager([each], target_group_size=4) for each in tensors], weighted_mean(tensors, weights)
    wait_for_links(averagers)
    rounds = [step_all(averagers, weights) for _ in range(2)]
    assert all(len(result) == 4 and result.is_partial for results in rounds for result in results)
    assert all(len(set(first) & set(second)) == 1 for first, second in zip(*rounds, strict=True))
    torch.testing.assert_close(torch.stack(tensors), mean.expand(16, -1), rtol=0, atol=1e-12)

    for count in (13, 7, 5):
        for averager in averagers[count:]:
            averager.shutdown()
        del averagers[count:], tensors[count:], weights[count:]
        wait_for_links(averagers)
        for seed, tensor in enumerate(tensors):
            tensor.copy_(random(50, seed=100 * count + seed))
        before, mean = spread(tensors), weighted_mean(tensors, weights)
        assert all(2 <= len(result) <= 4 for _ in range(6) for result in step_all(averagers, weights))
        assert spread([*tensors, mean]) < before / 100


def test_past_64_peers_groups_go_through_hubs_and_still_mix(run, swarm, monkeypatch):
    monkeypatch.setattr("peers.mesh.connector.UNWANTED_SECONDS", 2)
    tensors = [random(50, seed=n, dtype=torch.float64) for n in range(80)]
    averagers = [run.averager([each], dht=swarm.add_node(), target_group_size=4) for each in tensors]
    mean, before = weighted_mean(tensors), spread(tensors)
    eventually(lambda: sorted(len(roster_of(each).links) for each in averagers) == [64] * 16 + [79] * 64)
    assert all(len(result) == 4 for _ in range(4) for result in step_all(averagers))
    torch.testing.assert_close(weighted_mean(tensors), mean)
    assert spread(tensors) < before / 10


def test_local_sgd_trains_in_groups_and_ends_on_one_model(run):
    models = [small_model(seed) for seed in range(6)]
    optimizers, rounds = [torch.optim.Adam(each.parameters(), 0.01) for each in models], []
    options = {"target_group_size": 3, "min_peers": 2, "on_round": rounds.append}
    handles = [run.attach(each, LocalSGD(2, max_delay=0), **options) for each in optimizers]
    wait_for_links(handles)

    def train(rank):
        for step in range(12):
            train_step(models[rank], optimizers[rank], 100 * rank + step)
        handles[rank].flush()

    together(train, range(6))
    assert all_same(each.parameters() for each in models)
    assert sum(len(result) == 3 and result.is_partial for result in rounds) >= 30
    assert all(history_of(each)._seniority >= 6 for each in handles), "nobody had to load another's state"


@pytest.mark.parametrize("codec", ["int8", "int4"])
def test_groups_compress_and_keep_the_swarm_s_mean(run, codec):
    tensors = [random(40_000, seed=n) for n in range(4)]
    averagers, mean = (
        [run.averager([each], target_group_size=2, compression=codec) for each in tensors],
        weighted_mean(tensors),
    )
    wait_for_links(averagers)
    results = [result for _ in range(4) for result in step_all(averagers)]
    assert all(len(each) == 2 and each.bytes_sent < 0.3 * mean.nbytes for each in results)
    owed = sum(each._session.compression.residuals["tensor 0"] for each in averagers)
    torch.testing.assert_close(weighted_mean(tensors) + owed / 2, mean, rtol=0, atol=1e-5)
    assert max((each - mean).abs().max() for each in tensors) < 0.05


@pytest.mark.parametrize("strategy", [SyncGradients(), LocalSGD(1, max_delay=0)], ids=["sync", "local"])
def test_past_the_hubs_peers_only_contribute_and_a_hub_that_leaves_is_replaced(run, monkeypatch, strategy):
    monkeypatch.setattr(topology, "LEAST_HUBS", 2)
    weights = [torch.nn.Parameter(torch.zeros(3, dtype=torch.float64)) for _ in range(7)]
    optimizers = [torch.optim.SGD([each], 1.0) for each in weights]
    handles = {rank: run.attach(optimizers[rank], strategy, min_peers=5) for rank in range(6)}
    total = 0

    def step(rank):
        weights[rank].grad = torch.full([3], float(rank), dtype=torch.float64)
        optimizers[rank].step()

    def links():
        return {rank: len(roster_of(each).links) for rank, each in handles.items()}

    for change in ("none", "leave", "join"):
        if change == "leave":
            handles.pop(max(links(), key=links().get)).shutdown()
        if change == "join":
            handles[6] = run.attach(optimizers[6], strategy)
        others = len(handles) - 1
        eventually(lambda: sorted(links().values()) == [2] * (others - 1) + [others] * 2)  # noqa: B023
        together(step, list(handles))
        total -= sum(handles) / len(handles)
        assert all_same([weights[rank]] for rank in handles) and weights[max(handles)][0].item() == pytest.approx(total)
    together(lambda each: each.flush(), list(handles.values()))
    assert {len(each.last_round) for each in handles.values()} == {6}


@pytest.mark.parametrize("strategy", [SyncGradients(), DiLoCo(5)], ids=["sync", "diloco"])
def test_strategies_that_need_one_mean_refuse_a_peer_too_many(run, strategy):
    optimizers = [torch.optim.SGD(small_model(0).parameters(), 0.1) for _ in range(3)]
    wait_for_links([run.attach(each, strategy, target_group_size=2) for each in optimizers[:2]])
    with pytest.raises(NoGroupError, match=r"needs one mean.*at most 2 peers.*LocalSGD"):
        run.attach(optimizers[2], strategy, target_group_size=2)


def test_a_peer_that_slipped_past_that_limit_raises_and_the_others_go_on_as_one(run):
    models = [small_model(0) for _ in range(4)]
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in models]
    handles = [run.attach(each, SyncGradients(), min_peers=2, target_group_size=3) for each in optimizers[:3]]
    wait_for_links(handles)
    together(lambda rank: train_step(models[rank], optimizers[rank], rank), range(3))
    handles.append(run.attach(optimizers[3], SyncGradients(), min_peers=2))
    wait_for_links(handles)

    def train(rank):
        with pytest.raises(NoGroupError, match="needs one mean") if rank == 3 else contextlib.nullcontext():
            train_step(models[rank], optimizers[rank], rank)
        if rank == 3:
            handles[3].shutdown()

    together(train, range(4))
    assert all_same(each.parameters() for each in models[:3]) and [each.steps for each in handles] == [2, 2, 2, 1]
