"""The latest notice from each linked peer. Notices need no round, and may be slightly stale."""

import time

from averaging.protocol import wire
from averaging.protocol.messages import Notice
from peers import loop
from peers.roster import Roster


class Board:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._own: Notice | None = None
        self._notices: dict[str, tuple[Notice, float] | None] = {}

    def read(self) -> dict[str, tuple[Notice, float] | None]:
        """Return each linked peer's notice with the time that it came, or None if it has posted none. Any thread."""
        return self._notices.copy()

    def post(self, notice: Notice) -> None:
        """Any thread."""
        loop.event_loop().call_soon_threadsafe(self._broadcast, notice)

    def on_peer_up(self, peer: str) -> None:
        self._notices[peer] = None
        if self._own:
            self._roster.send(peer, [wire.encode(self._own)])

    def on_peer_down(self, peer: str) -> None:
        del self._notices[peer]

    def on_notice(self, peer: str, notice: Notice) -> None:
        self._notices[peer] = notice, time.monotonic()

    def _broadcast(self, notice: Notice) -> None:
        self._own, encoded = notice, wire.encode(notice)
        for peer in self._notices:
            self._roster.send(peer, [encoded])
