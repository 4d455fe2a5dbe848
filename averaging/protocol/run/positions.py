"""Where an attached peer stands in its run's history, and which of two states is the later."""

import collections
import hashlib
import statistics
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from averaging.limits import MAX_BADGE_BYTES, MAX_BREAKS, MAX_CLIPS_BYTES, MAX_LAG, MAX_OPTIONS_BYTES
from averaging.protocol.run.electorate import NOBODY_YET, Electorate
from averaging.protocol.run.orders import NO_ORDER, Order
from averaging.protocol.wire.fields import Amount, Count, Digest, Name, PeerName

MOST_SAMPLES = 1e308  # so that a sum stays an Amount
CHECKSUM_BYTES = 16  # with which each fingerprint begins


class Break(Struct, frozen=True, array_like=True):
    """A place where a run went on without rounds that may have been committed, because their holders were lost."""

    rounds: Count  # that it went on from
    outranks: Count  # a state that has no more rounds than this gives way. One with more had a quorum after all.


class Position(Struct, frozen=True, array_like=True):
    """A point in a run's history."""

    samples: Amount  # that the model has learned from, since its origin
    rounds: Count
    id: Digest  # of the last round that the whole swarm shared or, before the first, of the weights
    origin: Digest = b""  # made by the first round of trained weights that the whole swarm shares
    steps: Count = 0  # of the optimizer, up to the last round. A plain checkpoint has these too.
    is_loaded: bool = False  # the user chose these weights, and no round has trained them yet
    is_foreign: bool = False  # the same, and they were saved under another run's name
    is_declared: bool = False  # its history began from weights that the user has declared as trained
    generation: Count = 0  # each rollback raises it
    breaks: Annotated[tuple[Break, ...], Meta(max_length=MAX_BREAKS)] = ()

    @property
    def lineage(self) -> bytes:
        """Without an origin, each set of weights is a history of its own."""
        return self.origin or self.id

    @property
    def is_trained(self) -> bool:
        return bool(self.steps or self.samples)

    @property
    def rank(self) -> tuple[int, ...]:
        """Of two positions with one origin, the later has the higher rank."""
        return self.generation, *(each.outranks for each in self.breaks), self.rounds

    @property
    def label(self) -> str:
        """A short name for this very point."""
        return hashlib.sha256(self.id + repr(self.rank).encode()).hexdigest()[:16]

    def is_after(self, other: "Position") -> bool:
        return self.descends_from(other) and self.rank > other.rank

    def has_the_work_of(self, other: "Position") -> bool:
        """They differ at most by rounds that brought no samples."""
        return (self.lineage, self.rank[:-1], self.samples) == (other.lineage, other.rank[:-1], other.samples)

    def abandons(self, other: "Position") -> bool:
        """Return whether `other` has trained rounds that did not lead here, and that no rollback has undone."""
        if not (other.rounds and other.samples) or (self.descends_from(other) and self.generation > other.generation):
            return False
        new = [each for each in self.breaks if each not in other.breaks]
        has_lost_its_side = any(each not in self.breaks for each in other.breaks[-1:])
        return not self.descends_from(other) or has_lost_its_side or (bool(new) and new[0].rounds < other.rounds)

    def descends_from(self, other: "Position") -> bool:
        return self.lineage == other.lineage or (not other.origin and self.origin[:8] == other.id[:8])

    def keeps_up_with(self, best: "Position") -> bool:
        """Peers that average in small groups keep one id, and are never at quite the same point."""
        is_same_line = self.id == best.id and self.rank[:-1] == best.rank[:-1]
        return self == best or (is_same_line and best.rounds > 0 and best.rounds - self.rounds <= MAX_LAG)


def best_of(positions: Iterable[Position]) -> Position:
    """Return the latest. Only runs that began out of each other's sight have several origins to choose from."""
    heads = {each.lineage: each for each in sorted(dict.fromkeys(positions), key=_key_within_origin)}
    return max(heads.values(), key=_key_between_origins)


def _key_within_origin(each: Position) -> tuple[object, ...]:
    is_chosen = each.is_loaded != bool(each.rounds)  # bare weights give way to the same with the optimizer's state
    return each.rank, each.samples, is_chosen, each.id, each.steps, each.is_declared, not each.is_foreign


def _key_between_origins(each: Position) -> tuple[object, ...]:
    is_this_run = each.is_trained and not each.is_foreign
    is_under_way = is_this_run and each.rounds > 0
    return (
        is_under_way,
        is_this_run,
        each.is_declared,
        each.steps,
        each.samples,
        each.is_loaded,
        each.rounds,
        each.id,
        each.origin,
    )


class Status(Struct, frozen=True, array_like=True):
    """What a peer gossips between rounds. It may be slightly stale."""

    position: Position
    samples: Amount = 0.0  # gathered for the next round
    period: Amount = 0.0  # seconds of training from one chance of a round to the next
    is_loading: bool = False  # so it is no donor
    is_away: bool = False  # it will not be level soon, so no round waits for it
    wants_log: bool = False  # of the rounds since its snapshot
    is_in_round: bool = False
    is_flushing: bool = False
    awaits_trainers: bool = False  # in its flush, perhaps some that we cannot see
    has_flushed: bool = False  # and has not trained since
    has_stepped: bool = False
    is_copying: bool = False  # a keeper, now
    settings: Annotated[tuple[tuple[Name, Name], ...], Meta(max_length=8)] = ()  # that rounds need to be the same
    is_due: bool = False  # it is time for a round, and it only trains on until the slower peers are ready
    steps: Count = 0  # behind its weights, where peers step at their own pace
    wants_seal: bool = False  # of the state at each position, because it is about to check a snapshot
    is_chasing: bool = False  # it has a snapshot, or had one, and the run has moved on since
    is_leaving: bool = False
    was_seated: bool = False  # in the round that led to its position, so it has that round's common state
    streams: Annotated[tuple[Digest, ...], Meta(max_length=4)] = ()  # marks of its process, and then of its seeds
    recipe: Count = 1  # that it runs, or stands in for
    is_from_recipe: bool = False  # `peermean join` has started it
    has_contributed: bool = False  # a round has taken its samples


def donor_progress(status: Status, *, is_keeper: bool = False) -> tuple[int, int, int]:
    """For those who download without knowing the history. Of equals, a trainer has the log of the rounds to come."""
    return (0, 0, 0) if status.is_loading else (status.position.generation, status.position.steps, 1 + (not is_keeper))


class Claim(Struct, frozen=True, array_like=True):
    """What a peer shows when it asks for a seat. It is part of the plan, so all members judge the same facts."""

    position: Position
    samples: Amount = 0.0
    steps: Count = 0  # behind its weights, once this round is applied
    seniority: Count = 0  # rounds since it last took another's state
    has_been_seated: bool = False  # with others
    needs_one_group: bool = False
    is_flushing: bool = False
    was_repaired: bool = False  # after drift, since its last round
    fingerprint: Digest = b""  # of weights that should be the same everywhere, when it is time to check
    remainder: Digest = b""  # in a flush, a fingerprint of the tensors that rounds do not average
    options: Annotated[bytes, Meta(max_length=MAX_OPTIONS_BYTES)] = (
        b""  # its rates, or all its numbers if all take one step
    )
    arithmetic: Name = ""  # of that step. Where it differs, so do the last bits.
    groups: Count = 0  # of parameters, in its optimizer
    name: PeerName = ""
    new_samples: Amount = 0.0  # that no earlier round has brought. A round of one fragment weighs by more.
    has_bad_loss: bool = False  # which its metrics leave out
    order: Order | None = None  # that it has heard of, and that no round has carried yet
    periods: Amount = 1.0  # of training since its last round, which an outage stretches. With 0 it brings only arrears.
    rate: Amount = 0.0  # the highest of its learning rates
    clips: Annotated[bytes, Meta(max_length=MAX_CLIPS_BYTES)] = b""  # that its loop wants for the mean gradient
    batches: Amount = 0.0  # behind its samples
    unrecorded: Amount = 0.0  # of those, the ones whose size is not known, and which count as one sample each
    size: Amount = 0.0  # the norm of its gradient or change, where contributions are bounded
    usual_size: Amount = 0.0  # the largest of its last ones
    gradient: Digest = b""  # a hash of a few values of its last one
    badge: Annotated[bytes, Meta(max_length=MAX_BADGE_BYTES)] = b""  # which shows that it is the organiser's


@dataclass(frozen=True)
class RoundRecord:
    """A committed round, as far as the history is concerned."""

    claims: Mapping[str, Claim]
    samples: float
    digest: bytes
    is_partial: bool = False
    earned: tuple[tuple[str, float], ...] = ()  # samples, by name
    order: Order = NO_ORDER  # the latest that a member has shown, and that the organiser has signed
    electorate: Electorate = NOBODY_YET  # for the next position
    outranks: int = 0  # the rounds that it has given up, if it makes a break
    guide: str = ""  # the member whose rates and other settings all take
    peers: float = 1.0  # how many equal members would give so steady a mean
    clipped: tuple[str, ...] = ()  # the names of those whose values were cut down

    @property
    def arithmetics(self) -> set[str]:
        return {claim.arithmetic for claim in self.claims.values()}

    @property
    def is_final(self) -> bool:
        return all(claim.is_flushing for claim in self.claims.values())

    @property
    def periods(self) -> float:
        if {claim.periods for claim in self.claims.values() if claim.samples} == {0}:
            return 0.0
        return max(1.0, statistics.median(claim.periods for claim in self.claims.values()))

    @property
    def groups(self) -> int:
        """The parameter groups that every member has."""
        return min(claim.groups for claim in self.claims.values())

    @property
    def position(self) -> Position:
        """Where it leaves every member."""
        start = best_of(claim.position for claim in self.claims.values())
        name = start.id if self.is_partial else self.digest[:16]
        makes_origin = not self.is_partial and (self.samples or start.is_trained)
        origin = start.origin or (start.id[:8] + self.digest[:8] if makes_origin else b"")
        steps = max(claim.position.steps for claim in self.claims.values())
        breaks = (*start.breaks, Break(start.rounds, self.outranks))[-MAX_BREAKS:] if self.outranks else start.breaks
        moved = replace(start, rounds=start.rounds + 1, id=name, origin=origin, steps=steps, breaks=breaks)
        if not self.samples:
            return moved
        steps = max(steps, *(claim.steps for claim in self.claims.values()))
        samples = min(start.samples + self.samples, MOST_SAMPLES)
        return replace(moved, samples=samples, steps=steps, is_loaded=False, is_foreign=False)


def in_step(claims: Mapping[str, Claim], non_finite: Collection[str] = ()) -> list[str]:
    """Return the members whose model goes on. Where weights have drifted, that is the majority's."""
    best = best_of(claim.position for claim in claims.values())
    level = {peer: each for peer, each in claims.items() if each.position.keeps_up_with(best)}
    checked = {peer: each for peer, each in level.items() if each.fingerprint and each.position == best}
    width = min((len(each.fingerprint) for each in checked.values()), default=0)  # some may cover the remainder too
    prints = {peer: each.fingerprint[: max(CHECKSUM_BYTES, width)] for peer, each in checked.items()}
    votes = collections.Counter(each for peer, each in prints.items() if peer not in non_finite)
    ranked = [(votes[prints[peer]], each.seniority, prints[peer]) for peer, each in checked.items()]
    winner = max(ranked)[-1] if ranked else b""
    return [peer for peer in level if prints.get(peer, winner) == winner]
