"""Peers train on their own, and the mean of their changes moves the common weights."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from averaging import arguments
from averaging.limits import USUAL_PERIODS
from averaging.strategies.base import Outcome, Part, Payload
from averaging.strategies.batch import Batch
from averaging.strategies.outer import OuterOptimizer
from averaging.strategies.outer_rules import OuterRule
from averaging.strategies.periodic import Periodic


class Anchored(Periodic):
    work_on = "host"

    fragments: int
    delay: int

    def _check_rounds(self) -> None:
        self._check_period()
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
    def _outer_rule(self) -> OuterRule: ...

    def setup(self) -> None:
        self._outer = OuterOptimizer(self.host)
        self._rule = self._outer_rule()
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
        is_void = self._sent_batch.steps and not self._sent_batch.samples
        values = {name: self._outer.anchors[name] for name in self._sent} if is_void else self._sent
        return self._outer.changes(values, self._sent_batch)

    def rebase(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._outer.restart_from(parameters)
        self._was_rebased = True

    def apply(self, outcome: Outcome) -> None:
        if (periods := 1 + (outcome.periods - 1) / self.fragments) > USUAL_PERIODS:
            self._overdue = [periods] * self.fragments
        periods = self._overdue.pop() if self._overdue else min(1.0, outcome.periods)
        if not outcome.samples:  # the mean holds only what earlier rounds have rounded away
            periods = 0.0
        if not self._was_rebased:
            step = self._rule.step(dataclasses.replace(outcome, periods=periods), self._fragment)
            self._outer.step(outcome.means, {} if outcome.is_excluded else self._sent, step, periods)
        self._was_rebased = False
        self._fragment = (self._fragment + 1) % self.fragments
        self._sent = {}
        self._sent_batch = Batch()

    def abort(self) -> None:
        self._sent = {}

    def state_dict(self) -> dict[str, Any]:
        counters = {"fragment": self._fragment, "overdue": list(self._overdue), "outer_step": self._rule.state_dict()}
        return counters | self._outer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._fragment = arguments.count(state["fragment"], "its fragment", least=0) % self.fragments
        self._overdue = [max(1.0, arguments.amount(each, "its periods")) for each in state.get("overdue", ())]
        self._outer.load_state_dict(state)
        self._rule = self._outer_rule().loaded(state["outer_step"])

    def convert(self, settings: Part, state: Part, unsent: Part | None) -> tuple[Part, Part | None]:
        own, step = self.settings(), state["outer_step"]
        if any(settings.get(name) != own.get(name) for name in ("outer_lr", "outer_momentum")):
            state = state | {"outer_step": self._rule.state_dict()}
        elif settings["fragments"] != self.fragments and "fragments" in step:
            state = state | {"outer_step": {"fragments": step["fragments"][:1] * self.fragments}}
        if settings["fragments"] != self.fragments:
            state = state | {"fragment": 0, "overdue": []}
            if unsent:  # its changes are still in the parameters
                batches = [unsent["batches"][0], *[unsent["batches"][1]] * self.fragments]
                unsent = {"batches": batches, "sent": {}}
        return state, unsent

    def common_parameters(self) -> dict[str, torch.Tensor]:
        return self._outer.anchors

    def steady_tensors(self) -> list[torch.Tensor]:
        """Return those that every member holds alike, and that only `rebase` and `apply` write to."""
        return [each for tensors in self._outer.state_dict().values() for each in tensors.values()]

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
