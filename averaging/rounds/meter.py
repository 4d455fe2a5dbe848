"""Watches the traffic of a round, to learn how fast this peer's link is, and paces the next round by that.

Where rounds leave the uplink idle for much of the time, downloads from this peer wait for those pauses.
"""

import asyncio
import time

from averaging.protocol.round.rates import Sample, Uplink, expected_rates, link_rate, slack
from averaging.protocol.wire.messages import Plan, Seat
from averaging.timeouts import HOLD_UP_SECONDS
from peers.mesh.roster import Roster

FIRST_INTERVAL = 0.01
TIMER_RESOLUTION = 0.001
LEAP = 1.5
BUSY_SHARE = 0.7  # of the time in rounds, past which a download that gave way to them would not gain on the run
SAMPLES_PER_DOUBLING = 50  # the interval grows with the round, so a long one has few samples


class Meter:
    def __init__(self, roster: Roster) -> None:
        self.rate: float | None = None  # of the latest round that could tell
        self.trusted_rate: float | None = None
        self.lag = self._total_lag = 0.0
        self.uplink = Uplink()
        self._roster = roster
        self._seconds = self._favours_until = 0.0  # the former of the last round
        self._seat: Seat | None = None
        self._samples: list[Sample] = []
        self._timer: asyncio.TimerHandle | None = None

    def start(self, plan: Plan) -> None:
        self.stop()
        self._roster.expect(expected_rates(plan, self._roster.me), slack(plan))
        self._seat = plan.seats[plan.seat_ids[self._roster.me]]
        now = time.monotonic()
        has_pauses = self._samples and self._seconds < BUSY_SHARE * (now - self._samples[0][0])
        self._favours_until = (
            now + 2 * self._seconds + HOLD_UP_SECONDS if has_pauses and not self._seat.offer.is_assistant else 0.0
        )
        self._roster.favour(plan.seat_ids if self._favours_until else None)
        self._samples = []
        self._total_lag = 0.0
        self._sample()

    def stop(self, *, learn: bool = False) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._roster.expect({}, 0.0)
            samples = [*self._samples, (time.monotonic(), *self._roster.traffic())]
            self._roster.favour(None)
            if learn and self._seat:
                self._seconds = samples[-1][0] - samples[0][0]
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
        if 0 < self._favours_until < self._samples[-1][0]:  # it waits for something else than the uplink
            self._favours_until = 0.0
            self._roster.favour(None)
        interval = max(FIRST_INTERVAL, (self._samples[-1][0] - self._samples[0][0]) / SAMPLES_PER_DOUBLING)
        self._timer = asyncio.get_running_loop().call_later(interval, self._sample)
