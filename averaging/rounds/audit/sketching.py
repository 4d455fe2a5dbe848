"""Random projections of a shard, at the cost of one pass over it."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from averaging.codecs.base import Codec, decoded, encoded
from averaging.limits import SKETCH_VALUES
from averaging.rounds.layout import Chunk

WIDTH = 1024
MIXES = 4  # of the rows, each of which is then projected on several directions
PROBE_VALUES = 1 << 14
SECOND_MOMENT_POWER = 8  # so that the probe spans as many orders of magnitude as they do
CODEC_ERRORS = 2.5  # that a projection may be off by, before the shard is reduced again
MOST_TOLERANCE = 0.75  # so that even the coarsest codec cannot hide a mean of zeros


class Projection:
    """A chunk is folded into rows. Those are mixed at random, and the mixes are projected on random directions."""

    def __init__(self, seed: bytes, chunks: Sequence[Chunk]) -> None:
        self._bits = np.random.PCG64(int.from_bytes(seed))
        self._directions = self._drawn((MIXES, WIDTH, SKETCH_VALUES // MIXES)).double()
        rows = [chunk.shape[0] // WIDTH + 1 for chunk in chunks]
        self._weights = self._drawn((MIXES, sum(rows))).split(rows, dim=1)

    def add(self, mixes: torch.Tensor, index: int, values: torch.Tensor, scale: float = 1.0) -> None:
        """Add one chunk to its section's mixes."""
        whole, rest = divmod(len(values), WIDTH)
        weights = self._weights[index]
        values = values.float()
        mixes.add_(weights[:, :whole] @ values[: whole * WIDTH].view(whole, WIDTH), alpha=scale)
        if rest:
            mixes[:, :rest].add_(weights[:, whole:] * values[whole * WIDTH :], alpha=scale)

    def finish(self, mixes: torch.Tensor) -> bytes:
        """Return each section's projections, as they travel."""
        return torch.einsum("smw,mwk->smk", mixes, self._directions).float().numpy().astype("<f4").tobytes()

    def _drawn(self, shape: tuple[int, ...]) -> torch.Tensor:
        """PCG64 promises the same raw bits in every release of NumPy, which its distributions do not."""
        bits = self._bits.random_raw(int(np.prod(shape)))
        return torch.from_numpy(((bits >> np.uint64(40)) / 2**23 - 1).astype(np.float32).reshape(shape))


def tolerance_for(chunk: Chunk) -> float:
    error = _error_of(chunk.codec, is_squared=not chunk.has_feedback) if chunk.codec else 0.0
    return min(MOST_TOLERANCE, torch.finfo(chunk.dtype).eps + CODEC_ERRORS * error)


def _error_of(codec: Codec, *, is_squared: bool) -> float:
    """Return its relative error on typical values. Of a sparse codec, only the values that it keeps count."""
    values = _probe() ** (SECOND_MOMENT_POWER if is_squared else 1)
    result = decoded(codec, encoded(codec, values.clone()), PROBE_VALUES, values.dtype)
    values = values * (result != 0) if codec.is_sparse else values
    return float((result - values).norm() / values.norm().clamp(min=1e-9))


@functools.cache
def _probe() -> torch.Tensor:
    return torch.from_numpy(np.abs(np.random.default_rng(0).standard_normal(PROBE_VALUES, np.float32)))
