"""One attempt's values as bytes: what this peer contributes, and where the means land."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import blake3
import torch

from averaging.codecs.base import Codec, decoded, encoded, wide
from averaging.codecs.feedback import encoded_with_feedback, mean_with_feedback
from averaging.rounds import recording
from averaging.rounds.arrears import Arrears
from averaging.rounds.compression import Compression, fitting
from averaging.rounds.layout import Chunk, Layout, joined
from averaging.tensors import devices
from averaging.tensors.buffers import Buffer, BufferPool, bytes_to_read, copy_bytes
from averaging.tensors.snapshot import Snapshot, is_finite

Kept = dict[str, torch.Tensor]
Fill = Callable[[torch.Tensor], None]


class Coder:
    """Nothing here changes `compression` or `arrears` before `commit`, so a retry starts from the same residuals.

    A contribution is made where the snapshot is. Reducing is always the host's work, because the bytes arrive there.

    :param records: keep the means as they travelled, for `record`.
    :param is_audited: this peer's means must follow from the contributions alone.
    """

    def __init__(
        self,
        layout: Layout,
        seat_id: int,
        snapshot: Snapshot,
        pool: BufferPool,
        compression: Compression | None,
        arrears: Arrears,
        *,
        records: bool,
        is_audited: bool,
    ) -> None:
        self.layout = layout
        self.hashes: dict[int, bytes] = {}
        self._coded: dict[int, torch.Tensor] | None = {} if records else None
        self._is_audited = is_audited
        self._seat_id = seat_id
        self._snapshot = snapshot
        self._compression = compression
        self._arrears = arrears
        self._gains: dict[int, float] = {}  # of our scale in each mean that we hold, which is 0 where we are missing
        self._device = snapshot.device
        self._is_on_host = snapshot.device == devices.HOST
        self._prepared: dict[int, memoryview] = {}  # contributions that have left the device
        self._encoded: set[int] = set()  # or stored, so that coding them unasked would reset their residuals
        self._debts: dict[int, torch.Tensor] = {}
        self._new_debts: torch.Tensor | None = None  # which holds those, on an auxiliary peer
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
        self._owed = dict(compression.residuals) if compression else {}

    def commit(self, digest: bytes) -> None:
        if self.result:
            self._carry_what_came_too_late(self.result)
        if self._compression and self.result:
            slots = self._snapshot.slots
            self._snapshot.stream.join()
            self._take_back_what_was_dropped()
            self._compression.commit(digest, slots, self.layout, (self.result, self.delivered()), self._residuals)
        if self._compression:
            for index, debts in self._debts.items():
                self._compression.note_debts(self._snapshot.slots, self.layout.chunks[index], debts)

    def _carry_what_came_too_late(self, result: Buffer) -> None:
        slots = self._snapshot.slots
        ours = {index: chunk for index, chunk in enumerate(self.layout.chunks) if self._seat_id in chunk.scales}
        for index, chunk in ours.items():
            if not self._gains[index]:
                with self._snapshot.stream.entered():
                    own = next(devices.moved([self._own_values(chunk)], devices.HOST))
                self._arrears.note(slots, chunk, own - result.tensor(chunk.start, chunk.dtype, chunk.shape))
        self._arrears.settle(slots, (chunk for index, chunk in ours.items() if self._gains[index]))
        if self.layout.rebases:
            self._arrears.tensors = {}

    def _take_back_what_was_dropped(self) -> None:
        for index, data in self._sent.items():
            chunk = self.layout.chunks[index]
            assert chunk.codec is not None
            sent = decoded(chunk.codec, data, *chunk.shape, wide(chunk.dtype))
            is_dropped = self.delivered().tensor(chunk.start, chunk.dtype, chunk.shape) == 0
            self._residual_of(chunk).add_(sent * is_dropped, alpha=chunk.scales[self._seat_id] * self._gains[index])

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
        return recording.record(self._snapshot.slots, self.layout, self.result, self._coded or {}, codec)

    def needs_work(self, index: int) -> bool:
        """Return whether `contribution` is too slow for the event loop."""
        chunk = self.layout.chunks[index]
        return chunk.codec is not None or not self._is_on_host or self._arrears.touches(self._snapshot.slots, chunk)

    def contribution_again(self, index: int) -> Sequence[memoryview]:
        """Return the same bytes for a chunk that has no codec."""
        if self._is_on_host:
            return self.contribution(index)
        with self._snapshot.stream.entered():  # alone, because coding its neighbours again would reset their residuals
            return [bytes_to_read(next(devices.moved([self._as_it_travels(index).view(torch.uint8)], devices.HOST)))]

    def contribution(self, index: int) -> Sequence[memoryview]:
        chunk = self.layout.chunks[index]
        if self._is_on_host:
            return (
                [bytes_to_read(self._as_it_travels(index))]
                if self.needs_work(index)
                else self._snapshot.read(chunk.pieces)
            )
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
            if chunks[each].reducer == chunks[first].reducer
            and self._seat_id in chunks[each].scales
            and (each == first or each not in self._encoded)
        ]
        with self._snapshot.stream.entered():
            parts = (self._as_it_travels(each).view(torch.uint8) for each in ours)
            self._prepared.update(zip(ours, map(bytes_to_read, devices.moved(parts, devices.HOST)), strict=True))

    def _own_values(self, chunk: Chunk) -> torch.Tensor:
        values = self._snapshot.values(chunk.pieces)
        if not self._arrears.touches(self._snapshot.slots, chunk):
            return values
        return (values + next(devices.moved([self._gather(self._arrears.tensors, chunk)], self._device))).nan_to_num_()

    def _as_it_travels(self, index: int) -> torch.Tensor:
        chunk = self.layout.chunks[index]
        values = self._own_values(chunk)
        self._encoded.add(index)
        if chunk.codec is None:
            return values
        self._gains.pop(index, None)
        values = values.to(wide(chunk.dtype))
        if chunk.is_change:
            values = values - self._gather(self._bases, chunk, self._device)
        if not chunk.has_feedback:
            return encoded(chunk.codec, values)
        owed = self._gather(self._owed, chunk, self._device)
        data = encoded_with_feedback(chunk.codec, values, owed, chunk.scales[self._seat_id], self._residual_of(chunk))
        if chunk.is_taken_back:
            self._sent[index] = data
        return data

    def mean(self, index: int, fill: Fill, missing: Collection[int]) -> memoryview:
        """Have `fill` write a chunk's mean, and return it as it travels. Our own copy is decoded from those bytes."""
        chunk = self.layout.chunks[index]
        if chunk.codec:
            return self._coded_mean(index, chunk.codec, fill, missing)
        self._count(index, missing)
        buffer, start = (self.result, chunk.start) if self.result else (Buffer(chunk.nbytes), 0)
        fill(buffer.tensor(start, chunk.dtype, chunk.shape))
        mean = buffer.bytes[start : start + chunk.nbytes]
        self.hashes[index] = blake3.blake3(mean).digest()
        return mean

    def store(self, index: int, mean: memoryview, missing: Collection[int]) -> bool:
        """Return whether the mean is finite."""
        chunk = self.layout.chunks[index]
        assert self.result is not None
        place = self.result.bytes[chunk.start : chunk.stop]
        out = self.result.tensor(chunk.start, chunk.dtype, chunk.shape)
        if chunk.codec is None:
            copy_bytes(place, mean)
        else:
            values = chunk.values_in([mean])
            if not is_finite(values):
                return False
            self._finish(chunk, values, self._references, out)
            if self._coded is not None and not (chunk.is_change or chunk.is_whole_value):
                self._coded[index] = joined([mean])
            if not self._is_on_host:
                self._travelled[index] = joined([mean])
        self._count(index, missing)
        self.hashes[index] = blake3.blake3(place).digest()
        return chunk.codec is not None or is_finite(out)

    def _count(self, index: int, missing: Collection[int]) -> None:
        """Make the residual fit what this peer's values have really counted with."""
        chunk = self.layout.chunks[index]
        gain = chunk.gain_without(missing) if self._seat_id in chunk.scales and self._seat_id not in missing else 0.0
        self._encoded.add(index)
        self._prepared.pop(index, None)
        if chunk.has_feedback and (gain != 1 or index in self._gains):
            self._debts.pop(index, None)
            with self._snapshot.stream.entered():
                owed = self._gather(self._owed, chunk, self._device)
                if gain and index in self._gains:  # an earlier mean of this chunk has become void
                    self._as_it_travels(index)
                self._residual_of(chunk).copy_(torch.lerp(owed, self._residual_of(chunk), gain) if gain else owed)
        self._gains[index] = gain

    def _finish(self, chunk: Chunk, mean: torch.Tensor, references: Kept, out: torch.Tensor) -> None:
        """Only exactly rounded operations, so that every device gets the same bits."""
        if chunk.is_change:
            mean += self._gather(references, chunk, out.device)
        recording.rounded(mean, out)

    def _coded_mean(self, index: int, codec: Codec, fill: Fill, missing: Collection[int]) -> memoryview:
        chunk = self.layout.chunks[index]
        fill(total := torch.empty(chunk.shape, dtype=wide(chunk.dtype), device="cpu"))
        if self.result is None:
            return self._auxiliary_mean(index, codec, total)
        # Shards move between rounds, so a reducer's error joins its own as a sender. On a device it waits here instead.
        # An audited mean must follow from the contributions alone, so its error goes to the device after all.
        keeps_debts = chunk.has_feedback and not self._is_on_host and not self._is_audited
        exact = total.clone() if chunk.is_taken_back else None
        if keeps_debts and self._compression:
            total += self._gather(self._compression.debts, chunk)
        mean = encoded(codec, total.nan_to_num_()).numpy().data
        self.store(index, mean, missing)
        if chunk.has_feedback:
            result = self.result.tensor(chunk.start, chunk.dtype, chunk.shape).to(total.dtype)
            total -= (result - self._gather(self._references, chunk)) if chunk.is_change else result
            if exact is not None:
                total -= exact.mul_(result == 0)
            if keeps_debts:
                self._debts[index] = total.to(chunk.dtype).nan_to_num_()
            else:
                with self._snapshot.stream.entered():
                    self._residual_of(chunk).add_(next(devices.moved([total], self._device))).nan_to_num_()
        return mean

    def _auxiliary_mean(self, index: int, codec: Codec, total: torch.Tensor) -> memoryview:
        """A peer that sends no values of its own can repay what it rounds away only in later means."""
        chunk = self.layout.chunks[index]
        if not (chunk.has_feedback and self._compression):
            return encoded(codec, total.nan_to_num_()).numpy().data
        owed = self._gather(self._compression.debts, chunk)
        mean, debts = mean_with_feedback(
            codec, total, owed, is_taken_back=chunk.is_taken_back, is_audited=self._is_audited
        )
        if self._new_debts is None:
            self._new_debts = self._compression.room_for_debts(self.layout.nbytes, torch.uint8)
        self._debts[index] = self._new_debts[chunk.start : chunk.stop].view(chunk.dtype).copy_(debts).nan_to_num_()
        return mean.numpy().data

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
