"""A barrier that blocks no thread of the swarm's owner, and does not wait for peers that are gone."""

import threading
from collections.abc import Callable, Iterable


class Barrier:
    def __init__(self, ranks: Iterable[int]) -> None:
        self._expected = set(ranks)
        self._is_broken = False
        self._waiting: dict[int, Callable[[bool], None]] = {}
        self._lock = threading.Lock()

    def arrive(self, rank: int, release: Callable[[bool], None]) -> None:
        """`release` is called with whether everyone came."""
        with self._lock:
            self._waiting[rank] = release
        self._open_if_due()

    def leave(self, rank: int) -> None:
        with self._lock:
            self._expected.discard(rank)
        self._open_if_due()

    def abort(self) -> None:
        self._is_broken = True
        self._open_if_due()

    def _open_if_due(self) -> None:
        with self._lock:
            if not (self._is_broken or self._expected <= self._waiting.keys()):
                return
            waiting, self._waiting = self._waiting, {}
        for release in waiting.values():
            release(not self._is_broken)
