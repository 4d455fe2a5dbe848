"""hivemind's two ways to train, as strategies. An epoch ends when the swarm has `target_batch_size` samples."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from averaging import arguments
from averaging.compat.optimizer.accumulator import Accumulator, Gradients
from averaging.strategies import Batch, Outcome, Payload, Strategy


class Epochs(Strategy):
    def __init__(self, target_batch_size: float, average_state_every: int, epoch: int) -> None:
        self.target_batch_size = target_batch_size
        self.average_state_every = average_state_every
        self._first_epoch = epoch

    def setup(self) -> None:
        self.epoch = self._first_epoch
        self.samples = 0.0  # that this peer has for the next epoch

    def apply(self, outcome: Outcome) -> None:
        self.epoch += bool(outcome.samples)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch = arguments.count(state["epoch"], "its epoch", least=0)

    @property
    def _averages_state(self) -> bool:
        return (self.epoch + 1) % self.average_state_every == 0


class AveragedGradients(Epochs):
    """Parameters and statistics stay the same on all peers by themselves, so only the extra tensors need averaging.

    :param master_of: gives the optimizer's tensor for a parameter of the model.
    :param on_taken: called once the round has its gradients, and `on_averaged` once it has the mean.
    """

    name = "Optimizer"
    is_synchronous = True

    def __init__(
        self,
        target_batch_size: float,
        average_state_every: int,
        epoch: int,
        accumulator: Accumulator,
        master_of: Callable[[torch.Tensor], torch.Tensor],
        on_taken: Callable[[], None],
        on_averaged: Callable[[], None],
    ) -> None:
        super().__init__(target_batch_size, average_state_every, epoch)
        self._accumulator = accumulator
        self._master_of = master_of
        self._on_taken = on_taken
        self._on_averaged = on_averaged

    def setup(self) -> None:
        super().setup()
        self._taken: tuple[Gradients, float] | None = None  # until a round has applied them
        self._has_means = False

    def accumulates(self) -> bool:
        return True

    def is_due(self) -> bool:
        self.samples = self._accumulator.local_samples_accumulated
        return self._taken is not None or self.host.has_gathered(self.samples, self.target_batch_size)

    def contribute(self) -> Payload:
        if self._taken is None:
            self._taken = self._accumulator.take()
        gradients, samples = self._taken
        for parameter in self._accumulator.parameters:
            master = self._master_of(parameter)
            master.grad = gradients[parameter].to(master) if parameter in gradients else None
        if samples:
            self._on_taken()
        return Payload(gradients=True, batch=Batch(samples), buffers_are_due=self._averages_state)

    def apply(self, outcome: Outcome) -> None:
        super().apply(outcome)
        had_samples = self._taken and self._taken[1]
        self._taken = None
        self._has_means = True
        self.samples = 0.0
        if had_samples:
            self._on_averaged()

    def abort(self) -> None:
        self._clear_gradients()

    def after_step(self) -> None:
        if self._has_means:
            self._clear_gradients()

    def load_unsent_state(self, state: dict[str, Any] | None) -> None:
        self._taken = None
        self._accumulator.is_void = True

    def _clear_gradients(self) -> None:
        self._has_means = False
        for master in self.host.parameters().values():
            master.grad = None


class LocalUpdates(Epochs):
    """:param on_epoch: called as each one ends."""

    name = "Optimizer with use_local_updates"

    def __init__(
        self,
        target_batch_size: float,
        average_state_every: int,
        epoch: int,
        statistics: Sequence[str],
        is_delayed: bool,
        on_epoch: Callable[[], None],
    ) -> None:
        super().__init__(target_batch_size, average_state_every, epoch)
        self.average_opt_statistics = statistics
        self._is_delayed = is_delayed
        self._on_epoch = on_epoch

    def setup(self) -> None:
        super().setup()
        self._sent = 0.0

    def delays(self) -> tuple[int, float]:
        return 0, math.inf if self._is_delayed else 0

    def before_step(self, batch: Batch) -> None:
        self.samples += batch.samples

    def is_due(self) -> bool:
        return self.host.has_gathered(self.samples, self.target_batch_size)

    def contribute(self) -> Payload:
        self._sent = self.samples
        self.samples = 0.0
        if not self._averages_state:
            return Payload(buffers_are_due=False)
        return Payload(parameters=True, statistics=self.average_opt_statistics)

    def apply(self, outcome: Outcome) -> None:
        super().apply(outcome)
        if outcome.samples:
            self._on_epoch()

    def abort(self) -> None:
        self.samples += self._sent

    def load_unsent_state(self, state: dict[str, Any] | None) -> None:
        self.samples = 0.0
