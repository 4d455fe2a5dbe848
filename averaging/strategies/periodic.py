"""Strategies whose rounds come after so many steps, so much time, or so many samples of the swarm."""

from datetime import timedelta
from typing import Any

from averaging import arguments
from averaging.strategies.base import Strategy

Period = int | timedelta


class Periodic(Strategy):
    allows_gaps = True

    every: Period | None
    target_batch_size: float | None

    def settings(self) -> dict[str, Any]:
        return {
            name: f"{value.total_seconds():g} s" if isinstance(value, timedelta) else value
            for name, value in super().settings().items()
        }

    def steps_at_own_pace(self) -> bool:
        return not isinstance(self.every, int)

    def _check_period(self) -> None:
        if (self.every is None) == (self.target_batch_size is None):
            raise TypeError(f"{self.name} needs either every, in steps or as a timedelta, or target_batch_size")
        if self.target_batch_size is not None:
            self.target_batch_size = arguments.positive(self.target_batch_size, "target_batch_size")
        elif isinstance(self.every, timedelta):
            arguments.positive(self.every.total_seconds(), "every")
        else:
            self.every = arguments.count(self.every, "every")

    def _is_period_over(self, samples: float, parts: int = 1) -> bool:
        """`samples` are this peer's since its last round, and a period has `parts` rounds."""
        if isinstance(self.every, timedelta):
            return self.host.has_trained_for(self.every.total_seconds() / parts)
        if self.target_batch_size is not None:
            return self.host.has_gathered(samples, self.target_batch_size / parts)
        return self.host.steps_since_round >= self.interval()
