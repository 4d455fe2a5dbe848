"""One search for a group.

A peer announces a single-use ticket and joins the lowest that it knows. Joins go only downward, so there are no
cycles. A follower stays with its leader until it is released, so a ticket is never in two plans.
"""

import random
from collections.abc import Callable

import msgspec

from averaging.protocol.attendance import Attendance
from averaging.protocol.events import Begin
from averaging.protocol.grouping import choose_group
from averaging.protocol.messages import (
    Announce,
    AveragingMode,
    Join,
    MatchMessage,
    Offer,
    Plan,
    Release,
    Relink,
    Seat,
    Withdraw,
)
from averaging.protocol.shares import shares

LINK_GRACE_SECONDS = 1.0  # for two followers to finish connecting to each other
STUCK_SECONDS = 12.0  # a peer that is stepping may follow a frozen leader until its link to that one times out
REDRAW_SECONDS = 3.0  # a leader that cannot seat its followers lets another try

VETERAN, NEWCOMER, CLIENT = range(3)  # veterans lead, because they know who to expect
NEVER = float("inf")


class Search:
    def __init__(
        self,
        me: str,
        request: Begin,
        offer: Offer,
        deadline: float,
        attendance: Attendance,
        rng: random.Random,
        send: Callable[[str, MatchMessage], None],
    ) -> None:
        self.ticket = rng.randbytes(16)
        self.leader: str | None = None
        self.wants_new_ticket = False
        self.next_deadline = NEVER
        self._me, self._request, self._offer, self._deadline = me, request, offer, deadline
        self._attendance, self._rng, self._send = attendance, rng, send
        tier = CLIENT if offer.mode is AveragingMode.CLIENT else VETERAN if attendance.is_veteran else NEWCOMER
        self._announce = Announce(self.ticket, tier, request.schema_digest)
        self._leader_ticket = self.ticket
        self._followers: dict[str, Join] = {}
        self._must_close_by: dict[str, float] = {}
        self._has_turned_away = False
        self._viable_since: float | None = None
        self._last_join = -NEVER
        self._announce_to_all()

    def own_join(self, now: float) -> Join:
        # Half of the time left goes to stragglers, and half to the round.
        patience = None if self._deadline == NEVER else max(0.0, self._deadline - now) / 2
        sizes = self._request.min_size, self._request.max_size
        return Join(self._leader_ticket, self.ticket, self._offer, *sizes, patience, frozenset(self._attendance.peers))

    def on_peer_up(self, peer: str) -> None:
        self._send(peer, self._announce)
        self._tell_leader_of_links()

    def on_peer_down(self, peer: str) -> None:
        self._followers.pop(peer, None)
        if peer == self.leader:
            self.wants_new_ticket = True  # the old one may be in a plan that never reached us
        else:
            self._tell_leader_of_links()

    def on_join(self, peer: str, join: Join, now: float) -> None:
        announce = self._attendance.peers[peer].announce
        is_sound = (
            announce is not None
            and (announce.ticket, announce.schema_digest) == (join.ticket, self._request.schema_digest)
            and len(join.offer.active) == len(self._offer.active)
        )
        if is_sound and join.leader_ticket == self.ticket and self.leader is None and self._announce.tier != CLIENT:
            self._followers[peer], self._last_join = join, now
            self._must_close_by[peer] = NEVER if join.patience is None else now + join.patience
        else:
            self._turn_away(peer, join)

    def on_relink(self, peer: str, relink: Relink) -> None:
        if peer in self._followers:
            self._followers[peer] = msgspec.structs.replace(self._followers[peer], linked=relink.linked)

    def on_release(self, peer: str, release: Release) -> None:
        if (peer, release.leader_ticket, release.ticket) == (self.leader, self._leader_ticket, self.ticket):
            self._stop_following()
            attendee = self._attendance.peers[peer]
            if attendee.announce and attendee.announce.ticket == release.leader_ticket:
                attendee.follows_another = True

    def on_withdraw(self, peer: str, ticket: bytes) -> None:
        if peer in self._followers and self._followers[peer].ticket == ticket:
            del self._followers[peer]
        if (peer, ticket) == (self.leader, self._leader_ticket):
            self._stop_following()

    def withdraw(self, plan: Plan | None = None) -> None:
        """Tell everyone who does not learn it from `plan` that this ticket is spent."""
        members = plan.peers if plan else []
        for peer in self._attendance.peers:
            if peer not in members:
                self._send(peer, Withdraw(self.ticket, len(members) == self._request.max_size))

    def advance(self, now: float) -> Plan | None:
        """Act on all that is known. As the leader, return the plan once the group closes."""
        self.next_deadline = NEVER
        if self.leader is not None:
            return None
        if lower := self._lowest_other_ticket():
            self.leader, self._leader_ticket = lower
            self._send(self.leader, self.own_join(now))
            for peer, join in self._followers.items():
                self._turn_away(peer, join)
            self._followers, self._viable_since = {}, None
            return None
        if self._has_turned_away:
            self._announce_to_all()
        return self._lead(now)

    def _lead(self, now: float) -> Plan | None:
        joins = {self._me: self.own_join(now), **self._followers}
        group = choose_group(self._me, joins)
        if not group:
            self._viable_since = None
            if self._followers:
                self.next_deadline = self._last_join + REDRAW_SECONDS
                self.wants_new_ticket = now >= self.next_deadline
            return None
        if self._viable_since is None:
            self._viable_since = now
            self._must_close_by[self._me] = now + (self._deadline - now) / 2
        self.next_deadline = self._closing_time(group, joins, self._viable_since)
        if now < self.next_deadline:
            return None
        offers = [joins[peer].offer for peer in group]
        seats = map(Seat, group, (joins[peer].ticket for peer in group), offers, shares(offers))
        return Plan(self._rng.randbytes(16), tuple(seats))

    def _closing_time(self, group: list[str], joins: dict[str, Join], since: float) -> float:
        if len(group) == min(joins[peer].max_size for peer in group):
            return since
        wait, attendance = self._request.straggler_wait, self._attendance
        reasons_to_wait = [min(since + wait, attendance.trusted_at(self._request.target_size, wait))]
        for peer in attendance.peers.keys() - joins.keys():
            is_stepping = attendance.peers[peer].announce is not None
            patience = attendance.patience_for(peer, self._request.schema_digest)
            due_from = max(since, attendance.peers[peer].due_from)
            reasons_to_wait.append(due_from + patience * (max(wait, STUCK_SECONDS) if is_stepping else wait))
        if len(group) < len(joins):
            grace = self._last_join + LINK_GRACE_SECONDS if attendance.is_veteran else NEVER
            reasons_to_wait.append(min(since + wait, grace))
        return min(max(reasons_to_wait), *(self._must_close_by[peer] for peer in group))

    def _lowest_other_ticket(self) -> tuple[str, bytes] | None:
        open_to_us = [
            (announce.tier, announce.ticket, peer)
            for peer, attendee in self._attendance.peers.items()
            if (announce := attendee.announce)
            and announce.tier != CLIENT
            and announce.schema_digest == self._request.schema_digest
            and not attendee.follows_another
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
        self.leader, self._leader_ticket = None, self.ticket

    def _tell_leader_of_links(self) -> None:
        if self.leader is not None:
            self._send(self.leader, Relink(frozenset(self._attendance.peers)))
