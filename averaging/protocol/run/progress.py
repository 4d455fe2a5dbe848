"""The settings that a history runs under, and the part of it that is saved."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct, ValidationError, convert, to_builtins
from msgspec.structs import asdict, astuple, replace

from averaging.limits import MAX_CHECK_INTERVAL, UNLIKE_CHECK_INTERVAL
from averaging.protocol.round.topology import Topology
from averaging.protocol.run.credit import Credit, credited
from averaging.protocol.run.electorate import NOBODY_YET, Electorate
from averaging.protocol.run.orders import NO_ORDER, Order, latest_of
from averaging.protocol.run.positions import Position, RoundRecord
from averaging.protocol.wire.fields import Count

ONE_MEAN = Topology(least=1, in_groups=False)


@dataclass
class Rules:
    strategy: str = ""  # its name, for messages
    topology: Topology = ONE_MEAN
    straggler_wait: float = 5.0  # the least
    timeout: float | None = None
    may_start_run: bool = True
    declares_weights: bool = True  # by `trained_steps`, which otherwise only says where a restart was
    has_organiser: bool = False
    is_volunteer: bool = False  # it holds an invitation, and not the organiser's key
    needs_one_group: bool = True
    is_synchronous: bool = False  # the weights should be the same everywhere after every round
    steps_at_own_pace: bool = False  # so each peer counts the steps of the fastest
    settings: tuple[tuple[str, str], ...] = ()  # by name. Peers with other ones share no round.
    streams: tuple[bytes, ...] = ()  # marks of this process, and then of its seeds
    recipe: int = 0  # the number of the one that `peermean join` has started, if any
    is_handed_over: bool = False  # its state is the one that the last recipe has left


class Progress(Struct, frozen=True):
    """The part of a history that is saved, and that a joiner takes over."""

    position: Position
    steps: Count = 0  # of the optimizer
    prior_steps: Count = 0  # those of a restored optimizer, which `steps` does not count
    steps_since_round: Count = 0  # since the last one began
    owes_round: bool = False  # one began at this position and has not been applied
    next_check: Count = 0  # the round in which weights are next compared
    check_interval: Count = 1
    groups: Count = 0  # of parameters, that rounds average. One more counts once all have added it. 0 is all.
    credit: Credit = {}
    order: Order = NO_ORDER  # in force
    electorate: Electorate = NOBODY_YET
    clipped: Credit = {}  # the rounds in which each name's values were cut down

    def after(self, record: RoundRecord) -> "Progress":
        moved = replace(
            self,
            position=record.position,
            owes_round=False,
            groups=max(self.groups, record.groups),
            credit=credited(self.credit, record.earned),
            clipped=credited(self.clipped, ((name, 1.0) for name in record.clipped)),
            order=latest_of([self.order, record.order]),
            electorate=record.electorate,
        )
        return _with_next_check(moved, record)


def progress_entries(progress: Progress) -> dict[str, Any]:
    """Return it as a saved state holds it."""
    counters: dict[str, Any] = asdict(progress)
    counters |= {key: to_builtins(counters[key]) for key in ("order", "electorate")}
    position = [
        each.hex() if isinstance(each, bytes) else to_builtins(each) for each in astuple(counters.pop("position"))
    ]
    return {"position": position, "step": counters.pop("steps"), "counters": counters}


def progress_in(entries: Any) -> Progress:
    try:
        position = [
            bytes.fromhex(each) if isinstance(each, str) else each for each in convert(entries["position"], list)
        ]
        return convert({**entries["counters"], "position": position, "steps": entries["step"]}, Progress)
    except (LookupError, TypeError, ValueError, ValidationError):
        raise ValueError("its state is not that of an attached optimizer") from None


def _with_next_check(progress: Progress, record: RoundRecord) -> Progress:
    """Unlike hardware drifts at every step, so the checks thin out while they keep finding drift."""
    if progress.position.rounds <= progress.next_check:
        return progress
    if len(record.arithmetics) > 1:
        return replace(progress, next_check=progress.position.rounds + UNLIKE_CHECK_INTERVAL)
    if any(claim.was_repaired for claim in record.claims.values()):
        interval = min(MAX_CHECK_INTERVAL, 2 * progress.check_interval)
    else:
        interval = max(1, progress.check_interval // 2)
    return replace(progress, next_check=progress.position.rounds + interval - 1, check_interval=interval)
