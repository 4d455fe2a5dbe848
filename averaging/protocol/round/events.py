"""What goes into a `Participant`, and what comes out."""

from collections.abc import Callable
from dataclasses import dataclass

from averaging.errors import AveragingError
from averaging.protocol.round.bans import Blame
from averaging.protocol.round.roll import Roll
from averaging.protocol.round.topology import Topology
from averaging.protocol.wire.fields import Schema
from averaging.protocol.wire.messages import NO_VOTE, CommitMessage, MatchMessage, Offer, Plan, Vote


@dataclass(frozen=True)
class Begin:
    """The user asks for a step."""

    offer: Offer
    topology: Topology
    schema: Schema = ()
    schema_digest: bytes = b""
    straggler_wait: float = 5.0
    timeout: float | None = None
    retry: bool = True
    avoided: frozenset[str] = frozenset()  # peers not to sit with
    vote: Vote = NO_VOTE  # what an attached peer's history knows of its electorate
    last_resort: float | None = None  # seconds until it would go on without a quorum
    divide: Callable[[Plan], Plan] | None = None  # lets an assistant give shares to homes


@dataclass(frozen=True)
class Resize:
    min_size: int


@dataclass(frozen=True)
class Overtaken:
    """These peers are ahead. That ends a search, but not a round that has begun, which may be the one they applied."""

    donors: tuple[str, ...]


@dataclass(frozen=True)
class Stranded:
    """No quorum is in sight. That ends a search, and the wait for a decision."""


@dataclass(frozen=True)
class Cancel:
    pass


@dataclass(frozen=True)
class PeerUp:
    peer: str
    is_assistant: bool = False


@dataclass(frozen=True)
class PeerDown:
    """The link closed, and whatever was on its way is lost."""

    peer: str
    reason: str


@dataclass(frozen=True)
class PairDown:
    """The pair closed, and whatever was on its way is lost. If the peer is gone, its broker has lost it too."""

    peer: str
    is_gone: bool


@dataclass(frozen=True)
class PeerGone:
    """It has not only lost its link."""

    peer: str
    is_certain: bool = True


@dataclass(frozen=True)
class Reseated:
    """This peer has become a hub, or has stopped being one and only contributes."""

    is_hub: bool


@dataclass(frozen=True)
class Received:
    peer: str
    message: MatchMessage | CommitMessage


@dataclass(frozen=True)
class Reduced:
    """This peer holds the whole result."""

    round_id: bytes
    digest: bytes
    dropped: frozenset[int] = frozenset()  # the seats that this version is without
    excused: frozenset[int] = frozenset()  # those that did not keep up, so that the commit need not wait for them


@dataclass(frozen=True)
class Lacking:
    """These seats have left, and this peer cannot finish its part unless they are dropped."""

    round_id: bytes
    seat_ids: frozenset[int]


@dataclass(frozen=True)
class ReduceFailed:
    round_id: bytes
    reason: str
    excluded: str = ""  # set if this peer's own values turned out to be unusable
    blame: Blame | None = None


@dataclass(frozen=True)
class Stalled:
    """Our shard has long lacked only this member's values, or with None it moves again."""

    round_id: bytes
    suspect: Blame | None


@dataclass(frozen=True)
class Tick:
    """The time that `next_deadline` gave has come."""


Event = (
    Begin
    | Resize
    | Overtaken
    | Stranded
    | Cancel
    | PeerUp
    | PeerDown
    | PairDown
    | PeerGone
    | Reseated
    | Received
    | Reduced
    | Lacking
    | ReduceFailed
    | Stalled
    | Tick
)


@dataclass(frozen=True)
class Send:
    peer: str
    message: MatchMessage | CommitMessage


@dataclass(frozen=True)
class StartReduce:
    plan: Plan


@dataclass(frozen=True)
class Amended:
    """Members have left the round. This peer may be one of them."""

    round_id: bytes
    roll: Roll


@dataclass(frozen=True)
class Retrying:
    """The round was aborted or has gone on without this peer, and the step goes on with the same snapshot."""

    reason: str
    round_id: bytes


@dataclass(frozen=True)
class LeftOut:
    peer: str
    seconds: float


@dataclass(frozen=True)
class Waiting:
    reason: str
    is_usual: bool  # nothing suggests that the wait will not end
    lacks_quorum: bool = False


@dataclass(frozen=True)
class Committed:
    plan: Plan
    digest: bytes
    attempts: int


@dataclass(frozen=True)
class Failed:
    error: AveragingError


Effect = Send | StartReduce | Amended | Retrying | LeftOut | Waiting | Committed | Failed
