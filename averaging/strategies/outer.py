"""The outer optimizer: the common weights, called anchors, and their momentum."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from averaging.strategies.base import Payload, StrategyHost
from averaging.strategies.batch import Batch
from averaging.strategies.outer_rules import Step
from averaging.tensors import devices
from averaging.tensors.buffers import empty_on
from averaging.tensors.slots import AVERAGED, rounded_like
from averaging.tensors.snapshot import first_non_finite

Tensors = dict[str, torch.Tensor]

HOST_BLOCK = 1 << 17  # values, so that all the passes of a step run in the processor's cache
DEVICE_BLOCK = 1 << 24  # which only bounds the temporary memory


class OuterOptimizer:
    def __init__(self, host: StrategyHost) -> None:
        self._parameters = host.parameters
        self._device = host.device
        self.anchors: Tensors = {}
        self._velocities: Tensors = {}

    def anchor_new_parameters(self) -> None:
        self._anchor(name for name, parameter in self._parameters().items() if parameter.requires_grad)

    def fragment(self, wanted: int, fragments: int) -> Tensors:
        """Fragments are runs of parameters with about equal sizes. A parameter goes where its middle falls."""
        parameters = self._parameters()
        total = sum(each.numel() for each in parameters.values()) + 1
        start = 0
        chosen = {}
        for name, parameter in parameters.items():
            if (start + parameter.numel() // 2) * fragments // total == wanted and name in self.anchors:
                chosen[name] = parameter
            start += parameter.numel()
        return chosen

    def copies(self, tensors: Tensors) -> Tensors:
        copies = [empty_on(self._device, each.shape, each.dtype) for each in tensors.values()]
        devices.copy_all(copies, tensors.values())
        return dict(zip(tensors, copies, strict=True))

    def changes(self, sent: Tensors, batch: Batch) -> Payload:
        """Offer how far `sent` is from the anchors, with a placeholder for every other parameter."""
        tensors = {
            name: sent[name] if name in sent else torch.empty(parameter.shape, dtype=_wide(parameter), device="meta")
            for name, parameter in self._parameters().items()
        }
        return Payload(tensors, batch=batch, origins={name: self.anchors[name] for name in sent})

    @torch.no_grad()
    def step(self, changes: Tensors, sent: Tensors, step: Step, periods: float) -> None:
        """Take the step, and use `changes` up. A parameter keeps what it has moved since a copy was `sent`."""
        parameters = self._parameters()
        self._anchor(changes)  # some may train only on other peers
        copied = [name for name in changes if name in sent and sent[name] is not parameters[name]]
        now = devices.moved((parameters[name] for name in copied), self._device)

        def new_value(name: str) -> torch.Tensor:
            anchor = self.anchors[name]
            self._descend(name, changes[name].to(self._device), step, periods)
            if name not in sent or sent[name] is parameters[name]:
                return anchor.to(parameters[name].dtype)
            progress = next(now).to(anchor.dtype, copy=True).sub_(sent[name])
            return progress.add_(rounded_like(anchor, sent[name])).to(sent[name].dtype)

        devices.copy_all([parameters[name] for name in changes], map(new_value, changes))

    def restart_from(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._anchor(parameters)
        devices.copy_all([self.anchors[name] for name in parameters], parameters.values())
        self._velocities = {}

    def state_dict(self) -> dict[str, Any]:
        return {"anchors": dict(sorted(self.anchors.items())), "velocities": dict(sorted(self._velocities.items()))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        expected = {name: (each.shape, _wide(each)) for name, each in self._parameters().items()}
        named = [*state["anchors"].items(), *state["velocities"].items()]
        unfit = [name for name, tensor in named if (tensor.shape, tensor.dtype) != expected.get(name)]
        if not unfit and (position := first_non_finite([tensor for _, tensor in named])) is not None:
            unfit = [named[position][0]]
        if unfit:
            raise ValueError(f"its outer optimizer does not fit {unfit[0]}, or holds NaN or infinity there")
        self.anchors = self._here(state["anchors"])
        self._velocities = self._here(state["velocities"])

    def checked_copy(self, sent: Tensors) -> Tensors:
        if any(name not in self.anchors or each.shape != self.anchors[name].shape for name, each in sent.items()):
            raise ValueError("the round that it was in does not fit this model")
        return self._here(sent)

    def _descend(self, name: str, change: torch.Tensor, step: Step, periods: float) -> None:
        anchor = self.anchors[name]
        if step.retreat and name in self._velocities:
            for position, velocity in _in_blocks(anchor, self._velocities[name]):
                position.add_(velocity * step.retreat)
        if step.momentum == 0:
            self._velocities.pop(name, None)
        if not step.momentum:
            anchor.sub_(change.mul_(step.rate))
            return
        if periods > 1:  # momentum would repeat all of a long stretch, so the rest of it is only averaged
            anchor.sub_(change * (1 - 1 / periods))
            change.mul_(1 / periods)
        if name not in self._velocities:
            self._velocities[name] = empty_on(self._device, anchor.shape, anchor.dtype).zero_()
        for position, velocity, part in _in_blocks(anchor, self._velocities[name], change):
            # No fused multiply-add, which would round differently on different processors.
            velocity.mul_(step.momentum).add_(part)
            position.sub_(part.add_(velocity * step.lead).mul_(step.rate))

    def _anchor(self, names: Iterable[str]) -> None:
        if new := [name for name in names if name not in self.anchors]:
            parameters = self._parameters()
            values = [parameters[name] for name in new]
            anchors = [empty_on(self._device, each.shape, _wide(each)) for each in values]
            devices.copy_all(anchors, values)
            self.anchors.update(zip(new, anchors, strict=True))

    def _here(self, tensors: Tensors) -> Tensors:
        values = devices.moved(tensors.values(), self._device)
        return {name: each.contiguous() for name, each in zip(tensors, values, strict=True)}


def _in_blocks(*tensors: torch.Tensor) -> Iterable[tuple[torch.Tensor, ...]]:
    size = HOST_BLOCK if tensors[0].is_cpu else DEVICE_BLOCK
    if tensors[0].numel() <= size:
        return [tensors]
    return zip(*(each.reshape(-1).split(size) for each in tensors), strict=True)


def _wide(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.dtype in AVERAGED else tensor.dtype
