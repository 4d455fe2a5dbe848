"""What a broker and the two ends of a pair say to each other, with its limits."""

import struct
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from peers.discovery.hints import PeerName
from peers.errors import LinkError
from peers.limits import MAX_PUBLIC_KEY, MAX_STRIPES
from peers.transport.link import Link
from peers.transport.network import DirectOffer, Endpoint
from peers.transport.packets import Buffer

TO_BROKER = b"b"
FROM_BROKER = b"c"
INTO_TUNNEL = b"t"
OUT_OF_TUNNEL = b"u"

_NUMBER = struct.Struct("!Q")
Number = Annotated[int, Meta(ge=0)]


class _Message(Struct, frozen=True, array_like=True, tag=True):
    pass


class AskPair(_Message, frozen=True):
    peer: PeerName


class Opened(_Message, frozen=True):
    pair: Number
    peer: PeerName


class Closed(_Message, frozen=True):
    pair: Number
    is_gone: bool = False  # the other end has lost its link to the broker


class Paths(_Message, frozen=True):
    """My end has so many direct paths, and needs so many."""

    pair: Number
    count: Annotated[int, Meta(ge=0, le=MAX_STRIPES)]
    wanted: Annotated[int, Meta(ge=0, le=MAX_STRIPES)]


class Show(_Message, frozen=True):
    """Open a port, take this offer from it, and send me your card."""

    pair: Number
    punch: Number
    offer: DirectOffer | None


class Card(_Message, frozen=True):
    """It is signed, so that a broker cannot put itself in the middle of a direct path."""

    punch: Number
    certificate: Annotated[bytes, Meta(max_length=2048)] = b""  # empty from a peer that cannot punch now
    endpoints: Annotated[tuple[Endpoint, ...], Meta(max_length=2)] = ()
    public_key: Annotated[bytes, Meta(max_length=MAX_PUBLIC_KEY)] = b""
    signature: Annotated[bytes, Meta(max_length=MAX_PUBLIC_KEY)] = b""

    @property
    def statement(self) -> bytes:
        return msgspec.msgpack.encode(["peermean card", self.certificate, self.endpoints])


class Meet(_Message, frozen=True):
    """This is the other end's card, and where I have seen its connection come from."""

    card: Card
    seen: Endpoint | None
    is_near: bool  # both come from one address, so they may share a private network


ToBroker = AskPair | Closed | Paths | Card
FromBroker = Opened | Closed | Show | Meet

T = TypeVar("T")

TO_BROKER_DECODER: msgspec.msgpack.Decoder[ToBroker] = msgspec.msgpack.Decoder(ToBroker)
FROM_BROKER_DECODER: msgspec.msgpack.Decoder[FromBroker] = msgspec.msgpack.Decoder(FromBroker)


def decoded(decoder: msgspec.msgpack.Decoder[T], packed: memoryview) -> T:
    try:
        return decoder.decode(packed)
    except (msgspec.DecodeError, ValueError) as error:
        raise LinkError("it sent a malformed message about a pair") from error


def send(link: Link, kind: bytes, message: ToBroker | FromBroker) -> None:
    link.send([kind, msgspec.msgpack.encode(message)])


def send_frame(link: Link, kind: bytes, pair: int, *parts: Buffer) -> None:
    link.send([kind + _NUMBER.pack(pair), *parts], bulk_tag=kind)


def frame_in(body: memoryview) -> tuple[int, memoryview]:
    """Return the pair's number too."""
    if len(body) < _NUMBER.size:
        raise LinkError("it sent a malformed frame")
    return _NUMBER.unpack_from(body)[0], body[_NUMBER.size :]
