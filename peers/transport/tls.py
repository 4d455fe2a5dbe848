"""A TCP socket under the standard library's TLS, as a path. Each end trusts only one certificate."""

import asyncio
import collections
import contextlib
import datetime
import os
import select
import socket
import ssl
import struct
import sys
import tempfile
from collections.abc import Iterator

import numpy as np
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from peers.errors import LinkError
from peers.timeouts import KEEPALIVE_SECONDS
from peers.transport import forks
from peers.transport.bundle import LEAST_SEGMENT, MAX_FRAME
from peers.transport.packets import Buffer
from peers.transport.paths import Flow, Path, PathListener

RECORD = 16 << 10
SLICE = 256 << 10  # for each system call. asyncio's own TLS holds that much for every connection, idle or not.
SLICES_A_TURN = 4  # so that other sockets get theirs

_LENGTH = struct.Struct("!I")
_TCP_INFO = struct.Struct("=24xI40xI8xI16xI40xII")  # unacked, rtt, snd_cwnd, total_retrans, notsent_bytes, min_rtt


class Certificate:
    """A new key that signs itself, and is valid whatever the other side's clock says."""

    def __init__(self) -> None:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, os.urandom(8).hex())])
        signed = (
            x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
            .not_valid_before(datetime.datetime(1970, 1, 1))
            .not_valid_after(datetime.datetime(9999, 1, 1))
            .sign(key, hashes.SHA256())
        )
        self.public = signed.public_bytes(serialization.Encoding.DER)
        self._password = os.urandom(32).hex().encode()  # because `ssl` reads keys only from files
        pem, locked = serialization.Encoding.PEM, serialization.BestAvailableEncryption(self._password)
        self._stored = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, locked) + signed.public_bytes(pem)

    def load_into(self, context: ssl.SSLContext) -> None:
        with tempfile.NamedTemporaryFile(prefix="peermean-tls-", buffering=0) as file:
            file.write(self._stored)
            context.load_cert_chain(file.name, password=self._password)


def context_for(*, is_server: bool, own: Certificate | None = None, trusted: bytes | None = None) -> ssl.SSLContext:
    """A server that is given nobody to trust accepts any client."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    if is_server:
        context.num_tickets = 0
    if own:
        own.load_into(context)
    if trusted is not None:
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(cadata=trusted)
        except (ssl.SSLError, ValueError) as error:
            raise LinkError("its certificate is malformed") from error
    return context


def tcp_socket(host: str) -> socket.socket:
    """Return one that does not block, of the family that this address has."""
    made = forks.owned(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
    made.setblocking(False)
    return made


@contextlib.contextmanager
def closed_on_failure(resource: socket.socket | Path) -> Iterator[None]:
    try:
        yield
    except BaseException:
        resource.close()
        raise


class TlsSocket(Path):
    """It owns the socket. Until `start`, its coroutines carry a greeting, and raise OSError."""

    def __init__(self, connected: socket.socket, context: ssl.SSLContext) -> None:
        self._socket = connected
        self._loop = asyncio.get_running_loop()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, context.protocol is ssl.PROTOCOL_TLS_SERVER)
        self._plain: collections.deque[memoryview] = collections.deque()
        self._encrypted = memoryview(b"")
        self._length = memoryview(bytearray(_LENGTH.size))
        self._frame = self._unfilled = self._length
        self._is_started = self._was_stripe = False

    async def shake_hands(self) -> None:
        self._tune()
        while True:
            try:
                self._tls.do_handshake()
                return await self.say(b"")
            except ssl.SSLWantReadError:
                await self.say(b"")
                await self._receive_more()

    async def say(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
        await self._loop.sock_sendall(self._socket, self._outgoing.read())

    async def hear(self, count: int) -> bytes:
        """Return at most so many bytes of the next record."""
        while True:
            try:
                return self._tls.read(count)
            except ssl.SSLWantReadError:
                await self._receive_more()

    def start(self, listener: PathListener) -> None:
        super().start(listener)
        self._is_started = True
        self._loop.add_reader(self._socket.fileno(), self._on_readable)
        self._loop.call_soon(self._on_readable)  # frames may have come with the greeting

    def send(self, header: bytes, body: Buffer) -> None:
        head = _LENGTH.pack(len(header) + len(body)) + header
        self._plain += map(memoryview, [head + body] if len(body) < RECORD else [head, body])
        if self.is_ready and not self._flush():
            self.is_ready = False
            self._loop.add_writer(self._socket.fileno(), self._on_writable)

    def flow(self) -> Flow | None:
        if sys.platform != "linux":
            return None
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        unacknowledged, round_trip, window, lost, unsent, least = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
        return Flow(round_trip / 1e6, least / 1e6, unsent > 0 and 4 * unacknowledged >= 3 * window, lost > 0)

    def close(self) -> None:
        if self._is_started:
            self._is_started = self.is_ready = False
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
        self._socket.close()

    def _tune(self) -> None:
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # so that routers remember an idle one
        self._set_if_known("TCP_KEEPIDLE", KEEPALIVE_SECONDS)
        self._set_if_known("TCP_KEEPINTVL", 2)

    def _set_if_known(self, option: str, value: int) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    async def _receive_more(self) -> None:
        if not (data := await self._loop.sock_recv(self._socket, 4096)):
            raise LinkError("its connection closed")
        self._incoming.write(data)

    def _flush(self) -> bool:
        """Return whether all has gone, and more could follow."""
        if self.is_stripe != self._was_stripe:
            self._was_stripe = self.is_stripe
            self._set_if_known("TCP_NOTSENT_LOWAT", 2 * LEAST_SEGMENT * self.is_stripe)
        try:
            while self._encrypted or self._plain:
                self._encrypted = self._encrypted or self._encrypt()
                self._encrypted = self._encrypted[self._socket.send(self._encrypted) :]
        except BlockingIOError:
            return False
        except OSError:  # the reader finds that out too, after what has already arrived
            self._plain.clear()
        self._encrypted = memoryview(b"")
        if not self.is_stripe:
            return True
        poll = select.poll()
        poll.register(self._socket, select.POLLOUT)
        return bool(poll.poll(0))

    def _encrypt(self) -> memoryview:
        while self._plain and self._outgoing.pending < RECORD:
            data = self._plain.popleft()
            self._tls.write(data[:SLICE])
            if len(data) > SLICE:
                self._plain.appendleft(data[SLICE:])
        return memoryview(self._outgoing.read())

    def _on_writable(self) -> None:
        if self._flush():
            self.is_ready = True
            self._loop.remove_writer(self._socket.fileno())
            self.listener.on_ready()

    def _on_readable(self) -> None:
        try:
            for _ in range(SLICES_A_TURN if self._is_started else 0):
                try:
                    data = self._socket.recv(SLICE)
                except BlockingIOError:
                    return self._decrypt()
                self._incoming.write(data)
                self._decrypt()
                if not data:
                    raise LinkError("its connection closed")
                if len(data) < SLICE or not self._is_started:
                    return
        except OSError:
            self.listener.on_closed(self)

    def _decrypt(self) -> None:
        read = self._tls.read
        while self._is_started:
            unfilled = self._unfilled
            try:
                while unfilled:
                    count: int = read(len(unfilled), unfilled)  # type: ignore[assignment]
                    if not count:
                        raise LinkError("its connection closed")
                    unfilled = unfilled[count:]
            except ssl.SSLWantReadError:
                self._unfilled = unfilled
                return
            self._on_filled()

    def _on_filled(self) -> None:
        frame = self._frame
        if frame is not self._length:
            self._frame = self._unfilled = self._length
            return self.listener.on_frame(self, frame)
        if (length := _LENGTH.unpack(frame)[0]) > MAX_FRAME:
            raise LinkError(f"it sent a frame of {length} bytes, over the limit of {MAX_FRAME}")
        self._frame = self._unfilled = np.empty(length, np.uint8).data  # a bytearray would be zeroed first
