"""One peer's side of the protocol: a step searches for a group, runs a round, and tries again if that aborts."""

import dataclasses
import random
from dataclasses import dataclass, field

import msgspec

from averaging.errors import (
    AveragingError,
    DismissedError,
    MissedRoundError,
    NonFiniteError,
    RoundInDoubtError,
    StrandedError,
)
from averaging.limits import MAX_ATTEMPTS, MAX_EARLY_MESSAGES, MAX_LINKED_PEERS, MAX_REMEMBERED, MAX_SHUNNED
from averaging.protocol.round import events
from averaging.protocol.round.attendance import Attendance
from averaging.protocol.round.bans import BanList, Blame
from averaging.protocol.round.canvass import digest_of
from averaging.protocol.round.commit import Commit
from averaging.protocol.round.diagnosis import Findings, first_difference
from averaging.protocol.round.grouping import flaw_in
from averaging.protocol.round.matchmaking import Search
from averaging.protocol.round.quorum import CastVote, Voter
from averaging.protocol.run.positions import best_of
from averaging.protocol.wire import messages
from averaging.protocol.wire.fields import NEVER
from averaging.protocol.wire.messages import NO_VOTE, AveragingMode, CommitMessage, Decided, MatchMessage, Offer, Plan
from averaging.timeouts import DOUBT_SECONDS, FIRST_REPORT_SECONDS, LINGER_SECONDS, MAX_REPORT_SECONDS, PARTING_SECONDS


@dataclass
class _Step:
    request: events.Begin
    offer: Offer
    findings: Findings
    started: float
    deadline: float
    next_report: float
    attempts: int = 0
    described_to: dict[str, bytes] = field(default_factory=dict)
    outvoted_at: float = NEVER
    parting_at: float = NEVER
    is_stranded: bool = False


class Participant:
    def __init__(self, me: str, rng: random.Random, now: float, stored: CastVote | None = None) -> None:
        self._me = me
        self._rng = rng
        self._attendance = Attendance(now)
        self.voter = Voter(self._attendance, now, stored)
        self._bans = BanList()
        self._last_group = b""
        self._is_hub = True
        self._step: _Step | None = None
        self._search: Search | None = None
        self._round: Commit | None = None
        self._undecided: dict[bytes, Commit] = {}
        self._decisions: dict[bytes, Decided] = {}
        self._unused_tickets: dict[bytes, None] = {}
        self._early: dict[str, list[CommitMessage]] = {}  # from members that got the plan before us
        self._effects: list[events.Effect] = []

    @property
    def awaits_plan(self) -> bool:
        return self._search is not None and self._search.leader is not None

    @property
    def is_searching(self) -> bool:
        return self._search is not None

    def demand(self) -> dict[bytes, list[str]]:
        """Return the members that are looking for a group, by the digest of their tensors."""
        demand: dict[bytes, list[str]] = {}
        for peer, attendee in self._attendance.peers.items():
            if attendee.announce and not attendee.is_assistant:
                demand.setdefault(attendee.announce.schema_digest, []).append(peer)
        return demand

    def declines(self) -> list[str]:
        """Return why each assistant that has declined cannot help."""
        return [each.declined.reason for each in list(self._attendance.peers.values()) if each.declined]

    def next_deadline(self) -> float:
        """Return when a Tick is next due."""
        deadlines = [commit.next_deadline for commit in self._undecided.values()]
        if self._step:
            deadlines += [self._step.deadline, self._step.parting_at]
        if self._step and self._search:
            deadlines += [self._search.next_deadline, self._step.next_report, self._step.outvoted_at]
        if self._round and self._round.decision is None:
            deadlines.append(self._round.troubled_since + DOUBT_SECONDS)
        return min(deadlines, default=NEVER)

    def handle(self, event: events.Event, now: float) -> list[events.Effect]:
        match event:
            case events.Begin():
                self._begin(event, now)
            case events.Resize(min_size) if self._step:
                request = dataclasses.replace(
                    self._step.request, topology=dataclasses.replace(self._step.request.topology, least=min_size)
                )
                self._step.request = self._step.findings.request = request
                if self._search:
                    self._search.wants_new_ticket = True
            case events.Overtaken(donors) if self._search:
                self._fail(DismissedError(donors, has_drifted=False), now)
            case events.Stranded() if self._step:
                self._step.is_stranded = True
            case events.Cancel():
                self._end_step(now, f"{self._me} cancelled its step")
            case events.Reseated(is_hub):
                self._is_hub = is_hub
                if self._search:
                    self._search.wants_new_ticket = True
            case events.PeerUp(peer, is_assistant):
                self._attendance.on_up(peer, is_assistant, now)
                self.voter.on_peer_up(peer, now)
                if self._search:
                    self._search.on_peer_up(peer)
            case events.PeerDown(peer, reason):
                self._on_peer_down(peer, reason, now)
            case events.PairDown(peer, is_gone) if self._round:
                self._round.on_pair_down(peer, is_gone, now)
            case events.PeerGone(peer, is_certain):
                self._attendance.on_gone(peer, is_certain)
            case events.Received(peer, message) if isinstance(message, MatchMessage):
                self._on_match_message(peer, message, now)
            case events.Received(peer, message) if isinstance(message, CommitMessage):
                self._on_commit_message(peer, message, now)
            case events.Reduced(round_id, digest, dropped, excused) if commit := self._commit_of(round_id):
                commit.on_reduced(digest, dropped, excused, now)
            case events.Lacking(round_id, seat_ids) if commit := self._commit_of(round_id):
                commit.on_lacking(seat_ids, now)
            case events.Stalled(round_id, suspect) if commit := self._commit_of(round_id):
                commit.suspect = suspect
            case events.ReduceFailed(round_id, reason, excluded, blame) if commit := self._commit_of(round_id):
                commit.on_trouble(reason, now, blame)
                if excluded and self._step:
                    self._step.offer = msgspec.structs.replace(self._step.offer, excluded=excluded)
        self._advance(now)
        effects, self._effects = self._effects, []
        return effects

    def _commit_of(self, round_id: bytes) -> Commit | None:
        return self._round if self._round and self._round.plan.round_id == round_id else self._undecided.get(round_id)

    def _begin(self, request: events.Begin, now: float) -> None:
        timeout = NEVER if request.timeout is None else request.timeout
        first_report = now + min(FIRST_REPORT_SECONDS, timeout / 2)
        findings = Findings(self._me, request, self._attendance)
        offer = msgspec.structs.replace(request.offer, last_group=self._last_group)
        self._step = _Step(request, offer, findings, now, now + timeout, first_report)
        for peer in self._attendance.peers:
            self._describe_schema(self._step, peer)

    def _on_peer_down(self, peer: str, reason: str, now: float) -> None:
        self._attendance.on_down(peer)
        self.voter.on_peer_down(peer, now)
        if self._search:
            self._search.on_peer_down(peer)
        for commit in self._undecided.values():
            commit.on_peer_down(peer, reason, now)
        if self._round and self._round.plan.round_id not in self._undecided:
            self._round.on_peer_down(peer, reason, now)

    def _on_match_message(self, peer: str, message: MatchMessage, now: float) -> None:
        step = self._step
        search = self._search
        match message:
            case messages.Announce():
                if search and (old := self._attendance.peers[peer].announce) and old.ticket != message.ticket:
                    search.on_withdraw(peer, old.ticket)
                self._attendance.on_announce(peer, message)
                if step and message.schema_digest == step.request.schema_digest:
                    step.findings.mismatches.pop(peer, None)
                elif step:
                    self._describe_schema(step, peer)
            case messages.Notice():
                self._attendance.on_status(peer, message.status, now)
            case messages.Decline() if self._attendance.peers[peer].is_assistant:
                self._attendance.peers[peer].declined = message
            case messages.Withdraw():
                self._attendance.on_withdraw(peer, message.ticket)
                if search:
                    search.on_withdraw(peer, message.ticket)
            case messages.Describe() if step and message.schema != step.request.schema:
                if len(step.findings.mismatches) < MAX_LINKED_PEERS:
                    step.findings.mismatches[peer] = first_difference(step.request.schema, message.schema, peer)
            case messages.Join() if search:
                search.on_join(peer, message, now)
            case messages.Join():
                self._send(peer, messages.Release(message.leader_ticket, message.ticket))
            case messages.Relink() if search:
                search.on_relink(peer, message)
            case messages.AskVote() if step is None and peer not in self._bans.shunned(now):
                self._lend_vote(peer, message, now)
            case messages.LendVote() if search:
                search.canvass.on_lent(peer, message)
            case messages.Release() if search:
                search.on_release(peer, message)
            case messages.Dismiss() if search:
                search.on_dismiss(peer, message)
            case Plan():
                self._on_plan(peer, message, now)

    def _lend_vote(self, peer: str, request: messages.AskVote, now: float) -> None:
        cast = self.voter.cast
        if (cast and cast.round_id == request.ticket) or self.voter.vote(NO_VOTE, request.position, now).is_free:
            self.voter.spend(CastVote(request.ticket, request.position, request.members), now)
            self._send(peer, messages.LendVote(request.ticket, digest_of(request.members)))

    def _on_plan(self, peer: str, plan: Plan, now: float) -> None:
        ticket = plan.seats[plan.seat_ids[self._me]].ticket if self._me in plan.seat_ids else None
        if ticket in self._unused_tickets:
            self._send(peer, self._never_started(plan.round_id))
        elif self._step and self._search and (peer, ticket) == (self._search.leader, self._search.ticket):
            flaw = flaw_in(plan, self._me, self._search.own_join(now), self._search.shunned)
            if plan.round_id in self._undecided or plan.round_id in self._decisions:
                flaw = "it reuses a round id"
            if flaw:
                self._step.findings.last_abort = f"the plan from {peer} was refused, because {flaw}"
                self._attendance.peers[peer].announce = None
                self._send(peer, self._never_started(plan.round_id))
                self._drop_search()
                self._strike(Blame(peer), now)
            else:
                self._start_round(self._step, self._search, plan, now)

    def _on_commit_message(self, peer: str, message: CommitMessage, now: float) -> None:
        round_id = message.round_id
        if commit := self._undecided.get(round_id):
            commit.on_message(peer, message, now)
        elif decision := self._decisions.get(round_id):
            if isinstance(message, messages.Query):
                self._send(peer, decision)
            elif self._round and self._round.plan.round_id == round_id:
                self._round.on_message(peer, message, now)
        elif isinstance(message, messages.Query) and not (self._search and self._search.ticket == message.ticket):
            is_unused = message.ticket in self._unused_tickets
            self._send(peer, self._never_started(round_id) if is_unused else messages.Unknown(round_id))
        elif self.awaits_plan:
            early = self._early.setdefault(peer, [])
            early[:] = [*early[1 - MAX_EARLY_MESSAGES :], message]

    def _never_started(self, round_id: bytes) -> messages.Quit:
        """Little has been sent yet, so the others should try again with this peer."""
        return messages.Quit(round_id, f"{self._me} withdrew as the group closed", is_fatal=True, is_own_fault=True)

    def _advance(self, now: float) -> None:
        self._advance_rounds(now)
        if self._step and self._round is None:
            self._advance_search(self._step, now)
            self._advance_rounds(now)  # the round may be lost from its start
            if self._step and self._round is None and self._search is None:
                self._advance_search(self._step, now)

    def _advance_rounds(self, now: float) -> None:
        for commit in list(self._undecided.values()):
            commit.on_tick(now)
        if self._step and self._round:
            self._conclude(self._step, self._round, now)
        for round_id, commit in list(self._undecided.items()):
            if commit.decision is not None:
                self._decisions[round_id] = commit.decision
                _forget_oldest(self._decisions)
                if commit.decision.value is None:
                    self.voter.on_aborted(round_id)
            if commit.decision is not None or now >= commit.troubled_since + LINGER_SECONDS:
                del self._undecided[round_id]

    def _conclude(self, step: _Step, commit: Commit, now: float) -> None:
        decision = commit.decision
        if commit.holds_result:
            return self._part(step, commit, now)
        if commit.awaits_result and now < step.deadline:
            return None
        # A history must learn what became of its work. Plain values can simply go into another round.
        has_walked_out = commit.has_quit and not (commit.was_ready or commit.plan.has_history)
        if (decision and decision.value is None) or (has_walked_out and now < step.deadline):
            self._strike(commit.suspect or commit.blame, now)
            return self._try_again(step, commit, now)
        if decision:
            cause = commit.trouble or "its means did not all arrive"
            return self._fail(MissedRoundError(f"The round has committed without this peer, because {cause}."), now)
        is_hopeless = step.is_stranded and commit.trouble
        if is_hopeless or now >= min(step.deadline, commit.troubled_since + DOUBT_SECONDS):
            trouble = commit.trouble or "the timeout ran out"
            self._strike(commit.suspect, now)
            self._end_step(now, f"{self._me} ran out of time")
            self._effects.append(events.Failed(_gave_up(commit, trouble, now - step.started)))
        return None

    def _part(self, step: _Step, commit: Commit, now: float) -> None:
        assert commit.decision and commit.decision.value
        step.parting_at = min(step.parting_at, step.deadline, now + PARTING_SECONDS)
        if not commit.uninformed or now >= step.parting_at:
            plan = commit.plan
            self._effects.append(events.Committed(plan, commit.decision.value.digest, step.attempts))
            self._bans.on_committed(plan.seat_ids)
            for seat_id in sorted(commit.roll.dropped):  # each has made the others do some of the round again
                self._strike(Blame(plan.peers[seat_id]), now)
            self.voter.is_new = False
            self._step = None
            self._round = None
            self._last_group = plan.round_id

    def _try_again(self, step: _Step, commit: Commit, now: float) -> None:
        is_aborted = commit.decision is not None and commit.decision.value is None
        reason = commit.decision.reason if commit.decision and is_aborted else commit.trouble
        if step.request.retry and step.attempts < MAX_ATTEMPTS:
            self._effects.append(events.Retrying(reason, commit.plan.round_id))
            step.findings.last_abort = reason
            self._round = None
        else:
            who = "nobody applied it" if is_aborted else "this peer did not apply it"
            cause = f"The round was aborted after {step.attempts} attempt(s), and {who}: {reason}."
            self._fail(AveragingError(f"{cause} Step again."), now)

    def _strike(self, blame: Blame | None, now: float) -> None:
        if blame and blame.peer != self._me and (seconds := self._bans.on_aborted(blame, now)):
            self._effects.append(events.LeftOut(blame.peer, seconds))

    def _advance_search(self, step: _Step, now: float) -> None:
        if step.is_stranded:
            return self._fail(StrandedError(), now)
        if not step.findings.is_outvoted():
            step.outvoted_at = NEVER
        elif step.outvoted_at == NEVER:
            step.outvoted_at = max(now, step.started + step.request.straggler_wait)
        if now >= min(step.deadline, step.outvoted_at):
            self._fail(step.findings.error(now - step.started), now)
            return
        plans = self._search.advance(now) if self._search and not self._search.wants_new_ticket else []
        while self._search is None or self._search.wants_new_ticket:
            self._drop_search(withdraw=False)  # the new ticket replaces the old, with no gap for a group to close in
            step.findings.shunned = shunned = self._shunned(step, now)
            offer = step.offer if self._is_hub else msgspec.structs.replace(step.offer, mode=AveragingMode.CLIENT)
            resort_at = step.started + (NEVER if step.request.last_resort is None else step.request.last_resort)
            self._search = Search(
                self._me,
                step.request,
                offer,
                step.deadline,
                resort_at,
                self._attendance,
                self.voter,
                shunned,
                self._rng,
                self._send,
            )
            plans = self._search.advance(now)
        step.findings.no_quorum = self._search.canvass.problem
        if dismissal := self._search.dismissal:
            self._fail(DismissedError(dismissal.donors, dismissal.has_drifted), now)
            return
        for plan in plans:
            for peer in plan.peers:
                self._send(peer, plan)
        if plans:
            self._start_round(step, self._search, next(plan for plan in plans if self._me in plan.seat_ids), now)
        elif now >= step.next_report:
            step.next_report = now + min(MAX_REPORT_SECONDS, max(FIRST_REPORT_SECONDS, now - step.started))
            findings = step.findings
            self._effects.append(
                events.Waiting(findings.summary(), findings.is_usual(now - step.started), bool(findings.no_quorum))
            )

    def _shunned(self, step: _Step, now: float) -> dict[str, float]:
        everyone = self._bans.shunned(now) | dict.fromkeys(sorted(step.request.avoided), NEVER)
        return dict(list(everyone.items())[-MAX_SHUNNED:])

    def _describe_schema(self, step: _Step, peer: str) -> None:
        theirs = self._attendance.peers[peer].announce
        differs = theirs is not None and theirs.schema_digest != step.request.schema_digest
        if theirs and differs and step.described_to.get(peer) != theirs.ticket:
            step.described_to[peer] = theirs.ticket
            self._send(peer, messages.Describe(step.request.schema))

    def _start_round(self, step: _Step, search: Search, plan: Plan, now: float) -> None:
        search.withdraw(plan)
        self._attendance.on_grouped(plan)
        early, self._early = self._early, {}
        self._search = None
        step.attempts += 1
        commit = Commit(
            self._me, plan, self._send, lambda roll: self._effects.append(events.Amended(plan.round_id, roll))
        )
        self._round = self._undecided[plan.round_id] = commit
        if not any(seat.offer.counted_weight or seat.offer.is_idle for seat in plan.seats):
            error = _nothing_to_average(plan)
            commit.on_trouble(str(error), now, Blame(self._me))
            self._fail(error, now)
            return
        self._cast_vote(step, plan, now)
        self._effects.append(events.StartReduce(plan))
        if search.leader is not None and search.leader not in plan.seat_ids:
            commit.keep_calling_the_roll(now)
        for peer in plan.contacts(self._me):
            if peer not in self._attendance.peers:
                commit.on_peer_down(peer, "there is no link to it", now)
        for peer, waiting in early.items():
            for message in waiting:
                if message.round_id == plan.round_id:
                    commit.on_message(peer, message, now)

    def _cast_vote(self, step: _Step, plan: Plan, now: float) -> None:
        if plan.is_partial or self._me not in (*plan.voters, *(step.request.vote.voters or ())):
            return
        if positions := {seat.offer.claim.position for seat in plan.seats if seat.offer.claim}:
            others = {seat.peer: seat.ticket for seat in plan.seats if seat.offer.claim and seat.peer != self._me}
            self.voter.spend(CastVote(plan.round_id, best_of(positions), others), now)

    def _fail(self, error: AveragingError, now: float) -> None:
        self._end_step(now, f"{self._me} ran out of time")
        self._effects.append(events.Failed(error))

    def _end_step(self, now: float, reason: str) -> None:
        self._drop_search()
        if self._round:
            self._round.leave(reason, now)
        self._step = self._round = None

    def _drop_search(self, *, withdraw: bool = True) -> None:
        if self._search and withdraw:
            self._search.withdraw()
        if self._search:
            self._unused_tickets[self._search.ticket] = None
            _forget_oldest(self._unused_tickets)
        self._search = None
        self._early = {}

    def _send(self, peer: str, message: MatchMessage | CommitMessage) -> None:
        if peer in self._attendance.peers:
            self._effects.append(events.Send(peer, message))


def _forget_oldest(memory: dict[bytes, Decided] | dict[bytes, None]) -> None:
    if len(memory) > MAX_REMEMBERED:
        del memory[next(iter(memory))]


def _gave_up(commit: Commit, trouble: str, seconds: float) -> AveragingError:
    if commit.decision and commit.decision.value is None:
        return AveragingError(
            f"The round did not finish within the timeout of {seconds:.3g} s, and nobody applied it. "
            "Allow more time, or check for a slow or frozen member."
        )
    return RoundInDoubtError(
        f"No decision on the round arrived within {seconds:.3g} s ({trouble}). "
        "This peer applied nothing, but the others may have. Step again, or call load_state_from_peers."
    )


def _nothing_to_average(plan: Plan) -> AveragingError:
    excluded = "; ".join(f"{seat.peer}: {seat.offer.excluded}" for seat in plan.seats if seat.offer.excluded)
    if excluded:
        return NonFiniteError(f"No member has both finite values and weight ({excluded}). Restore a checkpoint.")
    return AveragingError("Every member has weight 0, so there is nothing to average. Give one a positive weight.")
