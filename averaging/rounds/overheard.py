"""The means of a strategy's own tensors, as an assistant collects them for the keeper beside it."""

from collections.abc import Sequence

import torch

from averaging.rounds import recording
from averaging.rounds.layout import Layout
from averaging.tensors import on_disk
from averaging.tensors.slots import Kind, Slot


class Overheard:
    def __init__(self, slots: Sequence[Slot], layout: Layout) -> None:
        """Raises OSError if the disk is full."""
        self._slots = slots
        self._layout = layout
        self._values = on_disk.zeros_if_large(layout.nbytes, torch.uint8)
        self._missing = {
            index
            for index, chunk in enumerate(layout.chunks)
            if any(slots[piece[0]].kind is Kind.CHANGE for piece in chunk.pieces)
        }
        self._wanted = frozenset(self._missing)

    def on_mean(self, index: int, mean: memoryview) -> None:
        if index in self._wanted:
            chunk = self._layout.chunks[index]
            out = self._values[chunk.start : chunk.stop].view(chunk.dtype)
            if chunk.codec:
                recording.rounded(chunk.values_in([mean]), out)
            else:
                out.copy_(chunk.values_in([mean]))
            self._missing.discard(index)

    def changes(self) -> dict[int, torch.Tensor] | None:
        """Return them flat, by slot, or None if they do not say all that the round has done."""
        if self._missing or self._layout.rebases:
            return None
        slots = ((index, self._slots[index], start) for index, start in self._layout.offsets.items())
        return {
            index: self._values[start : start + slot.nbytes].view(slot.dtype)
            for index, slot, start in slots
            if slot.kind is Kind.CHANGE
        }
