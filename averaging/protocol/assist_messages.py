"""How an assistant, which has no model, learns enough about one to reduce it."""

from typing import Annotated

from msgspec import Meta, Struct

from averaging.limits import MAX_TENSORS
from averaging.protocol.messages import Count, Digest, GroupSize, Message, Name, Schema


class Kind(Struct, frozen=True, array_like=True):
    dtype: Name
    count: Count | None  # of its elements, or None for a scalar
    role: Name
    floor: Name


class AskBlueprint(Message, frozen=True):
    schema_digest: Digest


class Blueprint(Message, frozen=True):
    schema: Schema
    kinds: Annotated[tuple[Kind, ...], Meta(max_length=MAX_TENSORS)]
    compression: Name
    clips: bool
    sizes: tuple[GroupSize, GroupSize] | None  # of groups, or None if the swarm must stay in one
