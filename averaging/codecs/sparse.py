"""The largest values of each block, at two bits each, with their places in Elias-Fano coding."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from averaging.codecs.base import Codec
from averaging.codecs.builtin import CODECS, Blockwise

BLOCK = 4096
VALUE_BITS = 2  # a sign, and which of the block's two magnitudes


@dataclass(frozen=True)
class TopK(Blockwise):
    """A block's codes are a bit string: the places' high bits in unary, then each entry's low bits and value.

    The unary part has a 1 for each entry, so a block with fewer than `kept` values that are not zero lists only those.
    """

    name = "top-k"
    is_sparse = True
    block = BLOCK
    header_values = 2

    kept: int  # of each block
    error_decay: float = 1.0

    def settings(self) -> dict[str, Any]:
        return {"kept": self.kept}

    def nbytes(self, count: int, dtype: torch.dtype) -> int:
        return -(-count // BLOCK) * (self.header_values * dtype.itemsize + -(-self._code_bits // 8))

    def for_second_moments(self) -> None:
        return None

    def for_whole_values(self) -> None:
        return None

    @property
    def _low_bits(self) -> int:
        return (BLOCK // self.kept).bit_length() - 1

    @property
    def _unary_bits(self) -> int:
        return self.kept + (BLOCK >> self._low_bits)

    @property
    def _code_bits(self) -> int:
        return self._unary_bits + self.kept * (self._low_bits + VALUE_BITS)

    def _encode(self, blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        largest, places = blocks.abs().topk(self.kept, sorted=False)
        places = torch.where(largest > 0, places, BLOCK).sort().values
        is_listed = places < BLOCK
        values = blocks.gather(1, places.clamp(max=BLOCK - 1)) * is_listed
        sizes = values.abs()
        is_large = sizes > _mean(sizes, is_listed)
        magnitudes = torch.cat([_mean(sizes, is_listed & ~is_large), _mean(sizes, is_large)], dim=1)

        ranks = torch.arange(self.kept, device=blocks.device)
        unary = blocks.new_zeros(len(blocks), self._unary_bits, dtype=torch.uint8)
        unary.scatter_(1, (places >> self._low_bits) + ranks, is_listed.to(torch.uint8))
        entries = (places << VALUE_BITS) | (is_large.long() << 1) | (values < 0).long()
        bits = torch.cat([unary, _bits_of(entries.to(torch.int16), self._low_bits + VALUE_BITS)], dim=1)
        return magnitudes, _numbers_in(functional.pad(bits, (0, -self._code_bits % 8)), 8, torch.uint8)

    def _decode(self, headers: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        """A block whose places are too many, out of range or out of order becomes NaN, which needs no wait to find."""
        bits = _bits_of(codes, 8)
        unary = bits[:, : self._unary_bits].long()
        entries = _numbers_in(bits[:, self._unary_bits : self._code_bits], self._low_bits + VALUE_BITS, torch.int64)
        ones = unary.cumsum(1)
        zeros_before = torch.arange(1, self._unary_bits + 1, device=codes.device) - ones
        slots = torch.where(unary.bool(), ones - 1, self.kept).clamp_(max=self.kept)  # the last takes what is no entry
        highs = ones.new_zeros(len(codes), self.kept + 1).scatter_(1, slots, zeros_before)[:, :-1]
        is_listed = torch.arange(self.kept, device=codes.device) < ones[:, -1:]
        places = (highs << self._low_bits) | (entries >> VALUE_BITS)

        is_disordered = functional.pad(places.diff(), (1, 0), value=1) <= 0
        is_unsound = (is_listed & (is_disordered | (places >= BLOCK))).any(1, keepdim=True) | (ones[:, -1:] > self.kept)
        sizes = headers.gather(1, (entries >> 1) & 1)
        values = torch.where(entries & 1 == 1, -sizes, sizes)
        dense = headers.new_zeros(len(codes), BLOCK + 1)
        dense.scatter_(1, torch.where(is_listed, places, BLOCK).clamp_(max=BLOCK), values)
        return torch.where(is_unsound, torch.nan, dense[:, :BLOCK])


def codec_described_as(description: str) -> Codec | None:
    """For an assistant, which has only the built-in ones."""
    found = re.fullmatch(r"top-k\(kept=([1-9][0-9]{0,3})\)", description)
    return TopK(int(found[1])) if found and int(found[1]) <= BLOCK else CODECS.get(description)


def _mean(sizes: torch.Tensor, is_counted: torch.Tensor) -> torch.Tensor:
    shares = is_counted.to(sizes.dtype) / is_counted.sum(1, keepdim=True).clamp_(min=1)
    return (sizes * shares).sum(1, keepdim=True).clamp_(max=torch.finfo(sizes.dtype).max)


def _bits_of(numbers: torch.Tensor, width: int) -> torch.Tensor:
    """Return each row's lowest `width` bits of each number, lowest first."""
    shifts = torch.arange(width, dtype=numbers.dtype, device=numbers.device)
    return ((numbers.unsqueeze(2) >> shifts) & 1).to(torch.uint8).flatten(1)


def _numbers_in(bits: torch.Tensor, width: int, dtype: torch.dtype) -> torch.Tensor:
    shifts = torch.arange(width, dtype=torch.int16, device=bits.device)
    return (bits.reshape(len(bits), -1, width).to(torch.int16) << shifts).sum(2, dtype=torch.int16).to(dtype)
