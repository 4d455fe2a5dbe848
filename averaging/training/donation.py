"""What an attached peer gives a joiner: a snapshot, the rounds since, and last what rounds do not carry."""

import contextlib
import time

import torch
from msgspec.structs import replace

from averaging.background import finished_before_exit
from averaging.data.sampler import DataShares
from averaging.limits import MAX_TAIL_BYTES
from averaging.protocol.run.history import View
from averaging.protocol.run.positions import Position, donor_progress
from averaging.protocol.run.progress import Progress
from averaging.protocol.wire.state_messages import Part
from averaging.replica import param_groups, portable
from averaging.tensors import trees
from averaging.timeouts import NEXT_STEP_SECONDS, POLL_SECONDS
from averaging.training import saved_state
from averaging.training.parts import Parts
from averaging.training.round_log import Entry, RoundLog
from averaging.transfer.donor import Wanted
from averaging.transfer.image import Contents, Image
from averaging.transfer.state import Replay, Sealed, State, Tail


class Donation:
    def __init__(self, run: str, parts: Parts, data: DataShares) -> None:
        self.log = RoundLog()
        self._run = run
        session, self._historian, self._worker, self._safepoints, self._common = parts
        self._data = data
        self._lock = session.lock
        self._marks: dict[str, tuple[int, int]] = {}  # of the remainder, at the first snapshot that may be in use

    def keep(self, entry: Entry | None) -> None:
        """Log a round that has been applied. Without an entry there is a gap, so the earlier ones are of no use."""
        if entry is None:
            return self.log.clear()
        if self._worker.strategy.is_synchronous:
            entry.round.groups = param_groups.options_of(self._worker.replica.optimizer)
        self.log.capacity = self.log.capacity if self.log else self._changing_bytes()
        self.log.add(entry)

    def progress(self) -> tuple[int, ...]:
        return donor_progress(self._historian.view.status)

    def capture(self, wanted: Wanted) -> Image:
        """Runs on a background thread."""
        if (after := wanted.after) is None:
            if wanted.is_light and self._common.has_anchors:
                self._wait_until_applied()
            return self._safepoints.read(lambda: self._snapshot_to_give(wanted), self._image_of)
        answer = self._rounds_since(after, with_tail=False)
        if answer.rounds or not answer.is_level:
            return Image.of(*answer.contents())
        return self._safepoints.capture(lambda: self._rounds_since(after, with_tail=True).contents())

    def lend(self, part: Part) -> Image | None:
        """Runs on a background thread. The trainer need not pause."""
        if not self._common.has_anchors:
            return None
        self._wait_until_applied()
        with self._lock:
            return self._common.loans.part(self._common.steady_tensors(), part)

    def _wait_until_applied(self) -> None:
        """Otherwise a round that has just committed would travel too, and the lenders' anchors would differ."""
        deadline = time.monotonic() + NEXT_STEP_SECONDS
        while self._historian.view.committed and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def _image_of(self, contents: Contents) -> Image:
        with finished_before_exit():
            return self._common.loans.whole(*contents, self._common.steady_tensors())

    def snapshot(self) -> State:
        """Return the state as the weights have it, with no round that waits to be applied."""
        with self._lock:
            return self._exported(self._historian.view.progress)

    def pending(self, view: View) -> Entry | None:
        """Return the round that has committed, and that an idle trainer has yet to apply. The caller holds the lock."""
        running = self._worker.round
        return running.entry(view.progress, view.committed) if view.committed and running else None

    def _snapshot_to_give(self, wanted: Wanted) -> Contents:
        with self._lock:
            view = self._historian.view
            pending = self.pending(view)
            state = self._exported(view.progress if pending else view.shared)
            if not (self.log and self._marks):
                self._marks = {name: mark_of(each) for name, each in self._worker.replica.remainder().items()}
            state = replace(state, rounds=[pending.round] if pending else [], passes=self._data.passes())
            state = self._common.state_from(state) if wanted.is_common else state
            return (self._common.lightened(state) if wanted.is_light else state).contents()

    def _exported(self, progress: Progress) -> State:
        state = saved_state.export(self._worker, progress, self._run)
        replica = self._worker.replica
        stepped = set(replica.parameters())
        sealed = Sealed([], [], ["strategy", "state"] if self._worker.strategy.is_synchronous else ["strategy"])
        for index, each in enumerate(replica.shared_tensors().values()):
            if not each.requires_grad and (each in stepped or isinstance(each, torch.nn.Parameter)):
                sealed.frozen.append(index)
            elif each in stepped and self._worker.strategy.is_synchronous:
                sealed.trained.append(index)
        return replace(state, sealed=sealed)

    def _rounds_since(self, after: Position, *, with_tail: bool) -> Replay:
        with self._lock:
            view = self._historian.view
            entries, is_head = self.log.since(after, self.pending(view))
            rounds = [entry.round for entry in entries]
            tail = self._tail(view.shared) if with_tail else None
            return Replay(rounds, view.shared.position == after, is_head, self.log.rate, self.log.capacity, tail)

    def _tail(self, progress: Progress) -> Tail:
        replica = self._worker.replica
        changed = {name: each for name, each in replica.remainder().items() if mark_of(each) != self._marks.get(name)}
        room = MAX_TAIL_BYTES
        tensors = {}
        for name, tensor in sorted(changed.items(), key=lambda item: item[1].nbytes):
            room -= tensor.nbytes
            if room >= 0:
                tensors[name] = tensor.detach()
        return Tail(
            progress,
            param_groups.options_of(replica.optimizer),
            replica.schedule.entries(),
            tensors,
            replica.loose.export().extras,
        )

    def _changing_bytes(self) -> int:
        replica = self._worker.replica
        tensors = [each for each in replica.parameters() if each.requires_grad]
        with contextlib.suppress(TypeError):  # the snapshot will say what cannot be sent
            state = portable.encode(list(replica.optimizer.state.values()), "", portable.package_of(replica.optimizer))
            trees.pack([state, self._worker.strategy.state_dict()], tensors)
        return sum(each.nbytes for each in tensors)


def mark_of(tensor: torch.Tensor) -> tuple[int, int]:
    return 0 if tensor.is_inference() else tensor._version, tensor.data_ptr()
