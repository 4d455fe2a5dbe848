"""Whether a round counts: single-decree Paxos, with a first ballot that needs no leader.

1. A member with the whole result sends Ready. Before that it may abort alone; after it, never.
2. A voter with equal Readys from all members accepts "commit" in ballot 0, unless it has promised a higher ballot.
3. A quorum of accepts in one ballot decides.
4. When a link closes, voters run ordinary ballots, which propose the highest accepted value or else "abort".
"""

import collections
from collections.abc import Callable, Collection

from averaging.limits import MAX_BALLOT, MAX_REASON
from averaging.protocol.round.bans import Blame
from averaging.protocol.run.electorate import is_quorum
from averaging.protocol.wire.fields import NEVER
from averaging.protocol.wire.messages import (
    Accepted,
    CommitMessage,
    Decided,
    Plan,
    Prepare,
    Promise,
    Propose,
    Query,
    Ready,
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
    def __init__(self, me: str, plan: Plan, send: Callable[[str, CommitMessage], None]) -> None:
        self.plan = plan
        self.decision: Decided | None = None
        self.digest: bytes | None = None  # set once this member is ready
        self.trouble = ""  # why ballot 0 may never finish
        self.blame: Blame | None = None  # for the first trouble
        self.suspect: Blame | None = None  # who holds up the tensors, and so is the cause of anyone's timeout
        self.troubled_since = self._next_ballot = self._next_roll_call = NEVER
        self._me = me
        self._send = send
        self._round = plan.round_id
        self._voters = plan.voters
        self._contacts = dict.fromkeys(plan.contacts(me))
        self.uninformed = set(self._contacts)  # linked, and not yet known to have the decision
        self._assistants = {seat.peer for seat in plan.seats if seat.offer.is_assistant}
        self._readies: dict[str, bytes] = {}
        self._digests: collections.Counter[bytes] = collections.Counter()
        self._promised = 0
        self._accepted: tuple[int, bool] | None = None
        self._latest_accepts: dict[str, tuple[int, bool]] = {}
        self._promises: dict[str, tuple[int, bool] | None] | None = None  # for our ballot, until we propose
        self._ballot = 0
        self._retry_delay = FIRST_BALLOT_RETRY_SECONDS
        self._inbox: collections.deque[tuple[str, CommitMessage]] = collections.deque()

    @property
    def next_deadline(self) -> float:
        return NEVER if self.decision else min(self._next_ballot, self._next_roll_call)

    @property
    def result_digest(self) -> bytes:
        """Our own digest or, on an auxiliary peer, the one that the others reported."""
        return self.digest or max(self._readies.values(), default=b"")

    def keep_calling_the_roll(self, now: float) -> None:
        """With the leader in another group, no link closes here when a member misses the plan, so we must ask."""
        self._next_roll_call = now + ROLL_CALL_SECONDS

    def on_reduced(self, digest: bytes, now: float) -> None:
        if self.decision is None and self.digest is None:
            self.digest = digest
            self._next_ballot = now + ROUND_STALL_SECONDS
            self._broadcast(Ready(self._round, digest), self._voters)
            self._drain(now)

    def on_trouble(self, reason: str, now: float, blame: Blame | None = None) -> None:
        """Something may keep the round from finishing by itself."""
        if self.decision is not None:
            return
        if not self.trouble:
            self.blame = blame
        if self.digest is None:
            self._decide(False, reason)
        elif not self.trouble:
            self.trouble = reason
            self.troubled_since = now
            self._next_ballot = now + self._turn()

    def on_peer_down(self, peer: str, reason: str, now: float) -> None:
        self.uninformed.discard(peer)
        if peer in self._contacts:
            self.on_trouble(f"{self._me} lost {peer}: {reason}", now, Blame(peer))

    def on_message(self, peer: str, message: CommitMessage, now: float) -> None:
        if isinstance(message, Decided):
            self.uninformed.discard(peer)
        if peer in self._contacts:
            self._inbox.append((peer, message))
            self._drain(now)

    def on_tick(self, now: float) -> None:
        if self.decision is None and now >= self._next_roll_call:
            self.keep_calling_the_roll(now)
            self._ask_around(is_routine=True)
        if self.decision is not None or now < self._next_ballot:
            return
        self.on_trouble(f"the other members did not finish within {ROUND_STALL_SECONDS:.0f} s", now)
        self._postpone(now)
        self._retry_delay = min(MAX_BALLOT_RETRY_SECONDS, 2 * self._retry_delay)
        self._ask_around(is_routine=False)
        if self._me in self._voters:
            count = len(self._voters)
            seat_id = self._voters.index(self._me)
            self._ballot = (self._promised // count + 1) * count + seat_id
            self._promises = {}
            self._broadcast(Prepare(self._round, self._ballot), self._voters)
            self._drain(now)

    def _ask_around(self, *, is_routine: bool) -> None:
        for seat in self.plan.seats:
            if seat.peer in self._contacts:
                self._send(seat.peer, Query(self._round, seat.ticket, is_routine))

    def _drain(self, now: float) -> None:
        while self._inbox and self.decision is None:
            self._handle(*self._inbox.popleft(), now)
        self._inbox.clear()

    def _handle(self, peer: str, message: CommitMessage, now: float) -> None:
        among_voters = peer in self._voters and self._me in self._voters
        match message:
            case Ready() if self._me in self._voters:
                self._on_ready(peer, message.digest, now)
            case Prepare() if among_voters and message.ballot < MAX_BALLOT:
                self._on_prepare(peer, message.ballot, now)
            case Promise() if among_voters:
                self._on_promise(peer, message)
            case Propose() if among_voters and 0 < message.ballot < MAX_BALLOT:
                self._accept(message.ballot, message.commit)
            case Accepted() if peer in self._voters:
                self._on_accepted(peer, message.ballot, message.commit)
            case Decided():
                # A client hears of every abort from a voter, and must not hold that against it.
                if message.is_own_fault or (self._me in self._voters and peer not in self._assistants):
                    self.blame = self.blame or Blame(peer, message.is_own_fault)
                # The sender may know no more than that we were in trouble.
                self._decide(message.commit, self.trouble if self.trouble == _DIFFERENT_RESULTS else message.reason)
            case Query(is_routine=False):
                self.on_trouble(f"{peer} lost contact with a member", now)

    def _on_ready(self, peer: str, digest: bytes, now: float) -> None:
        counts = self._digests
        if peer not in self._readies and digest:
            counts[digest] += 1
        self._readies.setdefault(peer, digest)
        if len(counts) > 1:
            odd = [member for member, each in self._readies.items() if counts[each] == 1]
            self.on_trouble(_DIFFERENT_RESULTS, now)
            self.blame = Blame(odd[0], is_certain=False) if len(odd) == 1 else self.blame
        elif len(self._readies) == len(self.plan.seats):
            self._accept(0, True)

    def _on_prepare(self, peer: str, ballot: int, now: float) -> None:
        self.on_trouble(f"{peer} lost contact with a member", now)
        if self.decision is None and ballot > self._promised:
            self._promised = ballot
            self._broadcast(Promise(self._round, ballot, self._accepted), [peer])
            if peer != self._me:
                self._postpone(now)

    def _on_promise(self, peer: str, promise: Promise) -> None:
        if self._promises is None or promise.ballot != self._ballot:
            return
        self._promises[peer] = promise.accepted
        if self._is_quorum(self._promises):
            _, commit = max(filter(None, self._promises.values()), default=(0, False))
            self._promises = None
            self._broadcast(Propose(self._round, self._ballot, commit), self._voters)

    def _accept(self, ballot: int, commit: bool) -> None:
        if self._may_accept(ballot) and (self._accepted is None or ballot > self._accepted[0]):
            self._promised = max(self._promised, ballot)
            self._accepted = (ballot, commit)
            self._broadcast(Accepted(self._round, ballot, commit), [self._me, *self._contacts])

    def _may_accept(self, ballot: int) -> bool:
        return ballot >= self._promised

    def _on_accepted(self, peer: str, ballot: int, commit: bool) -> None:
        self._latest_accepts[peer] = vote = ballot, commit
        if ballot == 0 and commit and self._me in self._voters and self.digest is not None:
            self._accept(0, True)  # that voter saw every Ready, even one whose sender has since left
        if self._is_quorum([voter for voter, other in self._latest_accepts.items() if other == vote]):
            self._decide(commit, self.trouble or "a member lost contact")

    def _is_quorum(self, voters: Collection[str]) -> bool:
        return is_quorum(self._voters, voters)

    def _decide(self, commit: bool, reason: str) -> None:
        if commit and self.digest is None:
            commit = False
            reason = "a member claimed a commit before this peer was ready"
        is_own_fault = not commit and self.blame == Blame(self._me) and not self.suspect
        self.decision = Decided(self._round, commit, "" if commit else reason[:MAX_REASON], is_own_fault)
        self._broadcast(self.decision, self._contacts)

    def _broadcast(self, message: CommitMessage, peers: Collection[str]) -> None:
        for peer in peers:
            if peer == self._me:
                self._inbox.append((peer, message))
            else:
                self._send(peer, message)

    def _turn(self) -> float:
        return BALLOT_GAP_SECONDS * (self._voters.index(self._me) if self._me in self._voters else len(self._voters))

    def _postpone(self, now: float) -> None:
        self._next_ballot = now + self._retry_delay + self._turn()
