"""hivemind's DHT, identities and libp2p streams. No other module imports hivemind."""

import abc
import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from peers import forks
from peers.daemon import Daemon, Settings
from peers.errors import LinkError, NodeError, duplicate_identity
from peers.guest import process_settings_kept
from peers.text import printable

with process_settings_kept():
    import hivemind
    from hivemind.dht import DHTID, DHTNode
    from hivemind.p2p import P2P
    from hivemind.p2p.p2p_daemon_bindings.utils import read_pbmsg_safe, write_pbmsg
    from hivemind.proto import p2pd_pb2

HivemindDHT: TypeAlias = hivemind.DHT
Multiaddr: TypeAlias = hivemind.utils.multiaddr.Multiaddr
PeerID: TypeAlias = hivemind.p2p.PeerID

DIAL_SECONDS = 5
DHT_SECONDS = 20
# libp2p refuses to dial a failed address again for 5 s, and a peer that starts with us deserves a second try.
BOOTSTRAP_SECONDS = 6.5
# Records expire by wall clock. An hour outlasts any likely skew, and a record is only a hint anyway.
RECORD_SECONDS = 3600


@dataclass(frozen=True)
class Stream:
    """An authenticated byte stream, with no framing and no half-close."""

    peer: str
    address: str
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


@dataclass(frozen=True)
class Record:
    value: bytes
    expiration: float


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
    host_maddrs: list[str]
    _p2p: Any = None
    _latest_expiration = 0.0

    @abc.abstractmethod
    async def start(self) -> None: ...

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

    async def publish(self, key: str, value: bytes) -> None:
        """Store `value` as this peer's entry under `key`."""
        # The DHT keeps the later expiration, so ours must grow even when the clock jumps back.
        self._latest_expiration = max(time.time() + RECORD_SECONDS, self._latest_expiration + 0.001)
        async with asyncio.timeout(DHT_SECONDS):
            await self._store(key, str(self.peer_id), value, self._latest_expiration)

    async def fetch(self, key: str) -> dict[str, Record]:
        """Return every peer's entry under `key`. Anyone can write these, so they prove nothing."""
        async with asyncio.timeout(DHT_SECONDS):
            found = await self._get(key)
        if found is None or not isinstance(found.value, dict):
            return {}
        return {
            peer: Record(entry.value, entry.expiration_time)
            for peer, entry in found.value.items()
            if isinstance(peer, str) and isinstance(getattr(entry, "value", None), bytes)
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


class OwnOverlay(Overlay):
    """Runs a daemon, and a DHT node on our own loop, where `hivemind.DHT` would fork."""

    def __init__(self, settings: Settings, initial_peers: list[str]) -> None:
        self.client_mode, self.host_maddrs = settings.client_mode, settings.host_maddrs
        self._settings, self._initial_peers = settings, initial_peers
        self._daemon: Daemon | None = None
        self._dht: Any = None

    async def start(self) -> None:
        self._daemon = Daemon(Path(hivemind.__file__).parent / "hivemind_cli" / "p2pd", self._settings)
        await self._daemon.wait_until_listening()
        await self._attach(Multiaddr(f"/unix{self._daemon.socket}"))
        self._dht = await DHTNode.create(
            p2p=self._p2p,
            # The default id comes from the global `random`, so peers that seed alike would share it.
            node_id=DHTID.generate(source=os.urandom(32)),
            client_mode=self.client_mode,
        )
        if self._initial_peers:
            await self._bootstrap()

    async def stop(self) -> None:
        if self._dht is not None and self._dht.cache_refresh_task is not None:
            self._dht.cache_refresh_task.cancel()
        await super().stop()
        if self._daemon is not None:
            await self._daemon.stop()

    async def rejoin(self) -> None:
        known = self._dht.protocol.routing_table.peer_id_to_uid
        lost = [address for address in self._initial_peers if _peer_id_in(address) not in known]
        await asyncio.gather(*map(self._greet, lost), return_exceptions=True)

    async def _bootstrap(self) -> None:
        others = [address for address in self._initial_peers if _peer_id_in(address) != self.peer_id]
        if not others:
            raise duplicate_identity(self.peer_id)
        failures = dict.fromkeys(others, "no answer")

        async def keep_greeting(address: str) -> None:
            while True:
                try:
                    return await self._greet(address)
                except LinkError as error:
                    if "dial backoff" not in str(error):
                        failures[address] = str(error)
                await asyncio.sleep(0.25)

        tries = [asyncio.create_task(keep_greeting(address)) for address in others]
        try:
            answered, _ = await asyncio.wait(tries, timeout=BOOTSTRAP_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if answered:
                await asyncio.wait(tries, timeout=0.5)  # the others may be our only way to a second half of the swarm
        finally:
            for attempt in tries:
                attempt.cancel()
        if not answered:
            causes = "; ".join(f"{address}: {failure}" for address, failure in failures.items())
            raise NodeError(
                f"None of the initial peers answered. Check that one is running and that its port is open. {causes}"
            )
        await self._dht.find_nearest_nodes([self._dht.node_id])

    async def _greet(self, address: str) -> None:
        peer = _peer_id_in(address)
        await self.connect(str(peer), [address])
        # Validation would refuse a clock that is 3 s off.
        if await self._dht.protocol.call_ping(peer, validate=False) is None:
            raise LinkError("it accepts connections but does not serve the DHT: it is frozen, or in client mode")
        self._dht.blacklist.register_success(peer)
        await asyncio.sleep(0)  # the ping updates the routing table in a task of its own

    async def _store(self, key: str, subkey: str, value: bytes, expiration: float) -> None:
        await self._dht.store(key, value, expiration, subkey=subkey)

    async def _get(self, key: str) -> Any:
        return await self._dht.get(key, latest=True)


class BorrowedOverlay(Overlay):
    """A user's own `hivemind.DHT`. Its daemon cannot host a second DHT node, so we go through its process."""

    def __init__(self, dht: HivemindDHT) -> None:
        if not dht.is_alive():
            raise NodeError("The hivemind.DHT is not running. Create it with start=True.")
        dht.wait_until_ready()
        self.client_mode = dht.client_mode
        # A DHT on a daemon that the user started does not say where that daemon listens.
        hosts = dht.kwargs.get("host_maddrs") or dht.get_visible_maddrs()
        self.host_maddrs = [str(address) for address in hosts]
        self._dht = dht
        self._daemon_maddr = dht.run_coroutine(HivemindDHT._get_p2p_daemon_listen_maddr)

    async def start(self) -> None:
        await self._attach(self._daemon_maddr)

    async def rejoin(self) -> None:
        """Its routing table is the user's business."""

    async def _store(self, key: str, subkey: str, value: bytes, expiration: float) -> None:
        await self._dht.store(key, value, expiration, subkey=subkey, return_future=True)

    async def _get(self, key: str) -> Any:
        return await self._dht.get(key, latest=True, return_future=True)


def ensure_identity(path: Path) -> None:
    """Check the key at `path`, or write a new one there. The format is libp2p's, so hivemind's files work."""
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
            draft.touch(0o600)
            P2P.generate_identity(str(draft))
            draft.replace(path)
        key = path.read_bytes()
    except OSError as error:
        raise NodeError(f"Cannot use the identity file {path}: {error.strerror}") from error
    try:
        PeerID.from_identity(key)
    except Exception as error:
        raise NodeError(
            f"{path} is not an identity file (an RSA key in libp2p's format). "
            "Give a path that does not exist yet, and a new identity is written there."
        ) from error


async def _hang_up(_info: object, _reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.close()


def _peer_id_in(address: str) -> PeerID:
    return PeerID.from_base58(address.rpartition("/p2p/")[2])
