"""Snapshots that are in a round, and averages that wait for a safe moment to be applied."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from averaging.errors import AveragingError
from averaging.protocol.messages import MAX_TENSORS
from averaging.tensors.average import Average
from averaging.tensors.buffers import BufferPool
from averaging.tensors.slots import Role, Slot, Source
from averaging.tensors.snapshot import Snapshot

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Entry:
    average: Average | None  # until nothing of it is left to apply
    is_merged: bool = False  # everything but the gradients is in place
    error: AveragingError | None = None


class Ledger:
    """Gradients are written only for a caller who asks for that round's result. At any other moment they would
    overwrite those of a later batch."""

    def __init__(self, source: Source, on_applied: Callable[[], None]) -> None:
        self.source, self.pool = source, BufferPool()
        self.lock = threading.RLock()  # held while the live tensors are read or written, maybe by the user
        self.books = threading.RLock()  # taken second, and never held for longer than a copy takes
        self._on_applied = on_applied
        self._in_flight: dict[Snapshot, None] = {}
        self._due: list[Entry] = []

    def slots(self) -> list[Slot]:
        slots = self.source.slots()
        if len(slots) > MAX_TENSORS:
            raise ValueError(f"There are {len(slots)} tensors to average, and the limit is {MAX_TENSORS}")
        return slots

    def capture(self, *, has_values: bool) -> Snapshot:
        with self.lock, self.books:
            self.apply()
            self.drop_due()
            snapshot = Snapshot(self.slots(), self.pool, has_values=has_values)
            self._in_flight[snapshot] = None
            return snapshot

    def withdraw(self, snapshot: Snapshot) -> None:
        self._in_flight.pop(snapshot, None)

    def record(self, average: Average) -> Entry:
        """Note a committed round. The caller holds `books`."""
        self.withdraw(average.snapshot)
        for later in list(self._in_flight):
            average.rebase(later)
        self._due.append(entry := Entry(average))
        return entry

    def apply(self, wanted: Entry | None = None) -> None:
        """Merge every committed average in order, and write the gradients of `wanted`."""
        if not self._due:
            return
        with self.lock:
            for entry in list(self._due):
                if entry.average:
                    self._apply(entry, entry.average, with_gradients=entry is wanted)

    def drop_due(self) -> None:
        with self.lock:
            for entry in list(self._due):
                self._retire(entry)

    def _apply(self, entry: Entry, average: Average, *, with_gradients: bool) -> None:
        was_merged, entry.is_merged = entry.is_merged, True
        roles = [] if was_merged else [Role.VALUE, Role.STATISTIC]
        try:
            if roles or with_gradients:
                average.apply(self.source, [*roles, Role.GRADIENT] if with_gradients else roles)
        except AveragingError as error:
            logger.warning("%s", error)
            entry.error = error
        if not was_merged and not entry.error:
            self._on_applied()
        if with_gradients or entry.error or not average.has_gradients:
            self._retire(entry)

    def _retire(self, entry: Entry) -> None:
        self._due.remove(entry)
        if entry.average:
            self.pool.give(entry.average.snapshot.buffer)
            self.pool.give(entry.average.buffer)
        entry.average = None
