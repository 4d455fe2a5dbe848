"""Who links to whom, who reduces, and how many peers fit a round.

A few peers that accept connections are hubs: they vote and reduce, and the rest link only to them. In a small run,
every such peer is a hub. A plan for one mean names the next hubs. Where too few of those are alive, and in a run that
averages in groups, all peers fill up in the same order.
"""

import functools
import hashlib
import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from averaging.limits import BYTES_A_HUB, LEAST_HUBS, MAX_GROUP, MAX_HUBS, MAX_MEMBERS
from averaging.protocol.round.rates import FAST_LINK
from averaging.protocol.wire.messages import AveragingMode, Seat

FASTER = 2.0  # times a hub's link, to take its place. Every peer must then open a new link.


@dataclass(frozen=True)
class Topology:
    least: int = 2  # members of a round
    target: int | None = None
    in_groups: bool = True  # otherwise the run takes one mean
    hubs: int = MAX_GROUP  # each group needs one

    def __post_init__(self) -> None:
        if self.least > self.largest:
            raise ValueError(f"min_group_size is {self.least}, and a group has at most {self.largest} members")

    @property
    def largest(self) -> int:
        """The most members that any round can have."""
        return MAX_GROUP if self.in_groups else MAX_MEMBERS

    @property
    def most(self) -> int:
        """The most members that this peer asks for."""
        return max(self.least, min(self.target or self.largest, self.largest))

    def for_model(self, nbytes: int) -> "Topology":
        return self if self.in_groups else replace(self, hubs=count_for(nbytes))

    def whole(self) -> "Topology":
        """Return the same with room for everyone in one round, as a flush needs."""
        return replace(self, target=None, in_groups=False)


ANY_SIZE = Topology(least=1).whole()  # for an assistant, which leaves the size to the members


def largest_group(least: int, most: int) -> int:
    """A group outgrows its target where somebody would otherwise be left alone, unless its size is pinned."""
    return most if least == most != 2 else max(MAX_GROUP, most)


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


@functools.lru_cache(maxsize=1 << 14)
def _place_of(peer: str) -> bytes:
    return hashlib.sha256(peer.encode()).digest()
