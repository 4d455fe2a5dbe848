"""Who might be in a run, and when to try each of them again. No I/O and no clock."""

from dataclasses import dataclass
from typing import Annotated

import msgspec

MAX_HINTS = 1024
MAX_ADDRESSES = 8
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.25, 30.0
BUSY_RETRY_SECONDS = 1.0
TRIES_FOR_A_STRANGER, TRIES_FOR_AN_OLD_PEER = 4, 120

PeerName = Annotated[str, msgspec.Meta(pattern=r"^[1-9A-HJ-NP-Za-km-z]{1,64}\Z")]
AddressList = Annotated[
    tuple[Annotated[str, msgspec.Meta(max_length=300)], ...], msgspec.Meta(max_length=MAX_ADDRESSES)
]


@dataclass
class _Hint:
    addresses: tuple[str, ...]
    record: float | None = None  # the expiration of its DHT record, which changes when a live peer publishes again
    tries_left: int = TRIES_FOR_A_STRANGER
    delay: float = FIRST_RETRY_SECONDS
    due: float = float("-inf")


class Hints:
    def __init__(self) -> None:
        self._hints: dict[str, _Hint] = {}

    def addresses(self, peer: str) -> tuple[str, ...]:
        return self._hints[peer].addresses if peer in self._hints else ()

    def add(self, peer: str, addresses: tuple[str, ...], record: float | None = None) -> None:
        """Note a DHT record, or without `record` the word of a peer that is linked to this one right now."""
        old = self._hints.get(peer)
        if old is not None and record is not None and record == old.record:
            return
        if old is None and len(self._hints) >= MAX_HINTS:
            spent = next((other for other, hint in self._hints.items() if hint.tries_left <= 0), None)
            if spent is None:
                return
            del self._hints[spent]
        hint = self._hints[peer] = _Hint(addresses, record)
        if old is not None:
            hint.record = old.record if record is None else record
            hint.tries_left = max(hint.tries_left, old.tries_left)

    def due(self, now: float) -> list[str]:
        return [peer for peer, hint in self._hints.items() if hint.tries_left > 0 and hint.due <= now]

    def on_failed(self, peer: str, now: float) -> None:
        if hint := self._hints.get(peer):
            hint.tries_left -= 1
            hint.due = now + hint.delay
            hint.delay = min(MAX_RETRY_SECONDS, 2 * hint.delay)

    def on_busy(self, peer: str, now: float) -> None:
        """It answered, but still holds an old link to us."""
        if hint := self._hints.get(peer):
            hint.due = now + BUSY_RETRY_SECONDS

    def on_unlinked(self, peer: str, now: float, *, for_good: bool) -> None:
        if hint := self._hints.get(peer):
            hint.tries_left = 0 if for_good else TRIES_FOR_AN_OLD_PEER
            hint.delay, hint.due = FIRST_RETRY_SECONDS, now + FIRST_RETRY_SECONDS
