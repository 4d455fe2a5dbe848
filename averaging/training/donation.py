"""What an attached peer gives a joiner: a snapshot, the rounds since, and last what rounds do not carry."""

import contextlib
from collections.abc import Callable
from typing import Any

import msgspec
import torch

from averaging.limits import MAX_TAIL_BYTES
from averaging.protocol.run.history import History
from averaging.protocol.run.positions import Position, RoundRecord
from averaging.protocol.run.progress import Progress, progress_entries
from averaging.replica import param_groups, portable
from averaging.rounds.recording import recorded_bytes
from averaging.tensors import trees
from averaging.training import saved_state
from averaging.training.round_log import Entry, RoundLog
from averaging.training.running_round import Attempt
from averaging.training.safepoints import Safepoints
from averaging.training.worker import Worker
from averaging.transfer.image import Image, State


class Donation:
    def __init__(
        self,
        run: str,
        worker: Worker,
        safepoints: Safepoints,
        lock: contextlib.AbstractContextManager[Any],
        history: Callable[[], contextlib.AbstractContextManager[History]],
        attempt: Callable[[], Attempt | None],
    ) -> None:
        self.log = RoundLog()
        self._run = run
        self._worker = worker
        self._safepoints = safepoints
        self._lock = lock
        self._history = history
        self._attempt = attempt
        self._marks: dict[str, tuple[int, int]] = {}  # of the remainder, at the first snapshot that may be in use

    def entry_for(self, attempt: Attempt, before: Progress, record: RoundRecord) -> Entry:
        """Copy a round before it is accepted, which changes its means."""
        recording, templates = attempt.recording()
        content = {
            "progress": progress_entries(before.after(record)),
            "samples": record.samples,
            "averaged_groups": before.groups,
            "means": recording,
            "templates": templates,
            "groups": [],
        }
        nbytes = recorded_bytes(recording) + sum(map(len, before.credit))
        return Entry(before.position, content, nbytes, len(before.credit) + sum(len(part[0]) for part in recording))

    def keep(self, entry: Entry) -> None:
        """Log a round that has been applied, with the options that the optimizer is about to step with."""
        if self._worker.strategy.is_synchronous:
            entry.content["groups"] = param_groups.options_of(self._worker.replica.optimizer)
        self.log.capacity = self.log.capacity if self.log else self._changing_bytes()
        self.log.add(entry)

    def capture(self, query: bytes) -> Image:
        """Runs on a background thread."""
        if not query:
            return self._safepoints.capture(self._snapshot_for_joiner)
        after = msgspec.msgpack.decode(query, type=Position)
        answer = self._rounds_since(after, with_tail=False)
        if answer["rounds"] or not answer["is_level"]:
            return Image.of(answer, [])
        return self._safepoints.capture(lambda: (self._rounds_since(after, with_tail=True), []))

    def snapshot(self) -> State:
        """Return the state as the weights have it, with no round that waits to be applied."""
        with self._lock:
            self._worker.replica.refresh()
            return self._exported(self.moment(with_entry=False)[0])

    def _snapshot_for_joiner(self) -> State:
        with self._lock:
            self._worker.replica.refresh()
            applied, shared, pending = self.moment()
            if not (self.log and self._marks):
                self._marks = {name: mark_of(each) for name, each in self._worker.replica.remainder().items()}
            metadata, tensors = self._exported(applied if pending else shared)
            return {**metadata, "rounds": [pending.content] if pending else []}, tensors

    def _exported(self, progress: Progress) -> State:
        """`sealed` lists what all members hold alike, for a keeper that has no model to tell by."""
        metadata, tensors = saved_state.export(self._worker, progress, self._run)
        replica = self._worker.replica
        is_synchronous = self._worker.strategy.is_synchronous
        stepped = set(replica.parameters())
        shared = list(enumerate(replica.shared_tensors().values()))
        parameters = [
            (index, each) for index, each in shared if each in stepped or isinstance(each, torch.nn.Parameter)
        ]
        sealed = {
            "trained": [
                index for index, each in parameters if is_synchronous and each.requires_grad and each in stepped
            ],
            "frozen": [index for index, each in parameters if not each.requires_grad],
            "entries": ["strategy", *["state"] * is_synchronous],
        }
        return {**metadata, "sealed": sealed}, tensors

    def _rounds_since(self, after: Position, *, with_tail: bool) -> dict[str, Any]:
        with self._lock:
            _, shared, pending = self.moment()
            entries, is_head = self.log.since(after, pending)
            return {
                "rounds": [entry.content for entry in entries],
                "is_level": shared.position == after,
                "is_head": is_head,
                "rate": self.log.rate,
                "changing_bytes": self.log.capacity,
                "tail": self._tail(shared) if with_tail else None,
            }

    def moment(self, *, with_entry: bool = True) -> tuple[Progress, Progress, Entry | None]:
        """Return where the weights are, where the run is, and the round between them that an idle trainer has left.

        They are read at once, because a round can commit at any time.
        """
        with self._history() as history:
            applied = history.progress
            shared = history.to_share()
            record = history.committed
        attempt = self._attempt()
        return applied, shared, self.entry_for(attempt, applied, record) if record and attempt and with_entry else None

    def _tail(self, progress: Progress) -> dict[str, Any]:
        replica = self._worker.replica
        changed = {name: each for name, each in replica.remainder().items() if mark_of(each) != self._marks.get(name)}
        room = MAX_TAIL_BYTES
        tensors = {}
        for name, tensor in sorted(changed.items(), key=lambda item: item[1].nbytes):
            room -= tensor.nbytes
            if room >= 0:
                tensors[name] = tensor.detach()
        return {
            "progress": progress_entries(progress),
            "groups": param_groups.options_of(replica.optimizer),
            "schedule": replica.schedule.entries(),
            "tensors": tensors,
        }

    def _changing_bytes(self) -> int:
        replica = self._worker.replica
        tensors = [each for each in replica.parameters() if each.requires_grad]
        with contextlib.suppress(TypeError):  # the snapshot will say what cannot be sent
            state = portable.encode(list(replica.optimizer.state.values()), "", portable.package_of(replica.optimizer))
            trees.pack([state, self._worker.strategy.state_dict()], tensors)
        return sum(each.nbytes for each in tensors)


def mark_of(tensor: torch.Tensor) -> tuple[int, int]:
    return 0 if tensor.is_inference() else tensor._version, tensor.data_ptr()
