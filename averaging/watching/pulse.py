"""Notices that this process has not been running: frozen, suspended or swapped out."""

import threading
import time
from typing import Self

from averaging.timeouts import AWAY_SECONDS, PULSE_SECONDS
from peers.loop import BackgroundThread


class Pulse:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last = time.time()  # the wall clock, which runs on while a machine sleeps
        self._missed = 0.0
        self._has_ended = threading.Event()

    def __enter__(self) -> Self:
        BackgroundThread(self._run, "pulse").start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()

    def take_missed(self) -> float:
        """Return the seconds that it has been away since the last call."""
        self._beat()
        with self._lock:
            missed, self._missed = self._missed, 0.0
        return missed

    def _run(self) -> None:
        while not self._has_ended.wait(PULSE_SECONDS):
            self._beat()

    def _beat(self) -> None:
        with self._lock:
            before, self._last = self._last, time.time()
            self._missed += self._last - before if self._last - before > AWAY_SECONDS else 0.0
