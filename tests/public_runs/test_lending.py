"""A joiner draws the common state from all members at once, and the keeper follows the rounds."""

import collections
import threading
import time

import pytest
import torch

from averaging import DiLoCo, SparseLoCo
from averaging.protocol.wire.state_messages import STATE_CHUNK_BYTES, Part, Piece
from averaging.transfer import download
from averaging.transfer.image import Image
from averaging.transfer.loans import Loans
from averaging.transfer.state import State
from tests.helpers import all_same, copies_in, eventually, random, together
from tests.public_runs.flat import MBIT, Flat

pytestmark = pytest.mark.simulated

SIZE = 600_000


@pytest.fixture
def fetched(monkeypatch):
    """The bytes of state that each peer has got from each other."""
    counts, hear = collections.defaultdict(collections.Counter), download.Download.on_message

    def count(self, peer, message, data):
        if isinstance(message, Piece):
            counts[self._roster.me][peer] += len(data)
        hear(self, peer, message, data)

    monkeypatch.setattr(download.Download, "on_message", count)
    return counts


def member(public, rank, strategy, **options):
    return Flat(public, rank, strategy, SIZE, optimizer=torch.optim.AdamW, **options)


def train(team, steps):
    together(lambda each: [each.step(random(SIZE, seed=100 * step + each.rank)) for step in steps], team)


def outer_tensors(state):
    return [each for key in ("anchors", "velocities") for each in state[key].values()]


def common_of(peer):
    return outer_tensors(peer.handle.state_dict()["metadata"]["strategy"])


def test_a_joiner_fetches_the_anchors_and_their_momentum_once_and_from_all(public, fetched):
    team = [member(public, rank, DiLoCo(2)) for rank in range(4)]
    train(team, range(5))
    late = member(public, 4, DiLoCo(2))
    sources = fetched[str(late.node.peer_id)]
    assert sources.total() == 8 * SIZE and len(sources) == 4 and max(sources.values()) < 4 * SIZE
    assert all_same(map(common_of, [late, *team])) and torch.equal(late.weight, common_of(late)[0])
    assert late.handle.steps == 5 and not late.optimizer.state
    train([*team, late], [5])
    assert len(late.rounds[-1]) == 5 and all_same([each.weight] for each in [late, *team])


def test_an_optimizer_that_keeps_more_than_averages_comes_whole(public):
    first = Flat(public, 0, DiLoCo(2), SIZE, optimizer=torch.optim.Adagrad)
    train([first], range(3))
    late = Flat(public, 1, DiLoCo(2), SIZE, optimizer=torch.optim.Adagrad)
    assert torch.equal(*(each.optimizer.state[each.weight]["sum"] for each in (first, late)))


@pytest.mark.parametrize("dies", [False, True])
def test_rounds_go_on_during_a_download_and_change_none_of_its_pieces(public, fetched, dies, caplog):
    team = [member(public, rank, DiLoCo(1), compression="int2") for rank in range(4)]
    train(team, range(3))
    late, node = [], public.new_node()
    public.swarm.shape(node, mbit=MBIT / 4)
    joining = threading.Thread(target=lambda: late.append(member(public, 4, DiLoCo(1), compression="int2", node=node)))
    joining.start()
    sources = fetched[str(node.peer_id)]
    eventually(lambda: len(sources) > 1)
    if dies:
        (gone,) = [each for each in team if str(each.node.peer_id) == next(iter(sources))]
        team.remove(gone), public.swarm.kill(gone.node)
    train(team, range(3, 5))
    assert sources.total() < 6 * SIZE, "most was still to come"
    joining.join()
    assert all_same(map(common_of, [*late, *team])) and late[0].handle.steps == 5
    assert sources.total() < 10 * SIZE and "does not match" not in caplog.text


def test_a_loan_is_copied_only_when_it_is_recalled_and_then_once_for_all():
    loans, steady, own = Loans(), random(300_000, seed=0), torch.ones(3)
    before = steady.clone()
    images = [loans.whole("metadata", [steady, own, steady], [steady]) for _ in range(2)]
    assert [each.contents()[1][0].data_ptr() for each in images] == [steady.data_ptr()] * 2
    own.zero_(), loans.recall(), steady.zero_()
    assert all_same([[before, torch.ones(3), before], *(each.contents()[1] for each in images)])
    assert len({each.contents()[1][place].data_ptr() for each in images for place in (0, 2)}) == 1


@pytest.mark.parametrize("count", [1, 2, 3, 7, 16])
def test_each_piece_has_two_lenders(count):
    steady = [random(size, seed=size) for size in (1, 70_000, STATE_CHUNK_BYTES, 400_001)]
    whole, *parts = images = [Image.of(None, steady), *(Loans().part(steady, Part(i, count)) for i in range(count))]
    for each in images:
        each.hash_pieces()
    held = collections.Counter(each.hash_of(index) for each in parts for index in range(len(each.pieces)))
    assert held == {whole.hash_of(index): min(2, count) for index in range(len(whole.pieces))}


@pytest.mark.parametrize(
    ("strategy", "compression", "server_mbit"),
    [(DiLoCo(1), None, 10 * MBIT), (DiLoCo(1), None, MBIT / 2), (DiLoCo(1), "int2", MBIT), (SparseLoCo(1), None, MBIT)],
    ids=["exact", "homes reduce", "int2", "sparse"],
)
def test_after_its_first_copy_the_keeper_downloads_nothing(
    public, tmp_path, fetched, strategy, compression, server_mbit
):
    public.serve(keep_dir=(folder := tmp_path / "backups"), keep_every=10)
    public.swarm.shape(public.swarm.bootstrap, mbit=10 * MBIT, up_mbit=server_mbit)
    team = [member(public, rank, strategy, compression=compression) for rank in range(4)]

    def newest():
        return max(copies_in(folder), key=lambda each: each.position.steps, default=None)

    for steps in (range(1), range(1, 4), range(4, 5)):
        train(team, steps)
        eventually(lambda steps=steps: newest() and newest().position.steps == steps.stop)
        time.sleep(1)
        state = State.read(newest().load())
        assert all_same([outer_tensors(state.strategy), common_of(team[0])])
        assert fetched[public.server.roster.me].total() == 4 * SIZE and not state.optimizer.state
    together(lambda each: each.handle.flush(), team)
    eventually(lambda: any(State.read(each.preview()).optimizer.state for each in copies_in(folder)))


def test_nobody_waits_for_the_steps_that_a_joiner_has_spent_downloading(public):
    team = [member(public, rank, DiLoCo(20), compression="int2") for rank in range(3)]
    train(team, range(20))
    public.swarm.shape(node := public.new_node(), mbit=MBIT / 5)
    began = time.monotonic()

    def work(volunteer):
        volunteer = volunteer or member(public, 3, DiLoCo(20), compression="int2", node=node)
        while volunteer.handle.steps < 40:
            time.sleep(0.5), volunteer.step()
        return volunteer

    everyone = together(work, [*team, None])
    assert [(len(each.rounds[-1]), each.handle.steps) for each in everyone] == [(4, 40)] * 4
    assert time.monotonic() - began < 10 + 2 and all_same([each.weight] for each in everyone)
