"""A strategy whose rounds come before the optimizer's step, so that every peer takes the same one."""

import logging
from typing import Any

import torch

from averaging.protocol.positions import RoundRecord
from averaging.strategies import Batch, Outcome, Strategy, StrategyHost
from averaging.strategies.schedule import set_option
from averaging.training.gradients import Hidden, Scaling
from averaging.training.replica import Replica
from averaging.training.worker import RoundTensors, Worker

logger = logging.getLogger(__name__)


class SynchronousWorker(Worker):
    def __init__(self, replica: Replica, strategy: Strategy, host: StrategyHost) -> None:
        if isinstance(replica.optimizer, torch.optim.LBFGS):
            raise TypeError(f"LBFGS evaluates the loss several times a step, which {strategy.name} cannot follow")
        super().__init__(replica, strategy, host)
        self.is_stepping = False  # a round has brought samples for this step
        self._scaling = Scaling(replica.optimizer)
        self._hidden = Hidden()
        self._idle_groups: list[dict[str, Any]] = []
        self._own_rates: tuple[float, ...] = ()
        self._has_warned = False

    def close(self) -> None:
        self._scaling.close()

    def begin_step(self, batch: Batch, *, is_local: bool) -> None:
        self._hidden.forget()
        self.is_stepping = False
        is_usable = self._scaling.unscale(self.replica.parameters())
        if is_local:
            self.is_stepping = is_usable
            return
        self.restart(Batch())  # the gradients of earlier batches are gone
        super().begin_step(batch if is_usable else Batch(), is_local=False)

    def let_optimizer_step(self) -> None:
        if not self.is_stepping:
            self._hidden.hide(self.replica.parameters())
            self._idle_groups = [dict(group) for group in self.replica.optimizer.param_groups]

    def cancel_step(self) -> None:
        self._hidden.restore()

    def end_step(self, *, is_local: bool) -> bool:
        self._write_rates(self._own_rates)
        self._own_rates = ()
        # Some optimizers count steps in their groups, even those that had no gradient.
        for group, before in zip(self.replica.optimizer.param_groups, self._idle_groups, strict=False):
            if "step" in group:
                group["step"] = before.get("step", 0)
        self._idle_groups = []
        self._hidden.restore()
        return not is_local and super().end_step(is_local=False) and self.is_stepping

    def contribute(self) -> tuple[RoundTensors, Batch]:
        tensors, batch = super().contribute()
        if not batch.samples:  # so whatever gradients there are do not belong to this step
            self._hidden.hide(self.replica.parameters())
        return tensors, batch

    def learning_rates(self) -> tuple[float, ...]:
        return tuple(abs(float(group.get("lr") or 0)) for group in self.replica.optimizer.param_groups)

    def apply(self, outcome: Outcome) -> None:
        super().apply(outcome)
        self.is_stepping = bool(outcome.samples)

    def begin_idle_step(self) -> None:
        self.begin_step(Batch(), is_local=False)

    def end_idle_step(self) -> bool:
        if self.is_stepping:
            self.replica.optimizer.step()
            self.replica.note_step()
        has_stepped = self.end_step(is_local=False)
        self.is_stepping = False  # a replay may be part of a step of the user's, which has yet to get its round
        return has_stepped

    def adopt_rates(self, record: RoundRecord, me: str) -> None:
        """For the length of this step, use the learning rates of the member that has been in the run the longest."""
        standings = record.standings
        senior = max(standings, key=lambda peer: (not standings[peer].is_flushing, standings[peer].seniority, peer))
        theirs = standings[senior].learning_rates
        own = self.learning_rates()
        if not self.is_stepping or theirs == own or len(theirs) != len(own):
            return
        if not (self._has_warned or standings[me].is_flushing):
            self._has_warned = True
            logger.warning("This peer's learning rate is %s, but it steps with the swarm's, %s", own[0], theirs[0])
        self._own_rates = own
        self._write_rates(theirs)

    def _write_rates(self, rates: tuple[float, ...]) -> None:
        for group, rate in zip(self.replica.optimizer.param_groups, rates, strict=False):
            if group.get("lr") is not None:
                set_option(group, "lr", rate)
