import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from averaging import LocalSGD, SchemaMismatchError
from averaging.cli import digits
from averaging.rounds.clipping import capped, clipped_mean
from tests.conftest import Run
from tests.helpers import (
    all_same,
    random,
    small_model,
    start_steps,
    step_all,
    together,
    train_step,
    wait_for_links,
    weighted_mean,
)

pytestmark = pytest.mark.simulated

ATTACKS = {"huge": (1e30, 1), "flipped": (-1, 1), "heavy": (-1, 1e12)}  # a factor for its values, and its weight


@given(st.integers(3, 12), st.floats(allow_nan=False, allow_infinity=False), st.floats(1e-9, 1e300), st.integers(0, 9))
def test_no_minority_takes_the_mean_far_from_the_honest_one(count, value, weight, seed):
    rows, liars = random(count, 200, seed=seed, dtype=torch.float64), (count - 1) // 3
    rows[:liars] = value
    weights = rows.new_tensor(capped([weight] * liars + [1.0] * (count - liars)))
    mean, _ = clipped_mean(rows, weights / weights.sum())
    honest = rows[liars:].mean(0)
    assert (mean - honest).norm() <= (rows[liars:] - honest).norm(dim=1).max()


def test_honest_peers_get_their_weighted_mean_and_nobody_is_named(run):
    tensors, weights = [[random(100_000, seed=n), torch.ones(3)] for n in range(4)], [2, 3, 4, 5]
    mean = weighted_mean([each[0] for each in tensors], weights)
    results = step_all(run.group(tensors, aggregator="clip"), weights)
    torch.testing.assert_close(tensors[0][0], mean)
    assert all_same(tensors) and tensors[0][1].tolist() == [1, 1, 1] and not results[0].clipped


def test_members_with_nan_or_no_weight_contribute_nothing(run):
    tensors = [[torch.full([1000], value)] for value in (float("nan"), 100.0, 1.0, 3.0)]
    averagers = run.group(tensors, aggregator="clip")
    result = step_all(averagers, [1, 0, 1, 1])[0]
    assert [result.weights[each.peer_id] for each in averagers] == [0, 0, 1, 1] and result.attempts == 1
    assert all_same(tensors) and tensors[0][0].unique().tolist() == [2]


@pytest.mark.parametrize(("attack", "compression"), [*((name, None) for name in ATTACKS), ("heavy", "int8")])
def test_two_of_eight_are_clipped_and_named_on_every_member(run, attack, compression):
    tensors, (factor, weight) = [torch.zeros(40_000) for _ in range(8)], ATTACKS[attack]
    averagers = run.group([[each] for each in tensors], aggregator="clip", compression=compression)
    step_all(averagers)
    for rank, tensor in enumerate(tensors):
        tensor.copy_((random(40_000, seed=99) + random(40_000, seed=rank) / 10) * (factor if rank < 2 else 1))
    honest = weighted_mean(tensors[2:])
    futures = [
        each.step(wait=False, weight=weight if n < 2 else 1, metrics={"x": n < 2}) for n, each in enumerate(averagers)
    ]
    for result in [future.result() for future in futures]:
        assert set(result.clipped) == {each.peer_id for each in averagers[:2]} and result.metrics["x"] <= 0.4
        assert ("counted as 2" in result.clipped[averagers[0].peer_id]) == (attack == "heavy")
    assert all_same([each] for each in tensors) and (tensors[0] - honest).norm() < 0.02 * honest.norm()


def test_the_last_peer_to_train_cannot_set_the_final_model(run):
    models = [small_model(0) for _ in range(4)]
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in models]
    handles = [run.attach(each, LocalSGD(1, max_delay=0), aggregator="clip", min_peers=4) for each in optimizers]

    def train(rank):
        train_step(models[rank], optimizers[rank], rank)
        if rank == 0:
            models[0][0].weight.data += 1e6
            optimizers[0].step()
        handles[rank].flush()

    together(train, range(4))
    assert all_same(each.parameters() for each in models) and models[1][0].weight.abs().max() < 10


def test_peers_must_agree_on_the_aggregator(run):
    averagers = [run.averager([], aggregator=name, min_matchmaking_time=0.2) for name in ("mean", " Clip")]
    with pytest.raises(SchemaMismatchError, match="aggregator differs"):
        start_steps(averagers)[0].result()
    with pytest.raises(ValueError, match="aggregator must be"):
        run.averager([], aggregator="median")


def accuracy_after_training(nodes, data, aggregator, attacks, rounds=30):
    trainers = [digits.Trainer(data, list(range(10)), rounds=150) for _ in nodes]
    with Run(nodes) as run:
        averagers = run.trainers([each.optimizer for each in trainers], aggregator=aggregator)
        wait_for_links(averagers)
        for rank, trainer in enumerate(trainers):
            trainer.images, trainer.labels = trainer.images[rank::8], trainer.labels[rank::8]
        for number in range(rounds):
            for trainer in trainers:
                for _ in range(10):
                    trainer.step()
            factor, weight = attacks[number % len(attacks)]
            for parameter in [*trainers[0].model.parameters(), *trainers[1].model.parameters()]:
                parameter.data *= factor
            step_all(averagers, [weight] * 2 + [1] * 6)
    return trainers[-1].accuracy()


def test_digits_train_as_well_with_two_attackers_where_the_plain_mean_fails(nodes):
    data, attacks = digits.load(), [(1e4, 1), ATTACKS["flipped"], ATTACKS["heavy"]]
    with torch.random.fork_rng():
        clean = accuracy_after_training(nodes[:8], data, "mean", [(1, 1)])
        assert clean > 0.95 and accuracy_after_training(nodes[:8], data, "clip", attacks) >= clean - 0.02
        assert accuracy_after_training(nodes[:8], data, "mean", attacks, rounds=4) < clean - 0.2
