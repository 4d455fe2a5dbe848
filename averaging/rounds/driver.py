"""Feeds the protocol with what happens on the links and the clock, and carries out what it asks."""

import asyncio
import dataclasses
import logging
import math
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from averaging.errors import AveragingError, DismissedError, NoGroupError, StrandedError
from averaging.protocol.round import events
from averaging.protocol.round.participant import Participant
from averaging.protocol.wire.assist_messages import AskSpec, RoundSpec
from averaging.protocol.wire.messages import (
    AskVote,
    AveragingMode,
    CommitMessage,
    Contribution,
    Hubs,
    Join,
    MatchMessage,
    Mean,
    Offer,
    PackedPlan,
    Plan,
)
from averaging.rounds.attempt import Attempt, Data, RoundSettings, Work
from averaging.rounds.early import EarlyChunks
from averaging.rounds.frost import FrostWatch
from averaging.rounds.meter import Meter
from averaging.rounds.neighbours import Neighbours
from averaging.rounds.post import Post
from averaging.rounds.precedence import Precedence
from averaging.rounds.result import RoundResult
from averaging.rounds.specs import specs_of
from averaging.rounds.telemetry import Telemetry
from averaging.rounds.votes import VoteKeeping
from averaging.services import Service
from averaging.settings import description_of
from averaging.tensors.snapshot import Snapshot
from peers.loop import Tasks
from peers.mesh.roster import Roster
from peers.roles import Role
from peers.text import printable
from peers.transport.link import Link

logger = logging.getLogger(__name__)

MAX_ERROR_TEXT = 4000
MAX_LISTED_PROBLEMS = 4
THIN_SHARE = 0.5  # a member that can deliver more is waited for

Heard = MatchMessage | PackedPlan | CommitMessage | Data | Hubs | AskSpec


@dataclass
class _Step:
    work: Work
    request: events.Begin
    outcome: asyncio.Future[events.Committed] = field(default_factory=asyncio.Future)
    attempt: Attempt | None = None
    task: asyncio.Task[None] | None = None
    attempt_began: float = 0.0


class Driver(Service):
    """One step runs at a time. Rounds go over links, and their chunks over pairs too."""

    hears = Heard

    def __init__(self, roster: Roster, settings: RoundSettings, telemetry: Telemetry, votes: VoteKeeping) -> None:
        super().__init__(roster)
        self.settings = settings
        self.neighbours = Neighbours(roster, settings.topology)
        self.participant = Participant(roster.me, random.Random(os.urandom(32)), time.monotonic(), votes.stored())
        self._votes = votes
        self.linked: set[str] = set()  # the members and assistants
        self._telemetry = telemetry
        self._step: _Step | None = None
        self._early = EarlyChunks()
        self._meter = Meter(roster)
        self._precedence = Precedence(roster)
        self._timer: asyncio.TimerHandle | None = None
        self._post = Post(roster)
        self._frost = FrostWatch(roster, self.linked)
        self._is_thin = False
        self._tasks = Tasks()

    async def run(self, request: events.Begin, work: Work, started: float) -> tuple[Attempt, RoundResult]:
        """Return the attempt that has committed."""
        step = self._step = _Step(work, request)
        sent_before = self._post.bytes_sent
        if request.offer.mode is not AveragingMode.CLIENT and self.neighbours.is_hub:
            self._frost.start()
        if not request.offer.is_assistant:  # whose links to joiners carry the relayed statuses too
            self._precedence.on_search()
        try:
            self.handle(dataclasses.replace(request, offer=self._completed(request.offer, work.snapshot)))
            committed = await step.outcome
            self._meter.stop(learn=True)
            self._precedence.on_committed()
        except (DismissedError, StrandedError):
            raise  # which is no failure: this peer catches up, or trains on
        except AveragingError as error:
            self._telemetry.note_failure(
                step.attempt.plan.round_id if step.attempt and step.attempt_began else None, str(error)
            )
            raise
        finally:
            self._meter.stop()
            self._frost.stop()
            self._precedence.end()
            self.handle(events.Cancel())
            self._stop_attempt(step)
            self._step = None
        plan, attempt = committed.plan, step.attempt
        assert attempt is not None
        self.neighbours.on_committed(plan)
        self._post.on_committed(plan)
        self._frost.usual_seconds = time.monotonic() - step.attempt_began
        tally = attempt.tally()
        # One that is only far away would always come too late for reducers that do not wait.
        is_link_to_blame = attempt.was_held_back or not self._is_thin
        self._is_thin = tally.delivered.get(self.roster.me, 1.0) < THIN_SHARE and is_link_to_blame
        costs = committed.attempts, time.monotonic() - started, self._post.bytes_sent - sent_before
        result = RoundResult(plan, committed.digest, *costs, attempt.weights, attempt.clipped(), tally)
        result.uncredited = frozenset(attempt.uncredited())
        self._telemetry.note_round(plan, result)
        self._telemetry.link_rate = self._meter.rate
        await attempt.keep_debts()
        return attempt, result

    def neighbourhood(self, listeners: set[str]) -> Callable[[str], bool]:
        was_hub = self.neighbours.is_hub
        is_wanted = self.neighbours.choose(listeners)
        if self.neighbours.is_hub != was_hub:
            self.handle(events.Reseated(self.neighbours.is_hub))
        return is_wanted

    def on_link_up(self, link: Link) -> None:
        if link.profile.role in (Role.MEMBER, Role.ASSISTANT):
            self.linked.add(link.peer)
            self.neighbours.tell(link.peer)
            self.handle(events.PeerUp(link.peer, link.profile.role is Role.ASSISTANT))

    def on_link_down(self, link: Link, reason: str) -> None:
        if link.peer in self.linked:
            self.linked.remove(link.peer)
            self._early.forget(link.peer)
            self._post.forget(link.peer)
            self._telemetry.note_departure(link.peer, reason)
            self.handle(events.PeerDown(link.peer, reason))

    def on_pair_down(self, peer: str, is_gone: bool) -> None:
        if peer not in self.linked:
            self._early.forget(peer)
        if peer in self._post.unpaired():
            self.handle(events.PairDown(peer, is_gone))

    def on_peer_gone(self, peer: str, is_certain: bool) -> None:
        self.handle(events.PeerGone(peer, is_certain))

    async def close(self) -> None:
        self.handle(events.Cancel())

    def _describe_step(self, peer: str, schema_digest: bytes) -> None:
        if (step := self._step) and step.request.schema_digest == schema_digest:
            settings = self.settings
            tensors = specs_of(step.work.snapshot.slots)
            codec = description_of(settings.compression.codec) if settings.compression else ""
            self.send(peer, RoundSpec(step.request.schema, tensors, codec, settings.aggregator.name, settings.audits))

    def _completed(self, offer: Offer, snapshot: Snapshot) -> Offer:
        """Add what depends on the rounds before, which may have ended after this step was queued."""
        compression, topology = self.settings.compression, self.settings.topology
        last_round, references = (compression.round, compression.known(snapshot.slots)) if compression else (b"", b"")
        max_rate = self.roster.cap.rate if self.roster.cap else None
        return msgspec.structs.replace(
            offer,
            measured_rate=min(filter(None, [self._meter.trusted_rate, max_rate]), default=None),
            max_rate=max_rate,
            is_thin=self._is_thin and offer.allows_gaps,
            uplink=self._meter.uplink.rate,
            measured_lag=self._meter.lag,
            last_round=last_round,
            references=references,
            hubs=topology.hubs if offer.mode is AveragingMode.NODE and not topology.in_groups else 0,
        )

    def on_message(self, peer: str, message: Heard, data: memoryview) -> None:
        step = self._step
        is_paired = isinstance(message, Contribution | Mean) and self.roster.pairs.link_to(peer)
        if not (peer in self.linked or is_paired) or (
            isinstance(message, AskVote) and not self._votes.may_lend(message.position)
        ):
            return
        if isinstance(message, Join):
            self._post.on_join(peer, message.offer.last_group)
        if isinstance(message, PackedPlan):
            self.handle(events.Received(peer, self._post.unpacked(message)))
        elif isinstance(message, MatchMessage | CommitMessage):
            self.handle(events.Received(peer, message))
        elif isinstance(message, Hubs):
            self.neighbours.on_hubs(message)
        elif isinstance(message, AskSpec):
            self._describe_step(peer, message.schema_digest)
        elif step and step.attempt and step.attempt.plan.round_id == message.round_id:
            if step.task and not step.task.done():
                step.attempt.on_message(peer, message, data)
        elif self.participant.awaits_plan:
            self._early.add(peer, message, data)

    def handle(self, event: events.Event) -> None:
        for effect in self.participant.handle(event, time.monotonic()):
            if isinstance(effect, events.Send):
                self._post.send(effect.peer, effect.message)
            elif self._step and not self._step.outcome.done():
                self._carry_out(effect, self._step)
        if not self.participant.awaits_plan:
            self._early.clear()
        self._set_timer(math.inf if self.roster.closed else self.participant.next_deadline())

    def _carry_out(self, effect: events.Effect, step: _Step) -> None:
        match effect:
            case events.StartReduce(plan):
                self._start_attempt(step, plan)
            case events.Amended(round_id, roll) if (
                step.task and step.attempt and step.attempt.plan.round_id == round_id
            ):
                if step.attempt.plan.seat_ids[self.roster.me] in roll.out:
                    self._stop_attempt(step)
                else:
                    step.attempt.on_roll(roll)
            case events.Retrying(reason, round_id):
                logger.warning("The round was aborted, and will be tried again: %s", printable(reason))
                self._telemetry.note_failure(round_id, reason)
                step.attempt_began = 0.0
                self._stop_attempt(step)
            case events.LeftOut(peer, seconds):
                logger.warning("%s keeps spoiling rounds, so it is left out for %.0f s", peer, seconds)
            case events.Waiting(reason, lacks_quorum=True):
                logger.warning("%s", _safe(reason))
                self._telemetry.note_failure(None, reason)
            case events.Waiting() if step.request.offer.is_assistant:
                pass
            case events.Waiting(reason) if self._is_outvoted_by_another_version(step):
                step.outcome.set_exception(NoGroupError(self._with_link_problems(reason)))
            case events.Waiting(reason, is_usual):
                level = logging.INFO if is_usual and not self.roster.problems.sentences(1) else logging.WARNING
                logger.log(level, "Waiting for a group. %s", self._with_link_problems(reason))
            case events.Committed():
                self._stop_attempt(step, has_committed=True)
                step.outcome.set_result(effect)
            case events.Failed(error):
                text = self._with_link_problems if isinstance(error, NoGroupError) else _safe
                error.args = (text(str(error)),)
                step.outcome.set_exception(error)

    def _is_outvoted_by_another_version(self, step: _Step) -> bool:
        compatible = 1 + len(self.roster.peers(Role.MEMBER))
        return compatible < step.request.topology.least and compatible <= len(self.roster.problems.other_versions())

    def _start_attempt(self, step: _Step, plan: Plan) -> None:
        logger.debug("Round %s starts with %d members", plan.round_id.hex(), len(plan.seats))
        attempt = step.attempt = Attempt(self.roster.me, plan, step.work, self.settings, self._post, self.handle)
        step.attempt_began = time.monotonic()
        self._post.begin_attempt(plan)
        self._precedence.on_plan(plan)
        self._meter.start(plan)
        early = self._early.take(plan.round_id)
        for arrival in early or ():
            attempt.on_message(*arrival)
        step.task = self._tasks.spawn(self._run_attempt(step, attempt, lost_chunks=early is None))

    async def _run_attempt(self, step: _Step, attempt: Attempt, *, lost_chunks: bool) -> None:
        plan, roster = attempt.plan, self.roster
        if lost_chunks:
            reason = f"the plan reached {roster.me} too long after the data"
            return self.handle(events.ReduceFailed(plan.round_id, reason))
        if unpaired := self._post.unpaired():
            self.handle(events.PairDown(unpaired[0], is_gone=False))
        trusted = {peer for peer in plan.peers if not self.settings.audits or roster.is_organisers(peer)}
        try:
            await self._votes.store(self.participant.voter.cast)
            await attempt.run(
                trusted.__contains__, roster.round_trip([*plan.contacts(roster.me), *plan.partners(roster.me)])
            )
        except Exception as error:  # such as running out of memory, which a retry would not mend
            if not step.outcome.done():
                failure = AveragingError(
                    f"This peer could not do its part of the round, and has applied nothing: {error!r}"
                )
                failure.__cause__ = error
                step.outcome.set_exception(failure)

    def _stop_attempt(self, step: _Step, *, has_committed: bool = False) -> None:
        if step.task and step.attempt:
            step.task.cancel()
            self._post.end_attempt(step.attempt.plan.round_id, has_committed=has_committed)
            for liar in step.attempt.liars():
                logger.warning("%s has sent a false mean, so it is left out for good", liar)
                self.roster.expel(liar, f"{liar} has sent a false mean")
        step.task = None  # a cancelled task refers back to the step, and the cycle would keep its buffers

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
        return _safe(" ".join([text, *self.roster.problems.sentences(MAX_LISTED_PROBLEMS)]))


def _safe(text: str) -> str:
    return printable(text, MAX_ERROR_TEXT)
