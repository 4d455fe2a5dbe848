"""A limit on the traffic of a peer's links and its DHT node together, each way."""

import asyncio
import time

from peers.timeouts import BURST_SECONDS, SMALL_PACKET_DEBT_SECONDS, STRANGERS_DEBT_SECONDS
from peers.transport.link import RELAY, Connection
from peers.transport.packets import Buffer

PAYLOAD_SHARE = 0.97  # of the bytes on the wire. The rest are the headers of frames, TLS and TCP.
SMALL_PACKET = 256  # a heartbeat or an acknowledgement
STRANGERS_SHARE = 0.1  # for the DHT's callers, who could otherwise crowd out the links


class _Lane:
    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._busy_until = 0.0

    async def carry(self, nbytes: int) -> None:
        now = time.monotonic()
        self._busy_until = max(now - BURST_SECONDS, self._busy_until) + nbytes / self._rate
        wait = self._busy_until - now - SMALL_PACKET_DEBT_SECONDS * (nbytes <= SMALL_PACKET)
        if wait > 0:
            await asyncio.sleep(wait)


class Cap:
    """A packet that is read late is acknowledged late, so the sender's window holds a download back."""

    def __init__(self, bytes_per_second: float) -> None:
        self.rate = bytes_per_second * PAYLOAD_SHARE
        self.up = _Lane(self.rate)
        self.down = _Lane(self.rate)
        self._strangers_until = 0.0

    def admits_stranger(self, nbytes: int) -> bool:
        now = time.monotonic()
        if self._strangers_until > now + STRANGERS_DEBT_SECONDS:
            return False
        self._strangers_until = max(now, self._strangers_until) + nbytes / (STRANGERS_SHARE * self.rate)
        return True


class Capped:
    """What goes through a relay counts on the link to that relay."""

    def __init__(self, inner: Connection, cap: Cap) -> None:
        self._inner = inner
        self._cap = cap

    @property
    def route(self) -> str:
        return self._inner.route

    @property
    def stripes(self) -> int:
        return self._inner.stripes

    async def read(self) -> Buffer:
        packet = await self._inner.read()
        if self.route != RELAY:
            await self._cap.down.carry(len(packet))
        return packet

    async def write(self, packet: bytes) -> None:
        if self.route != RELAY:
            await self._cap.up.carry(len(packet))
        await self._inner.write(packet)

    async def close(self) -> None:
        await self._inner.close()
