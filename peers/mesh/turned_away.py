"""Whom this peer has lately refused, and why, for the organiser to see."""

import time
from typing import NamedTuple

from peers.admission.access import key_mismatch
from peers.admission.handshake import Busy, BusyError, TurnedAwayError, VersionError
from peers.limits import MAX_TURNED_AWAY

# A refusal's own words are for the other end.
_AS_SEEN_FROM_HERE = {key_mismatch(we_have_one=each): key_mismatch(we_have_one=not each) for each in (True, False)}


class Refusal(NamedTuple):
    name: str  # empty if it has shown none
    reason: str


class TurnedAway:
    """Anyone can be refused without a name, so those cannot crowd out the others."""

    def __init__(self) -> None:
        self._named: dict[Refusal, float] = {}  # with when that last happened
        self._nameless: dict[Refusal, float] = {}

    def note(self, name: str, reason: str) -> None:
        kept = self._named if name else self._nameless
        kept.pop(Refusal(name, reason), None)
        kept[Refusal(name, reason)] = time.monotonic()
        if len(kept) > MAX_TURNED_AWAY:
            del kept[next(iter(kept))]

    def on_failed_handshake(self, error: Exception) -> None:
        if isinstance(error, TurnedAwayError):
            self.note(error.name, _AS_SEEN_FROM_HERE.get(str(error), str(error)))
        elif isinstance(error, VersionError):
            self.note("", str(error))
        elif isinstance(error, BusyError) and error.busy is Busy.FULL:
            self.note("", "the run is full")

    def ages(self) -> dict[Refusal, float]:
        return {each: time.monotonic() - when for each, when in (self._named | self._nameless).items()}
