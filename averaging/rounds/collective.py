"""One attempt's all-reduce: each chunk goes to its reducer, and the mean comes back to everyone."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Sequence

import blake3
import msgspec

from averaging.background import compute
from averaging.limits import WINDOW_BYTES
from averaging.protocol.round.audit import audited_reducers
from averaging.protocol.round.bans import Blame
from averaging.protocol.round.rates import limiting_rate
from averaging.protocol.wire.audit_messages import AuditMessage, Held
from averaging.protocol.wire.messages import AveragingMode, Contribution, Mean, Plan
from averaging.rounds import aggregators
from averaging.rounds.audit.auditor import AuditError, Auditor
from averaging.rounds.coder import Forge, Workspace
from averaging.rounds.compression import Compression
from averaging.rounds.layout import Layout, Terms
from averaging.rounds.reduction import NonFiniteContributionError
from averaging.tensors.buffers import BufferPool
from averaging.tensors.slots import Kind
from averaging.tensors.snapshot import Snapshot
from averaging.timeouts import SUSPICION_SECONDS

BATCH_BYTES = 2 << 20  # encoded or reduced before any of it is sent
LEAST_LEAD = 2  # chunks
BYTES_PER_SLOT = 1024  # about as slow to copy as one slot is to lay out

SendChunk = Callable[[str, Contribution | Mean | AuditMessage, Sequence[memoryview]], None]
OnSuspect = Callable[[Blame | None], None]


class ExchangeError(Exception):
    def __init__(self, reason: str, blame: Blame | None = None, excluded: str = "") -> None:
        super().__init__(reason)
        self.blame = blame
        self.excluded = excluded


def _caught(peer: str, deed: str) -> ExchangeError:
    return ExchangeError(f"{peer} {deed}", Blame(peer))


class _Shard:
    """A reducer's chunks, which are consecutive, and how far each stage has come through them."""

    def __init__(self, first: int) -> None:
        self.first = self.end = self.sent = self.arrived = self.stored = first

    @property
    def progress(self) -> float:
        return (self.stored - self.first) / (self.end - self.first) if self.end > self.first else 1.0

    def index_at(self, progress: float) -> int:
        return self.first + int(min(1.0, progress) * (self.end - self.first))


class Exchange:
    """A member sends a reducer at most a window of chunks beyond the means it holds, which bounds everyone's memory."""

    layout: Layout
    workspace: Workspace

    def __init__(
        self,
        me: str,
        plan: Plan,
        snapshot: Snapshot,
        pool: BufferPool,
        compression: Compression | None,
        clips: bool,
        send: SendChunk,
    ) -> None:
        self.plan = plan
        self.keeps_coded_means = False
        self.is_trusted: Callable[[str], bool] = lambda peer: True  # so that its shard needs no audit
        self.forge: Forge = lambda mean: None
        self._auditor: Auditor | None = None
        self._early_held: dict[str, Held] = {}  # all that can come before we hold our own means
        self._snapshot = snapshot
        self._pool = pool
        self._compression = compression
        self._send = send
        self._peers = plan.peers
        self._clips = clips
        self.weights = _weights(plan, clips)
        self._seat_ids = {peer: seat_id for seat_id, peer in enumerate(self._peers)}
        self._me = me
        self._seat_id = self._seat_ids[me]
        self._trainers = [seat.peer for seat in plan.seats if seat.offer.mode is not AveragingMode.AUX]
        self._is_trainer = me in self._trainers
        self._shards: dict[int, _Shard] = {}
        self._contributions: dict[int, dict[int, Sequence[memoryview]]] = {}
        self._inbox: list[tuple[str, Contribution | Mean, memoryview]] = []
        self._has_mail = asyncio.Event()

    def on_chunk(self, peer: str, message: Contribution | Mean | AuditMessage, payload: memoryview) -> None:
        if peer not in self._seat_ids:
            return
        if isinstance(message, Contribution | Mean):
            self._inbox.append((peer, message, payload))
            self._has_mail.set()
        elif self._auditor:
            self._auditor.on_message(peer, message, payload)
        elif isinstance(message, Held):
            self._early_held.setdefault(peer, message)

    async def audit(self, stall_seconds: float, on_passed: Callable[[], None]) -> None:
        """Check the reducers, after `run`. With any to check, it returns only by being cancelled."""
        if not self.workspace.audited:
            return on_passed()
        auditor = self._auditor = Auditor(self._me, self.plan, self.workspace, [*self.workspace.audited], self._send)
        for peer, held in self._early_held.items():
            auditor.on_message(peer, held, memoryview(b""))
        try:
            await auditor.run(stall_seconds, on_passed)
        except AuditError as error:
            raise ExchangeError(str(error), error.blame) from None

    def liars(self) -> list[str]:
        findings = self._auditor.audit.findings.values() if self._auditor else ()
        return [each.blame.peer for each in findings if each.is_lie]

    async def run(self, stall_seconds: float, lead_seconds: float, on_suspect: OnSuspect) -> bytes:
        """Return the digest of the result, which is empty on an auxiliary peer."""
        await compute(self._prepare, len(self._snapshot.slots) * BYTES_PER_SLOT + self._frozen_bytes())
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
        if not self._is_trainer:
            return b""
        hashes = (self.workspace.hashes[index] for index in range(len(self.layout.chunks)))
        return blake3.blake3(b"".join([msgspec.msgpack.encode([self.plan, self.clipped()]), *hashes])).digest()

    def clipped(self) -> list[str]:
        """Return the members whose values any reducer has clipped."""
        seat_ids = set().union(*self.workspace.clipped.values())
        return [peer for seat_id, peer in enumerate(self._peers) if seat_id in seat_ids]

    async def _wait_for_mail(self, own: _Shard, since: float, stall_seconds: float, on_suspect: OnSuspect) -> None:
        if await self._has_mail_by(since + min(SUSPICION_SECONDS, stall_seconds)):
            return
        suspect = self._awaited_by(own)
        on_suspect(suspect if suspect and suspect.is_certain else None)
        if not await self._has_mail_by(since + stall_seconds):
            raise ExchangeError(f"{self._me} could finish no chunk for {stall_seconds:.3g} s", suspect)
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

    def _frozen_bytes(self) -> int:
        return sum(slot.nbytes for slot in self._snapshot.slots if slot.kind is Kind.VALUE and not slot.active)

    def _prepare(self) -> None:
        offers = [seat.offer for seat in self.plan.seats]
        snapshot = self._snapshot
        layout = self.layout = Layout(snapshot.slots, _terms(self.plan, self.weights, self._compression, self._clips))
        for index, chunk in enumerate(layout.chunks):
            self._shards.setdefault(chunk.reducer, _Shard(index)).end = index + 1
        largest = max((chunk.wire_bytes for chunk in layout.chunks), default=1)
        self._window = max(2, WINDOW_BYTES // (len(offers) * max(1, largest)))
        self._batch = max(1, BATCH_BYTES // layout.chunk_bytes)
        self.workspace = Workspace(layout, self._seat_id, snapshot, self._pool, self._compression)
        self.workspace.coded = {} if self.keeps_coded_means else None
        self.workspace.audited = audited_reducers(self.plan, self._shards, self.is_trusted)
        if not self._is_trainer:
            return
        frozen = [
            index for index in layout.offsets if snapshot.slots[index].kind is Kind.VALUE and index not in snapshot
        ]
        if frozen:
            snapshot.add_frozen(frozen)
            if (name := snapshot.first_non_finite(frozen)) and not offers[self._seat_id].excluded:
                raise ExchangeError(f"{self._me} holds non-finite values", excluded=f"{name} holds NaN or infinity")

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
        to_encode = sum(chunks[index].nbytes for index in ours if self.workspace.needs_work(index))
        parts = await compute(lambda: [self.workspace.contribution(index) for index in ours], to_encode)
        for index, values in zip(ours, parts, strict=True):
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
                self.workspace.clipped[index] = message.clipped
        return means

    def _may_be_ready(self, index: int, reducer: int) -> bool:
        chunk = self.layout.chunks[index]
        if chunk.reducer != reducer or not self._is_trainer or index > self._shards[reducer].arrived:
            return False
        return self._seat_id not in chunk.scales or index < self._shards[reducer].sent

    def _complete_chunks(self, own: _Shard) -> dict[int, dict[int, Sequence[memoryview]]]:
        complete = {}
        for index in range(own.stored, min(own.end, own.stored + self._batch)):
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
                    self._send(peer, Mean(self.plan.round_id, index, self.workspace.clipped.get(index, ())), [mean])

    def _store_and_reduce(
        self, means: dict[int, memoryview], complete: dict[int, dict[int, Sequence[memoryview]]]
    ) -> dict[int, memoryview]:
        for index, mean in means.items():
            if not self.workspace.store(index, mean):
                raise _caught(self._peers[self.layout.chunks[index].reducer], "sent a mean that is not finite")
        try:
            return {index: self.workspace.reduce(index, parts, self.forge) for index, parts in complete.items()}
        except NonFiniteContributionError as error:
            raise _caught(self._peers[error.seat_id], "sent values that are not finite") from None


def _weights(plan: Plan, clips: bool) -> list[float]:
    weights = [seat.offer.counted_weight for seat in plan.seats]
    idle = [seat.offer.is_idle for seat in plan.seats]
    if not any(weights):
        return [float(is_idle) for is_idle in idle]
    if not clips:
        return weights
    capped = aggregators.capped(weights)
    token = aggregators.IDLE_SHARE * max(capped)
    return [token if is_idle else weight for weight, is_idle in zip(capped, idle, strict=True)]


def _terms(plan: Plan, weights: list[float], compression: Compression | None, clips: bool) -> Terms:
    offers = [seat.offer for seat in plan.seats]
    references = {(offer.last_round, offer.references) for offer in offers if offer.mode is not AveragingMode.AUX}
    return Terms(
        weights,
        [offer.active for offer in offers],
        [seat.share for seat in plan.seats],
        limiting_rate(plan),
        compression.codec if compression else None,
        references.pop()[1] if len(references) == 1 else None,
        clips,
        plan.is_partial,
    )
