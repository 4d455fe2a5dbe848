"""A member's side of the all-reduce: which chunks it sends next, and which means it takes."""

import collections
import itertools
from collections.abc import Callable
from typing import NamedTuple

from averaging.protocol.round.division import LEAST_THIN_WINDOW, Division
from averaging.protocol.round.roll import Roll

LEAST_LEAD = 2  # chunks
TELLING_LEAD = 4  # where a reducer must see how fast the others would go
FIRST_STRIDE = 4  # means for each chunk that a thin link carries, until that is measured


class Listing(NamedTuple):
    """Who has made a chunk's mean, and from whose values."""

    reducer: int
    missing: frozenset[int] = frozenset()
    clipped: tuple[int, ...] = ()


class _Lane:
    """The chunks of one reducer."""

    def __init__(self, is_thin: bool) -> None:
        self.open: collections.OrderedDict[int, None] = collections.OrderedDict()  # that lack a mean, in their order
        self.total = 0
        self.is_thin = is_thin  # the reducer does not wait for us
        self.ahead: set[int] = set()  # what we have sent since, and is still open
        self.withdrawn: set[int] = set()  # sent, but perhaps never gone
        self.thin_chunks = 0
        self.busy_means = 0  # that came while our link was full

    @property
    def progress(self) -> float:
        return 1 - len(self.open) / self.total if self.total else 1.0


class Sender:
    """It sends a reducer at most a window of chunks beyond the means that it holds, which bounds everyone's memory.

    :param lead: the part of a shard that it may run ahead of the slowest one.
    :param is_busy: says whether the link to a reducer has enough queued.
    """

    def __init__(self, seat_id: int, division: Division, lead: float, is_busy: Callable[[int], bool]) -> None:
        self.listings: dict[int, Listing] = {}  # of the chunks whose means hold
        self._seat_id = seat_id
        self._division = division
        self._lead = lead
        self._is_busy = is_busy
        self._roll = Roll()
        self._sent: set[int] = set()  # to their present reducers, which have them or have used them
        self._lanes: dict[int, _Lane] = {}
        self._lay_out()

    @property
    def is_done(self) -> bool:
        return len(self.listings) == len(self._division.order)

    @property
    def has_thin_lane(self) -> bool:
        return any(lane.is_thin and lane.open for lane in self._lanes.values())

    @property
    def was_held_back(self) -> bool:
        """Whether this peer's own link was full for much of the round."""
        return 4 * sum(lane.busy_means for lane in self._lanes.values()) > len(self._division.order)

    def awaited(self) -> list[int]:
        return [reducer for reducer, lane in self._lanes.items() if lane.open]

    def on_roll(self, roll: Roll) -> None:
        before, self._roll = self._roll.dropped, roll
        if roll.dropped == before:
            return
        division = self._division
        for index in division.order:
            listing = self.listings.get(index)
            has_moved = division.reducer_of(index, before) in roll.dropped
            if has_moved or (listing and division.is_void(listing.missing, roll.dropped)):
                self.listings.pop(index, None)
                if has_moved or not division.retains:
                    self._sent.discard(index)
        self._lay_out()

    def due(self, most: int) -> list[tuple[int, int]]:
        """Return the chunks to send now, each with its reducer."""
        division = self._division
        # Shards move abreast. Otherwise some links finish early, and the rest cannot use the bandwidth that they free.
        front = min(1.0, min((lane.progress for lane in self._lanes.values()), default=1.0) + self._lead)
        front = front if len(self._lanes) > 1 else 1.0
        least = TELLING_LEAD if division.allows_gaps else LEAST_LEAD
        due = []
        for reducer, lane in self._lanes.items():
            if reducer in self._roll.lagging:  # it would not know yet that these are open again
                continue
            if lane.is_thin:
                chosen = [] if self._is_busy(reducer) else self._ahead_of_the_front(lane) or self._at_the_front(lane)
                lane.thin_chunks += len(chosen)
            else:
                reach = min(division.window, int(front * lane.total) + least - (lane.total - len(lane.open)))
                chosen = self._unsent(lane, 0, reach)[: max(1, most // len(self._lanes))]
            self._sent.update(chosen)
            lane.withdrawn.difference_update(chosen)
            due += [(index, reducer) for index in chosen]
        return due

    def on_withdrawn(self, reducer: int) -> None:
        """What waited in the link to it has been taken out."""
        if lane := self._lanes.get(reducer):
            lane.withdrawn = self._sent.intersection(lane.open)

    def on_mean(self, index: int, listing: Listing) -> bool:
        """Return whether it holds. One that was on its way as a member was dropped may not, and a repeat does not."""
        division, dropped, reducer = self._division, self._roll.dropped, listing.reducer
        if reducer in dropped or index in self.listings:
            return False
        senders, missing = division.senders[index], listing.missing
        is_listed = self._seat_id in senders and self._seat_id not in missing
        if reducer != division.reducer_of(index, dropped) or (is_listed and index not in self._sent):
            raise division.caught(reducer, "sent a mean that was not due")
        if missing and not self._is_excusable(index, missing):
            raise division.caught(reducer, "left members out of a mean without cause")
        lane = self._lanes[reducer]
        lane.is_thin |= self._seat_id in missing
        lane.ahead.discard(index)
        if division.is_void(missing, dropped):
            if not division.retains:
                self._sent.discard(index)
            return False
        lane.busy_means += division.allows_gaps and self._is_busy(reducer)
        del lane.open[index]
        self.listings[index] = listing
        return True

    def _is_excusable(self, index: int, missing: frozenset[int]) -> bool:
        """Only the voters hear of every member that is out, so only they can count."""
        division, senders = self._division, self._division.senders[index]
        if not missing < division.all_senders:
            return False
        if not division.allows_gaps:
            return missing <= self._roll.dropped
        is_voter = division.plan.peers[self._seat_id] in division.plan.voters
        return not is_voter or len(senders) - len(missing) >= division.needed(len(senders)) - len(self._roll.out)

    def _ahead_of_the_front(self, lane: _Lane) -> list[int]:
        """A thin link takes one chunk at a time, from far enough ahead to arrive before its reducer closes it."""
        window = self._division.thin_window
        if len(lane.ahead) >= window:
            return []
        stride = (lane.busy_means + FIRST_STRIDE * LEAST_THIN_WINDOW) / (lane.thin_chunks + LEAST_THIN_WINDOW)
        chosen = self._unsent(lane, lane.busy_means // (lane.thin_chunks + 1), int(window * max(1.0, stride)))[-1:]
        lane.ahead.update(chosen)
        return chosen

    def _at_the_front(self, lane: _Lane) -> list[int]:
        """A link with time to spare may have recovered, and the reducer may need it for a majority."""
        return self._unsent(lane, 0, self._division.window)[:1]

    def _unsent(self, lane: _Lane, start: int, stop: int) -> list[int]:
        near = itertools.islice(lane.open, start, max(start, stop))
        ours = (index for index in near if self._seat_id in self._division.senders[index])
        return [index for index in ours if index not in self._sent or index in lane.withdrawn]

    def _lay_out(self) -> None:
        division, earlier = self._division, self._lanes
        self._lanes = {}
        for index in division.order:
            if (reducer := division.reducer_of(index, self._roll.dropped)) not in self._lanes:
                is_thin = self._seat_id in division.thin and reducer != self._seat_id
                lane = self._lanes[reducer] = earlier.get(reducer) or _Lane(is_thin)
                lane.open.clear()
                lane.total = 0
            self._lanes[reducer].total += 1
            if index not in self.listings:
                self._lanes[reducer].open[index] = None
