"""Peers train on their own, and an outer optimizer steps on the mean of their changes."""

from dataclasses import dataclass

from averaging import arguments
from averaging.strategies.anchored import Anchored
from averaging.strategies.outer import OuterOptimizer
from averaging.strategies.periodic import Period


@dataclass(unsafe_hash=True)
class DiLoCo(Anchored):
    """Now and then, the peers' mean change since the last round drives a Nesterov step on the common weights.

    :param every: the optimizer steps between two rounds of the same parameter, or the time as a `timedelta`.
    :param outer_lr: the outer learning rate.
    :param outer_momentum: the outer momentum.
    :param fragments: split the parameters into this many parts, whose rounds are spread over the period.
    :param delay: train on for this many steps while a round runs. It is at most `every // fragments`.
    :param target_batch_size: in place of `every`, the samples of the whole swarm in one period.
    """

    name = "DiLoCo"

    every: Period | None = None
    outer_lr: float = 0.7
    outer_momentum: float = 0.9
    fragments: int = 1
    delay: int = 0
    target_batch_size: float | None = None

    def __post_init__(self) -> None:
        self._check_rounds()
        self.outer_momentum = arguments.amount(self.outer_momentum, "outer_momentum")
        if self.outer_momentum >= 1:
            raise ValueError(f"outer_momentum must be below 1, but it is {self.outer_momentum}")

    def _outer_optimizer(self) -> OuterOptimizer:
        return OuterOptimizer(self.host, self.outer_lr, self.outer_momentum)
