"""From a libp2p stream to the best transport that the two peers can get."""

import asyncio
import contextlib
import os
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from peers import addresses
from peers.admission.access import RunKey
from peers.admission.gatekeeper import Badge, Gatekeeper, Rejection
from peers.discovery.directory import WRONG_KEY, key_mismatch
from peers.errors import LinkError
from peers.limits import MAX_GREETING
from peers.roles import Profile
from peers.text import printable
from peers.timeouts import HANDSHAKE_SECONDS
from peers.transport import grpc_link
from peers.transport.libp2p import Stream
from peers.transport.link import StreamTransport, Transport

PROTOCOL_VERSION = 3  # covers everything that travels on a link

T = TypeVar("T")
_Short = Annotated[bytes, msgspec.Meta(max_length=32)]


class Greeting(msgspec.Struct):
    """Every version must keep `version` and `refusal`."""

    version: int
    refusal: Annotated[str, msgspec.Meta(max_length=500)] = ""
    invitation: grpc_link.Invitation | None = None
    profile: Profile = Profile()
    nonce: _Short = b""  # from a peer that has an access key
    proof: _Short = b""
    badge: Badge | None = None  # with the proof, in a run that has an organiser
    rejection: Rejection | None = None


class Choice(msgspec.Struct):
    direct: bool
    rejection: Rejection | None = None


@dataclass(frozen=True)
class Credentials:
    me: str
    profile: Profile
    key: RunKey | None = None
    gatekeeper: Gatekeeper | None = None

    @property
    def badge(self) -> Badge | None:
        return self.gatekeeper.badge if self.gatekeeper else None

    def judge(self, peer: str, badge: Badge | None, profile: Profile) -> Rejection | None:
        return self.gatekeeper.judge(peer, badge, profile.role) if self.gatekeeper else None


class Meeting(NamedTuple):
    transport: Transport
    profile: Profile
    badge: Badge | None


class RefusedError(LinkError):
    """The peer answered, so it is alive, but there will be no link this time."""


class RejectedError(RefusedError):
    def __init__(self, rejection: Rejection, badge: Badge | None, profile: Profile) -> None:
        super().__init__(f"it turned this peer away: {printable(rejection.reason)}")
        self.rejection = rejection
        self.badge = badge
        self.role = profile.role


class VersionError(RefusedError):
    def __init__(self, theirs: int) -> None:
        super().__init__(
            f"it speaks protocol version {theirs} and this peer speaks {PROTOCOL_VERSION}: "
            "install the same release of peermean on both"
        )


async def dial(stream: Stream, own: Credentials, *, direct: bool) -> Meeting:
    fallback = StreamTransport(stream.reader, stream.writer)
    nonce = os.urandom(32) if own.key else b""
    async with contextlib.AsyncExitStack() as on_failure, asyncio.timeout(HANDSHAKE_SECONDS):
        on_failure.push_async_callback(fallback.close)
        answer = await _ask(fallback, Greeting(PROTOCOL_VERSION, profile=own.profile, nonce=nonce))
        if own.key:
            challenge = answer.nonce
            proof = own.key.proof(own.me, stream.peer, nonce, challenge)
            if challenge:
                answer = await _ask(fallback, Greeting(PROTOCOL_VERSION, proof=proof, badge=own.badge))
            if not own.key.is_proof(answer.proof, stream.peer, own.me, challenge, nonce):
                raise RefusedError(WRONG_KEY if challenge else key_mismatch(we_have_one=True))
        if rejection := own.judge(stream.peer, answer.badge, answer.profile):
            await _say_last(fallback, Choice(False, rejection))
            raise RefusedError(rejection.reason)
        chosen: Transport = fallback
        # We dial only the host that libp2p has authenticated, never one that the peer names.
        host = addresses.host_of(stream.address)
        if direct and answer.invitation and host and not stream.is_relayed:
            with contextlib.suppress(LinkError, TimeoutError):
                chosen = await grpc_link.dial(host, answer.invitation)
                on_failure.push_async_callback(chosen.close)
        await _say(fallback, Choice(direct=chosen is not fallback))
        await _hear(fallback, Choice)
        on_failure.pop_all()
    if chosen is not fallback:
        await fallback.close()
    return Meeting(chosen, answer.profile, answer.badge)


async def accept(stream: Stream, own: Credentials, listener: grpc_link.Listener | None, refusal: str) -> Meeting:
    fallback = StreamTransport(stream.reader, stream.writer)
    async with contextlib.AsyncExitStack() as on_failure, asyncio.timeout(HANDSHAKE_SECONDS):
        on_failure.push_async_callback(fallback.close)
        hello = shown = await _hear(fallback, Greeting)
        proof = b""
        if stream.is_relayed:
            refusal = "it is reached only through a relay, and relays cut long transfers short"
        elif bool(hello.nonce) != bool(own.key):
            refusal = key_mismatch(we_have_one=bool(hello.nonce))
        elif own.key and not refusal and hello.version == PROTOCOL_VERSION:
            nonce = os.urandom(32)
            shown = await _ask(fallback, Greeting(PROTOCOL_VERSION, nonce=nonce))
            refusal = "" if own.key.is_proof(shown.proof, stream.peer, own.me, hello.nonce, nonce) else WRONG_KEY
            proof = own.key.proof(own.me, stream.peer, nonce, hello.nonce)
        if refusal or hello.version != PROTOCOL_VERSION:
            await _say_last(fallback, Greeting(PROTOCOL_VERSION, refusal))
            raise RefusedError(refusal) if hello.version == PROTOCOL_VERSION else VersionError(hello.version)
        if rejection := own.judge(stream.peer, shown.badge, hello.profile):
            await _say_last(
                fallback, Greeting(PROTOCOL_VERSION, profile=own.profile, badge=own.badge, rejection=rejection)
            )
            raise RefusedError(rejection.reason)
        chosen: Transport = fallback
        with listener.invite() if listener else contextlib.nullcontext((None, None)) as (invitation, guest):
            try:
                await _say(fallback, Greeting(PROTOCOL_VERSION, "", invitation, own.profile, b"", proof, own.badge))
                choice = await _hear(fallback, Choice)
            finally:
                if guest and guest.done():
                    chosen = guest.result()
                    on_failure.push_async_callback(chosen.close)
        if choice.rejection:
            raise RejectedError(choice.rejection, shown.badge, hello.profile)
        if choice.direct != (chosen is not fallback):
            raise LinkError("it gave up on the direct connection just as that arrived")
        await _say(fallback, choice)
        if choice.direct:
            with contextlib.suppress(LinkError):
                await fallback.read(limit=0)
            await fallback.close()
        on_failure.pop_all()
    return Meeting(chosen, hello.profile, shown.badge)


async def _ask(transport: StreamTransport, greeting: Greeting) -> Greeting:
    await _say(transport, greeting)
    answer = await _hear(transport, Greeting)
    if answer.version != PROTOCOL_VERSION:
        raise VersionError(answer.version)
    if answer.refusal:
        raise RefusedError(f"it refused the link: {printable(answer.refusal)}")
    if answer.rejection:
        raise RejectedError(answer.rejection, answer.badge, answer.profile)
    return answer


async def _say_last(transport: StreamTransport, message: Greeting | Choice) -> None:
    await _say(transport, message)
    with contextlib.suppress(LinkError):
        await transport.read(limit=0)  # with no half-close, closing first could lose the message


async def _say(transport: StreamTransport, message: Greeting | Choice) -> None:
    await transport.write(msgspec.msgpack.encode(message))


async def _hear(transport: StreamTransport, expected: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(await transport.read(MAX_GREETING), type=expected)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise LinkError(f"it sent a malformed greeting: {printable(error)}") from error
