"""A committed result, and how it joins the training that went on meanwhile."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from averaging.errors import AveragingError
from averaging.tensors.buffers import Buffer
from averaging.tensors.slots import Floor, Kind, Slot, Source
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
    writes_done: int = 0  # tells a caller that was interrupted whether the tensors changed

    @property
    def has_gradients(self) -> bool:
        return any(self.snapshot.slots[index].kind is Kind.GRADIENT for index in self.offsets)

    def remember(self) -> None:
        """Let the next round's compression build on this one. It comes before any merge, which changes the buffer."""
        pending, self.on_remember = self.on_remember, None
        if pending:
            pending()

    @torch.no_grad()
    def apply(self, source: Source, kinds: Sequence[Kind]) -> None:
        """Write the tensors with these kinds into `source`. Each kind can be applied once."""
        live = {slot.name: slot for slot in source.slots()}
        writes = []
        missing = {}
        # All merging happens in our own buffer, so nothing is written until nothing more can fail.
        for index, slot, average in self._tensors():
            if slot.kind not in kinds:
                continue
            now = live.get(slot.name)
            if now is None or (now.shape, now.dtype) != (slot.shape, slot.dtype):
                raise AveragingError(f"{slot.name} changed its shape or dtype during the round")
            if now.tensor is None:
                missing[slot.name] = average
            else:
                self._merge(index, average, now.tensor, out=average)
                writes.append((now.tensor, average))
        try:
            self._write(source, writes, missing)
        except KeyboardInterrupt:
            self._write(source, writes, missing)
            raise

    @torch.no_grad()
    def rebase(self, later: Snapshot) -> None:
        """Bring this result into the snapshot of a queued step, which would otherwise count the change twice."""
        later.wait_for_devices()
        positions = {slot.name: index for index, slot in enumerate(later.slots)}
        for index, slot, average in self._tensors():
            position = positions.get(slot.name)
            if position is None or slot.kind is Kind.GRADIENT or later.slots[position].shape != slot.shape:
                continue
            if position in later:
                self._merge(index, average, later.tensor(position), out=later.tensor(position))
            else:
                later.add_copy(position, average)

    def _tensors(self) -> Iterator[tuple[int, Slot, torch.Tensor]]:
        for index, offset in self.offsets.items():
            slot = self.snapshot.slots[index]
            yield index, slot, self.buffer.tensor(offset, slot.dtype, slot.shape)

    def _merge(self, index: int, average: torch.Tensor, local: torch.Tensor, out: torch.Tensor) -> None:
        slot = self.snapshot.slots[index]
        merged = average
        if index in self.snapshot and not self.heals:
            before = self.snapshot.tensor(index)
            if self.alpha != 1:
                merged = torch.lerp(before, average, self.alpha)
            if slot.kind is not Kind.GRADIENT and not _same_bits(local := _on_cpu(local), before):
                merged = _with_progress(merged, local, before, slot.floor)
        if merged is not out:
            out.copy_(merged)

    def _write(
        self, source: Source, writes: list[tuple[torch.Tensor, torch.Tensor]], missing: dict[str, torch.Tensor]
    ) -> None:
        for tensor, value in writes:
            write(tensor, value)
        source.adopt(missing, self.templates)
        if self.heals:
            source.heal()
        for device in {tensor.device for tensor, _ in writes if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # the buffer is about to be reused
        self.writes_done += 1


def write(tensor: torch.Tensor, value: torch.Tensor) -> None:
    with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
        tensor.copy_(value, non_blocking=tensor.is_cuda)


def _with_progress(average: torch.Tensor, local: torch.Tensor, before: torch.Tensor, floor: Floor) -> torch.Tensor:
    """Return `average + (local - before)`. In that order it is exact wherever nothing moved."""
    wide = torch.promote_types(average.dtype, torch.float32)
    merged = (local.to(wide) - before).add_(average)
    if floor is Floor.ALWAYS:
        return torch.maximum(merged, torch.minimum(average, local))
    if floor is Floor.IF_NON_NEGATIVE and merged.min() < 0 <= min(average.min(), local.min(), before.min()):
        return torch.where(merged < 0, torch.minimum(average, local), merged)
    return merged


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cpu and not hasattr(tensor, "__tensor_flatten__"):  # a copy also turns 8-bit statistics into floats
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda).copy_(tensor)


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    bits = _BITS[one.dtype.itemsize]
    if one.numel() >= LARGE and one.is_contiguous():  # NumPy compares several times faster
        pieces = (tensor.detach().view(bits).view(-1).split(LARGE) for tensor in (one, other))
        return all(np.array_equal(ours.numpy(), theirs.numpy()) for ours, theirs in zip(*pieces, strict=True))
    return torch.equal(one.view(bits), other.view(bits))
