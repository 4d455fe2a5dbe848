"""A shuffled order that needs no memory, so a dataset may have billions of items."""

import blake3
import numpy as np
from numpy.typing import NDArray

ROUNDS = 6
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, with its bits well spread

Values = NDArray[np.uint64]


def shuffled(places: range, size: int, key: str) -> list[int]:
    """Return the items at these places, in the order of `range(size)` that `key` stands for."""
    keys = np.frombuffer(blake3.blake3(key.encode()).digest(8 * ROUNDS), "<u8")
    half_bits = np.uint64(max(4, ((size - 1).bit_length() + 1) // 2))
    values = _feistel(np.arange(places.start, places.stop, dtype=np.uint64), keys, half_bits)
    # It permutes a larger range. Every value lies on a cycle, which leads back into ours.
    while (is_outside := values >= np.uint64(size)).any():
        values[is_outside] = _feistel(values[is_outside], keys, half_bits)
    return list(values.tolist())


def _feistel(values: Values, keys: Values, half_bits: np.uint64) -> Values:
    left = values >> half_bits
    right = values - (left << half_bits)
    for key in keys:
        mixed = (right ^ key) * _MULTIPLIER
        mixed = (mixed ^ mixed >> np.uint64(32)) * _MULTIPLIER
        left, right = right, left ^ mixed >> (np.uint64(64) - half_bits)
    return left << half_bits | right
