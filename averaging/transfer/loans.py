"""Snapshots that refer to live tensors. Those are copied only if their owner is about to change them."""

import threading
import weakref
from collections.abc import Collection, Sequence
from typing import Self

import torch

from averaging.protocol.wire.state_messages import STATE_CHUNK_BYTES, Manifest, Part
from averaging.tensors.buffers import bytes_to_read, copy_bytes, unshared_bytes
from averaging.tensors.devices import copy_all
from averaging.transfer.image import Image, manifest_of

Place = tuple[int, int]  # a tensor's address and its bytes

HOLDERS = 2  # of each piece, so that a slow lender's neighbour takes over


class _LentImage(Image):
    def __init__(self, manifest: Manifest, lendable: Collection[Place], lock: threading.Lock) -> None:
        super().__init__(manifest)
        self.lent: dict[int, torch.Tensor] = {}
        self._lendable = lendable
        self._lock = lock

    def holding(self, tensors: Sequence[torch.Tensor]) -> Self:
        self.lent = {index: each for index, each in enumerate(tensors) if _place_of(each) in self._lendable}
        self._memory = {index: bytes_to_read(each) for index, each in self.lent.items()}
        others = [index for index in range(len(tensors)) if index not in self.lent]
        copy_all([self._tensor(index) for index in others], (tensors[index].to_dense() for index in others))
        self.missing.clear()
        return self

    def piece(self, index: int) -> memoryview:
        with self._lock:
            data = super().piece(index)
            return memoryview(bytes(data)) if self.pieces[index].tensor in self.lent else data

    def give_back(self, copies: dict[Place | None, memoryview]) -> None:
        for index, tensor in self.lent.items():
            if (place := _place_of(tensor)) not in copies:
                copies[place] = unshared_bytes(tensor.nbytes)
                copy_bytes(copies[place], self._memory[index])
            self._memory[index] = copies[place]
        self.lent = {}


class Loans:
    """The owner makes images and recalls them under a lock of its own. Any thread may read them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._images: weakref.WeakSet[_LentImage] = weakref.WeakSet()

    def whole(self, metadata: object, tensors: Sequence[torch.Tensor], steady: Sequence[torch.Tensor]) -> Image:
        """Return an image that copies all but the `steady` tensors now."""
        manifest, everything = manifest_of(metadata, tensors)
        image = _LentImage(manifest, set(filter(None, map(_place_of, steady))), self._lock)
        with torch.no_grad():
            self._images.add(image.holding(everything))
        return image

    def part(self, steady: Sequence[torch.Tensor], part: Part) -> Image:
        """Return an image of this lender's share of the pieces, and of its neighbour's."""
        flat = [each.detach().view(-1).view(torch.uint8) for each in steady if _place_of(each)]
        total = sum(map(len, flat))
        if sum(image.nbytes for image in list(self._images) if not image.lent) > HOLDERS * total:
            return Image.of(None, [])  # slow joiners hold as many copies as this peer can spare
        shares = [(part.index + step) % part.count for step in range(min(HOLDERS, part.count))]
        views = [
            view
            for share in shares
            for view in _between(flat, total * share // part.count, total * (share + 1) // part.count)
        ]
        return self.whole(None, views, views)

    def recall(self) -> None:
        """The steady tensors are about to change."""
        copies: dict[Place | None, memoryview] = {}
        for image in list(self._images):
            with self._lock:
                image.give_back(copies)


def _place_of(tensor: torch.Tensor) -> Place | None:
    is_plain = tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous() and tensor.numel()
    return (tensor.data_ptr(), tensor.nbytes) if is_plain else None


def _between(flat: Sequence[torch.Tensor], start: int, stop: int) -> list[torch.Tensor]:
    """Return views of the pieces that begin in this range of all the bytes."""
    views = []
    offset = 0
    for each in flat:
        first, last = (-(-max(0, end - offset) // STATE_CHUNK_BYTES) * STATE_CHUNK_BYTES for end in (start, stop))
        if first < min(last, len(each)):
            views.append(each[first:last])
        offset += len(each)
    return views
