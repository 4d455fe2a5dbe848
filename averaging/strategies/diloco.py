"""Peers train on their own, and an outer optimizer steps on the mean of their changes."""

from dataclasses import dataclass

from averaging.strategies.anchored import Anchored
from averaging.strategies.outer_rules import ORIGINAL, Fixed, Following, OuterRule
from averaging.strategies.periodic import Period


@dataclass(unsafe_hash=True)
class DiLoCo(Anchored):
    """Now and then, the peers' mean change since the last round drives a Nesterov step on the common weights.

    :param every: the optimizer steps between two rounds of the same parameter, or the time as a `timedelta`.
    :param outer_lr: a fixed outer learning rate. By default, rate and momentum follow each round's members.
    :param outer_momentum: a fixed outer momentum. If only one of the two is given, the other is 0.7 or 0.9.
    :param fragments: split the parameters into this many parts, whose rounds are spread over the period.
    :param delay: train on for this many steps while a round runs. It is at most `every // fragments`.
    :param target_batch_size: in place of `every`, the samples of the whole swarm in one period.
    """

    name = "DiLoCo"

    every: Period | None = None
    outer_lr: float | None = None
    outer_momentum: float | None = None
    fragments: int = 1
    delay: int = 0
    target_batch_size: float | None = None

    def __post_init__(self) -> None:
        self._check_rounds()
        if isinstance(rule := self._outer_rule(), Fixed):
            self.outer_lr, self.outer_momentum = rule.rate, rule.momentum

    def _outer_rule(self) -> OuterRule:
        if self.outer_lr is None and self.outer_momentum is None:
            return Following(self.fragments)
        return Fixed.checked(
            ORIGINAL.rate if self.outer_lr is None else self.outer_lr,
            ORIGINAL.momentum if self.outer_momentum is None else self.outer_momentum,
        )
