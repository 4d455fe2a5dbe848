"""One try at a round with one group. It puts a coder, an aggregator, the collective and the audit together."""

import asyncio
import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from averaging.background import compute
from averaging.limits import MAX_ASSISTED_BYTES
from averaging.protocol.round import events
from averaging.protocol.round.audit import audited_reducers
from averaging.protocol.round.bans import Blame
from averaging.protocol.round.rates import lead_seconds, limiting_rate
from averaging.protocol.round.topology import ANY_SIZE, Topology
from averaging.protocol.wire.audit_messages import AuditMessage, Held
from averaging.protocol.wire.messages import AveragingMode, Contribution, Mean, Plan
from averaging.rounds.aggregators import Aggregator
from averaging.rounds.audit.auditor import Auditor
from averaging.rounds.audit.transcript import Transcript
from averaging.rounds.coder import Coder
from averaging.rounds.collective import AttemptError, Collective, Send
from averaging.rounds.compression import Compression
from averaging.rounds.layout import Layout, Terms
from averaging.tensors.average import Average
from averaging.tensors.buffers import BufferPool
from averaging.tensors.slots import Kind
from averaging.tensors.snapshot import Snapshot
from averaging.timeouts import ROUND_STALL_SECONDS

BYTES_PER_SLOT = 1024  # about as slow to copy as one slot is to lay out

Data = Contribution | Mean | AuditMessage


@dataclass(frozen=True)
class RoundSettings:
    """What holds for all the rounds of a peer."""

    topology: Topology = ANY_SIZE
    compression: Compression | None = None
    aggregator: type[Aggregator] = Aggregator
    audits: bool = False
    alpha: float = 1.0
    allreduce_timeout: float | None = None
    next_chunk_timeout: float | None = None


@dataclass(frozen=True)
class Work:
    """What one round works on, in all its attempts."""

    snapshot: Snapshot
    pool: BufferPool
    records: bool = False  # keep the means as they travelled, for joiners


class Attempt:
    """Every method runs on the event loop, but for `_prepare`."""

    def __init__(self, me: str, plan: Plan, work: Work, settings: RoundSettings, send: Send) -> None:
        self.plan = plan
        self.weights = settings.aggregator.weights(plan)
        self._me = me
        self._members = set(plan.peers)
        self._seat_id = plan.peers.index(me)
        self._work = work
        self._settings = settings
        self._send = send
        self._collective: Collective | None = None
        self._auditor: Auditor | None = None
        self._early: list[tuple[str, Contribution | Mean, memoryview]] = []  # until the collective exists
        self._early_held: dict[str, Held] = {}  # all of the audit that can come before we hold our own means

    def on_message(self, peer: str, message: Data, payload: memoryview) -> None:
        if peer not in self._members:
            return
        if isinstance(message, Contribution | Mean):
            if self._collective:
                self._collective.on_message(peer, message, payload)
            else:
                self._early.append((peer, message, payload))
        elif self._auditor:
            self._auditor.on_message(peer, message, payload)
        elif isinstance(message, Held):
            self._early_held.setdefault(peer, message)

    async def run(self, trusted: Collection[str], round_trip: float, tell: Callable[[events.Event], None]) -> None:
        """Tell the protocol how it goes. With an audit it ends only by being cancelled, as other voters may still ask.

        :param trusted: the reducers whose shards need no audit.
        """
        round_id = self.plan.round_id
        stall_seconds = self._settings.next_chunk_timeout or ROUND_STALL_SECONDS
        slots = self._work.snapshot.slots
        frozen_bytes = sum(
            slot.nbytes for slot in slots if slot.kind is Kind.VALUE and not (slot.active or slot.is_spare)
        )
        try:
            async with asyncio.timeout(self._settings.allreduce_timeout):
                prepare = functools.partial(self._prepare, trusted)
                transcript, aggregator = await compute(prepare, len(slots) * BYTES_PER_SLOT + frozen_bytes)
                self._collective = Collective(self._me, self.plan, self._coder, aggregator, transcript, self._send)
                while self._early:
                    self._collective.on_message(*self._early.pop(0))
                lead = lead_seconds(self.plan, round_trip)
                digest = await self._collective.run(
                    stall_seconds, lead, lambda who: tell(events.Stalled(round_id, who))
                )
            if not transcript.reducers:
                return tell(events.Reduced(round_id, digest))
            self._auditor = Auditor(self._me, self.plan, transcript, aggregator, self._send)
            for peer, held in self._early_held.items():
                self._auditor.on_message(peer, held, memoryview(b""))
            await self._auditor.run(stall_seconds, lambda: tell(events.Reduced(round_id, digest)))
        except AttemptError as error:
            tell(events.ReduceFailed(round_id, str(error), error.excluded, error.blame))
        except TimeoutError:
            tell(events.ReduceFailed(round_id, f"the allreduce_timeout of {self._me} ran out", blame=Blame(self._me)))

    def clipped(self) -> list[str]:
        return self._settings.aggregator.cut_down(self.plan) + (self._collective.clipped() if self._collective else [])

    def uncredited(self) -> list[str]:
        """Clipping also cuts down honest work, and a bound does not."""
        return self.clipped() if self._settings.aggregator.is_bounded else []

    def liars(self) -> list[str]:
        findings = self._auditor.audit.findings.values() if self._auditor else ()
        return [each.blame.peer for each in findings if each.is_lie]

    def average(self, digest: bytes) -> Average | None:
        """Return the result of an attempt that has committed. An auxiliary peer has none."""
        coder = self._coder
        if coder.result is None:
            return None
        return Average(
            self._work.snapshot,
            coder.result,
            coder.layout.offsets,
            [seat.offer.template for seat, weight in zip(self.plan.seats, self.weights, strict=True) if weight],
            bool(self.plan.seats[self._seat_id].offer.excluded),
            self._settings.alpha,
            functools.partial(coder.commit, digest),
            coder.record,
            coder.delivered,
        )

    def _prepare(self, trusted: Collection[str]) -> tuple[Transcript, Aggregator]:
        snapshot, pool, records = self._work.snapshot, self._work.pool, self._work.records
        layout = Layout(snapshot.slots, self._terms())
        audited = audited_reducers(self.plan, {chunk.reducer for chunk in layout.chunks}, trusted.__contains__)
        compression, is_audited = self._settings.compression, self._seat_id in audited
        self._coder = Coder(layout, self._seat_id, snapshot, pool, compression, records=records, is_audited=is_audited)
        frozen = [each for each in layout.offsets if snapshot.slots[each].kind is Kind.VALUE and each not in snapshot]
        if frozen and snapshot.has_values:
            snapshot.add_frozen(frozen)
            if (name := snapshot.first_non_finite(frozen)) and not self.plan.seats[self._seat_id].offer.excluded:
                raise AttemptError(f"{self._me} holds non-finite values", excluded=f"{name} holds NaN or infinity")
        return Transcript(self._coder, audited), self._settings.aggregator(layout, self.plan)

    def _terms(self) -> Terms:
        offers = [seat.offer for seat in self.plan.seats]
        references = {(offer.last_round, offer.references) for offer in offers if offer.mode is not AveragingMode.AUX}
        return Terms(
            self.weights,
            [offer.active for offer in offers],
            [seat.share for seat in self.plan.seats],
            limiting_rate(self.plan),
            self._settings.compression.codec if self._settings.compression else None,
            references.pop()[1] if len(references) == 1 else None,
            self._settings.aggregator.is_linear,
            self.plan.is_partial,
            self._settings.aggregator.is_bounded,
            math.inf if self._work.snapshot.has_values else MAX_ASSISTED_BYTES,
        )
