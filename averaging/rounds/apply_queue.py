"""Snapshots that are in a round, and committed rounds that wait to be accepted or discarded."""

import logging
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from averaging.errors import AveragingError
from averaging.protocol.wire.messages import Plan
from averaging.rounds.result import RoundResult
from averaging.tensors.average import Average
from averaging.tensors.buffers import BufferPool
from averaging.tensors.slots import Kind, Source, checked_slots
from averaging.tensors.snapshot import Snapshot, Storage

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class CommittedRound:
    plan: Plan
    result: RoundResult
    source: Source
    average: Average | None  # until nothing of it is left to apply
    error: AveragingError | None = None  # why it was not applied
    changes: dict[str, torch.Tensor] = field(default_factory=dict)  # their means by name, once it is accepted


class ApplyQueue:
    """Rounds are applied in order, and taking a snapshot applies all that have committed.

    Gradients are written only for a caller who accepts that very round. At any other moment they would overwrite
    those of a later batch.
    """

    def __init__(self, on_applied: Callable[[], None]) -> None:
        self.pool = BufferPool()
        self.lock = threading.RLock()  # held while the live tensors are read or written, maybe by the user
        self.bookkeeping = threading.RLock()  # taken second, and never held for longer than a copy takes
        self._on_applied = on_applied
        self._in_flight: dict[Snapshot, None] = {}
        self._due: list[CommittedRound] = []
        self._undelivered: weakref.WeakSet[CommittedRound] = weakref.WeakSet()  # gradients, while somebody may ask

    def capture(self, source: Source, storage: Storage, *, has_values: bool) -> Snapshot:
        with self.lock, self.bookkeeping:
            self.apply()
            snapshot = Snapshot(checked_slots(source), self.pool, storage, has_values=has_values)
            self._in_flight[snapshot] = None
            return snapshot

    def withdraw(self, snapshot: Snapshot) -> None:
        self._in_flight.pop(snapshot, None)

    def add(self, committed: CommittedRound) -> None:
        """The caller holds `bookkeeping`."""
        if average := committed.average:
            self.withdraw(average.snapshot)
            for later in list(self._in_flight):
                average.remember()  # a round that is queued behind it builds on it
                average.rebase(later)
            self._due.append(committed)

    def apply(self, wanted: CommittedRound | None = None) -> None:
        """Merge every committed average in order, and write the gradients of `wanted`."""
        if not self._due and wanted is None:
            return
        with self.lock:
            while self._due:
                self._apply(self._due[0], with_steps=self._due[0] is wanted)
            if wanted and wanted.average:
                self._apply(wanted, with_steps=True)

    def discard(self, committed: CommittedRound, reason: str) -> None:
        with self.lock:
            committed.error = AveragingError(reason)
            self._retire(committed)

    def discard_all(self, reason: str) -> None:
        with self.lock:
            for committed in [*self._due, *self._undelivered]:
                self.discard(committed, reason)

    def _apply(self, committed: CommittedRound, *, with_steps: bool) -> None:
        average = committed.average
        assert average is not None
        is_due = committed in self._due
        writes_before = average.writes_done
        cause = "it was interrupted"
        try:
            average.remember()
            average.apply(committed.source, [kind for kind in Kind if (with_steps if kind.is_step else is_due)])
            committed.changes = average.changes
        except Exception as error:
            cause = str(error)
            logger.warning("A round was not applied: %s", cause)
        finally:
            if average.writes_done == writes_before:
                message = f"The other members applied the round, but this peer could not: {cause}"
                committed.error = AveragingError(message)
            if with_steps or committed.error or not average.has_steps:
                self._retire(committed)
            else:
                self._due.remove(committed)
                self._undelivered.add(committed)
            if is_due and not committed.error:
                self._on_applied()

    def _retire(self, committed: CommittedRound) -> None:
        if committed in self._due:
            self._due.remove(committed)
        self._undelivered.discard(committed)
        if committed.average:
            self.pool.give(committed.average.snapshot.buffer)
            self.pool.give(committed.average.buffer)
        committed.average = None
