"""Bounds the contributions to one chunk, whatever sizes their senders have stated."""

import itertools
import math
import statistics
from collections.abc import Callable

import torch

from averaging.protocol.round.weights import Bounds, fade
from averaging.rounds.layout import Chunk, Content

ALONE = 4.0  # times a usual contribution's whole size, for a chunk that the others' data does not touch


class Sizes:
    """Measures each contribution from zero if it is a step, and otherwise from the median of three members' values."""

    def __init__(self, chunk: Chunk, values_of: Callable[[int], torch.Tensor]) -> None:
        self._chunk = chunk
        self._sizes: dict[int, float] = {}
        self._centre: torch.Tensor | None = None
        is_step = chunk.content is Content.STEPS or chunk.is_change
        self._is_comparable = len(chunk.scales) + len(chunk.absent) > (1 if is_step else 2)
        if self._is_comparable and not is_step:
            one, two, three = map(values_of, itertools.islice(chunk.scales, 3))
            self._centre = torch.maximum(
                torch.minimum(one, two), torch.minimum(torch.maximum(one, two), three)
            ).double()

    def look(self, seat_id: int, values: torch.Tensor) -> None:
        if self._is_comparable:
            offsets = values if self._centre is None else values - self._centre
            self._sizes[seat_id] = min(float(torch.linalg.vector_norm(offsets, dtype=torch.float64)), 1e300)

    def scales(self, bounds: Bounds) -> tuple[dict[int, float], tuple[int, ...]]:
        """Return what each seat counts with, and the seats that are cut down."""
        chunk = self._chunk
        if not self._sizes:
            return chunk.scales, ()
        sizes = [*self._sizes.values(), *[0.0] * len(chunk.absent)]
        median = (statistics.median_low if self._centre is None else statistics.median_high)(sizes)
        limits = {seat_id: self._limit(bounds, seat_id, median) for seat_id in self._sizes}
        kept = {seat_id: fade(self._sizes[seat_id] / limit) for seat_id, limit in limits.items() if limit}
        if not (cut := tuple(seat_id for seat_id, part in kept.items() if part < 1)):
            return chunk.scales, ()
        scales = {seat_id: scale * kept.get(seat_id, 1.0) for seat_id, scale in chunk.scales.items()}
        total = sum(scales.values()) + sum(chunk.absent.values())
        return ({seat_id: scale / total for seat_id, scale in scales.items()} if total else chunk.scales), cut

    def _limit(self, bounds: Bounds, seat_id: int, median: float) -> float:
        usual = bounds.factor * bounds.allowances[seat_id] * median
        if self._chunk.content is not Content.STATISTICS:
            return max(usual, ALONE * bounds.usual[seat_id])
        # Variances and the like grow with the square of the data, and have nothing to do with the size of a step.
        own = 0.0 if self._centre is None else float(self._centre.norm())
        return bounds.factor * max(usual, bounds.factor * own, bounds.factor * math.sqrt(*self._chunk.shape))
