"""What compression carries from one committed round to the next."""

from collections.abc import Sequence

import torch

from averaging.codecs.builtin import Compression
from averaging.engine.rounds.layout import Layout
from averaging.tensors.buffers import Buffer, BufferPool
from averaging.tensors.slots import Slot, pack_flags


class Memory:
    """The last common average, from which changes are measured, and the rounding errors that are still owed.

    An error is kept as what it took from the mean, so that it is repaid in full whatever the weights become.
    """

    def __init__(self, compression: Compression) -> None:
        self.compression = compression
        self.round = b""  # peers that name the same one hold the same references
        self.references: dict[str, torch.Tensor] = {}
        self.errors: dict[str, torch.Tensor] = {}
        self.scratch = BufferPool()  # for an attempt's errors

    def known(self, slots: Sequence[Slot]) -> bytes:
        return pack_flags([fitting(self.references, slot) is not None for slot in slots])

    def commit(self, digest: bytes, slots: Sequence[Slot], layout: Layout, result: Buffer, errors: Buffer) -> None:
        if not layout.shares_references:
            self.references = {}
        for index, offset in layout.offsets.items():
            slot = slots[index]
            if index in layout.remembered:
                _keep(self.references, slot, result.tensor(offset, slot.dtype, slot.shape))
            if index in layout.with_feedback:
                _keep(self.errors, slot, errors.tensor(offset, slot.dtype, slot.shape))
            else:
                self.errors.pop(slot.name, None)
        self.round = digest
        self.scratch.clear()
        self.scratch.give(errors)

    def forget(self) -> None:
        self.round = b""
        self.references = {}
        self.errors = {}


def fitting(kept: dict[str, torch.Tensor], slot: Slot) -> torch.Tensor | None:
    tensor = kept.get(slot.name)
    return tensor if tensor is not None and (tensor.shape, tensor.dtype) == (slot.shape, slot.dtype) else None


def _keep(kept: dict[str, torch.Tensor], slot: Slot, value: torch.Tensor) -> None:
    place = fitting(kept, slot)
    kept[slot.name] = value.clone() if place is None else place.copy_(value)
