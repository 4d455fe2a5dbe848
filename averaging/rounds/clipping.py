"""A mean that a minority cannot drag far: CenteredClip, with a radius taken from the data."""

import statistics
from collections.abc import Sequence

import torch

RADIUS = 2.0  # times the median distance from the coordinate-wise median
WEIGHT_CAP = 2.0  # times the median weight
ITERATIONS = 4
IDLE_SHARE = 1e-9  # a member with no samples counts for the medians, or the last peer to train would be unchecked
FARTHEST = 1e150  # whose square float64 still holds


def capped(weights: Sequence[float]) -> list[float]:
    real = [weight for weight in weights if weight]
    usual = statistics.median_low(real) / 2 + statistics.median_high(real) / 2
    return [min(weight, max(min(real), WEIGHT_CAP * usual)) for weight in weights]


def clipped_mean(rows: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """Return the mean of the float64 rows, and which of them were clipped. With none, it is the weighted mean."""
    count = len(rows)
    ordered = rows.sort(0).values
    center = ordered[(count - 1) // 2] / 2 + ordered[count // 2] / 2
    radius = RADIUS * _offsets(rows, center).norm(dim=1).sort().values[count // 2]
    for _ in range(ITERATIONS):
        offsets = _offsets(rows, center)
        distances = offsets.norm(dim=1)
        is_far = distances > radius
        # Plain clipping lets every outlier pull with the full radius. Squared, the pull fades with the distance.
        pulls = torch.where(is_far, weights.clamp(max=weights.median()) * (radius / distances).square(), weights)
        if is_far.all():
            break
        center = center + (pulls / pulls.sum()) @ offsets
        if not is_far.any():
            break
    near = rows if is_far.all() else rows[~is_far]
    return center.clamp_(near.amin(0), near.amax(0)), is_far.nonzero().flatten().tolist()


def _offsets(rows: torch.Tensor, center: torch.Tensor) -> torch.Tensor:
    return (rows - center).clamp_(-FARTHEST, FARTHEST)
