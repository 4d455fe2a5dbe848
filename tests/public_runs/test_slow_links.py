"""A member sends what its link can carry, and keeps the rest for later rounds."""

import time

import pytest
import torch

from averaging import DiLoCo, SyncGradients
from averaging.timeouts import HOLD_UP_SECONDS
from tests.averaging.strategies.trainee import through_a_file
from tests.helpers import all_same, history_of, session_of, together
from tests.public_runs.flat import MBIT, Flat, mean_change, plain_diloco, warmed_up

pytestmark = pytest.mark.simulated

SIZE = 1_200_000


@pytest.fixture
def team(public):
    """The last one's uplink has just become ten times slower."""
    members = warmed_up(public, 4, plain_diloco, size=SIZE)
    public.swarm.shape(members[-1].node, mbit=5 * MBIT, up_mbit=MBIT / 10)
    return members


def arrears_of(member):
    """DiLoCo sends the opposite of its change, as a gradient."""
    return -next(iter(session_of(member.handle).arrears.tensors.values()), torch.zeros(SIZE))


def test_the_others_keep_their_pace_and_each_value_is_the_mean_of_those_who_delivered_it(team):
    *fast, slow = team
    usual, owed, reached = fast[0].rounds[-1].seconds, torch.zeros(SIZE), torch.zeros(SIZE, dtype=torch.bool)
    for _ in range(5):
        moved, *_ = together(Flat.step, team)
        own = slow.change + owed
        is_in = (moved - mean_change(fast)).abs() > 1e-4
        torch.testing.assert_close(moved[is_in], (3 * mean_change(fast) + own[is_in]) / 4, atol=1e-4, rtol=0)
        owed = (own - moved) * ~is_in
        torch.testing.assert_close(arrears_of(slow), owed, atol=1e-4, rtol=0)
        result = fast[0].rounds[-1]
        assert result.delivered[slow.node.peer_id] == pytest.approx(is_in.double().mean().item())
        assert result.weights[slow.node.peer_id] == result.delivered[slow.node.peer_id]
        assert all_same([each.weight] for each in team)
        reached |= is_in
    assert result.seconds < 1.3 * usual and 0.06 < result.delivered[slow.node.peer_id] < 0.15
    assert reached.double().mean() > 0.25, "it starts elsewhere in each round"


def test_credit_follows_what_was_delivered(team):
    for _ in range(3):
        together(Flat.step, team)
    credit = dict(history_of(team[0].handle).known.progress.credit)
    delivered = sum(result.delivered[team[-1].node.peer_id] for result in team[0].rounds)
    assert credit == pytest.approx({"v0": 5, "v1": 5, "v2": 5, "v3": delivered}) and 2 < delivered < 3


@pytest.mark.parametrize("more_rounds", [0, 2])
def test_a_flush_takes_all_that_is_left_also_while_the_others_train_on(team, more_rounds):
    together(Flat.step, team)
    before, owed = team[0].weight.detach().clone(), arrears_of(team[-1])
    together(lambda each: ([each.step() for _ in range(more_rounds * (each.rank < 3))], each.handle.flush()), team)
    assert owed.any() and not arrears_of(team[-1]).any() and all_same([each.weight] for each in team)
    torch.testing.assert_close(team[0].weight.detach(), before + more_rounds * mean_change(team[:3]) + owed / 4)


def test_what_is_left_is_in_a_checkpoint(team):
    together(Flat.step, team)
    owed, state = arrears_of(team[-1]), through_a_file(team[-1].handle.state_dict())
    session_of(team[-1].handle).arrears.tensors = {}
    team[-1].handle.load_state_dict(state)
    assert owed.any() and torch.equal(arrears_of(team[-1]), owed)


def test_a_link_that_recovers_delivers_everything_again(public, team):
    for _ in range(2):
        together(Flat.step, team)
    public.swarm.shape(team[-1].node, mbit=MBIT)
    for _ in range(3):
        together(Flat.step, team)
    assert set(team[0].rounds[-1].delivered.values()) == {1} and not arrears_of(team[-1]).any()


@pytest.mark.parametrize(("strategy", "slower"), [(plain_diloco, 1.5), (SyncGradients, 10)])
def test_an_exact_mean_waits_for_all_and_so_does_any_round_for_a_link_that_is_a_little_slower(public, strategy, slower):
    team = warmed_up(public, 4, strategy)
    public.swarm.shape(team[-1].node, mbit=MBIT, up_mbit=MBIT / slower)
    for _ in range(2):
        moved, *_ = together(Flat.step, team)
        torch.testing.assert_close(moved, torch.full_like(moved, mean_change(team)))
        assert list(team[0].rounds[-1].delivered.values()) == [1] * 4


def test_a_slow_downlink_holds_up_nobody_and_ends_on_the_same_model(public):
    *fast, slow = team = warmed_up(public, 4, plain_diloco)
    usual = fast[0].rounds[-1].seconds
    public.swarm.shape(slow.node, mbit=MBIT / 10)
    together(lambda each: ([each.step() for _ in range(1 if each is slow else 3)], each.handle.flush()), team)
    assert fast[0].rounds[2].seconds < HOLD_UP_SECONDS + 2 * usual and all_same([each.weight] for each in team)


def test_a_member_that_was_cut_off_for_a_hiccup_takes_the_slow_one_s_place_in_the_majority(public, team):
    usual = team[0].rounds[-1].seconds
    public.swarm.stall(team[1].node, at="contribute").add_done_callback(
        lambda _: (time.sleep(4), public.swarm.resume(team[1].node))
    )
    together(Flat.step, team)
    result = team[0].rounds[-1]
    assert result.seconds < 4 + 3 * usual and result.delivered[team[-1].node.peer_id] < 0.5
    assert result.delivered[team[1].node.peer_id] > 0.5 and all_same([each.weight] for each in team)


def test_what_a_flush_delivers_takes_no_step_of_the_outer_momentum(public):
    team = warmed_up(public, 4, lambda: DiLoCo(1, outer_momentum=0.9))
    public.swarm.shape(team[-1].node, mbit=MBIT, up_mbit=MBIT / 20)
    together(Flat.step, team)
    before, (owed,) = team[0].weight.detach().clone(), session_of(team[-1].handle).arrears.tensors.values()
    expected = before - owed / 4
    together(lambda each: each.handle.flush(), team)
    torch.testing.assert_close(team[0].weight.detach(), expected)


def test_a_distant_member_that_was_cut_off_once_is_waited_for_again(public):
    team = warmed_up(public, 4, plain_diloco, size=1000)
    public.swarm.shape(team[-1].node, delay=0.2)
    public.swarm.stall(team[-1].node, at="contribute").add_done_callback(
        lambda _: (time.sleep(4), public.swarm.resume(team[-1].node))
    )
    for _ in range(3):
        together(Flat.step, team)
    assert [result.delivered[team[-1].node.peer_id] for result in team[0].rounds[2::2]] == [0, 1]


def test_a_thin_link_stays_full_through_a_long_round(public):
    team = warmed_up(public, 3, plain_diloco, size=6 * SIZE)
    public.swarm.shape(team[-1].node, mbit=5 * MBIT, up_mbit=MBIT / 4)
    for _ in range(2):
        together(Flat.step, team)
    assert 0.2 < team[0].rounds[-1].delivered[team[-1].node.peer_id] < 1 / 3
