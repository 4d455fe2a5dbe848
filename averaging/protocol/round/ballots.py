"""Single-decree Paxos among a round's voters. Its first ballots need no leader, and `Commit` says when they accept."""

from collections.abc import Callable, Collection

from averaging.limits import MAX_BALLOT, MAX_SEATS
from averaging.protocol.run.electorate import is_quorum
from averaging.protocol.wire.messages import Accepted, CommitMessage, Plan, Prepare, Promise, Propose, Value

FIRST_CALLED = MAX_SEATS + 1  # each ballot below it is that of a result's version

Acceptance = tuple[int, Value | None]


class Ballots:
    """:param broadcast: delivers to this peer too, if it is named."""

    def __init__(self, me: str, plan: Plan, broadcast: Callable[[CommitMessage, Collection[str]], None]) -> None:
        self.accepted: Acceptance | None = None
        self._me = me
        self._plan = plan
        self._voters = plan.voters
        self._broadcast = broadcast
        self._promised = 0
        self._floor: Acceptance | None = None
        self._latest: dict[str, Acceptance] = {}  # of each voter
        self._promises: dict[str, Acceptance | None] | None = None  # for our ballot, until we propose
        self._ballot = 0

    @property
    def is_bound(self) -> bool:
        """Whether this voter can no longer accept a later version."""
        return self.accepted is not None or self._promised >= FIRST_CALLED

    def rule_out_below(self, version: int) -> None:
        """A quorum has gone on to this version, so a ballot need not revive an earlier one that somebody accepted."""
        self._floor = version, None

    def call(self) -> None:
        """Begin a ballot, which proposes the latest accepted value, or else to abort."""
        count = len(self._voters)
        self._ballot = (max(self._promised, FIRST_CALLED) // count + 1) * count + self._voters.index(self._me)
        self._promises = {}
        self._broadcast(Prepare(self._plan.round_id, self._ballot), self._voters)

    def on_prepare(self, peer: str, ballot: int) -> bool:
        """Return whether it got a promise."""
        if is_newer := max(self._promised, FIRST_CALLED) < ballot < MAX_BALLOT:
            self._promised = ballot
            self._broadcast(Promise(self._plan.round_id, ballot, self.accepted or self._floor), [peer])
        return is_newer

    def on_promise(self, peer: str, promise: Promise) -> None:
        if self._promises is None or promise.ballot != self._ballot:
            return
        self._promises[peer] = promise.accepted
        if self._is_quorum(self._promises):
            known = filter(None, self._promises.values())
            _, value = max(known, key=lambda each: (each[0], each[1] is not None), default=(0, None))
            self._promises = None
            self._broadcast(Propose(self._plan.round_id, self._ballot, value), self._voters)

    def on_propose(self, proposal: Propose) -> None:
        if FIRST_CALLED < proposal.ballot < MAX_BALLOT:
            self.accept(proposal.ballot, proposal.value)

    def accept(self, ballot: int, value: Value | None) -> None:
        if self._may_accept(ballot) and (self.accepted is None or ballot > self.accepted[0]):
            self._promised = max(self._promised, ballot)
            self.accepted = ballot, value
            self._broadcast(Accepted(self._plan.round_id, ballot, value), self._plan.peers)

    def is_chosen(self, peer: str, news: Accepted) -> bool:
        """Note a voter's acceptance, and return whether that decides the round."""
        self._latest[peer] = vote = news.ballot, news.value
        return self._is_quorum([voter for voter, other in self._latest.items() if other == vote])

    def _may_accept(self, ballot: int) -> bool:
        return ballot >= self._promised

    def _is_quorum(self, voters: Collection[str]) -> bool:
        return is_quorum(self._voters, voters)
