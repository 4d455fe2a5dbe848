"""A persistent connection to one peer: messages arrive in order, or the link closes and says why."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from peers.errors import LinkError
from peers.roles import Departure, Profile
from peers.timeouts import (
    CROWDED_HEARTBEAT_SECONDS,
    GOODBYE_SECONDS,
    HEARTBEAT_SECONDS,
    SILENCE_SECONDS,
    TRICKLE_SECONDS,
)
from peers.transport.packets import Buffer, Packer

LEFT = "it left"
TLS = "tls"
RELAY = "relay"
STRIPED_WINDOW = 6.0  # times the usual one, because each loss holds up all stripes for a round trip or two


class Connection(Protocol):
    """Carries whole packets. `read` and `write` raise LinkError once it is broken."""

    @property
    def route(self) -> str: ...

    @property
    def stripes(self) -> int:
        """Its TCP connections."""

    async def read(self) -> Buffer: ...

    async def write(self, packet: bytes) -> None: ...

    async def close(self) -> None: ...


class Ends(NamedTuple):
    """Who is at each end of a link."""

    peer: str
    address: str  # the peer's, as this node sees it
    profile: Profile
    own_profile: Profile
    is_crowded: bool = False  # the end that was dialed
    is_pair: bool = False  # its broker says when the peer has gone, so it needs no heartbeats


class Silence:
    """How long a peer has said nothing, not counting the time that our own process was paused, nor the `excused`."""

    def __init__(self, now: float, excused: float = 0.0) -> None:
        self._seconds = self._start = -excused
        self._last_check = now

    def reset(self, now: float) -> None:
        self._seconds = self._start
        self._last_check = now

    def seconds(self, now: float) -> float:
        return self._seconds + min(now - self._last_check, HEARTBEAT_SECONDS)

    def is_too_long(self, now: float) -> bool:
        self._seconds += min(now - self._last_check, 2 * HEARTBEAT_SECONDS)
        self._last_check = now
        return self._seconds > SILENCE_SECONDS


class Link:
    def __init__(self, connection: Connection, ends: Ends) -> None:
        self.peer, self.address, self.profile, self.own_profile, is_crowded, self._is_pair = ends
        self._beat_seconds = CROWDED_HEARTBEAT_SECONDS if is_crowded else HEARTBEAT_SECONDS
        self._connection = connection
        self._fell_silent = False
        self._packer = Packer()
        self._silence = Silence(time.monotonic(), self._beat_seconds - HEARTBEAT_SECONDS)
        self._wake_writer = asyncio.Event()
        self._heartbeat_due = self._leaving = False
        self._ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @property
    def route(self) -> str:
        return self._connection.route

    @property
    def stripes(self) -> int:
        return self._connection.stripes

    @property
    def departure(self) -> Departure:
        return Departure.GOODBYE if self.peer_left else Departure.SILENT if self._fell_silent else Departure.CLOSED

    @property
    def peer_left(self) -> bool:
        return self._packer.said_goodbye

    @property
    def traffic(self) -> tuple[int, int]:
        return self._packer.traffic

    @property
    def bulk_backlog(self) -> int:
        return self._packer.bulk_backlog

    @property
    def round_trip(self) -> float:
        return self._packer.window.round_trip

    @property
    def silent_seconds(self) -> float:
        return self._silence.seconds(time.monotonic())

    def give_up(self) -> None:
        """Close it for its silence so far."""
        self._fell_silent = True
        self.drop(f"it was silent for {self.silent_seconds:.0f} s")

    def send(self, parts: Sequence[Buffer], bulk_tag: object = None) -> None:
        """Queue one message. A tag marks it as bulk: it is paced, others overtake it, and it can be discarded."""
        self._packer.enqueue(parts, bulk_tag)
        if self._packer.is_backed_up:
            self.drop("it does not read what it asks for")
        self._wake_writer.set()

    def expect(self, rate: float | None, slack: float) -> None:
        if rate and self.stripes > 1:
            rate *= STRIPED_WINDOW
        self._packer.window.expect(rate, slack, time.monotonic())

    def hold(self, is_held: bool) -> None:
        """Let its bulk only trickle, which still shows the other end that more will come."""
        if is_held != self._packer.window.is_held:
            self._packer.window.is_held = is_held
            self._wake_writer.set()

    def hurry(self) -> None:
        self._packer.window.hurry()
        self._wake_writer.set()

    def discard(self, bulk_tag: object) -> None:
        self._packer.discard(bulk_tag)

    async def leave(self) -> None:
        """Say goodbye after the queued control messages. The other side closes once it has read them all."""
        self._leaving = True
        self._wake_writer.set()
        await asyncio.wait([self._ended], timeout=GOODBYE_SECONDS)
        self.drop("we left")

    async def run(self, on_message: Callable[[memoryview], None]) -> str:
        """Serve the link until it closes, and return the reason. `on_message` may close it by raising LinkError."""
        tasks = [asyncio.create_task(self._read(on_message)), asyncio.create_task(self._write())]
        if not self._is_pair:
            tasks.append(asyncio.create_task(self._watch()))
        for task in tasks:
            task.add_done_callback(self._on_task_done)
        try:
            return await asyncio.shield(self._ended)
        finally:
            self.drop("we left")
            for task in tasks:
                task.cancel()
            await self._connection.close()

    def drop(self, reason: str) -> None:
        """Close without a goodbye, so that the other side may open another link."""
        if not self._ended.done():
            self._ended.set_result(reason)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, LinkError):
            task.get_loop().call_exception_handler({"message": f"The link to {self.peer} failed", "exception": error})
        self.drop(LEFT if self.peer_left else str(error or "its connection closed"))

    async def _read(self, on_message: Callable[[memoryview], None]) -> None:
        while not self.peer_left:
            packet = await self._connection.read()
            now = time.monotonic()
            self._silence.reset(now)
            for message in self._packer.unpack(packet, now):
                on_message(message)
            self._wake_writer.set()  # to acknowledge, or to use a window that has opened

    async def _write(self) -> None:
        # After a failed write, the reader gets a moment to deliver what has already arrived.
        with contextlib.suppress(LinkError):
            while self._packer.has_control or not self._leaving:
                self._wake_writer.clear()
                packet = self._packer.next_packet(time.monotonic(), heartbeat=self._heartbeat_due)
                self._heartbeat_due = False
                if packet is not None:
                    await self._connection.write(packet)
                elif self._packer.window.is_held and self.bulk_backlog:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._wake_writer.wait(), TRICKLE_SECONDS / 4)
                else:
                    await self._wake_writer.wait()
            await self._connection.write(self._packer.goodbye())
        await asyncio.sleep(GOODBYE_SECONDS)

    async def _watch(self) -> None:
        beats = itertools.cycle(range(round(self._beat_seconds / HEARTBEAT_SECONDS)))
        while not self._silence.is_too_long(time.monotonic()):
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if next(beats) == 0:
                self._heartbeat_due = True
                self._wake_writer.set()
        self._fell_silent = True
        raise LinkError(f"it was silent for {SILENCE_SECONDS:.0f} s")
