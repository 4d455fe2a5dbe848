"""DiLoCo's outer optimizer: the common weights, called anchors, and their momentum. Both live on the CPU."""

from collections.abc import Iterator
from typing import Any

import torch

from averaging.collective.replica import Replica
from averaging.tensors.average import write
from averaging.tensors.slots import FLOATS, Kind, Slot, slot_for


class OuterOptimizer:
    def __init__(self, replica: Replica, rate: float, momentum: float, fragments: int) -> None:
        self._replica = replica
        self._rate = rate
        self._momentum = momentum
        self._fragments = fragments
        self._anchors: dict[str, torch.Tensor] = {}
        self._velocities: dict[str, torch.Tensor] = {}
        self._sent: dict[str, torch.Tensor] | None = None  # the parameters as the round began
        self._changes: dict[str, torch.Tensor] = {}  # our own, and after the round their mean

    @property
    def is_in_round(self) -> bool:
        return self._sent is not None

    def anchor_new_parameters(self) -> None:
        for name, parameter in self._replica.named_parameters().items():
            if parameter.requires_grad and name not in self._anchors:
                self._anchors[name] = _wide_copy(parameter)

    def begin_round(self, fragment: int, sent: dict[str, torch.Tensor] | None = None) -> None:
        if sent is None:
            sent = {name: each.detach().to("cpu", copy=True) for name, each in self._fragment(fragment)}
        self._sent = sent
        self._changes = {name: self._anchors[name] - each.cpu() for name, each in sent.items()}

    def end_round(self) -> None:
        self._sent = None
        self._changes = {}

    def slots(self) -> list[Slot]:
        slots = []
        for name, parameter in self._replica.named_parameters().items():
            slot_for(name, parameter, active=parameter.requires_grad)  # refuses what we cannot average
            change = self._changes.get(name)
            label = f"{name}.change"
            slots.append(Slot(label, parameter.shape, _wide(parameter), change, change is not None, Kind.GRADIENT))
        return slots

    def adopt(self, values: dict[str, torch.Tensor]) -> None:
        """Take the mean change of parameters that train only on other peers."""
        for name, parameter in self._replica.named_parameters().items():
            if f"{name}.change" in values:
                self._anchors.setdefault(name, _wide_copy(parameter))
                self._changes[name] = values[f"{name}.change"].clone()

    @torch.no_grad()
    def step(self, *, moves: bool, keeps_progress: bool) -> None:
        parameters = self._replica.named_parameters()
        sent = self._sent or {}
        for name, change in self._changes.items():
            anchor = self._anchors[name]
            if moves:
                # No fused multiply-add, which would round differently on different processors.
                velocity = self._velocities.setdefault(name, torch.zeros_like(anchor))
                velocity.mul_(self._momentum).add_(change)
                anchor.sub_(change.add_(velocity * self._momentum).mul_(self._rate))
            has_progress = keeps_progress and name in sent
            write(
                parameters[name],
                _wide_copy(parameters[name]).sub_(sent[name].cpu()).add_(anchor) if has_progress else anchor,
            )

    def export(self) -> dict[str, Any]:
        return {"anchors": dict(sorted(self._anchors.items())), "velocities": dict(sorted(self._velocities.items()))}

    def export_round(self) -> dict[str, torch.Tensor]:
        return dict(self._sent or {})

    def validate(self, state: dict[str, Any]) -> None:
        expected = {name: (each.shape, _wide(each)) for name, each in self._replica.named_parameters().items()}
        for tensors in (state.get("anchors"), state.get("velocities")):
            if not isinstance(tensors, dict) or not all(
                isinstance(each, torch.Tensor) and (each.shape, each.dtype) == expected.get(name)
                for name, each in tensors.items()
            ):
                raise ValueError("its outer optimizer does not fit this model")

    def install(self, state: dict[str, Any]) -> None:
        self._anchors = {name: _wide_copy(each) for name, each in state["anchors"].items()}
        self._velocities = {name: _wide_copy(each) for name, each in state["velocities"].items()}
        self.end_round()

    def _fragment(self, wanted: int) -> Iterator[tuple[str, torch.Tensor]]:
        """Fragments are runs of parameters with about equal sizes. A parameter goes where its middle falls."""
        parameters = self._replica.named_parameters()
        total = sum(each.numel() for each in parameters.values()) + 1
        start = 0
        for name, parameter in parameters.items():
            if (start + parameter.numel() // 2) * self._fragments // total == wanted and name in self._anchors:
                yield name, parameter
            start += parameter.numel()


def _wide(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.dtype in FLOATS else tensor.dtype


def _wide_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", _wide(tensor), copy=True)
