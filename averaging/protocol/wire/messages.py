"""Everything that peers say about a round, with its limits."""

import enum
import functools
from typing import Annotated

from msgspec import Meta, Struct

from averaging.limits import (
    MAX_ASSISTANTS,
    MAX_BLOCKS,
    MAX_GATHER_BYTES,
    MAX_HUBS,
    MAX_METRICS,
    MAX_PASSES,
    MAX_PLAN_BYTES,
    MAX_SEATS,
    MAX_SHUNNED,
    MAX_TEMPLATE_BYTES,
    MAX_TENSORS,
)
from averaging.protocol.run.electorate import Voters
from averaging.protocol.run.positions import Claim, Position, Status
from averaging.protocol.wire.fields import Amount, Count, Digest, GroupSize, Id, Name, Peers, Reason, Schema

SETTING = "the setting "  # starts the name of a row in a schema that is not a tensor

SeatId = Annotated[int, Meta(ge=0, lt=MAX_SEATS)]  # a seat's place in its plan
SeatIds = Annotated[frozenset[SeatId], Meta(max_length=MAX_SEATS)]
SeatBits = Annotated[bytes, Meta(max_length=MAX_SEATS // 8 + 1)]  # a bit for each seat, or empty for none


class AveragingMode(enum.Enum):
    """A NODE contributes and reduces. A CLIENT contributes and has no vote, and an AUX peer only reduces."""

    NODE = 0
    CLIENT = 1
    AUX = 2


class Message(Struct, frozen=True, array_like=True):
    """Each kind has a tag of its own, which stays when its class is renamed."""


class Offer(Struct, frozen=True, array_like=True):
    """What one peer brings to a round."""

    mode: AveragingMode = AveragingMode.NODE
    weight: Amount = 1.0
    bandwidth: Amount | None = None
    excluded: Reason = ""  # why its values must not be used
    active: Annotated[bytes, Meta(max_length=MAX_TENSORS // 8)] = b""  # a bit for each tensor that it wants averaged
    gather: Annotated[bytes, Meta(max_length=MAX_GATHER_BYTES)] = b""
    metrics: Annotated[tuple[tuple[Name, float], ...], Meta(max_length=MAX_METRICS)] = ()
    template: Annotated[bytes, Meta(max_length=MAX_TEMPLATE_BYTES)] = b""  # the shape of its optimizer's state
    measured_rate: Amount | None = None  # of its link, in bytes a second
    measured_lag: Amount = 0.0  # how late its event loop runs, in seconds
    last_round: Digest = b""  # under compression, the round whose averages it keeps as references
    references: Annotated[bytes, Meta(max_length=MAX_TENSORS // 8)] = b""  # a bit for each tensor that has one
    last_group: Digest = b""  # the id of its last round
    is_assistant: bool = False  # an auxiliary peer that is no member: it counts towards no group size
    claim: Claim | None = None  # of an attached peer
    hubs: Annotated[int, Meta(ge=0, le=MAX_HUBS)] = 0  # that its run should have, if this peer could be one
    max_rate: Amount | None = None  # that its user allows, in bytes a second
    allows_gaps: bool = False  # it carries what a round has not taken into the next
    is_thin: bool = False  # its uplink carried under half of its last round, so no reducer need wait for it
    uplink: Amount = 0.0  # bytes a second that it could upload as a reducer, for an assistant to judge by
    wants_means: bool = False  # although it is auxiliary, because its keeper follows the rounds

    @property
    def is_idle(self) -> bool:
        """An attached peer with no samples. If no member has any, the idle ones count alike."""
        return self.claim is not None and not self.weight and not self.excluded

    @property
    def counted_weight(self) -> float:
        return 0.0 if self.excluded or self.mode is AveragingMode.AUX else self.weight


class Seat(Struct, frozen=True, array_like=True):
    peer: Annotated[str, Meta(pattern=r"^[1-9A-HJ-NP-Za-km-z]{1,64}\Z")]
    ticket: Id
    offer: Offer
    share: Amount  # of the payload, which it reduces


# Matchmaking


class Announce(Message, frozen=True, tag="announce"):
    """I am looking for a group. The lowest `(tier, ticket)` leads, and my earlier ticket is void."""

    ticket: Id
    tier: Annotated[int, Meta(ge=0, le=3)]
    schema_digest: Digest
    shunned: Annotated[frozenset[Name], Meta(max_length=MAX_SHUNNED)] = frozenset()  # I will not sit with these


class Notice(Message, frozen=True, tag="notice"):
    """How I am doing."""

    status: Status
    wants_answer: bool = False


class Echo(Message, frozen=True, tag="echo"):
    """Its answer shows that all my earlier messages have arrived."""

    is_answer: bool = False


class Taken(Message, frozen=True, tag="taken"):
    """These blocks of this pass over a dataset have been read, by me or by others."""

    dataset: Name
    number: Annotated[int, Meta(ge=0, le=MAX_PASSES)]
    blocks: Annotated[bytes, Meta(max_length=MAX_BLOCKS // 8)]
    family: Name = ""  # the same for peers that have given this data other seeds


class Hubs(Message, frozen=True, tag="hubs"):
    """These are the hubs that a plan named this many seconds ago, and the assistants that I am linked to."""

    peers: Annotated[tuple[Name, ...], Meta(max_length=MAX_HUBS)]
    age: Amount | None  # None if no plan has named any
    assistants: Annotated[tuple[Name, ...], Meta(max_length=MAX_ASSISTANTS)]


class Withdraw(Message, frozen=True, tag="withdraw"):
    ticket: Id


class Describe(Message, frozen=True, tag="describe"):
    """Our digests differ. These are my tensors."""

    schema: Schema


class Decline(Message, frozen=True, tag="decline"):
    """I am an assistant that cannot reduce these tensors, so do not wait for me."""

    schema_digest: Digest
    reason: Reason


class Vote(Struct, frozen=True, array_like=True):
    """What a peer knows of who must agree to the coming round, and whether it may agree itself."""

    voters: Voters | None = None  # of its last round, less those that it knows are gone
    is_presumed: bool = False  # it has had no round yet, so those are the peers that it has met at its position
    is_new: bool = False  # it has been in no round since it started, so others may have counted it as gone
    spent_at: Position | None = None  # it has voted for a round there, which may have been committed
    is_free: bool = True  # nobody is left who may have applied that round, so it can vote there again
    gives_up: bool = False  # only because some of them are lost
    is_held: bool = False  # the state at that position, by a member that is in sight
    needs_host: bool = False  # if no voter is left, the group must have a peer that accepts connections
    needs_assistant: bool = False  # or even an assistant


NO_VOTE = Vote()


class Join(Message, frozen=True, tag="join"):
    """I follow you until you send a plan or release me."""

    leader_ticket: Id
    ticket: Id
    offer: Offer
    min_size: GroupSize
    max_size: GroupSize
    patience: Amount | None  # seconds that I can spare for stragglers
    linked: Peers
    straggler_wait: Amount = 0.0
    vote: Vote = NO_VOTE
    last_resort: Amount | None = None  # seconds until I would go on without a quorum


class Relink(Message, frozen=True, tag="relink"):
    """The peers that I have a link to, or my vote, have changed since my Join."""

    linked: Peers
    vote: Vote = NO_VOTE


class AskVote(Message, frozen=True, tag="ask-vote"):
    """You are a voter, and have not come. Lend me your vote for a round of these trainers, with these tickets."""

    ticket: Id
    position: Position
    members: Annotated[dict[Name, Id], Meta(max_length=MAX_SEATS)]


class LendVote(Message, frozen=True, tag="lend-vote"):
    ticket: Id
    members: Digest  # a hash of those that it is for


class Release(Message, frozen=True, tag="release"):
    leader_ticket: Id
    ticket: Id


class Dismiss(Message, frozen=True, tag="dismiss"):
    """You get no seat. Load the state of these donors first or, if there are none, the run is full."""

    ticket: Id
    donors: Annotated[tuple[Name, ...], Meta(max_length=MAX_SEATS)] = ()
    has_drifted: bool = False  # your position is right, and your weights are not


# A round


class RoundMessage(Message, frozen=True):
    round_id: Id


class Plan(RoundMessage, frozen=True, tag="plan", dict=True):
    seats: Annotated[tuple[Seat, ...], Meta(min_length=1, max_length=MAX_SEATS)]
    is_partial: bool = False  # other groups of the swarm average beside this one
    hubs: Annotated[tuple[SeatId, ...], Meta(max_length=MAX_HUBS)] = ()  # from the next round on
    outranks: Count = 0  # the rounds that it gives up, if it makes a break in the history
    all_voters: Voters = ()  # of all the groups, if it is partial
    least: GroupSize = 1  # members that must stay to its end
    pace: Amount = 0.0  # bytes of the payload a second, that its leader expects if homes reduce

    @functools.cached_property
    def peers(self) -> list[str]:
        return [seat.peer for seat in self.seats]

    @functools.cached_property
    def seat_ids(self) -> dict[str, int]:
        return {peer: seat_id for seat_id, peer in enumerate(self.peers)}

    @functools.cached_property
    def voters(self) -> list[str]:
        """Clients may have no link to each other, so they do not vote, unless one is all there is."""
        return [seat.peer for seat in self.seats if seat.offer.mode is not AveragingMode.CLIENT] or self.peers

    @functools.cached_property
    def home_reducers(self) -> frozenset[int]:
        """The seats that reduce without a vote. Other clients reach them over pairs, which the first seat brokers."""
        voters = set(self.voters)
        return frozenset(seat_id for seat_id, seat in enumerate(self.seats) if seat.share and seat.peer not in voters)

    @functools.cached_property
    def trainers(self) -> int:
        return sum(seat.offer.mode is not AveragingMode.AUX for seat in self.seats)

    @functools.cached_property
    def size(self) -> int:
        return sum(not seat.offer.is_assistant for seat in self.seats)

    @functools.cached_property
    def has_history(self) -> bool:
        return any(seat.offer.claim for seat in self.seats)

    def contacts(self, peer: str) -> list[str]:
        """Return the members that `peer` must have a link to."""
        voters = self.voters
        return [other for other in (self.peers if peer in voters else voters) if other != peer]

    def gets_means(self, seat_id: int) -> bool:
        """A copy for a keeper would cost one or two trainers too much."""
        offer = self.seats[seat_id].offer
        return offer.mode is not AveragingMode.AUX or (offer.wants_means and self.trainers > 2)

    def partners(self, peer: str) -> frozenset[str]:
        """Return the members that `peer` exchanges chunks with over pairs."""
        if not self.home_reducers or peer in self.voters:
            return frozenset()
        if self.seat_ids[peer] in self.home_reducers:
            return frozenset(self.peers).difference(self.voters, [peer])
        return frozenset(self.peers[seat_id] for seat_id in self.home_reducers)


class PackedPlan(RoundMessage, frozen=True, tag="packed-plan"):
    """A large plan, as its difference from that of your last round."""

    base: Digest  # the id of that round, or empty
    packed: Annotated[bytes, Meta(max_length=MAX_PLAN_BYTES)]
    tickets: Annotated[dict[SeatId, Id], Meta(max_length=MAX_SEATS)]  # yours, and those of your contacts


class Contribution(RoundMessage, frozen=True, tag="contribution"):
    """Followed by the sender's values for one chunk."""

    chunk: Count
    dropped: SeatBits = b""  # as its sender knows them. On a pair it may overtake the voters' word of that.


class Mean(RoundMessage, frozen=True, tag="mean"):
    """Followed by the average of one chunk, except on its way to a peer that gets no means."""

    chunk: Count
    clipped: Annotated[tuple[SeatId, ...], Meta(max_length=MAX_SEATS)] = ()
    missing: SeatBits = b""  # the members that the plan has in this chunk, and that are not in its mean
    dropped: SeatBits = b""


class Amend(RoundMessage, frozen=True, tag="amend"):
    """A voter's word on who has left the round."""

    out: SeatIds  # nobody need wait for them any more
    dropped: SeatIds  # all so far whose shards move to others. Where gaps would not do, their values are void too.


class Quit(RoundMessage, frozen=True, tag="quit"):
    """I take no further part in this round, and will not apply it."""

    reason: Reason = ""
    is_fatal: bool = False  # so the others should abort it
    was_ready: bool = False  # so it may still commit on my word
    is_own_fault: bool = False


class Ready(RoundMessage, frozen=True, tag="ready"):
    digest: Digest  # empty from an auxiliary peer, which sees no means but its own
    dropped: SeatIds = frozenset()


class Value(Struct, frozen=True, array_like=True, order=True):
    """The result that a round commits. Where a message has none, the round is aborted."""

    version: Count  # how many seats were dropped
    digest: Digest


class Prepare(RoundMessage, frozen=True, tag="prepare"):
    ballot: Count


class Promise(RoundMessage, frozen=True, tag="promise"):
    ballot: Count
    accepted: tuple[Count, Value | None] | None


class Propose(RoundMessage, frozen=True, tag="propose"):
    ballot: Count
    value: Value | None


class Accepted(RoundMessage, frozen=True, tag="accepted"):
    ballot: Count
    value: Value | None


class Decided(RoundMessage, frozen=True, tag="decided"):
    value: Value | None
    reason: Reason = ""


class Query(RoundMessage, frozen=True, tag="query"):
    """What became of this round? The plan seated you with this ticket."""

    ticket: Id


class Unknown(RoundMessage, frozen=True, tag="unknown"):
    """I have forgotten that round, which is not to say that it was aborted."""


MatchMessage = (
    Announce | Notice | Withdraw | Describe | Decline | Join | Relink | AskVote | LendVote | Release | Dismiss | Plan
)
CommitMessage = Amend | Quit | Ready | Prepare | Promise | Propose | Accepted | Decided | Query | Unknown
