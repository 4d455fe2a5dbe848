"""Samples and metrics, added up until a round takes them."""

import math
from dataclasses import dataclass, field


@dataclass
class Tally:
    samples: float = 0.0
    sums: dict[str, tuple[float, float]] = field(default_factory=dict)  # each metric times samples, and those samples

    @classmethod
    def of(cls, samples: float, metrics: dict[str, float]) -> "Tally":
        usable = {name: value for name, value in metrics.items() if samples and math.isfinite(value)}
        return cls(samples, {name: (value * samples, samples) for name, value in usable.items()})

    def __add__(self, other: "Tally") -> "Tally":
        sums = dict(self.sums)
        for name, (total, samples) in other.sums.items():
            old_total, old_samples = sums.get(name, (0.0, 0.0))
            sums[name] = old_total + total, old_samples + samples
        return Tally(self.samples + other.samples, sums)

    @property
    def metrics(self) -> dict[str, float]:
        return {name: total / samples for name, (total, samples) in self.sums.items()}
