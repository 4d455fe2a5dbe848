"""What a reducer makes of the contributions to one chunk: their weighted mean, or a bounded or clipped one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import torch

from averaging.protocol.round.weights import Bounds, stated_weights
from averaging.protocol.wire.messages import Plan
from averaging.rounds import bounding, clipping
from averaging.rounds.layout import Chunk, Layout
from averaging.tensors.buffers import Buffer, copy_bytes
from averaging.tensors.snapshot import is_finite

TELLING_BYTES = 1024  # in fewer values, an honest member often lies far out by chance

Contributions = Mapping[int, Sequence[memoryview]]  # by seat, as they travelled
Look = Callable[[int, torch.Tensor], None]


class NonFiniteContributionError(ArithmeticError):
    def __init__(self, seat_id: int) -> None:
        self.seat_id = seat_id


class Aggregator:
    """The weighted mean, for one attempt. It sums in a wider type and rounds once, so equal values stay as they are."""

    name = "mean"
    is_linear = True  # so an audit can check it by projections
    is_bounded = False  # so members state their sizes, and chunks hold tensors of one kind

    def __init__(self, layout: Layout, plan: Plan) -> None:
        chunk_bytes = min(layout.chunk_bytes, layout.nbytes)
        self._layout = layout
        self._incoming = Buffer(chunk_bytes)  # received bytes are read-only and unaligned
        self._term = Buffer(2 * chunk_bytes)
        self._sum = Buffer(2 * chunk_bytes)

    @classmethod
    def weights(cls, plan: Plan) -> list[float]:
        """Return what each seat counts with."""
        weights = stated_weights(plan)
        return weights if any(weights) else [float(seat.offer.is_idle) for seat in plan.seats]

    @classmethod
    def cut_down(cls, plan: Plan) -> list[str]:
        """Return the members whose values count for less in every chunk."""
        return []

    def exact(self, chunk: Chunk, terms: Mapping[int, torch.Tensor]) -> torch.Tensor:
        """Return what `aggregate` has to round, in float64."""
        total = torch.zeros(chunk.shape, dtype=torch.float64, device="cpu")
        for seat_id, scale in chunk.scales.items():
            total.add_(_finite(seat_id, terms[seat_id]), alpha=scale)
        return total

    def aggregate(self, chunk: Chunk, contributions: Contributions, out: torch.Tensor) -> tuple[int, ...]:
        """Write the result to `out`, and return the seats whose values were cut down."""
        self._average(chunk, contributions, out)
        return ()

    def _average(
        self, chunk: Chunk, contributions: Contributions, out: torch.Tensor, look: Look = lambda seat_id, values: None
    ) -> None:
        if chunk.codec:
            out.zero_()
            for seat_id, scale in chunk.scales.items():
                look(seat_id, values := _finite(seat_id, chunk.values_in(contributions[seat_id])))
                out.add_(values, alpha=scale)
            return
        wide = torch.float32 if chunk.dtype.itemsize == 2 else torch.float64
        total = self._sum.tensor(0, wide, out.shape).zero_()
        term = self._term.tensor(0, wide, out.shape)
        bounds: tuple[torch.Tensor, torch.Tensor] | None = None
        for seat_id, scale in chunk.scales.items():
            values = self._stage(chunk, contributions[seat_id])
            total.add_(term.copy_(values), alpha=scale)
            look(seat_id, term)
            if chunk.dtype is wide:
                low, high = bounds or (values, values)
                bounds = torch.minimum(low, values), torch.maximum(high, values)
        if not is_finite(total):  # one pass over the sum is cheaper than one over each term
            for seat_id in chunk.scales:
                _finite(seat_id, self._stage(chunk, contributions[seat_id]))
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


class BoundingAggregator(Aggregator):
    """The weighted mean, in which a contribution that is many times as large as the others' counts for less.

    An audit's projections do not add up where it has cut one down, so such a shard is reduced again.
    """

    name = "bounded"
    is_bounded = True

    def __init__(self, layout: Layout, plan: Plan) -> None:
        super().__init__(layout, plan)
        self._bounds = Bounds(plan)

    @classmethod
    def weights(cls, plan: Plan) -> list[float]:
        return Bounds(plan).weights() if any(stated_weights(plan)) else super().weights(plan)

    @classmethod
    def cut_down(cls, plan: Plan) -> list[str]:
        return [peer for peer, excess in zip(plan.peers, Bounds(plan).excess(), strict=True) if excess > 1]

    def exact(self, chunk: Chunk, terms: Mapping[int, torch.Tensor]) -> torch.Tensor:
        sizes = bounding.Sizes(chunk, terms.__getitem__)
        for seat_id in chunk.scales:
            sizes.look(seat_id, _finite(seat_id, terms[seat_id]))
        return super().exact(dataclasses.replace(chunk, scales=sizes.scales(self._bounds)[0]), terms)

    def aggregate(self, chunk: Chunk, contributions: Contributions, out: torch.Tensor) -> tuple[int, ...]:
        sizes = bounding.Sizes(chunk, lambda seat_id: chunk.values_in(contributions[seat_id]))
        self._average(chunk, contributions, out, sizes.look)
        scales, cut = sizes.scales(self._bounds)
        if cut:
            self._average(dataclasses.replace(chunk, scales=scales), contributions, out)
        return cut


class ClippingAggregator(Aggregator):
    name = "clip"
    is_linear = False

    @classmethod
    def weights(cls, plan: Plan) -> list[float]:
        if not any(seat.offer.counted_weight for seat in plan.seats):
            return super().weights(plan)
        capped = clipping.capped(super().weights(plan))
        token = clipping.IDLE_SHARE * max(capped)
        return [token if seat.offer.is_idle else weight for weight, seat in zip(capped, plan.seats, strict=True)]

    def exact(self, chunk: Chunk, terms: Mapping[int, torch.Tensor]) -> torch.Tensor:
        return _clipped(chunk, terms)[0]

    def aggregate(self, chunk: Chunk, contributions: Contributions, out: torch.Tensor) -> tuple[int, ...]:
        mean, far = _clipped(chunk, {seat_id: chunk.values_in(contributions[seat_id]) for seat_id in chunk.scales})
        out.copy_(mean).add_(0.0)
        return far if chunk.nbytes >= min(TELLING_BYTES, self._layout.nbytes // 4) else ()


def aggregator_named(name: object, *, prefers_bounds: bool = False) -> type[Aggregator]:
    kinds = {kind.name: kind for kind in (Aggregator, BoundingAggregator, ClippingAggregator)}
    kinds |= {"unbounded": Aggregator, "mean": BoundingAggregator if prefers_bounds else Aggregator}
    if isinstance(name, str) and (kind := kinds.get(name.strip().lower())):
        return kind
    raise ValueError(f'aggregator must be "mean", "bounded", "unbounded" or "clip", not {name!r}')


def _clipped(chunk: Chunk, values: Mapping[int, torch.Tensor]) -> tuple[torch.Tensor, tuple[int, ...]]:
    """Return the mean, and the seats that were clipped."""
    scales = chunk.scales | chunk.absent
    rows = torch.zeros(len(scales), *chunk.shape, dtype=torch.float64, device="cpu")
    for row, seat_id in zip(rows, chunk.scales, strict=False):
        row.copy_(_finite(seat_id, values[seat_id]))
    mean, far = clipping.clipped_mean(
        rows.clamp_(min=0) if chunk.is_non_negative else rows, rows.new_tensor([*scales.values()])
    )
    return mean, tuple(seat_id for row, seat_id in enumerate(scales) if row in far)


def _finite(seat_id: int, values: torch.Tensor) -> torch.Tensor:
    if not is_finite(values):
        raise NonFiniteContributionError(seat_id)
    return values
