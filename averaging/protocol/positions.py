"""Where an attached peer stands in its run's history, and the rule for whose model goes on."""

import collections
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct

from averaging.limits import MAX_LAG, MAX_PARAMETER_GROUPS
from averaging.protocol.fields import Amount, Count, Digest

MOST_SAMPLES = 1e308  # so that a sum stays an Amount


class Position(Struct, frozen=True, order=True, array_like=True):
    """A point in a run's history. Of two, the greater wins: the one that has learned from more samples."""

    samples: Amount
    rounds: Count
    id: Digest  # of the last round that the whole swarm shared or, before the first, of the weights

    def keeps_up_with(self, best: "Position") -> bool:
        """Peers that average in small groups keep one id, and are never at quite the same point."""
        return self == best or (self.id == best.id and best.rounds > 0 and best.rounds - self.rounds <= MAX_LAG)


class Status(Struct, frozen=True, array_like=True):
    """What a peer gossips between rounds. It may be slightly stale."""

    position: Position
    samples: Amount = 0.0  # gathered for the next round
    period: Amount = 0.0  # seconds of training from one chance of a round to the next
    is_loading: bool = False  # so it is no donor, and the next round waits for it
    is_in_round: bool = False
    is_flushing: bool = False
    awaits_trainers: bool = False  # in its flush, perhaps some that we cannot see
    has_flushed: bool = False  # and has not trained since
    has_stepped: bool = False


class Standing(Struct, frozen=True, array_like=True):
    """What a peer shows when it asks for a seat. It is part of the plan, so all members judge the same facts."""

    position: Position
    samples: Amount = 0.0
    seniority: Count = 0  # rounds since it last took another's state
    has_been_seated: bool = False  # with others
    needs_one_group: bool = False
    is_flushing: bool = False
    was_repaired: bool = False  # after drift, since its last round
    fingerprint: Digest = b""  # of weights that should be the same everywhere, when it is time to check
    remainder: Digest = b""  # in a flush, a fingerprint of the tensors that rounds do not average
    learning_rates: Annotated[tuple[Amount, ...], Meta(max_length=MAX_PARAMETER_GROUPS)] = ()


@dataclass(frozen=True)
class RoundRecord:
    """A committed round, as far as the history is concerned."""

    standings: Mapping[str, Standing]
    samples: float
    digest: bytes
    is_partial: bool = False

    @property
    def position(self) -> Position:
        """Where it leaves every member."""
        start = max(standing.position for standing in self.standings.values())
        name = start.id if self.is_partial else self.digest[:16]
        return Position(min(start.samples + self.samples, MOST_SAMPLES), start.rounds + 1, name)


def in_step(standings: Mapping[str, Standing], non_finite: Collection[str] = ()) -> list[str]:
    """Return the members whose model goes on. Where weights have drifted, that is the majority's."""
    best = max(standing.position for standing in standings.values())
    level = {peer: each for peer, each in standings.items() if each.position.keeps_up_with(best)}
    checked = {peer: each for peer, each in level.items() if each.fingerprint and each.position == best}
    votes = collections.Counter(each.fingerprint for peer, each in checked.items() if peer not in non_finite)
    claims = [(votes[each.fingerprint], each.seniority, each.fingerprint) for each in checked.values()]
    return [peer for peer, each in level.items() if peer not in checked or each.fingerprint == max(claims)[-1]]
