"""Feeds the protocol with what happens on the links and the clock, and carries out what it asks."""

import asyncio
import dataclasses
import functools
import logging
import math
import os
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec

from averaging.background import compute
from averaging.errors import AveragingError, DismissedError, NoGroupError
from averaging.protocol.round import events
from averaging.protocol.round.bans import Blame
from averaging.protocol.round.participant import Participant
from averaging.protocol.round.rates import lead_seconds
from averaging.protocol.wire import encoding
from averaging.protocol.wire.assist_messages import RoundSpec
from averaging.protocol.wire.audit_messages import AuditMessage, Evidence
from averaging.protocol.wire.messages import (
    AveragingMode,
    CommitMessage,
    Contribution,
    MatchMessage,
    Mean,
    Message,
    Offer,
    Plan,
)
from averaging.protocol.wire.report_messages import Report
from averaging.rounds.carry import Carry
from averaging.rounds.collective import Exchange, ExchangeError
from averaging.rounds.compression import Compression
from averaging.rounds.early import EarlyChunks
from averaging.rounds.meter import Meter
from averaging.rounds.result import RoundResult
from averaging.rounds.specs import specs_of
from averaging.rounds.telemetry import Telemetry
from averaging.settings import description_of
from averaging.tensors.average import Average
from averaging.tensors.buffers import BufferPool
from averaging.tensors.snapshot import Snapshot
from averaging.timeouts import ROUND_STALL_SECONDS
from peers.loop import Tasks
from peers.mesh.roster import Roster
from peers.roles import Role
from peers.text import printable

logger = logging.getLogger(__name__)

MAX_ERROR_TEXT = 4000
MAX_LISTED_PROBLEMS = 4


@dataclass(frozen=True)
class RoundSettings:
    alpha: float = 1.0
    allreduce_timeout: float | None = None
    next_chunk_timeout: float | None = None
    compression: Compression | None = None
    clips: bool = False
    group_sizes: tuple[int, int] | None = None  # the least and the most, or None if the swarm must stay in one group
    hubs: int = 0  # that this group then goes through
    audits: bool = False


@dataclass
class _Step:
    snapshot: Snapshot
    request: events.Begin
    outcome: asyncio.Future[events.Committed] = field(default_factory=asyncio.Future)
    exchange: Exchange | None = None
    task: asyncio.Task[None] | None = None
    bytes_sent: int = 0


class Driver:
    """Every method runs on the event loop, and one step runs at a time."""

    def __init__(self, roster: Roster, pool: BufferPool, settings: RoundSettings, telemetry: Telemetry) -> None:
        self._telemetry = telemetry
        self._roster = roster
        self._pool = pool
        self.settings = settings
        self.keeps_coded_means = False
        self.on_committed: Callable[[Plan], None] = lambda plan: None
        self.resized_to: int | None = None  # for a step that is still on its way here
        self._participant = Participant(roster.me, random.Random(os.urandom(32)), time.monotonic())
        self._step: _Step | None = None
        self._early = EarlyChunks()
        self._meter = Meter(roster)
        self._carry: Carry | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._last_sent: tuple[Message | None, bytes] = None, b""
        self._tasks = Tasks()

    async def run(
        self, request: events.Begin, snapshot: Snapshot, started: float
    ) -> tuple[Plan, RoundResult, Average | None]:
        """Return a committed round. An auxiliary peer gets no average."""
        given = weight = request.offer.weight
        if self._carry:
            weight = await compute(functools.partial(self._carry.weight_for, given, snapshot), snapshot.nbytes)
        step = self._step = _Step(snapshot, request)
        try:
            offer = self._completed(request.offer, weight, snapshot)
            self.handle(dataclasses.replace(request, offer=offer, min_size=self.resized_to or request.min_size))
            committed = await step.outcome
            self._meter.stop(learn=True)
        except DismissedError:
            raise  # which is no failure: this peer catches up
        except AveragingError as error:
            self._telemetry.note_failure(
                step.exchange.plan.round_id if step.exchange and step.task else None, str(error)
            )
            raise
        finally:
            self._meter.stop()
            self.handle(events.Cancel())
            self._stop_exchange(step)
            self._step = None
        plan = committed.plan
        self.on_committed(plan)
        exchange = step.exchange
        seconds = time.monotonic() - started
        assert exchange is not None
        result = RoundResult(
            plan, committed.digest, committed.attempts, seconds, step.bytes_sent, exchange.weights, exchange.clipped()
        )
        self._telemetry.note_round(plan, result)
        if snapshot.has_values and request.offer.claim is None:  # an attached peer counts every step instead
            self._telemetry.count_samples(given)
        average = self._average_of(exchange, snapshot, committed.digest)
        self._carry = None
        if average and plan.is_partial:
            carry = functools.partial(Carry.out_of, plan, exchange.weights, given, average)
            self._carry = await compute(carry, average.buffer.nbytes)
        return plan, result, average

    @property
    def is_searching(self) -> bool:
        return self._participant.is_searching

    def report(self, *, with_credit: bool) -> Report:
        return self._telemetry.report(self._meter.rate, with_credit=with_credit)

    def demand(self) -> dict[bytes, list[str]]:
        return self._participant.demand()

    def declines(self) -> list[str]:
        return self._participant.declines()

    def describe_step(self, peer: str, schema_digest: bytes) -> None:
        if (step := self._step) and step.request.schema_digest == schema_digest:
            settings = self.settings
            tensors = specs_of(step.snapshot.slots)
            codec = description_of(settings.compression.codec) if settings.compression else ""
            spec = RoundSpec(step.request.schema, tensors, codec, settings.clips, settings.group_sizes, settings.audits)
            self._send(peer, spec)

    def _average_of(self, exchange: Exchange, snapshot: Snapshot, digest: bytes) -> Average | None:
        if (buffer := exchange.workspace.result) is None:
            return None
        plan = exchange.plan
        templates = [seat.offer.template for seat, weight in zip(plan.seats, exchange.weights, strict=True) if weight]
        heals = bool(plan.seats[plan.peers.index(self._roster.me)].offer.excluded)
        remember = functools.partial(exchange.workspace.commit, digest)
        return Average(
            snapshot,
            buffer,
            exchange.layout.offsets,
            templates,
            heals,
            self.settings.alpha,
            remember,
            exchange.workspace.record,
            exchange.workspace.delivered,
        )

    def _completed(self, offer: Offer, weight: float, snapshot: Snapshot) -> Offer:
        """Add what depends on the rounds before, which may have ended after this step was queued."""
        compression = self.settings.compression
        last_round, references = (compression.round, compression.known(snapshot.slots)) if compression else (b"", b"")
        max_rate = self._roster.cap.rate if self._roster.cap else None
        return msgspec.structs.replace(
            offer,
            weight=weight,
            measured_rate=min(filter(None, [self._meter.trusted_rate, max_rate]), default=None),
            max_rate=max_rate,
            measured_lag=self._meter.lag,
            last_round=last_round,
            references=references,
            hubs=self.settings.hubs * (offer.mode is AveragingMode.NODE),
        )

    def on_message(
        self, peer: str, message: MatchMessage | CommitMessage | Contribution | Mean | AuditMessage, data: memoryview
    ) -> None:
        step = self._step
        if isinstance(message, MatchMessage | CommitMessage):
            self.handle(events.Received(peer, message))
        elif step and step.exchange and step.exchange.plan.round_id == message.round_id:
            if step.task and not step.task.done():
                step.exchange.on_chunk(peer, message, data)
        elif self._participant.awaits_plan:
            self._early.add(peer, message, data)

    def handle(self, event: events.Event) -> None:
        if isinstance(event, events.PeerDown):
            self._early.forget(event.peer)
        for effect in self._participant.handle(event, time.monotonic()):
            if isinstance(effect, events.Send):
                self._send(effect.peer, effect.message)
            elif self._step and not self._step.outcome.done():
                self._carry_out(effect, self._step)
        if not self._participant.awaits_plan:
            self._early.clear()
        self._set_timer(math.inf if self._roster.closed else self._participant.next_deadline())

    def _carry_out(self, effect: events.Effect, step: _Step) -> None:
        match effect:
            case events.StartReduce(plan):
                self._start_exchange(step, plan)
            case events.Retrying(reason, round_id):
                logger.warning("The round was aborted, and will be tried again: %s", printable(reason))
                self._telemetry.note_failure(round_id, reason)
                self._stop_exchange(step)
            case events.LeftOut(peer, seconds):
                logger.warning("%s keeps spoiling rounds, so it is left out for %.0f s", peer, seconds)
            case events.Waiting() if step.request.offer.is_assistant:
                pass
            case events.Waiting(reason) if self._is_outvoted_by_another_version(step):
                step.outcome.set_exception(NoGroupError(self._with_link_problems(reason)))
            case events.Waiting(reason, is_usual):
                level = logging.INFO if is_usual and not self._roster.problems.sentences(1) else logging.WARNING
                logger.log(level, "Waiting for a group. %s", self._with_link_problems(reason))
            case events.Committed():
                step.outcome.set_result(effect)
            case events.Failed(error):
                text = self._with_link_problems if isinstance(error, NoGroupError) else _safe
                error.args = (text(str(error)),)
                step.outcome.set_exception(error)

    def _is_outvoted_by_another_version(self, step: _Step) -> bool:
        compatible = 1 + len(self._roster.peers(Role.MEMBER))
        return compatible < step.request.min_size and compatible <= len(self._roster.problems.other_versions())

    def _start_exchange(self, step: _Step, plan: Plan) -> None:
        logger.debug("Round %s starts with %d members", plan.round_id.hex(), len(plan.seats))
        exchange = step.exchange = Exchange(
            self._roster.me, plan, step.snapshot, self._pool, self.settings.compression, self.settings.clips, self._send
        )
        exchange.keeps_coded_means = self.keeps_coded_means
        exchange.forge = self._roster.site.tap.forge
        if self.settings.audits:
            exchange.is_trusted = {
                peer for peer in plan.voters if self._roster.gatekeeper.is_organisers(peer)
            }.__contains__
        self._meter.start(plan)
        early = self._early.take(plan.round_id)
        for arrival in early or ():
            exchange.on_chunk(*arrival)
        step.task = self._tasks.spawn(self._exchange(step, exchange, lost_chunks=early is None))

    async def _exchange(self, step: _Step, exchange: Exchange, *, lost_chunks: bool) -> None:
        round_id = exchange.plan.round_id
        me = self._roster.me
        stall_seconds = self.settings.next_chunk_timeout or ROUND_STALL_SECONDS
        try:
            if lost_chunks:
                raise ExchangeError(f"the plan reached {me} too long after the data")
            async with asyncio.timeout(self.settings.allreduce_timeout):
                digest = await exchange.run(
                    stall_seconds,
                    lead_seconds(exchange.plan, self._roster.round_trip(exchange.plan.peers)),
                    lambda suspect: self.handle(events.Stalled(round_id, suspect)),
                )
            await exchange.audit(stall_seconds, lambda: self.handle(events.Reduced(round_id, digest)))
        except ExchangeError as error:
            self.handle(events.ReduceFailed(round_id, str(error), error.excluded, error.blame))
        except TimeoutError:
            self.handle(events.ReduceFailed(round_id, f"the allreduce_timeout of {me} ran out", blame=Blame(me)))
        except Exception as error:  # such as running out of memory, which a retry would not mend
            if not step.outcome.done():
                failure = AveragingError(
                    f"This peer could not reduce its part, and nobody applied the round: {error!r}"
                )
                failure.__cause__ = error
                step.outcome.set_exception(failure)

    def _stop_exchange(self, step: _Step) -> None:
        if step.task and step.exchange:
            step.task.cancel()
            self._roster.discard(step.exchange.plan.round_id)
            for liar in step.exchange.liars():
                logger.warning("%s has sent a false mean, so it is left out for good", liar)
                self._roster.expel(liar, f"{liar} has sent a false mean")
        step.task = None  # a cancelled task refers back to the step, and the cycle would keep its buffers

    def _send(self, peer: str, message: Message, data: Sequence[memoryview] = ()) -> None:
        if message is not self._last_sent[0]:  # a large plan goes to many
            self._last_sent = message, encoding.encode(message)
        header = self._last_sent[1]
        bulk_tag = message.round_id if isinstance(message, Contribution | Mean | Evidence) else None
        self._roster.send(peer, [header, *data], bulk_tag)
        if self._step:
            self._step.bytes_sent += len(header) + sum(map(len, data))

    def _set_timer(self, deadline: float) -> None:
        if self._timer and self._timer.when() <= deadline < math.inf:
            return  # an early tick does no harm
        if self._timer:
            self._timer.cancel()
        self._timer = None if deadline == math.inf else asyncio.get_running_loop().call_at(deadline, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self.handle(events.Tick())

    def _with_link_problems(self, text: str) -> str:
        return _safe(" ".join([text, *self._roster.problems.sentences(MAX_LISTED_PROBLEMS)]))


def _safe(text: str) -> str:
    return printable(text, MAX_ERROR_TEXT)
