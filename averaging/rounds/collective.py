"""One attempt's all-reduce: each chunk goes to its reducer, and the mean comes back to everyone."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Sequence

import torch

from averaging.background import compute
from averaging.limits import WINDOW_BYTES
from averaging.protocol.round.bans import Blame
from averaging.protocol.round.manifest import Entry, RoundManifest
from averaging.protocol.wire.messages import AveragingMode, Contribution, Mean, Message, Plan
from averaging.rounds.aggregators import Aggregator, Contributions, NonFiniteContributionError
from averaging.rounds.audit.transcript import Transcript
from averaging.rounds.coder import Coder
from averaging.timeouts import SUSPICION_SECONDS

BATCH_BYTES = 2 << 20  # encoded or reduced before any of it is sent
LEAST_LEAD = 2  # chunks

Send = Callable[[str, Message, Sequence[memoryview]], None]
OnSuspect = Callable[[Blame | None], None]


class AttemptError(Exception):
    def __init__(self, reason: str, blame: Blame | None = None, excluded: str = "") -> None:
        super().__init__(reason)
        self.blame = blame
        self.excluded = excluded


def _caught(peer: str, deed: str) -> AttemptError:
    return AttemptError(f"{peer} {deed}", Blame(peer))


class _Shard:
    """A reducer's chunks, which are consecutive, and how far each stage has come through them."""

    def __init__(self, first: int) -> None:
        self.first = self.end = self.sent = self.arrived = self.stored = first

    @property
    def progress(self) -> float:
        return (self.stored - self.first) / (self.end - self.first) if self.end > self.first else 1.0

    def index_at(self, progress: float) -> int:
        return self.first + int(min(1.0, progress) * (self.end - self.first))


class Collective:
    """A member sends a reducer at most a window of chunks beyond the means it holds, which bounds everyone's memory."""

    def __init__(
        self, me: str, plan: Plan, coder: Coder, aggregator: Aggregator, transcript: Transcript, send: Send
    ) -> None:
        self.plan = plan
        self.layout = layout = coder.layout
        self._coder = coder
        self._aggregator = aggregator
        self._transcript = transcript
        self._send = send
        self._peers = plan.peers
        self._seat_ids = {peer: seat_id for seat_id, peer in enumerate(self._peers)}
        self._me = me
        self._seat_id = self._seat_ids[me]
        self._trainers = [seat.peer for seat in plan.seats if seat.offer.mode is not AveragingMode.AUX]
        self._is_trainer = me in self._trainers
        self._shards: dict[int, _Shard] = {}
        for index, chunk in enumerate(layout.chunks):
            self._shards.setdefault(chunk.reducer, _Shard(index)).end = index + 1
        largest = max((chunk.wire_bytes for chunk in layout.chunks), default=1)
        self._window = max(2, WINDOW_BYTES // (len(plan.seats) * max(1, largest)))
        self._batch = max(1, BATCH_BYTES // layout.chunk_bytes)
        self._contributions: dict[int, dict[int, Sequence[memoryview]]] = {}
        self._clipped: dict[int, tuple[int, ...]] = {}  # seats, by chunk
        self._inbox: list[tuple[str, Contribution | Mean, memoryview]] = []
        self._has_mail = asyncio.Event()

    def on_message(self, peer: str, message: Contribution | Mean, payload: memoryview) -> None:
        self._inbox.append((peer, message, payload))
        self._has_mail.set()

    async def run(self, stall_seconds: float, lead_seconds: float, on_suspect: OnSuspect) -> bytes:
        """Return the digest of the result, which is empty on an auxiliary peer."""
        self._lead = lead_seconds / self.layout.least_seconds if self.layout.least_seconds else 1.0
        own = self._shards.setdefault(self._seat_id, _Shard(0))
        awaited = list(self._shards.values()) if self._is_trainer else [own]
        clock = asyncio.get_running_loop()
        last_progress = clock.time()
        while any(shard.stored < shard.end for shard in awaited):
            has_sent = await self._contribute()
            means = self._sort_mail(own)
            complete = self._complete_chunks(own)
            if has_sent or means or complete:
                await self._process(means, complete)
                last_progress = clock.time()
                continue
            await self._wait_for_mail(own, last_progress, stall_seconds, on_suspect)
        return self._manifest().digest() if self._is_trainer else b""

    def clipped(self) -> list[str]:
        """Return the members whose values any reducer has clipped."""
        seat_ids = set().union(*self._clipped.values())
        return [peer for seat_id, peer in enumerate(self._peers) if seat_id in seat_ids]

    def _manifest(self) -> RoundManifest:
        places: dict[tuple[int, ...], int] = {}
        entries = [
            Entry(
                self._coder.hashes[index],
                places.setdefault(tuple(chunk.scales), len(places)),
                self._clipped.get(index, ()),
            )
            for index, chunk in enumerate(self.layout.chunks)
        ]
        return RoundManifest(self.plan, list(places), entries)

    async def _wait_for_mail(self, own: _Shard, since: float, stall_seconds: float, on_suspect: OnSuspect) -> None:
        if await self._has_mail_by(since + min(SUSPICION_SECONDS, stall_seconds)):
            return
        suspect = self._awaited_by(own)
        on_suspect(suspect if suspect and suspect.is_certain else None)
        if not await self._has_mail_by(since + stall_seconds):
            raise AttemptError(f"{self._me} could finish no chunk for {stall_seconds:.3g} s", suspect)
        on_suspect(None)

    async def _has_mail_by(self, deadline: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._has_mail.wait()
        return self._has_mail.is_set()

    def _awaited_by(self, own: _Shard) -> Blame | None:
        """A sender may itself be waiting for another reducer, so only a lone absentee is suspect."""
        if own.stored == own.end:
            behind = [seat_id for seat_id, shard in self._shards.items() if shard.stored < shard.end]
        else:
            behind = list(self.layout.chunks[own.stored].scales.keys() - self._contributions.get(own.stored, {}))
        return Blame(self._peers[behind[0]], own.stored < own.end) if len(behind) == 1 else None

    async def _contribute(self) -> bool:
        """Send the next few chunks that the windows allow, and return whether there were any."""
        chunks = self.layout.chunks
        due: list[int] = []
        # Shards move abreast. Otherwise some links finish early, and the rest cannot use the bandwidth that they free.
        front = min(shard.progress for shard in self._shards.values()) + self._lead
        for shard in self._shards.values():
            limit = min(
                shard.end,
                shard.index_at(front) + LEAST_LEAD,
                shard.stored + self._window,
                shard.sent + max(1, self._batch // len(self._shards)),
            )
            due += range(shard.sent, limit)
            shard.sent = max(shard.sent, limit)
        ours = [index for index in due if self._seat_id in chunks[index].scales]
        to_encode = sum(chunks[index].nbytes for index in ours if self._coder.needs_work(index))
        parts = await compute(lambda: [self._coder.contribution(index) for index in ours], to_encode)
        for index, values in zip(ours, parts, strict=True):
            self._transcript.on_contributed(index, values)
            if (reducer := chunks[index].reducer) == self._seat_id:
                self._contributions.setdefault(index, {})[reducer] = values
            else:
                self._send(self._peers[reducer], Contribution(self.plan.round_id, index), values)
        return bool(due)

    def _sort_mail(self, own: _Shard) -> dict[int, memoryview]:
        """File the contributions that have arrived, and return the means. Repeats are dropped."""
        inbox, self._inbox = self._inbox, []
        means = {}
        self._has_mail.clear()
        for peer, message, payload in inbox:
            index = message.chunk
            seat_id = self._seat_ids[peer]
            if index >= len(self.layout.chunks) or len(payload) != self.layout.chunks[index].wire_bytes:
                raise _caught(peer, "sent a chunk that does not fit the plan")
            chunk = self.layout.chunks[index]
            if isinstance(message, Contribution):
                if chunk.reducer != self._seat_id or seat_id not in chunk.scales or index >= own.stored + self._window:
                    raise _caught(peer, "sent a contribution that was not due")
                if index >= own.stored:
                    self._contributions.setdefault(index, {}).setdefault(seat_id, [payload])
            elif not self._may_be_ready(index, seat_id):
                raise _caught(peer, "sent a mean that was not due")
            elif index == self._shards[seat_id].arrived:
                self._shards[seat_id].arrived += 1
                means[index] = payload
                self._clipped[index] = message.clipped
        return means

    def _may_be_ready(self, index: int, reducer: int) -> bool:
        chunk = self.layout.chunks[index]
        if chunk.reducer != reducer or not self._is_trainer or index > self._shards[reducer].arrived:
            return False
        return self._seat_id not in chunk.scales or index < self._shards[reducer].sent

    def _complete_chunks(self, own: _Shard) -> dict[int, Contributions]:
        complete: dict[int, Contributions] = {}
        for index in range(own.stored, min(own.end, own.stored + self._batch)):
            if len(self._contributions.get(index, ())) < len(self.layout.chunks[index].scales):
                break
            complete[index] = self._contributions.pop(index, {})
        return complete

    async def _process(self, means: dict[int, memoryview], complete: dict[int, Contributions]) -> None:
        chunks = self.layout.chunks
        work = functools.partial(self._store_and_reduce, means, complete)
        reduced = await compute(work, sum(chunks[index].nbytes for index in [*means, *complete]))
        for index in [*means, *complete]:
            self._shards[chunks[index].reducer].stored += 1
        for index, mean in reduced.items():
            for peer in self._trainers:
                if peer != self._me:
                    self._send(peer, Mean(self.plan.round_id, index, self._clipped.get(index, ())), [mean])

    def _store_and_reduce(
        self, means: dict[int, memoryview], complete: dict[int, Contributions]
    ) -> dict[int, memoryview]:
        for index, mean in means.items():
            if not self._coder.store(index, mean):
                raise _caught(self._peers[self.layout.chunks[index].reducer], "sent a mean that is not finite")
            self._transcript.on_mean(index, mean, {})
        return {index: self._reduce(index, contributions) for index, contributions in complete.items()}

    def _reduce(self, index: int, contributions: Contributions) -> memoryview:
        def fill(out: torch.Tensor) -> None:
            self._clipped[index] = self._aggregator.aggregate(self.layout.chunks[index], contributions, out)

        try:
            mean = self._coder.mean(index, fill)
        except NonFiniteContributionError as error:
            raise _caught(self._peers[error.seat_id], "sent values that are not finite") from None
        self._transcript.on_mean(index, mean, contributions)
        return mean
