"""A large plan on the wire: field by field, and compressed against the last one, so that only what changed travels."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Any

import blake3
import msgspec
import zstandard
from msgspec.structs import astuple, replace

from averaging.limits import MAX_PLAN_BYTES, MAX_SEATS
from averaging.protocol.run.positions import Claim
from averaging.protocol.wire.encoding import MalformedError
from averaging.protocol.wire.messages import Offer, PackedPlan, Plan

LEVEL = 9  # lower ones miss the matches in a large base
NO_TICKET = bytes(16)

_CLAIM = Offer.__struct_fields__.index("claim")
_Column = Annotated[list[Any], msgspec.Meta(max_length=MAX_SEATS)]  # with one value if all have the same


class _Table(msgspec.Struct, array_like=True):
    head: list[Any]  # the plan without its seats
    peers: _Column
    shares: _Column
    offers: Annotated[list[_Column], msgspec.Meta(max_length=len(Offer.__struct_fields__))]
    claims: Annotated[list[_Column], msgspec.Meta(max_length=len(Claim.__struct_fields__))]


def table_of(plan: Plan) -> bytes:
    """It leaves out the tickets, which are random, and which only a seat's contacts need."""
    offers = [seat.offer for seat in plan.seats]
    columns = list(zip(*map(astuple, offers), strict=True))
    columns[_CLAIM] = tuple(each.claim is not None for each in offers)
    claims = zip(*(astuple(each.claim) for each in offers if each.claim), strict=True)
    head, shares = (
        msgspec.to_builtins(replace(plan, seats=()), builtin_types=[bytes]),
        [seat.share for seat in plan.seats],
    )
    return msgspec.msgpack.encode(_Table(head, plan.peers, shares, [*map(_short, columns)], [*map(_short, claims)]))


def digest_of(plan: Plan) -> bytes:
    return blake3.blake3(table_of(plan)).digest()


def compressed(table: bytes, base: bytes) -> bytes:
    return zstandard.ZstdCompressor(LEVEL, _dictionary(base)).compress(table)


def unpacked(message: PackedPlan, base: bytes) -> Plan:
    """Raises MalformedError."""
    try:
        if not 0 <= zstandard.frame_content_size(message.packed) <= MAX_PLAN_BYTES:
            raise ValueError("it is too large")
        raw = zstandard.ZstdDecompressor(_dictionary(base)).decompress(message.packed)
        msgspec.msgpack.decode(raw, type=msgspec.Raw)  # this pass proves that every length is backed by bytes
        table = msgspec.msgpack.decode(raw, type=_Table)
        offers = _rows(table.offers, len(table.peers))
        claims = iter(_rows(table.claims, sum(bool(each[_CLAIM]) for each in offers)))
        for offer in offers:
            offer[_CLAIM] = next(claims, None) if offer[_CLAIM] else None
        tickets = (message.tickets.get(seat_id, NO_TICKET) for seat_id in range(len(offers)))
        seats = list(zip(table.peers, tickets, offers, table.shares, strict=True))
        return msgspec.convert([table.head[0], message.round_id, seats, *table.head[3:]], Plan, builtin_types=[bytes])
    except (zstandard.ZstdError, msgspec.MsgspecError, ValueError, IndexError, RecursionError) as error:
        raise MalformedError(f"its plan cannot be unpacked: {error}") from error


def _short(column: Sequence[Any]) -> list[Any]:
    return list(column[:1] if column.count(column[0]) == len(column) else column)


def _rows(columns: list[list[Any]], count: int) -> list[list[Any]]:
    whole = (itertools.repeat(each[0], count) if len(each) == 1 else each for each in columns)
    return [list(row) for row in zip(*whole, strict=True)]


def _dictionary(base: bytes) -> zstandard.ZstdCompressionDict | None:
    return zstandard.ZstdCompressionDict(base, zstandard.DICT_TYPE_RAWCONTENT) if base else None
