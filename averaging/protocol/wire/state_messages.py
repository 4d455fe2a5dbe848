"""Everything that peers say while one downloads another's state, with its limits."""

import sys
from typing import Annotated

from msgspec import Meta, Struct

from averaging.limits import (
    MAX_LENDERS,
    MAX_METADATA_BYTES,
    MAX_PIECES_AT_ONCE,
    MAX_SEALS,
    MAX_STATE_CHUNKS,
    MAX_STATE_TENSORS,
)
from averaging.protocol.run.positions import Position
from averaging.protocol.wire.fields import Count, Digest, Id, Name, Reason
from averaging.protocol.wire.messages import Message

STATE_CHUNK_BYTES = 256 << 10
HASH_BYTES = 16

Shape = Annotated[tuple[Annotated[int, Meta(ge=0, lt=1 << 40)], ...], Meta(max_length=16)]
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


class Manifest(Struct, frozen=True, array_like=True):
    """A snapshot, less its tensors' values. Equal manifests mean equal snapshots."""

    metadata: Annotated[bytes, Meta(max_length=MAX_METADATA_BYTES)]
    tensors: Annotated[tuple[tuple[Name, Shape], ...], Meta(max_length=MAX_STATE_TENSORS)]  # dtypes and shapes
    hashes: Annotated[bytes, Meta(max_length=(MAX_STATE_CHUNKS + MAX_STATE_TENSORS) * HASH_BYTES)]


class Part(Struct, frozen=True, array_like=True):
    """One of so many equal shares of the tensors that only rounds change, and that all members hold alike."""

    index: Count
    count: Annotated[int, Meta(ge=1, le=MAX_LENDERS)]
    or_whole: bool = False  # if your strategy has no such tensors


class StateMessage(Message, frozen=True):
    download: Id


class AskPriority(StateMessage, frozen=True, tag="ask-priority"):
    pass


class Priority(StateMessage, frozen=True, tag="priority"):
    """Joiners prefer the highest priority, and among equals the most progress."""

    priority: Finite
    progress: Annotated[tuple[Count, ...], Meta(max_length=3)]


class AskSnapshot(StateMessage, frozen=True, tag="ask-snapshot"):
    """Take a snapshot, and keep it until I let go."""

    after: Position | None = None  # I want the rounds since then, and not the whole state
    begun: Digest = b""  # the snapshot that I have a part of, in case you still hold it
    is_common: bool = False  # I want it as the last round left it, without your own steps since
    is_light: bool = False  # I can do without what is only your own
    part: Part | None = None  # another peer gives me the whole, so only lend me these pieces


class SnapshotTaken(StateMessage, frozen=True, tag="snapshot-taken"):
    manifest: Manifest
    is_whole: bool = True


class AskPiece(StateMessage, frozen=True, tag="ask-piece"):
    index: Count
    count: Annotated[int, Meta(ge=1, le=MAX_PIECES_AT_ONCE)] = 1


class Piece(StateMessage, frozen=True, tag="piece"):
    """Followed by the pieces that were asked for, from this one on."""

    index: Count


class LetGo(StateMessage, frozen=True, tag="let-go"):
    pass


class Refusal(StateMessage, frozen=True, tag="refusal"):
    reason: Reason
    is_busy: bool = False  # ask again


class AskSeal(StateMessage, frozen=True, tag="ask-seal"):
    """A donor offers me the state at this position, or these many rounds from there on, or both. Are they right?"""

    position: Position
    has_state: bool
    rounds: Annotated[int, Meta(ge=0, le=MAX_SEALS)]
    end: Position | None = None  # where they lead


class Testimony(Struct, frozen=True, array_like=True):
    question: AskSeal
    knows_position: bool | None = None  # None from a peer that cannot bear witness at all
    digests: Annotated[tuple[Digest, ...], Meta(max_length=4)] = ()  # of each part, if it took them in time


class Seal(StateMessage, frozen=True, tag="seal"):
    """It is signed, because it may travel through a relay."""

    testimony: Testimony
    public_key: Annotated[bytes, Meta(max_length=1024)] = b""
    signature: Annotated[bytes, Meta(max_length=1024)] = b""


ToDonor = AskPriority | AskSnapshot | AskPiece | LetGo
ToJoiner = Priority | SnapshotTaken | Piece | Refusal | Seal
