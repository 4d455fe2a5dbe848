"""The latest rounds, kept while somebody joins, so that it can replay them on its snapshot."""

import collections
import time
from dataclasses import dataclass

from averaging.limits import LEAST_LOG_BYTES, REPLAY_BYTES, REPLAY_PARTS
from averaging.protocol.run.positions import Position
from averaging.transfer.state import LoggedRound

OVERHEAD_BYTES = 512  # of an entry, so that empty ones count too
LEAST_ENTRIES = 2


@dataclass(frozen=True)
class Entry:
    before: Position
    round: LoggedRound
    nbytes: int
    parts: int  # the tensors that it names, which fill the metadata


class RoundLog:
    """It holds no more than the changing part of the state, because past that a new snapshot is the shorter way.

    The caller holds the session's lock.
    """

    def __init__(self) -> None:
        self.capacity = 0
        self._entries: collections.deque[tuple[Entry, float]] = collections.deque()
        self._nbytes = 0

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, entry: Entry) -> None:
        self._entries.append((entry, time.monotonic()))
        self._nbytes += entry.nbytes + OVERHEAD_BYTES
        while self._nbytes > max(self.capacity, LEAST_LOG_BYTES) and len(self._entries) > LEAST_ENTRIES:
            self._nbytes -= self._entries.popleft()[0].nbytes + OVERHEAD_BYTES

    def clear(self) -> None:
        self._entries.clear()
        self._nbytes = 0

    @property
    def rate(self) -> float:
        """The bytes a second that it grows by."""
        if len(self._entries) < 2:
            return 0.0
        first, began = self._entries[0]
        return (self._nbytes - first.nbytes - OVERHEAD_BYTES) / max(1e-9, self._entries[-1][1] - began)

    def since(self, position: Position, pending: Entry | None) -> tuple[list[Entry], bool]:
        """Return the next entries after `position`, as many as one answer takes, and whether they are the last."""
        entries = [entry for entry, _ in self._entries] + ([pending] if pending else [])
        first = next((index for index, entry in enumerate(entries) if entry.before == position), len(entries))
        nbytes = 0
        parts = 0
        for index in range(first, len(entries)):
            nbytes += entries[index].nbytes
            parts += entries[index].parts + 1
            if index > first and (nbytes > REPLAY_BYTES or parts > REPLAY_PARTS):
                return entries[first:index], False
        return entries[first:], True
