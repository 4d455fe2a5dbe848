"""The gradients that a peer has gathered towards the next epoch. Scripts know it as `grad_averager`."""

from collections.abc import Sequence

import torch

from averaging.codecs.base import wide
from averaging.tensors.snapshot import first_non_finite

Gradients = dict[torch.Tensor, torch.Tensor]  # by parameter


class Accumulator:
    """:ivar is_void: the weights that they were computed on have been replaced."""

    def __init__(self, parameters: Sequence[torch.Tensor], reuse_grad_buffers: bool) -> None:
        self.parameters = parameters
        self.reuse_grad_buffers = reuse_grad_buffers
        self.local_samples_accumulated = 0.0
        self.local_times_accumulated = 0
        self.is_void = False
        self._sums: Gradients = {}
        self._scale = 1.0  # of the loss, while the sums lie in `.grad`

    @torch.no_grad()
    def add(self, batch_size: float, scale: float) -> bool:
        """Count the batch whose gradients the parameters hold, times `scale`. Return whether they were finite."""
        gradients = self._own_gradients()
        if first_non_finite(list(gradients.values())) is not None:
            if self.reuse_grad_buffers:
                self.reset_accumulated_grads_()
            return False
        if not self.reuse_grad_buffers:
            for parameter, gradient in gradients.items():
                if parameter not in self._sums:
                    self._sums[parameter] = torch.zeros_like(gradient, dtype=wide(gradient.dtype))
                self._sums[parameter].add_(gradient, alpha=batch_size / scale)
        self._scale = scale
        self.local_samples_accumulated += batch_size
        self.local_times_accumulated += 1
        return True

    @torch.no_grad()
    def take(self) -> tuple[Gradients, float]:
        """Return the mean gradients and their samples, and start afresh."""
        samples = self.local_samples_accumulated
        if self.is_void or not samples:
            return {}, 0.0
        if self.reuse_grad_buffers:
            divisor = self._scale * self.local_times_accumulated
            means = {key: each.to(wide(each.dtype)).div_(divisor) for key, each in self._own_gradients().items()}
        else:
            means = {key: each.div_(samples) for key, each in self._sums.items()}
        self.reset_accumulated_grads_()
        return means, samples

    def reset_accumulated_grads_(self) -> None:
        self._sums = {}
        self.local_samples_accumulated = 0.0
        self.local_times_accumulated = 0
        self.is_void = False
        if self.reuse_grad_buffers:
            for parameter in self.parameters:
                parameter.grad = None

    def _own_gradients(self) -> Gradients:
        return {each: each.grad for each in self.parameters if each.grad is not None}
