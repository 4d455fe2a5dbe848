"""Gradients on their way into a synchronous step: unscaled, or hidden from the optimizer."""

import inspect
from collections.abc import Iterable

import torch

# With this attribute, GradScaler leaves unscaling to the optimizer, and calls its step even after an overflow.
_HANDLES_SCALING = "_step_supports_amp_scaling"


class _OnlyForGradScaler:
    """Lightning reads the attribute too, and would leave the gradients scaled for its hooks and its clipping."""

    def __bool__(self) -> bool:
        frame = inspect.currentframe()
        return bool(frame and frame.f_back and isinstance(frame.f_back.f_locals.get("self"), torch.amp.GradScaler))


class Scaling:
    """Does GradScaler's work inside the step, so that a peer that overflows still takes the swarm's step."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._was_set = getattr(optimizer, _HANDLES_SCALING, False)
        if not self._was_set:
            setattr(optimizer, _HANDLES_SCALING, _OnlyForGradScaler())

    def close(self) -> None:
        if not self._was_set:
            vars(self._optimizer).pop(_HANDLES_SCALING, None)

    @torch.no_grad()
    def unscale(self, parameters: Iterable[torch.Tensor]) -> bool:
        """Return whether the gradients are usable."""
        attributes = vars(self._optimizer)
        scale = attributes.get("grad_scale")
        found_inf = attributes.get("found_inf")
        if found_inf is None:
            return True
        attributes.update(grad_scale=None, found_inf=None)
        if found_inf.item():
            return False
        if scale is not None:
            factor = 1 / scale.item()
            for gradient in (each.grad for each in parameters if each.grad is not None):
                gradient.mul_(factor)
        return True


class Hidden:
    """Gradients that are set aside for the length of a step."""

    def __init__(self) -> None:
        self._gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []

    def hide(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            self._gradients.append((parameter, parameter.grad))
            parameter.grad = None

    def restore(self) -> None:
        while self._gradients:
            parameter, gradient = self._gradients.pop()
            parameter.grad = gradient

    def forget(self) -> None:
        self._gradients.clear()
