"""Who might be in a run, and when to try each of them again. No I/O and no clock."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import msgspec

from peers.limits import FAILED_DIALS_A_SECOND, MAX_ADDRESSES, MAX_HEARSAY, MAX_HINTS, MOST_FAILED_DIALS
from peers.timeouts import (
    ALIVE_SECONDS,
    BUSY_REDIAL_SECONDS,
    FIRST_REDIAL_SECONDS,
    MAX_REDIAL_SECONDS,
    SERVER_REDIAL_SECONDS,
)

TRIES_FOR_A_STRANGER = 4
TRIES_FOR_AN_OLD_PEER = 120
TRIES_FOR_A_SERVER = 2_000_000  # which lasts for a month
LONG_AGO = float("-inf")

PeerName = Annotated[str, msgspec.Meta(pattern=r"^[1-9A-HJ-NP-Za-km-z]{1,64}\Z")]
AddressList = Annotated[
    tuple[Annotated[str, msgspec.Meta(max_length=300)], ...], msgspec.Meta(max_length=MAX_ADDRESSES)
]


@dataclass
class _Hint:
    own_word: tuple[str, ...] = ()  # signed, or said on its own link, so nobody else can replace it
    hearsay: tuple[str, ...] = ()
    record: float | None = None  # the expiration of its DHT record, which changes when a live peer publishes again
    seemed_alive: float = LONG_AGO
    was_linked: bool = False
    tries_left: int = 0
    delay: float = FIRST_REDIAL_SECONDS
    longest_delay: float = MAX_REDIAL_SECONDS
    due: float = LONG_AGO


class Hints:
    def __init__(self) -> None:
        self._hints: dict[str, _Hint] = {}
        self._allowance = float(MOST_FAILED_DIALS)
        self._counted_at = LONG_AGO

    def __contains__(self, peer: str) -> bool:
        return peer in self._hints

    def addresses(self, peer: str) -> tuple[str, ...]:
        hint = self._hints.get(peer)
        return tuple(dict.fromkeys(hint.own_word + hint.hearsay))[:MAX_ADDRESSES] if hint else ()

    def add(
        self, peer: str, addresses: tuple[str, ...], seen: float, *, is_own_word: bool, record: float | None = None
    ) -> None:
        """Note a DHT record, or without `record` the word of a peer that is linked to this one right now."""
        if peer not in self._hints and not (addresses and self._make_room(is_hearsay=not is_own_word and not record)):
            return
        hint = self._hints.setdefault(peer, _Hint())
        if record is not None and record == hint.record:
            return
        if is_own_word:
            hint.own_word = addresses
            hint.hearsay = ()
        else:
            hint.hearsay = addresses
        hint.record = hint.record if record is None else record
        hint.seemed_alive = max(hint.seemed_alive, seen)
        if is_own_word or record or not hint.was_linked or hint.tries_left <= 0:
            hint.was_linked &= hint.tries_left > 0  # or hearsay could make us dial a departed peer free of charge
            hint.tries_left = max(hint.tries_left, TRIES_FOR_A_STRANGER)
            hint.delay = FIRST_REDIAL_SECONDS
            hint.due = LONG_AGO
        elif self._spend(seen):
            hint.due = LONG_AGO

    def presumed_alive(self, now: float) -> set[str]:
        hints = self._hints.items()
        return {
            peer for peer, hint in hints if now - hint.seemed_alive < ALIVE_SECONDS and (hint.own_word or hint.hearsay)
        }

    def take_due(self, now: float, is_wanted: Callable[[str], bool], most: int) -> list[str]:
        """Return the peers to dial now. Dials of strangers come out of one allowance, which a success refunds."""
        due = [(peer, hint) for peer, hint in self._hints.items() if hint.tries_left > 0 and hint.due <= now]
        taken: list[str] = []
        for peer, hint in sorted(due, key=lambda item: (not item[1].was_linked, not item[1].own_word)):
            if len(taken) < most and is_wanted(peer) and self.addresses(peer) and (hint.was_linked or self._spend(now)):
                taken.append(peer)
        return taken

    def on_linked(self, peer: str, *, dialed: bool) -> None:
        if hint := self._hints.get(peer):
            if dialed and not hint.was_linked:
                self._allowance += 1
            hint.was_linked = True

    def on_failed(self, peer: str, now: float) -> None:
        if hint := self._hints.get(peer):
            hint.tries_left -= 1
            hint.due = now + hint.delay
            hint.seemed_alive = LONG_AGO
            hint.delay = min(hint.longest_delay, 2 * hint.delay)

    def on_busy(self, peer: str, now: float) -> None:
        """It answered, but still holds an old link to us."""
        if hint := self._hints.get(peer):
            hint.due = now + BUSY_REDIAL_SECONDS

    def on_unlinked(self, peer: str, now: float, *, for_good: bool, is_server: bool = False) -> None:
        """A server that has said goodbye is probably restarting."""
        if hint := self._hints.get(peer):
            hint.tries_left, hint.seemed_alive = (0, LONG_AGO) if for_good else (TRIES_FOR_AN_OLD_PEER, now)
            if is_server:
                hint.tries_left, hint.longest_delay = TRIES_FOR_A_SERVER, SERVER_REDIAL_SECONDS
            hint.was_linked = True
            hint.delay = FIRST_REDIAL_SECONDS
            hint.due = now + FIRST_REDIAL_SECONDS

    def _spend(self, now: float) -> bool:
        earned = FAILED_DIALS_A_SECOND * max(0.0, now - self._counted_at)
        self._allowance = min(MOST_FAILED_DIALS, self._allowance + earned)
        self._counted_at = max(now, self._counted_at)
        can_pay = self._allowance >= 1
        if can_pay:
            self._allowance -= 1
        return can_pay

    def _make_room(self, *, is_hearsay: bool) -> bool:
        rivals = self._hints
        limit = MAX_HINTS
        if is_hearsay and MAX_HEARSAY <= len(rivals) < MAX_HINTS:
            rivals = {peer: hint for peer, hint in rivals.items() if not (hint.own_word or hint.record)}
            limit = MAX_HEARSAY
        if len(rivals) < limit:
            return True
        spent = next((peer for peer, hint in rivals.items() if hint.tries_left <= 0), None)
        return spent is not None and self._hints.pop(spent) is not None
