"""A peer's contribution: a flat copy of its tensors that training cannot disturb."""

import math
from collections.abc import Iterable, Sequence

import torch

from averaging.tensors.buffers import Buffer, BufferPool, aligned
from averaging.tensors.slots import Kind, Slot, as_real


class Snapshot:
    def __init__(self, slots: list[Slot], pool: BufferPool, *, has_values: bool = True) -> None:
        """Copy the active tensors. An auxiliary peer has no values, and keeps only their shapes."""
        self.slots = slots
        self.has_values = has_values
        self.pinned = has_values and any(slot.tensor is not None and slot.tensor.is_cuda for slot in slots)
        self._places: dict[int, tuple[Buffer, int]] = {}
        self._copies_done: list[torch.cuda.Event] = []
        indices = [index for index, slot in enumerate(slots) if slot.active and has_values]
        self.buffer = self._capture(indices, pool)
        for slot in slots:
            if slot.active or slot.kind is not Kind.VALUE:
                slot.tensor = None  # or we would keep a gradient alive that zero_grad has let go

    def __contains__(self, index: int) -> bool:
        return index in self._places

    def tensor(self, index: int) -> torch.Tensor:
        buffer, offset = self._places[index]
        return buffer.tensor(offset, self.slots[index].dtype, self.slots[index].shape)

    def read(self, pieces: Iterable[tuple[int, int, int]]) -> list[memoryview]:
        """Return the bytes of each `(slot, start, stop)`, with neighbours joined."""
        runs: list[tuple[Buffer, int, int]] = []
        for index, start, stop in pieces:
            buffer, offset = self._places[index]
            if runs and runs[-1][0] is buffer and runs[-1][2] == offset + start:
                runs[-1] = buffer, runs[-1][1], offset + stop
            else:
                runs.append((buffer, offset + start, offset + stop))
        return [buffer.bytes[start:stop] for buffer, start, stop in runs]

    def add_frozen(self, indices: Sequence[int]) -> None:
        """Copy parameters that are frozen here but train on another member. Nothing here is writing to them."""
        self._capture(indices, BufferPool())

    def add_copy(self, index: int, value: torch.Tensor) -> None:
        self._places[index] = Buffer(self.slots[index].nbytes), 0
        self.tensor(index).copy_(value)

    def wait_for_devices(self) -> None:
        while self._copies_done:
            self._copies_done.pop().synchronize()

    def first_non_finite(self, indices: Iterable[int] | None = None) -> str | None:
        """Return the name of a tensor that holds NaN or infinity, if there is one."""
        self.wait_for_devices()
        for index in self._places if indices is None else indices:
            if not is_finite(self.tensor(index)):
                return self.slots[index].name
        return None

    @torch.no_grad()
    def _capture(self, indices: Sequence[int], pool: BufferPool) -> Buffer:
        offsets = []
        end = 0
        for index in indices:
            offsets.append(aligned(end, self.slots[index].dtype.itemsize))
            end = offsets[-1] + self.slots[index].nbytes
        buffer = pool.take(end, pinned=self.pinned)
        devices = set()
        for index, offset in zip(indices, offsets, strict=True):
            live = self.slots[index].tensor
            assert live is not None
            self._places[index] = buffer, offset
            # On the caller's stream, the copy runs after the training so far and before the training to come.
            self.tensor(index).copy_(live, non_blocking=live.is_cuda)
            if live.is_cuda:
                devices.add(live.device)
        self._copies_done += [torch.cuda.current_stream(device).record_event() for device in devices]
        return buffer


def is_finite(values: torch.Tensor) -> bool:
    values = as_real(values.resolve_conj())
    # A sum is the quickest pass, but it can overflow where every value is finite.
    return math.isfinite(values.sum().item()) or all(math.isfinite(end.item()) for end in torch.aminmax(values))
