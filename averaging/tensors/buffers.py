"""Flat memory, seen as tensors and, on the host, as bytes."""

import collections
import contextlib
import math
import mmap
from collections.abc import Sequence

import numpy as np
import torch

from averaging.tensors.devices import HOST

ALIGNMENT = 8  # the widest element
LEAST_MAPPED_BYTES = 256 << 10
MAX_KEPT_VIEWS = 1 << 16


def aligned(offset: int, width: int = ALIGNMENT) -> int:
    return -(-offset // width) * width


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """Unlike assigning to a slice, this lets go of the GIL."""
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


def unshared_bytes(nbytes: int) -> memoryview:
    """Return memory that goes back to the system when it is let go. The heap would keep a whole state's worth."""
    if nbytes < LEAST_MAPPED_BYTES:
        return memoryview(bytearray(nbytes))
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and they are much quicker to touch
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def tensor_in(memory: memoryview, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if not memory:
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(memory, dtype=dtype)
    return flat if len(shape) == 1 else flat.view(shape)


def unshared_empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return tensor_in(unshared_bytes(math.prod(shape) * dtype.itemsize), shape, dtype)


def empty_on(device: torch.device, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return unshared_empty(shape, dtype) if device == HOST else torch.empty(shape, dtype=dtype, device=device)


class Buffer:
    def __init__(self, nbytes: int, device: torch.device = HOST) -> None:
        self.nbytes = nbytes
        self.device = device
        with torch.inference_mode(False):  # a buffer outlives the caller's mode
            raw = empty_on(device, (aligned(nbytes + 1),), torch.uint8)
        self.bytes = raw.numpy().data if device == HOST else memoryview(b"")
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

    def flat(self, dtype: torch.dtype) -> torch.Tensor:
        if dtype not in self._typed:
            with torch.inference_mode(False):
                self._typed[dtype] = self._typed[torch.uint8].view(dtype)
        return self._typed[dtype]

    def _view(self, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        strides = []
        count = 1
        for size in reversed(shape):
            strides.append(count)
            count *= max(size, 1)
        return self.flat(dtype).as_strided(shape, strides[::-1], offset // dtype.itemsize)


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
