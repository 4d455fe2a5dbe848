"""How peers share one pass over a dataset with no coordinator.

A pass is cut into blocks, and the blocks into one lane for each member. A peer works through its own lane from the
front, and then helps with the back half of the longest rest. Peers gossip which blocks are taken.
"""

import random
from dataclasses import dataclass

from averaging.limits import MAX_BLOCKS, MAX_PASSES


@dataclass
class Pass:
    """What is known of the current pass over one dataset."""

    number: int = 0
    taken: int = 0  # a bit for each block

    def merge(self, number: int, taken: int) -> None:
        if number > self.number:
            self.number = number
            self.taken = 0
        if number == self.number:
            self.taken |= taken

    def take(self, blocks: int, lane: int, members: int) -> int:
        """Return the block for the member that has this lane. The next pass begins if none is left."""
        free = ~self.taken & _span(0, blocks)
        if not free:
            self.number = min(self.number + 1, MAX_PASSES)
            self.taken = 0
            free = _span(0, blocks)
        lanes = [free & _span(each * blocks // members, (each + 1) * blocks // members) for each in range(members)]
        if lanes[lane]:
            block = _first(lanes[lane])
        else:
            # Scattered, so that helpers seldom take the same block before they hear of each other.
            rest = max(lanes, key=int.bit_count)
            half = (rest.bit_length() - _first(rest) + 1) // 2
            start = rest.bit_length() - 1 - random.Random(f"{lane} {free.bit_count()}").randrange(half)
            block = start + _first(rest >> start)
        self.taken |= 1 << block
        return block


def blocks_in(size: int) -> int:
    return min(size, MAX_BLOCKS)


def places_of(block: int, size: int) -> range:
    """Return the block's part of a pass."""
    blocks = blocks_in(size)
    return range(block * size // blocks, (block + 1) * size // blocks)


def _first(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


def _span(start: int, stop: int) -> int:
    return (1 << stop) - (1 << start)
