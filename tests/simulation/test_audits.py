import pytest
from hypothesis import given
from hypothesis import strategies as st

from averaging.protocol.run.positions import Position
from averaging.protocol.run.seals import Verdict, is_confirmed, verdict_on
from averaging.protocol.wire.state_messages import AskSeal
from averaging.protocol.wire.state_messages import Testimony as Word
from tests.simulation.audits import AuditedRound

QUESTION = AskSeal(bytes(16), Position(1.0, 1, b"id"), True, 0)
TRUE, FALSE, UNSEEN, UNSEALED, SILENT = [
    Word(QUESTION, *each) for each in [(True, (b"true",)), (True, (b"false",)), [False], [True], []]
]


@pytest.mark.parametrize("rounds", [1000, pytest.param(10_000, marks=pytest.mark.thorough)])
def test_honest_rounds_pass_with_no_alarm(rounds):
    assert all(AuditedRound(seed).run().commits for seed in range(rounds))


@pytest.mark.parametrize("liars", [1, 2])
def test_a_false_mean_never_commits_and_every_honest_voter_names_a_liar_and_nobody_else(liars):
    for seed in range(300):
        world = AuditedRound(seed, liars).run()
        voters = set(world.shards) - world.plan.home_reducers
        named = [world.named_by(rank) for rank in voters if rank not in world.liars]
        if world.commits:
            assert liars == 2 and world.audits[0]._checks_all, seed  # each has been the other's second reducer
        else:
            assert all(each and each <= world.liars for each in named), seed


def test_a_member_that_gives_false_evidence_cannot_get_an_honest_reducer_named():
    for seed in range(300):
        world = AuditedRound(seed, framers=1).run()
        assert not any(world.named_by(rank) for rank in world.shards), seed


@given(st.integers(2, 30), st.data())
def test_a_minority_can_neither_pass_a_false_state_nor_block_a_true_one(honest, data):
    liars = data.draw(st.integers(1, honest // 2))
    assert verdict_on([b"false"], [TRUE] * honest + [FALSE] * (liars - 1)) is Verdict.FALSE
    assert verdict_on([b"false"], [UNSEEN] * honest + [FALSE] * (liars - 1)) is Verdict.INVENTED
    assert verdict_on([b"false"], [UNSEALED] * honest + [FALSE] * (liars - 1)) is Verdict.UNCONFIRMED
    assert not is_confirmed([b"false"], [FALSE] * (liars - 1), honest + liars - 1)
    lies = data.draw(st.lists(st.sampled_from([FALSE, UNSEEN, UNSEALED, SILENT]), max_size=liars))
    assert verdict_on([b"true"], [TRUE] * (honest - 1) + lies) is Verdict.BELIEVED


def test_replicas_that_all_round_differently_refute_nobody():
    assert verdict_on([b"0"], [Word(QUESTION, True, (bytes([rank]),)) for rank in range(5)]) is Verdict.BELIEVED
