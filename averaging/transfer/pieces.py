"""Which pieces a download lacks, and which of them to ask each donor for. No I/O and no clock.

A piece is known by its hash. So any peer can give it that has the same bytes, and equal pieces are fetched once.
"""

import collections
from collections.abc import Collection

from averaging.limits import MAX_PIECES_AT_ONCE
from averaging.protocol.wire.state_messages import STATE_CHUNK_BYTES
from averaging.transfer.image import Image


class Stock:
    """What one donor holds. Its spans are ranges of its own pieces."""

    def __init__(self, image: Image, *, from_the_end: bool) -> None:
        self.image = image
        self.asked: dict[int, range] = {}  # by their first piece
        self.from_the_end = from_the_end  # so that it meets the others last
        self._seen: set[int] = set()  # a donor gives each piece once
        self.rewind()

    def rewind(self) -> None:
        self._left = collections.deque(index for index in range(len(self.image.pieces)) if index not in self._seen)

    def next_span(self, is_wanted: Collection[bytes]) -> range | None:
        """Small pieces that follow each other travel in one message."""
        left, image = self._left, self.image
        end, take = (-1, left.pop) if self.from_the_end else (0, left.popleft)
        while left and image.hash_of(left[end]) not in is_wanted:
            take()
        chosen: list[int] = []
        nbytes = 0
        while left and len(chosen) < MAX_PIECES_AT_ONCE and image.hash_of(left[end]) in is_wanted:
            nbytes += image.pieces[left[end]].nbytes
            if chosen and (nbytes > STATE_CHUNK_BYTES or abs(left[end] - chosen[-1]) > 1):
                break
            chosen.append(take())
        if not chosen:
            return None
        self._seen.update(chosen)
        span = self.asked[min(chosen)] = range(min(chosen), max(chosen) + 1)
        return span

    def hashes_in(self, span: range) -> list[bytes]:
        return [self.image.hash_of(index) for index in span]


class Shortfall:
    def __init__(self, image: Image) -> None:
        self.image = image
        self.missing: dict[bytes, list[int]] = {}  # where each belongs
        for index in sorted(image.missing):
            self.missing.setdefault(image.hash_of(index), []).append(index)
        self.unasked = set(self.missing)
        self.done_bytes = image.nbytes - sum(image.pieces[index].nbytes for index in image.missing)

    def ask(self, stock: Stock, *, races: bool = False) -> range | None:
        """With `races`, it may be a span that another donor has been asked for."""
        if span := stock.next_span(self.missing if races else self.unasked):
            self.unasked.difference_update(stock.hashes_in(span))
        return span

    def on_donor_lost(self, stock: Stock) -> None:
        self.unasked.update(
            each for span in stock.asked.values() for each in stock.hashes_in(span) if each in self.missing
        )

    def fill(self, stock: Stock, span: range, data: memoryview) -> bool:
        """Return whether the bytes are those that were promised. It may run on any one thread."""
        base = stock.image.pieces[span.start].offset
        for theirs in span:
            piece = stock.image.pieces[theirs]
            for ours in self.missing.get(stock.image.hash_of(theirs), ()):
                if not self.image.fill(ours, data[piece.offset - base :][: piece.nbytes]):
                    return False
        return True

    def on_filled(self, stock: Stock, span: range) -> None:
        stock.asked.pop(span.start, None)
        for each in stock.hashes_in(span):
            self.unasked.discard(each)
            self.done_bytes += sum(self.image.pieces[index].nbytes for index in self.missing.pop(each, ()))
