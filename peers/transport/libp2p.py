"""Streams through a libp2p daemon, with TLS sockets beside them. `dhts` provides the daemon and the DHT."""

import asyncio
import contextlib
import struct
import time
from collections.abc import Iterable
from typing import Any, ClassVar

from peers import addresses
from peers.errors import LinkError, NodeError
from peers.limits import MAX_PACKET
from peers.text import printable
from peers.timeouts import CONNECT_SECONDS, DHT_SECONDS, DIAL_SECONDS
from peers.transport import forks
from peers.transport.hivemind_parts import P2P, Multiaddr, PeerID, p2pd_pb2, read_pbmsg_safe, write_pbmsg
from peers.transport.network import Handler, Hole, Network, Sighting
from peers.transport.punching import TcpHole
from peers.transport.sockets import SocketRoute

_LENGTH = struct.Struct("!I")
_GREETING = b"\x13/multistream/1.0.0\n"


class Libp2pStream:
    """Packets over a libp2p stream, which has no framing of its own."""

    route = "libp2p"
    stripes = 1

    def __init__(self, peer: str, address: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.peer = peer
        self.address = address
        self.reader = reader
        self.writer = writer

    async def read(self, limit: int = MAX_PACKET) -> bytes:
        try:
            (length,) = _LENGTH.unpack(await self.reader.readexactly(_LENGTH.size))
            if length <= limit:
                return await self.reader.readexactly(length)
        except (OSError, EOFError) as error:
            raise LinkError("its connection closed") from error
        raise LinkError(f"it sent a packet of {length} bytes, over the limit of {limit}")

    async def write(self, packet: bytes) -> None:
        try:
            self.writer.write(_LENGTH.pack(len(packet)) + packet)
            await self.writer.drain()
        except OSError as error:
            raise LinkError("its connection closed") from error

    async def close(self) -> None:
        self.writer.transport.abort()  # a plain close would wait for a frozen peer to read


class _Client(P2P):  # type: ignore[misc]
    def __del__(self) -> None:
        """Do nothing: in a forked child, hivemind's finalizer would delete the parent's socket."""


class _LiveCalls(dict[Any, asyncio.Future[bytes]]):
    """Hides cancelled calls from hivemind's reader task, which dies for good if it answers one."""

    def __contains__(self, call: object) -> bool:
        return super().__contains__(call) and not self[call].done()


class Libp2pNetwork(Network):
    _p2p: Any = None
    _sockets: SocketRoute | None = None
    _dht: Any = None
    _dht_options: ClassVar[dict[str, bool]] = {}  # what its `store` and `get` need, to be awaited

    async def stop(self) -> None:
        if self._sockets is not None:
            await self._sockets.stop()
        forks.release(self)
        if self._p2p is not None:
            await self._p2p.shutdown()

    async def addresses(self) -> list[str]:
        async with asyncio.timeout(DIAL_SECONDS):
            return list(map(str, await self._p2p.get_visible_maddrs(latest=True)))

    async def wait_for_failure(self) -> None:
        """`P2P.is_alive` stays true when the daemon dies, but the connection to it ends."""
        await asyncio.wait([self._p2p._client.control._read_task])

    async def store(self, key: str, subkey: str, value: bytes, expiration: float) -> None:
        async with asyncio.timeout(DHT_SECONDS):
            await self._dht.store(key, value, expiration, subkey=subkey, **self._dht_options)

    async def get(self, key: str) -> dict[str, tuple[bytes, float]]:
        async with asyncio.timeout(DHT_SECONDS):
            found = await self._dht.get(key, latest=True, **self._dht_options)
        if found is None or not isinstance(found.value, dict):
            return {}
        return {
            subkey: (entry.value, entry.expiration_time)
            for subkey, entry in found.value.items()
            if isinstance(subkey, str) and isinstance(getattr(entry, "value", None), bytes)
        }

    async def listen(self, protocol: str, handler: Handler) -> None:
        async def adapt(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            await handler(Libp2pStream(str(info.peer_id), str(info.addr), reader, writer))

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

    async def dial(self, peer: str, addresses: Iterable[str], protocol: str) -> Libp2pStream:
        await self.connect(peer, addresses)
        target = p2pd_pb2.StreamOpenRequest(
            peer=PeerID.from_base58(peer).to_bytes(), proto=[protocol], timeout=DIAL_SECONDS
        )
        request = p2pd_pb2.Request(type=p2pd_pb2.Request.STREAM_OPEN, streamOpen=target)
        response, reader, writer = await self._ask(request)
        return Libp2pStream(peer, str(Multiaddr(response.streamInfo.addr)), reader, writer)

    async def knock(self, host: str, port: int, *, is_libp2p: bool) -> bool:
        with contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(CONNECT_SECONDS):
                reader, writer = await asyncio.open_connection(host, port)
                with contextlib.closing(writer):
                    return not is_libp2p or await reader.readexactly(len(_GREETING)) == _GREETING
        return False

    async def refuses(self, host: str, port: int) -> bool:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                (await asyncio.open_connection(host, port))[1].close()
        except (OSError, OverflowError) as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    async def round_trip(self, peer: str, addresses: Iterable[str]) -> float:
        """Return how long the peer takes to answer libp2p's own ping."""
        stream = await self.dial(peer, addresses, "/ipfs/ping/1.0.0")
        with contextlib.closing(stream.writer):
            async with asyncio.timeout(DIAL_SECONDS):
                for _ in range(2):  # the first also settles the protocol
                    sent = time.monotonic()
                    stream.writer.write(bytes(32))
                    await stream.reader.readexactly(32)
        return time.monotonic() - sent

    def hole(self) -> Hole | None:
        return TcpHole(self._sockets.certificate) if self._sockets else None

    def sighting(self) -> Sighting:
        return self._sockets.sighting() if self._sockets else contextlib.nullcontext((None, []))

    async def _start_sockets(self) -> None:
        if self.settings.direct:
            hosts = [] if self.settings.client_mode else addresses.ips_in(self.settings.host_maddrs)
            self.direct = self._sockets = SocketRoute()
            await self._sockets.listen(hosts, self.settings.grpc_port)

    async def _attach(self, daemon_maddr: Multiaddr) -> None:
        self._p2p = await _Client.replicate(daemon_maddr)
        self.peer_id = self._p2p.peer_id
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
