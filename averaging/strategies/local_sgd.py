"""Peers train on their own, and average their parameters in the background."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from averaging import arguments
from averaging.strategies.base import Part, Payload
from averaging.strategies.batch import Batch
from averaging.strategies.periodic import Period, Periodic


@dataclass(unsafe_hash=True)
class LocalSGD(Periodic):
    """Starts a round of parameter averaging now and then. Training goes on while it runs.

    :param every: the optimizer steps from one round to the next, or the time as a `timedelta`.
    :param statistics: names in the optimizer's state to average too. The default is `exp_avg_sq`, if there is one.
    :param statistics_every: average those only this often. It must be a multiple of `every` or `target_batch_size`.
    :param max_delay: wait for a round that is still running this many steps after its start. It keeps peers abreast.
    :param target_batch_size: in place of `every`, the samples of the whole swarm from one round to the next.
    """

    name = "LocalSGD"
    needs_one_group = False

    every: Period | None = None
    statistics: Sequence[str] | None = None
    statistics_every: Period | float | None = None
    max_delay: int | None = None
    target_batch_size: float | None = None

    def __post_init__(self) -> None:
        self._check_period()
        period: Any = self.every or self.target_batch_size
        longer = period if self.statistics_every is None else self.statistics_every
        if isinstance(longer, timedelta) != isinstance(period, timedelta):
            raise TypeError(f"statistics_every ({longer}) must be in the unit of every ({period})")
        self.statistics_every = arguments.count(longer, "statistics_every") if isinstance(period, int) else longer
        if longer % period or longer < period:
            raise ValueError(f"statistics_every ({longer}) must be a multiple of every ({period})")
        self._rounds_to_statistics = int(longer // period)
        if self.max_delay is not None:
            self.max_delay = arguments.count(self.max_delay, "max_delay", least=0)
        if self.statistics is not None:
            self.statistics = arguments.names(self.statistics)

    def setup(self) -> None:
        self._samples = 0.0  # since the last round began

    def interval(self) -> int:
        return self.every if isinstance(self.every, int) else 1

    def is_due(self) -> bool:
        return self._is_period_over(self._samples)

    def delays(self) -> tuple[int, float]:
        return 0, math.inf if self.max_delay is None else self.max_delay

    def uses(self, in_round: bool) -> list[str]:
        return ["parameters", *["state"] * (self.statistics != ())] * in_round

    def before_step(self, batch: Batch) -> None:
        self._samples += batch.samples

    def contribute(self) -> Payload:
        self._samples = 0.0
        return Payload(
            parameters=True,
            statistics=["exp_avg_sq"] if self.statistics is None else self.statistics,
            statistics_are_due=(self.host.rounds + 1) % self._rounds_to_statistics == 0 or self.host.is_flushing,
            statistics_may_be_absent=self.statistics is None,
        )

    def take_late_work(self, batch: Batch) -> bool:
        self._samples += batch.samples
        return True

    def convert(self, settings: Part, state: Part, unsent: Part | None) -> tuple[Part, Part | None]:
        return state, unsent

    def unsent_state(self) -> dict[str, Any]:
        return {"samples": self._samples}

    def load_unsent_state(self, state: dict[str, Any] | None) -> None:
        self._samples = arguments.amount((state or {}).get("samples", 0), "its samples")
