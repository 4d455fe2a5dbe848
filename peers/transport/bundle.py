"""One connection over several paths, which may come and go.

Packets are cut into numbered segments, each of which takes the first path that has room. A segment is kept until the
other end has read it, and is sent again if its path ends. So a path's end loses nothing.
"""

import asyncio
import collections
import math
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass

from peers.errors import LinkError
from peers.limits import MAX_PACKET, MAX_STRIPES, MAX_UNREAD
from peers.timeouts import ECHO_SECONDS, FLOW_SECONDS, PATH_SILENCE_SECONDS
from peers.transport.link import RELAY, TLS
from peers.transport.packets import Buffer
from peers.transport.paths import Path
from peers.transport.striping import Striping

LEAST_SEGMENT = 8 << 10  # what waits on a slow stripe holds up all that follows it
BYTES_PER_SEGMENT = 256  # so that empty ones count too

# A kind, the segment's number, the segments that we have read, those that came on this path, and the stripes we need.
_HEADER = struct.Struct("!BQQHB")
_ECHO, _PART, _LAST = range(3)

MAX_FRAME = MAX_PACKET + _HEADER.size


@dataclass(slots=True)
class _Segment:
    number: int
    kind: int
    body: memoryview
    path: Path | None = None

    @property
    def cost(self) -> int:
        return len(self.body) + BYTES_PER_SEGMENT


@dataclass(slots=True)
class _Counts:
    """Of one path's segments, as 16 bits hold them."""

    sent: int = 0
    confirmed: int = 0
    received: int = 0
    echoed: int = 0
    silent_since: float = 0.0


class Bundle:
    """A `Connection`. It uses its tunnel only while it has no other path, and it ends when it has neither.

    :ivar on_change: is called when a path has come or gone, or `wanted` has changed.
    """

    def __init__(self, tunnel: Path | None = None) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.is_closed = False
        self._problem = "its connection closed"
        self._tunnel = tunnel
        self._paths: dict[Path, _Counts] = {}
        self._striping = Striping()
        self._wanted_there = 1
        self._sampled = -math.inf
        self._unsent: collections.deque[_Segment] = collections.deque()
        self._unread: collections.deque[_Segment] = collections.deque()  # by the other end
        self._written = self._unread_bytes = self._delivered_bytes = 0
        self._arrived: dict[int, _Segment] = {}
        self._read = self._arrived_bytes = self._unreported_bytes = 0
        self._has_room = asyncio.Event()
        self._has_arrivals = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        if tunnel:
            tunnel.start(self)

    @property
    def route(self) -> str:
        return RELAY if self._tunnel and not self._paths else TLS

    @property
    def stripes(self) -> int:
        return len(self._paths)

    @property
    def wanted(self) -> int:
        """The stripes that the needier direction calls for."""
        return max(self._striping.wanted, self._wanted_there)

    def add(self, path: Path) -> None:
        if self.is_closed or self.stripes >= MAX_STRIPES:
            return path.close()
        self._paths[path] = _Counts()
        path.start(self)
        self._on_paths_changed()

    def narrow_to(self, stripes: int) -> None:
        while self.stripes > stripes:
            self.on_closed(next(reversed(self._paths)))

    async def write(self, packet: bytes) -> None:
        self._check_open()
        size = MAX_PACKET if self.stripes < 2 else max(LEAST_SEGMENT, len(packet) // (2 * self.stripes))
        for start in range(0, max(1, len(packet)), size):
            kind = _PART if start + size < len(packet) else _LAST
            segment = _Segment(self._written, kind, memoryview(packet)[start : start + size])
            self._written += 1
            self._unread_bytes += segment.cost
            self._unread.append(segment)
            self._unsent.append(segment)
        if len(packet) >= LEAST_SEGMENT:
            self._sample_flows()
        self.on_ready()
        while self._unsent or self._unread_bytes > MAX_UNREAD - 2 * MAX_PACKET:
            self._check_open()
            self._has_room.clear()
            await self._has_room.wait()

    async def read(self) -> Buffer:
        parts: list[memoryview] = []
        cost = 0
        while cost <= 2 * MAX_PACKET:
            while (segment := self._arrived.pop(self._read, None)) is None:
                self._check_open()
                self._has_arrivals.clear()
                await self._has_arrivals.wait()
            self._on_read(segment)
            parts.append(segment.body)
            cost += segment.cost
            if segment.kind == _LAST and sum(map(len, parts)) <= MAX_PACKET:
                return parts[0] if len(parts) == 1 else b"".join(parts)
        raise LinkError(f"it sent a packet of more than {MAX_PACKET} bytes")

    async def close(self) -> None:
        self._end()

    # What the paths call

    def on_frame(self, path: Path, frame: memoryview) -> None:
        if len(frame) < _HEADER.size:
            return self._end("it sent a malformed frame")
        kind, number, read, received, wanted = _HEADER.unpack_from(frame)
        if counts := self._paths.get(path):
            counts.confirmed, counts.silent_since = received, time.monotonic()
            counts.received = (counts.received + (kind != _ECHO)) & 0xFFFF
            self._set_timer()
        while self._unread and self._unread[0].number < read:
            cost = self._unread.popleft().cost
            self._unread_bytes -= cost
            self._delivered_bytes += cost
            self._has_room.set()
        if kind != _ECHO and number >= self._read and number not in self._arrived:
            segment = self._arrived[number] = _Segment(number, kind, frame[_HEADER.size :])
            self._arrived_bytes += segment.cost
            if self._arrived_bytes > MAX_UNREAD:
                return self._end(f"it sent more than {MAX_UNREAD} bytes ahead of what was read")
            self._has_arrivals.set()
            if number == self._read and self._wanted_there != (wanted := min(wanted, MAX_STRIPES)):
                self._wanted_there = wanted
                self.on_change()

    def on_ready(self) -> None:
        for path in self._usable():
            while self._unsent and path.is_ready:
                segment = self._unsent.popleft()
                segment.path = path
                self._send(path, segment.kind, segment.number, segment.body)
        if not self._unsent:
            self._has_room.set()

    def on_closed(self, path: Path) -> None:
        if self._paths.pop(path, None) is None:
            return
        path.close()
        if not self._usable():
            return self._end()
        self._unsent = collections.deque(each for each in self._unread if each.path in (path, None))
        for segment in self._unsent:
            segment.path = None
        self._on_paths_changed()

    def _usable(self) -> list[Path]:
        return list(self._paths) or ([self._tunnel] if self._tunnel and not self.is_closed else [])

    def _on_paths_changed(self) -> None:
        for path in self._paths:
            path.is_stripe = self.stripes > 1
        self._set_timer()
        self.on_ready()
        self.on_change()

    def _send(self, path: Path, kind: int, number: int = 0, body: Buffer = b"") -> None:
        counts = self._paths.get(path) or _Counts()
        if kind != _ECHO:
            if counts.sent == counts.confirmed:
                counts.silent_since = time.monotonic()
            counts.sent = (counts.sent + 1) & 0xFFFF
            self._set_timer()
        counts.echoed = counts.received
        self._unreported_bytes = 0
        path.send(_HEADER.pack(kind, number, self._read, counts.received, self._striping.wanted), body)

    def _on_read(self, segment: _Segment) -> None:
        self._read += 1
        self._arrived_bytes -= segment.cost
        self._unreported_bytes += segment.cost
        if self._unreported_bytes > MAX_UNREAD // 4 and (paths := self._usable()):
            self._send(paths[0], _ECHO)

    def _sample_flows(self) -> None:
        if not self._paths or (now := time.monotonic()) < self._sampled + FLOW_SECONDS:
            return
        self._sampled, before = now, self._striping.wanted
        if flows := [flow for path in self._paths if (flow := path.flow())]:
            self._striping.on_sample(flows, self._delivered_bytes, now)
        if self._striping.wanted != before:
            self.on_change()

    @property
    def _has_another_way(self) -> bool:
        """Otherwise the link's own heartbeats watch the only path."""
        return self.stripes + bool(self._tunnel) > 1

    def _set_timer(self) -> None:
        if self._timer is None and self._has_another_way:
            self._timer = asyncio.get_running_loop().call_later(ECHO_SECONDS, self._watch_paths)

    def _watch_paths(self) -> None:
        """A router that has forgotten a connection drops its packets in silence."""
        self._timer = None
        for path, counts in list(self._paths.items()):
            if counts.echoed != counts.received and path.is_ready:
                self._send(path, _ECHO)
            if counts.sent != counts.confirmed or counts.echoed != counts.received:
                self._set_timer()
            is_silent = (
                counts.sent != counts.confirmed and time.monotonic() - counts.silent_since > PATH_SILENCE_SECONDS
            )
            if is_silent and self._has_another_way:
                self.on_closed(path)

    def _check_open(self) -> None:
        if self.is_closed:
            raise LinkError(self._problem)

    def _end(self, problem: str = "") -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self._problem = problem or self._problem
        for path in self._paths:
            path.close()
        self._paths.clear()
        self._has_room.set()
        self._has_arrivals.set()
        self.on_change()
