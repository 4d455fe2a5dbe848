"""Carries messages between two peers that cannot reach each other, through one that both are linked to.

An assistant does that for any pair of its peers, because one that has passed a dial-back may still be out of another's
reach. Any other peer does it only between its clients and observers.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import msgspec

from peers.discovery.hints import PeerName
from peers.errors import LinkError
from peers.limits import MAX_BACKLOG, MAX_BACKLOG_FOR_ONE, MAX_GUESTS, MAX_MESSAGE, MAX_OBSERVERS
from peers.roles import Departure, Profile, Role
from peers.transport.link import Link
from peers.transport.packets import Buffer

NEIGHBOURS_EACH_WAY = 32  # on a ring of the relay's peers, so that up to 65 all know each other
ALWAYS_ROOM = 64 << 10

GUESTS = b"g"
PLEASE_FORWARD = b"p"
FORWARDED = b"f"


class _Guests(msgspec.Struct, array_like=True):
    present: Annotated[dict[PeerName, Profile], msgspec.Meta(max_length=MAX_GUESTS)]
    gone: Annotated[dict[PeerName, Departure], msgspec.Meta(max_length=1)]  # whose link to the relay has just closed


class Route(NamedTuple):
    link: Link  # to the peer itself, or to its relay
    profile: Profile


class Forwarder:
    """The side in the middle."""

    def __init__(self, links: Mapping[str, Link], role: Role) -> None:
        self._links = links
        self._role = role
        self._told: dict[str, dict[str, Profile]] = {}

    def on_links_changed(self, gone: dict[str, Departure]) -> None:
        assists = self._role is Role.ASSISTANT
        served = {peer: link.profile for peer, link in self._links.items() if assists or not link.profile.listens}
        observers = [peer for peer, profile in served.items() if profile.role is Role.OBSERVER][:MAX_OBSERVERS]
        ring = sorted(peer for peer, profile in served.items() if profile.role is not Role.OBSERVER)
        reach = min(NEIGHBOURS_EACH_WAY, len(ring) // 2) if assists else 0
        guests = dict.fromkeys(observers, ring)
        for place, peer in enumerate(ring):
            guests[peer] = observers + [ring[(place + step) % len(ring)] for step in range(-reach, reach + 1)]
        told = {peer: {other: served[other] for other in others if other != peer} for peer, others in guests.items()}
        for peer in served:
            if told.get(peer, {}) != self._told.get(peer, {}):
                self._links[peer].send([GUESTS, msgspec.msgpack.encode(_Guests(told.get(peer, {}), gone))])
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
        self._links = links
        self._me = me
        self._role = role
        self._offers: dict[str, dict[str, Profile]] = {}

    def on_guests(self, link: Link, packed: memoryview) -> dict[str, Departure]:
        """Return how the guest went whose link to the relay has just closed, if there is one."""
        try:
            guests = msgspec.msgpack.decode(packed, type=_Guests)
        except (msgspec.DecodeError, ValueError) as error:
            raise LinkError("it sent a malformed list of guests") from error
        may_offer_all = link.profile.role is Role.ASSISTANT or self._role is Role.OBSERVER
        self._offers[link.peer] = {
            peer: profile
            for peer, profile in guests.present.items()
            if peer != self._me and (may_offer_all or profile.role is Role.OBSERVER)
        }
        return guests.gone

    def on_unlinked(self, link: Link) -> None:
        self._offers.pop(link.peer, None)
        if link.peer_left:  # which its relays are about to learn too
            for guests in self._offers.values():
                guests.pop(link.peer, None)

    def best(self) -> dict[str, Route]:
        """Return the way to each peer: its own link, or else the oldest relay that offers it."""
        routes: dict[str, Route] = {}
        for relay, guests in reversed(self._offers.items()):
            routes |= {peer: Route(self._links[relay], profile) for peer, profile in guests.items()}
        return routes | {peer: Route(link, link.profile) for peer, link in self._links.items()}

    def receive(self, relay: str, envelope: memoryview) -> tuple[str, memoryview] | None:
        """A relay cannot speak for a peer that we have a link to."""
        sender, message = _opened(envelope)
        return (sender, message) if sender not in self._links and sender in self._offers.get(relay, ()) else None


def send_through(relay: Link, peer: str, parts: Sequence[Buffer], bulk_tag: object) -> None:
    relay.send([PLEASE_FORWARD, _addressed(peer), *parts], bulk_tag)


def _addressed(peer: str) -> bytes:
    return bytes([len(peer)]) + peer.encode()


def _opened(envelope: memoryview) -> tuple[str, memoryview]:
    end = 1 + (envelope[0] if envelope else 0)
    return bytes(envelope[1:end]).decode(errors="replace"), envelope[end:]
