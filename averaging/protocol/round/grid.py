"""Where the peers of a large swarm meet.

On each axis, a hash of the peer ids cuts the swarm into cells. Rounds take the axes in turn, so a peer needs links
only within its own cells. Unlike places by seat, these do not move when somebody else comes or goes.
"""

import collections
import functools
import hashlib
from collections.abc import Collection, Sequence

from averaging.limits import MAX_DEPTH, MAX_GROUP
from averaging.protocol.wire.fields import Depths

AXES = 2
UNDIVIDED: Depths = (0, 0)
LARGEST_UNDIVIDED_SWARM = MAX_GROUP
LEAST_CELL_LIMIT = 24


def depths_for(me: str, others: Collection[str], min_size: int, max_size: int) -> Depths:
    """Return how often the swarm is halved on each axis to get this peer's cell."""
    limit = max(LEAST_CELL_LIMIT, 2 * max_size, 4 * min_size)
    if len(others) < max(LARGEST_UNDIVIDED_SWARM, limit):
        return UNDIVIDED
    first, second = (_depth(axis, limit) for axis in zip(*(closeness(me, peer) for peer in others), strict=True))
    return first, second


def are_neighbours(one: str, depths: Depths, other: str) -> bool:
    return any(shared >= depth for shared, depth in zip(closeness(one, other), depths, strict=True))


def closeness(one: str, other: str) -> Depths:
    """Return how many halvings of each axis leave two peers in one cell."""
    ours = _place(one)
    theirs = _place(other)
    return MAX_DEPTH - (ours[0] ^ theirs[0]).bit_length(), MAX_DEPTH - (ours[1] ^ theirs[1]).bit_length()


def _depth(closenesses: Sequence[int], limit: int) -> int:
    counts = collections.Counter(closenesses)
    size = 1 + len(closenesses)
    for depth in range(MAX_DEPTH):
        if size <= limit or min(counts[depth], size - counts[depth]) < max(2, limit // 4):
            return depth
        size -= counts[depth]
    return MAX_DEPTH


@functools.lru_cache(maxsize=1 << 13)
def _place(peer: str) -> tuple[int, ...]:
    digest = hashlib.sha256(peer.encode()).digest()
    return tuple(int.from_bytes(digest[4 * axis : 4 * axis + 4], "big") >> (32 - MAX_DEPTH) for axis in range(AXES))
