"""The `StrategyHost` that `attach` gives a strategy."""

from typing import Any

import torch

from averaging.protocol.run.history import History
from averaging.replica.replica import Replica
from averaging.training.historian import Controller


class AttachedHost:
    def __init__(self, replica: Replica, history: History, controller: Controller) -> None:
        self._replica = replica
        self._history = history
        self._controller = controller

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._replica.optimizer

    @property
    def scheduler(self) -> Any:
        return self._replica.scheduler

    @property
    def device(self) -> torch.device:
        return self._replica.device

    @property
    def rounds(self) -> int:
        return self._history.progress.position.rounds

    @property
    def steps_since_round(self) -> int:
        return self._history.progress.steps_since_round

    @property
    def is_flushing(self) -> bool:
        return self._history.is_flushing

    def parameters(self) -> dict[str, torch.Tensor]:
        return self._replica.named_parameters()

    def has_trained_for(self, seconds: float) -> bool:
        with self._controller.history() as history:
            return history.has_trained_for(seconds)

    def has_gathered(self, samples: float, target: float) -> bool:
        with self._controller.history() as history:
            return history.has_gathered(float(samples), target)
