"""How large an outer step is, round by round."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from averaging import arguments
from averaging.strategies.base import Outcome

LEAST_RATE = 0.8
MOST_MOMENTUM = 0.9
WARM_UP_ROUNDS = 3  # as in Nesterov's method. Peers agree at first, and momentum would overshoot.


class Step(NamedTuple):
    """The velocity becomes `momentum` times itself, plus the mean change. The anchor then moves by a sum of both."""

    rate: float  # of the change
    momentum: float | None = None  # with None, the velocity stays as it is and takes no part
    lead: float = 0.0  # of the new velocity
    retreat: float = 0.0  # of the old velocity, backwards


@dataclass(frozen=True)
class Fixed:
    """Nesterov's step, as `torch.optim.SGD` takes it."""

    rate: float
    momentum: float = 0.0

    @classmethod
    def checked(cls, rate: object, momentum: object) -> Self:
        rule = cls(arguments.positive(rate, "outer_lr"), arguments.amount(momentum, "outer_momentum"))
        if rule.momentum >= 1:
            raise ValueError(f"outer_momentum must be below 1, but it is {rule.momentum}")
        return rule

    def step(self, outcome: Outcome, fragment: int) -> Step:
        if not self.momentum:
            return Step(self.rate)
        return Step(self.rate, self.momentum, self.momentum) if outcome.periods else Step(1.0)

    def state_dict(self) -> dict[str, Any]:
        return {"rate": self.rate, "momentum": self.momentum}

    def loaded(self, state: dict[str, Any]) -> Self:
        return self


class _Last(NamedTuple):
    """What a fragment's earlier rounds have left."""

    rounds: int = 0
    samples: float = 0.0
    lead: float = 0.0  # the part of the velocity that the anchor is ahead of the mean by


class Following:
    """Nesterov's step, with a rate and a momentum that follow the round's members.

    The changes of N peers are nearly orthogonal, so their mean is about the root of N shorter than each of them, and
    momentum makes up for that. Only exactly rounded operations are used, so that all peers get the same bits.
    """

    def __init__(self, fragments: int) -> None:
        self._last = [_Last()] * fragments

    def step(self, outcome: Outcome, fragment: int) -> Step:
        last = self._last[fragment]
        step, samples = Step(1.0), 0.0  # if nobody has trained, the momentum has no step to carry on
        if outcome.periods:
            warming_up = last.rounds / (last.rounds + WARM_UP_ROUNDS)
            momentum = min(1 - 1 / (2 * math.sqrt(outcome.peers) - 1), warming_up, MOST_MOMENTUM)
            step, samples = Step(LEAST_RATE + (1 - LEAST_RATE) / outcome.peers, momentum, momentum), outcome.samples
            self._last[fragment] = _Last(last.rounds + 1, samples, step.rate * momentum)
        if not outcome.is_final:
            return step
        # The anchor is where training should go on from, and the mean of the peers' weights is the better model.
        self._last[fragment] = self._last[fragment]._replace(lead=0.0)
        untrained = max(0.0, 1 - samples / last.samples) if last.samples else 0.0
        return Step(1.0, step.momentum, retreat=untrained * last.lead)

    def state_dict(self) -> dict[str, Any]:
        return {"fragments": [list(each) for each in self._last]}

    def loaded(self, state: dict[str, Any]) -> "OuterRule":
        """A run that was saved under a fixed step keeps it."""
        if "rate" in state:
            return Fixed.checked(state["rate"], state["momentum"])
        if len(state["fragments"]) != len(self._last):
            raise ValueError("its outer step is for another number of fragments")
        self._last = [
            _Last(
                arguments.count(rounds, "its rounds", least=0),
                arguments.amount(samples, "its samples"),
                min(1.0, arguments.amount(lead, "its lead")),
            )
            for rounds, samples, lead in state["fragments"]
        ]
        return self


OuterRule = Fixed | Following

ORIGINAL = Fixed(0.7, 0.9)  # as DiLoCo was published
