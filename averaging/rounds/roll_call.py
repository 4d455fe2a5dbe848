"""Who was in the last round, and how each of them did, for observers."""

import statistics

from averaging.protocol.wire.messages import Plan
from averaging.protocol.wire.report_messages import Seated
from averaging.rounds.result import RoundResult

HIGH_LOSS = 1.25  # times the median. Labels that are random stay further above it, once the model has learned anything.


def members_of(plan: Plan, result: RoundResult, before: tuple[Seated, ...]) -> tuple[Seated, ...]:
    """`before` is what this gave for the round before."""
    seats = [each for each in plan.seats if not (each.offer.is_assistant or each.peer in result.tally.void)]
    told = {each.peer: dict(each.offer.metrics).get("loss") for each in seats}
    losses = {peer: each for peer, each in told.items() if each is not None and abs(each) <= 1e300}
    usual = statistics.median_low(losses.values()) if losses else 0.0
    streaks = {each.peer: each.high_loss_rounds for each in before}

    def streak(peer: str) -> int:
        if peer not in losses:
            return streaks.get(peer, 0)
        return streaks.get(peer, 0) + 1 if losses[peer] > HIGH_LOSS * usual > 0 else 0

    return tuple(
        Seated(
            each.peer,
            each.offer.claim.name if each.offer.claim else "",
            min(1.0, result.tally.delivered.get(each.peer, 1.0)),
            losses.get(each.peer),
            each.peer in result.outliers,
            streak(each.peer),
        )
        for each in seats
    )
