"""What happens to a `History`. Any thread may report these, at any time."""

from dataclasses import dataclass

from averaging.errors import AveragingError
from averaging.protocol.run.orders import Order
from averaging.protocol.run.positions import Position, RoundRecord, Status
from averaging.protocol.run.progress import Progress


@dataclass(frozen=True)
class MemberUp:
    peer: str
    is_keeper: bool


@dataclass(frozen=True)
class MemberDown:
    peer: str
    has_left: bool  # with a goodbye


@dataclass(frozen=True)
class Linked:
    """There is a link to it, and not only a relay, so rounds can be held with it."""

    peer: str
    is_assistant: bool
    can_vote: bool
    is_organisers: bool
    is_dialable: bool  # this peer itself, as it has told the other


@dataclass(frozen=True)
class Unlinked:
    peer: str


@dataclass(frozen=True)
class Gone:
    """It has not only lost its link."""

    peer: str


@dataclass(frozen=True)
class StatusHeard:
    peer: str
    status: Status


@dataclass(frozen=True)
class Published:
    recipe: int  # its number


@dataclass(frozen=True)
class BatchTrained:
    period: float  # seconds of training from one chance of a round to the next


@dataclass(frozen=True)
class Stepped:
    pass


@dataclass(frozen=True)
class RoundEnded:
    number: int  # that `StartRound` gave
    end: RoundRecord | AveragingError | None  # None if it was cancelled


@dataclass(frozen=True)
class RoundApplied:
    record: RoundRecord


@dataclass(frozen=True)
class DonorBelieved:
    """The other members have confirmed the snapshot that is on its way."""


@dataclass(frozen=True)
class Fetched:
    """A snapshot, or some rounds from a donor's log."""

    position: Position | None  # where it leads, or None if the log does not reach back to us
    nbytes: int = 0
    is_head: bool = True  # the donor had nothing newer
    run_rate: float = 0.0  # bytes a second that its log grows by
    changing_bytes: int = 0  # of the state, which a new snapshot would have to bring again


@dataclass(frozen=True)
class DownloadFailure:
    reason: str
    is_unfit: bool = False  # the state came, and does not suit this peer
    is_early: bool = False  # it will suit once this peer has added a parameter group too
    is_busy: bool = False  # the donors have other weights swapped in, which will pass
    distrusted: tuple[str, ...] = ()  # donors whose history the other members do not know


@dataclass(frozen=True)
class DownloadEnded:
    number: int  # that `StartDownload` gave
    end: Fetched | DownloadFailure


@dataclass(frozen=True)
class StateInstalled:
    """The weights have been replaced: by a donor's, from a file, or by the user."""

    progress: Progress


Gossip = MemberUp | MemberDown | StatusHeard | Linked | Unlinked | Gone
News = (
    Gossip
    | Order
    | Published
    | BatchTrained
    | Stepped
    | RoundEnded
    | RoundApplied
    | DonorBelieved
    | DownloadEnded
    | StateInstalled
)
