"""The weighted mean of one chunk."""

from collections.abc import Mapping, Sequence

import torch

from averaging.rounds.layout import Chunk
from averaging.tensors.buffers import Buffer, copy_bytes
from averaging.tensors.snapshot import is_finite


class NonFiniteContributionError(ArithmeticError):
    def __init__(self, seat_id: int) -> None:
        self.seat_id = seat_id


class Reducer:
    """Sums in a wider type and rounds once, so values that are equal on all members come back unchanged."""

    def __init__(self, chunk_bytes: int) -> None:
        self._incoming = Buffer(chunk_bytes)  # received bytes are read-only and unaligned
        self._term = Buffer(2 * chunk_bytes)
        self._sum = Buffer(2 * chunk_bytes)

    def reduce(self, chunk: Chunk, contributions: Mapping[int, Sequence[memoryview]], out: torch.Tensor) -> None:
        wide = torch.float32 if chunk.dtype.itemsize == 2 else torch.float64
        total = self._sum.tensor(0, wide, out.shape).zero_()
        term = self._term.tensor(0, wide, out.shape)
        bounds: tuple[torch.Tensor, torch.Tensor] | None = None
        for seat_id, scale in chunk.scales.items():
            values = self._stage(chunk, contributions[seat_id])
            total.add_(term.copy_(values), alpha=scale)
            if chunk.dtype is wide:
                low, high = bounds or (values, values)
                bounds = torch.minimum(low, values), torch.maximum(high, values)
        if not is_finite(total):  # one pass over the sum is cheaper than one over each term
            for seat_id in chunk.scales:
                if not is_finite(self._stage(chunk, contributions[seat_id])):
                    raise NonFiniteContributionError(seat_id)
        if bounds is not None:
            # float64 has no wider type, so rounding could carry the mean past every value, even to infinity.
            low, high = bounds
            if sum(chunk.scales.values()) < 1 - 1e-12:  # the members that lack this gradient count as zeros
                low = low.clamp(max=0)
                high = high.clamp(min=0)
            total.clamp_(low, high)
        # Adding zero turns -0.0 into 0.0, as a merge would on some members and not on others.
        out.copy_(total).add_(0.0)

    def _stage(self, chunk: Chunk, parts: Sequence[memoryview]) -> torch.Tensor:
        position = 0
        for part in parts:
            copy_bytes(self._incoming.bytes[position : position + len(part)], part)
            position += len(part)
        return self._incoming.tensor(0, chunk.dtype, (position // chunk.dtype.itemsize,))
