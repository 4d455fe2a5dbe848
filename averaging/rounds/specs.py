"""A step's tensors as an assistant sees them: sizes and kinds, with no values."""

from collections.abc import Sequence

import torch

from averaging.limits import MAX_ASSISTED_BYTES
from averaging.protocol.wire.assist_messages import TensorSpec
from averaging.tensors.slots import FLOATS, Floor, Kind, Slot

_DTYPES = {str(dtype): dtype for dtype in FLOATS}


def specs_of(slots: Sequence[Slot]) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(
            str(slot.dtype), slot.shape.numel() if slot.shape else None, slot.kind.name, slot.floor.name, slot.is_spare
        )
        for slot in slots
    )


def slots_from(specs: Sequence[TensorSpec]) -> list[Slot]:
    """Raises ValueError if the specs are unsound or too large."""
    if not all(spec.kind in Kind.__members__ and spec.floor in Floor.__members__ for spec in specs):
        raise ValueError("it lists a tensor of an unknown kind")
    slots = [
        Slot(
            f"tensor {index}",
            torch.Size([] if spec.count is None else [spec.count]),
            _DTYPES.get(spec.dtype, torch.uint8),
            None,
            False,
            Kind[spec.kind],
            Floor[spec.floor],
            is_spare=spec.is_spare,
        )
        for index, spec in enumerate(specs)
    ]
    if (nbytes := sum(slot.nbytes for slot in slots if not slot.is_spare)) > MAX_ASSISTED_BYTES:
        raise ValueError(f"its tensors take {nbytes} bytes, and the limit is {MAX_ASSISTED_BYTES}")
    return slots
