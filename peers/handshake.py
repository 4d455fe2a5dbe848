"""From a libp2p stream to the best transport that the two peers can get."""

import asyncio
import contextlib
from typing import Annotated, TypeVar

import msgspec

from peers import addresses, grpc_link
from peers.errors import LinkError
from peers.libp2p import Stream
from peers.link import StreamTransport, Transport
from peers.text import printable

PROTOCOL_VERSION = 1  # covers everything that travels on a link
HANDSHAKE_SECONDS = 10.0
MAX_GREETING = 4096

T = TypeVar("T")


class Greeting(msgspec.Struct):
    """The first message each way. Every version must keep `version` and `refusal`."""

    version: int
    refusal: Annotated[str, msgspec.Meta(max_length=500)] = ""
    invitation: grpc_link.Invitation | None = None


class Choice(msgspec.Struct):
    direct: bool


class RefusedError(LinkError):
    """The peer answered, so it is alive, but there will be no link this time."""


class VersionError(RefusedError):
    def __init__(self, theirs: int) -> None:
        super().__init__(
            f"it speaks protocol version {theirs} and this peer speaks {PROTOCOL_VERSION}: "
            "install the same release of peermean on both"
        )


async def dial(stream: Stream, *, direct: bool) -> Transport:
    fallback = StreamTransport(stream.reader, stream.writer)
    async with contextlib.AsyncExitStack() as on_failure, asyncio.timeout(HANDSHAKE_SECONDS):
        on_failure.push_async_callback(fallback.close)
        await _say(fallback, Greeting(PROTOCOL_VERSION))
        answer = await _hear(fallback, Greeting)
        if answer.version != PROTOCOL_VERSION:
            raise VersionError(answer.version)
        if answer.refusal:
            raise RefusedError(f"it refused the link: {printable(answer.refusal)}")
        chosen: Transport = fallback
        # We dial only the host that libp2p has authenticated, never one that the peer names.
        host = addresses.host_of(stream.address)
        if direct and answer.invitation and host and not _is_relayed(stream):
            with contextlib.suppress(LinkError, TimeoutError):
                chosen = await grpc_link.dial(host, answer.invitation)
                on_failure.push_async_callback(chosen.close)
        await _say(fallback, Choice(direct=chosen is not fallback))
        await _hear(fallback, Choice)
        on_failure.pop_all()
    if chosen is not fallback:
        await fallback.close()
    return chosen


async def accept(stream: Stream, listener: grpc_link.Listener | None, refusal: str) -> Transport:
    fallback = StreamTransport(stream.reader, stream.writer)
    async with contextlib.AsyncExitStack() as on_failure, asyncio.timeout(HANDSHAKE_SECONDS):
        on_failure.push_async_callback(fallback.close)
        hello = await _hear(fallback, Greeting)
        if _is_relayed(stream):
            refusal = "it is reached only through a relay, and relays cut long transfers short"
        if refusal or hello.version != PROTOCOL_VERSION:
            await _say(fallback, Greeting(PROTOCOL_VERSION, refusal))
            with contextlib.suppress(LinkError):
                await fallback.read(limit=0)  # with no half-close, closing first could lose the answer
            raise RefusedError(refusal) if hello.version == PROTOCOL_VERSION else VersionError(hello.version)
        chosen: Transport = fallback
        with listener.invite() if listener else contextlib.nullcontext((None, None)) as (invitation, guest):
            try:
                await _say(fallback, Greeting(PROTOCOL_VERSION, invitation=invitation))
                choice = await _hear(fallback, Choice)
            finally:
                if guest and guest.done():
                    chosen = guest.result()
                    on_failure.push_async_callback(chosen.close)
        if choice.direct != (chosen is not fallback):
            raise LinkError("it gave up on the direct connection just as that arrived")
        await _say(fallback, choice)
        if choice.direct:
            with contextlib.suppress(LinkError):
                await fallback.read(limit=0)
            await fallback.close()
        on_failure.pop_all()
    return chosen


def _is_relayed(stream: Stream) -> bool:
    return "/p2p-circuit" in stream.address


async def _say(transport: StreamTransport, message: Greeting | Choice) -> None:
    await transport.write(msgspec.msgpack.encode(message))


async def _hear(transport: StreamTransport, expected: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(await transport.read(MAX_GREETING), type=expected)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise LinkError(f"it sent a malformed greeting: {printable(error)}") from error
