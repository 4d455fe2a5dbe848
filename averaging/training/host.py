"""The `StrategyHost` that `attach` gives a strategy."""

from typing import Any

import torch

from averaging.replica.replica import Replica
from averaging.training.historian import Historian


class AttachedHost:
    def __init__(self, replica: Replica, historian: Historian) -> None:
        self._replica = replica
        self._historian = historian

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._replica.optimizer

    @property
    def scheduler(self) -> Any:
        schedulers = self._replica.schedule.schedulers
        return schedulers if len(schedulers) > 1 else next(iter(schedulers), None)

    @property
    def device(self) -> torch.device:
        return self._replica.device

    @property
    def rounds(self) -> int:
        return self._historian.view.progress.position.rounds

    @property
    def steps_since_round(self) -> int:
        return self._historian.view.progress.steps_since_round

    @property
    def is_flushing(self) -> bool:
        return self._historian.view.status.is_flushing

    def parameters(self) -> dict[str, torch.Tensor]:
        return self._replica.named_parameters()

    def has_trained_for(self, seconds: float) -> bool:
        return self._historian.ask(lambda history: history.pace.has_trained_for(seconds))

    def has_gathered(self, samples: float, target: float) -> bool:
        return self._historian.ask(lambda history: history.pace.has_gathered(float(samples), target))
