"""What attached peers tell each other, and the rule for whose model goes on."""

import collections
from collections.abc import Collection, Mapping
from typing import Annotated, TypeVar

import msgspec

from averaging.protocol.messages import Amount, Count, Digest

T = TypeVar("T")

MAX_LAG = 8  # rounds


class Position(msgspec.Struct, frozen=True, order=True, array_like=True):
    """A point in a run's history. Of two, the greater wins: the one that has learned from more samples."""

    samples: Amount
    rounds: Count
    id: Digest  # of the last round that the whole swarm shared or, before the first, of the weights

    def keeps_up_with(self, best: "Position") -> bool:
        """Peers that average in small groups keep one id, and are never at quite the same point."""
        return self == best or (self.id == best.id and best.rounds > 0 and best.rounds - self.rounds <= MAX_LAG)


class Status(msgspec.Struct, frozen=True, array_like=True):
    """Posted between rounds."""

    position: Position
    samples: Amount = 0.0  # gathered for the next round
    period: Amount = 0.0  # seconds of training from one chance to meet to the next
    is_meeting: bool = False
    is_flushing: bool = False
    has_flushed: bool = False  # and has not trained since
    has_stepped: bool = False


class Card(msgspec.Struct, frozen=True, array_like=True):
    """Shown in a round, so every member judges the same cards."""

    position: Position
    weight: Amount
    is_flushing: bool = False
    fingerprint: Digest = b""  # of weights that should be the same everywhere, when it is time to check
    learning_rates: Annotated[tuple[Amount, ...], msgspec.Meta(max_length=8192)] = ()
    seniority: Count = 0  # rounds since this peer last took another's state
    remainder: Digest = b""  # in a flush, a fingerprint of the tensors that rounds do not average


def read(data: object, kind: type[T]) -> T | None:
    try:
        return msgspec.msgpack.decode(data, type=kind) if isinstance(data, bytes) else None
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def in_step(cards: Mapping[str, Card], non_finite: Collection[str]) -> set[str]:
    """Return the members whose model goes on. If that is not all of them, the round does not count."""
    best = max(card.position for card in cards.values())
    ahead = {peer: card for peer, card in cards.items() if card.position.keeps_up_with(best)}
    votes: collections.Counter[bytes] = collections.Counter()
    for peer, card in ahead.items():
        if card.fingerprint:
            votes[card.fingerprint] += peer not in non_finite
    senioritys = {card.fingerprint: card.seniority for card in sorted(ahead.values(), key=lambda card: card.seniority)}
    winner = max(votes, key=lambda fingerprint: (votes[fingerprint], senioritys[fingerprint], fingerprint), default=b"")
    return {peer for peer, card in ahead.items() if card.fingerprint in (b"", winner)}
