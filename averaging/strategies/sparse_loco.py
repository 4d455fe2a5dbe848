"""Peers train on their own, and send only the largest of their changes, at two bits each."""

from dataclasses import dataclass

from averaging import arguments
from averaging.codecs.base import Codec
from averaging.codecs.sparse import BLOCK, TopK
from averaging.strategies.anchored import Anchored
from averaging.strategies.outer_rules import Fixed
from averaging.strategies.periodic import Period


@dataclass(unsafe_hash=True)
class SparseLoCo(Anchored):
    """As `DiLoCo`, but with top-k changes. What is not sent stays in a residual, which takes the place of momentum.

    :param every: the optimizer steps between two rounds of the same parameter, or the time as a `timedelta`.
    :param density: the part of each block of 4,096 values that is sent.
    :param error_decay: the part of the residual that goes on into the next round.
    :param outer_lr: how far the common weights move, as a multiple of the mean change.
    :param fragments: split the parameters into this many parts, whose rounds are spread over the period.
    :param delay: train on for this many steps while a round runs. It is at most `every // fragments`.
    :param target_batch_size: in place of `every`, the samples of the whole swarm in one period.
    """

    name = "SparseLoCo"

    every: Period | None = None
    density: float = 0.1
    error_decay: float = 0.95
    outer_lr: float = 2.0
    fragments: int = 1
    delay: int = 0
    target_batch_size: float | None = None

    def __post_init__(self) -> None:
        self._check_rounds()
        self.outer_lr = arguments.positive(self.outer_lr, "outer_lr")
        self.density = arguments.positive(self.density, "density")
        self.error_decay = arguments.amount(self.error_decay, "error_decay")
        for name in ("density", "error_decay"):
            if getattr(self, name) > 1:
                raise ValueError(f"{name} must be at most 1, but it is {getattr(self, name)}")

    def codec(self) -> Codec:
        return TopK(max(1, round(self.density * BLOCK)), self.error_decay)

    def _outer_rule(self) -> Fixed:
        return Fixed(self.outer_lr)
