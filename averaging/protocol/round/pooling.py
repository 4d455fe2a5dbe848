"""Evens out the details in which a large round's clients differ, so that its plan hardly changes from the last one."""

import collections
import math
import statistics

from msgspec.structs import replace

from averaging.protocol.round.weights import Bounds
from averaging.protocol.run.positions import Claim
from averaging.protocol.wire.messages import AveragingMode, Offer, Plan

USUAL = 0.25  # of its bound. A size below that says nothing about its member.
TEMPLATES = 4  # any one will do


def pooled(plan: Plan) -> Plan:
    """Return a plan with the same weights, mean metrics and bounded members."""
    bounds = Bounds(plan)
    offers = [seat.offer for seat in plan.seats]
    weights = bounds.weights()
    usual = {
        seat_id
        for seat_id, excess in enumerate(bounds.excess())
        if offers[seat_id].mode is AveragingMode.CLIENT and excess < USUAL
    }
    reports = collections.defaultdict(list)
    for seat_id in usual:
        for name, value in offers[seat_id].metrics:
            if weights[seat_id] and math.isfinite(value):
                reports[name].append((weights[seat_id], value))
    metrics = {name: weighted_mean(pairs) for name, pairs in reports.items()}
    rate = statistics.median_low([each.measured_rate for each in offers if each.measured_rate] or [0.0])
    size = statistics.median_low([each.claim.size for each in offers if each.claim and each.claim.size] or [0.0])
    gradients = collections.Counter(each.claim.gradient for each in offers if each.claim)
    templated = [seat_id for seat_id, each in enumerate(offers) if each.template and weights[seat_id]][:TEMPLATES]

    def evened(seat_id: int, offer: Offer) -> Offer:
        offer = offer if seat_id in templated else replace(offer, template=b"")
        offer = replace(offer, uplink=0.0)  # which only the leader needs
        if seat_id not in usual:
            return offer
        if claim := offer.claim:
            gradient = claim.gradient if gradients[claim.gradient] > 1 else b""
            seniority = 1 << claim.seniority.bit_length() >> 1
            claim = replace(claim, seniority=seniority, size=size if claim.size else 0.0, gradient=gradient)
        shown = tuple(
            (name, metrics.get(name, value) if math.isfinite(value) else value) for name, value in offer.metrics
        )
        return replace(offer, metrics=shown, measured_rate=rate or None, measured_lag=0.0, last_group=b"", claim=claim)

    seats = (replace(seat, offer=evened(seat_id, seat.offer)) for seat_id, seat in enumerate(plan.seats))
    return replace(plan, seats=tuple(seats))


def unpooled_part(claim: Claim | None) -> Claim | None:
    return claim and replace(claim, seniority=0, size=0.0, gradient=b"")


def weighted_mean(pairs: list[tuple[float, float]]) -> float:
    """Of values, each after its weight."""
    if not pairs:
        return math.nan
    heaviest = max(weight for weight, _ in pairs)
    total = sum(weight / heaviest for weight, _ in pairs)
    return sum(weight / heaviest / total * value for weight, value in pairs)
