"""How a link packs messages into packets, and how fast. No I/O and no clock.

A packet is a run of records: a kind, a length and a body. Messages travel in two lanes. Control messages overtake
bulk ones, and bulk ones are paced, so that a slow link has short queues and still delivers something every second.
"""

import collections
import enum
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from peers.errors import LinkError
from peers.limits import MAX_BACKLOG_BYTES, MAX_MESSAGE, MAX_PACKET, MAX_RECORDS
from peers.timeouts import IDLE_SECONDS, PACKET_SECONDS, QUEUE_SECONDS, TRICKLE_SECONDS

Buffer = bytes | bytearray | memoryview

BYTES_PER_MESSAGE = 2048  # of control messages that wait for a peer to read

MIN_WINDOW = 32 << 10
FIRST_WINDOW = 64 << 10
MAX_WINDOW = 8 << 20
HURRIED_WINDOW = 2 << 20  # 40 times what a full uplink holds ahead of its acknowledgements
ACK_BYTES = 8 << 10
TRICKLE_BYTES = 512
SMALLEST_PACKET = 17 << 10  # that a window allows: a chunk of 64 KiB and its headers make four

_HEADER = struct.Struct("!BI")
_COUNT = struct.Struct("!Q")


class Record(enum.IntEnum):
    CONTROL = 0
    BULK = 1
    CONTROL_PART = 2  # more of the same message follows
    BULK_PART = 3
    ACK = 4  # the bulk bytes received so far
    GOODBYE = 5


@dataclass
class _Outgoing:
    parts: collections.deque[memoryview]
    remaining: int
    tag: object
    begun: bool = False

    def take(self, count: int) -> list[memoryview]:
        self.remaining -= count
        self.begun = True
        taken = []
        while count:
            part = self.parts.popleft()
            if len(part) > count:
                self.parts.appendleft(part[count:])
                part = part[:count]
            taken.append(part)
            count -= len(part)
        return taken


class Window:
    """How many bulk bytes may be unacknowledged. It follows the delay that they cause."""

    def __init__(self) -> None:
        self.size = FIRST_WINDOW
        self.is_held = False
        self._sent = self.acknowledged = 0
        self._packets: collections.deque[tuple[int, float]] = collections.deque()
        self._least_delay = float("inf")
        self._last_active = float("-inf")
        self._ceiling = MAX_WINDOW
        self._is_hurried = False
        self._smallest_packet = SMALLEST_PACKET
        self._largest_packet = MAX_PACKET

    @property
    def packet_bytes(self) -> int:
        return min(self._largest_packet, max(self._smallest_packet, self.size // 4))

    @property
    def round_trip(self) -> float:
        return 0.0 if self._least_delay == float("inf") else self._least_delay

    def expect(self, rate: float | None, slack: float, now: float) -> None:
        """Keep only enough in flight for `rate` bytes a second, with `slack` seconds of queue. None lifts that.

        Links that share a bottleneck then share it evenly. With long queues TCP starves some, and those finish alone.
        """
        self._ceiling = MAX_WINDOW
        self._is_hurried = False
        self._smallest_packet = SMALLEST_PACKET
        self._largest_packet = MAX_PACKET
        if rate is not None and self._least_delay < float("inf"):
            slack = max(slack, 2 * PACKET_SECONDS)
            self.size = self._ceiling = int(max(MIN_WINDOW, min(MAX_WINDOW, rate * max(3 * self._least_delay, slack))))
            self._smallest_packet, self._largest_packet = (
                int(max(SMALLEST_PACKET, min(MAX_PACKET, rate * seconds)))
                for seconds in (PACKET_SECONDS, max(self._least_delay / 16, slack / 2))
            )
            self._last_active = now

    def hurry(self) -> None:
        """Until the next `expect`, late acknowledgements say only that the other side's uplink is full."""
        self._is_hurried = True

    def is_open(self, now: float) -> bool:
        if self.is_held and now < self._last_active + TRICKLE_SECONDS:
            return False
        in_flight = self._sent - self.acknowledged
        if in_flight < ACK_BYTES and now - self._last_active > IDLE_SECONDS:
            self.size = min(self.size, FIRST_WINDOW)
        return in_flight < max(self.size, HURRIED_WINDOW if self._is_hurried else 0)

    def on_sent(self, count: int, now: float) -> None:
        self._sent += count
        self._packets.append((self._sent, now))
        self._last_active = now

    def on_acknowledged(self, total: int, now: float) -> None:
        if total > self._sent:
            raise LinkError("it acknowledged bytes that were never sent")
        sent_at = None
        while self._packets and self._packets[0][0] <= total:
            _, sent_at = self._packets.popleft()
        if sent_at is None:
            return
        was_filled = 2 * (self._sent - self.acknowledged) >= self.size
        count = total - self.acknowledged
        self.acknowledged = total
        if count < ACK_BYTES:
            return  # the other side had no reason to hurry with this one
        self._last_active = now
        self._least_delay = min(self._least_delay, now - sent_at)
        queueing = now - sent_at - self._least_delay
        if queueing < QUEUE_SECONDS and was_filled:
            self.size = min(self._ceiling, self.size + count)
        elif queueing > 2 * QUEUE_SECONDS:
            self.size = max(MIN_WINDOW, self.size - count // 2)


class Packer:
    """Both directions of one link: messages in, packets out, and the reverse."""

    def __init__(self) -> None:
        self.said_goodbye = False
        self.window = Window()
        self._control: collections.deque[_Outgoing] = collections.deque()
        self._bulk: collections.deque[_Outgoing] = collections.deque()
        self._partial = {Record.CONTROL: bytearray(), Record.BULK: bytearray()}
        self._received = self._reported = self._control_bytes = self._bulk_bytes = 0

    @property
    def has_control(self) -> bool:
        return bool(self._control)

    @property
    def traffic(self) -> tuple[int, int]:
        """The bulk bytes that the other side has acknowledged, and those received from it."""
        return self.window.acknowledged, self._received

    @property
    def bulk_backlog(self) -> int:
        return self._bulk_bytes + BYTES_PER_MESSAGE * len(self._bulk)

    @property
    def is_backed_up(self) -> bool:
        return self._control_bytes + BYTES_PER_MESSAGE * len(self._control) > MAX_BACKLOG_BYTES

    def enqueue(self, parts: Sequence[Buffer], bulk_tag: object = None) -> None:
        """Queue the message made of `parts`, without copying them. A tag puts it in the bulk lane."""
        views = collections.deque(memoryview(part) for part in parts)
        message = _Outgoing(views, sum(map(len, views)), bulk_tag)
        if message.remaining > MAX_MESSAGE:
            raise ValueError(f"A message of {message.remaining} bytes is over the limit of {MAX_MESSAGE}")
        if bulk_tag is None:
            self._control.append(message)
            self._control_bytes += message.remaining
        else:
            self._bulk.append(message)
            self._bulk_bytes += message.remaining

    def discard(self, bulk_tag: object) -> None:
        """Drop the bulk messages with this tag that have not begun to leave."""
        self._bulk = collections.deque(message for message in self._bulk if message.begun or message.tag != bulk_tag)
        self._bulk_bytes = sum(message.remaining for message in self._bulk)

    def next_packet(self, now: float, *, heartbeat: bool = False) -> bytes | None:
        """Return the next packet, or None if nothing needs to or may be sent."""
        may_send_bulk = self.window.is_open(now)
        room = min(MAX_PACKET - MAX_RECORDS * _HEADER.size - _COUNT.size, self.window.packet_bytes)
        pieces: list[Buffer] = []
        control_bytes = self._fill(pieces, self._control, Record.CONTROL, Record.CONTROL_PART, room)
        room = min(room - control_bytes, TRICKLE_BYTES if self.window.is_held else room)
        self._control_bytes -= control_bytes
        if may_send_bulk and (count := self._fill(pieces, self._bulk, Record.BULK, Record.BULK_PART, room)):
            self.window.on_sent(count, now)
            self._bulk_bytes -= count
        unreported = self._received - self._reported
        if heartbeat or unreported >= ACK_BYTES or (pieces and unreported):
            pieces += [_HEADER.pack(Record.ACK, _COUNT.size), _COUNT.pack(self._received)]
            self._reported = self._received
        return b"".join(pieces) if pieces else None

    @staticmethod
    def goodbye() -> bytes:
        return _HEADER.pack(Record.GOODBYE, 0)

    def unpack(self, packet: Buffer, now: float) -> list[memoryview]:
        """Return the messages that `packet` completes. Raises LinkError if it is malformed."""
        rest = memoryview(packet)
        messages = []
        for _ in range(MAX_RECORDS):
            if len(rest) < _HEADER.size:
                break
            kind, length = _HEADER.unpack_from(rest)
            body = rest[_HEADER.size : _HEADER.size + length]
            rest = rest[_HEADER.size + length :]
            if len(body) != length:
                raise LinkError("it sent a truncated record")
            if (message := self._read_record(kind, body, now)) is not None:
                messages.append(message)
        if rest:
            raise LinkError("it sent a malformed packet")
        return messages

    def _read_record(self, kind: int, body: memoryview, now: float) -> memoryview | None:
        if kind == Record.ACK and len(body) == _COUNT.size:
            self.window.on_acknowledged(_COUNT.unpack(body)[0], now)
        elif kind == Record.GOODBYE:
            self.said_goodbye = True
        elif kind in (Record.CONTROL, Record.CONTROL_PART):
            return self._assemble(Record.CONTROL, body, complete=kind == Record.CONTROL)
        elif kind in (Record.BULK, Record.BULK_PART):
            self._received += len(body)
            return self._assemble(Record.BULK, body, complete=kind == Record.BULK)
        else:
            raise LinkError("it sent a record of an unknown kind")
        return None

    def _assemble(self, lane: Record, body: memoryview, *, complete: bool) -> memoryview | None:
        partial = self._partial[lane]
        if complete and not partial:
            return body
        if len(partial) + len(body) > MAX_MESSAGE:
            raise LinkError(f"it sent a message of more than {MAX_MESSAGE} bytes")
        partial += body
        if not complete:
            return None
        self._partial[lane] = bytearray()
        return memoryview(partial)

    @staticmethod
    def _fill(pieces: list[Buffer], lane: collections.deque[_Outgoing], whole: Record, part: Record, room: int) -> int:
        """Move up to `room` bytes from `lane` to `pieces`, and return how many."""
        used = 0
        for _ in range(MAX_RECORDS // 2 - 1):
            # Only a packet's first message is split, because the other side must copy a split one.
            if not lane or used == room or (pieces and lane[0].remaining > room - used):
                break
            count = min(lane[0].remaining, room - used)
            complete = count == lane[0].remaining
            pieces += [_HEADER.pack(whole if complete else part, count), *lane[0].take(count)]
            used += count
            if complete:
                lane.popleft()
        return used
