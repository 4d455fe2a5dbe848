"""A peer's contribution: its tensors as a round began, which training cannot disturb."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from averaging.tensors import devices
from averaging.tensors.buffers import Buffer, BufferPool, aligned, bytes_to_read
from averaging.tensors.slots import Kind, Slot, as_real, change_from

LEAST_BORROWED_BYTES = 32 << 10  # smaller tensors are quicker to copy side by side than to send one by one

Pieces = Iterable[tuple[int, int, int]]  # each a slot, and a range of bytes within it


@dataclass(frozen=True)
class Storage:
    """How a snapshot holds its tensors."""

    device: torch.device = devices.HOST  # where it lies, and where the round works on it
    borrows: bool = False  # the caller waits for the round, so its tensors need no copy


ON_HOST = Storage()


class Snapshot:
    def __init__(
        self, slots: list[Slot], pool: BufferPool, storage: Storage = ON_HOST, *, has_values: bool = True
    ) -> None:
        """Take the active tensors. An auxiliary peer has no values, and keeps only their shapes."""
        self.slots = slots
        self.has_values = has_values
        self.device = storage.device
        self.borrows = storage.borrows
        self._places: dict[int, tuple[Buffer, int]] = {}
        self._borrowed: dict[int, torch.Tensor] = {}
        self._origins: dict[int, torch.Tensor] = {}
        indices = [index for index, slot in enumerate(slots) if slot.active and has_values]
        self.nbytes = sum(slots[index].nbytes for index in indices)
        self.buffer = self._capture(indices, pool)
        self.stream = devices.SideStream(self.device)
        for slot in slots:
            slot.origin = None
            if slot.active or slot.kind is not Kind.VALUE:
                slot.tensor = None  # or we would keep a gradient alive that zero_grad has let go

    def __contains__(self, index: int) -> bool:
        return index in self._places or index in self._borrowed

    def tensor(self, index: int) -> torch.Tensor:
        """For a change from an origin, this is only what it has changed to."""
        if index in self._borrowed:
            return self._borrowed[index].view(self.slots[index].shape)
        buffer, offset = self._places[index]
        return buffer.tensor(offset, self.slots[index].dtype, self.slots[index].shape)

    def values(self, pieces: Pieces) -> torch.Tensor:
        """Return them flat, on our device, for reading."""
        parts = [self._piece(*piece) for piece in self._runs(pieces)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def read(self, pieces: Pieces) -> list[memoryview]:
        """Return their bytes, with no copy where they lie on the host."""
        with self.stream.entered():
            parts = devices.moved((self._piece(*piece) for piece in self._runs(pieces)), devices.HOST)
            return [bytes_to_read(part) for part in parts]

    def add_frozen(self, indices: Sequence[int]) -> None:
        """Take parameters that are frozen here but train on another member. Nothing here is writing to them."""
        with self.stream.entered():
            self._capture(indices, BufferPool())

    def add_copy(self, index: int, value: torch.Tensor) -> None:
        self._places[index] = Buffer(self.slots[index].nbytes, self.device), 0
        self.tensor(index).copy_(value)

    def first_non_finite(self, indices: Sequence[int] | None = None) -> str | None:
        """Return the name of a tensor that holds NaN or infinity, if there is one."""
        indices = sorted([*self._places, *self._borrowed]) if indices is None else indices
        copied = [(index, 0, self.slots[index].nbytes) for index in indices if index in self._places]
        with self.stream.entered():
            runs = [self._piece(*run) for run in self._runs(copied)]
            if first_non_finite(runs + [self._borrowed[index] for index in indices if index in self._borrowed]) is None:
                return None
            position = first_non_finite([self.tensor(index) for index in indices])
        return None if position is None else self.slots[indices[position]].name

    def _runs(self, pieces: Pieces) -> list[tuple[int, int, int]]:
        """Join neighbours in one buffer. A run then reaches past the end of its first slot."""
        runs: list[tuple[int, int, int]] = []
        end: object = None
        for index, start, stop in pieces:
            buffer, offset = self._places.get(index, (None, 0))
            if buffer and end == (buffer, offset + start, self.slots[index].dtype):
                runs[-1] = *runs[-1][:2], runs[-1][2] + stop - start
            else:
                runs.append((index, start, stop))
            end = buffer, offset + stop, self.slots[index].dtype
        return runs

    def _piece(self, index: int, start: int, stop: int) -> torch.Tensor:
        dtype = self.slots[index].dtype
        if index in self._places:
            buffer, offset = self._places[index]
            return buffer.flat(dtype)[(offset + start) // dtype.itemsize : (offset + stop) // dtype.itemsize]
        span = slice(start // dtype.itemsize, stop // dtype.itemsize)
        values = self._borrowed[index][span]
        return change_from(self._origins[index][span], values) if index in self._origins else values

    @torch.no_grad()
    def _capture(self, indices: Sequence[int], pool: BufferPool) -> Buffer:
        offsets = {}
        sources = []
        end = 0
        for index in indices:
            slot = self.slots[index]
            assert slot.tensor is not None
            if slot.nbytes >= LEAST_BORROWED_BYTES and self._borrow(index, slot.tensor, slot.origin):
                continue
            offsets[index] = aligned(end, slot.dtype.itemsize)
            end = offsets[index] + slot.nbytes
            sources.append((slot.tensor, slot.origin))
        buffer = pool.take(end, self.device)
        self._places |= {index: (buffer, offset) for index, offset in offsets.items()}
        # On the caller's stream, the copies run after the training so far and before the training to come.
        values = devices.moved((tensor for tensor, _ in sources), self.device)
        for index, value, (_, origin) in zip(offsets, values, sources, strict=True):
            self.tensor(index).copy_(value if origin is None else change_from(origin.to(self.device), value))
        return buffer

    def _borrow(self, index: int, tensor: torch.Tensor, origin: torch.Tensor | None) -> bool:
        """Whoever gives an origin has promised to leave both as they are."""
        tensors = [tensor] if origin is None else [tensor, origin]
        is_flat = all(each.is_contiguous() and not hasattr(each, "__tensor_flatten__") for each in tensors)
        if not (
            (self.borrows or origin is not None) and is_flat and all(each.device == self.device for each in tensors)
        ):
            return False
        self._borrowed[index] = tensor.detach().view(-1)
        if origin is not None:
            self._origins[index] = origin.view(-1)
        return True


def is_finite(values: torch.Tensor) -> bool:
    values = as_real(values.resolve_conj())
    # A sum is the quickest pass, but it can overflow where every value is finite.
    return math.isfinite(values.sum().item()) or all(math.isfinite(end.item()) for end in torch.aminmax(values))


@torch.no_grad()
def first_non_finite(tensors: Sequence[torch.Tensor]) -> int | None:
    """Return its position. A device is waited for once, and not once for each tensor."""
    sums = (as_real(each.resolve_conj()).sum().float() for each in tensors)
    totals = list(devices.moved(sums, devices.HOST))
    suspects = (~torch.stack(totals).isfinite()).nonzero().flatten().tolist() if totals else []
    return next((position for position in suspects if not is_finite(tensors[position])), None)
