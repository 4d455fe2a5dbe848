"""Snapshots that are in a round, and averages that wait for a safe moment to be applied."""

import logging
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from averaging.errors import AveragingError
from averaging.limits import MAX_TENSORS
from averaging.tensors.average import Average
from averaging.tensors.buffers import BufferPool
from averaging.tensors.slots import Kind, Slot, Source
from averaging.tensors.snapshot import Snapshot

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Entry:
    average: Average | None  # until nothing of it is left to apply
    error: AveragingError | None = None


class ApplyQueue:
    """Gradients are written only for a caller who asks for that round's result. At any other moment they would
    overwrite those of a later batch."""

    def __init__(self, source: Source, on_applied: Callable[[], None]) -> None:
        self.source = source
        self.pool = BufferPool()
        self.lock = threading.RLock()  # held while the live tensors are read or written, maybe by the user
        self.bookkeeping = threading.RLock()  # taken second, and never held for longer than a copy takes
        self._on_applied = on_applied
        self._in_flight: dict[Snapshot, None] = {}
        self._due: list[Entry] = []
        self._undelivered: weakref.WeakSet[Entry] = weakref.WeakSet()  # gradients, for as long as their future lives

    def slots(self) -> list[Slot]:
        slots = self.source.slots()
        if len(slots) > MAX_TENSORS:
            raise ValueError(f"There are {len(slots)} tensors to average, and the limit is {MAX_TENSORS}")
        return slots

    def capture(self, *, has_values: bool) -> Snapshot:
        with self.lock, self.bookkeeping:
            self.apply()
            snapshot = Snapshot(self.slots(), self.pool, has_values=has_values)
            self._in_flight[snapshot] = None
            return snapshot

    def withdraw(self, snapshot: Snapshot) -> None:
        self._in_flight.pop(snapshot, None)

    def record(self, average: Average) -> Entry:
        """Note a committed round. The caller holds `bookkeeping`."""
        self.withdraw(average.snapshot)
        average.remember()
        for later in list(self._in_flight):
            average.rebase(later)
        self._due.append(entry := Entry(average))
        return entry

    def apply(self, wanted: Entry | None = None) -> None:
        """Merge every committed average in order, and write the gradients of `wanted`."""
        if not self._due and wanted is None:
            return
        with self.lock:
            while self._due:
                self._apply(self._due[0], with_gradients=self._due[0] is wanted)
            if wanted and wanted.average:
                self._apply(wanted, with_gradients=True)

    def discard_all(self, reason: str) -> None:
        with self.lock:
            for entry in [*self._due, *self._undelivered]:
                entry.error = AveragingError(reason)
                self._retire(entry)

    def _apply(self, entry: Entry, *, with_gradients: bool) -> None:
        average = entry.average
        is_due = entry in self._due
        assert average is not None
        writes_before = average.writes_done
        cause = "it was interrupted"
        try:
            average.apply(self.source, [Kind.VALUE, Kind.STATISTIC] * is_due + [Kind.GRADIENT] * with_gradients)
        except Exception as error:
            cause = str(error)
            logger.warning("A round was not applied: %s", cause)
        finally:
            if average.writes_done == writes_before:
                entry.error = AveragingError(f"The other members applied the round, but this peer could not: {cause}")
            if with_gradients or entry.error or not average.has_gradients:
                self._retire(entry)
            else:
                self._due.remove(entry)
                self._undelivered.add(entry)
            if is_due and not entry.error:
                self._on_applied()

    def _retire(self, entry: Entry) -> None:
        if entry in self._due:
            self._due.remove(entry)
        self._undelivered.discard(entry)
        if entry.average:
            self.pool.give(entry.average.snapshot.buffer)
            self.pool.give(entry.average.buffer)
        entry.average = None
