"""What the voters commit. Members that report the same digest of it apply the same bytes, with the same meaning."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import blake3
import msgspec

from averaging.protocol.round.division import Division
from averaging.protocol.round.roll import as_bits
from averaging.protocol.round.sending import Listing
from averaging.protocol.wire import plans


def digest_of(
    division: Division, dropped: frozenset[int], listings: Mapping[int, Listing], hashes: Mapping[int, bytes]
) -> bytes:
    """It covers the plan, with the position, credit and orders, and each chunk's hash and contributors."""
    chunks = [
        (hashes[index], reducer, as_bits(missing), clipped)
        for index, (reducer, missing, clipped) in sorted(listings.items())
    ]
    return blake3.blake3(msgspec.msgpack.encode([plans.digest_of(division.plan), sorted(dropped), chunks])).digest()


@dataclass(frozen=True)
class Tally:
    """What a round has taken of each member. One that it does not name has delivered everything."""

    dropped: frozenset[str] = frozenset()
    void: frozenset[str] = frozenset()  # of those, the ones that are in no chunk, and so are no members after all
    delivered: Mapping[str, float] = field(default_factory=dict)  # the part of its values
    gaps: Mapping[str, bytes] = field(default_factory=dict)  # a bit for each chunk that lacks them

    @classmethod
    def of(
        cls, division: Division, dropped: frozenset[int], listings: Mapping[int, Listing], sizes: Sequence[int]
    ) -> "Tally":
        peers = division.plan.peers
        lacking = collections.defaultdict(list)
        for index, listing in listings.items():
            for seat_id in listing.missing:
                lacking[seat_id].append(index)
        total = sum(sizes)
        gaps = sorted(lacking.items())
        delivered = {
            peers[seat_id]: (total - sum(sizes[index] for index in indices)) / total for seat_id, indices in gaps
        }
        names = frozenset(peers[seat_id] for seat_id in dropped)
        void = names if division.voids else frozenset()
        bits = {peers[seat_id]: as_bits(indices) for seat_id, indices in gaps}
        return cls(names, void, delivered | dict.fromkeys(void, 0.0), bits)
