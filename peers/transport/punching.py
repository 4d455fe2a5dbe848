"""A TCP connection between two homes, each behind a router.

Each end binds a port, and shows a server how it looks from outside. Then both dial each other from those ports. Each
router takes the other's call for the answer to its own, unless it picks a new outer port for every connection.
"""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import Sequence

from peers.errors import LinkError
from peers.limits import MAX_PUNCH_DIALS
from peers.loop import Tasks
from peers.timeouts import IPV6_LEAD_SECONDS, PUNCH_SECONDS
from peers.transport import forks, sockets
from peers.transport.network import DirectOffer, Endpoint
from peers.transport.paths import Path
from peers.transport.tls import Certificate, TlsSocket, closed_on_failure, context_for, tcp_socket

ANY_IPV6 = "2001:db8::1"  # to ask the system which address it would send from. Nothing is sent.


class TcpHole:
    """One try. It is a `Hole`."""

    def __init__(self, own: Certificate) -> None:
        self.certificate = own.public
        self.endpoints: list[Endpoint] = []
        self._own = own
        self._listeners: list[socket.socket] = []
        self._held = contextlib.ExitStack()

    async def show(self, host: str, offer: DirectOffer | None) -> None:
        sources = list(dict.fromkeys(filter(None, [_source_for(host), _source_for(ANY_IPV6)])))
        for source in sources:
            with contextlib.suppress(OSError):
                listener = self._held.enter_context(_bound(Endpoint(source, 0)))
                listener.listen()
                self._listeners.append(listener)
                self.endpoints.append(Endpoint(*listener.getsockname()[:2]))
        if offer and (own := self._own_for(host)):
            with contextlib.suppress(OSError):  # the other addresses may still do
                self._held.callback((await sockets.connect(_bound(own), host, offer)).close)

    async def punch(self, targets: Sequence[Endpoint], certificate: bytes, *, leads: bool) -> Path:
        context = context_for(is_server=not leads, own=self._own, trusted=certificate)
        first: asyncio.Future[Path] = asyncio.Future()
        turn = asyncio.Lock() if leads else contextlib.nullcontext()  # so that both ends settle on the same one
        tasks = Tasks()

        async def secure(connected: socket.socket) -> None:
            with contextlib.suppress(OSError), closed_on_failure(connected):
                async with turn:
                    if not first.done():
                        await (connection := TlsSocket(connected, context)).shake_hands()
                    if first.done():
                        raise LinkError("another connection came first")
                    first.set_result(connection)

        async def accept(listener: socket.socket) -> None:
            with contextlib.suppress(OSError):
                for _ in range(MAX_PUNCH_DIALS):
                    tasks.spawn(secure(forks.owned((await asyncio.get_running_loop().sock_accept(listener))[0])))

        async def dial(own: Endpoint, target: Endpoint, delay: float) -> None:
            """A router that refuses the call at first takes it once its own side has dialed."""
            for number in range(MAX_PUNCH_DIALS):
                await asyncio.sleep(PUNCH_SECONDS / 2 / MAX_PUNCH_DIALS if number else delay)
                with contextlib.suppress(OSError), closed_on_failure(dialer := _bound(own)):
                    await asyncio.get_running_loop().sock_connect(dialer, target)
                    return await secure(dialer)

        pairs = [(own, target) for target in targets if (own := self._own_for(target.host))]
        has_ipv6 = any(":" in target.host for _, target in pairs)
        for own, target in pairs:
            tasks.spawn(dial(own, target, IPV6_LEAD_SECONDS if has_ipv6 and ":" not in target.host else 0))
        for listener in self._listeners:
            tasks.spawn(accept(listener))
        try:
            await asyncio.wait([first], timeout=PUNCH_SECONDS)
            await tasks.cancel()
        except asyncio.CancelledError:
            await tasks.cancel()
            if first.done():
                first.result().close()
            raise
        if not first.done():
            raise LinkError("a router let no connection through")
        return first.result()

    def close(self) -> None:
        self._held.close()

    def _own_for(self, host: str) -> Endpoint | None:
        return next((each for each in self.endpoints if (":" in each.host) == (":" in host)), None)


def _bound(own: Endpoint) -> socket.socket:
    with closed_on_failure(made := tcp_socket(own.host)):
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        made.bind(own)
    return made


def _source_for(host: str) -> str:
    with (
        contextlib.suppress(OSError),
        socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe,
    ):
        probe.connect((host, 9))
        if not ipaddress.ip_address(source := probe.getsockname()[0]).is_link_local:
            return str(source)
    return ""
