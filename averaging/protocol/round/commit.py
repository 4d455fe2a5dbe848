"""Whether a round counts, and with which result, while members come to its end or leave it.

1. A voter that loses a member tells the others. If that changes the result, the member is dropped, and the result has a
   new version.
2. A member with the whole result of a version sends Ready.
3. A voter accepts that result once all whom it still waits for are ready, if they are enough. After that it knows no
   later version. So of two versions that were accepted, only the later can have had a quorum.
4. A quorum of accepts decides. If too few members are left, or one finds a fault, the voters call ballots.
5. Members that quit before they were ever ready can make a commit impossible, and then no ballot is needed.
"""

import collections
from collections.abc import Callable, Collection

from averaging.limits import MAX_REASON
from averaging.protocol.round.ballots import Ballots
from averaging.protocol.round.bans import Blame
from averaging.protocol.round.roll import Roll, are_enough
from averaging.protocol.run.electorate import is_quorum
from averaging.protocol.wire.fields import NEVER
from averaging.protocol.wire.messages import (
    Accepted,
    Amend,
    CommitMessage,
    Decided,
    Plan,
    Prepare,
    Promise,
    Propose,
    Query,
    Quit,
    Ready,
    Value,
)
from averaging.timeouts import (
    BALLOT_GAP_SECONDS,
    FIRST_BALLOT_RETRY_SECONDS,
    MAX_BALLOT_RETRY_SECONDS,
    ROLL_CALL_SECONDS,
    ROUND_STALL_SECONDS,
)

_DIFFERENT_RESULTS = "the members received different results"


class Commit:
    """:param on_roll: is called with each change, after the messages that tell the others."""

    def __init__(
        self, me: str, plan: Plan, send: Callable[[str, CommitMessage], None], on_roll: Callable[[Roll], None]
    ) -> None:
        self.plan = plan
        self.roll = Roll()
        self.decision: Decided | None = None
        self.was_ready = False  # for any version
        self.has_quit = False
        self.trouble = ""  # why this peer may never apply it
        self.blame: Blame | None = None  # for the first trouble
        self.suspect: Blame | None = None  # who holds up the tensors, and so is the cause of anyone's timeout
        self.troubled_since = self._next_ballot = self._next_roll_call = NEVER
        self._me = me
        self._seat_id = plan.seat_ids[me]
        self._send = send
        self._on_roll = on_roll
        self._round = plan.round_id
        self._voters = dict.fromkeys(plan.voters)
        self._contacts = dict.fromkeys(plan.contacts(me))
        self.uninformed = set(self._contacts)  # in the round, and not yet known to hold its result
        self._ballots = Ballots(me, plan, self._broadcast)
        self._own: Ready | None = None  # for the present version
        self._kept: Ready | None = None  # for an earlier one, which this peer holds until that can no longer commit
        self._readies: dict[int, Ready] = {}  # each seat's latest
        self._digests: dict[int, bytes] = {}  # of those, the ones for the present version
        self._counts: collections.Counter[bytes] = collections.Counter()
        self._excused: frozenset[int] = frozenset()
        self._lost: set[int] = set()  # by this very peer
        self._unpaired: dict[int, bool] = {}  # with whether each is gone
        self._never_ready: set[int] = set()
        self._echoes: dict[int, frozenset[int]] = {}  # whom each voter has dropped
        self._is_doomed = False  # it cannot finish by itself
        self._retry_delay = FIRST_BALLOT_RETRY_SECONDS
        self._inbox: collections.deque[tuple[str, CommitMessage]] = collections.deque()

    @property
    def next_deadline(self) -> float:
        return NEVER if self.decision else min(self._next_ballot, self._next_roll_call)

    @property
    def holds_result(self) -> bool:
        """Whether the round has committed, and this peer may apply it."""
        value = self.decision.value if self.decision else None
        return value is not None and not self.has_quit and _is_for(self._own or self._kept, value)

    @property
    def awaits_result(self) -> bool:
        """Whether the round has committed without waiting for this peer, whose means are still on their way."""
        value = self.decision.value if self.decision else None
        is_cut_off = any(map(self._is_needed, (self._lost | self._unpaired.keys()) - self.roll.dropped))
        return (
            value is not None
            and value.version == len(self.roll.dropped)
            and not (self._own or self.has_quit or is_cut_off)
        )

    def keep_calling_the_roll(self, now: float) -> None:
        """With the leader lost or in another group, no link closes here when a member misses the plan, so we ask."""
        self._next_roll_call = now + ROLL_CALL_SECONDS

    def on_reduced(self, digest: bytes, dropped: frozenset[int], excused: frozenset[int], now: float) -> None:
        if self._own or self.has_quit or dropped != self.roll.dropped:
            return
        self._own = Ready(self._round, digest, dropped)
        self._excused = excused
        self.uninformed.difference_update(self.plan.peers[seat_id] for seat_id in excused)
        if self.decision is None:
            self.was_ready = True
            self._next_ballot = min(self._next_ballot, now + ROUND_STALL_SECONDS)
            self._broadcast(self._own, self._voters)
            self._drain(now)

    def on_lacking(self, seat_ids: frozenset[int], now: float) -> None:
        """This peer cannot finish its part with these members' values in the result."""
        if self._me in self._voters:
            self._amend(seat_ids, seat_ids, now)
            self._drain(now)

    def leave(self, reason: str, now: float) -> None:
        """The others may go on without this peer."""
        self._quit(reason, now, Blame(self._me), is_fatal=False)
        self._drain(now)
        self.on_tick(now)

    def on_trouble(self, reason: str, now: float, blame: Blame | None = None) -> None:
        """This peer has found a fault, so the round should be aborted."""
        self._quit(reason, now, blame, is_fatal=True)
        self._doom(reason, now, blame)
        self._drain(now)

    def on_peer_down(self, peer: str, reason: str, now: float) -> None:
        if peer in self._contacts:
            self._lose(peer, f"{self._me} lost {peer}: {reason}", now, Blame(peer))
            self._drain(now)
        if peer == self.plan.peers[0]:
            self._next_roll_call = now

    def on_pair_down(self, peer: str, is_gone: bool, now: float) -> None:
        """If the peer is gone, the broker has lost it too, and amends the round as a voter."""
        if peer not in self.plan.partners(self._me) or (seat_id := self.plan.seat_ids[peer]) in self.roll.out:
            return
        self._unpaired[seat_id] = is_gone
        self._check_pairs(now)
        self._drain(now)

    def _check_pairs(self, now: float) -> None:
        broken = [seat_id for seat_id, is_gone in self._unpaired.items() if not (is_gone or seat_id in self.roll.out)]
        if broken and not (self._own or self.decision):
            self._quit(
                reason := f"{self._me} lost its pair with {self.plan.peers[broken[0]]}", now, None, is_fatal=True
            )
            self._doom(reason, now, None)

    def on_message(self, peer: str, message: CommitMessage, now: float) -> None:
        if isinstance(message, Decided | Quit):
            self.uninformed.discard(peer)
        if peer in self._contacts:
            self._inbox.append((peer, message))
            self._drain(now)

    def on_tick(self, now: float) -> None:
        if self.decision is None and now >= self._next_roll_call:
            self.keep_calling_the_roll(now)
            self._ask_around()
        if self.decision is not None or now < self._next_ballot:
            return
        if not self.trouble:
            self._doom(f"the other members did not finish within {ROUND_STALL_SECONDS:.0f} s", now, None)
        self._postpone(now)
        self._retry_delay = min(MAX_BALLOT_RETRY_SECONDS, 2 * self._retry_delay)
        self._ask_around()
        if self._me in self._voters and self._is_doomed:
            self._ballots.call()
        self._drain(now)

    # Messages

    def _drain(self, now: float) -> None:
        while self._inbox and self.decision is None:
            self._handle(*self._inbox.popleft(), now)
        self._inbox.clear()

    def _handle(self, peer: str, message: CommitMessage, now: float) -> None:
        seat_id = self.plan.seat_ids[peer]
        is_voter, from_voter = self._me in self._voters, peer in self._voters
        is_stray = seat_id in self._lost and not self._is_doomed  # it is back, and the round has gone on without it
        match message:
            case Ready() if is_voter:
                self._readies[seat_id] = message
                self._count(seat_id, now)
            case Amend() if (
                from_voter and not is_stray and max(message.out | message.dropped, default=0) < len(self.plan.seats)
            ):
                self._echoes[seat_id] = self._echoes.get(seat_id, frozenset()) | message.dropped
                self._amend(message.out, message.dropped, now)
            case Quit():
                self._on_quit(peer, message, now, is_stray=is_stray)
            case Prepare() if is_voter and from_voter and not is_stray:
                self._doom(f"{peer} lost contact with a member", now, None)
                if self.decision is None and self._ballots.on_prepare(peer, message.ballot) and peer != self._me:
                    self._postpone(now)
            case Promise() if is_voter and from_voter:
                self._ballots.on_promise(peer, message)
            case Propose() if is_voter and from_voter:
                self._ballots.on_propose(message)
            case Accepted(value=value) if from_voter:
                if is_voter and value and message.ballot == value.version and _is_for(self._own, value):
                    self._ballots.accept(message.ballot, value)  # that voter saw every Ready, even a leaver's
                if self._ballots.is_chosen(peer, message):
                    self._decide(value, self.trouble or "a member lost contact")
            case Decided(value=value) if from_voter or value is None or _is_for(self._own or self._kept, value):
                # The sender may know no more than that we were in trouble.
                self._decide(value, self.trouble if self.trouble == _DIFFERENT_RESULTS else message.reason)

    def _on_quit(self, peer: str, message: Quit, now: float, *, is_stray: bool) -> None:
        # A client hears of every fault from a voter, and must not hold that against it.
        is_messenger = self._me not in self._voters or self.plan.seats[self.plan.seat_ids[peer]].offer.is_assistant
        blame = Blame(peer, message.is_own_fault) if message.is_own_fault or not is_messenger else None
        if not message.was_ready:
            self._never_ready.add(self.plan.seat_ids[peer])
        if message.is_fatal and not is_stray:
            self._doom(message.reason, now, blame)
        self._lose(peer, message.reason, now, blame)
        self._abort_if_impossible()

    def _count(self, seat_id: int, now: float) -> None:
        ready = self._readies[seat_id]
        if ready.dropped != self.roll.dropped or seat_id in self.roll.out or seat_id in self._digests:
            return
        self._digests[seat_id] = ready.digest
        if ready.digest:
            self._counts[ready.digest] += 1
        if len(self._counts) > 1:
            odd = [self.plan.peers[each] for each, digest in self._digests.items() if self._counts[digest] == 1]
            self._doom(_DIFFERENT_RESULTS, now, None)
            self.blame = Blame(odd[0], is_certain=False) if len(odd) == 1 else self.blame
        else:
            self._accept_if_all_are_ready()

    def _accept_if_all_are_ready(self) -> None:
        out, count = self.roll.out, len(self.plan.seats)
        if len(self._digests) + len(out) + len(self._excused) < count or len(self._counts) != 1 or self.has_quit:
            return
        absent = {each for each in out | self._excused if each in out or each not in self._digests}
        holders = len(self._digests) - len(out & self._digests.keys())
        if holders + len(absent) == count and are_enough(self.plan, absent):
            version = len(self.roll.dropped)
            self._ballots.accept(version, Value(version, *self._counts))

    # Members that leave

    def _lose(self, peer: str, reason: str, now: float, blame: Blame | None) -> None:
        seat_id = self.plan.seat_ids[peer]
        self.uninformed.discard(peer)
        self._lost.add(seat_id)
        if self.decision is not None or self._is_doomed:
            return
        if not are_enough(self.plan, self._lost | self.roll.out):
            self._doom(reason, now, blame)
        elif self._me in self._voters:
            self._amend(frozenset([seat_id]), frozenset([seat_id] if self._is_needed(seat_id) else []), now)

    def _is_needed(self, seat_id: int) -> bool:
        """Return whether it votes or reduces."""
        return self.plan.peers[seat_id] in self._voters or seat_id in self.plan.home_reducers

    def _amend(self, out: frozenset[int], dropped: frozenset[int], now: float) -> None:
        before = self.roll
        if self.decision is not None or self._is_doomed:
            return
        if self._seat_id in out | dropped:  # a reducer that is alive could not tell the next plan who has lost it
            return self._quit(f"a voter has lost {self._me}", now, None, is_fatal=self._me in self._voters)
        if self._ballots.is_bound and not dropped <= before.dropped:
            return self._doom("a member left as the round ended", now, None)
        out, dropped = before.out | out | dropped, before.dropped | dropped
        if not are_enough(self.plan, out):
            return self._doom("too many members have left", now, None)
        if self.has_quit:
            self.roll = Roll(out, dropped)
            return
        others = (self.plan.seat_ids[peer] for peer in self._voters if peer != self._me) if dropped else ()
        lagging = frozenset(each for each in others if each not in dropped and self._echoes.get(each) != dropped)
        level = [peer for peer in self._voters if self.plan.seat_ids[peer] not in lagging | dropped]
        self.roll = Roll(out, dropped, lagging, is_quorum(self.plan.voters, level))
        if self.roll != before:
            self._on_amended(before, now)

    def _on_amended(self, before: Roll, now: float) -> None:
        out, dropped, _, is_confirmed = self.roll
        left = [self.plan.peers[seat_id] for seat_id in sorted(out - before.out)]
        self.uninformed.difference_update(left)
        if self._me in self._voters and (left or dropped != before.dropped):
            # The other clients need not hear of one that takes nothing out of the result.
            homes = (self.plan.peers[seat_id] for seat_id in sorted(self.plan.home_reducers))
            told = self._contacts if dropped != before.dropped else [*self._voters, *homes, *left]
            news = Amend(self._round, out - before.out, dropped)
            self._broadcast(news, [peer for peer in dict.fromkeys(told) if peer != self._me])
        self._on_roll(self.roll)
        if dropped != before.dropped:
            self._kept, self._own = self._own or self._kept, None
            self._excused = frozenset()
            self._digests.clear()
            self._counts.clear()
            for seat_id in self._readies:
                self._count(seat_id, now)
            self._check_pairs(now)
        if dropped and is_confirmed:
            self._kept = None
            self._ballots.rule_out_below(len(dropped))
        self._accept_if_all_are_ready()

    def _quit(self, reason: str, now: float, blame: Blame | None, *, is_fatal: bool) -> None:
        if self.has_quit:
            return
        self.has_quit = True
        self._on_roll(self.roll._replace(out=self.roll.out | {self._seat_id}))
        if self.decision is not None:
            return
        self._note(reason, now, blame)
        is_own_fault = self.blame == Blame(self._me) and not self.suspect
        self._broadcast(Quit(self._round, reason[:MAX_REASON], is_fatal, self.was_ready, is_own_fault), self._contacts)
        self._lost.add(self._seat_id)
        if not self.was_ready:
            self._never_ready.add(self._seat_id)
        self._is_doomed |= not are_enough(self.plan, self._lost | self.roll.out)
        self._abort_if_impossible()

    def _doom(self, reason: str, now: float, blame: Blame | None) -> None:
        """A member that is ready stays, because the ballots may find that the round has committed."""
        if self.decision is not None or self._is_doomed:
            return
        self._is_doomed = True
        self._note(reason, now, blame)
        self._next_ballot = min(self._next_ballot, now + self._turn())
        if not (self._own or self._kept):
            self._quit(reason, now, blame, is_fatal=self._me in self._voters)

    def _note(self, reason: str, now: float, blame: Blame | None) -> None:
        if not self.trouble:
            self.trouble = reason or "a member has left"
            self.blame = blame
            self.troubled_since = now
            self._next_ballot = now + self._turn()

    def _abort_if_impossible(self) -> None:
        if self.decision is None and not are_enough(self.plan, self._never_ready):
            self._decide(None, self.trouble or "too many members have left")

    def _decide(self, value: Value | None, reason: str) -> None:
        self.decision = Decided(self._round, value, "" if value else reason[:MAX_REASON])
        self._broadcast(self.decision, self._contacts)
        if self.awaits_result and (self.roll.lagging or not self.roll.is_confirmed):
            # No more echoes will be read, and the decision shows that a quorum knew of this version.
            self.roll = self.roll._replace(lagging=frozenset(), is_confirmed=True)
            self._on_roll(self.roll)

    def _ask_around(self) -> None:
        for peer in self._contacts:
            self._send(peer, Query(self._round, self.plan.seats[self.plan.seat_ids[peer]].ticket))

    def _broadcast(self, message: CommitMessage, peers: Collection[str]) -> None:
        for peer in peers:
            if peer == self._me:
                self._inbox.append((peer, message))
            else:
                self._send(peer, message)

    def _turn(self) -> float:
        voters = self.plan.voters
        return BALLOT_GAP_SECONDS * (voters.index(self._me) if self._me in self._voters else len(voters))

    def _postpone(self, now: float) -> None:
        self._next_ballot = now + self._retry_delay + self._turn()


def _is_for(ready: Ready | None, value: Value) -> bool:
    return ready is not None and len(ready.dropped) == value.version and ready.digest in (b"", value.digest)
