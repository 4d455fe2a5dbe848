"""How an assistant, which has no model, learns enough about one to reduce it."""

from typing import Annotated

from msgspec import Meta, Struct

from averaging.limits import MAX_TENSORS
from averaging.protocol.wire.fields import Count, Digest, Name, Schema
from averaging.protocol.wire.messages import Message


class TensorSpec(Struct, frozen=True, array_like=True):
    dtype: Name
    count: Count | None  # of its elements, or None for a scalar
    kind: Name
    floor: Name
    is_spare: bool = False


class AskSpec(Message, frozen=True, tag="ask-spec"):
    schema_digest: Digest


class RoundSpec(Message, frozen=True, tag="round-spec"):
    schema: Schema
    tensors: Annotated[tuple[TensorSpec, ...], Meta(max_length=MAX_TENSORS)]
    codec: Name
    aggregator: Name
    audits: bool = False
