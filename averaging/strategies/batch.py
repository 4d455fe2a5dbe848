"""Samples and their metrics, added up until a round takes them."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import msgspec

from averaging.protocol.wire.fields import Amount, Name


@dataclass(frozen=True)
class Batch:
    """What `record` has counted. Batches add up with `+`.

    :ivar samples: what a round weighs it by.
    :ivar sums: each metric times the samples that gave it, and those samples.
    :ivar has_bad_loss: a loss was NaN or infinite, and is not in the sums.
    :ivar steps: the calls of `optimizer.step()` that it spans.
    :ivar unrecorded: of those, the ones with no `record`, which count as one sample each.
    """

    samples: Amount = 0.0
    sums: dict[Name, tuple[float, Amount]] = field(default_factory=dict)
    has_bad_loss: bool = False
    steps: Amount = field(default=0.0, compare=False)
    unrecorded: Amount = field(default=0.0, compare=False)

    @classmethod
    def of(cls, samples: float, metrics: dict[str, float]) -> "Batch":
        """Count one batch with the means of its metrics."""
        usable = {name: value for name, value in metrics.items() if samples and math.isfinite(value)}
        sums = {name: (value * samples, samples) for name, value in usable.items()}
        return cls(samples, sums, bool(samples) and not math.isfinite(metrics.get("loss", 0.0)))

    @classmethod
    def from_dict(cls, saved: object) -> "Batch":
        """Read what `to_dict` gave. Raises ValueError if it is malformed."""
        try:
            return msgspec.convert(saved, cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"a count of samples is malformed: {error}") from None

    def to_dict(self) -> dict[str, Any]:
        """Return it as plain values, for a saved state."""
        return dataclasses.asdict(self)

    def __add__(self, other: "Batch") -> "Batch":
        sums = dict(self.sums)
        for name, (total, samples) in other.sums.items():
            old_total, old_samples = sums.get(name, (0.0, 0.0))
            sums[name] = old_total + total, old_samples + samples
        counts = self.steps + other.steps, self.unrecorded + other.unrecorded
        return Batch(self.samples + other.samples, sums, self.has_bad_loss or other.has_bad_loss, *counts)

    @property
    def metrics(self) -> dict[str, float]:
        """Each metric's mean."""
        return {name: total / samples for name, (total, samples) in self.sums.items() if samples}
