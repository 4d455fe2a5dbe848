"""Every peer takes the same step, on the average of all gradients."""

from dataclasses import dataclass
from typing import Any

import torch

from averaging import arguments
from averaging.strategies.base import Outcome, Part, Payload, Strategy
from averaging.strategies.batch import Batch
from averaging.tensors.slots import AVERAGED, slot_for
from averaging.tensors.snapshot import first_non_finite

MOST_SAMPLES = 1e30  # times a gradient, it must fit float32


@dataclass(unsafe_hash=True)
class SyncGradients(Strategy):
    """Each `optimizer.step()` waits for the other peers and applies the mean gradient, weighted by samples.

    :param target_batch_size: add up gradients instead, and step when the swarm has this many samples.
    :param max_grad_norm: clip the averaged gradient to this norm.
    """

    name = "SyncGradients"
    is_synchronous = True

    target_batch_size: float | None = None
    max_grad_norm: float | None = None

    def __post_init__(self) -> None:
        for name in ("target_batch_size", "max_grad_norm"):
            if getattr(self, name) is not None:
                setattr(self, name, arguments.positive(getattr(self, name), name))

    def setup(self) -> None:
        self.load_unsent_state(None)

    def accumulates(self) -> bool:
        return bool(self.target_batch_size)

    def uses(self, in_round: bool) -> list[str]:
        return ["gradients"] * (in_round or self.accumulates())

    def before_step(self, batch: Batch) -> None:
        if self.target_batch_size and batch.samples:
            self._accumulate(batch)

    def is_due(self) -> bool:
        return not self.target_batch_size or self.host.has_gathered(self._gathered.samples, self.target_batch_size)

    @torch.no_grad()
    def contribute(self) -> Payload:
        if not self.target_batch_size:
            return Payload(gradients=True)
        for name, parameter in self.host.parameters().items():
            total = self._sums.get(name)
            parameter.grad = (
                None
                if total is None
                else (total / self._gathered.samples).to(parameter.device, _dtype_of_gradient(parameter))
            )
        return Payload(gradients=True, batch=self._gathered)

    def apply(self, outcome: Outcome) -> None:
        self.load_unsent_state(None)
        if outcome.samples and self.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.host.parameters().values(), self.max_grad_norm)

    def convert(self, settings: Part, state: Part, unsent: Part | None) -> tuple[Part, Part | None]:
        return state, unsent

    def unsent_state(self) -> dict[str, Any]:
        return {"batch": self._gathered.to_dict(), "gradient_sums": dict(self._sums)}

    def load_unsent_state(self, state: dict[str, Any] | None) -> None:
        self._gathered = Batch() if state is None else Batch.from_dict(state["batch"])
        self._sums: dict[str, torch.Tensor] = {} if state is None else dict(state["gradient_sums"])
        parameters = self.host.parameters() if self._sums else {}
        for name, total in self._sums.items():
            if name not in parameters or total.shape != parameters[name].shape or total.dtype not in AVERAGED:
                raise ValueError(f"its sum of gradients for {name} does not fit this model")

    @torch.no_grad()
    def _accumulate(self, batch: Batch) -> None:
        """Add each gradient times its samples, in float32 or wider, unless one is not finite."""
        if batch.samples > MOST_SAMPLES:
            raise ValueError(f"samples is {batch.samples:g}, and target_batch_size can add up at most {MOST_SAMPLES:g}")
        gradients = {name: each.grad for name, each in self.host.parameters().items() if each.grad is not None}
        for name, gradient in gradients.items():
            slot_for(f"{name}.grad", gradient.resolve_conj())  # it raises for one that no round could take
        if first_non_finite(list(gradients.values())) is not None:
            return
        for name, gradient in gradients.items():
            if name not in self._sums:
                self._sums[name] = torch.zeros_like(gradient, dtype=torch.promote_types(gradient.dtype, torch.float32))
            self._sums[name] = self._sums[name].to(gradient.device).add_(gradient, alpha=batch.samples)
        self._gathered += batch


def _dtype_of_gradient(parameter: torch.Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype
