"""hivemind's DHT, identities and libp2p streams. No other module imports hivemind."""

import abc
import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from peers.errors import LinkError, NodeError
from peers.text import printable
from peers.timeouts import DHT_SECONDS, DIAL_SECONDS
from peers.transport import forks
from peers.transport.guest import import_deferred, process_settings_kept

# Only hivemind's own averager uses SciPy's solver, which takes 33 MB and a third of a second to load.
with process_settings_kept(), import_deferred("scipy.optimize"):
    import hivemind
    from hivemind.dht import DHTID as DHTID
    from hivemind.dht import DHTNode as DHTNode
    from hivemind.dht.storage import DHTLocalStorage as DHTLocalStorage
    from hivemind.dht.validation import RecordValidatorBase as RecordValidatorBase
    from hivemind.p2p import P2P as P2P
    from hivemind.p2p.p2p_daemon_bindings.utils import read_pbmsg_safe, write_pbmsg
    from hivemind.proto import crypto_pb2 as crypto_pb2
    from hivemind.proto import p2pd_pb2
    from hivemind.utils import MSGPackSerializer as MSGPackSerializer
    from hivemind.utils.performance_ema import PerformanceEMA as PerformanceEMA

HivemindDHT: TypeAlias = hivemind.DHT
Multiaddr: TypeAlias = hivemind.utils.multiaddr.Multiaddr
PeerID: TypeAlias = hivemind.p2p.PeerID

DAEMON_PROGRAM = Path(hivemind.__file__).parent / "hivemind_cli" / "p2pd"


@dataclass(frozen=True)
class Stream:
    """An authenticated byte stream, with no framing and no half-close."""

    peer: str
    address: str
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @property
    def is_relayed(self) -> bool:
        return "/p2p-circuit" in self.address


class _Client(P2P):  # type: ignore[misc]
    def __del__(self) -> None:
        """Do nothing: in a forked child, hivemind's finalizer would delete the parent's socket."""


class _LiveCalls(dict[Any, asyncio.Future[bytes]]):
    """Hides cancelled calls from hivemind's reader task, which dies for good if it answers one."""

    def __contains__(self, call: object) -> bool:
        return super().__contains__(call) and not self[call].done()


class Overlay(abc.ABC):
    """A libp2p daemon and the DHT that runs over it."""

    client_mode: bool
    answers_dial_backs = True
    host_maddrs: list[str]
    initial_peers: list[str]
    _p2p: Any = None

    @abc.abstractmethod
    async def start(self, is_reachable: Callable[[], Awaitable[bool]]) -> None:
        """`is_reachable` is awaited once streams can be opened, and before the DHT is joined."""

    @abc.abstractmethod
    async def _store(self, key: str, subkey: str, value: bytes, expiration: float) -> None: ...

    @abc.abstractmethod
    async def _get(self, key: str) -> Any: ...

    @abc.abstractmethod
    async def rejoin(self) -> None:
        """Find the way back into the DHT after being cut off from it."""

    async def stop(self) -> None:
        forks.release(self)
        if self._p2p is not None:
            await self._p2p.shutdown()

    @property
    def peer_id(self) -> PeerID:
        return self._p2p.peer_id

    async def visible_maddrs(self) -> list[Multiaddr]:
        async with asyncio.timeout(DIAL_SECONDS):
            return list(await self._p2p.get_visible_maddrs(latest=True))

    async def wait_for_daemon_exit(self) -> None:
        """`P2P.is_alive` stays true when the daemon dies, but the connection to it ends."""
        await asyncio.wait([self._p2p._client.control._read_task])

    async def store(self, key: str, subkey: str, value: bytes, expiration: float) -> None:
        async with asyncio.timeout(DHT_SECONDS):
            await self._store(key, subkey, value, expiration)

    async def get(self, key: str) -> dict[str, tuple[bytes, float]]:
        """Return the value and expiration of each subkey. Anyone can write these, so they prove nothing."""
        async with asyncio.timeout(DHT_SECONDS):
            found = await self._get(key)
        if found is None or not isinstance(found.value, dict):
            return {}
        return {
            subkey: (entry.value, entry.expiration_time)
            for subkey, entry in found.value.items()
            if isinstance(subkey, str) and isinstance(getattr(entry, "value", None), bytes)
        }

    async def listen(self, protocol: str, handler: Callable[[Stream], Awaitable[None]]) -> None:
        async def adapt(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            await handler(Stream(str(info.peer_id), str(info.addr), reader, writer))

        try:
            async with asyncio.timeout(DIAL_SECONDS):
                await self._p2p.add_binary_stream_handler(protocol, adapt)
        except Exception as error:
            raise NodeError(f"The libp2p daemon refused to listen for {protocol}: {error!r}") from error

    async def stop_listening(self, protocol: str) -> None:
        with contextlib.suppress(Exception):  # a daemon that is gone listens to nothing
            async with asyncio.timeout(1):
                await self._p2p.remove_binary_stream_handler(protocol)
        # A stream may already be on its way, and hivemind logs a traceback if it finds no handler.
        self._p2p._client.control.handlers.setdefault(protocol, _hang_up)

    async def connect(self, peer: str, addresses: Iterable[str]) -> None:
        try:
            packed = [Multiaddr(address.partition("/p2p/")[0]).to_bytes() for address in addresses]
            target = p2pd_pb2.ConnectRequest(peer=PeerID.from_base58(peer).to_bytes(), addrs=packed)
        except Exception as error:
            raise LinkError(f"its address is malformed: {printable(error)}") from error
        target.timeout = DIAL_SECONDS
        _, _, writer = await self._ask(p2pd_pb2.Request(type=p2pd_pb2.Request.CONNECT, connect=target))
        writer.close()

    async def open_stream(self, peer: str, addresses: Iterable[str], protocol: str) -> Stream:
        await self.connect(peer, addresses)
        target = p2pd_pb2.StreamOpenRequest(
            peer=PeerID.from_base58(peer).to_bytes(), proto=[protocol], timeout=DIAL_SECONDS
        )
        request = p2pd_pb2.Request(type=p2pd_pb2.Request.STREAM_OPEN, streamOpen=target)
        response, reader, writer = await self._ask(request)
        return Stream(peer, str(Multiaddr(response.streamInfo.addr)), reader, writer)

    async def round_trip(self, peer: str, addresses: Iterable[str]) -> float:
        """Return how long the peer takes to answer libp2p's own ping."""
        stream = await self.open_stream(peer, addresses, "/ipfs/ping/1.0.0")
        with contextlib.closing(stream.writer):
            async with asyncio.timeout(DIAL_SECONDS):
                for _ in range(2):  # the first also settles the protocol
                    sent = time.monotonic()
                    stream.writer.write(bytes(32))
                    await stream.reader.readexactly(32)
        return time.monotonic() - sent

    async def _attach(self, daemon_maddr: Multiaddr) -> None:
        self._p2p = await _Client.replicate(daemon_maddr)
        control = self._p2p._client.control
        control._pending_calls = _LiveCalls(control._pending_calls)
        forks.claim(self, *(str(address).removeprefix("/unix") for address in (daemon_maddr, control.listen_maddr)))

    async def _ask(self, request: Any) -> tuple[Any, asyncio.StreamReader, asyncio.StreamWriter]:
        """Make a request of the daemon. hivemind's own calls set no timeout and leak a socket when they fail."""
        response = p2pd_pb2.Response()
        try:
            async with contextlib.AsyncExitStack() as on_failure, asyncio.timeout(DIAL_SECONDS + 1):
                reader, writer = await self._p2p._client.control.daemon_connector.open_connection()
                on_failure.callback(writer.close)
                await write_pbmsg(writer, request)
                await read_pbmsg_safe(reader, response)
                if response.type == p2pd_pb2.Response.OK:
                    on_failure.pop_all()
                    return response, reader, writer
        except (OSError, EOFError) as error:
            raise LinkError(f"the libp2p daemon did not answer: {error!r}") from error
        raise LinkError(printable(" ".join(response.error.msg.split())))


async def _hang_up(_info: object, _reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.close()
