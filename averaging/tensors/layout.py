"""Where each tensor lies in a round's result, and who reduces which chunk. Every member derives the same layout."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from averaging.tensors.buffers import aligned
from averaging.tensors.slots import FLOATS, Role, Slot, unpack_active

MIN_CHUNK, MAX_CHUNK = 64 << 10, 1 << 20
CHUNKS_PER_SHARD = 8  # where the limits allow, so that upload, reduction and download overlap
SHARD_UNIT = 16 << 10  # a smaller payload has one reducer, which saves messages


@dataclass(frozen=True)
class Chunk:
    start: int
    stop: int
    dtype: torch.dtype
    reducer: int
    scales: dict[int, float]  # weight / total for each member that contributes, by rank
    pieces: list[tuple[int, int, int]]  # a slot, and a range of bytes within it

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    @property
    def shape(self) -> tuple[int]:
        return (self.nbytes // self.dtype.itemsize,)


class Layout:
    """Tensors with the same dtype and contributors lie together, so one chunk can span many of them."""

    def __init__(
        self, slots: Sequence[Slot], weights: Sequence[float], active: Sequence[bytes], shares: Sequence[float]
    ) -> None:
        """The last three arguments have an entry for each member. One that contributes nothing has weight 0."""
        self.offsets: dict[int, int] = {}  # of each slot that takes part
        self.nbytes = 0
        self.chunks: list[Chunk] = []
        sections = _sections(slots, weights, active)
        for indices in sections.values():
            self.nbytes = aligned(self.nbytes)
            for index in indices:
                self.offsets[index] = self.nbytes
                self.nbytes += slots[index].nbytes
        self._shard_ends = _shard_ends(self.nbytes, shares)
        wanted = aligned(self.nbytes // (len(shares) * CHUNKS_PER_SHARD), SHARD_UNIT)
        self.chunk_bytes = min(MAX_CHUNK, max(MIN_CHUNK, wanted))
        for (dtype, contributors, counted), indices in sections.items():
            heaviest = max(weights[rank] for rank in counted)  # dividing by it first keeps the total finite
            total = sum(weights[rank] / heaviest for rank in counted)
            scales = {rank: weights[rank] / heaviest / total for rank in contributors}
            self.chunks += self._cut(slots, indices, dtype, scales)

    def _cut(
        self, slots: Sequence[Slot], indices: list[int], dtype: torch.dtype, scales: dict[int, float]
    ) -> Iterator[Chunk]:
        ends = [self.offsets[index] + slots[index].nbytes for index in indices]
        start = self.offsets[indices[0]]
        while start < ends[-1]:
            reducer = bisect.bisect_right(self._shard_ends, start)
            stop = min(start + self.chunk_bytes, self._shard_ends[reducer], ends[-1])
            pieces = []
            for position in range(bisect.bisect_right(ends, start), bisect.bisect_left(ends, stop) + 1):
                offset = self.offsets[indices[position]]
                pieces.append((indices[position], max(start, offset) - offset, min(stop, ends[position]) - offset))
            yield Chunk(start, stop, dtype, reducer, scales, pieces)
            start = stop


_Section = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]  # with who contributes, and whose weight counts


def _sections(slots: Sequence[Slot], weights: Sequence[float], active: Sequence[bytes]) -> dict[_Section, list[int]]:
    weighted = tuple(rank for rank, weight in enumerate(weights) if weight)
    columns = zip(*(unpack_active(packed, len(slots)) for packed in active), strict=True)
    sections: dict[_Section, list[int]] = {}
    for index, (slot, wanted_by) in enumerate(zip(slots, columns, strict=True)):
        if not any(wanted_by) or slot.dtype not in FLOATS:
            continue
        contributors = weighted if slot.role is Role.VALUE else tuple(rank for rank in weighted if wanted_by[rank])
        if counted := contributors if slot.role is Role.STATISTIC else weighted:
            sections.setdefault((slot.dtype, contributors, counted), []).append(index)
    return sections


def _shard_ends(nbytes: int, shares: Sequence[float]) -> list[int]:
    units = aligned(nbytes, SHARD_UNIT) // SHARD_UNIT
    so_far = list(itertools.accumulate(shares))
    return [round(units * (fraction / so_far[-1])) * SHARD_UNIT for fraction in so_far]
