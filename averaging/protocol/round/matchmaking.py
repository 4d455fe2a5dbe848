"""One search for a group.

A peer announces a single-use ticket and joins the lowest that it knows. Joins go only downward, so there are no
cycles. A follower stays with its leader until it is released, so a ticket is never in two plans. The leader gathers
everyone that it expects, and makes as many groups of them as it takes.
"""

import random
from collections.abc import Callable, Mapping

import msgspec

from averaging.limits import MAX_GROUP, MAX_VOTERS
from averaging.protocol.round import topology
from averaging.protocol.round.attendance import ASSISTANT, CLIENT, NEWCOMER, VETERAN, Attendance
from averaging.protocol.round.canvass import Canvass
from averaging.protocol.round.events import Begin
from averaging.protocol.round.grouping import Seating, arrange, dismissals
from averaging.protocol.round.pooling import pooled
from averaging.protocol.round.quorum import Voter
from averaging.protocol.round.shares import shares
from averaging.protocol.run.positions import Position
from averaging.protocol.wire.fields import NEVER
from averaging.protocol.wire.messages import (
    Announce,
    AveragingMode,
    Dismiss,
    Join,
    MatchMessage,
    Offer,
    Plan,
    Release,
    Relink,
    Seat,
    Vote,
    Withdraw,
)
from averaging.timeouts import (
    ARRANGING_SECONDS,
    LINK_GRACE_SECONDS,
    LISTEN_SECONDS,
    RECOUNT_SECONDS,
    REDRAW_SECONDS,
    ROUND_STALL_SECONDS,
    STUCK_SECONDS,
)


class Search:
    def __init__(
        self,
        me: str,
        request: Begin,
        offer: Offer,
        deadline: float,
        last_resort_at: float,
        attendance: Attendance,
        voter: Voter,
        shunned: Mapping[str, float],
        rng: random.Random,
        send: Callable[[str, MatchMessage], None],
    ) -> None:
        self.ticket = rng.randbytes(16)
        self.leader: str | None = None
        self.wants_new_ticket = False
        self.dismissal: Dismiss | None = None  # which ends the search
        self.next_deadline = NEVER
        self.shunned = shunned  # until when
        self._me = me
        self._request = request
        self._offer = offer
        self._deadline = deadline
        self._attendance = attendance
        self._voter = voter
        self.canvass = Canvass(self.ticket, attendance, send)
        self._last_resorts = {me: last_resort_at}
        self._told: Relink | None = None  # to our leader
        self._rng = rng
        self._send = send
        tier = CLIENT if offer.mode is AveragingMode.CLIENT else VETERAN if attendance.is_veteran else NEWCOMER
        self._announce = Announce(
            self.ticket,
            ASSISTANT if offer.is_assistant else tier,
            request.schema_digest,
            frozenset(shunned),
        )
        self._leader_ticket = self.ticket
        self._followers: dict[str, Join] = {}
        self._seating: Seating | None = None  # until the followers or their links change
        self._must_close_by: dict[str, float] = {}
        self._has_turned_away = False
        self._viable_since: float | None = None
        self._last_join = -NEVER
        self._arranged_at = -NEVER
        self._position: Position | None = None  # of a run that must not fork
        self._listen_until = NEVER
        self._announce_to_all()

    def own_join(self, now: float) -> Join:
        # Half of the time left goes to stragglers, and half to the round.
        patience = None if self._deadline == NEVER else max(0.0, self._deadline - now) / 2
        request = self._request
        linked = frozenset(self._attendance.peers)
        sizes = request.topology.least, request.topology.most
        resort_at = self._last_resorts[self._me]
        quorum = self._vote(now), None if resort_at == NEVER else max(0.0, resort_at - now)
        return Join(
            self._leader_ticket, self.ticket, self._offer, *sizes, patience, linked, request.straggler_wait, *quorum
        )

    def on_peer_up(self, peer: str) -> None:
        self._send(peer, self._announce)
        self._told = None

    def on_peer_down(self, peer: str) -> None:
        self._followers.pop(peer, None)
        self._seating = None
        if peer == self.leader:
            self.wants_new_ticket = True  # the old one may be in a plan that never reached us
        self._told = None

    def on_join(self, peer: str, join: Join, now: float) -> None:
        announce = self._attendance.peers[peer].announce
        is_sound = (
            announce is not None
            and (announce.ticket, announce.schema_digest) == (join.ticket, self._request.schema_digest)
            and len(join.offer.active) == len(self._offer.active)
            and peer not in self.shunned
        )
        if is_sound and join.leader_ticket == self.ticket and self.leader is None and self._announce.tier != CLIENT:
            self._followers[peer] = join
            self._last_join = now
            self._seating = None
            self._must_close_by[peer] = NEVER if join.patience is None else now + join.patience
            self._last_resorts[peer] = NEVER if join.last_resort is None else now + join.last_resort
        else:
            self._turn_away(peer, join)

    def on_relink(self, peer: str, relink: Relink) -> None:
        if peer in self._followers:
            self._followers[peer] = msgspec.structs.replace(
                self._followers[peer], linked=relink.linked, vote=relink.vote
            )
            self._seating = None

    def on_release(self, peer: str, release: Release) -> None:
        if (peer, release.leader_ticket, release.ticket) == (self.leader, self._leader_ticket, self.ticket):
            self._stop_following()
            attendee = self._attendance.peers[peer]
            if attendee.announce and attendee.announce.ticket == release.leader_ticket:
                attendee.follows_another = True

    def on_dismiss(self, peer: str, dismissal: Dismiss) -> None:
        if (peer, dismissal.ticket) == (self.leader, self.ticket):
            self.dismissal = dismissal

    def on_withdraw(self, peer: str, ticket: bytes) -> None:
        if peer in self._followers and self._followers[peer].ticket == ticket:
            del self._followers[peer]
            self._seating = None
        if (peer, ticket) == (self.leader, self._leader_ticket):
            self._stop_following()

    def withdraw(self, plan: Plan | None = None) -> None:
        """Tell everyone who does not learn it from `plan` that this ticket is spent."""
        members = plan.seat_ids if plan else {}
        for peer in self._attendance.peers:
            if peer not in members:
                self._send(peer, Withdraw(self.ticket))

    def advance(self, now: float) -> list[Plan]:
        """Act on all that is known. As the leader, return the plans once the groups close."""
        self.next_deadline = NEVER
        if self.leader is not None:
            self._keep_leader_informed(self.leader, now)
            return []
        if self._is_listening(now):
            return []
        self.next_deadline = min(self.shunned.values(), default=NEVER)
        if now >= self.next_deadline:
            self.wants_new_ticket = True
            return []
        if lower := self._lowest_other_ticket():
            self._listen_until = min(self._listen_until, now + LISTEN_SECONDS)
            if self._is_listening(now):
                return []
            self.leader, self._leader_ticket = lower
            self._send(self.leader, own := self.own_join(now))
            self._told = Relink(own.linked, own.vote)
            for peer, join in self._followers.items():
                self._turn_away(peer, join)
            self._followers = {}
            self._viable_since = None
            self._seating = None
            self.next_deadline = NEVER if own.vote.is_free else now + RECOUNT_SECONDS
            return []
        if self._has_turned_away:
            self._announce_to_all()
        return self._lead(now)

    def _is_listening(self, now: float) -> bool:
        others = self._attendance.peers.values()
        if now < self._listen_until < NEVER and not all(each.announce or each.absences for each in others):
            self.next_deadline = self._listen_until
            return True
        return False

    def _is_resting(self, now: float) -> bool:
        """In a large swarm, to arrange everyone again at each message would take time with the square of its size."""
        if len(self._followers) < MAX_GROUP:
            return False
        if now < (until := self._arranged_at + len(self._followers) * ARRANGING_SECONDS):
            self.next_deadline = min(self.next_deadline, until)
            return True
        self._arranged_at = now
        return False

    def _lead(self, now: float) -> list[Plan]:
        if self._is_resting(now):
            return []
        joins = {self._me: self.own_join(now), **self._followers}
        seating = self._seating = self._seating or arrange(self._me, joins, self._shuns())
        if not seating.groups:
            self._viable_since = None
            if self._followers:
                self.next_deadline = min(self.next_deadline, self._last_join + REDRAW_SECONDS)
                self.wants_new_ticket = now >= self.next_deadline
            return []
        if self._viable_since is None:
            self._viable_since = now
            self._must_close_by[self._me] = now + (self._deadline - now) / 2
        closing_time = self._closing_time(seating, joins, self._viable_since)
        if now < closing_time:
            self.next_deadline = min(self.next_deadline, closing_time)
            return []
        if dismissed := dismissals(seating, joins):
            self._dismiss(dismissed)
            return [] if self.dismissal else self._lead(now)
        outranks = 0
        if not seating.is_split:  # small groups keep the id of their history, so they cannot fork it
            seated = {peer: joins[peer] for peer in seating.groups[0]}
            is_last_resort = now >= min(self._last_resorts[peer] for peer in seated)
            if (mandate := self.canvass.mandate(seated, is_last_resort, now)) is None:
                self.next_deadline = min(self.next_deadline, now + RECOUNT_SECONDS)
                return []
            outranks = mandate
        return self._plans(seating, joins, outranks)

    def _plans(self, seating: Seating, joins: dict[str, Join], outranks: int) -> list[Plan]:
        self._attendance.unlinked = seating.unlinked
        voters = [
            peer for group in seating.groups for peer, each in group.items() if each.mode is not AveragingMode.CLIENT
        ]
        all_voters = (
            tuple(voters[:MAX_VOTERS]) if seating.is_split and any(join.offer.claim for join in joins.values()) else ()
        )
        round_ids = sorted(self._rng.randbytes(16) for _ in seating.groups)  # the next leader sorts peers by these
        plans = []
        for round_id, group in zip(round_ids, seating.groups, strict=True):
            peers = list(group)
            if len(group) > MAX_GROUP:  # so that each client stands where it stood in the last plan
                peers.sort(key=lambda peer: peer if group[peer].mode is AveragingMode.CLIENT else "")
            offers = [group[peer] for peer in peers]
            seats = tuple(map(Seat, peers, (joins[peer].ticket for peer in peers), offers, shares(offers)))
            least = max(joins[peer].min_size for peer in peers)
            plan = Plan(round_id, seats, seating.is_split, topology.successors(seats), outranks, all_voters, least)
            if self._request.divide and not seating.is_split:
                plan = self._request.divide(plan)
            plans.append(pooled(plan) if len(seats) > MAX_GROUP else plan)
        return plans

    def _dismiss(self, dismissed: dict[str, Dismiss]) -> None:
        """They are stragglers from now on, so the group waits for them to catch up as long as for any other."""
        self.dismissal = dismissed.pop(self._me, None)
        self._seating = None
        for peer, dismissal in dismissed.items():
            del self._followers[peer]
            self._send(peer, dismissal)

    def _closing_time(self, seating: Seating, joins: dict[str, Join], since: float) -> float:
        attendance = self._attendance
        wait = self._request.straggler_wait
        if self._offer.is_assistant:  # it has no settings of its own
            wait = max(join.straggler_wait for join in joins.values() if not join.offer.is_assistant)
        claims = (join.offer.claim for join in joins.values())
        self._position = next((each.position for each in claims if each and each.needs_one_group), None)
        unwelcome = set().union(*self._shuns().values())
        absent = (peer for peer in attendance.peers if peer not in joins and peer not in unwelcome)
        reasons_to_wait = [
            min(since + wait, attendance.trusted_at(self._request.topology.target, wait)),
            self._voter.awaits_return_until(),
            *(self._wait_for(peer, since, wait) for peer in absent if self._is_on_terms_with(peer)),
        ]
        if seating.unlinked - attendance.unlinked:
            grace = self._last_join + LINK_GRACE_SECONDS if attendance.is_veteran else NEVER
            reasons_to_wait.append(min(since + wait, grace))
        return min(max(reasons_to_wait), *(self._must_close_by[peer] for group in seating.groups for peer in group))

    def _wait_for(self, peer: str, since: float, wait: float) -> float:
        attendance = self._attendance
        if self._position and attendance.is_taking_the_run_on(peer, self._position):
            return since + ROUND_STALL_SECONDS
        if self._offer.claim and attendance.will_assist(peer, self._request.schema_digest):
            return since + ROUND_STALL_SECONDS  # a round without it would leave out all whom only it can reach
        attendee = attendance.peers[peer]
        longest = max(wait, STUCK_SECONDS) if attendee.announce else wait
        return max(since, attendee.due_from) + attendance.patience_for(peer, self._request.schema_digest) * longest

    def _shuns(self) -> dict[str, frozenset[str]]:
        announces = {peer: self._attendance.peers[peer].announce for peer in self._followers}
        return {peer: each.shunned for peer, each in {self._me: self._announce, **announces}.items() if each}

    def _is_on_terms_with(self, peer: str) -> bool:
        announce = self._attendance.peers[peer].announce
        return peer not in self.shunned and not (announce and self._me in announce.shunned)

    def _lowest_other_ticket(self) -> tuple[str, bytes] | None:
        open_to_us = [
            (announce.tier, announce.ticket, peer)
            for peer in self._attendance.leaders
            if (announce := (attendee := self._attendance.peers[peer]).announce)
            and announce.schema_digest == self._request.schema_digest
            and not attendee.follows_another
            and self._is_on_terms_with(peer)
        ]
        _, ticket, peer = min([*open_to_us, (self._announce.tier, self.ticket, self._me)])
        return None if peer == self._me else (peer, ticket)

    def _announce_to_all(self) -> None:
        self._has_turned_away = False
        for peer in self._attendance.peers:
            self._send(peer, self._announce)

    def _turn_away(self, peer: str, join: Join) -> None:
        self._send(peer, Release(join.leader_ticket, join.ticket))
        self._has_turned_away |= self.leader is not None

    def _stop_following(self) -> None:
        self.leader = None
        self._leader_ticket = self.ticket

    def _vote(self, now: float) -> Vote:
        position = self._offer.claim.position if self._offer.claim else None
        return self._voter.vote(self._request.vote, position, now, self._request.avoided)

    def _keep_leader_informed(self, leader: str, now: float) -> None:
        vote = self._vote(now)
        if self._told is None or self._told.vote != vote:
            self._told = Relink(frozenset(self._attendance.peers), vote)
            self._send(leader, self._told)
        if not vote.is_free:
            self.next_deadline = now + RECOUNT_SECONDS
