"""Watches the traffic of a round, to learn how fast this peer's link is, and paces the next round by that."""

import asyncio
import time

from averaging.protocol.round.rates import Sample, Uplink, expected_rates, link_rate, slack
from averaging.protocol.wire.messages import Plan, Seat
from peers.mesh.roster import Roster

FIRST_INTERVAL = 0.01
TIMER_RESOLUTION = 0.001
LEAP = 1.5
SAMPLES_PER_DOUBLING = 50  # the interval grows with the round, so a long one has few samples


class Meter:
    def __init__(self, roster: Roster) -> None:
        self.rate: float | None = None  # of the latest round that could tell
        self.trusted_rate: float | None = None
        self.lag = self._total_lag = 0.0
        self.uplink = Uplink()
        self._roster = roster
        self._seat: Seat | None = None
        self._samples: list[Sample] = []
        self._timer: asyncio.TimerHandle | None = None

    def start(self, plan: Plan) -> None:
        self.stop()
        self._roster.expect(expected_rates(plan, self._roster.me, self._roster.direct_partners), slack(plan))
        self._seat = plan.seats[plan.seat_ids[self._roster.me]]
        self._samples = []
        self._total_lag = 0.0
        self._sample()

    def stop(self, *, learn: bool = False) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._roster.expect({}, 0.0)
            samples = [*self._samples, (time.monotonic(), *self._roster.traffic())]
            if learn and self._seat:
                self.uplink.on_round(samples, self._seat)
            if learn and (rate := link_rate(samples)):
                # A link that has recovered shows only what its small shard asks of it, so we measure afresh.
                has_leapt = self.trusted_rate is not None and rate > LEAP * self.trusted_rate
                self.rate = rate
                self.trusted_rate = None if has_leapt else rate
                self.lag = self._total_lag / len(self._samples)

    def _sample(self) -> None:
        if self._timer:
            self._total_lag += max(0.0, time.monotonic() - self._timer.when() - TIMER_RESOLUTION)
        self._samples.append((time.monotonic(), *self._roster.traffic()))
        interval = max(FIRST_INTERVAL, (self._samples[-1][0] - self._samples[0][0]) / SAMPLES_PER_DOUBLING)
        self._timer = asyncio.get_running_loop().call_later(interval, self._sample)
