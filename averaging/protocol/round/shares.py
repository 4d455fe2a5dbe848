"""How much of the payload each member reduces, so that the slowest finishes soonest (as in DeDLOC)."""

import math
from collections.abc import Sequence

from averaging.protocol.round.rates import FAST_LINK
from averaging.protocol.wire.messages import AveragingMode, Offer

SAME_RATE = 0.65
BYTES_A_MEGABIT = 125_000


def shares(offers: Sequence[Offer]) -> list[float]:
    """Return fractions that add up to 1.

    With m trainers, one that reduces a fraction f moves `1 + (m - 2) f` payloads each way, and an auxiliary peer
    moves `m f`. We find the least time in which the members' bandwidths cover the whole payload.
    """
    rates = _rates(offers)
    trainers = sum(offer.mode is not AveragingMode.AUX for offer in offers)
    if trainers == 1 and any(offer.claim for offer in offers):  # the others only vote
        return [float(offer.mode is not AveragingMode.AUX) for offer in offers]
    if trainers <= 2:  # a trainer's traffic does not grow with its share
        return _normalised(rates)

    def affordable(seconds: float) -> list[float]:
        return [
            seconds * rate / trainers
            if offer.mode is AveragingMode.AUX
            else max(0, seconds * rate - 1) / (trainers - 2)
            for offer, rate in zip(offers, rates, strict=True)
        ]

    too_short = 0.0
    enough = float(trainers)  # the fastest member, at rate 1, could do it all in that time
    for _ in range(40):
        middle = (too_short + enough) / 2
        too_short, enough = (too_short, middle) if sum(affordable(middle)) >= 1 else (middle, enough)
    return _normalised(affordable(enough))


def _rates(offers: Sequence[Offer]) -> list[float]:
    """Return bandwidths relative to the fastest reducer. One that is not known counts as the mean of the rest."""
    can_reduce = [offer.mode is not AveragingMode.CLIENT for offer in offers]
    if any(quick := [able and not offer.is_thin for able, offer in zip(can_reduce, offers, strict=True)]):
        can_reduce = quick
    stated = [offer.bandwidth for offer in offers]
    if any(offer.max_rate for offer in offers):
        stated = _levelled([_capped_rate(offer) for offer in offers])
    elif all(rate is None for rate in stated):  # declared rates may be in any unit, so the two kinds cannot mix
        stated = _levelled([offer.measured_rate or None for offer in offers])
    known = [rate for rate, able in zip(stated, can_reduce, strict=True) if able and rate]
    fastest = max(known, default=1.0)
    usual = sum(rate / fastest for rate in known) / len(known) if known else 1.0
    rates = [
        0.0 if not able else usual if rate is None else rate / fastest
        for rate, able in zip(stated, can_reduce, strict=True)
    ]
    if any(rates):
        return rates
    return [float(able or not any(can_reduce)) for able in can_reduce]  # somebody has to


def _capped_rate(offer: Offer) -> float:
    """Beside a cap, a declared rate is taken to be in Mbit/s, and a link that nobody has measured to be fast."""
    declared = None if offer.bandwidth is None else offer.bandwidth * BYTES_A_MEGABIT
    return min(offer.max_rate or FAST_LINK, (offer.measured_rate or FAST_LINK) if declared is None else declared)


def _levelled(rates: list[float | None]) -> list[float | None]:
    """Count rates that are about equal as equal, because following noise would slow a round on even links."""
    levels: dict[float | None, float | None] = {None: None, 0.0: 0.0}
    level = math.inf
    for rate in sorted(filter(None, rates), reverse=True):
        level = levels[rate] = level if rate >= SAME_RATE * level else rate
    return [levels[rate] for rate in rates]


def _normalised(amounts: list[float]) -> list[float]:
    total = sum(amounts)
    return [amount / total for amount in amounts]
