"""A large plan on the wire."""

import random

import hypothesis
import pytest
from hypothesis import strategies
from msgspec.structs import replace

from averaging.protocol.round.pooling import pooled
from averaging.protocol.round.weights import Bounds
from averaging.protocol.run.positions import Claim, Position
from averaging.protocol.wire import plans
from averaging.protocol.wire.encoding import MalformedError
from averaging.protocol.wire.messages import AveragingMode, Offer, PackedPlan, Plan, Seat
from averaging.rounds.result import RoundResult


def plan_of(members, number, odd=None):
    """Each volunteer has a loss, a size and a link of its own, which change from round to round."""
    rng = random.Random(number)
    position = Position(1000.0 * number, number, rng.randbytes(16))

    def seat(member):
        size = 1e6 if member == odd else rng.uniform(0.5, 2)
        claim = Claim(position, 320.0, seniority=number + member, name=f"v{member}", batches=10.0, size=size)
        details = {"metrics": (("loss", rng.random()),), "measured_rate": rng.uniform(1e6, 9e6), "claim": claim}
        name = "".join(random.Random(member).choices("ABCDEFGHJKLMNPQRSTUVWXYZ", k=46))
        return Seat(name, rng.randbytes(16), Offer(AveragingMode.CLIENT, 320.0, **details), 0.0)

    server = Seat("Server", rng.randbytes(16), Offer(AveragingMode.AUX, 0.0, is_assistant=True), 1.0)
    return Plan(rng.randbytes(16), (server, *sorted(map(seat, members), key=lambda each: each.peer)))


def packed(plan, base=b""):
    tickets = dict(enumerate(seat.ticket for seat in plan.seats))
    return PackedPlan(plan.round_id, b"", plans.compressed(plans.table_of(plan), base), tickets)


@hypothesis.settings(max_examples=20)
@hypothesis.given(strategies.sets(strategies.integers(0, 40), min_size=1), strategies.booleans())
def test_a_packed_plan_unpacks_to_itself(members, has_base):
    base = plans.table_of(plan_of(range(30), 1)) if has_base else b""
    plan = plan_of(members, 2)
    assert plans.unpacked(packed(plan, base), base) == plan


@hypothesis.given(strategies.integers(0), strategies.integers(1, 255))
def test_a_damaged_plan_is_refused_or_is_a_plan(place, bits):
    message = packed(plan_of(range(3), 1))
    damaged = bytearray(message.packed)
    damaged[place % len(damaged)] ^= bits
    try:
        assert isinstance(plans.unpacked(replace(message, packed=bytes(damaged)), b""), Plan)
    except MalformedError as error:
        assert "cannot be unpacked" in str(error)


def test_a_plan_that_would_unpack_to_too_much_is_refused():
    with pytest.raises(MalformedError, match="too large"):
        plans.unpacked(PackedPlan(bytes(16), b"", plans.compressed(bytes(25 << 20), b""), {}), b"")


def test_pooling_keeps_the_weights_the_mean_metrics_and_who_is_bounded():
    plan = plan_of(range(100), 1, odd=7)
    assert Bounds(pooled(plan)).weights() == pytest.approx(Bounds(plan).weights(), rel=0.01)
    assert [each > 1 for each in Bounds(pooled(plan)).excess()].count(True) == 1
    results = [RoundResult(each, weights=Bounds(each).weights()) for each in (plan, pooled(plan))]
    assert results[1].metrics == pytest.approx(results[0].metrics)


def test_a_plan_costs_about_the_same_for_100_and_1000_when_one_member_changes():
    sizes = []
    for count in (100, 1000):
        base = plans.table_of(pooled(plan_of(range(count), 5000)))
        sizes.append(len(packed(pooled(plan_of(range(1, count + 1), 5001)), base).packed))
    assert sizes[1] < 2 * sizes[0] < 2000
