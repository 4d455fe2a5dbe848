import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from averaging import SparseLoCo
from averaging.codecs.sparse import BLOCK, TopK
from averaging.roles.helper import Helper
from tests.averaging.strategies.trainee import Trainee, assert_one_model, finish, team, through_a_file
from tests.helpers import all_same, eventually, history_of, random, together, wait_for_links

pytestmark = pytest.mark.simulated


def sparsified(values, kept):
    """Each block's largest values, as the mean size of those above or below their mean size."""
    result = torch.zeros_like(values)
    for block, out in zip(values.split(BLOCK), result.split(BLOCK), strict=True):
        places = [index for index in block.abs().argsort(descending=True)[:kept].tolist() if block[index]]
        sizes = block[places].abs()
        for half in (sizes > sizes.mean(), sizes <= sizes.mean()):
            out[torch.tensor(places, dtype=torch.long)[half]] = block[places][half].sign() * sizes[half].mean()
    return result


@settings(max_examples=40)
@given(st.integers(1, 3 * BLOCK), st.sampled_from([1, 3, 64, 410, 2049, BLOCK]), st.floats(0, 1), st.integers(0, 99))
def test_the_codec_keeps_the_largest_values_of_each_block_and_leaves_zeros_alone(count, kept, zeros, seed):
    values = random(count, seed=seed, dtype=torch.float64)
    values[: round(zeros * count)] = 0
    data = TopK(kept).encode(values)
    assert len(data) == TopK(kept).nbytes(count, torch.float64)
    torch.testing.assert_close(TopK(kept).decode(data, count, torch.float64), sparsified(values, kept))


@settings(max_examples=200)
@given(st.lists(st.integers(8 * 8, 8 * 8 + 8 * 14 - 1), min_size=1, max_size=4))
def test_damaged_places_are_refused_or_still_name_distinct_values_in_the_block(flips):
    codec = TopK(8)
    data = codec.encode(random(BLOCK, seed=0))
    for bit in flips:
        data[bit // 8 % len(data)] ^= 1 << bit % 8
    values = codec.decode(data, BLOCK, torch.float32)
    listed = sum(bin(byte).count("1") for byte in data[8:10].tolist())
    assert values.isnan().all() or (values != 0).sum() == listed <= 8


def test_a_place_that_is_repeated_or_past_the_block_spoils_it():
    codec = TopK(2)  # 4 bits of unary, then 11 low bits and 2 of value for each entry
    for unary in (0b0011, 0b1100, 0b0111):
        data = torch.cat([torch.ones(2).view(torch.uint8), torch.tensor([unary, 0, 0, 0], dtype=torch.uint8)])
        assert codec.decode(data, BLOCK, torch.float32).isnan().all()


class Mover:
    """Each step moves its weights by what the test says."""

    def __init__(self, run, strategy, **options):
        self.weight = torch.nn.Parameter(torch.zeros(9 * BLOCK + 7, dtype=torch.float64))
        self.optimizer = torch.optim.SGD([self.weight], 1.0)
        self.handle = run.attach(self.optimizer, strategy, **options)

    def move(self, change, samples):
        self.weight.grad = change
        self.handle.record(samples)
        self.optimizer.step()

    @property
    def residual(self):
        (residual,) = self.handle.state_dict()["unsent"]["compression"]["residuals"].values()
        return residual


def test_a_peer_that_is_alone_follows_the_formula(run):
    mover = Mover(run, SparseLoCo(1, density=0.02, error_decay=0.5, outer_lr=1.5))
    anchor, residual = torch.zeros(2, len(mover.weight), dtype=torch.float64)
    for step in range(3):
        mover.move(change := random(len(anchor), seed=step, dtype=torch.float64), 1)
        residual = 0.5 * residual + change
        sent = sparsified(residual, 82)
        residual, anchor = residual - sent, anchor - 1.5 * sent
        torch.testing.assert_close([mover.weight.data, mover.residual], [anchor, residual])


@pytest.mark.parametrize("aggregator", ["mean", "clip"])
def test_what_was_applied_and_all_residuals_add_up_to_what_was_contributed(run, aggregator):
    options = {"min_peers": 3, "target_group_size": 3, "aggregator": aggregator}
    movers = [Mover(run, SparseLoCo(1, density=0.05, error_decay=1, outer_lr=1), **options) for _ in range(3)]
    wait_for_links([each.handle for each in movers])
    contributed = 0
    for step in range(5):
        samples = [4 + (rank + step) % 3 for rank in range(3)]
        changes = [random(len(movers[0].weight), seed=10 * step + rank, dtype=torch.float64) for rank in range(3)]
        together(lambda rank: movers[rank].move(changes[rank], samples[rank]), range(3))  # noqa: B023
        contributed += sum(change * count for change, count in zip(changes, samples, strict=True)) / sum(samples)
        torch.testing.assert_close(sum(each.residual for each in movers) - movers[0].weight.data, contributed)
        assert all_same([each.weight] for each in movers)
    assert 0 < (movers[0].weight != 0).double().mean() <= 5 * 0.06
    assert movers[0].handle.last_round.bytes_sent < movers[0].weight.nbytes / 40  # a spot check adds to it


def test_an_assistant_reduces_it(run, shared_swarm):
    with Helper(shared_swarm.nodes[4], run.prefix):
        options = {"min_peers": 2, "target_group_size": 2, "bandwidth": 0}
        movers = [Mover(run, SparseLoCo(1, error_decay=1, outer_lr=1), **options) for _ in range(2)]
        wait_for_links([each.handle for each in movers], 2)
        changes = [random(len(movers[0].weight), seed=rank, dtype=torch.float64) for rank in range(2)]
        together(lambda rank: movers[rank].move(changes[rank], 1), range(2))
    owed = sum(changes) / 2 - sum(each.residual for each in movers)
    is_dropped = movers[0].weight == 0
    assert 0.85 < is_dropped.double().mean() < 0.95 and owed[is_dropped].abs().max() < 1e-12


def test_a_joiner_and_a_resumed_swarm_go_on_exactly(run):
    strategy = SparseLoCo(4, density=0.005, fragments=2, delay=1)
    (first,) = team(run, strategy, 1)
    first.train(range(5))
    second = Trainee(1, seed=3).attach(run, strategy, min_peers=2, target_group_size=2)
    eventually(lambda: history_of(first.handle).known.others.present)
    finish([first, second], range(5, 12))
    assert_one_model([first, second])
    second.handle.shutdown()
    first.train(range(12, 15))
    saved = through_a_file(first.handle.state_dict())
    first.train(range(15, 24))
    first.handle.shutdown()
    resumed = Trainee(seed=9).attach(run, strategy, resume=saved)
    resumed.train(range(15, 24))
    assert_one_model([first, resumed])


def test_settings_that_make_no_sense_are_refused(run):
    for options, message in [({"density": 1.5}, "at most 1"), ({"density": 0}, "above 0"), ({"delay": 5}, "delay")]:
        with pytest.raises(ValueError, match=message):
            SparseLoCo(4, **options)
    with pytest.raises(ValueError, match="compresses by itself"):
        Trainee().attach(run, SparseLoCo(4), compression="int8")
