"""What an attempt keeps of the audited shards, as they travelled, so that another voter can reduce them again."""

import collections
from collections.abc import Collection, Sequence

import blake3
import torch

from averaging.rounds.aggregators import Contributions
from averaging.rounds.coder import Coder


class Transcript:
    """Bytes that the coder can give again are not kept twice. With no `reducers` to audit, it keeps nothing."""

    def __init__(self, coder: Coder, reducers: Collection[int]) -> None:
        self.reducers = reducers
        self.layout = coder.layout
        self._coder = coder
        self._contributions: dict[int, Sequence[memoryview]] = {}
        self._means: dict[int, memoryview] = {}
        self._receipts: dict[int, blake3.blake3] = collections.defaultdict(blake3.blake3)

    def on_contributed(self, index: int, parts: Sequence[memoryview]) -> None:
        chunk = self.layout.chunks[index]
        if chunk.codec and chunk.reducer in self.reducers:
            self._contributions[index] = parts

    def on_mean(self, index: int, mean: memoryview, received: Contributions) -> None:
        """`received` is what this peer has made it from, if it is the reducer."""
        chunk = self.layout.chunks[index]
        if chunk.reducer not in self.reducers:
            return
        if chunk.codec or self._coder.result is None:
            self._means[index] = memoryview(bytes(mean))
        for seat_id, parts in received.items():
            for part in parts:
                self._receipts[seat_id].update(part.cast("B"))

    def contribution(self, index: int) -> Sequence[memoryview]:
        return self._contributions.get(index) or self._coder.contribution_again(index)

    def mean(self, index: int) -> memoryview:
        chunk = self.layout.chunks[index]
        if (result := self._coder.result) and index not in self._means:
            return result.bytes[chunk.start : chunk.stop]
        return self._means[index]

    def mean_values(self, index: int) -> torch.Tensor:
        chunk = self.layout.chunks[index]
        if (result := self._coder.result) and index not in self._means:
            return result.tensor(chunk.start, chunk.dtype, chunk.shape)
        return chunk.values_in([self._means[index]])

    def mean_hash(self, index: int) -> bytes:
        return blake3.blake3(self._means[index]).digest() if index in self._means else self._coder.hashes[index]

    def receipts(self) -> dict[int, bytes]:
        return {seat_id: hasher.digest(16) for seat_id, hasher in self._receipts.items()}
