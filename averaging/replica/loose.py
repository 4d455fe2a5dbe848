"""What decides a model's function, and is no tensor of its `state_dict`. Joiners get it, and rounds leave it alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from averaging.replica import portable
from averaging.tensors.devices import copy_all
from averaging.transfer.image import DTYPES
from averaging.transfer.state import LooseState


class Loose:
    """Extra state, buffers that are not persistent, and `companions`: copies such as a callback's weight average."""

    def __init__(self, model: nn.Module, companions: Sequence[nn.Module], unwrapped: Callable[[str], str]) -> None:
        self._model = model
        self._companions = companions
        self._unwrapped = unwrapped

    def export(self) -> LooseState:
        """Raises UnsendableError."""
        extras = {
            name: portable.encode(module.get_extra_state(), f"The extra_state of {name or 'the model'}")
            for name, module in self._with_extra_state().items()
        }
        return LooseState({name: each.detach() for name, each in self._tensors().items()}, extras)

    def install(self, theirs: LooseState) -> None:
        """A buffer that has another shape or dtype there is a cache, which each peer fills for itself."""
        for name, module in self._with_extra_state().items():
            if name in theirs.extras:
                module.set_extra_state(portable.decode(theirs.extras[name]))
        own = self._tensors()
        fitting = {name: each for name, each in theirs.tensors.items() if name in own and _is_like(own[name], each)}
        copy_all([own[name] for name in fitting], fitting.values())

    def _with_extra_state(self) -> dict[str, nn.Module]:
        modules = self._model.named_modules()
        return {
            self._unwrapped(f"{name}.")[:-1]: each
            for name, each in modules
            if type(each).get_extra_state is not nn.Module.get_extra_state
        }

    def _tensors(self) -> dict[str, torch.Tensor]:
        found = {
            self._unwrapped(f"{path}.{key}".removeprefix(".")): getattr(module, key, None)
            for path, module in self._model.named_modules()
            for key in sorted(module._non_persistent_buffers_set)  # noqa: SLF001
        }
        for place, each in enumerate(self._companions):
            found |= {f"copy {place} {self._unwrapped(name)}": value for name, value in each.state_dict().items()}
        return {name: each for name, each in found.items() if type(each) is torch.Tensor and _is_plain(each)}


def _is_plain(tensor: torch.Tensor) -> bool:
    is_expanded = 0 in tensor.stride() if tensor.layout is torch.strided else True
    return not (is_expanded or tensor.is_meta) and tensor.dtype in DTYPES.values()


def _is_like(own: torch.Tensor, theirs: Any) -> bool:
    return isinstance(theirs, torch.Tensor) and (own.shape, own.dtype) == (theirs.shape, theirs.dtype)
