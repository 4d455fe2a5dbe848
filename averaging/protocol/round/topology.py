"""The few peers through which a large swarm takes one mean. They vote and reduce, and the rest link only to them.

Each plan names the next hubs. Where it names too few that are alive, all peers fill up in the same order.
"""

import functools
import hashlib
import heapq
from collections.abc import Collection, Sequence

from averaging.limits import BYTES_A_HUB, LEAST_HUBS, MAX_HUBS
from averaging.protocol.round.rates import FAST_LINK
from averaging.protocol.wire.messages import AveragingMode, Seat

FASTER = 2.0  # times a hub's link, to take its place. Every peer must then open a new link.


def count_for(model_bytes: int) -> int:
    return max(LEAST_HUBS, min(MAX_HUBS, model_bytes // BYTES_A_HUB))


def chosen(named: Sequence[str], alive: Collection[str], count: int) -> set[str]:
    """`alive` are the peers that accept connections."""
    kept = [peer for peer in named if peer in alive][:count]
    return {*kept, *heapq.nsmallest(count - len(kept), set(alive) - set(kept), key=_place_of)}


def successors(seats: Sequence[Seat]) -> tuple[int, ...]:
    """Return the seats of the next hubs: those of this round, with the slowest giving way to a much faster peer."""
    count = max(seat.offer.hubs for seat in seats)
    are_declared = any(seat.offer.bandwidth is not None for seat in seats)  # in any unit, so the two kinds cannot mix
    rates = {
        index: (offer.bandwidth or 0.0) if are_declared else min(FAST_LINK, offer.measured_rate or 0.0)
        for index, seat in enumerate(seats)
        if (offer := seat.offer).hubs
    }
    ranked = sorted(
        rates,
        key=lambda index: (
            seats[index].offer.mode is not AveragingMode.NODE,
            -rates[index],
            _place_of(seats[index].peer),
        ),
    )
    hubs = ranked[:count]
    rival = max(ranked[count:], key=rates.__getitem__, default=None)
    if rival is not None and (rates[hubs[-1]] or are_declared) and rates[rival] > FASTER * rates[hubs[-1]]:
        hubs[-1] = rival
    return tuple(hubs)


@functools.lru_cache(maxsize=1 << 13)
def _place_of(peer: str) -> bytes:
    return hashlib.sha256(peer.encode()).digest()
