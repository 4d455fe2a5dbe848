"""Finds out whether a peer whose link has ended is gone, or may only be cut off.

Silence proves nothing. Nor does a close alone: a router resets both ends, and a laptop wakes to find every link closed.
"""

import asyncio
import re
from collections.abc import Callable, Collection

from peers import addresses
from peers.loop import Tasks
from peers.roles import Departure
from peers.timeouts import FIRST_REDIAL_SECONDS, RETURN_SECONDS
from peers.transport.link import Link
from peers.transport.network import Network


class Departures:
    """:param on_gone: gets the peer, and whether that is certain."""

    def __init__(self, network: Network, tasks: Tasks, on_gone: Callable[[str, bool], None]) -> None:
        self._network = network
        self._tasks = tasks
        self._on_gone = on_gone
        self._inquiries: dict[str, asyncio.Task[None]] = {}

    def on_linked(self, peer: str) -> None:
        if inquiry := self._inquiries.pop(peer, None):
            inquiry.cancel()

    def on_unlinked(self, link: Link, known_addresses: Collection[str], *, is_barred: bool) -> None:
        if link.departure is Departure.GOODBYE or is_barred:
            self._on_gone(link.peer, True)
        elif link.departure is Departure.CLOSED:
            # At its other addresses, such as loopback, another machine may be the one that refuses.
            host = addresses.host_of(link.address) or ""
            own = (each for each in known_addresses if addresses.host_of(each) == host and link.profile.listens)
            ports = {int(port) for each in own for port in re.findall(r"/tcp/(\d{1,5})", each)}
            self._inquiries[link.peer] = self._tasks.spawn(self._inquire(link.peer, host, ports, link.profile.listens))

    async def _inquire(self, peer: str, host: str, ports: Collection[int], listens: bool) -> None:
        if not listens:  # nobody can dial it, but if it lives it dials us
            await asyncio.sleep(RETURN_SECONDS)
            self._on_gone(peer, False)
        pause = FIRST_REDIAL_SECONDS
        while ports and pause < RETURN_SECONDS:
            await asyncio.sleep(pause)
            pause *= 2
            if all([await self._network.refuses(host, port) for port in ports]):
                self._on_gone(peer, True)
                break
        del self._inquiries[peer]
