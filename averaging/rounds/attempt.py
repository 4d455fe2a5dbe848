"""One try at a round with one group. It puts a coder, an aggregator, the collective and the audit together."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch

from averaging.background import compute
from averaging.limits import MAX_ASSISTED_BYTES, MAX_EARLY_BYTES
from averaging.protocol.round import events
from averaging.protocol.round.audit import audited_reducers
from averaging.protocol.round.bans import Blame
from averaging.protocol.round.division import AttemptError, Division
from averaging.protocol.round.manifest import Tally
from averaging.protocol.round.rates import lead_seconds, limiting_rate
from averaging.protocol.round.roll import Roll, in_bits
from averaging.protocol.round.topology import ANY_SIZE, Topology
from averaging.protocol.run.positions import best_of
from averaging.protocol.wire.audit_messages import AuditMessage, Held
from averaging.protocol.wire.messages import AveragingMode, Contribution, Mean, Plan
from averaging.rounds.aggregators import Aggregator
from averaging.rounds.arrears import Arrears
from averaging.rounds.audit.auditor import Auditor
from averaging.rounds.audit.transcript import Transcript
from averaging.rounds.coder import Coder
from averaging.rounds.collective import Chunked, Collective, Links, Mail, Workshop
from averaging.rounds.compression import Compression
from averaging.rounds.early import BYTES_PER_ENTRY
from averaging.rounds.layout import Layout, Terms
from averaging.rounds.overheard import Overheard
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
    arrears: Arrears = field(default_factory=Arrears)


@dataclass
class Work:
    """What one round works on, in all its attempts."""

    snapshot: Snapshot
    pool: BufferPool
    records: bool = False  # keep the means as they travelled, for joiners
    last_attempt: tuple[bytes, Layout] | None = None  # its id and layout, once values of it may have left


class Attempt:
    """Every method runs on the event loop, but for `_prepare`."""

    def __init__(
        self,
        me: str,
        plan: Plan,
        work: Work,
        settings: RoundSettings,
        links: Links,
        tell: Callable[[events.Event], None],
    ) -> None:
        """:param tell: lets the protocol know how it goes."""
        self.plan = plan
        self.began = time.monotonic()
        self.weights = settings.aggregator.weights(plan)
        self._me = me
        self._seat_id = plan.seat_ids[me]
        self._work = work
        self._settings = settings
        self._links = links
        self._tell = tell
        self._roll = Roll()
        self._collective: Collective | None = None
        self._auditor: Auditor | None = None
        self._is_being_audited = False
        self._early: list[Mail] = []  # until the collective exists
        self._ahead: list[Chunked] = []  # of the roll that this peer knows
        self._ahead_bytes = 0
        self._held: dict[str, Held] = {}  # each member's latest, which is all of an audit that can come before ours
        self._is_reopened = asyncio.Event()

    def on_message(self, peer: str, message: Data, payload: memoryview) -> None:
        if (seat_id := self.plan.seat_ids.get(peer)) is None:
            return
        if isinstance(message, Contribution | Mean):
            return self._post_in_turn((seat_id, message, payload))
        if isinstance(message, Held):
            self._held[peer] = message
        if self._auditor and peer in self._held and self._held[peer].dropped == self._auditor.dropped:
            self._auditor.on_message(peer, message, payload)

    def on_roll(self, roll: Roll) -> None:
        self._roll = roll
        if self._collective and roll.is_confirmed and roll.dropped != self._collective.roll.dropped:
            self._is_reopened.set()
            if self._auditor:
                self._auditor.stop()
        self._post(roll)
        ahead, self._ahead, self._ahead_bytes = self._ahead, [], 0
        for mail in ahead:
            self._post_in_turn(mail)
        asyncio.get_running_loop().call_soon(self._drop_those_who_cannot_be_audited)

    async def run(self, is_trusted: Callable[[str], bool], round_trip: float) -> None:
        """It ends only by a failure or by being cancelled, because until the decision the others may need more of it.

        :param is_trusted: says whether a reducer's shard needs no audit.
        """
        round_id = self.plan.round_id
        stall_seconds = self._settings.next_chunk_timeout or ROUND_STALL_SECONDS
        slots = self._work.snapshot.slots
        frozen_bytes = sum(
            slot.nbytes for slot in slots if slot.kind is Kind.VALUE and not (slot.active or slot.is_spare)
        )
        seconds = self._settings.allreduce_timeout
        deadline = None if seconds is None else time.monotonic() + seconds
        try:
            async with asyncio.timeout_at(deadline):
                prepare = functools.partial(self._prepare, audited_reducers(self.plan, is_trusted))
                workshop = self._workshop = await compute(prepare, len(slots) * BYTES_PER_SLOT + frozen_bytes)
            self._work.last_attempt = round_id, workshop.coder.layout
            lead = lead_seconds(self.plan, round_trip)
            collective = self._collective = Collective(self._me, workshop, lead, self._links, self._tell)
            for mail in self._early:
                collective.on_mail(mail)
            self._early = []
            while True:
                self._is_being_audited = workshop.transcript.is_audited
                self._drop_those_who_cannot_be_audited()
                async with asyncio.timeout_at(deadline):
                    digest = await collective.settle(stall_seconds)
                self._is_reopened.clear()
                await self._vouch_for(digest, collective, is_trusted, stall_seconds)
                await self._is_reopened.wait()
        except AttemptError as error:
            self._tell(events.ReduceFailed(round_id, str(error), error.excluded, error.blame))
        except TimeoutError:
            reason = f"the allreduce_timeout of {self._me} ran out"
            self._tell(events.ReduceFailed(round_id, reason, blame=Blame(self._me)))

    async def _vouch_for(
        self, digest: bytes, collective: Collective, is_trusted: Callable[[str], bool], stall_seconds: float
    ) -> None:
        dropped, listings = collective.roll.dropped, collective.sender.listings.values()
        reducers = set(audited_reducers(self.plan, is_trusted, dropped)) & {each.reducer for each in listings}
        excused = frozenset[int]().union(*(each.missing for each in listings if not reducers))

        def report() -> None:
            self._is_being_audited = False
            self._tell(events.Reduced(self.plan.round_id, digest, dropped, excused))

        if not reducers:
            self._auditor = None
            return report()
        self._auditor = Auditor(self._me, self._workshop, collective, reducers, self._links)
        for peer, held in list(self._held.items()):
            self.on_message(peer, held, memoryview(b""))
        return await self._auditor.run(stall_seconds, report)

    def _post_in_turn(self, mail: Chunked) -> None:
        """A chunk waits until a voter has said what its sender already knows."""
        seat_id, message, _ = mail
        is_behind_a_voter = self.plan.peers[seat_id] in self.plan.voters or not self.plan.home_reducers
        if is_behind_a_voter or in_bits(message.dropped) <= self._roll.dropped:
            return self._post(mail)
        self._ahead.append(mail)
        self._ahead_bytes += len(mail[2]) + BYTES_PER_ENTRY
        if self._ahead_bytes > MAX_EARLY_BYTES:
            self._ahead = []
            self._tell(
                events.ReduceFailed(self.plan.round_id, f"an amendment reached {self._me} too long after the data")
            )

    def _post(self, mail: Mail) -> None:
        if self._collective:
            self._collective.on_mail(mail)
        else:
            self._early.append(mail)

    def _drop_those_who_cannot_be_audited(self) -> None:
        if self._is_being_audited and (absent := self._roll.out - self._roll.dropped):
            self._tell(events.Lacking(self.plan.round_id, absent))

    # Once it has committed

    @property
    def layout(self) -> Layout:
        return self._workshop.coder.layout

    def overheard(self) -> dict[int, torch.Tensor] | None:
        return self._workshop.overheard.changes() if self._workshop.overheard else None

    def tally(self) -> Tally:
        assert self._collective is not None
        sizes = [chunk.shape[0] for chunk in self._workshop.coder.layout.chunks]
        return Tally.of(self._workshop.division, self._collective.roll.dropped, self._collective.sender.listings, sizes)

    @property
    def was_held_back(self) -> bool:
        return self._collective is not None and self._collective.sender.was_held_back

    def clipped(self) -> list[str]:
        listings = self._collective.sender.listings.values() if self._collective else ()
        seat_ids = set[int]().union(*(each.clipped for each in listings))
        by_chunk = [peer for seat_id, peer in enumerate(self.plan.peers) if seat_id in seat_ids]
        return self._settings.aggregator.cut_down(self.plan) + by_chunk

    def uncredited(self) -> list[str]:
        """Clipping also cuts down honest work, and a bound does not."""
        return self.clipped() if self._settings.aggregator.is_bounded else []

    def liars(self) -> list[str]:
        findings = self._auditor.audit.findings.values() if self._auditor else ()
        return [each.blame.peer for each in findings if each.is_lie]

    async def keep_debts(self) -> None:
        """On a peer with values, that waits until the round is applied."""
        coder = self._workshop.coder
        if coder.result is None and coder.layout.with_feedback:
            await compute(functools.partial(coder.commit, b""), coder.layout.nbytes)

    def average(self, digest: bytes) -> Average | None:
        """Return the result of an attempt that has committed. An auxiliary peer has none."""
        coder = self._workshop.coder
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

    def _prepare(self, audited: Collection[int]) -> Workshop:
        snapshot, settings = self._work.snapshot, self._settings
        layout = Layout(snapshot.slots, self._terms())
        if settings.compression and self.plan.has_history and not snapshot.has_values:
            positions = [seat.offer.claim.position for seat in self.plan.seats if seat.offer.claim]
            settings.compression.assist_at(best_of(positions), layout)
        division = Division(
            self.plan,
            [chunk.reducer for chunk in layout.chunks],
            [chunk.scales for chunk in layout.chunks],
            [seat_id for seat_id, weight in enumerate(self.weights) if weight],
            max((chunk.wire_bytes for chunk in layout.chunks), default=1),
            is_audited=bool(audited),
            is_clipped=not settings.aggregator.is_linear,
        )
        coder = Coder(
            layout,
            self._seat_id,
            snapshot,
            self._work.pool,
            settings.compression,
            settings.arrears,
            records=self._work.records,
            is_audited=self._seat_id in audited,
        )
        frozen = [each for each in layout.offsets if snapshot.slots[each].kind is Kind.VALUE and each not in snapshot]
        if frozen and snapshot.has_values:
            snapshot.add_frozen(frozen)
            if (name := snapshot.first_non_finite(frozen)) and not self.plan.seats[self._seat_id].offer.excluded:
                raise AttemptError(f"{self._me} holds non-finite values", excluded=f"{name} holds NaN or infinity")
        overheard = None
        if self.plan.seats[self._seat_id].offer.wants_means:
            with contextlib.suppress(OSError):  # the keeper then downloads its next copy
                overheard = Overheard(snapshot.slots, layout)
        transcript = Transcript(coder, is_audited=bool(audited))
        return Workshop(division, coder, settings.aggregator(layout, self.plan), transcript, overheard)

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
