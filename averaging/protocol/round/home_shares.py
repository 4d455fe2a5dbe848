"""The shares with which a round ends soonest, if homes reduce too and their broker relays where they cannot punch.

Uplinks are the limit. With m trainers, one that reduces a fraction f uploads `1 + (m - 2) f` payloads, and an auxiliary
peer `m f`. For each member that reaches a home through a tunnel, the broker uploads `2 f` more.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from averaging.protocol.wire.messages import AveragingMode, Offer

ALIKE = 2.0  # uplinks within this factor of the median count as equal, because one round measures them roughly
LEAST_SHARE = 0.005  # of the broker, below which its messages cost more than they carry


class Split(NamedTuple):
    shares: list[float]
    seconds: float  # for each byte of the payload


def best_split(offers: Sequence[Offer], homes: Mapping[int, int], broker_rate: float) -> Split:
    """The first seat is the broker's. `homes` has the seats that may reduce, each with its number of tunnels."""
    trainers = sum(offer.mode is not AveragingMode.AUX for offer in offers)
    hubs = (seat_id for seat_id, offer in enumerate(offers) if seat_id and offer.mode is not AveragingMode.CLIENT)
    tunnels = {
        seat_id: count
        for seat_id, count in (dict.fromkeys(hubs, 0) | dict(homes)).items()
        if is_willing(offers[seat_id]) and 2 * count < trainers
    }

    usual = statistics.median([offers[seat_id].uplink for seat_id in tunnels] or [0.0])
    rates = {
        seat_id: usual if usual / ALIKE < (rate := offers[seat_id].uplink) < usual * ALIKE else rate
        for seat_id in tunnels
    }

    def affordable(seconds: float) -> dict[int, float]:
        most = {seat_id: _most_for(offers[seat_id], seconds * rate, trainers) for seat_id, rate in rates.items()}
        total = max(1.0, sum(most.values()))
        return {seat_id: share / total for seat_id, share in most.items()}

    too_short, enough = 0.0, trainers / broker_rate
    for _ in range(30):
        shares = affordable(middle := (too_short + enough) / 2)
        load = trainers * (1 - sum(shares.values())) + sum(2 * tunnels[each] * shares[each] for each in shares)
        too_short, enough = (too_short, middle) if load <= middle * broker_rate else (middle, enough)
    shares = affordable(enough)
    if (rest := 1 - sum(shares.values())) >= LEAST_SHARE:
        shares[0] = rest
    total = sum(shares.values())
    return Split([shares.get(seat_id, 0.0) / total for seat_id in range(len(offers))], enough)


def is_willing(offer: Offer) -> bool:
    return offer.bandwidth != 0 and not offer.is_thin


def with_restarts(seconds: float, departures_a_second: float) -> float:
    """Return the mean time of a round that begins again at each departure."""
    expected = min(50.0, seconds * departures_a_second)
    return seconds * math.expm1(expected) / expected if expected else seconds


def _most_for(offer: Offer, payloads: float, trainers: int) -> float:
    """Return the share of a peer that can upload so many payloads."""
    return payloads / trainers if offer.mode is AveragingMode.AUX else max(0.0, payloads - 1) / (trainers - 2)
