"""Direct connections to a peer that listens, each a bundle of TLS sockets.

libp2p authenticates the peer id, and over it the listener hands out a `DirectOffer`. The dialer trusts only the
certificate in it, and proves who it is with the single-use token.
"""

import asyncio
import contextlib
import functools
import hashlib
import os
import socket
import ssl
from collections.abc import Callable, Iterator

import msgspec

from peers import descriptors
from peers.errors import LinkError, NodeError
from peers.limits import MAX_CONNECTIONS, MAX_STRANGERS, SPARE_DESCRIPTORS
from peers.loop import Tasks
from peers.timeouts import BUSY_REDIAL_SECONDS, CONNECT_SECONDS, HANDSHAKE_SECONDS, MAX_REDIAL_SECONDS
from peers.transport import forks
from peers.transport.bundle import Bundle
from peers.transport.link import Connection
from peers.transport.network import DirectOffer, Endpoint
from peers.transport.tls import Certificate, TlsSocket, closed_on_failure, context_for, tcp_socket

TOKEN_BYTES = 32
WELCOME = b"+"


class SocketRoute:
    """A node's `DirectRoute`. Its port admits only connections that show a token."""

    def __init__(self) -> None:
        self.listener: DirectOffer | None = None
        self._expected: dict[bytes, Callable[[TlsSocket, Endpoint], None]] = {}
        self._strangers: dict[asyncio.Task[None], None] = {}  # who have yet to show one, oldest first
        self._ports = contextlib.ExitStack()
        self._tasks = Tasks()

    @functools.cached_property
    def certificate(self) -> Certificate:
        return Certificate()

    async def listen(self, hosts: list[str], wanted_port: int) -> None:
        port = 0
        for host in hosts:
            with contextlib.suppress(OSError):  # peers that reach us at this host fall back to libp2p
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                bound = socket.create_server((host, port or wanted_port), family=family, backlog=MAX_CONNECTIONS)
                self._ports.enter_context(forks.owned(bound)).setblocking(False)
                port = bound.getsockname()[1]
                self._tasks.spawn(self._accept(bound, context_for(is_server=True, own=self.certificate)))
        if hosts and wanted_port and not port:
            raise NodeError(
                f"Cannot listen for tensors on the port {wanted_port}. It is in use or reserved: choose another."
            )
        self.listener = DirectOffer(port, self.certificate.public) if port else None

    async def stop(self) -> None:
        await self._tasks.cancel()
        self._ports.close()

    @contextlib.contextmanager
    def offer(self) -> Iterator[tuple[DirectOffer | None, asyncio.Future[Connection]]]:
        taken: asyncio.Future[Connection] = asyncio.Future()

        def take(token: bytes, first: TlsSocket, _: Endpoint) -> None:
            bundle, again = Bundle(), _for_stripes(token)
            self._expected[again] = lambda stripe, _: bundle.add(stripe) if _has_room() else stripe.close()

            def forget_when_closed() -> None:
                if bundle.is_closed:
                    del self._expected[again]

            bundle.on_change = forget_when_closed
            bundle.add(first)
            taken.set_result(bundle)

        with self._expecting(take) as offer:
            yield offer, taken

    @contextlib.contextmanager
    def sighting(self) -> Iterator[tuple[DirectOffer | None, list[Endpoint]]]:
        seen: list[Endpoint] = []

        def note(_: bytes, connection: TlsSocket, source: Endpoint) -> None:
            seen.append(source)
            held.callback(connection.close)  # only then, because a router may forget a port with no connection

        with contextlib.ExitStack() as held, self._expecting(note) as offer:
            yield offer, seen

    async def dial(self, host: str, offer: DirectOffer) -> Connection:
        bundle, has_changed = Bundle(), asyncio.Event()
        bundle.add(await connect(tcp_socket(host), host, offer))
        again = msgspec.structs.replace(offer, token=_for_stripes(offer.token))
        bundle.on_change = has_changed.set
        self._tasks.spawn(_keep_striped(bundle, has_changed, host, again))
        return bundle

    async def is_listening(self, host: str, listener: DirectOffer) -> bool:
        with contextlib.suppress(OSError), tcp_socket(host) as probe:
            async with asyncio.timeout(CONNECT_SECONDS):
                await _secured(probe, host, listener)
                return True
        return False

    @contextlib.contextmanager
    def _expecting(self, take: Callable[[bytes, TlsSocket, Endpoint], None]) -> Iterator[DirectOffer | None]:
        token = os.urandom(TOKEN_BYTES)

        def take_once(connection: TlsSocket, source: Endpoint) -> None:
            del self._expected[token]
            take(token, connection, source)

        self._expected[token] = take_once
        try:
            yield self.listener and msgspec.structs.replace(self.listener, token=token)
        finally:
            self._expected.pop(token, None)

    async def _accept(self, bound: socket.socket, context: ssl.SSLContext) -> None:
        while True:
            try:
                accepted, source = await asyncio.get_running_loop().sock_accept(bound)
            except OSError:  # such as having no descriptor left
                await asyncio.sleep(BUSY_REDIAL_SECONDS)
                continue
            if len(self._strangers) >= MAX_STRANGERS:
                next(iter(self._strangers)).cancel()
            task = self._tasks.spawn(self._admit(TlsSocket(forks.owned(accepted), context), Endpoint(*source[:2])))
            self._strangers[task] = None
            task.add_done_callback(self._strangers.pop)
            await asyncio.sleep(0)

    async def _admit(self, connection: TlsSocket, source: Endpoint) -> None:
        with contextlib.suppress(OSError), closed_on_failure(connection):
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                await connection.shake_hands()
                if (token := await connection.hear(TOKEN_BYTES)) in self._expected:
                    await connection.say(WELCOME)
            if token not in self._expected:
                raise LinkError("it showed no valid token")
            self._expected[token](connection, source)


async def connect(unconnected: socket.socket, host: str, offer: DirectOffer) -> TlsSocket:
    """Take the offer with this socket. Raises LinkError."""
    try:
        with closed_on_failure(unconnected):
            async with asyncio.timeout(CONNECT_SECONDS):
                connection = await _secured(unconnected, host, offer)
                await connection.say(offer.token)
                await connection.hear(len(WELCOME))
                return connection
    except OSError as error:
        raise LinkError("its port for tensors did not admit this peer") from error


async def _secured(unconnected: socket.socket, host: str, offer: DirectOffer) -> TlsSocket:
    await asyncio.get_running_loop().sock_connect(unconnected, (host, offer.port))
    connection = TlsSocket(unconnected, context_for(is_server=False, trusted=offer.certificate))
    await connection.shake_hands()
    return connection


async def _keep_striped(bundle: Bundle, has_changed: asyncio.Event, host: str, offer: DirectOffer) -> None:
    async def add_one() -> None:
        with contextlib.suppress(OSError):
            bundle.add(await connect(tcp_socket(host), host, offer))

    while not bundle.is_closed:
        bundle.narrow_to(wanted := bundle.wanted)
        if bundle.stripes == wanted:
            has_changed.clear()
            await has_changed.wait()
            continue
        if _has_room():
            await asyncio.gather(*(add_one() for _ in range(wanted - bundle.stripes)))
        await asyncio.sleep(BUSY_REDIAL_SECONDS / 2)  # a listener with no room closes them at once
        if bundle.stripes < wanted and not bundle.is_closed:
            await asyncio.sleep(MAX_REDIAL_SECONDS)


def _has_room() -> bool:
    """Links come before stripes."""
    return descriptors.free() > 2 * SPARE_DESCRIPTORS


def _for_stripes(token: bytes) -> bytes:
    return hashlib.sha256(b"peermean stripe" + token).digest()
