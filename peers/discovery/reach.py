"""Whether others can connect to this node. It asks a peer to dial back, and does the same for them.

libp2p would answer over the connection that is already open, so the helper makes a plain TCP connection. It dials only
the address that the request came from, so nobody can aim it at a third party.
"""

import asyncio
import collections
import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated

import msgspec

from peers import addresses
from peers.errors import LinkError
from peers.limits import MAX_DIAL_BACK_BYTES, MAX_DIAL_BACKS, MAX_DIAL_BACKS_FOR_ONE_PEER, MAX_PORTS
from peers.roles import PROTOCOL_VERSION
from peers.timeouts import DIAL_BACK_SECONDS
from peers.transport.network import Network, Stream

logger = logging.getLogger(__name__)

PROTOCOL = "/peermean/dial-back"
MISSES_TO_LOSE_PROOF = 3
MAX_HELPERS = 3

_Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]
_Ports = Annotated[list[_Port], msgspec.Meta(max_length=MAX_PORTS)]


class Request(msgspec.Struct):
    """Every protocol version must keep this and the answer, so that a mismatch can be diagnosed."""

    libp2p_ports: _Ports
    grpc_port: _Port | None


class Answer(msgspec.Struct):
    host: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f.:]{2,45}\Z")]  # where the request came from
    open_ports: _Ports
    is_grpc_open: bool
    # The rest is only for `peermean doctor`.
    version: int
    clock: Annotated[float, msgspec.Meta(ge=0, le=1e12)]
    own_grpc_port: _Port | None


class Reach:
    def __init__(self, network: Network) -> None:
        self.is_reachable: bool | None = None  # until a peer has tried
        self.is_unproven = False  # it has asked, and nobody has answered
        self.proven: tuple[str, ...] = ()  # addresses that a peer has reached
        self.on_change: Callable[[], None] = lambda: None
        self._network = network
        self._insists = network.settings.client_mode is False  # whatever a dial-back finds
        self._misses = 0
        self._requests: collections.Counter[str] = collections.Counter()
        self._minute_began = time.monotonic()

    @property
    def grpc_port(self) -> int | None:
        direct = self._network.direct
        return direct.listener.port if direct and direct.listener else None

    async def check(self, helpers: Mapping[str, Iterable[str]]) -> None:
        """One helper that gets through is proof. If none answers, what was known stands."""
        answers = await self._ask_several(list(helpers.items())[:MAX_HELPERS])
        if not answers:
            self.is_unproven = self.is_reachable is None and not self._insists and self._network.answers_dial_backs
            return
        proven = [_address(answer.host, port) for answer in answers for port in answer.open_ports]
        self._misses = 0 if proven else self._misses + 1
        if self.proven and 0 < self._misses < MISSES_TO_LOSE_PROOF:
            return  # one knock may time out on a link that a round has filled
        before = (self.is_reachable is not False and not self.is_unproven, self.proven)
        self.is_unproven = False
        self.proven = tuple(dict.fromkeys(filter(None, proven)))
        self.is_reachable = bool(self.proven) or self._insists
        if before[0] and not self.is_reachable:
            logger.info("Nobody can connect to this node at %s, so it only dials out", answers[0].host)
        if before != (self.is_reachable, self.proven):
            self.on_change()

    async def ask(self, peer: str, where: Iterable[str]) -> Answer:
        """Raises LinkError or TimeoutError if the peer does not help."""
        listened = [*await self._network.addresses(), *self._network.settings.host_maddrs]
        ports = [int(port) for address in listened for port in re.findall(r"/tcp/([1-9]\d*)", address)]
        request = Request(list(dict.fromkeys(ports))[:MAX_PORTS], self.grpc_port)
        stream = await self._network.dial(peer, where, PROTOCOL)
        try:
            async with asyncio.timeout(DIAL_BACK_SECONDS):
                await stream.write(msgspec.msgpack.encode(request))
                return msgspec.msgpack.decode(await stream.read(MAX_DIAL_BACK_BYTES), type=Answer)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise LinkError("it sent a malformed answer") from error
        finally:
            await stream.close()

    async def serve(self, stream: Stream) -> None:
        host = addresses.host_of(stream.address)
        with contextlib.suppress(LinkError, TimeoutError, msgspec.DecodeError, ValueError, RecursionError):
            if host and not addresses.is_circuit(stream.address) and self._admits(stream.peer):
                async with asyncio.timeout(DIAL_BACK_SECONDS):
                    request = msgspec.msgpack.decode(await stream.read(MAX_DIAL_BACK_BYTES), type=Request)
                    knocks = [self._network.knock(host, port, is_libp2p=True) for port in request.libp2p_ports]
                    is_grpc_open, *are_open = await asyncio.gather(
                        self.knock_on_tensor_port(host, request.grpc_port), *knocks
                    )
                    ports = [port for port, is_open in zip(request.libp2p_ports, are_open, strict=True) if is_open]
                    answer = Answer(host, ports, is_grpc_open, PROTOCOL_VERSION, time.time(), self.grpc_port)
                    await stream.write(msgspec.msgpack.encode(answer))
                    await stream.read(limit=0)  # with no half-close, closing first could lose the answer
        await stream.close()

    async def knock_on_tensor_port(self, host: str, port: int | None) -> bool:
        return port is not None and await self._network.knock(host, port, is_libp2p=False)

    async def _ask_several(self, helpers: list[tuple[str, Iterable[str]]]) -> list[Answer]:
        asked = [asyncio.create_task(self.ask(*helper)) for helper in helpers]
        answers = []
        try:
            for next_one in asyncio.as_completed(asked):
                with contextlib.suppress(OSError, EOFError):
                    answers.append(await next_one)
                    if answers[-1].open_ports:
                        break
        finally:
            for task in asked:
                task.cancel()
            await asyncio.gather(*asked, return_exceptions=True)
        return answers

    def _admits(self, peer: str) -> bool:
        if time.monotonic() - self._minute_began > 60:
            self._requests.clear()
            self._minute_began = time.monotonic()
        if self._requests.total() >= MAX_DIAL_BACKS or self._requests[peer] >= MAX_DIAL_BACKS_FOR_ONE_PEER:
            return False
        self._requests[peer] += 1
        return True


def _address(host: str, port: int) -> str:
    try:
        return addresses.listen_address(host, port)
    except ValueError:
        return ""
