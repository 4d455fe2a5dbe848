"""What a node needs from the world: streams to other peers, and a DHT. `libp2p` and `memory` each provide it."""

import abc
import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Protocol

import msgspec

from peers.addresses import is_loopback
from peers.limits import MAX_PACKET
from peers.transport.cap import Cap
from peers.transport.hivemind_parts import PeerID
from peers.transport.identity import Identity
from peers.transport.link import Connection, Ends, Link
from peers.transport.paths import Path


@dataclass(frozen=True)
class Settings:
    """The arguments of `Node`, checked."""

    initial_peers: list[str]
    host_maddrs: list[str]
    identity: Identity | None  # None where the user's own `hivemind.DHT` holds the key
    announce_maddrs: tuple[str, ...] = ()
    client_mode: bool | None = None
    nat_port_map: bool = False
    auto_nat: bool = False
    direct: bool = True
    grpc_port: int = 0
    is_listed: bool = True


class Stream(Connection, Protocol):
    """A connection whose other end has proven its peer id. It has no half-close."""

    peer: str
    address: str

    async def read(self, limit: int = MAX_PACKET) -> bytes: ...


Handler = Callable[[Stream], Coroutine[Any, Any, None]]


class DirectOffer(msgspec.Struct, frozen=True):
    """What a listener tells a dialer over their stream, so that the link can move to a faster connection."""

    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    certificate: Annotated[bytes, msgspec.Meta(max_length=2048)]
    token: Annotated[bytes, msgspec.Meta(max_length=64)] = b""


class Endpoint(NamedTuple):
    host: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f.:]{2,45}\Z")]
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]


class Hole(Protocol):
    """One try at a path through two routers."""

    certificate: bytes
    endpoints: list[Endpoint]  # as this machine sees them, after `show`

    async def show(self, host: str, offer: DirectOffer | None) -> None:
        """Open a port, and take the offer of a `sighting` from it."""

    async def punch(self, targets: Sequence[Endpoint], certificate: bytes, *, leads: bool) -> Path:
        """Both ends call this at about the same time, and one of them leads. Raises LinkError."""

    def close(self) -> None: ...


Sighting = contextlib.AbstractContextManager[tuple[DirectOffer | None, list[Endpoint]]]


class DirectRoute(Protocol):
    listener: DirectOffer | None  # without a token

    def offer(self) -> contextlib.AbstractContextManager[tuple[DirectOffer | None, asyncio.Future[Connection]]]:
        """Yield an offer that holds for the length of the block, and the connection of the peer that takes it."""

    async def dial(self, host: str, offer: DirectOffer) -> Connection: ...

    async def is_listening(self, host: str, listener: DirectOffer) -> bool: ...


class Network(abc.ABC):
    """One node's access to a network. Every method runs on the event loop."""

    peer_id: PeerID
    direct: DirectRoute | None = None
    answers_dial_backs = True

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @property
    def is_exposed(self) -> bool:
        """Whether other machines can reach this node, by dialing it or through the peers that it dials."""
        settings = self.settings
        listened = () if settings.client_mode else settings.host_maddrs
        return not all(map(is_loopback, [*listened, *settings.announce_maddrs, *settings.initial_peers]))

    @abc.abstractmethod
    async def start(self, is_reachable: Callable[[], Awaitable[bool]]) -> None:
        """Join the swarm. `is_reachable` is awaited once streams can be opened, and before the DHT is joined."""

    @abc.abstractmethod
    async def stop(self) -> None: ...

    @abc.abstractmethod
    async def wait_for_failure(self) -> None: ...

    @abc.abstractmethod
    async def addresses(self) -> list[str]:
        """Return those that others pass as their initial peers."""

    @abc.abstractmethod
    async def listen(self, protocol: str, handler: Handler) -> None: ...

    @abc.abstractmethod
    async def stop_listening(self, protocol: str) -> None: ...

    @abc.abstractmethod
    async def dial(self, peer: str, addresses: Iterable[str], protocol: str) -> Stream:
        """Raises LinkError."""

    @abc.abstractmethod
    async def knock(self, host: str, port: int, *, is_libp2p: bool) -> bool:
        """Return whether the port accepts a new connection. Nothing is written to it."""

    @abc.abstractmethod
    async def refuses(self, host: str, port: int) -> bool:
        """Return whether the machine answers that nothing listens on the port."""

    @abc.abstractmethod
    async def round_trip(self, peer: str, addresses: Iterable[str]) -> float: ...

    @abc.abstractmethod
    async def store(self, key: str, subkey: str, value: bytes, expiration: float) -> None: ...

    @abc.abstractmethod
    async def get(self, key: str) -> dict[str, tuple[bytes, float]]:
        """Return the value and expiration of each subkey in the DHT. Anyone can write these, so they prove nothing."""

    @abc.abstractmethod
    def hole(self) -> Hole | None:
        """Return None if this node makes no direct connections."""

    @abc.abstractmethod
    def sighting(self) -> Sighting:
        """Yield an offer that holds for the length of the block, and a list that gets the source of its taker."""

    async def rejoin(self) -> None:  # noqa: B027
        """Find the way back into the DHT after being cut off from it."""

    def count_towards(self, cap: Cap) -> None:  # noqa: B027
        """Hold the DHT's traffic to that cap too, if the DHT is this node's own."""

    def link(self, connection: Connection, ends: Ends) -> Link:
        return Link(connection, ends)


MakeNetwork = Callable[[Settings], Network]
