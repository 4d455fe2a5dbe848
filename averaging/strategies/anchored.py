"""Peers train on their own, and the mean of their changes moves the common weights."""

import abc
from collections.abc import Mapping
from typing import Any

import torch

from averaging import arguments
from averaging.limits import USUAL_PERIODS
from averaging.strategies.base import Outcome, Payload
from averaging.strategies.batch import Batch
from averaging.strategies.outer import OuterOptimizer
from averaging.strategies.periodic import Periodic


class Anchored(Periodic):
    work_on = "host"

    outer_lr: float
    fragments: int
    delay: int

    def _check_rounds(self) -> None:
        self._check_period()
        self.outer_lr = arguments.positive(self.outer_lr, "outer_lr")
        self.fragments = arguments.count(self.fragments, "fragments")
        self.delay = arguments.count(self.delay, "delay", least=0)
        if not isinstance(self.every, int):
            return
        if self.fragments > self.every:
            raise ValueError(f"fragments ({self.fragments}) must not exceed every ({self.every})")
        if self.delay > self.every // self.fragments:
            raise ValueError(
                f"delay ({self.delay}) must not exceed every // fragments ({self.every // self.fragments}), "
                "because a round must end before the next begins"
            )

    @abc.abstractmethod
    def _outer_optimizer(self) -> OuterOptimizer: ...

    def setup(self) -> None:
        self._outer = self._outer_optimizer()
        self._fragment = 0
        self._was_rebased = False  # by the round that is being applied
        self._overdue: list[float] = []  # the periods of work in each of the next rounds, after an outage
        self._sent: dict[str, torch.Tensor] = {}  # the parameters as the running round began
        self._sent_batch = Batch()  # in that round, or in one that failed
        self._unsent = [Batch()] * self.fragments  # since each fragment's last round began

    def interval(self) -> int:
        return steps_before(self._fragment, self.every, self.fragments) if isinstance(self.every, int) else 1

    def is_due(self) -> bool:
        return self._is_period_over(min(each.samples for each in self._unsent), self.fragments)

    def delays(self) -> tuple[int, float]:
        # A slow peer that waited out its own steps would miss the next round.
        return 0 if self.steps_at_own_pace() else self.delay, self.delay

    def final_rounds(self) -> int:
        return self.fragments

    def uses(self, in_round: bool) -> list[str]:
        return ["parameters"] * in_round  # a new one is anchored before it has moved

    def before_step(self, batch: Batch) -> None:
        self._outer.anchor_new_parameters()
        self._unsent = [each + batch for each in self._unsent]

    def contribute(self) -> Payload:
        if not self._sent:  # otherwise a checkpoint held this round, and it starts again as it was
            self._outer.anchor_new_parameters()
            fragment = self._outer.fragment(self._fragment, self.fragments)
            self._sent = self._outer.copies(fragment) if self.delay else fragment  # which training then waits for
            self._sent_batch += self._unsent[self._fragment]
            self._unsent[self._fragment] = Batch()
        return self._outer.changes(self._sent, self._sent_batch)

    def rebase(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._outer.restart_from(parameters)
        self._was_rebased = True

    def apply(self, outcome: Outcome) -> None:
        # A codec of the method's own has residuals to deliver even in a round with no samples.
        moves = bool(outcome.samples or self.codec())
        if (periods := 1 + (outcome.periods - 1) / self.fragments) > USUAL_PERIODS:
            self._overdue = [periods] * self.fragments
        periods = self._overdue.pop() if self._overdue else min(1.0, outcome.periods)
        if not self._was_rebased:
            self._outer.step(outcome.means, {} if outcome.is_excluded else self._sent, moves=moves, periods=periods)
        self._was_rebased = False
        self._fragment = (self._fragment + 1) % self.fragments
        self._sent = {}
        self._sent_batch = Batch()

    def abort(self) -> None:
        self._sent = {}

    def state_dict(self) -> dict[str, Any]:
        return {"fragment": self._fragment, "overdue": list(self._overdue), **self._outer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._fragment = arguments.count(state["fragment"], "its fragment", least=0) % self.fragments
        self._overdue = [max(1.0, arguments.amount(each, "its periods")) for each in state.get("overdue", ())]
        self._outer.load_state_dict(state)

    def common_parameters(self) -> dict[str, torch.Tensor]:
        return self._outer.anchors

    def take_late_work(self, batch: Batch) -> bool:
        self._unsent = [each + batch for each in self._unsent]
        return True

    def unsent_state(self) -> dict[str, Any]:
        return {"batches": [each.to_dict() for each in [self._sent_batch, *self._unsent]], "sent": dict(self._sent)}

    def load_unsent_state(self, state: dict[str, Any] | None) -> None:
        batches = [Batch()] * (1 + self.fragments) if state is None else list(map(Batch.from_dict, state["batches"]))
        if len(batches) != 1 + self.fragments:
            raise ValueError("it counts samples for another number of fragments")
        self._sent_batch, *self._unsent = batches
        self._sent = {} if state is None else self._outer.checked_copy(state["sent"])


def steps_before(fragment: int, every: int, fragments: int) -> int:
    """The fragments' rounds are spread evenly over the period."""
    return (fragment + 1) * every // fragments - fragment * every // fragments
