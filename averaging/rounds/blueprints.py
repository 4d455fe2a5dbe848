"""A step's tensors as an assistant sees them: sizes and kinds, with no values."""

from collections.abc import Sequence

import torch

from averaging.limits import MAX_ASSISTED_BYTES
from averaging.protocol.assist_messages import Kind
from averaging.tensors.slots import FLOATS, Floor, Role, Slot

_DTYPES = {str(dtype): dtype for dtype in FLOATS}


def kinds_of(slots: Sequence[Slot]) -> tuple[Kind, ...]:
    return tuple(
        Kind(str(slot.dtype), slot.shape.numel() if slot.shape else None, slot.role.name, slot.floor.name)
        for slot in slots
    )


def slots_from(kinds: Sequence[Kind]) -> list[Slot]:
    """Raises ValueError if the kinds are unsound or too large."""
    if not all(kind.role in Role.__members__ and kind.floor in Floor.__members__ for kind in kinds):
        raise ValueError("it lists a tensor of an unknown kind")
    slots = [
        Slot(
            f"tensor {index}",
            torch.Size([] if kind.count is None else [kind.count]),
            _DTYPES.get(kind.dtype, torch.uint8),
            None,
            False,
            Role[kind.role],
            Floor[kind.floor],
        )
        for index, kind in enumerate(kinds)
    ]
    if (nbytes := sum(slot.nbytes for slot in slots)) > MAX_ASSISTED_BYTES:
        raise ValueError(f"its tensors take {nbytes} bytes, and the limit is {MAX_ASSISTED_BYTES}")
    return slots
