"""Peers train on their own, and average their parameters in the background."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from averaging import arguments
from averaging.strategies.base import Payload, Strategy


@dataclass(unsafe_hash=True)
class LocalSGD(Strategy):
    """Starts a round of parameter averaging every few steps. Training goes on while it runs.

    :param every: the optimizer steps from one round to the next.
    :param statistics: names in the optimizer's state to average too. The default is `exp_avg_sq`, if there is one.
    :param statistics_every: average those only this often, in steps. It must be a multiple of `every`.
    :param max_delay: wait for a round that is still running this many steps after its start. It keeps peers abreast.
    """

    name = "LocalSGD"
    needs_one_group = False

    every: int
    statistics: Sequence[str] | None = None
    statistics_every: int | None = None
    max_delay: int | None = None

    def __post_init__(self) -> None:
        self.every = arguments.count(self.every, "every")
        period = self.every if self.statistics_every is None else self.statistics_every
        self.statistics_every = arguments.count(period, "statistics_every")
        if self.statistics_every % self.every:
            raise ValueError(f"statistics_every ({period}) must be a multiple of every ({self.every})")
        if self.max_delay is not None:
            self.max_delay = arguments.count(self.max_delay, "max_delay", least=0)
        if self.statistics is not None:
            self.statistics = arguments.names(self.statistics)

    def interval(self) -> int:
        return self.every

    def delays(self) -> tuple[int, float]:
        return 0, math.inf if self.max_delay is None else self.max_delay

    def uses(self, in_round: bool) -> list[str]:
        return ["parameters", *["state"] * (self.statistics != ())] * in_round

    def contribute(self) -> Payload:
        steps = (self.host.rounds + 1) * self.every
        return Payload(
            parameters=True,
            statistics=["exp_avg_sq"] if self.statistics is None else self.statistics,
            statistics_are_due=steps % (self.statistics_every or self.every) == 0 or self.host.is_flushing,
            statistics_may_be_absent=self.statistics is None,
        )
