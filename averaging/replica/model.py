"""The model around an optimizer: its tensors by name, and which of them rounds average."""

import fnmatch
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import nn
from torch.nn.utils import prune

from averaging.limits import MAX_NAME
from averaging.replica import names
from averaging.tensors.slots import AVERAGED
from averaging.tensors.snapshot import is_finite

Tensors = dict[str, torch.Tensor]

MASK = "_mask"  # ends the name of the buffer that pruning adds


class ModelView:
    """Call `refresh` to see what the script has replaced or added since.

    :param local_buffers: patterns for the names of those that are each peer's own.
    :param whole: gives the tensor that stands for one of the model's, where that is sharded or copied.
    """

    def __init__(
        self, model: nn.Module | None, local_buffers: Sequence[str], whole: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        self.model = nn.Module() if model is None else model
        self.parameters: Tensors = {}
        self.spelled: dict[str, str] = {}  # each name as the model has it
        self.unwrapped = names.unwrapper([*dict(self.model.named_parameters()), *dict(self.model.named_buffers())])
        self._patterns = local_buffers
        self._whole = whole
        self._homes: dict[str, tuple[nn.Module, str]] = {}  # of the buffers
        self._is_averaged: dict[str, bool] = {}
        self._is_sharded = False  # FSDP2 swaps the parameters in each pass, so those are looked up only once
        self.refresh()
        for pattern in local_buffers:
            if not fnmatch.filter(self._homes, pattern):
                known = ", ".join(list(self._homes)[:8]) or "none"
                raise ValueError(f"local_buffers names {pattern!r}, and the model has no such buffer. It has: {known}")

    def refresh(self) -> None:
        parameters: dict[torch.Tensor, str] = {}
        homes: dict[torch.Tensor, tuple[str, nn.Module, str]] = {}
        for path, module in self.model.named_modules():
            prefix = f"{path}." if path else ""
            for key, parameter in list(module._parameters.items()):  # noqa: SLF001
                if parameter is not None:
                    parameters.setdefault(parameter, prefix + key)
            for key, buffer in list(module._buffers.items()):  # noqa: SLF001
                if buffer is not None and key not in module._non_persistent_buffers_set:  # noqa: SLF001
                    homes.setdefault(buffer, (prefix + key, module, key))
        spelled = {self.unwrapped(name)[-MAX_NAME:]: name for name, _, _ in homes.values()}
        self._homes = {self.unwrapped(name)[-MAX_NAME:]: (module, key) for name, module, key in homes.values()}
        is_functional = not all(isinstance(each, nn.Parameter) for each in parameters)  # for the length of one call
        if not (self._is_sharded or (is_functional and self.parameters)):
            self.parameters = {self.unwrapped(name): self._whole(each) for each, name in parameters.items()}
            self._is_sharded = any(map(_is_dtensor, parameters))
            spelled |= {self.unwrapped(name): name for name in parameters.values()}
        self.spelled |= spelled

    def buffers(self) -> Tensors:
        return {name: self._whole(getattr(module, key)) for name, (module, key) in self._homes.items()}

    def averaged_buffers(self) -> Tensors:
        return {name: each for name, each in self.buffers().items() if self._can_average(name, each)}

    def is_local(self, name: str) -> bool:
        return name in self._homes and any(fnmatch.fnmatch(name, pattern) for pattern in self._patterns)

    def masks_for(self, wanted: Collection[str]) -> Tensors:
        """Return the pruning masks among `wanted` that this model could take, each with its parameter."""
        lacking = (name for name in wanted if name.endswith(MASK) and name not in self._homes)
        found = {name: self.parameters.get(name.removesuffix(MASK)) for name in lacking if not self._is_sharded}
        return {name: each for name, each in found.items() if each is not None}

    def pruning_masks(self) -> list[str]:
        homes = self._homes.items()
        return [
            name for name, (module, key) in homes if hasattr(module, f"{key.removesuffix(MASK)}_orig") and MASK in key
        ]

    def prune_like(self, wanted: Collection[str]) -> None:
        """Add and remove masks, so that this model has those among `wanted`. A new one is all ones."""
        for name in self.masks_for(wanted):
            path, _, key = self.spelled[name.removesuffix(MASK)].rpartition(".")
            prune.identity(self.model.get_submodule(path), key)
        for name in set(self.pruning_masks()).difference(wanted):
            module, key = self._homes[name]
            getattr(module, key).fill_(1)
            prune.remove(module, key.removesuffix(MASK))
        self.refresh()

    def _can_average(self, name: str, buffer: torch.Tensor) -> bool:
        """A blend of masks is no mask. One that starts out infinite would get this peer excluded from every round.

        A quantiser's scale goes with its integer zero point, so neither is averaged.
        """
        if name not in self._is_averaged:
            is_apart = (
                self.is_local(name) or name.endswith("mask") or hasattr(self._homes[name][0], "calculate_qparams")
            )
            self._is_averaged[name] = not is_apart and buffer.dtype in AVERAGED and is_finite(buffer)
        return self._is_averaged[name]


def plain_parts(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """A frozen, quantised weight travels as the tensors inside it. The first of them takes its name."""
    if tensor.requires_grad or not hasattr(tensor, "__tensor_flatten__") or _is_dtensor(tensor):
        yield name, tensor
        return
    for place, key in enumerate(tensor.__tensor_flatten__()[0]):
        yield from plain_parts(f"{name}.{key}" if place else name, getattr(tensor, key))


def _is_dtensor(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"
