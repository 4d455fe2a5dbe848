"""A link's speed, judged from the bytes that crossed it during a round."""

import bisect
from collections.abc import Sequence

MIN_BYTES = 512 << 10
MIN_SECONDS = 0.08
WINDOW_FRACTION = 0.15  # of the round. A shorter window would mistake a burst out of some buffer for speed.

Sample = tuple[float, int, int]  # a time, and the bytes that had been uploaded and downloaded by then


def link_rate(samples: Sequence[Sample]) -> float | None:
    """Return the lesser of the peak upload and download rates in bytes a second, if the round can tell.

    Averages would not do: a fast peer spends most of a round waiting for the slowest.
    """
    times, *totals = zip(*samples, strict=True)
    if times[-1] - times[0] < MIN_SECONDS:
        return None
    peaks = [_peak(times, total) for total in totals if total[-1] - total[0] >= MIN_BYTES]
    return min(peaks, default=None)


def _peak(times: Sequence[float], totals: Sequence[float]) -> float:
    moving = [time for time, total, before in zip(times[1:], totals[1:], totals, strict=False) if total > before]
    window = max(MIN_SECONDS / 2, (moving[-1] - times[0]) * WINDOW_FRACTION)
    ends = (bisect.bisect_left(times, time + window) for time in times)
    return max(
        (totals[end] - totals[start]) / (times[end] - times[start])
        for start, end in enumerate(ends)
        if end < len(times)
    )
