"""The network as one peer of a local swarm finds it: cut, slow, or stalled at a phase of a round."""

import asyncio
import collections
import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from averaging.protocol.round.shares import BYTES_A_MEGABIT
from averaging.protocol.wire import encoding, messages, state_messages
from averaging.timeouts import DRAIN_SECONDS
from peers.errors import LinkError
from peers.transport.link import RELAY, Connection, Ends, Link
from peers.transport.network import Handler, Network, Stream
from peers.transport.packets import Buffer

PHASES: dict[str, type[messages.Message]] = {
    "announce": messages.Announce,
    "plan": messages.Plan,
    "contribute": messages.Contribution,
    "reduce": messages.Mean,
    "ready": messages.Ready,
    "commit": messages.Accepted,
    "share": state_messages.Piece,
}


class Conditions:
    """It stands in for a node's `Network`, and passes on what it does not spoil. It runs on the event loop."""

    def __init__(self, network: Network) -> None:
        self.delay = 0.0
        self.on_stalled: Callable[[], None] = lambda: None
        self.on_sent: Callable[[messages.Message], None] | None = None
        self._network = network
        self._rates: dict[str, float | None] = {}  # in bytes a second, each way
        self._busy_until = {"up": 0.0, "down": 0.0}
        self._out_of_reach: Collection[str] = ()
        self._is_frozen = self._is_dead = False
        self._changed = asyncio.Event()
        self._aim: tuple[type[messages.Message], int] | None = None
        self._held: list[Callable[[], None]] | None = None
        self._connections: weakref.WeakKeyDictionary[_Shaped, None] = weakref.WeakKeyDictionary()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    async def dial(self, peer: str, addresses: Iterable[str], protocol: str) -> Stream:
        if not self._admits(peer):
            raise LinkError("the network is partitioned")
        return await self._network.dial(peer, addresses, protocol)

    async def listen(self, protocol: str, handler: Handler) -> None:
        await self._network.listen(
            protocol, lambda stream: handler(stream) if self._admits(stream.peer) else stream.close()
        )

    async def store(self, key: str, subkey: str, value: bytes, expiration: float) -> None:
        if not self._is_dead:  # or it would take its record back
            await self._network.store(key, subkey, value, expiration)

    def link(self, connection: Connection, ends: Ends) -> Link:
        self._connections[shaped := _Shaped(self, ends.peer, connection)] = None
        shaped.is_pair = ends.is_pair
        return _WatchedLink(self, shaped, ends)

    def shape(self, up: float | None, down: float | None, delay: float) -> None:
        self._rates = {"up": up and up * BYTES_A_MEGABIT, "down": down and down * BYTES_A_MEGABIT}
        self.delay = delay

    def cut_off(self, peers: Collection[str]) -> None:
        self._out_of_reach = peers
        self._wake()

    def freeze(self, is_frozen: bool) -> None:
        self._is_frozen = is_frozen
        self._wake()

    def die(self) -> None:
        self._is_dead = True
        self.disconnect()

    def disconnect(self) -> None:
        self._held = None
        for connection in self._connections:
            connection.is_broken = True
        self._closing = asyncio.gather(*(connection.close() for connection in self._connections))
        self._wake()

    def aim(self, phase: str, after: int) -> None:
        """Let `after` messages of this phase through, and hold back everything from the next one on."""
        self._aim = PHASES[phase], after

    def release(self) -> None:
        held, self._held = self._held, None
        self._aim = None
        for send in held or ():
            send()

    def _admits(self, peer: str) -> bool:
        return not (self._is_frozen or self._is_dead or peer in self._out_of_reach)

    def on_send(self, parts: Sequence[Buffer], send: Callable[[], None]) -> None:
        message = _message_in(parts) if self._aim or self._held is not None or self.on_sent else None
        if message and self.on_sent:
            self.on_sent(message)
        if self._aim and isinstance(message, self._aim[0]):
            self._aim = self._aim[0], self._aim[1] - 1
            if self._aim[1] < 0:
                self._stall()
        if self._held is None or message is None:
            send()
        else:
            self._held.append(send)

    async def carry(self, link: "_Shaped", direction: str, nbytes: int) -> None:
        """Wait as TCP would: for the way to be open, and for this peer's share of the link."""
        while link.is_broken or not self._admits("" if link.is_pair else link.peer):
            if link.is_broken or self._is_dead:
                raise LinkError("its connection closed")
            await self._changed.wait()
        if (rate := self._rates.get(direction)) and link.route != RELAY:
            now = time.monotonic()
            self._busy_until[direction] = max(now, self._busy_until[direction]) + nbytes / rate
            await asyncio.sleep(self._busy_until[direction] - now)

    def _stall(self) -> None:
        self._aim = None
        self._held = self._held or []
        asyncio.get_running_loop().call_later(DRAIN_SECONDS + self.delay, self.on_stalled)

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _message_in(parts: Sequence[Buffer]) -> messages.Message | None:
    """Return a member's message, which follows the roster's own headers. The roster's own messages give None."""
    for part in parts[1:3]:
        with contextlib.suppress(encoding.MalformedError):
            return encoding.decode(memoryview(part))[0]
    return None


class _WatchedLink(Link):
    def __init__(self, conditions: Conditions, connection: Connection, ends: Ends) -> None:
        super().__init__(connection, ends)
        self._conditions = conditions

    def send(self, parts: Sequence[Buffer], bulk_tag: object = None) -> None:
        self._conditions.on_send(parts, functools.partial(super().send, parts, bulk_tag))


class _Shaped:
    def __init__(self, conditions: Conditions, peer: str, inner: Connection) -> None:
        self.peer = peer
        self.is_broken = False
        self.is_pair = False  # which a partition leaves alone, as it does the tunnel through the broker
        self._conditions = conditions
        self._inner = inner
        self._on_their_way: collections.deque[tuple[float, bytes]] = collections.deque()
        self._courier: asyncio.Task[None] | None = None

    @property
    def route(self) -> str:
        return self._inner.route

    @property
    def stripes(self) -> int:
        return self._inner.stripes

    async def read(self) -> Buffer:
        packet = await self._inner.read()
        await self._conditions.carry(self, "down", len(packet))
        return packet

    async def write(self, packet: bytes) -> None:
        await self._conditions.carry(self, "up", len(packet))
        if not (self._conditions.delay or self._on_their_way):
            return await self._inner.write(packet)
        self._on_their_way.append((time.monotonic() + self._conditions.delay, packet))
        if len(self._on_their_way) == 1:
            self._courier = asyncio.create_task(self._deliver())

    async def close(self) -> None:
        if self._courier:
            self._courier.cancel()
        await self._inner.close()

    async def _deliver(self) -> None:
        with contextlib.suppress(LinkError):  # the reader finds that out too
            while self._on_their_way:
                due, packet = self._on_their_way[0]
                await asyncio.sleep(due - time.monotonic())
                await self._inner.write(packet)
                self._on_their_way.popleft()
