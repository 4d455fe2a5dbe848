"""Tells the other members how this peer is doing, and hears from them. That needs no round."""

import asyncio
from collections.abc import Callable

from averaging.protocol.run import news
from averaging.protocol.run.positions import Status
from averaging.protocol.wire import encoding
from averaging.protocol.wire.messages import Echo, Notice, Taken
from averaging.services import Service
from averaging.timeouts import ECHO_SECONDS, TAKEN_SECONDS
from peers import loop
from peers.mesh.roster import Roster
from peers.roles import Departure, Role
from peers.transport.link import Link


class Gossip(Service):
    hears = Notice | Taken | Echo

    def __init__(self, roster: Roster, listener: Callable[[news.Gossip | Taken], None]) -> None:
        super().__init__(roster)
        self._listener = listener
        self._own: Status | None = None
        self._taken: dict[str, Taken] = {}  # our latest, by dataset
        self._unsent: set[str] = set()
        self._echoes: dict[str, asyncio.Future[None]] = {}
        self._readers: set[str] = set()  # assistants too, who must know when to hold a round

    def post(self, status: Status) -> None:
        """Any thread."""
        loop.event_loop().call_soon_threadsafe(self._broadcast, status)

    def post_taken(self, taken: Taken) -> None:
        """Any thread. A quick series goes out as its last one."""
        self._taken[taken.dataset] = taken
        if taken.dataset not in self._unsent:
            self._unsent.add(taken.dataset)
            events = loop.event_loop()
            events.call_soon_threadsafe(events.call_later, TAKEN_SECONDS, self._broadcast_taken, taken.dataset)

    async def wait_until_heard(self) -> None:
        """Return once the members have all that was posted so far, or have had time for it."""
        self._echoes = {peer: asyncio.Future() for peer in self.roster.peers(Role.MEMBER)}
        for peer in self._echoes:
            self.send(peer, Echo())
        if self._echoes:
            await asyncio.wait(self._echoes.values(), timeout=ECHO_SECONDS)

    def on_peer_up(self, peer: str) -> None:
        profile = self.roster.profile_of(peer)
        if profile.keeps or profile.role is Role.MEMBER:
            self._listener(news.MemberUp(peer, profile.keeps))
        if profile.role is not Role.OBSERVER:
            self._readers.add(peer)
        self.on_rerouted(peer)

    def on_link_up(self, link: Link) -> None:
        role = link.profile.role
        if role is not Role.OBSERVER:
            can_lead = role is not Role.KEEPER and link.profile.listens
            traits = role is Role.ASSISTANT, can_lead, self.roster.is_organisers(link.peer)
            self._listener(news.Linked(link.peer, *traits, is_dialable=link.own_profile.listens))

    def on_link_down(self, link: Link, reason: str) -> None:
        self._listener(news.Unlinked(link.peer))

    def on_peer_gone(self, peer: str, is_certain: bool) -> None:
        self._listener(news.Gone(peer))

    def on_rerouted(self, peer: str) -> None:
        """Tell it all that it may have missed."""
        if peer not in self._readers:
            return
        for taken in list(self._taken.values()):  # before the status, which a newcomer waits for
            self.send(peer, taken)
        if self._own:
            # Through a relay, the two ends do not start afresh at the same moment.
            self.send(peer, Notice(self._own, wants_answer=peer not in self.roster.links))

    def on_peer_down(self, peer: str, reason: str, departure: Departure) -> None:
        if peer in self._readers:
            self._readers.remove(peer)
            self._listener(news.MemberDown(peer, departure is Departure.GOODBYE))

    def on_message(self, peer: str, message: Notice | Taken | Echo, data: memoryview) -> None:
        match message:
            case Notice(status, wants_answer):
                self._listener(news.StatusHeard(peer, status))
                if wants_answer and self._own:
                    self.send(peer, Notice(self._own))
            case Taken():
                self._listener(message)
            case Echo(is_answer=False):
                self.send(peer, Echo(is_answer=True))
            case Echo() if peer in self._echoes:
                self._echoes.pop(peer).set_result(None)

    def _broadcast(self, status: Status) -> None:
        self._own = status
        self._send_to_all(encoding.encode(Notice(status)))

    def _broadcast_taken(self, dataset: str) -> None:
        self._unsent.discard(dataset)
        self._send_to_all(encoding.encode(self._taken[dataset]))

    def _send_to_all(self, encoded: bytes) -> None:
        for peer in self._readers:
            self.roster.send(peer, [encoded])
