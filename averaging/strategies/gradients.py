"""Gradients on their way into a synchronous step: unscaled, added up, or hidden from the optimizer."""

from collections.abc import Iterable

import torch

from averaging.collective.replica import Replica

# With this attribute, GradScaler leaves unscaling to the optimizer, and calls its step even after an overflow.
_HANDLES_SCALING = "_step_supports_amp_scaling"


class Scaling:
    """Does GradScaler's work inside the step, so that a peer that overflows still takes the swarm's step."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._was_set = getattr(optimizer, _HANDLES_SCALING, False)
        setattr(optimizer, _HANDLES_SCALING, True)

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
        for parameter in parameters if scale is not None else ():
            if parameter.grad is not None and scale is not None:
                parameter.grad.mul_(scale.double().reciprocal().float().to(parameter.grad.device))
        return True


class Hidden:
    """A hook cannot cancel a step, but an optimizer skips every parameter that has no gradient."""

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


class Accumulator:
    """Each gradient times its samples, summed in float32 or wider."""

    def __init__(self, replica: Replica) -> None:
        self.sums: dict[str, torch.Tensor] = {}
        self._replica = replica

    @torch.no_grad()
    def add(self, samples: float) -> bool:
        """Return False, and add nothing, if a gradient is not finite."""
        gradients = {
            name: each.grad for name, each in self._replica.named_parameters().items() if each.grad is not None
        }
        if not all(gradient.isfinite().all() for gradient in gradients.values()):
            return False
        for name, gradient in gradients.items():
            if name not in self.sums:
                self.sums[name] = torch.zeros_like(gradient, dtype=torch.promote_types(gradient.dtype, torch.float32))
            self.sums[name] = self.sums[name].to(gradient.device).add_(gradient, alpha=samples)
        return True

    @torch.no_grad()
    def write_means(self, samples: float) -> None:
        for name, parameter in self._replica.named_parameters().items():
            total = self.sums.get(name)
            parameter.grad = None if total is None else (total / samples).to(parameter)
