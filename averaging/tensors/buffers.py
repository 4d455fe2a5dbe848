"""Flat memory, seen as tensors and, on the host, as bytes."""

import collections
import contextlib
from collections.abc import Sequence

import numpy as np
import torch

from averaging.tensors.devices import HOST

ALIGNMENT = 8  # the widest element
CACHE_LINE = 64
MAX_KEPT_VIEWS = 1 << 17


def aligned(offset: int, width: int = ALIGNMENT) -> int:
    return -(-offset // width) * width


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """Unlike assigning to a slice, this lets go of the GIL."""
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


class Buffer:
    def __init__(self, nbytes: int, device: torch.device = HOST) -> None:
        self.nbytes = nbytes
        self.device = device
        # Unlike torch, NumPy asks for huge pages, which are several times quicker to touch.
        memory = np.empty(aligned(nbytes + 1) * (device == HOST) + CACHE_LINE, np.uint8)
        memory = memory[-memory.ctypes.data % CACHE_LINE :][: len(memory) - CACHE_LINE]
        self.bytes = memory.data
        with torch.inference_mode(False):  # a buffer outlives the caller's mode
            is_here = device == HOST
            raw = (
                torch.from_numpy(memory) if is_here else torch.empty(aligned(nbytes), dtype=torch.uint8, device=device)
            )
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
    """Keeps the buffers of the last round, because touching fresh pages costs more than filling them.

    A device's are not kept: its own allocator does that, and lends them to the model in between.
    """

    def __init__(self) -> None:
        self._spare: collections.deque[Buffer] = collections.deque(maxlen=2)

    def take(self, nbytes: int, device: torch.device = HOST) -> Buffer:
        """The buffer may be larger."""
        if device != HOST or not nbytes:
            return Buffer(nbytes, device)
        with contextlib.suppress(IndexError):
            spare = self._spare.popleft()
            if nbytes <= spare.nbytes <= 2 * nbytes:
                return spare
            del spare  # before its replacement is allocated
        return Buffer(nbytes)

    def give(self, buffer: Buffer) -> None:
        """Take back a buffer that nothing will read or write again."""
        if buffer.device == HOST and buffer.nbytes:
            self._spare.append(buffer)

    def clear(self) -> None:
        self._spare.clear()


def bytes_to_read(tensor: torch.Tensor) -> memoryview:
    """For a tensor of the user's. After `numpy()` it could never be resized again."""
    return np.from_dlpack(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)).data
