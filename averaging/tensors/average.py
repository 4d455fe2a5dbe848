"""A committed result, and how it joins the training that went on meanwhile."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from averaging.errors import AveragingError
from averaging.tensors import devices
from averaging.tensors.buffers import Buffer
from averaging.tensors.slots import Floor, Kind, Slot, Source, write_means
from averaging.tensors.snapshot import Snapshot

LARGE = 1 << 17  # elements
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class Average:
    snapshot: Snapshot
    buffer: Buffer
    offsets: dict[int, int]
    templates: Sequence[bytes]
    heals: bool  # our own values were not finite, so they are replaced outright
    alpha: float
    on_remember: Callable[[], None] | None
    record: Callable[[], list[Any]]  # a copy for joiners, which must come before any merge too
    delivered: Callable[[], Buffer]  # `buffer`, or the same on the snapshot's device where that saves traffic
    changes: dict[str, torch.Tensor] = field(default_factory=dict)  # their means, once they have been applied
    writes_done: int = 0  # tells a caller that was interrupted whether the tensors changed

    @property
    def has_steps(self) -> bool:
        return any(self.snapshot.slots[index].kind.is_step for index in self.offsets)

    def means(self) -> dict[str, torch.Tensor]:
        """Return views of them by name, on the host. They hold until the first merge."""
        slots = ((self.snapshot.slots[index], offset) for index, offset in self.offsets.items())
        return {slot.name: self.buffer.tensor(offset, slot.dtype, slot.shape) for slot, offset in slots}

    def remember(self) -> None:
        """Let the next round's compression build on this one. It comes before any merge, which changes the buffer."""
        pending, self.on_remember = self.on_remember, None
        if pending:
            pending()

    @torch.no_grad()
    def apply(self, source: Source, kinds: Sequence[Kind]) -> None:
        """Write the tensors with these kinds into `source`. Each kind can be applied once."""
        live = {slot.name: slot for slot in source.slots()}
        targets = {}
        values = {}
        self.snapshot.stream.join()
        for index, slot, average in self._tensors():
            if slot.kind not in kinds:
                continue
            now = live.get(slot.name)
            if now is None or (now.shape, now.dtype) != (slot.shape, slot.dtype):
                raise AveragingError(f"{slot.name} changed its shape or dtype during the round")
            values[index] = average
            if now.tensor is not None and now.kind is not Kind.CHANGE:
                targets[index] = now.tensor
        # All merging happens in our own buffers, so nothing is written until nothing more can fail.
        merging = [index for index in targets if self._needs_merge(index)]
        averages = devices.moved([values[index] for index in merging], self.snapshot.device)
        locals_ = devices.moved((targets[index] for index in merging), self.snapshot.device)
        for index, average, local in zip(merging, averages, locals_, strict=True):
            values[index] = average if average.is_cpu else self.snapshot.tensor(index)
            self._merge(index, average, local, out=values[index])
        means = {self.snapshot.slots[index].name: value for index, value in values.items()}
        try:
            self._write(source, live, means)
        except KeyboardInterrupt:
            self._write(source, live, means)
            raise

    @torch.no_grad()
    def rebase(self, later: Snapshot) -> None:
        """Bring this result into the snapshot of a queued step, which would otherwise count the change twice."""
        positions = {slot.name: index for index, slot in enumerate(later.slots)}
        for index, slot, average in self._tensors():
            position = positions.get(slot.name)
            if position is None or slot.kind.is_step or later.slots[position].shape != slot.shape:
                continue
            if position in later:
                self._merge(index, average, later.tensor(position), out=later.tensor(position))
            else:
                later.add_copy(position, average)

    def _tensors(self) -> Iterator[tuple[int, Slot, torch.Tensor]]:
        buffer = self.delivered()
        for index, offset in self.offsets.items():
            slot = self.snapshot.slots[index]
            yield index, slot, buffer.tensor(offset, slot.dtype, slot.shape)

    def _needs_merge(self, index: int) -> bool:
        may_have_moved = not self.snapshot.slots[index].kind.is_step and not self.snapshot.borrows
        return index in self.snapshot and not self.heals and (may_have_moved or self.alpha != 1)

    def _merge(self, index: int, average: torch.Tensor, local: torch.Tensor, out: torch.Tensor) -> None:
        slot = self.snapshot.slots[index]
        merged = average
        if self._needs_merge(index):
            before = self.snapshot.tensor(index)
            if self.alpha != 1:
                merged = torch.lerp(before, average, self.alpha)
            # On a device, asking would cost a wait.
            if not slot.kind.is_step and not (before.is_cpu and _same_bits(local := devices.dense(local), before)):
                merged = _with_progress(merged, devices.dense(local), before, slot.floor)
        if merged is not out:
            out.copy_(merged)

    def _write(self, source: Source, live: dict[str, Slot], means: dict[str, torch.Tensor]) -> None:
        self.changes |= write_means(source, live, means, self.templates)
        if self.heals:
            source.heal()
        self.writes_done += 1


def _with_progress(average: torch.Tensor, local: torch.Tensor, before: torch.Tensor, floor: Floor) -> torch.Tensor:
    """Return `average + (local - before)`. In that order it is exact wherever nothing moved."""
    wide = torch.promote_types(average.dtype, torch.float32)
    merged = (local.to(wide) - before).add_(average)
    if floor is Floor.ALWAYS:
        return torch.maximum(merged, torch.minimum(average, local))
    if floor is Floor.IF_NON_NEGATIVE and merged.numel():
        was_non_negative = torch.stack([average.min(), local.min(), before.min()]).min() >= 0
        return torch.where((merged < 0) & was_non_negative, torch.minimum(average, local), merged)
    return merged


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    bits = _BITS[one.dtype.itemsize]
    if one.numel() >= LARGE and one.is_contiguous():  # NumPy compares several times faster
        pieces = (tensor.detach().view(bits).view(-1).split(LARGE) for tensor in (one, other))
        return all(np.array_equal(ours.numpy(), theirs.numpy()) for ours, theirs in zip(*pieces, strict=True))
    return torch.equal(one.view(bits), other.view(bits))
