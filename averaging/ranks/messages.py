"""What the ranks say to each other during one call of the user's."""

from dataclasses import dataclass
from typing import Any

from averaging.ranks.holdings import Write
from averaging.replica.param_groups import Group
from averaging.replica.schedule import Arguments
from averaging.rounds.result import RoundResult
from averaging.strategies import Batch
from peers.transport.hivemind_parts import PeerID


@dataclass
class Arrival:
    """From another rank: it is in this call."""

    call: str
    batch: Batch | None = None
    gradients: list[bytes] | None = None  # checksums of those that every rank holds whole, at the first step


@dataclass
class Begin:
    """All have arrived. From here on, rank 0 may wait for other peers without limit."""


@dataclass
class Update:
    """Make these calls of the schedulers, each with the options before it, and then take these options."""

    calls: list[tuple[list[Group], str, Arguments]]
    options: list[Group]
    writes: int  # how many follow, each in a message of its own. The rank answers once it has made them.


@dataclass
class Step:
    """Take an optimizer step that the loop has not asked for, and answer."""

    seed: bytes


@dataclass
class News:
    """How the peer stands."""

    steps: int
    peer_id: PeerID
    has_company: bool
    salt: bytes


@dataclass
class Report:
    news: News
    result: RoundResult


@dataclass
class Return:
    news: News
    value: Any


@dataclass
class Raise:
    kind: type[BaseException]
    text: str


@dataclass
class Saved:
    """Rank 0 has what it needs for a checkpoint. It says so outside a call, because it may be the only one to ask."""


Order = Begin | Update | Write | Step | Report | Return | Raise | Saved
