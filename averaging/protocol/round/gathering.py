"""A reducer's side of the all-reduce: which contributions it waits for, and when it closes a chunk without some."""

import collections
from typing import Generic, NamedTuple, TypeVar

from averaging.protocol.round.division import AttemptError, Division
from averaging.protocol.round.roll import Roll
from averaging.protocol.round.sending import TELLING_LEAD
from averaging.timeouts import HOLD_UP_SECONDS

T = TypeVar("T")

SLOWER = 2.0  # a member is waited for as long as it takes less than this many times the faster half's time


class Closed(NamedTuple, Generic[T]):
    chunk: int
    contributions: dict[int, T]  # by seat
    missing: frozenset[int]


class _Patience:
    """Counts the time for which a few members hold up the rest, beyond what the faster half's pace excuses."""

    def __init__(self, now: float, telling: int) -> None:
        self._began = now
        self._telling = telling  # fewer chunks say more about buffers than about links
        self._chunks = 0
        self._pace = 0.0  # seconds a chunk, before anyone held that half back
        self._debt = 0.0

    def on_half(self, now: float) -> None:
        """One more chunk has come from half of the members."""
        self._chunks += 1
        pace = (now - self._began) / self._chunks
        self._pace = pace if self._chunks <= self._telling else min(self._pace, pace)

    def on_closed(self) -> None:
        self._debt = max(0.0, self._debt - SLOWER * self._pace)

    def runs_out(self, seconds: float) -> bool:
        self._debt += seconds
        if is_over := self._debt > HOLD_UP_SECONDS:
            self._debt = 0.75 * HOLD_UP_SECONDS  # other slow members have had their time too
        return is_over


class Reducer(Generic[T]):
    def __init__(self, seat_id: int, division: Division, now: float) -> None:
        self._seat_id = seat_id
        self._division = division
        self._roll = Roll()
        self._unawaited = set(division.thin) - {seat_id}
        self._open: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._closed: dict[int, frozenset[int]] = {}  # with who is missing
        self._received: dict[int, dict[int, T]] = {}
        self._waiting: collections.Counter[int] = collections.Counter()  # each seat's contributions to open chunks
        self._lacking: set[int] = set()  # at the first open chunk
        self._lay_out()
        self._patience = _Patience(now, min(TELLING_LEAD, division.window, len(self._open)))

    @property
    def lacking(self) -> set[int]:
        """The members that the next chunk waits for."""
        return self._lacking

    @property
    def could_cut_off(self) -> bool:
        """Whether the next chunk has enough without those that it waits for."""
        return bool(self._lacking) and self._division.allows_gaps and self._has_majority()

    def _has_majority(self) -> bool:
        senders = self._division.all_senders
        needed = self._division.needed(len(senders) - len(senders & self._roll.out))
        return len(self._received.get(next(iter(self._open)), ())) >= needed

    def on_roll(self, roll: Roll) -> frozenset[int]:
        """Return the members that have left, and that must be dropped for this shard to be finished."""
        division = self._division
        has_changed, self._roll = roll.dropped != self._roll.dropped, roll
        self._unawaited |= (roll.out if division.allows_gaps else roll.dropped) & division.all_senders
        if has_changed:
            self._closed = {
                index: missing for index, missing in self._closed.items() if not division.is_void(missing, roll.dropped)
            }
            for received in self._received.values() if division.voids else ():
                for seat_id in roll.dropped:
                    received.pop(seat_id, None)
            self._lay_out()
        self._lacking -= self._unawaited
        # A home that reduces has no vote to drop anyone with, so the voters must assume that it needs them.
        speaks_for_homes = bool(division.plan.home_reducers)
        absent = (roll.out - self._unawaited) & division.all_senders
        return frozenset(each for each in absent if speaks_for_homes or self._still_needs(each))

    def on_contribution(self, seat_id: int, index: int, values: T, now: float) -> None:
        """One that comes twice or too late is dropped."""
        division, dropped = self._division, self._roll.dropped
        if seat_id in self._roll.out:
            return
        is_ours = division.reducer_of(index, dropped) == self._seat_id and seat_id in division.senders[index]
        if is_ours and (index not in self._open or seat_id in self._received.get(index, ())):
            return
        most = len(division.order) if dropped and division.retains else division.window * (1 + len(dropped))
        if not is_ours or self._waiting[seat_id] >= most + division.thin_window * division.allows_gaps:
            raise division.caught(seat_id, "sent a contribution that was not due")
        received = self._received.setdefault(index, {})
        received[seat_id] = values
        self._waiting[seat_id] += 1
        if len(received) == (len(division.all_senders) + 1) // 2:
            self._patience.on_half(now)
        if index == next(iter(self._open)):
            self._lacking.discard(seat_id)

    def on_held_up(self, seconds: float) -> None:
        """The others have had nothing to do for this long, and `could_cut_off` was true."""
        if self._patience.runs_out(seconds):
            self._unawaited |= {each for each in self._lacking - {self._seat_id} if self._division.may_cut_off(each)}
            self._lacking -= self._unawaited

    def close(self, most: int) -> list[Closed[T]]:
        """Return the next chunks that wait for nobody."""
        closed: list[Closed[T]] = []
        while self._open and not self._lacking and len(closed) < most:
            if self._division.allows_gaps and not self._has_majority():
                break
            index, _ = self._open.popitem(last=False)
            senders = self._division.senders[index]
            received = dict(self._received.get(index, {})) if self._division.retains else self._received.pop(index, {})
            if senders and not received:
                raise AttemptError("the members that had some of the tensors have all left")
            self._waiting.subtract(received.keys())
            self._closed[index] = frozenset(self._unawaited.difference(received))
            closed.append(Closed(index, received, self._closed[index]))
            self._patience.on_closed()
            self._look_at_the_next()
        return closed

    def _still_needs(self, seat_id: int) -> bool:
        senders = self._division.senders
        return any(seat_id in senders[index] and seat_id not in self._received.get(index, ()) for index in self._open)

    def _lay_out(self) -> None:
        division = self._division
        ours = (index for index in division.order if division.reducer_of(index, self._roll.dropped) == self._seat_id)
        self._open = collections.OrderedDict.fromkeys(index for index in ours if index not in self._closed)
        self._waiting = collections.Counter(each for index in self._open for each in self._received.get(index, ()))
        self._look_at_the_next()

    def _look_at_the_next(self) -> None:
        self._lacking = set()
        if (index := next(iter(self._open), None)) is not None:
            self._lacking = set(self._division.senders[index]).difference(
                self._received.get(index, ()), self._unawaited
            )
