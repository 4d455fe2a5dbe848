"""A plain list of tensors as a source."""

from collections.abc import Iterable, Sequence

import torch

from averaging.tensors.slots import Slot, slot_for


def as_tuple(tensors: Iterable[torch.Tensor], argument: str) -> tuple[torch.Tensor, ...]:
    if isinstance(tensors, torch.Tensor):  # iterating would split it into rows
        raise TypeError(f"{argument} must be a list of tensors. Put the tensor in one.")
    return tuple(tensors)


class TensorList:
    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self.tensors = as_tuple(tensors, "averaged_tensors")

    def slots(self) -> list[Slot]:
        return [slot_for(f"tensor {index}", tensor) for index, tensor in enumerate(self.tensors)]

    def template(self) -> bytes:
        return b""

    def adopt(self, values: dict[str, torch.Tensor], templates: Sequence[bytes]) -> None:
        """Every tensor of a list exists, so there is never one to adopt."""

    def heal(self) -> None:
        """A list has no state besides its tensors."""
