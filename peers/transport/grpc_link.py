"""Direct gRPC connections under TLS.

libp2p authenticates the peer id, and over it the listener hands out an `Invitation`. The dialer trusts only the
certificate in it, and proves who it is with the single-use token.
"""

import asyncio
import contextlib
import datetime
import functools
import os
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from peers.errors import LinkError, NodeError
from peers.limits import MAX_OPEN_CALLS, MAX_PACKET
from peers.timeouts import CONNECT_SECONDS
from peers.transport import forks
from peers.transport.guest import disable_grpc_fork_handlers
from peers.transport.packets import MAX_WINDOW

disable_grpc_fork_handlers()

import grpc  # noqa: E402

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


class Invitation(msgspec.Struct, frozen=True):
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    certificate: Annotated[bytes, msgspec.Meta(max_length=2048)]
    token: Annotated[bytes, msgspec.Meta(max_length=64)] = b""


class GrpcTransport:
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


class Listener:
    """A node's gRPC server. It admits only calls that carry a token from `invite`."""

    def __init__(self, hosts: list[str], wanted_port: int = 0) -> None:
        key, certificate = _self_signed()
        credentials = grpc.ssl_server_credentials([(key, certificate)])
        handler = grpc.stream_stream_rpc_method_handler(self._serve)
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(_SERVICE, {_METHOD: handler})],
            options=[*_OPTIONS, ("grpc.so_reuseport", 0)],
            maximum_concurrent_rpcs=MAX_OPEN_CALLS,
        )
        port = 0
        for host in hosts:
            with contextlib.suppress(RuntimeError):  # peers that reach us at this host fall back to libp2p
                port = self._server.add_secure_port(_target(host, port or wanted_port), credentials)
        if wanted_port and not port:
            raise NodeError(f"Cannot listen on the gRPC port {wanted_port}. It is in use or reserved: choose another.")
        self.profile = Invitation(port, certificate) if port else None
        self._invited: dict[bytes, asyncio.Future[GrpcTransport]] = {}

    async def start(self) -> None:
        await self._server.start()
        if self.profile:
            forks.claim(self, self.profile.port)

    async def stop(self) -> None:
        forks.release(self)
        await self._server.stop(grace=0.2)

    @contextlib.contextmanager
    def invite(self) -> Iterator[tuple[Invitation | None, asyncio.Future[GrpcTransport]]]:
        """Yield an invitation that holds for the length of the block, and the future call of its guest."""
        token = os.urandom(32)
        guest = self._invited[token] = asyncio.get_running_loop().create_future()
        try:
            yield self.profile and msgspec.structs.replace(self.profile, token=token), guest
        finally:
            self._invited.pop(token, None)

    async def _serve(self, _requests: object, context: Any) -> None:
        guest = self._invited.pop(dict(context.invocation_metadata()).get("token-bin", b""), None)
        if guest is None or guest.done():
            context.set_code(grpc.StatusCode.UNAUTHENTICATED)
            return
        transport = GrpcTransport(context)
        guest.set_result(transport)
        with contextlib.suppress(LinkError):
            await transport.write(b"")
            await transport.closed.wait()


async def dial(host: str, invitation: Invitation) -> GrpcTransport:
    channel = _channel(host, invitation)
    call = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")(metadata=[("token-bin", invitation.token)])
    transport = GrpcTransport(call, channel)
    forks.claim(transport, (host, invitation.port))
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            await transport.read()
    except BaseException:
        await transport.close()
        raise
    return transport


async def answers(host: str, profile: Invitation) -> bool:
    """Return whether the listener with this certificate is running at `host`."""
    async with _channel(host, profile) as channel:
        call = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")(timeout=CONNECT_SECONDS)
        return bool(await call.code() == grpc.StatusCode.UNAUTHENTICATED)


def _channel(host: str, invitation: Invitation) -> Any:
    options = [
        *_OPTIONS,
        ("grpc.ssl_target_name_override", _TLS_NAME),
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),  # a shared connection would outlive a link that found it dead
    ]
    target = f"{'ipv6' if ':' in host else 'ipv4'}:{_target(host, invitation.port)}"  # the scheme rules out DNS
    return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(invitation.certificate), options)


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
