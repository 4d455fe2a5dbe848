"""What a committed round means for the history of its run."""

import math
from collections.abc import Collection, Mapping
from typing import Protocol

from averaging.limits import MAX_VOTERS
from averaging.protocol.run.electorate import Electorate
from averaging.protocol.run.guide import guide_of
from averaging.protocol.run.orders import Order, latest_of
from averaging.protocol.run.positions import MOST_SAMPLES, Claim, RoundRecord
from averaging.protocol.wire.messages import Plan
from averaging.rounds.result import RoundResult


class Authority(Protocol):
    """Knows the organiser's signature."""

    def is_genuine(self, order: Order) -> bool: ...

    def organisers_among(self, claims: Mapping[str, Claim]) -> list[str] | None: ...


def record_of(plan: Plan, result: RoundResult, authority: Authority | None = None) -> RoundRecord:
    claims = {seat.peer: seat.offer.claim for seat in plan.seats if seat.offer.claim}
    samples = min(sum(result.weights.values()), MOST_SAMPLES)
    counted = {seat.peer for seat in plan.seats if seat.offer.counted_weight} - result.uncredited
    delivered = result.tally.delivered
    earned = tuple(
        (each.name, each.new_samples * delivered.get(peer, 1.0)) for peer, each in claims.items() if peer in counted
    )
    shown = {each.order for each in claims.values() if each.order}
    order = latest_of(each for each in shown if authority and authority.is_genuine(each))
    voters = plan.all_voters or tuple(peer for peer in plan.voters if peer not in result.tally.dropped)[:MAX_VOTERS]
    clients = tuple(peer for peer in plan.peers if peer not in voters and peer not in result.tally.dropped)[:2]
    electorate = Electorate(
        voters, clients, any(seat.offer.is_assistant and seat.peer in voters for seat in plan.seats)
    )
    guide = guide_of(claims, authority.organisers_among(claims) if authority else None)
    digest, peers = bytes.fromhex(result.digest), _effective_count(result.weights.values())
    clipped = tuple(sorted({claims[peer].name for peer in result.outliers if peer in claims}))
    return RoundRecord(
        claims, samples, digest, plan.is_partial, earned, order, electorate, plan.outranks, guide, peers, clipped
    )


def _effective_count(weights: Collection[float]) -> float:
    """Kish's formula. `sum` rounds differently from Python 3.12 on, and `fsum` does not."""
    heaviest = max(weights, default=0.0)
    parts = [each / heaviest for each in weights if each]
    total = math.fsum(parts)
    return max(1.0, total * total / math.fsum(each * each for each in parts)) if parts else 1.0
