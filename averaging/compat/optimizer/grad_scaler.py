"""Loss scaling for gradients that add up over many batches."""

from typing import Any

import torch


class GradScaler(torch.amp.GradScaler):
    """For an `Optimizer` with `reuse_grad_buffers=True`, where the scale may change only as an epoch ends.

    It suits any other `Optimizer` too. After an overflow, the scale falls at once.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._verdict: bool | None = None  # whether the gradients were finite, once the scale may change
        self._is_unscaled = False

    def unscale_(self, optimizer: torch.optim.Optimizer) -> bool:  # type: ignore[override]
        """Unscale the gradients, and return True. Those in reused buffers stay scaled, so do not clip them."""
        if self._is_unscaled or getattr(getattr(optimizer, "grad_averager", None), "reuse_grad_buffers", False):
            return False
        scale = self.get_scale()
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            if parameter.grad is not None:
                parameter.grad.div_(scale)
        self._is_unscaled = True
        return True

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> bool:
        """Call the optimizer's `step`."""
        if not hasattr(optimizer, "local_epoch"):
            raise TypeError(f"This scaler is for averaging.Optimizer. Use torch's with a {type(optimizer).__name__}.")
        optimizer.step(*args, **kwargs, grad_scaler=self)  # type: ignore[call-overload]
        return False

    def update(self, new_scale: float | torch.Tensor | None = None) -> bool:  # type: ignore[override]
        """Adjust the scale if the last step used the gradients or overflowed, and return whether it did."""
        self._is_unscaled = False
        was_finite, self._verdict = self._verdict, None
        if was_finite is None or not self.is_enabled():
            return False
        # torch keeps the count of good steps. It learns how this one went from a gradient.
        assert self._scale is not None
        probe = torch.zeros_like(self._scale, requires_grad=True)
        probe.grad = torch.full_like(probe, 0.0 if was_finite else torch.inf)
        super().unscale_(torch.optim.SGD([probe]))
        super().update(new_scale)
        return True


def scale_of_gradients(scaler: GradScaler | None) -> float:
    return 1.0 if scaler is None or scaler._is_unscaled else scaler.get_scale()  # noqa: SLF001


def report(scaler: GradScaler | None, *, is_finite: bool) -> None:
    if scaler is not None:
        scaler._verdict = is_finite  # noqa: SLF001
