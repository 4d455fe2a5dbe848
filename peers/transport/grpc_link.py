"""Direct gRPC connections under TLS.

libp2p authenticates the peer id, and over it the listener hands out a `DirectOffer`. The dialer trusts only the
certificate in it, and proves who it is with the single-use token.
"""

import asyncio
import contextlib
import datetime
import functools
import os
from collections.abc import Iterator
from typing import Any

import grpc
import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from peers.errors import LinkError, NodeError
from peers.limits import MAX_CONNECTIONS, MAX_PACKET
from peers.timeouts import CONNECT_SECONDS
from peers.transport import forks
from peers.transport.guest import disable_grpc_fork_handlers
from peers.transport.link import Connection
from peers.transport.network import DirectOffer
from peers.transport.packets import MAX_WINDOW

_SERVICE = "peermean.Link"
_METHOD = "Open"
_TLS_NAME = "peermean.invalid"
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_PACKET),
    ("grpc.enable_retries", 0),
    # Our own window paces the link. gRPC's would start small and take many round trips to grow.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", MAX_WINDOW),
]
_BROKEN = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


def obstacle() -> str:
    """Return why this process cannot use gRPC, or an empty string."""
    if not disable_grpc_fork_handlers():
        return (
            "gRPC's fork support is on, and it crashes DataLoader workers. "
            "Set GRPC_ENABLE_FORK_SUPPORT=0, or import peers before anything uses gRPC."
        )
    if _first_user() != os.getpid():
        return "gRPC hangs in a process forked from one that has a node. Start processes with the spawn method."
    return ""


_first_user = functools.cache(os.getpid)


class GrpcConnection:
    """Either end of one bidirectional call."""

    route = "grpc"

    def __init__(self, call: Any, channel: Any = None) -> None:
        self.closed = asyncio.Event()
        self._call = call
        self._channel = channel
        # gRPC fails a write that overlaps another, and the dialer can act on our greeting before we see it finish.
        self._writing = asyncio.Lock()

    async def read(self) -> bytes:
        try:
            packet = await self._call.read()
        except _BROKEN as error:
            raise LinkError("its connection closed") from error
        if not isinstance(packet, bytes):
            raise LinkError("its connection closed")
        return packet

    async def write(self, packet: bytes) -> None:
        try:
            async with self._writing:
                await self._call.write(packet)
        except _BROKEN as error:
            raise LinkError("its connection closed") from error

    async def close(self) -> None:
        self.closed.set()
        forks.release(self)
        if self._channel is not None:
            self._call.cancel()
            await self._channel.close()


class GrpcRoute:
    """A node's `DirectRoute`. Its server admits only calls that carry a token from `offer`."""

    def __init__(self) -> None:
        self.listener: DirectOffer | None = None
        self._server: Any = None
        self._offered: dict[bytes, asyncio.Future[Connection]] = {}

    async def listen(self, hosts: list[str], wanted_port: int) -> None:
        if not hosts:
            return
        key, certificate = _self_signed()
        credentials = grpc.ssl_server_credentials([(key, certificate)])
        handler = grpc.stream_stream_rpc_method_handler(self._serve)
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(_SERVICE, {_METHOD: handler})],
            options=[*_OPTIONS, ("grpc.so_reuseport", 0)],
            maximum_concurrent_rpcs=MAX_CONNECTIONS,
        )
        port = 0
        for host in hosts:
            with contextlib.suppress(RuntimeError):  # peers that reach us at this host fall back to libp2p
                port = server.add_secure_port(_target(host, port or wanted_port), credentials)
        if wanted_port and not port:
            raise NodeError(f"Cannot listen on the gRPC port {wanted_port}. It is in use or reserved: choose another.")
        self._server = server
        await server.start()
        if port:
            self.listener = DirectOffer(port, certificate)
            forks.claim(self, port)

    async def stop(self) -> None:
        forks.release(self)
        if self._server is not None:
            await self._server.stop(grace=0.2)

    @contextlib.contextmanager
    def offer(self) -> Iterator[tuple[DirectOffer | None, asyncio.Future[Connection]]]:
        token = os.urandom(32)
        taken = self._offered[token] = asyncio.get_running_loop().create_future()
        try:
            yield self.listener and msgspec.structs.replace(self.listener, token=token), taken
        finally:
            self._offered.pop(token, None)

    async def dial(self, host: str, offer: DirectOffer) -> Connection:
        channel = _channel(host, offer)
        call = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")(metadata=[("token-bin", offer.token)])
        connection = GrpcConnection(call, channel)
        forks.claim(connection, (host, offer.port))
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await connection.read()
        except BaseException:
            await connection.close()
            raise
        return connection

    async def is_listening(self, host: str, listener: DirectOffer) -> bool:
        async with _channel(host, listener) as channel:
            call = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")(timeout=CONNECT_SECONDS)
            return bool(await call.code() == grpc.StatusCode.UNAUTHENTICATED)

    async def _serve(self, _requests: object, context: Any) -> None:
        taken = self._offered.pop(dict(context.invocation_metadata()).get("token-bin", b""), None)
        if taken is None or taken.done():
            context.set_code(grpc.StatusCode.UNAUTHENTICATED)
            return
        connection = GrpcConnection(context)
        taken.set_result(connection)
        with contextlib.suppress(LinkError):
            await connection.write(b"")
            await connection.closed.wait()


def _channel(host: str, offer: DirectOffer) -> Any:
    options = [
        *_OPTIONS,
        ("grpc.ssl_target_name_override", _TLS_NAME),
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),  # a shared connection would outlive a link that found it dead
    ]
    target = f"{'ipv6' if ':' in host else 'ipv4'}:{_target(host, offer.port)}"  # the scheme rules out DNS
    return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(offer.certificate), options)


def _target(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _self_signed() -> tuple[bytes, bytes]:
    """Return a new key and its certificate, valid whatever the other side's clock says."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, _TLS_NAME)])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime.datetime(1970, 1, 1))
        .not_valid_after(datetime.datetime(9999, 1, 1))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(_TLS_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private, certificate.public_bytes(pem)
