"""The settings that a history runs under, and the part of it that is saved."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct, ValidationError, convert
from msgspec.structs import asdict, astuple, replace

from averaging.limits import MAX_CHECK_INTERVAL, MAX_GROUP, MAX_MEMBERS, UNLIKE_CHECK_INTERVAL
from averaging.protocol.run.credit import Credit, credited
from averaging.protocol.run.orders import NO_ORDER, Order, latest_of
from averaging.protocol.run.positions import Position, RoundRecord
from averaging.protocol.wire.fields import Count


@dataclass
class Rules:
    strategy: str = ""  # its name, for messages
    min_peers: int = 1
    target_group_size: int | None = None
    straggler_wait: float = 5.0  # the least
    timeout: float | None = None
    may_start_run: bool = True
    needs_one_group: bool = True
    is_synchronous: bool = False  # the weights should be the same everywhere after every round
    steps_at_own_pace: bool = False  # so each peer counts the steps of the fastest
    final_rounds: int = 1  # that it takes to make the peers' models one
    settings: tuple[tuple[str, str], ...] = ()  # by name. Peers with other ones share no round.

    @property
    def has_hubs(self) -> bool:
        """Whether a large swarm takes one mean, through a few of its peers. Otherwise it averages in groups."""
        return self.needs_one_group or self.target_group_size is None

    @property
    def largest_group(self) -> int:
        return MAX_MEMBERS if self.has_hubs else MAX_GROUP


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

    def after(self, record: RoundRecord) -> "Progress":
        moved = replace(
            self,
            position=record.position,
            owes_round=False,
            groups=max(self.groups, record.groups),
            credit=credited(self.credit, record.earned),
            order=latest_of([self.order, record.order]),
        )
        return _with_next_check(moved, record)


def progress_entries(progress: Progress) -> dict[str, Any]:
    """Return it as a saved state holds it."""
    counters: dict[str, Any] = asdict(progress) | {"order": list(astuple(progress.order))}
    position = [each.hex() if isinstance(each, bytes) else each for each in astuple(counters.pop("position"))]
    return {"position": position, "step": counters.pop("steps"), "counters": counters}


def progress_in(entries: Any) -> Progress:
    try:
        position = [
            bytes.fromhex(each) if isinstance(each, str) else each for each in convert(entries["position"], list)
        ]
        return convert({**entries["counters"], "position": position, "steps": entries["step"]}, Progress)
    except (LookupError, TypeError, ValueError, ValidationError):
        raise ValueError("its state is not that of an attached optimizer") from None


def progress_of(metadata: Any) -> Progress:
    """Return where a snapshot leads, with the round that its donor had yet to apply."""
    base = progress_in(metadata)
    rounds = metadata.get("rounds")
    return progress_in(rounds[-1].get("progress")) if _are_rounds(rounds) else base


def _are_rounds(rounds: object) -> bool:
    return isinstance(rounds, list) and bool(rounds) and isinstance(rounds[-1], dict)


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
