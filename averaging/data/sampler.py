"""This peer's part of the run's data."""

import threading
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import blake3
import msgspec
from torch.utils.data import Sampler

from averaging.data.shuffle import shuffled
from averaging.limits import MAX_BLOCKS, MAX_DATASETS, MAX_PASSES
from averaging.protocol.run.passes import Pass, blocks_in, places_of
from averaging.protocol.wire.fields import Count, Name
from averaging.protocol.wire.messages import Taken

INDICES_AT_ONCE = 1024


class _Cursor(msgspec.Struct):
    """What is left of the block that this peer is reading."""

    number: Count = 0  # of its pass
    start: Count = 0
    stop: Count = 0


class _Saved(msgspec.Struct):
    number: Annotated[int, msgspec.Meta(ge=0, le=MAX_PASSES)]
    taken: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]+$", max_length=MAX_BLOCKS // 4)]
    cursor: _Cursor
    family: Name = ""


SavedPlaces = Annotated[dict[Name, _Saved], msgspec.Meta(max_length=2 * MAX_DATASETS)]


class DataShares:
    """Any thread may call it.

    :param lane: returns this peer's place among the members, and their number.
    :param post: tells them what is taken.
    """

    def __init__(self, lane: Callable[[], tuple[int, int]], post: Callable[[Taken], None]) -> None:
        self._lane = lane
        self._post = post
        self._lock = threading.Lock()
        self._reading = threading.Lock()  # each rank reads on a thread of its own
        self._passes: dict[str, Pass] = {}  # by dataset, also those that only others have read so far
        self._cursors: dict[str, _Cursor] = {}
        self._ready: dict[str, list[int]] = {}  # the next indices of each cursor, last first
        self._seeds: dict[int, list[int]] = {}  # by size, as this peer has asked for them
        self._families: dict[str, str] = {}  # by dataset

    def sampler(self, size: int, seed: int) -> "SwarmSampler":
        return SwarmSampler(self.reader(size, seed))

    def reader(self, size: int, seed: int) -> Callable[[], int]:
        """Return what gives the next index."""
        with self._lock:
            if seed not in (seeds := self._seeds.setdefault(size, [])):
                if sum(map(len, self._seeds.values())) >= MAX_DATASETS:
                    raise ValueError(f"A run can share at most {MAX_DATASETS} samplers. One is enough for all epochs.")
                seeds.append(seed)
            family = f"{size} #{seeds.index(seed)}"
        own = blake3.blake3(f"{size} {seed}".encode()).hexdigest(8)
        return lambda: self._next(own, family, size)

    def on_taken(self, news: Taken) -> None:
        with self._lock:
            if news.dataset in self._passes or news.dataset in self._cursors or len(self._passes) < MAX_DATASETS:
                self._passes.setdefault(news.dataset, Pass()).merge(news.number, int.from_bytes(news.blocks, "little"))
                if news.family:
                    self._families.setdefault(news.dataset, news.family)

    def passes(self) -> dict[str, Any]:
        """Return what the run has read, without this peer's own place in it."""
        return {dataset: each | {"cursor": {}} for dataset, each in self.state_dict().items()}

    def read_on(self, saved: SavedPlaces) -> None:
        """Count as read what a run's state lists so."""
        for dataset, each in saved.items():
            self.on_taken(
                Taken(dataset, each.number, int(each.taken, 16).to_bytes(MAX_BLOCKS // 8, "little"), each.family)
            )

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            saved = {
                dataset: _Saved(
                    each.number,
                    f"{each.taken:x}",
                    self._cursors.get(dataset, _Cursor()),
                    self._families.get(dataset, ""),
                )
                for dataset, each in self._passes.items()
            }
            return dict(msgspec.to_builtins(saved))

    def load(self, saved: SavedPlaces) -> None:
        """A peer that is alone goes back to where it was. Otherwise, what has been taken since stays so."""
        is_alone = self._lane()[1] == 1
        with self._lock:
            self._ready.clear()
            self._cursors = {dataset: _Cursor() for dataset in self._cursors}
            if is_alone:
                self._passes.clear()
                self._families.clear()
            for dataset, each in saved.items():
                self._passes.setdefault(dataset, Pass()).merge(each.number, int(each.taken, 16))
                self._families[dataset] = each.family or self._families.get(dataset, "")
                if each.cursor.stop:
                    self._cursors[dataset] = each.cursor
        self.announce()

    def announce(self) -> None:
        with self._lock:
            for dataset in self._passes:
                self._announce(dataset)

    def _next(self, own: str, family: str, size: int) -> int:
        with self._reading:
            return self._read(self._dataset_for(own, family), size)

    def _dataset_for(self, own: str, family: str) -> str:
        """Peers that have given other seeds take one order: the one that is there, or of several the first by name."""
        with self._lock:
            known = [dataset for dataset, each in self._families.items() if each == family and dataset in self._passes]
            dataset = own if own in self._passes and own not in known else min(known, default=own)
            self._families[dataset] = self._families.get(dataset) or family
            self._cursors.setdefault(dataset, _Cursor())
            return dataset

    def _read(self, dataset: str, size: int) -> int:
        cursor = self._cursors[dataset]
        lane = self._lane() if cursor.start >= min(cursor.stop, size) else None  # not under our lock, as it takes one
        with self._lock:
            if lane:
                current = self._passes.setdefault(dataset, Pass())
                places = places_of(current.take(blocks_in(size), *lane), size)
                cursor = self._cursors[dataset] = _Cursor(current.number, places.start, places.stop)
                self._announce(dataset)
            if not self._ready.get(dataset):
                places = range(cursor.start, min(cursor.stop, size))[:INDICES_AT_ONCE]
                self._ready[dataset] = shuffled(places, size, f"{dataset} {cursor.number}")[::-1]
            cursor.start += 1
            return self._ready[dataset].pop()

    def _announce(self, dataset: str) -> None:
        current = self._passes[dataset]
        blocks = current.taken.to_bytes(MAX_BLOCKS // 8, "little").rstrip(b"\0")
        self._post(Taken(dataset, current.number, blocks, self._families.get(dataset, "")))


class SwarmSampler(Sampler[int]):
    """It has no end and no length. A new iterator goes on where the last one stopped."""

    def __init__(self, next_index: Callable[[], int]) -> None:
        self._next_index = next_index

    def __iter__(self) -> Iterator[int]:
        return iter(self._next_index, None)
