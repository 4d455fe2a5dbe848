"""How many TCP connections a link needs. No I/O and no clock.

Loss holds each connection to a rate that falls with the round trip. That shows as full congestion windows with no queue
behind them. A link that is simply full has a queue, or else gains nothing from more connections.
"""

import math
import statistics
from collections.abc import Sequence

from peers.limits import MAX_STRIPES
from peers.timeouts import (
    FIRST_STRIPING_PAUSE_SECONDS,
    LEAST_EPOCH_SECONDS,
    LEAST_QUEUE_SECONDS,
    MAX_STRIPING_PAUSE_SECONDS,
    SPARE_STRIPE_SECONDS,
)
from peers.transport.paths import Flow

EPOCH_ROUND_TRIPS = 5
QUEUE_SHARE = 0.2  # of the round trip, past which the link counts as full
GAIN = 1.15  # that more connections must bring, to be kept
TRIAL_EPOCHS = 3


class Striping:
    def __init__(self) -> None:
        self.wanted = 1
        self._began = self._sampled = self._paused_until = -math.inf
        self._bytes_before = 0
        self._samples: list[bool] = []  # whether loss was the limit
        self._trial: tuple[int, float, int] | None = None  # the number and the rate before it, and the epochs left
        self._pause = FIRST_STRIPING_PAUSE_SECONDS
        self._contented_seconds = 0.0

    def on_sample(self, flows: Sequence[Flow], delivered: int, now: float) -> None:
        """Call it often while the link has much to send. `delivered` counts bytes from the link's start."""
        epoch = max(LEAST_EPOCH_SECONDS, EPOCH_ROUND_TRIPS * min(each.least_round_trip for each in flows))
        if now - self._sampled > epoch:
            self._begin(delivered, now)
        self._sampled = now
        self._samples.append(_is_held_back_by_loss(flows))
        if (seconds := now - self._began) >= epoch:
            if statistics.mean(self._samples) < 0.5:
                self._on_contented(seconds)
            elif len(flows) >= self.wanted:
                self._on_held_back(len(flows), (delivered - self._bytes_before) / seconds, now)
            self._begin(delivered, now)

    def _begin(self, delivered: int, now: float) -> None:
        self._began, self._bytes_before, self._samples = now, delivered, []

    def _on_contented(self, seconds: float) -> None:
        self._trial = None
        self._contented_seconds += seconds
        if self._contented_seconds > SPARE_STRIPE_SECONDS:
            self._contented_seconds = 0.0
            self.wanted = max(1, self.wanted - 1)

    def _on_held_back(self, count: int, rate: float, now: float) -> None:
        self._contented_seconds = 0.0
        if self._trial and rate < GAIN * self._trial[1]:
            before, rate_before, left = self._trial
            self._trial = (before, rate_before, left - 1) if left > 1 else None
            if self._trial is None:
                self.wanted = before
                self._paused_until = now + self._pause
                self._pause = min(MAX_STRIPING_PAUSE_SECONDS, 2 * self._pause)
        elif now >= self._paused_until and count < MAX_STRIPES:
            self._trial = self.wanted, rate, TRIAL_EPOCHS
            self.wanted = min(MAX_STRIPES, 2 * count)
        else:
            self._trial = None


def _is_held_back_by_loss(flows: Sequence[Flow]) -> bool:
    least = min(each.least_round_trip for each in flows)
    queue = statistics.median_low(each.round_trip for each in flows) - least
    has_queue = queue > max(LEAST_QUEUE_SECONDS, QUEUE_SHARE * least)
    are_full = 4 * sum(each.is_full for each in flows) > 3 * len(flows)
    return least > LEAST_QUEUE_SECONDS and are_full and not has_queue and any(each.has_lost for each in flows)
