"""What a member has trained, and a round has not taken because it came too late. It goes into the next one."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from averaging.rounds.compression import checked_copies, fitting
from averaging.rounds.layout import Chunk
from averaging.tensors.devices import HOST
from averaging.tensors.slots import Floor, Kind, Slot


class Arrears:
    """It is the member's own values less the mean that was applied, which has taken a full step in their place.

    Statistics and buffers are not carried. It lies on the host, and is empty on a member that keeps up.
    """

    def __init__(self, saved: Mapping[str, torch.Tensor] = {}) -> None:
        """Raises ValueError if `saved` is unsound."""
        self.tensors = checked_copies(saved)

    def touches(self, slots: Sequence[Slot], chunk: Chunk) -> bool:
        return bool(self.tensors) and any(fitting(self.tensors, slots[index]) is not None for index, *_ in chunk.pieces)

    def note(self, slots: Sequence[Slot], chunk: Chunk, left_out: torch.Tensor) -> None:
        """`left_out` has all that is now owed of this chunk."""
        width = chunk.dtype.itemsize
        counts = [(stop - start) // width for _, start, stop in chunk.pieces]
        for (index, start, stop), part in zip(chunk.pieces, left_out.to(HOST).nan_to_num().split(counts), strict=True):
            slot = slots[index]
            if slot.kind is Kind.CHANGE or (slot.kind is Kind.VALUE and slot.floor is Floor.NONE):
                if fitting(self.tensors, slot) is None:
                    with torch.inference_mode(False):
                        self.tensors[slot.name] = torch.zeros(slot.shape, dtype=slot.dtype, device=HOST)
                self.tensors[slot.name].view(-1)[start // width : stop // width] = part

    def settle(self, slots: Sequence[Slot], delivered: Iterable[Chunk]) -> None:
        for chunk in delivered if self.tensors else ():
            width = chunk.dtype.itemsize
            for index, start, stop in chunk.pieces:
                if (owed := fitting(self.tensors, slots[index])) is not None:
                    owed.view(-1)[start // width : stop // width] = 0
        self.tensors = {name: each for name, each in self.tensors.items() if each.any()}
