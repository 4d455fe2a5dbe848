from averaging.protocol.round.commit import Commit
from averaging.protocol.wire.messages import Amend, Decided, Offer, Plan, Seat, Value


def test_a_member_that_hears_the_decision_before_the_other_voters_echoes_can_still_finish():
    plan = Plan(bytes(16), tuple(Seat(name, bytes(16), Offer(allows_gaps=True), 0.2) for name in "ABCDE"))
    rolls, gone = [], frozenset([4])
    commit = Commit("B", plan, lambda peer, message: None, rolls.append)
    commit.on_message("C", Amend(plan.round_id, gone, gone), 0.0)
    assert not rolls[-1].is_confirmed
    commit.on_message("C", Decided(plan.round_id, Value(1, b"result")), 0.0)
    assert commit.awaits_result and rolls[-1].is_confirmed and not rolls[-1].lagging
    commit.on_reduced(b"result", gone, frozenset(), 0.0)
    assert commit.holds_result
