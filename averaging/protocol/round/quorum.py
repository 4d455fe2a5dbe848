"""The rule that keeps a run's history one: a round needs a quorum of the last round's voters.

A voter votes for one round at each position, by sitting in it or by lending its vote to the leader. It may vote there
again only if that round was aborted, or once nobody is left who may have applied it.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from averaging.limits import MAX_SEATS
from averaging.protocol.round.attendance import Attendance
from averaging.protocol.run.electorate import is_quorum
from averaging.protocol.run.positions import Position
from averaging.protocol.wire.fields import MOST_COUNT, NEVER, Id, Name
from averaging.protocol.wire.messages import Vote
from averaging.timeouts import LAST_RESORT_SECONDS, REJOIN_SECONDS


class CastVote(Struct, frozen=True):
    """An assistant stores this, so that a restart does not give it a second vote."""

    round_id: Id  # or the leader's ticket, if the vote was lent
    position: Position
    members: Annotated[dict[Name, Id], Meta(max_length=MAX_SEATS)]  # who could apply it, with their tickets


class Voter:
    """One peer's vote."""

    def __init__(self, attendance: Attendance, now: float, stored: CastVote | None = None) -> None:
        self.cast = stored
        self.is_new = True
        self._attendance = attendance
        self._before: CastVote | None = None  # which holds again if that round is aborted
        self._lost_at = dict.fromkeys(stored.members if stored else (), now + REJOIN_SECONDS)  # or will be
        self._back_by = -NEVER

    def spend(self, cast: CastVote, now: float) -> None:
        if not (self.cast and self.cast.round_id == cast.round_id):
            self._before = self.cast
        self.cast = cast
        self._lost_at = dict.fromkeys(cast.members, now + LAST_RESORT_SECONDS)
        self._back_by = -NEVER

    def on_aborted(self, round_id: bytes) -> None:
        if self.cast and self.cast.round_id == round_id:
            self.cast = self._before

    def on_peer_down(self, peer: str, now: float) -> None:
        self._postpone(peer, now)

    def on_peer_up(self, peer: str, now: float) -> None:
        """If it is the only link, the outage was probably our own, and the others are about to dial us too."""
        if self.cast and len(self._attendance.peers) == 1:
            self._back_by = now + REJOIN_SECONDS
        if self.cast and peer in self.cast.members:
            self._postpone(peer, now)
            self._attendance.peers[peer].due_from = now

    def awaits_return_until(self) -> float:
        """Return the time until which the last round's members may still be on their way back."""
        attendance = self._attendance
        members = self.cast.members if self.cast and self._back_by > -NEVER else ()
        is_missed = any(peer not in attendance.peers and not attendance.gone.get(peer) for peer in members)
        return self._back_by if is_missed else -NEVER

    def vote(self, known: Vote, position: Position | None, now: float, unfit: Collection[str] = ()) -> Vote:
        """Complete what the history knows. An assistant has no `position` of its own."""
        voters = known.voters and tuple(each for each in known.voters if self._attendance.may_vote(each))
        known = replace(known, voters=voters, is_new=self.is_new)
        if self.cast is None or (position and position.is_after(self.cast.position)):
            return known
        gives_up = is_disowned = False
        for peer in self._possible_holders(self.cast):
            if peer in unfit or self._attendance.is_disowned(peer):
                is_disowned = True
            elif peer not in self._attendance.gone and now < self._lost_at.get(peer, -NEVER):
                return replace(known, spent_at=self.cast.position, is_free=False)
            else:
                gives_up = True
        if is_disowned and not gives_up:  # the position that it claimed may be invented
            return known
        statuses = (each.status for peer in self.cast.members if (each := self._attendance.peers.get(peer)))
        is_held = any(each and each.position == self.cast.position for each in statuses)
        return replace(known, spent_at=self.cast.position, gives_up=gives_up, is_held=is_held)

    def _possible_holders(self, cast: CastVote) -> Iterator[str]:
        for peer, ticket in cast.members.items():
            attendee = self._attendance.peers.get(peer)
            status = attendee.status if attendee else None
            has_new_ticket = attendee and attendee.announce and attendee.announce.ticket != ticket
            if status is None or status.position.is_after(cast.position) or (status.is_in_round and not has_new_ticket):
                yield peer

    def _postpone(self, peer: str, now: float) -> None:
        if self.cast and peer in self.cast.members:
            self._lost_at[peer] = now + LAST_RESORT_SECONDS


class Count(NamedTuple):
    problem: str = ""  # why the round must not be held
    missing: tuple[str, ...] = ()  # the voters that have no part in it
    outranks: int = 0  # the rounds that it would give up


def count(
    position: Position,
    votes: Mapping[str, Vote],
    lent: Collection[str],
    gone: Collection[str],
    *,
    has_host: bool,
    has_assistant: bool,
) -> Count:
    """Judge a round at `position`, from the votes of those who would sit in it."""
    told = [vote for vote in votes.values() if vote.voters is not None]
    electorates = dict.fromkeys(vote.voters or () for vote in [each for each in told if not each.is_presumed] or told)
    voters = [
        peer
        for peer in next(iter(electorates), ())
        if peer in votes or (peer not in gone and all(peer in each for each in electorates))
    ]
    if not all(each.is_presumed for each in told):
        voters = [peer for peer in voters if not (peer in votes and votes[peer].is_new)] or voters
    spent = {peer: at for peer, vote in votes.items() if (at := vote.spent_at) and not position.is_after(at)}
    bound = [
        peer for peer, at in spent.items() if not votes[peer].is_free or (votes[peer].is_held and at.is_after(position))
    ]
    given = {*votes, *lent} - set(bound)
    problem = ""
    if bound and not (voters and is_quorum(voters, given)):
        problem = "a later round may have been committed, and those who would hold it are out of reach"
    elif voters and not is_quorum(voters, given):
        problem = f"only {len(given.intersection(voters))} of the last round's {len(voters)} voter(s) take part"
    elif not (voters or has_assistant) and any(vote.needs_assistant for vote in votes.values()):
        problem = "the run's assistant has gone"
    elif not (voters or has_host) and any(vote.needs_host for vote in votes.values()):
        problem = "all the peers that accept connections have gone"
    lost = [
        at
        for peer, at in spent.items()
        if position.origin and at.descends_from(position) and (votes[peer].gives_up or at != position)
    ]
    outranks = min(MOST_COUNT, 1 + max(max(each.rank[1:]) for each in [position, *lost])) if lost or problem else 0
    return Count(problem, tuple(peer for peer in voters if peer not in votes), outranks)
