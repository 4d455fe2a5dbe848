"""Watches the traffic of a round, to learn how fast this peer's link is."""

import asyncio
import time

from averaging.protocol.rates import Sample, link_rate
from peers.roster import Roster

FIRST_INTERVAL = 0.01
SAMPLES_PER_DOUBLING = 50  # the interval grows with the round, so a long one has few samples


class Meter:
    def __init__(self, roster: Roster) -> None:
        self.rate: float | None = None  # of the latest round that could tell
        self._roster = roster
        self._samples: list[Sample] = []
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self.stop()
        self._samples = []
        self._sample()

    def stop(self, *, learn: bool = False) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            if learn:
                self.rate = link_rate([*self._samples, (time.monotonic(), *self._roster.traffic())]) or self.rate

    def _sample(self) -> None:
        self._samples.append((time.monotonic(), *self._roster.traffic()))
        interval = max(FIRST_INTERVAL, (self._samples[-1][0] - self._samples[0][0]) / SAMPLES_PER_DOUBLING)
        self._timer = asyncio.get_running_loop().call_later(interval, self._sample)
