"""From a new stream to the best connection that the two peers can get."""

import asyncio
import contextlib
import enum
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from peers import addresses
from peers.admission.access import WRONG_KEY, RunKey, key_mismatch
from peers.admission.gatekeeper import UNSIGNED, Badge, Gatekeeper, Rejection
from peers.errors import LinkError
from peers.limits import MAX_GREETING
from peers.roles import PROTOCOL_VERSION, Profile, Role
from peers.text import printable
from peers.timeouts import HANDSHAKE_SECONDS
from peers.transport.link import Connection
from peers.transport.network import DirectOffer, DirectRoute, Stream

T = TypeVar("T")
_Short = Annotated[bytes, msgspec.Meta(max_length=32)]


class Busy(enum.Enum):
    """Why a peer takes no link just now."""

    LINKED = "it already has a link to this peer id"
    DIALING = "it is dialing this peer itself"
    FULL = "it has as many links as it can hold"


class Greeting(msgspec.Struct):
    """Every version must keep `version` and `refusal`."""

    version: int
    refusal: Annotated[str, msgspec.Meta(max_length=500)] = ""
    direct: DirectOffer | None = None
    profile: Profile = Profile()
    nonce: _Short = b""  # from a peer that has an access key
    proof: _Short = b""
    badge: Badge | None = None  # with the proof, in a run that has an organiser
    rejection: Rejection | None = None
    busy: Busy | None = None
    is_crowded: bool = False


class Choice(msgspec.Struct):
    direct: bool
    rejection: Rejection | None = None


@dataclass(frozen=True)
class Credentials:
    me: str
    profile: Profile
    key: RunKey | None = None
    gatekeeper: Gatekeeper | None = None
    is_crowded: bool = False

    @property
    def badge(self) -> Badge | None:
        return self.gatekeeper.badge if self.gatekeeper else None

    def judge(self, peer: str, badge: Badge | None, profile: Profile) -> Rejection | None:
        return self.gatekeeper.judge(peer, badge, profile.role) if self.gatekeeper else None


class Meeting(NamedTuple):
    connection: Connection
    profile: Profile
    badge: Badge | None
    is_crowded: bool


class RefusedError(LinkError):
    """The peer answered, so it is alive, but there will be no link this time."""


class BusyError(RefusedError):
    def __init__(self, busy: Busy) -> None:
        super().__init__(f"it refused the link: {busy.value}")
        self.busy = busy


class TurnedAwayError(RefusedError):
    """We have refused a peer that dialed us. `name` is from its invitation."""

    def __init__(self, reason: str, name: str = "") -> None:
        super().__init__(reason)
        self.name = name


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


async def dial(stream: Stream, own: Credentials, direct: DirectRoute | None) -> Meeting:
    nonce = os.urandom(32) if own.key else b""
    async with contextlib.AsyncExitStack() as on_failure, asyncio.timeout(HANDSHAKE_SECONDS):
        on_failure.push_async_callback(stream.close)
        answer = await _ask(stream, Greeting(PROTOCOL_VERSION, profile=own.profile, nonce=nonce))
        if own.key:
            challenge = answer.nonce
            proof = own.key.proof(own.me, stream.peer, nonce, challenge)
            if challenge:
                answer = await _ask(stream, Greeting(PROTOCOL_VERSION, proof=proof, badge=own.badge))
            if not own.key.is_proof(answer.proof, stream.peer, own.me, challenge, nonce):
                raise RefusedError(WRONG_KEY if challenge else key_mismatch(we_have_one=True))
        if rejection := own.judge(stream.peer, answer.badge, answer.profile):
            await _say_last(stream, Choice(False, rejection))
            raise RefusedError(rejection.reason)
        chosen: Connection = stream
        # We dial only the host that libp2p has authenticated, never one that the peer names.
        host = addresses.host_of(stream.address)
        if direct and answer.direct and host and not addresses.is_circuit(stream.address):
            with contextlib.suppress(LinkError, TimeoutError):
                chosen = await direct.dial(host, answer.direct)
                on_failure.push_async_callback(chosen.close)
        await _say(stream, Choice(direct=chosen is not stream))
        await _hear(stream, Choice)
        on_failure.pop_all()
    if chosen is not stream:
        await stream.close()
    return Meeting(chosen, answer.profile, answer.badge, answer.is_crowded)


async def accept(
    stream: Stream, own: Credentials, direct: DirectRoute | None, why_busy: Callable[[Role], Busy | None]
) -> Meeting:
    async with contextlib.AsyncExitStack() as on_failure, asyncio.timeout(HANDSHAKE_SECONDS):
        on_failure.push_async_callback(stream.close)
        hello = shown = await _hear(stream, Greeting)
        busy = why_busy(hello.profile.role)
        proof = b""
        refusal = ""
        if addresses.is_circuit(stream.address):
            refusal = "it is reached only through a relay, and relays cut long transfers short"
        elif bool(hello.nonce) != bool(own.key):
            refusal = key_mismatch(we_have_one=bool(hello.nonce))
        elif own.key and not busy and hello.version == PROTOCOL_VERSION:
            nonce = os.urandom(32)
            shown = await _ask(stream, Greeting(PROTOCOL_VERSION, nonce=nonce))
            refusal = "" if own.key.is_proof(shown.proof, stream.peer, own.me, hello.nonce, nonce) else WRONG_KEY
            proof = own.key.proof(own.me, stream.peer, nonce, hello.nonce)
        if refusal or hello.version != PROTOCOL_VERSION:
            await _say_last(stream, Greeting(PROTOCOL_VERSION, refusal))
            raise TurnedAwayError(refusal) if hello.version == PROTOCOL_VERSION else VersionError(hello.version)
        if busy:
            await _say_last(stream, Greeting(PROTOCOL_VERSION, busy=busy))
            raise BusyError(busy)
        if rejection := own.judge(stream.peer, shown.badge, hello.profile):
            await _say_last(
                stream, Greeting(PROTOCOL_VERSION, profile=own.profile, badge=own.badge, rejection=rejection)
            )
            is_named = shown.badge and rejection.reason != UNSIGNED
            raise TurnedAwayError(rejection.reason, shown.badge.certificate.name if shown.badge and is_named else "")
        chosen: Connection = stream
        with direct.offer() if direct else contextlib.nullcontext((None, None)) as (offer, taken):
            try:
                welcome = Greeting(PROTOCOL_VERSION, "", offer, own.profile, b"", proof, own.badge)
                await _say(stream, msgspec.structs.replace(welcome, is_crowded=own.is_crowded))
                choice = await _hear(stream, Choice)
            finally:
                if taken and taken.done():
                    chosen = taken.result()
                    on_failure.push_async_callback(chosen.close)
        if choice.rejection:
            raise RejectedError(choice.rejection, shown.badge, hello.profile)
        if choice.direct != (chosen is not stream):
            raise LinkError("it gave up on the direct connection just as that arrived")
        await _say(stream, choice)
        if choice.direct:
            with contextlib.suppress(LinkError):
                await stream.read(limit=0)
            await stream.close()
        on_failure.pop_all()
    return Meeting(chosen, hello.profile, shown.badge, own.is_crowded)


async def _ask(stream: Stream, greeting: Greeting) -> Greeting:
    await _say(stream, greeting)
    answer = await _hear(stream, Greeting)
    if answer.version != PROTOCOL_VERSION:
        raise VersionError(answer.version)
    if answer.busy:
        raise BusyError(answer.busy)
    if answer.refusal:
        raise RefusedError(f"it refused the link: {printable(answer.refusal)}")
    if answer.rejection:
        raise RejectedError(answer.rejection, answer.badge, answer.profile)
    return answer


async def _say_last(stream: Stream, message: Greeting | Choice) -> None:
    await _say(stream, message)
    with contextlib.suppress(LinkError):
        await stream.read(limit=0)  # with no half-close, closing first could lose the message


async def _say(stream: Stream, message: Greeting | Choice) -> None:
    await stream.write(msgspec.msgpack.encode(message))


async def _hear(stream: Stream, expected: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(await stream.read(MAX_GREETING), type=expected)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise LinkError(f"it sent a malformed greeting: {printable(error)}") from error
