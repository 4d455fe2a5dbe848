"""Tells the other members how this peer is doing, and hears from them. That needs no round."""

from collections.abc import Callable
from typing import Protocol

from averaging.protocol.run.positions import Status
from averaging.protocol.wire import encoding
from averaging.protocol.wire.messages import Notice, Taken
from averaging.timeouts import TAKEN_SECONDS
from peers import loop
from peers.mesh.roster import Roster
from peers.roles import Departure, Role


class StatusListener(Protocol):
    """Every call comes on the event loop."""

    def on_member_up(self, peer: str, is_keeper: bool) -> None: ...

    def on_member_down(self, peer: str, departure: Departure) -> None: ...

    def on_status(self, peer: str, status: Status) -> None: ...


class Gossip:
    def __init__(self, roster: Roster, listener: StatusListener | None) -> None:
        self._roster = roster
        self._listener = listener
        self._own: Status | None = None
        self.on_taken: Callable[[Taken], None] = lambda news: None
        self._taken: dict[str, Taken] = {}  # our latest, by dataset
        self._unsent: set[str] = set()
        self._readers: set[str] = set()  # assistants too, who must know when to hold a round

    def post(self, status: Status) -> None:
        """Any thread."""
        loop.event_loop().call_soon_threadsafe(self._broadcast, status)

    def post_taken(self, news: Taken) -> None:
        """Any thread. A quick series goes out as its last one."""
        self._taken[news.dataset] = news
        if news.dataset not in self._unsent:
            self._unsent.add(news.dataset)
            events = loop.event_loop()
            events.call_soon_threadsafe(events.call_later, TAKEN_SECONDS, self._broadcast_taken, news.dataset)

    def on_peer_up(self, peer: str) -> None:
        self._readers.add(peer)
        profile = self._roster.profile_of(peer)
        if self._listener and (profile.keeps or profile.role is Role.MEMBER):
            self._listener.on_member_up(peer, profile.keeps)
        self.greet(peer)

    def greet(self, peer: str) -> None:
        """Tell a peer all that it may have missed."""
        if peer not in self._readers:
            return
        for news in list(self._taken.values()):  # before the status, which a newcomer waits for
            self._roster.send(peer, [encoding.encode(news)])
        if self._own:
            # Through a relay, the two ends do not start afresh at the same moment.
            is_relayed = peer not in self._roster.links
            self._roster.send(peer, [encoding.encode(Notice(self._own, wants_answer=is_relayed))])

    def on_peer_down(self, peer: str, departure: Departure) -> None:
        self._readers.discard(peer)
        if self._listener:
            self._listener.on_member_down(peer, departure)

    def on_notice(self, peer: str, notice: Notice) -> None:
        if self._listener:
            self._listener.on_status(peer, notice.status)
        if notice.wants_answer and self._own:
            self._roster.send(peer, [encoding.encode(Notice(self._own))])

    def _broadcast(self, status: Status) -> None:
        self._own = status
        self._send_to_all(encoding.encode(Notice(status)))

    def _broadcast_taken(self, dataset: str) -> None:
        self._unsent.discard(dataset)
        self._send_to_all(encoding.encode(self._taken[dataset]))

    def _send_to_all(self, encoded: bytes) -> None:
        for peer in self._readers:
            self._roster.send(peer, [encoded])
