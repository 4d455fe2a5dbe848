"""Carries messages between two peers that cannot reach each other, through one that both are linked to.

An assistant does that for all its clients. Any other peer does it only between its clients and observers.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec

from peers.errors import LinkError
from peers.hints import PeerName
from peers.limits import MAX_BACKLOG, MAX_BACKLOG_FOR_ONE, MAX_GUESTS, MAX_MESSAGE, MAX_OBSERVERS
from peers.link import Link
from peers.packets import Buffer
from peers.roles import Role

NEIGHBOURS_EACH_WAY = 32  # on a ring of the clients, so that up to 65 all know each other
ALWAYS_ROOM = 64 << 10

GUESTS = b"g"
PLEASE_FORWARD = b"p"
FORWARDED = b"f"
_Guests = Annotated[dict[PeerName, Role], msgspec.Meta(max_length=MAX_GUESTS)]


class Forwarder:
    """The side in the middle."""

    def __init__(self, links: Mapping[str, Link], role: Role) -> None:
        self._links = links
        self._role = role
        self._told: dict[str, dict[str, Role]] = {}

    def on_links_changed(self) -> None:
        clients = {peer: link.profile.role for peer, link in self._links.items() if not link.profile.listens}
        observers = [peer for peer, role in clients.items() if role is Role.OBSERVER][:MAX_OBSERVERS]
        ring = sorted(peer for peer, role in clients.items() if role is not Role.OBSERVER)
        reach = NEIGHBOURS_EACH_WAY if self._role is Role.ASSISTANT else 0
        guests = dict.fromkeys(observers, ring)
        for place, peer in enumerate(ring):
            guests[peer] = observers + [ring[(place + step) % len(ring)] for step in range(-reach, reach + 1)]
        told = {peer: {other: clients[other] for other in others if other != peer} for peer, others in guests.items()}
        for peer in told.keys() | (self._told.keys() & clients.keys()):
            if told.get(peer, {}) != self._told.get(peer, {}):
                self._links[peer].send([GUESTS, msgspec.msgpack.encode(told.get(peer, {}))])
        self._told = told

    def forward(self, sender: str, envelope: memoryview) -> None:
        target, message = _opened(envelope)
        if target in self._told.get(sender, ()) and self._has_room(self._links[target], len(message)):
            # A copy, because a view would pin its whole packet.
            self._links[target].send([FORWARDED, _addressed(sender), bytes(message)], bulk_tag=self)

    def _has_room(self, link: Link, nbytes: int) -> bool:
        if link.bulk_backlog + nbytes <= ALWAYS_ROOM:  # so that others' downloads cannot crowd out a status
            return True
        total = sum(self._links[peer].bulk_backlog for peer in self._told)
        return (
            nbytes <= MAX_MESSAGE - 128 and link.bulk_backlog + nbytes <= MAX_BACKLOG_FOR_ONE and total <= MAX_BACKLOG
        )


class Routes:
    """The side at either end."""

    def __init__(self, links: Mapping[str, Link], me: str, role: Role) -> None:
        self.roles: dict[str, Role] = {}  # of the peers that are reached through another
        self._links = links
        self._me = me
        self._role = role
        self._offers: dict[str, dict[str, Role]] = {}
        self._through: dict[str, str] = {}

    def on_guests(self, link: Link, packed: memoryview) -> None:
        try:
            guests = msgspec.msgpack.decode(packed, type=_Guests)
        except (msgspec.DecodeError, ValueError) as error:
            raise LinkError("it sent a malformed list of guests") from error
        may_offer_all = link.profile.role is Role.ASSISTANT or self._role is Role.OBSERVER
        self._offers[link.peer] = {
            peer: role for peer, role in guests.items() if peer != self._me and (may_offer_all or role is Role.OBSERVER)
        }

    def update(self) -> tuple[list[str], list[str]]:
        """Return the peers whose route has gone, and those that have a new one. A peer may be in both."""
        self._offers = {relay: guests for relay, guests in self._offers.items() if relay in self._links}
        lost = [p for p, relay in self._through.items() if p in self._links or p not in self._offers.get(relay, ())]
        for peer in lost:
            del self._through[peer], self.roles[peer]
        found = []
        for relay, guests in self._offers.items():
            for peer in guests.keys() - self._through.keys() - self._links.keys():
                self._through[peer] = relay
                self.roles[peer] = guests[peer]
                found.append(peer)
        return lost, found

    def send(self, peer: str, parts: Sequence[Buffer], bulk_tag: object) -> None:
        if link := self._links.get(self._through.get(peer, "")):
            link.send([PLEASE_FORWARD, _addressed(peer), *parts], bulk_tag)

    def receive(self, relay: str, envelope: memoryview) -> tuple[str, memoryview] | None:
        """A relay cannot speak for a peer that we have a link to."""
        sender, message = _opened(envelope)
        return (sender, message) if sender in self._through and sender in self._offers.get(relay, ()) else None


def _addressed(peer: str) -> bytes:
    return bytes([len(peer)]) + peer.encode()


def _opened(envelope: memoryview) -> tuple[str, memoryview]:
    end = 1 + (envelope[0] if envelope else 0)
    return bytes(envelope[1:end]).decode(errors="replace"), envelope[end:]
