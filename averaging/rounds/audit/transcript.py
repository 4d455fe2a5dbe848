"""What an attempt keeps of the audited shards, as they travelled, so that another voter can reduce them again."""

from collections.abc import Iterable, Mapping, Sequence

import blake3
import torch

from averaging.rounds.aggregators import Contributions
from averaging.rounds.coder import Coder


class Transcript:
    """Bytes that the coder can give again are not kept twice. With no audit, it keeps nothing."""

    def __init__(self, coder: Coder, *, is_audited: bool) -> None:
        self.is_audited = is_audited
        self.layout = coder.layout
        self._coder = coder
        self._contributions: dict[int, Sequence[memoryview]] = {}
        self._means: dict[int, memoryview] = {}
        self._receipts: dict[int, dict[int, bytes]] = {}  # by chunk, and by seat

    def on_contributed(self, index: int, parts: Sequence[memoryview]) -> None:
        chunk = self.layout.chunks[index]
        if chunk.codec and self.is_audited:
            self._contributions[index] = parts

    def on_mean(self, index: int, mean: memoryview, received: Contributions) -> None:
        """`received` is what this peer has made it from, if it is the reducer."""
        chunk = self.layout.chunks[index]
        if not self.is_audited:
            return
        if chunk.codec or self._coder.result is None:
            self._means[index] = memoryview(bytes(mean))
        self._receipts[index] = {seat_id: hash_of(parts) for seat_id, parts in received.items()}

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

    def receipts(self, indices: Iterable[int]) -> dict[int, bytes]:
        return by_seat(self._receipts[index] for index in indices)


def hash_of(parts: Iterable[memoryview]) -> bytes:
    hasher = blake3.blake3()
    for part in parts:
        hasher.update(part.cast("B"))
    return hasher.digest()


def by_seat(chunks: Iterable[Mapping[int, bytes]]) -> dict[int, bytes]:
    """Return one hash of all that each seat has sent, from those of each chunk."""
    hashers: dict[int, blake3.blake3] = {}
    for hashes in chunks:
        for seat_id, each in hashes.items():
            hashers.setdefault(seat_id, blake3.blake3()).update(each)
    return {seat_id: hasher.digest(16) for seat_id, hasher in hashers.items()}
