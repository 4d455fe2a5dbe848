"""Punching on the internet in memory."""

import asyncio
import os
import weakref
from collections.abc import Sequence

from peers.errors import LinkError
from peers.timeouts import PUNCH_SECONDS
from peers.transport.network import DirectOffer, Endpoint
from peers.transport.packets import Buffer
from peers.transport.paths import Path, PathListener


class MemoryPath(Path):
    other: "MemoryPath"

    def __init__(self, gateway: str) -> None:
        self.gateway = gateway
        self.is_forgotten = False
        self._early: list[memoryview | None] | None = []  # until it has started
        self._is_closed = False

    def start(self, listener: PathListener) -> None:
        super().start(listener)
        asyncio.get_running_loop().call_soon(self._catch_up)

    def send(self, header: bytes, body: Buffer) -> None:
        self._pass_on(memoryview(header + body))

    def close(self) -> None:
        self._is_closed = True
        self._pass_on(None)

    def arrive(self, frame: memoryview | None) -> None:
        """None is the end."""
        if self._early is not None:
            self._early.append(frame)
        elif self._is_closed:
            pass
        elif frame is None:
            self.listener.on_closed(self)
        else:
            self.listener.on_frame(self, frame)

    def _catch_up(self) -> None:
        early, self._early = self._early, None
        for frame in early or ():
            self.arrive(frame)

    def _pass_on(self, frame: memoryview | None) -> None:
        if not (self.is_forgotten or self.other.is_forgotten):
            asyncio.get_running_loop().call_soon(self.other.arrive, frame)


class Routers:
    """Each is named by its public address."""

    def __init__(self) -> None:
        self.strict: set[str] = set()  # which defeat punching
        self.sightings: dict[bytes, list[Endpoint]] = {}
        self.waiting: dict[bytes, tuple[MemoryPath, asyncio.Event]] = {}  # for the other end, by its certificate
        self.paths: weakref.WeakSet[MemoryPath] = weakref.WeakSet()

    def forget(self, gateway: str) -> None:
        """Drop all that follows on its punched connections, in silence."""
        for path in self.paths:
            path.is_forgotten |= path.gateway == gateway


class MemoryHole:
    def __init__(self, routers: Routers, gateway: str) -> None:
        self.certificate = os.urandom(16)
        self.endpoints: list[Endpoint] = []
        self._routers = routers
        self._gateway = gateway

    async def show(self, host: str, offer: DirectOffer | None) -> None:
        if offer:
            self._routers.sightings.get(offer.token, []).append(Endpoint(self._gateway, 1))

    async def punch(self, targets: Sequence[Endpoint], certificate: bytes, *, leads: bool) -> Path:
        routers, path, is_met = self._routers, MemoryPath(self._gateway), asyncio.Event()
        routers.paths.add(path)
        if targets and not routers.strict & {self._gateway, targets[0].host}:
            if waiting := routers.waiting.pop(self.certificate, None):
                path.other, waiting[0].other = waiting[0], path
                waiting[1].set()
                return path
            routers.waiting[certificate] = path, is_met
        try:
            await asyncio.wait_for(is_met.wait(), PUNCH_SECONDS)
        except TimeoutError:
            raise LinkError("a router let no connection through") from None
        finally:
            routers.waiting.pop(certificate, None)
        return path

    def close(self) -> None:
        pass
