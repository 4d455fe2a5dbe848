"""Flat CPU memory, seen both as tensors and as bytes."""

import collections
from collections.abc import Sequence

import numpy as np
import torch

ALIGNMENT = 8  # the widest element
MAX_KEPT_VIEWS = 1 << 14


def aligned(offset: int, width: int = ALIGNMENT) -> int:
    return -(-offset // width) * width


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """Unlike assigning to a slice, this lets go of the GIL."""
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


class Buffer:
    def __init__(self, nbytes: int, *, pinned: bool = False) -> None:
        self.nbytes = nbytes
        self.pinned = pinned
        # A buffer outlives the caller's inference mode and default device.
        with torch.inference_mode(False):
            raw = torch.empty(aligned(nbytes), dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self.bytes = raw.numpy().data
        self._typed = {torch.uint8: raw}
        self._views: dict[tuple[int, torch.dtype, tuple[int, ...]], torch.Tensor] = {}

    def tensor(self, offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        """Views are kept, because a pooled buffer is asked for the same ones in every round."""
        view = self._views.get((offset, dtype, shape))
        if view is None:
            if len(self._views) >= MAX_KEPT_VIEWS:
                self._views.clear()
            with torch.inference_mode(False):
                view = self._views[offset, dtype, shape] = self._view(offset, dtype, shape)
        return view

    def _view(self, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        if dtype not in self._typed:
            self._typed[dtype] = self._typed[torch.uint8].view(dtype)
        strides = []
        count = 1
        for size in reversed(shape):
            strides.append(count)
            count *= max(size, 1)
        return self._typed[dtype].as_strided(shape, strides[::-1], offset // dtype.itemsize)


class BufferPool:
    """Keeps the buffers of the last round, because touching fresh pages costs more than filling them."""

    def __init__(self) -> None:
        self._spare: collections.deque[Buffer] = collections.deque(maxlen=2)

    def take(self, nbytes: int, *, pinned: bool) -> Buffer:
        try:
            spare = self._spare.popleft()
        except IndexError:
            return Buffer(nbytes, pinned=pinned)
        if (spare.nbytes, spare.pinned) == (nbytes, pinned):
            return spare
        del spare  # before its replacement is allocated
        return Buffer(nbytes, pinned=pinned)

    def give(self, buffer: Buffer) -> None:
        """Take back a buffer that nothing will read or write again."""
        self._spare.append(buffer)

    def clear(self) -> None:
        self._spare.clear()


def bytes_to_read(tensor: torch.Tensor) -> memoryview:
    """For a tensor of the user's. After `numpy()` it could never be resized again."""
    return np.from_dlpack(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)).data
