"""Gradients on their way into a synchronous step: unscaled, or hidden from the optimizer."""

import contextlib
import inspect
from collections.abc import Iterable, Sequence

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

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers
        self._marked = [each for each in optimizers if not getattr(each, _HANDLES_SCALING, False)]
        for optimizer in self._marked:
            setattr(optimizer, _HANDLES_SCALING, _OnlyForGradScaler())

    def close(self) -> None:
        for optimizer in self._marked:
            vars(optimizer).pop(_HANDLES_SCALING, None)

    def forget(self) -> None:
        """The step has raised. GradScaler removes these only after one that returns, and trips over them."""
        for optimizer in self._optimizers:
            vars(optimizer).pop("grad_scale", None)
            vars(optimizer).pop("found_inf", None)

    @torch.no_grad()
    def unscale(self) -> bool:
        """Return whether the gradients are usable. One optimizer's step is under way, and it stands for all."""
        stepping = next((each for each in self._optimizers if vars(each).get("found_inf") is not None), None)
        if stepping is None:
            return True
        attributes = vars(stepping)
        scale = attributes.get("grad_scale")
        found_inf = attributes["found_inf"]
        attributes.update(grad_scale=None, found_inf=None)
        are_finite = [_unscale_early(each) for each in self._optimizers if each is not stepping]
        if found_inf or not all(are_finite):
            return False
        if scale is not None:
            factor = 1 / scale.item()
            for parameter in (each for group in stepping.param_groups for each in group["params"]):
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
        return True


def _unscale_early(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether its gradients are finite. Only the scaler knows whether the loop has unscaled them already."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), torch.amp.GradScaler):
        frame = frame.f_back
    if frame is None:
        raise RuntimeError("Several optimizers can be attached together only under torch's own GradScaler.")
    scaler = frame.f_locals["self"]
    with contextlib.suppress(RuntimeError):
        scaler.unscale_(optimizer)
    return not any(scaler._found_inf_per_device(optimizer).values())  # noqa: SLF001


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
