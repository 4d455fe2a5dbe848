"""What compression carries from one accepted round to the next."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch.utils.dlpack import from_dlpack

from averaging.codecs.base import Codec
from averaging.protocol.run.positions import Position
from averaging.rounds.layout import Chunk, Layout
from averaging.tensors import on_disk
from averaging.tensors.buffers import Buffer, BufferPool
from averaging.tensors.devices import HOST, moved
from averaging.tensors.slots import FLOATS, Slot, pack_flags
from averaging.tensors.snapshot import is_finite


class Compression:
    """A codec, its residuals, and the last common average, from which the changes of parameters are measured."""

    def __init__(self, codec: Codec, *, has_debts_on_disk: bool = False) -> None:
        self.codec = codec
        self._has_debts_on_disk = has_debts_on_disk
        self.residuals: dict[str, torch.Tensor] = {}  # by tensor, as of the last round that was accepted
        self.round = b""  # peers that name the same one hold the same references
        self.references: dict[str, torch.Tensor] = {}
        self.mirrors: dict[str, torch.Tensor] = {}  # the references again, where the rest is on a device
        self.debts: dict[str, torch.Tensor] = {}  # what a reducer has rounded away, if it has no residuals on the host
        self._assisted: Position | None = None  # where the last round began that it took part in with no values
        self.scratch = BufferPool()  # for an attempt's residuals
        self._homes: dict[str, Buffer] = {}  # of each residual: the buffer of the last round that changed it

    def known(self, slots: Sequence[Slot]) -> bytes:
        return pack_flags([fitting(self.references, slot) is not None for slot in slots])

    def commit(
        self, digest: bytes, slots: Sequence[Slot], layout: Layout, results: tuple[Buffer, Buffer], residuals: Buffer
    ) -> None:
        """`results` are the same, on the host and where the round works."""
        if not layout.shares_references:
            self.references = {}
            self.mirrors = {}
        earlier = set(self._homes.values())
        if layout.rebases:  # what is owed was measured from weights that are gone
            self.residuals, self.debts, self._homes = {}, {}, {}
        for index, offset in layout.offsets.items():
            slot = slots[index]
            if index in layout.remembered:
                _keep(self.references, slot, results[0].tensor(offset, slot.dtype, slot.shape))
                if results[1] is results[0]:
                    self.mirrors.pop(slot.name, None)
                else:
                    _keep(self.mirrors, slot, results[1].tensor(offset, slot.dtype, slot.shape))
            if index in layout.with_feedback:
                self.residuals[slot.name] = residuals.tensor(offset, slot.dtype, slot.shape)
                self._homes[slot.name] = residuals
            else:
                self._homes.pop(slot.name, None)
                self.residuals.pop(slot.name, None)
                self.debts.pop(slot.name, None)
        self.round = digest
        self.scratch.clear()
        for buffer in earlier - set(self._homes.values()):
            self.scratch.give(buffer)

    def assist_at(self, position: Position, layout: Layout) -> None:
        """Debts are void if they come from a history that was undone, or were measured from weights that are gone."""
        last, self._assisted = self._assisted, position
        if layout.rebases or not (last and position.descends_from(last) and position.generation == last.generation):
            self.debts = {}

    @torch.inference_mode(False)
    def room_for_debts(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        if self._has_debts_on_disk:
            return on_disk.zeros_if_large(count, dtype)
        return torch.zeros(count, dtype=dtype, device="cpu")

    def note_debts(self, slots: Sequence[Slot], chunk: Chunk, debts: torch.Tensor) -> None:
        width = chunk.dtype.itemsize
        counts = [(stop - start) // width for _, start, stop in chunk.pieces]
        for (index, start, stop), part in zip(chunk.pieces, debts.split(counts), strict=True):
            if fitting(self.debts, slot := slots[index]) is None:
                self.debts[slot.name] = self.room_for_debts(math.prod(slot.shape), slot.dtype).view(slot.shape)
            self.debts[slot.name].view(-1)[start // width : stop // width] = part

    def bring_to(self, device: torch.device) -> None:
        """Move what a round on `device` needs there. It is there already, except after a load."""
        self.residuals |= _moved_by_name(self.residuals, device)
        if device != HOST:
            missing = {name: each for name, each in self.references.items() if name not in self.mirrors}
            self.mirrors |= _moved_by_name(missing, device)

    def state_dict(self) -> dict[str, Any]:
        return {
            "round": self.round.hex(),
            "references": dict(self.references),
            # Each with a storage of its own, because torch.save refuses views of one that differ in dtype.
            "residuals": {name: from_dlpack(each) for name, each in _moved_by_name(self.residuals, HOST).items()},
            "debts": dict(self.debts),
        }

    def restored(self, state: Mapping[str, Any] | None) -> Self:
        """Return the same codec with a saved state, or with none. Raises ValueError if the state is unsound."""
        other = type(self)(self.codec)
        if state is not None:
            other.round = bytes.fromhex(state["round"])[:32]
            other.references = checked_copies(state["references"])
            other.residuals = checked_copies(state["residuals"])
            other.debts = checked_copies(state.get("debts", {}))
        return other


def fitting(kept: dict[str, torch.Tensor], slot: Slot) -> torch.Tensor | None:
    tensor = kept.get(slot.name)
    return tensor if tensor is not None and (tensor.shape, tensor.dtype) == (slot.shape, slot.dtype) else None


def _moved_by_name(tensors: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    return dict(zip(tensors, moved(tensors.values(), device), strict=True))


def _keep(kept: dict[str, torch.Tensor], slot: Slot, value: torch.Tensor) -> None:
    with torch.inference_mode(False):
        place = fitting(kept, slot)
        kept[slot.name] = value.clone() if place is None or place.device != value.device else place.copy_(value)


@torch.inference_mode(False)
def checked_copies(saved: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    for name, tensor in saved.items():
        if not (isinstance(tensor, torch.Tensor) and tensor.dtype in FLOATS and is_finite(tensor)):
            raise ValueError(f"what rounds have kept of {name} is not a finite tensor")
    layout = torch.contiguous_format
    return {name: tensor.detach().to("cpu", copy=True, memory_format=layout) for name, tensor in saved.items()}
