"""A message as bytes: the length of its header, the header in MessagePack, then any tensor data."""

import struct

import msgspec

from averaging.protocol.wire.assist_messages import AskSpec, RoundSpec
from averaging.protocol.wire.audit_messages import AuditMessage, Evidence
from averaging.protocol.wire.desk_messages import DeskAnswer, DeskRequest, Registered
from averaging.protocol.wire.messages import (
    CommitMessage,
    Contribution,
    Echo,
    Hubs,
    MatchMessage,
    Mean,
    Message,
    PackedPlan,
    Taken,
)
from averaging.protocol.wire.report_messages import AskReport, Reading, Report
from averaging.protocol.wire.state_messages import AskSeal, Piece, ToDonor, ToJoiner

AnyMessage = (
    MatchMessage
    | CommitMessage
    | PackedPlan
    | Contribution
    | Mean
    | ToDonor
    | ToJoiner
    | AskSpec
    | RoundSpec
    | AskReport
    | Report
    | Taken
    | Echo
    | Hubs
    | AuditMessage
    | AskSeal
    | Reading
    | DeskRequest
    | DeskAnswer
    | Registered
)

_LENGTH = struct.Struct("!I")
_DECODER = msgspec.msgpack.Decoder(AnyMessage)


class MalformedError(ValueError):
    pass


def encode(message: Message) -> bytes:
    header = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(header)) + header


def decode(data: memoryview) -> tuple[AnyMessage, memoryview]:
    """Return the message and the data that follows it."""
    end = _LENGTH.size + int.from_bytes(data[: _LENGTH.size], "big")
    if end > len(data):
        raise MalformedError("it is cut short")
    header = data[_LENGTH.size : end]
    payload = data[end:]
    try:
        message: AnyMessage = _DECODER.decode(header)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise MalformedError(str(error)) from error
    if payload and not isinstance(message, Contribution | Mean | Piece | Evidence):
        raise MalformedError(f"{len(payload)} stray bytes follow it")
    return message, payload
