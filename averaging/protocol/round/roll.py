"""Who has left a round, and whether those who are left are enough to commit it."""

from collections.abc import Collection
from typing import NamedTuple

from averaging.protocol.run.electorate import is_quorum
from averaging.protocol.wire.messages import AveragingMode, Plan


class Roll(NamedTuple):
    """By seat. Both `out` and `dropped` only grow, so all members come to the same ones without a leader."""

    out: frozenset[int] = frozenset()  # nobody waits for them
    dropped: frozenset[int] = frozenset()  # of those, the ones whose shards have moved, or whose values are void
    lagging: frozenset[int] = frozenset()  # voters that have yet to show that they know of all the dropped
    is_confirmed: bool = True  # a quorum has, so no earlier version of the result can commit any more


def are_enough(plan: Plan, absent: Collection[int]) -> bool:
    """A result needs most of the trainers, so there cannot be two, and it outlives some of its holders."""
    offers = [plan.seats[seat_id].offer for seat_id in absent]
    members = plan.size - sum(not each.is_assistant for each in offers)
    trainers = plan.trainers - sum(each.mode is not AveragingMode.AUX for each in offers)
    voters = [peer for peer in plan.voters if plan.seat_ids[peer] not in absent]
    return members >= plan.least and 2 * trainers > plan.trainers and is_quorum(plan.voters, voters)


def as_bits(seat_ids: Collection[int]) -> bytes:
    bits = bytearray(max(seat_ids, default=-1) // 8 + 1)
    for seat_id in seat_ids:
        bits[seat_id // 8] |= 1 << seat_id % 8
    return bytes(bits)


def in_bits(bits: bytes) -> frozenset[int]:
    return frozenset(8 * place + bit for place, byte in enumerate(bits) if byte for bit in range(8) if byte >> bit & 1)
