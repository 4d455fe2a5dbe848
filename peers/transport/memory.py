"""An internet within one process, with routers. It needs no daemon and no socket, so hundreds of nodes fit."""

import asyncio
import collections
import contextlib
import itertools
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass

from peers.addresses import peer_id_in
from peers.errors import LinkError, NodeError, no_answer
from peers.limits import MAX_PACKET
from peers.loop import Tasks
from peers.timeouts import CONNECT_SECONDS, DIAL_SECONDS
from peers.transport.memory_paths import MemoryHole, Routers
from peers.transport.network import DirectOffer, Endpoint, Handler, Hole, Network, Settings, Stream


class Internet:
    """Each machine that it makes can be passed to `Node` as its `network`. All share one DHT, which never fails."""

    def __init__(self) -> None:
        self.machines: dict[str, Machine] = {}
        self.routers = Routers()
        self.dht: dict[str, dict[str, tuple[bytes, float]]] = collections.defaultdict(dict)

    def server(self) -> "Machine":
        """Return a machine with a public address, and all its ports open."""
        return self._add("198.18", None)

    def home(self, beside: "Machine | None" = None, *, is_strict: bool = False) -> "Machine":
        """Return a machine behind a router, or in the private network of another. Only that network can dial it."""
        machine = self._add("10.0", (beside or self.server()).gateway)
        if is_strict:
            self.routers.strict.add(machine.gateway)
        return machine

    def _add(self, prefix: str, gateway: str | None) -> "Machine":
        ip = "{}.{}.{}".format(prefix, *divmod(len(self.machines) + 1, 256))
        machine = self.machines[ip] = Machine(self, ip, gateway or ip, {})
        return machine


@dataclass(frozen=True, eq=False)
class Machine:
    internet: Internet
    ip: str
    gateway: str  # the public address of its network
    ports: dict[int, "MemoryNetwork"]

    def __call__(self, settings: Settings) -> Network:
        return MemoryNetwork(settings, self)

    def reach(self, ip: str) -> "Machine | None":
        """Return the machine that answers there. A router drops what nobody behind it has asked for."""
        other = self.internet.machines.get(ip)
        return other if other and (other.ip == other.gateway or other.gateway == self.gateway) else None


class MemoryNetwork(Network):
    is_exposed = False

    def __init__(self, settings: Settings, machine: Machine) -> None:
        super().__init__(settings)
        assert settings.identity is not None
        self.peer_id = settings.identity.peer_id
        self.machine = machine
        self.handlers: dict[str, Handler] = {}
        self._port = int(settings.host_maddrs[0].rpartition("/")[2])
        self._tasks = Tasks()

    async def start(self, is_reachable: Callable[[], Awaitable[bool]]) -> None:
        ports = self.machine.ports
        self._port = self._port or next(port for port in itertools.count(4001) if port not in ports)
        if ports.setdefault(self._port, self) is not self:
            raise NodeError(f"The port {self._port} is in use.")
        await is_reachable()
        failures = dict.fromkeys(self.settings.initial_peers, "no answer")
        if failures and not any(self._find(str(peer_id_in(each)), [each])[0] for each in failures):
            raise no_answer(failures)

    async def stop(self) -> None:
        if self.machine.ports.get(self._port) is self:
            del self.machine.ports[self._port]
        await self._tasks.cancel()

    async def wait_for_failure(self) -> None:
        await asyncio.Future()

    async def addresses(self) -> list[str]:
        own = self.settings.announce_maddrs or [f"/ip4/{self.machine.ip}/tcp/{self._port}"]
        return [f"{address}/p2p/{self.peer_id}" for address in own]

    async def listen(self, protocol: str, handler: Handler) -> None:
        self.handlers[protocol] = handler

    async def stop_listening(self, protocol: str) -> None:
        self.handlers.pop(protocol, None)

    async def dial(self, peer: str, addresses: Iterable[str], protocol: str) -> Stream:
        other, is_answered = self._find(peer, addresses)
        await asyncio.sleep(0 if is_answered else DIAL_SECONDS)
        if other is None or protocol not in other.handlers:
            raise LinkError("the connection was refused" if is_answered else "it did not answer in time")
        seen_as = self.machine.ip if self.machine.gateway == other.machine.gateway else self.machine.gateway
        near = _MemoryStream(peer, f"/ip4/{other.machine.ip}/tcp/1")
        far = _MemoryStream(str(self.peer_id), f"/ip4/{seen_as}/tcp/1")
        near.other, far.other = far, near
        other.accept(protocol, far)
        return near

    def accept(self, protocol: str, stream: Stream) -> None:
        self._tasks.spawn(self.handlers[protocol](stream))

    async def knock(self, host: str, port: int, *, is_libp2p: bool) -> bool:
        machine = self.machine.reach(host)
        await asyncio.sleep(0 if machine and machine.ports else CONNECT_SECONDS)
        return machine is not None and port in machine.ports

    async def refuses(self, host: str, port: int) -> bool:
        machine = self.machine.reach(host)
        return machine is not None and port not in machine.ports

    async def round_trip(self, peer: str, addresses: Iterable[str]) -> float:
        if not self._find(peer, addresses)[0]:
            raise LinkError("it did not answer in time")
        return 0.0

    def hole(self) -> Hole | None:
        return MemoryHole(self.machine.internet.routers, self.machine.gateway)

    @contextlib.contextmanager
    def sighting(self) -> Iterator[tuple[DirectOffer | None, list[Endpoint]]]:
        sightings, token = self.machine.internet.routers.sightings, os.urandom(16)
        try:
            yield DirectOffer(self._port, b"", token), sightings.setdefault(token, [])
        finally:
            del sightings[token]

    async def store(self, key: str, subkey: str, value: bytes, expiration: float) -> None:
        self.machine.internet.dht[key][subkey] = value, expiration

    async def get(self, key: str) -> dict[str, tuple[bytes, float]]:
        return dict(self.machine.internet.dht[key])

    def _find(self, peer: str, addresses: Iterable[str]) -> tuple["MemoryNetwork | None", bool]:
        """Return that peer if it is at one of the addresses, and whether any machine answers there."""
        places = [found for address in addresses for found in re.findall(r"/ip4/([\d.]+)/tcp/(\d+)", address)]
        answers = [machine.ports.get(int(port)) for ip, port in places if (machine := self.machine.reach(ip))]
        return next((each for each in answers if each and str(each.peer_id) == peer), None), bool(answers)


class _MemoryStream:
    route = "memory"
    stripes = 1
    other: "_MemoryStream"

    def __init__(self, peer: str, address: str) -> None:
        self.peer = peer
        self.address = address
        self.inbox: asyncio.Queue[bytes | None] = asyncio.Queue()  # None is its end
        self._is_closed = False

    async def read(self, limit: int = MAX_PACKET) -> bytes:
        packet = None if self._is_closed else await self.inbox.get()
        if packet is None:
            self._is_closed = True
            raise LinkError("its connection closed")
        if len(packet) > limit:
            raise LinkError(f"it sent a packet of {len(packet)} bytes, over the limit of {limit}")
        return packet

    async def write(self, packet: bytes) -> None:
        if self._is_closed:
            raise LinkError("its connection closed")
        self.other.inbox.put_nowait(packet)

    async def close(self) -> None:
        self._is_closed = True
        self.inbox.put_nowait(None)
        self.other.inbox.put_nowait(None)
