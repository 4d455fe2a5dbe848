"""In a run with an organiser, one broken volunteer cannot wreck the model, and honest ones get the exact mean."""

import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from torch import nn

from averaging import DiLoCo, LocalSGD, SparseLoCo, SyncGradients
from averaging.protocol.round.weights import BOUND, Bounds
from averaging.protocol.run.positions import Claim, Position
from averaging.protocol.wire.messages import Offer, Plan, Seat
from averaging.training.sizes import Sizes
from tests.averaging.strategies.trainee import Trainee, assert_one_model, batch, decaying, finish
from tests.helpers import all_same, copies, history_of, together, wait_for_company
from tests.public_runs.conftest import PublicRun
from tests.public_runs.flat import plain_diloco, warmed_up

pytestmark = pytest.mark.simulated

KINDS = [SyncGradients(), LocalSGD(2, max_delay=0), DiLoCo(2), SparseLoCo(2)]
each_kind = pytest.mark.parametrize("strategy", KINDS, ids=lambda each: each.name)
SGD = {"optimizer": lambda weights: torch.optim.SGD(weights, 0.01)}


def break_down(trainee, factor=1000):
    loss = trainee.loss
    trainee.loss = lambda inputs: loss(inputs) * factor


def distance(weights, others):
    return torch.cat([(one - other).flatten() for one, other in zip(weights, others, strict=True)]).norm().item()


@each_kind
@pytest.mark.parametrize("names", ["ab", "abc"])
@pytest.mark.parametrize("where", ["public", "among_servers"])
def test_a_broken_volunteer_is_named_is_not_credited_and_hardly_moves_the_model(request, strategy, names, where):
    public = request.getfixturevalue(where)
    *honest, broken = team = public.team(strategy, names, SGD)
    start = copies(broken.weights)
    break_down(broken, 1e4 if strategy.is_synchronous else 1e3)
    together(lambda each: each.train(range(2)), team)
    assert list(honest[0].handle.last_round.clipped) == [broken.handle.peer_id]
    assert history_of(broken.handle).known.progress.credit == dict.fromkeys(names[:-1], 8)
    assert_one_model(team)
    public.prefix += "!"
    public.serve(assists=where == "public")
    alone = public.team(strategy, names[:-1], SGD)
    together(lambda each: each.train(range(2)), alone)
    assert distance(broken.weights, alone[0].weights) < 0.25 * distance(start, alone[0].weights)


@each_kind
def test_the_last_volunteer_to_train_is_checked_too(public, strategy):
    *honest, broken = team = public.team(strategy, "abc", SGD)
    together(lambda each: each.train(range(4)), team)
    before = copies(broken.weights)
    break_down(broken)
    together(lambda each: (each.train(range(2 * (each is broken))), each.handle.flush()), team)
    assert distance(before, honest[0].weights) < 0.2
    assert history_of(broken.handle).known.progress.credit["c"] == 16


@each_kind
def test_a_volunteer_that_understates_its_size_is_bounded_chunk_by_chunk(among_servers, strategy, monkeypatch, caplog):
    *honest, liar = team = among_servers.team(strategy, "abc", SGD)
    start, stated = copies(liar.weights), Sizes.stated
    monkeypatch.setattr(Sizes, "stated", lambda *given: replace(stated(*given), size=0.03))
    break_down(liar, 1e4)
    together(lambda each: each.train(range(2)), team)
    assert list(honest[0].handle.last_round.clipped) == [liar.handle.peer_id] and "false mean" not in caplog.text
    assert distance(start, honest[0].weights) < 0.2 and "c" not in history_of(liar.handle).known.progress.credit


class Experts(nn.Module):
    """Each rank's data reaches only its own expert, which fills several chunks."""

    def __init__(self, seed):
        super().__init__()
        self.tables = nn.ParameterList(torch.zeros(20_000, 3) for _ in range(3))
        self.norm, self.rank = nn.BatchNorm1d(6, affine=False), 0

    def forward(self, inputs):
        return (
            self.tables[self.rank].mean(0) * 100 + self.norm(inputs)[:, :3] + 0 * sum(each[0] for each in self.tables)
        )


@each_kind
def test_honest_peers_with_unlike_data_and_batches_get_the_plain_mean(among_servers, strategy):
    ends = []
    for aggregator in ("mean", "unbounded"):
        among_servers.prefix += "!"
        among_servers.serve(assists=False)
        team = among_servers.team(strategy, "abc", {"model": Experts}, aggregator=aggregator)

        def train(each):
            each.model.rank = each.rank
            for step in range(4):
                each.step(batch(each.rank, step, [2, 16, 256][each.rank]) * [1, 1, 8][each.rank] + 3 * each.rank)
            return each.handle.last_round

        rounds = together(train, team)
        assert not rounds[0].clipped
        ends.append(team[0].model.state_dict())
    torch.testing.assert_close(*ends, rtol=1e-12, atol=1e-12 if strategy.codec() is None else 0.2)


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.floats(1, BOUND), st.integers(1, 500), st.integers(1, 64)), min_size=3, max_size=9),
    st.floats(1e-9, 1e9),
)
def test_sizes_within_the_bound_keep_their_weights_and_a_wild_one_pulls_no_harder_than_the_bound(members, unit):
    def plan(sizes):
        claims = [
            Claim(Position(0.0, 0, b""), steps * batch, batches=steps, size=size * unit) for size, steps, batch in sizes
        ]
        return Plan(
            bytes(16), tuple(Seat("a", bytes(16), Offer(weight=each.samples, claim=each), 1.0) for each in claims)
        )

    assert Bounds(plan(members)).weights() == [steps * batch for _, steps, batch in members]
    bounds = Bounds(plan([*members, (1e9, 1, 64)]))
    assert bounds.weights()[-1] * 1e9 < 64 * BOUND * BOUND and max(bounds.excess()[:-1]) <= 1


def rates_used(trainee):
    rates = []
    trainee.optimizer.register_step_post_hook(lambda it, *_: rates.append(it.param_groups[0]["lr"]))
    return rates


@pytest.mark.parametrize("scheduler", [None, decaying])
@pytest.mark.parametrize("strategy", KINDS[:3], ids=lambda each: each.name)
def test_no_volunteer_s_settings_reach_the_organiser_s_trainer(public, strategy, scheduler):
    volunteer = public.join("a", strategy, 0, Trainee(scheduler=scheduler))
    volunteer.train(range(4))
    volunteer.optimizer.param_groups[0].update(lr=0.09, weight_decay=5.0)
    rates = rates_used(own := Trainee(1, scheduler=scheduler))
    public.join("", strategy, 0, own, access_key=public.key)
    wait_for_company([volunteer.handle, own.handle])
    finish([volunteer, own], range(4))
    assert rates == pytest.approx([0.02 * (0.9**step if scheduler else 1) for step in range(4, 8)])
    assert own.optimizer.param_groups[0]["weight_decay"] == 0
    assert_one_model([volunteer, own])


def test_among_volunteers_the_majority_s_rate_holds_and_not_the_oldest_s(public):
    first = public.join("a", SyncGradients())
    first.train(range(2))
    others = [public.join(name, SyncGradients(), rank) for rank, name in enumerate("bc", 1)]
    wait_for_company([each.handle for each in [first, *others]])
    first.optimizer.param_groups[0]["lr"] = 20.0
    finish([first, *others], range(2, 4))
    reference = Trainee()
    reference.train(range(2))
    [reference.step(torch.cat([batch(rank, step) for rank in range(3)])) for step in (2, 3)]
    assert_one_model([first, *others], reference)


def test_range_waits_through_a_pause_and_ends_on_one_model_when_the_run_is_stopped(public):
    team = public.team(DiLoCo(2), "ab")

    def train(each):
        if each is None:
            time.sleep(5), public.command("control", "--pause"), time.sleep(5)
            paused = [one.handle.steps for one in team]
            time.sleep(20)
            assert [one.handle.steps for one in team] == paused
            return public.command("control", "--stop")
        for step in each.handle.range(10**6):
            time.sleep(0.2), each.train([step])
        return each.handle.steps

    first, second, _ = together(train, [*team, None])
    assert 10 < first == second < 100 and all_same(each.weights for each in team)


def test_the_bound_costs_honest_members_next_to_no_traffic(swarm, tmp_path):
    sent = []
    for aggregator in ("bounded", "unbounded"):
        with PublicRun(swarm, tmp_path) as public:
            team = warmed_up(public, 3, plain_diloco, size=10_000, aggregator=aggregator)
            sent.append(team[0].rounds[-1].bytes_sent)
    assert sent[0] < 1.01 * sent[1]
