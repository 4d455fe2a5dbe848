"""The peers of one run: kept on persistent links, introduced to each other, and relayed for where need be."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Annotated, Protocol

import msgspec

from peers import addresses
from peers.admission.gatekeeper import Badge
from peers.admission.invitations import Certificate, Decree
from peers.discovery.reach import Reach
from peers.discovery.records import Records
from peers.errors import LinkError, NodeError
from peers.limits import MAX_DECREES
from peers.loop import Tasks
from peers.mesh import pair_messages, relay
from peers.mesh.broker import Broker
from peers.mesh.connector import Connector, Terms
from peers.mesh.departures import Departures
from peers.mesh.introductions import INTRODUCTIONS, Introductions
from peers.mesh.pairs import Pairs
from peers.roles import Departure, Profile, Role
from peers.text import printable
from peers.timeouts import GREETING_SECONDS
from peers.transport.link import RELAY, Link
from peers.transport.network import Network
from peers.transport.packets import Buffer

logger = logging.getLogger(__name__)

RELAY_CLOSED = "the way to it through a relay has closed"

_FOR_MEMBER = b"m"
_DECREES = b"d"
_Decrees = Annotated[list[Decree], msgspec.Meta(max_length=MAX_DECREES)]


class RosterListener(Protocol):
    """Whoever uses a roster. Every call comes on the event loop."""

    def neighbourhood(self, others: set[str]) -> Callable[[str], bool]:
        """Given the peers that seem to be alive and to accept connections, return a test for who to dial."""

    def on_peer_up(self, peer: str) -> None:
        """There is a way to it now: a link, or a relay."""

    def on_peer_down(self, peer: str, reason: str, departure: Departure) -> None:
        """There is no way to it any more."""

    def on_peer_gone(self, peer: str, is_certain: bool) -> None:
        """A peer that we had a link to has left, died or been put out. Of one that cannot be dialed, we presume it."""

    def on_rerouted(self, peer: str) -> None:
        """The way to it has changed, and messages that were on the old one may be lost."""

    def on_pair_down(self, peer: str, is_gone: bool) -> None:
        """Messages on a pair with it may be lost. If it `is_gone`, the broker has lost it too."""

    def on_link_up(self, link: Link) -> None: ...

    def on_link_down(self, link: Link, reason: str) -> None: ...

    def on_message(self, peer: str, message: memoryview) -> None:
        """Raise LinkError to refuse the message and drop the link."""

    def on_decree(self, decree: Decree) -> None: ...

    def on_node_failure(self, error: NodeError) -> None: ...


class Roster:
    listener: RosterListener

    def __init__(self, network: Network, records: Records, reach: Reach, terms: Terms) -> None:
        self.links: dict[str, Link] = {}
        self.closed = self._is_open = False
        self.identity = network.settings.identity
        self.cap = terms.cap
        self._initial_peers = [str(addresses.peer_id_in(each)) for each in network.settings.initial_peers]
        self._connector = Connector(self, network, records, reach, terms)
        self._gatekeeper = self._connector.gatekeeper
        self._past_traffic = 0, 0
        self.me = self._connector.me
        self.problems = self._connector.problems
        self.turned_away = self._connector.turned_away
        self._forwarder = relay.Forwarder(self.links, terms.profile.role)
        self.broker = Broker(self.links, network, self._forwarder, self._may_broker)
        self.pairs = Pairs(network, terms.cap, self._on_paired_message, self._on_pair_down)
        self._role = terms.profile.role
        self._routes = relay.Routes(self.links, self.me, terms.profile.role)
        self._introductions = Introductions(self.links, self._connector.hints)
        self._ways: dict[str, relay.Route] = {}  # replaced as a whole, so that any thread may read it
        self._greetings: dict[str, asyncio.Future[None]] = {}  # awaited from new links
        self._tasks = Tasks()
        self._departures = Departures(network, self._tasks, lambda *news: self.listener.on_peer_gone(*news))

    async def open(self, listener: RosterListener) -> None:
        """Join the run, and return once the peers that are in it now have had time to answer."""
        self.listener = listener
        self._is_open = True
        for decree in list(self.decrees.values()):
            listener.on_decree(decree)
        await self._connector.open()
        await self._wait_for_greetings()

    async def close(self) -> None:
        if not self.closed:
            self.closed = True
            await asyncio.gather(self._connector.close(), *(link.leave() for link in list(self.links.values())))
            await asyncio.gather(self._tasks.cancel(), self.pairs.close(), self.broker.close())

    async def refresh(self) -> None:
        await self._connector.refresh()
        await self._wait_for_greetings()

    @property
    def is_reachable(self) -> bool:
        """A peer that listens only on loopback is not, once it has met a peer on another machine."""
        own = self._connector.addresses
        is_local = bool(own) and all(map(addresses.is_loopback, own))
        has_met_remote = is_local and not all(addresses.is_loopback(link.address) for link in list(self.links.values()))
        return self._connector.listens and not has_met_remote

    def peers(self, role: Role) -> list[str]:
        """Return the linked and relayed peers in this role. Any thread."""
        return [peer for peer, way in self._ways.items() if way.profile.role is role]

    def keepers(self) -> list[str]:
        return [peer for peer, way in self._ways.items() if way.profile.keeps]

    def profile_of(self, peer: str) -> Profile:
        return self._ways[peer].profile

    def out_of_reach(self) -> list[str]:
        """Return a sentence for each peer that is listed under the run's name, and that there is no way to."""
        return [text for peer, text in self.problems.of_the_listed().items() if peer not in self._ways]

    def refusal(self) -> str:
        """Return why there can be no link to an initial peer that is in this run. Anyone else could be an outsider."""
        locked = self.problems.locked
        return next((locked[peer] for peer in self._initial_peers if peer in locked), "")

    def send(self, peer: str, parts: Sequence[Buffer], bulk_tag: object = None) -> None:
        """Queue a message. With no way to `peer` it is lost, as it would be on a link that then closed."""
        if link := self.links.get(peer):
            self.send_on(link, parts, bulk_tag)
        elif way := self._ways.get(peer):
            relay.send_through(way.link, peer, parts, bulk_tag)

    def send_on(self, link: Link, parts: Sequence[Buffer], bulk_tag: object = None) -> None:
        """Queue a message on a link or a pair."""
        link.send([_FOR_MEMBER, *parts], bulk_tag)

    def send_directly(self, peer: str, parts: Sequence[Buffer], bulk_tag: object = None) -> None:
        """As `send`, but on a pair in place of a relay. The message may then overtake others."""
        if link := self.link_or_pair(peer):
            self.send_on(link, parts, bulk_tag)
        else:
            self.send(peer, parts, bulk_tag)

    def favour(self, peers: Collection[str] | None) -> None:
        """Let bulk to all others but relays only trickle. None ends that."""
        for link in [*self.links.values(), *self.pairs.links()]:
            link.hold(peers is not None and link.peer not in peers and link.profile.role is not Role.ASSISTANT)

    def ask_for_pair(self, peer: str) -> None:
        """Have the relay to it, if any, open a pair."""
        if peer not in self.links and (way := self._ways.get(peer)) and self._trusts_as_broker(way.link):
            self.pairs.ask(way.link, peer)

    def direct_partners(self, peer: str) -> set[str]:
        """Return whom its pairs with a direct path lead to. Only a broker knows that of another peer."""
        if peer != self.me:
            return self.broker.direct_partners(peer)
        return {link.peer for link in self.pairs.links() if link.route != RELAY}

    def link_or_pair(self, peer: str) -> Link | None:
        return self.links.get(peer) or self.pairs.link_to(peer)

    def links_to_members(self) -> dict[str, Link]:
        """Return the pairs too."""
        observers = set(self.peers(Role.OBSERVER))
        links = (each for each in [*self.pairs.links(), *self.links.values()] if each.profile.role is Role.MEMBER)
        return {link.peer: link for link in links if link.peer not in observers}

    def discard(self, bulk_tag: object) -> None:
        for link in [*self.links.values(), *self.pairs.links()]:
            link.discard(bulk_tag)

    def expect(self, rates: Mapping[str, float], slack: float) -> None:
        """Tell the links how many bytes a second they are about to carry, where that is known."""
        for link in [*self.links.values(), *self.pairs.links()]:
            link.expect(rates.get(link.peer), slack)

    def recommend(self, peers: Collection[str]) -> None:
        """Name the few that everyone must be able to find. A peer that is not among them spares the DHT."""
        self._connector.is_prominent = self.me in peers
        self._introductions.recommend(peers)

    def round_trip(self, peers: Iterable[str]) -> float:
        """Return the longest round trip to any of `peers`, as far as it is known."""
        return max((link.round_trip for peer in peers if (link := self.link_or_pair(peer))), default=0.0)

    def traffic(self) -> tuple[int, int]:
        """Return the bulk bytes that have been uploaded and downloaded on the present links."""
        totals = [self.pairs.count_traffic(), *(link.traffic for link in self.links.values())]
        return sum(up for up, _ in totals), sum(down for _, down in totals)

    def total_traffic(self) -> tuple[int, int]:
        """The same, with the links that have closed. Any thread."""
        totals = [self._past_traffic, self.pairs.direct_traffic, *(link.traffic for link in list(self.links.values()))]
        return sum(up for up, _ in totals), sum(down for _, down in totals)

    @property
    def exclusion(self) -> str:
        """Why this peer is out of the run, or an empty string."""
        return self._connector.exclusion

    @property
    def decrees(self) -> Mapping[str, Decree]:
        """The organiser's latest word on each subject."""
        return self._gatekeeper.decrees.latest if self._gatekeeper.decrees else {}

    @property
    def badge(self) -> Badge | None:
        return self._gatekeeper.badge

    def is_organisers(self, peer: str) -> bool:
        return self._gatekeeper.is_organisers(peer)

    def certificate_of(self, peer: str) -> Certificate | None:
        """Only a linked peer has shown one."""
        return self._gatekeeper.certificate_of(peer)

    def is_applicant(self, peer: str) -> bool:
        """Return whether it has shown only a link, and so may ask for a seat, the recipe and reports."""
        return self._gatekeeper.is_applicant(peer)

    def objection_to(self, certificate: Certificate) -> str:
        return self._gatekeeper.decrees.objection_to(certificate) if self._gatekeeper.decrees else ""

    def expel(self, peer: str, reason: str) -> None:
        """Turn it away from now on. Its link closes in a moment, after what we have already sent it."""
        self._gatekeeper.bar(peer, reason)

    def proclaim(self, decrees: Iterable[Decree]) -> None:
        """Learn them, and pass on those that are news."""
        news = self._gatekeeper.decrees.learn(decrees) if self._gatekeeper.decrees else []
        self._pass_on(self.links.values(), news)
        for decree in news:
            self.listener.on_decree(decree)

    # What the host and the connector call.

    def on_reach_changed(self) -> None:
        if not self.closed:
            self._connector.on_reach_changed()

    def fail(self, error: NodeError) -> None:
        if self._is_open:
            self.listener.on_node_failure(error)

    def neighbourhood(self, others: set[str]) -> Callable[[str], bool]:
        return self.listener.neighbourhood(others)

    def adopt(self, link: Link) -> None:
        self.links[link.peer] = link
        self._departures.on_linked(link.peer)
        self._greetings[link.peer] = asyncio.Future()
        self._tasks.spawn(self._serve(link))
        self._pass_on([link], list(self.decrees.values()))
        if not (link.profile.is_caller or self.is_applicant(link.peer)):
            self._forwarder.on_linked(link)  # first, so that a newcomer that has our greeting knows of all our guests
        self._introductions.greet(link, self.me, self._connector.addresses)
        self.broker.on_linked(link)
        logger.debug("Linked to %s over %s", link.peer, link.route)
        self._update_ways()
        self.listener.on_link_up(link)

    async def _wait_for_greetings(self) -> None:
        if self._greetings:
            await asyncio.wait(self._greetings.values(), timeout=GREETING_SECONDS)

    def _note_greeting(self, peer: str) -> bool:
        """Return whether it was the first."""
        if awaited := self._greetings.pop(peer, None):
            awaited.set_result(None)
        return awaited is not None

    async def _serve(self, link: Link) -> None:
        reason = "we left"
        try:
            reason = await link.run(functools.partial(self._on_message, link))
        finally:
            del self.links[link.peer]
            self._routes.on_unlinked(link)
            is_barred = self._gatekeeper.is_barred(link.peer)
            self._gatekeeper.on_unlinked(link.peer)
            self._past_traffic = self._past_traffic[0] + link.traffic[0], self._past_traffic[1] + link.traffic[1]
            self._note_greeting(link.peer)
            hints, is_server = self._connector.hints, link.profile.role in (Role.ASSISTANT, Role.KEEPER)
            hints.on_unlinked(link.peer, time.monotonic(), for_good=link.peer_left, is_server=is_server)
            if link.profile.role is not Role.OBSERVER:
                self.problems.note(link.peer, reason)
            if not self.closed:
                self.listener.on_link_down(link, reason)
                self._forwarder.on_unlinked(link)
                self.broker.on_unlinked(link)
                self.pairs.on_unlinked(link)
                self._update_ways({link.peer: link.departure}, reason)
                if link.profile.role is not Role.OBSERVER:
                    self._departures.on_unlinked(link, hints.addresses(link.peer), is_barred=is_barred)

    def _on_message(self, link: Link, message: memoryview) -> None:
        kind = message[:1]
        body = message[1:]
        if self.closed:
            return
        if kind == _FOR_MEMBER:
            self.listener.on_message(link.peer, body)
        elif kind == INTRODUCTIONS:
            self._introductions.on_message(link, body, is_greeting=self._note_greeting(link.peer))
            self._connector.dial_due()
        elif kind == _DECREES:
            self._on_decrees(body)
        elif kind == relay.PLEASE_FORWARD:
            self._forwarder.forward(link.peer, body)
        elif kind == relay.FORWARDED:
            self._on_forwarded(link, body)
        elif kind == relay.GUESTS:
            self._update_ways(self._routes.on_guests(link, body))
        elif kind == pair_messages.TO_BROKER:
            self.broker.on_message(link, body)
        elif kind == pair_messages.INTO_TUNNEL:
            self.broker.on_frame(link, body)
        elif kind == pair_messages.FROM_BROKER and self._trusts_as_broker(link):
            self.pairs.on_message(link, body)
        elif kind == pair_messages.OUT_OF_TUNNEL:
            self.pairs.on_frame(link, body)
        else:
            raise LinkError("it sent a message of an unknown kind")

    def _may_broker(self) -> bool:
        return self._role is Role.ASSISTANT and (self.badge is None or self.is_organisers(self.me))

    def _trusts_as_broker(self, link: Link) -> bool:
        """A broker says whom to dial, and could speak for others in its tunnels."""
        return link.profile.role is Role.ASSISTANT and (self.badge is None or self.is_organisers(link.peer))

    def _on_paired_message(self, peer: str, message: memoryview) -> None:
        if not self.closed:
            self.listener.on_message(peer, message[len(_FOR_MEMBER) :])

    def _on_pair_down(self, peer: str, is_gone: bool) -> None:
        if not self.closed:
            self.listener.on_pair_down(peer, is_gone)

    def _on_decrees(self, packed: memoryview) -> None:
        try:
            decrees = msgspec.msgpack.decode(packed, type=_Decrees)
        except (msgspec.DecodeError, ValueError) as error:
            raise LinkError(f"it sent malformed decrees: {printable(error)}") from error
        self.proclaim(decrees)

    @staticmethod
    def _pass_on(links: Iterable[Link], decrees: list[Decree]) -> None:
        for link in links if decrees else ():
            link.send([_DECREES, msgspec.msgpack.encode(decrees)])

    def _on_forwarded(self, link: Link, envelope: memoryview) -> None:
        try:
            if letter := self._routes.receive(link.peer, envelope):
                self.listener.on_message(*letter)
        except LinkError as error:  # which is not the relay's fault
            logger.debug("A relayed message was refused: %s", error)

    def _update_ways(self, gone: Mapping[str, Departure] = {}, reason: str = RELAY_CLOSED) -> None:
        """Tell the listener what has changed. Peers behind a relay that has gone, go as it did."""
        before, self._ways = self._ways, self._routes.best()
        for peer, way in before.items():
            if peer not in self._ways:
                departure = gone.get(peer) or gone.get(way.link.peer, Departure.GOODBYE)
                self.listener.on_peer_down(peer, reason if way.link.peer == peer else RELAY_CLOSED, departure)
        for peer, way in self._ways.items():
            if peer not in before:
                self.listener.on_peer_up(peer)
            elif way.link is not before[peer].link:
                self.listener.on_rerouted(peer)
