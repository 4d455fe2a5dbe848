"""Where each tensor lies in a round's result, and who reduces which chunk. Every member derives the same layout."""

import bisect
import enum
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from averaging.codecs.base import Codec, decoded, wide
from averaging.limits import MAX_GROUP
from averaging.protocol.round.division import AttemptError
from averaging.tensors.buffers import aligned
from averaging.tensors.slots import FLOATS, Floor, Kind, Slot, unpack_flags
from averaging.timeouts import CHUNK_SECONDS, CODED_CHUNK_SECONDS, PAIR_CHUNK_SECONDS

MIN_CHUNK = 64 << 10
MAX_CHUNK = 1 << 20
MAX_CLIPPED_CHUNK = 128 << 10  # clipping holds every member's chunk several times over
CHUNKS_PER_SHARD = 8  # where the limits allow, so that upload, reduction and download overlap
SHARD_UNIT = 16 << 10  # a smaller payload has one reducer, which saves messages
LEAST_LISTED_WEIGHT = 1e-4  # of a chunk's. With less left, it may be that of members which were bounded.


class Content(enum.Enum):
    """Of a chunk. It is told apart only where contributions are bounded."""

    WEIGHTS = enum.auto()
    STEPS = enum.auto()  # gradients or changes
    STATISTICS = enum.auto()  # the optimizer's, and the model's buffers


@dataclass(frozen=True)
class Chunk:
    start: int
    stop: int
    dtype: torch.dtype
    reducer: int
    scales: dict[int, float]  # weight / total for each member that contributes, by seat
    pieces: list[tuple[int, int, int]]  # a slot, and a range of bytes within it
    codec: Codec | None
    is_change: bool  # what travels is the difference from the last common average
    has_feedback: bool
    is_whole_value: bool  # a weight that is rounded as it is, because the members share no such average
    is_non_negative: bool  # only told apart where means are clipped
    absent: dict[int, float]  # the scales of members that lack these gradients, and count as zeros
    content: Content = Content.WEIGHTS

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    @property
    def shape(self) -> tuple[int]:
        return (self.nbytes // self.dtype.itemsize,)

    @property
    def is_taken_back(self) -> bool:
        """Whether senders take back what the mean lacks. Otherwise the reducer owes it."""
        return self.codec is not None and self.codec.is_sparse and self.has_feedback and not self.is_change

    @property
    def wire_bytes(self) -> int:
        return self.codec.nbytes(*self.shape, wide(self.dtype)) if self.codec else self.nbytes

    def without(self, missing: Collection[int]) -> "Chunk":
        """Return it as the weighted mean of the other members."""
        if not missing:
            return self
        scales = {seat_id: scale for seat_id, scale in self.scales.items() if seat_id not in missing}
        absent = {seat_id: scale for seat_id, scale in self.absent.items() if seat_id not in missing}
        if (total := sum(scales.values()) + sum(absent.values())) < LEAST_LISTED_WEIGHT:
            raise AttemptError("the members that had nearly all the weight have left")
        scales, absent = ({seat_id: scale / total for seat_id, scale in each.items()} for each in (scales, absent))
        return replace(self, scales=scales, absent=absent)

    def gain_without(self, missing: Collection[int]) -> float:
        """Return by how much the other members' scales grow."""
        return 1 / max(
            LEAST_LISTED_WEIGHT, 1 - sum(self.scales.get(each, self.absent.get(each, 0.0)) for each in missing)
        )

    def values_in(self, parts: Sequence[memoryview]) -> torch.Tensor:
        """Return what travelled as these bytes. Those that a codec cannot read give NaN, so their sender is blamed."""
        if self.codec is None:
            return joined(parts).view(self.dtype)
        try:
            return decoded(self.codec, joined(parts), *self.shape, wide(self.dtype))
        except (ValueError, LookupError, RuntimeError):
            return torch.full(self.shape, torch.nan, device="cpu")


def joined(parts: Sequence[memoryview]) -> torch.Tensor:
    """Received bytes are read-only and unaligned, so they are copied."""
    return torch.from_numpy(np.concatenate([np.frombuffer(part, np.uint8) for part in parts]))


class Terms(NamedTuple):
    """What a plan says. The first three have an entry for each member. One that contributes nothing has weight 0."""

    weights: Sequence[float]
    active: Sequence[bytes]
    shares: Sequence[float]
    slowest_rate: float | None = None  # in bytes a second
    codec: Codec | None = None
    references: bytes | None = None  # a bit for each slot whose last average all members hold
    is_linear: bool = True  # the aggregator
    is_partial: bool = False
    is_bounded: bool = False
    most_bytes: float = float("inf")


class _Coding(NamedTuple):
    codec: Codec | None = None
    is_change: bool = False
    has_feedback: bool = False
    is_whole_value: bool = False


class _Section(NamedTuple):
    dtype: torch.dtype
    contributors: tuple[int, ...]
    counted: tuple[int, ...]  # whose weight is in the total
    coding: _Coding
    is_non_negative: bool
    content: Content


class Layout:
    """Tensors that are treated alike lie together, so one chunk can span many of them."""

    def __init__(self, slots: Sequence[Slot], terms: Terms) -> None:
        self.offsets: dict[int, int] = {}  # of each slot that takes part
        self.remembered: set[int] = set()  # slots whose average is the next round's reference
        self.with_feedback: set[int] = set()
        self._for_second_moments = terms.codec.for_second_moments() if terms.codec else None
        # Groups change in every round, so they never come to share a reference.
        self._for_whole_values = terms.codec.for_whole_values() if terms.codec and terms.is_partial else None
        self.shares_references = terms.references is not None
        self.nbytes = 0
        wire_bytes = 0
        self.chunks: list[Chunk] = []
        sections = self._sections(slots, terms)
        for section, indices in sections.items():
            start = self.nbytes = aligned(self.nbytes)
            for index in indices:
                self.offsets[index] = self.nbytes
                self.nbytes += slots[index].nbytes
            count = (self.nbytes - start) // section.dtype.itemsize
            codec = section.coding.codec
            wire_bytes += codec.nbytes(count, wide(section.dtype)) if codec else self.nbytes - start
        self.rebases = any(slots[index].is_spare for index in self.offsets)  # after a script has rewritten weights
        if self.nbytes > terms.most_bytes:
            raise ValueError(f"the round's tensors take {self.nbytes} bytes, and the limit is {terms.most_bytes}")
        self.wire_bytes = wire_bytes
        self._shard_ends = _shard_ends(self.nbytes, terms.shares)
        wanted = min(self.nbytes / CHUNKS_PER_SHARD, MAX_CHUNK * MAX_GROUP) / len(terms.shares)
        self.least_seconds = wire_bytes / max(1.0, terms.slowest_rate) if terms.slowest_rate else 0.0  # 0 if unknown
        if self.least_seconds:
            seconds = CODED_CHUNK_SECONDS if wire_bytes < self.nbytes // 2 else CHUNK_SECONDS
            seconds = seconds if len(terms.shares) > 2 else PAIR_CHUNK_SECONDS
            wanted = min(wanted, self.nbytes * seconds / self.least_seconds)
        self.chunk_bytes = min(
            MAX_CHUNK if terms.is_linear else MAX_CLIPPED_CHUNK, max(MIN_CHUNK, aligned(int(wanted), SHARD_UNIT))
        )
        for section, indices in sections.items():
            self.chunks += self._cut(slots, indices, section, terms.weights)

    def _sections(self, slots: Sequence[Slot], terms: Terms) -> dict[_Section, list[int]]:
        weighted = tuple(seat_id for seat_id, weight in enumerate(terms.weights) if weight)
        columns = zip(*(unpack_flags(packed, len(slots)) for packed in terms.active), strict=True)
        references = unpack_flags(terms.references or b"", len(slots))
        sections: dict[_Section, list[int]] = {}
        for index, (slot, wanted_by) in enumerate(zip(slots, columns, strict=True)):
            if not any(wanted_by) or slot.dtype not in FLOATS:
                continue
            contributors = (
                weighted if slot.kind is Kind.VALUE else tuple(seat_id for seat_id in weighted if wanted_by[seat_id])
            )
            if counted := contributors if slot.kind is Kind.STATISTIC else weighted:
                coding = self._coding(index, slot, terms, bool(references[index]))
                is_non_negative = not terms.is_linear and slot.floor is Floor.ALWAYS
                content = _content_of(slot) if terms.is_bounded else Content.WEIGHTS
                section = _Section(slot.dtype, contributors, counted, coding, is_non_negative, content)
                sections.setdefault(section, []).append(index)
        return sections

    def _coding(self, index: int, slot: Slot, terms: Terms, has_reference: bool) -> _Coding:
        codec = terms.codec
        is_counter = slot.kind is Kind.STATISTIC and not slot.shape
        # Rounding could push a variance among the extra tensors below zero.
        is_exact = is_counter or slot.is_spare or slot.floor is Floor.IF_NON_NEGATIVE
        if codec is None or is_exact or not _saves_bytes(codec, slot.dtype):
            return _Coding()
        if slot.floor is Floor.ALWAYS:
            return _Coding(self._for_second_moments)
        if slot.kind.is_step:
            coding = _Coding(codec, has_feedback=True)
        elif has_reference:
            coding = _Coding(codec, is_change=True, has_feedback=True)
        elif self._for_whole_values and _saves_bytes(self._for_whole_values, slot.dtype):
            coding = _Coding(self._for_whole_values, has_feedback=True, is_whole_value=True)
        else:
            coding = _Coding()  # rounding whole weights would move even those that all members agree on
        if not slot.kind.is_step:
            self.remembered.add(index)
        if coding.has_feedback:
            self.with_feedback.add(index)
        return coding

    def _cut(
        self, slots: Sequence[Slot], indices: list[int], section: _Section, weights: Sequence[float]
    ) -> Iterator[Chunk]:
        heaviest = max(weights[seat_id] for seat_id in section.counted)  # dividing by it first keeps the total finite
        total = sum(weights[seat_id] / heaviest for seat_id in section.counted)
        scales = {seat_id: weights[seat_id] / heaviest / total for seat_id in section.contributors}
        absent = {seat_id: weights[seat_id] / heaviest / total for seat_id in section.counted if seat_id not in scales}
        ends = [self.offsets[index] + slots[index].nbytes for index in indices]
        start = self.offsets[indices[0]]
        while start < ends[-1]:
            reducer = bisect.bisect_right(self._shard_ends, start)
            stop = min(start + self.chunk_bytes, self._shard_ends[reducer], ends[-1])
            pieces = []
            for position in range(bisect.bisect_right(ends, start), bisect.bisect_left(ends, stop) + 1):
                offset = self.offsets[indices[position]]
                pieces.append((indices[position], max(start, offset) - offset, min(stop, ends[position]) - offset))
            yield Chunk(
                start,
                stop,
                section.dtype,
                reducer,
                scales,
                pieces,
                *section.coding,
                section.is_non_negative,
                absent,
                section.content,
            )
            start = stop


def _content_of(slot: Slot) -> Content:
    if slot.kind.is_step:
        return Content.STEPS
    return Content.WEIGHTS if slot.kind is Kind.VALUE and slot.floor is Floor.NONE else Content.STATISTICS


def _saves_bytes(codec: Codec, dtype: torch.dtype) -> bool:
    return codec.nbytes(MIN_CHUNK, wide(dtype)) < MIN_CHUNK * dtype.itemsize


def _shard_ends(nbytes: int, shares: Sequence[float]) -> list[int]:
    units = aligned(nbytes, SHARD_UNIT) // SHARD_UNIT
    so_far = list(itertools.accumulate(shares))
    return [round(units * (fraction / so_far[-1])) * SHARD_UNIT for fraction in so_far]
