"""One attempt's all-reduce: each chunk goes to its reducer, and the mean comes back to everyone."""

import asyncio
import functools
from collections.abc import Callable, Sequence

import blake3
import msgspec

from averaging.background import compute
from averaging.protocol.messages import AveragingMode, Contribution, Mean, Plan
from averaging.rounds.early import Arrival
from averaging.tensors.buffers import Buffer, BufferPool
from averaging.tensors.layout import Layout
from averaging.tensors.reduction import NonFiniteContributionError, Reducer
from averaging.tensors.slots import Role
from averaging.tensors.snapshot import Snapshot, is_finite

WINDOW_BYTES = 32 << 20  # of contributions that wait at one reducer
CHUNKS_PER_BATCH = 2  # reduced before their means are sent
BYTES_PER_SLOT = 1024  # about as slow to copy as one slot is to lay out

SendChunk = Callable[[str, Contribution | Mean, Sequence[memoryview]], None]


class ExchangeError(Exception):
    def __init__(self, reason: str, excluded: str = "") -> None:
        super().__init__(reason)
        self.excluded = excluded


class _Shard:
    """A reducer's chunks, which are consecutive, and how far each stage has come through them."""

    def __init__(self, first: int) -> None:
        self.end = self.sent = self.arrived = self.stored = first


class Exchange:
    """A member sends a reducer at most a window of chunks beyond the means it holds, which bounds everyone's memory."""

    layout: Layout
    result: Buffer

    def __init__(self, me: str, plan: Plan, snapshot: Snapshot, pool: BufferPool, send: SendChunk) -> None:
        self.plan = plan
        self._snapshot, self._pool, self._send = snapshot, pool, send
        self._peers = plan.peers
        self._ranks = {peer: rank for rank, peer in enumerate(self._peers)}
        self._me, self._rank = me, self._ranks[me]
        self._trainers = [seat.peer for seat in plan.seats if seat.offer.mode is not AveragingMode.AUX]
        self._is_trainer = me in self._trainers
        self._shards: dict[int, _Shard] = {}
        self._contributions: dict[int, dict[int, Sequence[memoryview]]] = {}
        self._hashes: dict[int, bytes] = {}
        self._inbox: list[Arrival] = []
        self._has_mail = asyncio.Event()

    def on_chunk(self, peer: str, message: Contribution | Mean, payload: memoryview) -> None:
        if peer in self._ranks:
            self._inbox.append((peer, message, payload))
            self._has_mail.set()

    async def run(self, stall_seconds: float) -> bytes:
        """Return the digest of the result, which is empty on an auxiliary peer."""
        await compute(self._prepare, len(self._snapshot.slots) * BYTES_PER_SLOT + self._frozen_bytes())
        own = self._shards.setdefault(self._rank, _Shard(0))
        awaited = list(self._shards.values()) if self._is_trainer else [own]
        clock = asyncio.get_running_loop()
        last_progress = clock.time()
        while any(shard.stored < shard.end for shard in awaited):
            self._contribute()
            means = self._sort_mail(own)
            complete = self._complete_chunks(own)
            if means or complete:
                await self._process(means, complete)
                last_progress = clock.time()
                continue
            try:
                async with asyncio.timeout_at(last_progress + stall_seconds):
                    await self._has_mail.wait()
            except TimeoutError:
                raise ExchangeError(f"{self._me} could finish no chunk for {stall_seconds:.3g} s") from None
        if not self._is_trainer:
            return b""
        hashes = (self._hashes[index] for index in range(len(self.layout.chunks)))
        return blake3.blake3(b"".join([msgspec.msgpack.encode(self.plan), *hashes])).digest()

    def _frozen_bytes(self) -> int:
        return sum(slot.nbytes for slot in self._snapshot.slots if slot.role is Role.VALUE and not slot.active)

    def _prepare(self) -> None:
        offers, snapshot = [seat.offer for seat in self.plan.seats], self._snapshot
        weights, shares = [offer.counted_weight for offer in offers], [seat.share for seat in self.plan.seats]
        layout = self.layout = Layout(snapshot.slots, weights, [offer.active for offer in offers], shares)
        for index, chunk in enumerate(layout.chunks):
            self._shards.setdefault(chunk.reducer, _Shard(index)).end = index + 1
        self._window = max(2, WINDOW_BYTES // (len(offers) * layout.chunk_bytes))
        self._reducer = Reducer(min(layout.chunk_bytes, layout.nbytes))
        if not self._is_trainer:
            return
        self.result = self._pool.take(layout.nbytes, pinned=snapshot.pinned)
        frozen = [
            index for index in layout.offsets if snapshot.slots[index].role is Role.VALUE and index not in snapshot
        ]
        if frozen:
            snapshot.add_frozen(frozen)
            if (name := snapshot.first_non_finite(frozen)) and not offers[self._rank].excluded:
                raise ExchangeError(f"{self._me} holds non-finite values", f"{name} holds NaN or infinity")

    def _contribute(self) -> None:
        for reducer, shard in self._shards.items():
            while shard.sent < min(shard.end, shard.stored + self._window):
                index, chunk = shard.sent, self.layout.chunks[shard.sent]
                shard.sent += 1
                if self._rank not in chunk.scales:
                    continue
                values = self._snapshot.read(chunk.pieces)
                if reducer == self._rank:
                    self._contributions.setdefault(index, {})[reducer] = values
                else:
                    self._send(self._peers[reducer], Contribution(self.plan.round_id, index), values)

    def _sort_mail(self, own: _Shard) -> dict[int, memoryview]:
        """File the contributions that have arrived, and return the means. Repeats are dropped."""
        inbox, self._inbox, means = self._inbox, [], {}
        self._has_mail.clear()
        for peer, message, payload in inbox:
            index, rank = message.chunk, self._ranks[peer]
            if index >= len(self.layout.chunks) or len(payload) != self.layout.chunks[index].nbytes:
                raise ExchangeError(f"{peer} sent a chunk that does not fit the plan")
            chunk = self.layout.chunks[index]
            if isinstance(message, Contribution):
                if chunk.reducer != self._rank or rank not in chunk.scales or index >= own.stored + self._window:
                    raise ExchangeError(f"{peer} sent a contribution that was not due")
                if index >= own.stored:
                    self._contributions.setdefault(index, {}).setdefault(rank, [payload])
            elif chunk.reducer != rank or not self._is_trainer or index > self._shards[rank].arrived:
                raise ExchangeError(f"{peer} sent a mean that was not due")
            elif index == self._shards[rank].arrived:
                self._shards[rank].arrived += 1
                means[index] = payload
        return means

    def _complete_chunks(self, own: _Shard) -> dict[int, dict[int, Sequence[memoryview]]]:
        complete = {}
        for index in range(own.stored, min(own.end, own.stored + CHUNKS_PER_BATCH)):
            if len(self._contributions.get(index, ())) < len(self.layout.chunks[index].scales):
                break
            complete[index] = self._contributions.pop(index, {})
        return complete

    async def _process(
        self, means: dict[int, memoryview], complete: dict[int, dict[int, Sequence[memoryview]]]
    ) -> None:
        chunks = self.layout.chunks
        work = functools.partial(self._store_and_reduce, means, complete)
        reduced = await compute(work, sum(chunks[index].nbytes for index in [*means, *complete]))
        for index in [*means, *complete]:
            self._shards[chunks[index].reducer].stored += 1
        for index, mean in reduced.items():
            for peer in self._trainers:
                if peer != self._me:
                    self._send(peer, Mean(self.plan.round_id, index), [mean])

    def _store_and_reduce(
        self, means: dict[int, memoryview], complete: dict[int, dict[int, Sequence[memoryview]]]
    ) -> dict[int, memoryview]:
        for index, mean in means.items():
            chunk = self.layout.chunks[index]
            self.result.bytes[chunk.start : chunk.stop] = mean
            if not is_finite(self.result.tensor(chunk.start, chunk.dtype, chunk.shape)):
                raise ExchangeError(f"{self._peers[chunk.reducer]} sent a mean that is not finite")
            self._hashes[index] = blake3.blake3(self.result.bytes[chunk.start : chunk.stop]).digest()
        return {index: self._reduce(index, contributions) for index, contributions in complete.items()}

    def _reduce(self, index: int, contributions: dict[int, Sequence[memoryview]]) -> memoryview:
        chunk = self.layout.chunks[index]
        buffer, start = (self.result, chunk.start) if self._is_trainer else (Buffer(chunk.nbytes), 0)
        try:
            self._reducer.reduce(chunk, contributions, buffer.tensor(start, chunk.dtype, chunk.shape))
        except NonFiniteContributionError as error:
            raise ExchangeError(f"{self._peers[error.rank]} sent values that are not finite") from None
        mean = buffer.bytes[start : start + chunk.nbytes]
        self._hashes[index] = blake3.blake3(mean).digest()
        return mean
