"""DiLoCo's outer optimizer: the common weights, called anchors, and their momentum. Both live on the CPU."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from averaging.tensors.average import write
from averaging.tensors.slots import AVERAGED
from averaging.tensors.snapshot import is_finite

Tensors = dict[str, torch.Tensor]


class OuterOptimizer:
    def __init__(self, parameters: Callable[[], Tensors], rate: float, momentum: float) -> None:
        self._parameters = parameters
        self._rate = rate
        self._momentum = momentum
        self._anchors: Tensors = {}
        self._velocities: Tensors = {}

    def anchor_new_parameters(self) -> None:
        for name, parameter in self._parameters().items():
            if parameter.requires_grad and name not in self._anchors:
                self._anchors[name] = _wide_copy(parameter)

    def copy_of_fragment(self, wanted: int, fragments: int) -> Tensors:
        """Fragments are runs of parameters with about equal sizes. A parameter goes where its middle falls."""
        parameters = self._parameters()
        total = sum(each.numel() for each in parameters.values()) + 1
        start = 0
        copies = {}
        for name, parameter in parameters.items():
            if (start + parameter.numel() // 2) * fragments // total == wanted and name in self._anchors:
                copies[name] = parameter.detach().to("cpu", copy=True)
            start += parameter.numel()
        return copies

    def changes(self, sent: Tensors) -> Tensors:
        """Return how far `sent` is from the anchors, with a placeholder for every other parameter."""
        return {
            name: _rounded(self._anchors[name], parameter) - sent[name]
            if name in sent
            else torch.empty(parameter.shape, dtype=_wide(parameter), device="meta")
            for name, parameter in self._parameters().items()
        }

    @torch.no_grad()
    def step(self, changes: Tensors) -> None:
        """Take a Nesterov step, and use `changes` up."""
        parameters = self._parameters()
        for name, change in changes.items():
            anchor = self._anchor_of(name, parameters[name])
            if name not in self._velocities:
                self._velocities[name] = torch.zeros_like(anchor)
            # No fused multiply-add, which would round differently on different processors.
            velocity = self._velocities[name].mul_(self._momentum).add_(change)
            anchor.sub_(change.add_(velocity * self._momentum).mul_(self._rate))

    @torch.no_grad()
    def move_parameters(self, names: Iterable[str], sent: Tensors) -> None:
        """Put them on their anchors, plus what they have moved since they were `sent`."""
        parameters = self._parameters()
        for name in names:
            parameter = parameters[name]
            anchor = _rounded(self._anchor_of(name, parameter), parameter)
            write(parameter, _wide_copy(parameter).sub_(sent[name]).add_(anchor) if name in sent else anchor)

    def state_dict(self) -> dict[str, Any]:
        return {"anchors": dict(sorted(self._anchors.items())), "velocities": dict(sorted(self._velocities.items()))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        expected = {name: (each.shape, _wide(each)) for name, each in self._parameters().items()}
        for name, tensor in [*state["anchors"].items(), *state["velocities"].items()]:
            if (tensor.shape, tensor.dtype) != expected.get(name) or not is_finite(tensor):
                raise ValueError(f"its outer optimizer does not fit {name}, or holds NaN or infinity there")
        self._anchors = {name: each.cpu() for name, each in state["anchors"].items()}
        self._velocities = {name: each.cpu() for name, each in state["velocities"].items()}

    def checked_copy(self, sent: Tensors) -> Tensors:
        if any(name not in self._anchors or each.shape != self._anchors[name].shape for name, each in sent.items()):
            raise ValueError("the round that it was in does not fit this model")
        return {name: each.cpu() for name, each in sent.items()}

    def _anchor_of(self, name: str, parameter: torch.Tensor) -> torch.Tensor:
        if name not in self._anchors:  # it trains only on other peers
            self._anchors[name] = _wide_copy(parameter)
        return self._anchors[name]


def _wide(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.dtype in AVERAGED else tensor.dtype


def _rounded(anchor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """Return where training starts from. Were that rounding counted as a change, it would undo all small ones."""
    return anchor.to(parameter.dtype).to(anchor.dtype)


def _wide_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", _wide(tensor), copy=True)
