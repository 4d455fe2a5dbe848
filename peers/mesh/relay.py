"""Carries messages between two peers that cannot reach each other, through one that both are linked to.

An assistant does that for any pair of its peers, because one that has passed a dial-back may still be out of another's
reach. Any other peer does it only between its clients and observers.
"""

import bisect
from collections.abc import Iterable, Mapping, Sequence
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
    came: Annotated[dict[PeerName, Profile], msgspec.Meta(max_length=MAX_GUESTS)]
    went: Annotated[dict[PeerName, Departure], msgspec.Meta(max_length=MAX_GUESTS)]


class Route(NamedTuple):
    link: Link  # to the peer itself, or to its relay
    profile: Profile


class Forwarder:
    """The side in the middle."""

    def __init__(self, links: Mapping[str, Link], role: Role) -> None:
        self._links = links
        self._assists = role is Role.ASSISTANT
        self._ring: list[str] = []  # in the order of their ids
        self._observers: list[str] = []
        self._told: dict[str, set[str]] = {}

    def on_linked(self, link: Link) -> None:
        if link.profile.listens and not self._assists:
            return
        self._told[link.peer] = set()
        if link.profile.role is Role.OBSERVER:
            self._observers.append(link.peer)
        else:
            bisect.insort(self._ring, link.peer)
        self._tell(self._affected_by(link), {})

    def on_unlinked(self, link: Link) -> None:
        if self._told.pop(link.peer, None) is not None:
            (self._observers if link.profile.role is Role.OBSERVER else self._ring).remove(link.peer)
            self._tell(self._affected_by(link), {link.peer: link.departure})

    def _affected_by(self, link: Link) -> list[str]:
        near = self._ring if link.profile.role is Role.OBSERVER else self._near(link.peer, NEIGHBOURS_EACH_WAY + 1)
        return [*near, *self._observers[:MAX_OBSERVERS]]

    def _near(self, peer: str, reach: int) -> list[str]:
        ring, place = self._ring, bisect.bisect_left(self._ring, peer)
        return (
            ring if len(ring) <= 2 * reach else [ring[(place + step) % len(ring)] for step in range(-reach, reach + 1)]
        )

    def _tell(self, peers: Iterable[str], gone: Mapping[str, Departure]) -> None:
        """One that has only moved out of a peer's part of the ring counts as having said goodbye."""
        observers = self._observers[:MAX_OBSERVERS]
        for peer in peers:
            if peer in observers:
                guests = set(self._ring)
            else:
                guests = {*observers, *self._near(peer, NEIGHBOURS_EACH_WAY if self._assists else 0)} - {peer}
            before, self._told[peer] = self._told[peer], guests
            if guests != before:
                came = {each: self._links[each].profile for each in sorted(guests - before)}
                went = {each: gone.get(each, Departure.GOODBYE) for each in sorted(before - guests)}
                self._links[peer].send([GUESTS, msgspec.msgpack.encode(_Guests(came, went))])

    def forward(self, sender: str, envelope: memoryview) -> None:
        target, message = _opened(envelope)
        if self.knows_of(sender, target) and self.has_room(self._links[target], len(message)):
            # A copy, because a view would pin its whole packet.
            self._links[target].send([FORWARDED, _addressed(sender), bytes(message)], bulk_tag=self)

    def knows_of(self, peer: str, other: str) -> bool:
        """Return whether `other` has been offered to `peer`."""
        return other in self._told.get(peer, ())

    def has_room(self, link: Link, nbytes: int) -> bool:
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
        """Return the guests that went, and how."""
        try:
            guests = msgspec.msgpack.decode(packed, type=_Guests)
        except (msgspec.DecodeError, ValueError) as error:
            raise LinkError("it sent a malformed list of guests") from error
        may_offer_all = link.profile.role is Role.ASSISTANT or self._role is Role.OBSERVER
        offered = self._offers.setdefault(link.peer, {})
        for peer in guests.went:
            offered.pop(peer, None)
        for peer, profile in guests.came.items():
            if peer != self._me and (may_offer_all or profile.role is Role.OBSERVER):
                offered[peer] = profile
        if len(offered) > MAX_GUESTS:
            raise LinkError(f"it offers to relay for more than {MAX_GUESTS} peers")
        return guests.went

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
