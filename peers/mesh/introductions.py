"""Tells linked peers whom else they can dial. In a large run that is only the few whom everyone needs."""

import heapq
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated

import msgspec

from peers.discovery.hints import AddressList, Hints, PeerName
from peers.errors import LinkError
from peers.limits import MAX_INTRODUCED
from peers.roles import Role
from peers.text import printable
from peers.transport.link import Link

INTRODUCTIONS = b"r"

_Introduced = Annotated[dict[PeerName, AddressList], msgspec.Meta(max_length=MAX_INTRODUCED + 1)]


class Introductions:
    def __init__(self, links: Mapping[str, Link], hints: Hints) -> None:
        self._links = links
        self._hints = hints
        self._recommended: set[str] = set()

    def greet(self, link: Link, me: str, addresses: tuple[str, ...]) -> None:
        def rank(peer: str) -> tuple[bool, bool]:
            return self._links[peer].profile.role is Role.MEMBER, peer not in self._recommended

        known = self._dialable()
        if len(known) > MAX_INTRODUCED and self._recommended:
            known = [peer for peer in known if not all(rank(peer))]
        _send([link], {**self._addresses_of(heapq.nsmallest(MAX_INTRODUCED, known, key=rank)), me: addresses})

    def recommend(self, peers: Collection[str]) -> None:
        """The other peers hear of each one that is new among them. Those find each other in the DHT."""
        linked = {peer for peer in peers if peer in self._links and self._hints.addresses(peer)}
        fresh, self._recommended = linked - self._recommended, linked
        if fresh:
            others = [link for peer, link in self._links.items() if peer not in linked]
            _send(others, self._addresses_of(sorted(fresh)[:MAX_INTRODUCED]))

    def on_message(self, link: Link, packed: memoryview, *, is_greeting: bool) -> None:
        try:
            introduced = msgspec.msgpack.decode(packed, type=_Introduced)
        except (msgspec.DecodeError, ValueError) as error:
            raise LinkError(f"it sent a malformed list of peers: {printable(error)}") from error
        for peer, where in introduced.items():
            self._hints.add(peer, where, time.monotonic(), is_own_word=peer == link.peer)
        if not (is_greeting and introduced.get(link.peer)):
            return
        if link.profile.role is not Role.MEMBER or len(self._dialable()) <= MAX_INTRODUCED:
            # A newcomer can dial everyone but the clients, who must hear of it and dial it themselves.
            clients = [other for other in self._links.values() if not other.profile.listens]
            _send(clients, {link.peer: introduced[link.peer]})

    def _dialable(self) -> list[str]:
        return [peer for peer in self._links if self._hints.addresses(peer)]

    def _addresses_of(self, peers: Iterable[str]) -> dict[str, tuple[str, ...]]:
        return {peer: self._hints.addresses(peer) for peer in peers}


def _send(links: Iterable[Link], peers: dict[str, tuple[str, ...]]) -> None:
    packed = msgspec.msgpack.encode(peers)
    for link in links:
        link.send([INTRODUCTIONS, packed])
