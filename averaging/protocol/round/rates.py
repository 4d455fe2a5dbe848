"""A link's speed, judged from the bytes that crossed it during a round, and what to expect of it in the next."""

import bisect
import collections
import math
from collections.abc import Callable, Collection, Iterable, Sequence

from averaging.protocol.wire.messages import AveragingMode, Plan, Seat
from averaging.timeouts import LEAD_SECONDS, LEAST_MEASURED_SECONDS, QUEUE_SECONDS

MIN_BYTES = 512 << 10
WINDOW_FRACTION = 0.15  # of the round. A shorter window would mistake a burst out of some buffer for speed.
BURST_SECONDS = 1.0  # for which a reducer fills its uplink, also in a round that others hold back
REMEMBERED_ROUNDS = 16
LAGS_PER_ANSWER = 6
LEAD_ROUND_TRIPS = 1.5
FAST_LINK = 50e6  # bytes a second. Past this the processor is the limit, and pacing only adds to its work.

Sample = tuple[float, int, int]  # a time, and the bytes that had been uploaded and downloaded by then


def link_rate(samples: Sequence[Sample]) -> float | None:
    """Return the lesser of the peak upload and download rates in bytes a second, if the round can tell.

    Averages would not do: a fast peer spends most of a round waiting for the slowest.
    """
    times, *totals = zip(*samples, strict=True)
    if times[-1] - times[0] < LEAST_MEASURED_SECONDS:
        return None
    peaks = [_peak(times, total, WINDOW_FRACTION) for total in totals if total[-1] - total[0] >= MIN_BYTES]
    return min(peaks, default=None)


class Uplink:
    """What a peer's uplink could carry. A round shows only as much as it asks, so this is the best of the last few."""

    def __init__(self) -> None:
        self._peaks: collections.deque[float] = collections.deque(maxlen=REMEMBERED_ROUNDS)

    @property
    def rate(self) -> float:
        return max(self._peaks, default=0.0)

    def on_round(self, samples: Sequence[Sample], seat: Seat) -> None:
        times, uploaded, _ = zip(*samples, strict=True)
        if times[-1] - times[0] < LEAST_MEASURED_SECONDS or uploaded[-1] - uploaded[0] < MIN_BYTES:
            return
        peak = _peak(times, uploaded, 0.5, BURST_SECONDS)
        if seat.share and not seat.offer.is_assistant and 2 * peak < self.rate:
            self._peaks.clear()  # so that a link that has become slow costs only one round
        self._peaks.append(peak)


def _peak(times: Sequence[float], totals: Sequence[float], fraction: float, longest: float = math.inf) -> float:
    moving = [time for time, total, before in zip(times[1:], totals[1:], totals, strict=False) if total > before]
    window = max(LEAST_MEASURED_SECONDS / 2, min(longest, (moving[-1] - times[0]) * fraction))
    ends = (bisect.bisect_left(times, time + window) for time in times)
    return max(
        (totals[end] - totals[start]) / (times[end] - times[start])
        for start, end in enumerate(ends)
        if end < len(times)
    )


def limiting_rate(plan: Plan) -> float | None:
    """Return the rate of the slowest link, if it is known and is what limits the round."""
    if plan.home_reducers:
        return plan.pace if 0 < plan.pace < FAST_LINK else None
    slowest = min(
        filter(None, (seat.offer.measured_rate for seat in plan.seats if not seat.offer.is_thin)), default=FAST_LINK
    )
    return slowest if slowest < FAST_LINK else None


def _payloads(plan: Plan, seat: Seat) -> float:
    """Return how many the seat moves each way."""
    is_auxiliary = seat.offer.mode is AveragingMode.AUX
    return seat.share * plan.trainers if is_auxiliary else 1 + seat.share * max(0, plan.trainers - 2)


def expected_rates(plan: Plan, me: str, direct_partners: Callable[[str], Collection[str]]) -> dict[str, float]:
    """Return the bytes a second between this peer and each member, if each spreads its link over its traffic.

    A thin member has none, because its slow uplink says nothing of its downlink, and it is late to acknowledge.

    :param direct_partners: of this peer, and on a broker of any member.
    """

    def load(one: Seat, other: Seat) -> float:
        return sum(a.share * (b.offer.mode is not AveragingMode.AUX) for a, b in ((one, other), (other, one)))

    if len(plan.seats) <= 2 or not limiting_rate(plan):
        return {}  # a single link competes with no other, and large packets cost less CPU time
    own = plan.seats[plan.seat_ids[me]]
    if plan.home_reducers:
        broker = plan.seats[0]

        def loads(seat: Seat, peers: Iterable[str]) -> dict[str, float]:
            others = (plan.seats[plan.seat_ids[peer]] for peer in peers)
            return {each.peer: plan.pace * load(seat, each) for each in others if not each.offer.is_thin}

        def to_broker(seat: Seat) -> float:
            tunnels = plan.partners(seat.peer).difference(direct_partners(seat.peer))
            return plan.pace * load(seat, broker) + sum(loads(seat, tunnels).values())

        if own is broker:
            return {seat.peer: rate for seat in plan.seats[1:] if not seat.offer.is_thin and (rate := to_broker(seat))}
        return loads(own, plan.partners(me)) | ({broker.peer: rate} if (rate := to_broker(own)) else {})
    totals = {seat.peer: _payloads(plan, seat) for seat in plan.seats}
    return {
        seat.peer: min((end.offer.measured_rate or 0) * load(own, seat) / totals[end.peer] for end in (own, seat))
        for seat in plan.seats
        if seat is not own
        and not seat.offer.is_thin
        and load(own, seat)
        and own.offer.measured_rate
        and seat.offer.measured_rate
    }


def slack(plan: Plan) -> float:
    """Return how long a queue keeps a link busy. Busy processes are slow to acknowledge, and need a longer one."""
    return QUEUE_SECONDS + LAGS_PER_ANSWER * min(1.0, max(seat.offer.measured_lag for seat in plan.seats))


def lead_seconds(plan: Plan, round_trip: float) -> float:
    """Return how far a member's contributions may run ahead of the means that it has received."""
    return LEAD_SECONDS + LEAD_ROUND_TRIPS * (round_trip + slack(plan))
