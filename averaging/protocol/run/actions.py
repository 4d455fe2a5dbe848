"""What a `History` asks its trainer to do. The trainer does each on its own thread, and then resumes the procedure."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeVar

from averaging.protocol.round.topology import Topology
from averaging.protocol.run.positions import Claim, Position, RoundRecord
from averaging.protocol.wire.messages import Vote

T = TypeVar("T")


@dataclass(frozen=True)
class Wait:
    """Resume at this time, or as soon as the history has had any news."""

    until: float


@dataclass(frozen=True)
class AskIfDue:
    """Resume with the strategy's answer."""


@dataclass(frozen=True)
class CheckAdmission:
    """Raise if the peers that this one has joined through will never let it in."""


@dataclass(frozen=True)
class StartRound:
    """Take a snapshot, complete the claim, and later report how the round ended."""

    number: int
    claim: Claim
    topology: Topology
    straggler_wait: float
    timeout: float | None
    avoided: frozenset[str]
    is_alone: bool  # so the round needs no network, and is reported as committed at once
    checks_weights: bool  # the claim needs a fingerprint
    checks_remainder: bool  # and that must cover the remainder
    is_awaited: bool  # training stands still until it ends
    vote: Vote
    last_resort: float | None  # seconds until it may go on without a quorum


@dataclass(frozen=True)
class ResizeRound:
    """If it is still looking for a group, or does so again, this many members will do."""

    min_size: int


@dataclass(frozen=True)
class EndSearch:
    """If the round has no group yet, end it as if a leader had named these donors. With none, it is stranded."""

    donors: tuple[str, ...]


@dataclass(frozen=True)
class CancelRound:
    """Its end is still reported, as a commit if this came too late."""


@dataclass(frozen=True)
class ApplyRound:
    """Write the mean, and report `RoundApplied` under the same lock."""

    record: RoundRecord


@dataclass(frozen=True)
class DropRound:
    """It was not applied, so the work in it belongs to the next."""

    is_in_doubt: bool = False  # the others may have applied it


@dataclass(frozen=True)
class StartDownload:
    number: int
    donors: tuple[str, ...]
    after: Position | None  # fetch the rounds since then, and not a snapshot


@dataclass(frozen=True)
class DropDownload:
    """Stop it, or let go of what it brought."""


@dataclass(frozen=True)
class InstallDownload:
    """Load or replay it, and report `StateInstalled` under the same lock, or else that it failed."""

    keeps_work: bool  # after drift, what no round has taken yet still belongs to this position


@dataclass(frozen=True)
class Warn:
    text: str


RoundAction = StartRound | ResizeRound | EndSearch | CancelRound | ApplyRound | DropRound
DownloadAction = StartDownload | DropDownload | InstallDownload
Action = Wait | AskIfDue | CheckAdmission | Warn | RoundAction | DownloadAction
Procedure = Generator[Action, bool, T]
