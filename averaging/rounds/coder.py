"""One attempt's arithmetic, chunk by chunk: what to send, how to reduce it, and where the means land."""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import blake3
import numpy as np
import torch

from averaging.codecs.base import Codec, decoded, encoded, wide
from averaging.rounds import recording
from averaging.rounds.aggregators import clipped_mean
from averaging.rounds.compression import Compression, fitting
from averaging.rounds.layout import Chunk, Layout
from averaging.rounds.reduction import NonFiniteContributionError, Reducer
from averaging.tensors import devices
from averaging.tensors.buffers import Buffer, BufferPool, bytes_to_read, copy_bytes
from averaging.tensors.snapshot import Snapshot, is_finite

TELLING_BYTES = 1024

Forge = Callable[[memoryview], memoryview | None]  # through which a test makes a reducer lie
Kept = dict[str, torch.Tensor]


class Workspace:
    """Nothing here changes `compression`, so a retry starts from the same residuals.

    A contribution is made where the snapshot is. Reducing is always the host's work, because the bytes arrive there.
    """

    def __init__(
        self, layout: Layout, seat_id: int, snapshot: Snapshot, pool: BufferPool, compression: Compression | None
    ) -> None:
        self.layout = layout
        self.hashes: dict[int, bytes] = {}
        self.coded: dict[int, torch.Tensor] | None = None  # the means as they travelled, if they are wanted
        self.clipped: dict[int, tuple[int, ...]] = {}  # seats, by chunk
        self.audited: Collection[int] = ()  # reducers, for whose shards it keeps what an audit may ask for
        self._coded_contributions: dict[int, Sequence[memoryview]] = {}
        self._means: dict[int, memoryview] = {}  # that are not in the result as they travelled
        self._receipts: dict[int, blake3.blake3] = collections.defaultdict(blake3.blake3)
        self._seat_id = seat_id
        self._snapshot = snapshot
        self._compression = compression
        self._device = snapshot.device
        self._is_on_host = snapshot.device == devices.HOST
        self._reducer = Reducer(min(layout.chunk_bytes, layout.nbytes))
        self._prepared: dict[int, memoryview] = {}  # contributions that have left the device
        self._debts: dict[int, torch.Tensor] = {}
        self._travelled: dict[int, torch.Tensor] = {}  # the coded means, for the device
        self._sent: dict[int, torch.Tensor] = {}  # our sparse contributions, of which a mean may drop some
        self._delivered: Buffer | None = None
        self.result = pool.take(layout.nbytes) if snapshot.has_values else None
        self._residuals = Buffer(0)
        with snapshot.stream.entered():
            if compression and self.result and layout.with_feedback:
                compression.bring_to(self._device)
                self._residuals = compression.scratch.take(layout.nbytes, self._device)
        self._references = dict(compression.references) if compression else {}
        self._bases = dict(compression.mirrors) if compression and not self._is_on_host else self._references
        self._owed = dict(compression.feedback.residuals) if compression else {}

    def commit(self, digest: bytes) -> None:
        if self._compression and self.result:
            slots = self._snapshot.slots
            self._snapshot.stream.join()
            self._take_back_what_was_dropped()
            self._compression.commit(digest, slots, self.layout, (self.result, self.delivered()), self._residuals)
            for index, debts in self._debts.items():
                self._compression.note_debts(slots, self.layout.chunks[index], debts)

    def _take_back_what_was_dropped(self) -> None:
        for index, data in self._sent.items():
            chunk = self.layout.chunks[index]
            assert chunk.codec is not None
            sent = decoded(chunk.codec, data, *chunk.shape, wide(chunk.dtype))
            is_dropped = self.delivered().tensor(chunk.start, chunk.dtype, chunk.shape) == 0
            self._residual_of(chunk).add_(sent * is_dropped, alpha=chunk.scales[self._seat_id])

    def delivered(self) -> Buffer:
        """Return the result on the device if it can get there in a codec's bytes, and otherwise on the host."""
        assert self.result is not None
        if self._travelled and self._delivered is None:
            chunks = self.layout.chunks
            buffer = Buffer(self.layout.nbytes, self._device)
            sources = (
                self._travelled[index] if chunk.codec else self.result.tensor(chunk.start, chunk.dtype, chunk.shape)
                for index, chunk in enumerate(chunks)
            )
            for chunk, data in zip(chunks, devices.moved(sources, self._device), strict=True):
                out = buffer.tensor(chunk.start, chunk.dtype, chunk.shape)
                if chunk.codec:
                    self._finish(chunk, decoded(chunk.codec, data.clone(), len(out), wide(out.dtype)), self._bases, out)
                else:
                    out.copy_(data)
            self._delivered = buffer
        return self._delivered or self.result

    def record(self) -> list[Any]:
        assert self.result is not None
        codec = self._compression.codec if self._compression else None
        return recording.record(self._snapshot.slots, self.layout, self.result, self.coded or {}, codec)

    def needs_work(self, index: int) -> bool:
        """Return whether `contribution` is too slow for the event loop."""
        return self.layout.chunks[index].codec is not None or not self._is_on_host

    def contribution(self, index: int) -> Sequence[memoryview]:
        chunk = self.layout.chunks[index]
        parts = self._contribution(index)
        if chunk.codec and chunk.reducer in self.audited:
            self._coded_contributions[index] = parts
        return parts

    def contribution_again(self, index: int) -> Sequence[memoryview]:
        if index in self._coded_contributions:
            return self._coded_contributions[index]
        if self._is_on_host:
            return self._contribution(index)
        with self._snapshot.stream.entered():  # alone, because coding its neighbours again would reset their residuals
            return [bytes_to_read(next(devices.moved([self._as_it_travels(index).view(torch.uint8)], devices.HOST)))]

    def mean(self, index: int) -> memoryview:
        """Return an audited chunk's mean as it travelled."""
        chunk = self.layout.chunks[index]
        if self.result and index not in self._means:
            return self.result.bytes[chunk.start : chunk.stop]
        return self._means[index]

    def mean_values(self, index: int) -> torch.Tensor:
        chunk = self.layout.chunks[index]
        if self.result and index not in self._means:
            return self.result.tensor(chunk.start, chunk.dtype, chunk.shape)
        return values_in(chunk, [self._means[index]])

    def mean_hash(self, index: int) -> bytes:
        return blake3.blake3(self._means[index]).digest() if index in self._means else self.hashes[index]

    def receipts(self) -> dict[int, bytes]:
        return {seat_id: hasher.digest(16) for seat_id, hasher in self._receipts.items()}

    def exact_mean(self, chunk: Chunk, terms: Mapping[int, torch.Tensor]) -> torch.Tensor:
        """Return what a reducer has to round, in float64."""
        if self.layout.clips:
            return _clipped(chunk, terms)[0]
        total = torch.zeros(chunk.shape, dtype=torch.float64, device="cpu")
        for seat_id, scale in chunk.scales.items():
            total.add_(_finite(seat_id, terms[seat_id]), alpha=scale)
        return total

    def _contribution(self, index: int) -> Sequence[memoryview]:
        chunk = self.layout.chunks[index]
        if self._is_on_host:
            return [bytes_to_read(self._as_it_travels(index))] if chunk.codec else self._snapshot.read(chunk.pieces)
        if index not in self._prepared:
            self._prepare_bucket(index)
        return [self._prepared.pop(index)]

    def _prepare_bucket(self, first: int) -> None:
        """Fetch this chunk and the next ones of its shard with one wait."""
        chunks = self.layout.chunks
        ahead = range(first, min(len(chunks), first + max(1, devices.BUCKET_BYTES // self.layout.chunk_bytes)))
        ours = [
            each
            for each in ahead
            if chunks[each].reducer == chunks[first].reducer and self._seat_id in chunks[each].scales
        ]
        with self._snapshot.stream.entered():
            parts = (self._as_it_travels(each).view(torch.uint8) for each in ours)
            self._prepared.update(zip(ours, map(bytes_to_read, devices.moved(parts, devices.HOST)), strict=True))

    def _as_it_travels(self, index: int) -> torch.Tensor:
        chunk = self.layout.chunks[index]
        values = self._snapshot.values(chunk.pieces)
        if chunk.codec is None:
            return values
        values = values.to(wide(chunk.dtype))
        if chunk.is_change:
            values = values - self._gather(self._bases, chunk, self._device)
        if not (self._compression and chunk.has_feedback):
            return encoded(chunk.codec, values)
        owed = self._gather(self._owed, chunk, self._device)
        feedback = self._compression.feedback
        data = feedback.encode(chunk.codec, values, owed, chunk.scales[self._seat_id], self._residual_of(chunk))
        if chunk.is_taken_back:
            self._sent[index] = data
        return data

    def reduce(self, index: int, contributions: Mapping[int, Sequence[memoryview]], forge: Forge) -> memoryview:
        """Return the mean as it travels. Our own copy is decoded from those same bytes."""
        mean = self._reduce(index, contributions)
        if forged := forge(mean):
            mean = forged
            if self.result:
                self.store(index, mean)
        if self._seat_id in self.audited:
            for seat_id, parts in contributions.items():
                for part in parts:
                    self._receipts[seat_id].update(part.cast("B"))
            if self.result is None:
                self._means[index] = mean
        return mean

    def _reduce(self, index: int, contributions: Mapping[int, Sequence[memoryview]]) -> memoryview:
        chunk = self.layout.chunks[index]
        if chunk.codec:
            return self._reduce_coded(index, chunk.codec, contributions)
        buffer, start = (self.result, chunk.start) if self.result else (Buffer(chunk.nbytes), 0)
        out = buffer.tensor(start, chunk.dtype, chunk.shape)
        if self.layout.clips:
            values = {seat_id: values_in(chunk, contributions[seat_id]) for seat_id in chunk.scales}
            out.copy_(self._clip(index, values)).add_(0.0)
        else:
            self._reducer.reduce(chunk, contributions, out)
        mean = buffer.bytes[start : start + chunk.nbytes]
        self.hashes[index] = blake3.blake3(mean).digest()
        return mean

    def store(self, index: int, mean: memoryview) -> bool:
        """Return whether the mean is finite."""
        chunk = self.layout.chunks[index]
        assert self.result is not None
        place = self.result.bytes[chunk.start : chunk.stop]
        out = self.result.tensor(chunk.start, chunk.dtype, chunk.shape)
        if chunk.codec is None:
            copy_bytes(place, mean)
        else:
            values = _received(chunk.codec, chunk, [mean])
            if not is_finite(values):
                return False
            self._finish(chunk, values, self._references, out)
            if self.coded is not None and not (chunk.is_change or chunk.is_whole_value):
                self.coded[index] = _joined([mean])
            if chunk.reducer in self.audited:
                self._means[index] = memoryview(bytes(mean))
            if not self._is_on_host:
                self._travelled[index] = _joined([mean])
            if chunk.has_feedback and self._seat_id not in chunk.scales:
                with self._snapshot.stream.entered():
                    self._residual_of(chunk).copy_(self._gather(self._owed, chunk, self._device))
        self.hashes[index] = blake3.blake3(place).digest()
        return chunk.codec is not None or is_finite(out)

    def _finish(self, chunk: Chunk, mean: torch.Tensor, references: Kept, out: torch.Tensor) -> None:
        """Only exactly rounded operations, so that every device gets the same bits."""
        if chunk.is_change:
            mean += self._gather(references, chunk, out.device)
        recording.rounded(mean, out)

    def _reduce_coded(self, index: int, codec: Codec, contributions: Mapping[int, Sequence[memoryview]]) -> memoryview:
        chunk = self.layout.chunks[index]
        total = torch.zeros(chunk.shape, dtype=wide(chunk.dtype), device="cpu")
        terms = ((seat_id, _received(codec, chunk, contributions[seat_id])) for seat_id in chunk.scales)
        if self.layout.clips:
            total.copy_(self._clip(index, dict(terms)))
        else:
            for seat_id, values in terms:
                total.add_(_finite(seat_id, values), alpha=chunk.scales[seat_id])
        # Shards move between rounds, so a reducer's error joins its own as a sender. On a device it waits here instead.
        # An audited mean must follow from the contributions alone, so its error goes to the device after all.
        keeps_debts = chunk.has_feedback and not self._is_on_host and self._seat_id not in self.audited
        exact = total.clone() if chunk.is_taken_back else None
        if keeps_debts and self._compression:
            total += self._gather(self._compression.debts, chunk)
        mean = encoded(codec, total.nan_to_num_()).numpy().data
        if self.result:
            self.store(index, mean)
        if self.result and chunk.has_feedback:
            result = self.result.tensor(chunk.start, chunk.dtype, chunk.shape).to(total.dtype)
            total -= result - self._base(chunk)
            if exact is not None:
                total -= exact.mul_(result == 0)
            if keeps_debts:
                self._debts[index] = total.to(chunk.dtype).nan_to_num_()
            else:
                with self._snapshot.stream.entered():
                    self._residual_of(chunk).add_(next(devices.moved([total], self._device))).nan_to_num_()
        return mean

    def _clip(self, index: int, values: Mapping[int, torch.Tensor]) -> torch.Tensor:
        chunk = self.layout.chunks[index]
        mean, far = _clipped(chunk, values)
        # In a handful of values, an honest member often lies far out by chance.
        if chunk.nbytes >= min(TELLING_BYTES, self.layout.nbytes // 4):
            self.clipped[index] = far
        return mean

    def _base(self, chunk: Chunk) -> torch.Tensor | float:
        return self._gather(self._references, chunk) if chunk.is_change else 0.0

    def _residual_of(self, chunk: Chunk) -> torch.Tensor:
        return self._residuals.tensor(chunk.start, chunk.dtype, chunk.shape)

    def _gather(self, kept: Kept, chunk: Chunk, device: torch.device = devices.HOST) -> torch.Tensor:
        """Return this chunk's part of the kept tensors, for reading, with zeros for those that are missing."""
        width = chunk.dtype.itemsize
        parts = []
        for index, start, stop in chunk.pieces:
            tensor = fitting(kept, self._snapshot.slots[index])
            if tensor is None:
                parts.append(torch.zeros((stop - start) // width, dtype=chunk.dtype, device=device))
            else:
                parts.append(tensor.view(-1)[start // width : stop // width])
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def values_in(chunk: Chunk, parts: Sequence[memoryview]) -> torch.Tensor:
    return _received(chunk.codec, chunk, parts) if chunk.codec else _joined(parts).view(chunk.dtype)


def _clipped(chunk: Chunk, values: Mapping[int, torch.Tensor]) -> tuple[torch.Tensor, tuple[int, ...]]:
    """Return the mean, and the seats that were clipped."""
    scales = chunk.scales | chunk.absent
    rows = torch.zeros(len(scales), *chunk.shape, dtype=torch.float64, device="cpu")
    for row, seat_id in zip(rows, chunk.scales, strict=False):
        row.copy_(_finite(seat_id, values[seat_id]))
    mean, far = clipped_mean(rows.clamp_(min=0) if chunk.is_non_negative else rows, rows.new_tensor([*scales.values()]))
    return mean, tuple(seat_id for row, seat_id in enumerate(scales) if row in far)


def _received(codec: Codec, chunk: Chunk, parts: Sequence[memoryview]) -> torch.Tensor:
    """Bytes that a codec cannot read count as values that are not finite, for which their sender is blamed."""
    try:
        return decoded(codec, _joined(parts), *chunk.shape, wide(chunk.dtype))
    except (ValueError, LookupError, RuntimeError):
        return torch.full(chunk.shape, torch.nan, device="cpu")


def _finite(seat_id: int, values: torch.Tensor) -> torch.Tensor:
    if not is_finite(values):
        raise NonFiniteContributionError(seat_id)
    return values


def _joined(parts: Sequence[memoryview]) -> torch.Tensor:
    """Received bytes are read-only and unaligned, so they are copied."""
    return torch.from_numpy(np.concatenate([np.frombuffer(part, np.uint8) for part in parts]))
