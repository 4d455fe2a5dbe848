"""Loss scaling for gradients that add up over many batches."""

from typing import Any

import torch


class GradScaler(torch.amp.GradScaler):
    """Use it as torch's, with an `Optimizer` that has `reuse_grad_buffers=True`. It suits any other `Optimizer` too.

    The gradients stay scaled until the epoch ends, and the scale changes only then, or after an overflow.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._verdict: bool | None = None  # whether the gradients were finite, once the scale may change

    def unscale_(self, optimizer: torch.optim.Optimizer) -> bool:  # type: ignore[override]
        """Do nothing, because the optimizer unscales the gradients when it uses them."""
        return False

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> bool:
        """Call the optimizer's `step`."""
        if not hasattr(optimizer, "local_epoch"):
            raise TypeError(f"This scaler is for averaging.Optimizer. Use torch's with a {type(optimizer).__name__}.")
        optimizer.step(*args, **kwargs, grad_scaler=self)  # type: ignore[call-overload]
        return False

    def update(self, new_scale: float | torch.Tensor | None = None) -> bool:  # type: ignore[override]
        """Adjust the scale if the last step used the gradients or overflowed, and return whether it did."""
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


def report(scaler: GradScaler | None, *, is_finite: bool) -> None:
    if scaler is not None:
        scaler._verdict = is_finite  # noqa: SLF001
