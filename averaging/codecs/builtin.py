"""Values in fewer bytes. Decoding uses only exactly rounded operations, so every processor gets the same bits."""

import abc
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from averaging.codecs.base import Codec

_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}
FIRST_SPLIT = 0.78  # times the mean of the sizes, each weighted by itself. That is best for normal values.


class Blockwise(Codec):
    """A block's header, then its codes. All the headers come first, which keeps both parts aligned."""

    block: int
    bits: int
    header_values: int

    def nbytes(self, count: int, dtype: torch.dtype) -> int:
        blocks = -(-count // self.block)
        return blocks * (self.header_values * dtype.itemsize + self.block * self.bits // 8)

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        padding = -len(values) % self.block
        headers, codes = self._encode(
            (functional.pad(values, (0, padding)) if padding else values).view(-1, self.block)
        )
        return torch.cat([headers.reshape(-1).view(torch.uint8), codes.reshape(-1).view(torch.uint8)])

    def decode(self, data: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
        blocks = -(-count // self.block)
        split = blocks * self.header_values * dtype.itemsize
        headers = data[:split].view(dtype).view(blocks, -1)
        return self._decode(headers, data[split:].view(blocks, -1)).view(-1)[:count]

    def for_second_moments(self) -> Codec | None:
        return Logarithms(max(8, self.bits))

    def for_whole_values(self) -> Codec | None:
        return self if self.bits >= 8 else CODECS["int8"]

    def settings(self) -> dict[str, Any]:
        return {}  # the name says it all

    @abc.abstractmethod
    def _encode(self, blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]: ...

    @abc.abstractmethod
    def _decode(self, headers: torch.Tensor, codes: torch.Tensor) -> torch.Tensor: ...


@dataclass(frozen=True)
class Integers(Blockwise):
    """Whole multiples of each block's step. Zero stays exactly zero."""

    bits: int
    block: int
    header_values: int = 1

    def _encode(self, blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        most = 2 ** (self.bits - 1) - 1
        limits = torch.finfo(blocks.dtype)
        steps = (blocks.abs().amax(1, keepdim=True) / most).clamp_(limits.tiny, limits.max / (most + 1))
        codes = (blocks / steps).round_().clamp_(-most, most).to(torch.int8)
        if self.bits == 4:
            low, high = codes.chunk(2, dim=1)
            codes = (high << 4) | (low & 15)
        return steps, codes

    def _decode(self, headers: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        codes = codes.view(torch.int8)
        if self.bits == 4:
            codes = torch.cat([(codes << 4) >> 4, codes >> 4], dim=1)
        return codes.to(headers.dtype).mul_(headers)


@dataclass(frozen=True)
class Int2(Blockwise):
    """A sign, and one of two magnitudes: the means of the block's small values and of its large ones.

    If a block holds a zero, its small magnitude is zero. The header has the upper half of each magnitude's bits.
    """

    name = "int2"
    bits = 2
    block = 256
    header_values = 1

    def _encode(self, blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        limits = torch.finfo(blocks.dtype)
        sizes = blocks.abs()
        has_no_zero = sizes.amin(1, keepdim=True) > 0
        unit = sizes.amax(1, keepdim=True).clamp_(min=limits.tiny)
        sizes /= unit  # so that no sum overflows
        split = FIRST_SPLIT * sizes.norm(dim=1, keepdim=True).square_() / sizes.sum(1, keepdim=True).clamp_(min=1e-30)
        is_large, scratch = torch.empty_like(sizes), torch.empty_like(sizes)  # floats are much faster than booleans
        for _ in range(2):  # steps of Lloyd's algorithm
            count = torch.gt(sizes, split, out=is_large).sum(1, keepdim=True)
            large = torch.mul(sizes, is_large, out=scratch).sum(1, keepdim=True) / count.clamp(min=1)
            small = scratch.sub_(sizes).sum(1, keepdim=True).abs_() / (self.block - count).clamp_(min=1) * has_no_zero
            split = (small + large) / 2
        half = 4 * blocks.dtype.itemsize
        magnitudes = (torch.cat([small, large], dim=1) * unit).clamp_(max=0.99 * limits.max)
        low, high = ((magnitudes.view(_BITS[blocks.dtype]) + (1 << half - 1)) >> half).chunk(2, dim=1)
        one, two, three, four = torch.lt(blocks, 0, out=scratch).add_(is_large, alpha=2).chunk(4, dim=1)
        return (high << half) | low, one.add(two, alpha=4).add_(three, alpha=16).add_(four, alpha=64).to(torch.uint8)

    def _decode(self, headers: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        half, both = 4 * headers.dtype.itemsize, headers.view(_BITS[headers.dtype])
        small, large = (both << half).view(headers.dtype), (both >> half << half).view(headers.dtype)
        choices = torch.cat([codes, codes >> 2, codes >> 4, codes >> 6], dim=1).bitwise_and_(3)
        return torch.cat([small, -small, large, -large], dim=1).gather(1, choices.long())


@dataclass(frozen=True)
class Halves(Blockwise):
    """16-bit floats, times a power of two for each block, so that their range is no limit."""

    dtype: torch.dtype
    bits: int = 16
    block: int = 512
    header_values: int = 1

    def _encode(self, blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        limits = torch.finfo(blocks.dtype)
        largest = blocks.abs().amax(1, keepdim=True).clamp_(min=limits.tiny * 2**15)
        mantissas, _ = torch.frexp(largest)
        scales = largest / 2**15 / mantissas  # a power of two that puts the largest value just below 2 ** 15
        headroom = 1 - torch.finfo(self.dtype).eps  # or a value could round to infinity
        most = (limits.max / scales).clamp_(max=2**16) * headroom
        return scales, (blocks / scales).clamp_(-most, most).to(self.dtype)

    def _decode(self, headers: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        return codes.view(self.dtype).to(headers.dtype).mul_(headers)


@dataclass(frozen=True)
class Logarithms(Blockwise):
    """For values that are never negative and span many orders of magnitude. Only zero becomes zero.

    A positive float's bits, read as an integer, grow almost like its logarithm, and integer arithmetic is exact.
    """

    bits: int
    block: int = 256
    header_values: int = 2

    def _encode(self, blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logs = blocks.view(_BITS[blocks.dtype])
        is_positive = blocks > 0
        highest = logs.amax(1, keepdim=True).clamp_(min=1)
        lowest = torch.where(is_positive, logs, highest).amin(1, keepdim=True)
        levels = 2 ** min(self.bits, 15) - 2
        steps = ((highest - lowest) // levels).add_(1)
        codes = ((logs.clamp(lowest) - lowest + steps // 2) // steps).clamp_(max=(highest - lowest) // steps).add_(1)
        return torch.cat([lowest, steps], dim=1), codes.mul_(is_positive).to(
            torch.uint8 if self.bits == 8 else torch.int16
        )

    def _decode(self, headers: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        lowest, steps = headers.view(_BITS[headers.dtype]).chunk(2, dim=1)
        codes = (codes if self.bits == 8 else codes.view(torch.int16)).to(steps.dtype)
        return (codes - 1).mul_(steps).add_(lowest).mul_(codes > 0).clamp_(min=0).view(headers.dtype)


class Fp16(Halves):
    name = "fp16"


class Bf16(Halves):
    name = "bf16"


class Int8(Integers):
    name = "int8"


class Int4(Integers):
    name = "int4"


CODECS: dict[str, Codec] = {
    each.name: each
    for each in (Fp16(torch.float16), Bf16(torch.bfloat16), Int8(8, block=256), Int4(4, block=128), Int2())
}
