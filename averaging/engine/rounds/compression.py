"""What compression carries from one accepted round to the next."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch

from averaging.codecs.base import Codec
from averaging.codecs.feedback import ErrorFeedback
from averaging.engine.rounds.layout import Layout
from averaging.tensors.buffers import Buffer, BufferPool
from averaging.tensors.slots import FLOATS, Slot, pack_flags
from averaging.tensors.snapshot import is_finite


class Compression:
    """A codec, its residuals, and the last common average, from which the changes of parameters are measured."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.feedback = ErrorFeedback(codec)
        self.round = b""  # peers that name the same one hold the same references
        self.references: dict[str, torch.Tensor] = {}
        self.scratch = BufferPool()  # for an attempt's residuals

    def known(self, slots: Sequence[Slot]) -> bytes:
        return pack_flags([fitting(self.references, slot) is not None for slot in slots])

    def commit(self, digest: bytes, slots: Sequence[Slot], layout: Layout, result: Buffer, residuals: Buffer) -> None:
        if not layout.shares_references:
            self.references = {}
        for index, offset in layout.offsets.items():
            slot = slots[index]
            if index in layout.remembered:
                _keep(self.references, slot, result.tensor(offset, slot.dtype, slot.shape))
            if index in layout.with_feedback:
                _keep(self.feedback.residuals, slot, residuals.tensor(offset, slot.dtype, slot.shape))
            else:
                self.feedback.residuals.pop(slot.name, None)
        self.round = digest
        self.scratch.clear()
        self.scratch.give(residuals)

    def state_dict(self) -> dict[str, Any]:
        return {
            "round": self.round.hex(),
            "references": dict(self.references),
            "residuals": dict(self.feedback.residuals),
        }

    def restored(self, state: Mapping[str, Any] | None) -> Self:
        """Return the same codec with a saved state, or with none. Raises ValueError if the state is unsound."""
        other = type(self)(self.codec)
        if state is not None:
            other.round = bytes.fromhex(state["round"])[:32]
            other.references = _copies(state["references"])
            other.feedback.residuals = _copies(state["residuals"])
        return other


def fitting(kept: dict[str, torch.Tensor], slot: Slot) -> torch.Tensor | None:
    tensor = kept.get(slot.name)
    return tensor if tensor is not None and (tensor.shape, tensor.dtype) == (slot.shape, slot.dtype) else None


def _keep(kept: dict[str, torch.Tensor], slot: Slot, value: torch.Tensor) -> None:
    with torch.inference_mode(False):
        place = fitting(kept, slot)
        kept[slot.name] = value.clone() if place is None else place.copy_(value)


@torch.inference_mode(False)
def _copies(saved: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    for name, tensor in saved.items():
        if not (isinstance(tensor, torch.Tensor) and tensor.dtype in FLOATS and is_finite(tensor)):
            raise ValueError(f"what compression kept of {name} is not a finite tensor")
    layout = torch.contiguous_format
    return {name: tensor.detach().to("cpu", copy=True, memory_format=layout) for name, tensor in saved.items()}
