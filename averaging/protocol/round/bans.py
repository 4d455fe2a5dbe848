"""Who keeps spoiling rounds, as far as this peer has seen for itself, and how long each is left out."""

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from averaging.limits import MAX_LINKED_PEERS
from averaging.protocol.wire.fields import NEVER
from averaging.timeouts import FIRST_BAN_SECONDS, MAX_BAN_SECONDS

STRIKES = 3.0
FORGIVEN_STRIKES = 0.5
FORGIVEN_BANS = 0.1  # for each round that commits


class Blame(NamedTuple):
    peer: str
    is_certain: bool = True  # otherwise it may only be the victim or the messenger, and gets half a strike


@dataclass
class _Record:
    strikes: float = 0.0
    bans: float = 0.0
    banned_until: float = -NEVER


class BanList:
    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}

    def on_aborted(self, blame: Blame, now: float) -> float:
        """Return the seconds for which that peer is now left out."""
        record = self._records[blame.peer] = self._records.pop(blame.peer, _Record())
        if len(self._records) > MAX_LINKED_PEERS:
            del self._records[next(iter(self._records))]
        record.strikes += 1.0 if blame.is_certain else 0.5
        if record.strikes < STRIKES:
            return 0.0
        seconds: float = min(MAX_BAN_SECONDS, FIRST_BAN_SECONDS * 2 ** min(record.bans, 20))
        record.strikes = STRIKES - 1
        record.bans = record.bans + 1
        record.banned_until = now + seconds
        return seconds

    def on_committed(self, members: Container[str]) -> None:
        for peer in [each for each in self._records if each in members]:
            record = self._records[peer]
            record.strikes = max(0.0, record.strikes - FORGIVEN_STRIKES)
            record.bans = max(0.0, record.bans - FORGIVEN_BANS)
            if not record.strikes and not record.bans:
                del self._records[peer]

    def shunned(self, now: float) -> dict[str, float]:
        """Return when each present ban ends."""
        bans = [(peer, record.banned_until) for peer, record in self._records.items() if record.banned_until > now]
        return dict(bans)
