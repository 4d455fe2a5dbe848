"""The latest notice from each other member. Notices need no round, and may be slightly stale."""

import time

import msgspec

from averaging.protocol import wire
from averaging.protocol.messages import Notice
from peers import loop
from peers.roles import Role
from peers.roster import Roster


class Gossip:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._own: Notice | None = None
        self._notices: dict[str, tuple[Notice, float] | None] = {}
        self._readers: set[str] = set()  # assistants too, who must know when to hold a round

    def read(self) -> dict[str, tuple[Notice, float] | None]:
        """Return each member's notice with the time that it came, or None if it has posted none. Any thread."""
        return self._notices.copy()

    def post(self, notice: Notice) -> None:
        """Any thread."""
        loop.event_loop().call_soon_threadsafe(self._broadcast, notice)

    def on_peer_up(self, peer: str) -> None:
        self._readers.add(peer)
        if self._roster.role_of(peer) is Role.MEMBER:
            self._notices[peer] = None
        if self._own:
            # Through a relay, the two ends do not start afresh at the same moment.
            is_relayed = peer not in self._roster.links
            self._roster.send(peer, [wire.encode(msgspec.structs.replace(self._own, wants_answer=is_relayed))])

    def on_peer_down(self, peer: str) -> None:
        self._readers.discard(peer)
        self._notices.pop(peer, None)

    def on_notice(self, peer: str, notice: Notice) -> None:
        if peer in self._notices:
            self._notices[peer] = notice, time.monotonic()
        if notice.wants_answer and self._own:
            self._roster.send(peer, [wire.encode(self._own)])

    def _broadcast(self, notice: Notice) -> None:
        self._own = notice
        encoded = wire.encode(notice)
        for peer in self._readers:
            self._roster.send(peer, [encoded])
