"""The network as one peer of a local swarm finds it: cut, slow, or stalled at a phase of a round."""

import asyncio
import collections
import contextlib
import time
import weakref
from collections.abc import Callable, Collection, Sequence

from averaging.protocol.round.shares import BYTES_A_MEGABIT
from averaging.protocol.wire import encoding, messages, state_messages
from averaging.timeouts import DRAIN_SECONDS
from peers.errors import LinkError
from peers.tap import Tap
from peers.transport.link import Transport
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


class Conditions(Tap):
    """Every method runs on the event loop."""

    def __init__(self, on_stalled: Callable[[], None]) -> None:
        self.delay = 0.0
        self._on_stalled = on_stalled
        self._rate: float | None = None  # in bytes a second
        self._busy_until = {"up": 0.0, "down": 0.0}
        self._out_of_reach: Collection[str] = ()
        self._is_frozen = self._is_dead = False
        self._lies = False
        self._changed = asyncio.Event()
        self._aim: tuple[type[messages.Message], int] | None = None
        self._held: list[Callable[[], None]] | None = None
        self._transports: weakref.WeakSet[_Shaped] = weakref.WeakSet()

    def shape(self, mbit: float | None, delay: float) -> None:
        self._rate = mbit and mbit * BYTES_A_MEGABIT
        self.delay = delay

    def cut_off(self, peers: Collection[str]) -> None:
        self._out_of_reach = peers
        self._wake()

    def freeze(self, is_frozen: bool) -> None:
        self._is_frozen = is_frozen
        self._wake()

    def lie(self) -> None:
        self._lies = True

    def forge(self, mean: memoryview) -> memoryview | None:
        """Zeros are finite under every built-in codec, so only an audit can tell."""
        return memoryview(bytes(mean.nbytes)) if self._lies else None

    def die(self) -> None:
        self._is_dead = True
        self.disconnect()

    def disconnect(self) -> None:
        self._held = None
        for transport in self._transports:
            transport.is_broken = True
        self._closing = asyncio.gather(*(transport.close() for transport in self._transports))
        self._wake()

    def aim(self, phase: str, after: int) -> None:
        """Let `after` messages of this phase through, and hold back everything from the next one on."""
        self._aim = PHASES[phase], after

    def release(self) -> None:
        held, self._held = self._held, None
        self._aim = None
        for send in held or ():
            send()

    def admits(self, peer: str) -> bool:
        return not (self._is_frozen or self._is_dead or peer in self._out_of_reach)

    def wrap(self, peer: str, transport: Transport) -> Transport:
        self._transports.add(shaped := _Shaped(self, peer, transport))
        return shaped

    def on_message(self, parts: Sequence[Buffer], send: Callable[[], None]) -> None:
        if self._aim and self._is_of_kind(parts[0], self._aim[0]):
            self._aim = self._aim[0], self._aim[1] - 1
            if self._aim[1] < 0:
                self._stall()
        if self._held is None:
            send()
        else:
            self._held.append(send)

    async def carry(self, link: "_Shaped", direction: str, nbytes: int) -> None:
        """Wait as TCP would: for the way to be open, and for this peer's share of the link."""
        while link.is_broken or not self.admits(link.peer):
            if link.is_broken or self._is_dead:
                raise LinkError("its connection closed")
            await self._changed.wait()
        if self._rate:
            now = time.monotonic()
            self._busy_until[direction] = max(now, self._busy_until[direction]) + nbytes / self._rate
            await asyncio.sleep(self._busy_until[direction] - now)

    def _stall(self) -> None:
        self._aim = None
        self._held = self._held or []
        asyncio.get_running_loop().call_later(DRAIN_SECONDS + self.delay, self._on_stalled)

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    @staticmethod
    def _is_of_kind(header: Buffer, kind: type[messages.Message]) -> bool:
        with contextlib.suppress(encoding.MalformedError):
            return isinstance(encoding.decode(memoryview(header))[0], kind)
        return False


class _Shaped:
    def __init__(self, conditions: Conditions, peer: str, inner: Transport) -> None:
        self.route = inner.route
        self.peer = peer
        self.is_broken = False
        self._conditions = conditions
        self._inner = inner
        self._on_their_way: collections.deque[tuple[float, bytes]] = collections.deque()
        self._courier: asyncio.Task[None] | None = None

    async def read(self) -> bytes:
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
