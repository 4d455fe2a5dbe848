import pytest

from averaging.protocol.round import rates
from averaging.protocol.round.shares import shares
from averaging.protocol.wire.messages import Offer, Plan, Seat
from peers.transport.packets import Window


def plan_of(*measured):
    offers = [Offer(measured_rate=rate) for rate in measured]
    return Plan(bytes(16), tuple(map(Seat, "ABCD", [bytes(16)] * 4, offers, shares(offers))))


def test_a_rate_is_the_peak_of_the_slower_direction_however_long_the_peer_waited():
    samples = [(tick / 100, 30_000 * min(tick, 100), 10_000 * min(tick, 100)) for tick in range(1000)]
    assert rates.link_rate(samples) == pytest.approx(1e6)


@pytest.mark.parametrize("samples", [[(0, 0, 0), (0.01, 10**8, 10**8)], [(0, 0, 0), (5, 1000, 1000)]])
def test_a_short_or_small_round_tells_nothing(samples):
    assert rates.link_rate(samples) is None


def test_shards_follow_measured_rates_but_not_their_noise():
    assert [seat.share for seat in plan_of(25e6, 25e6, 25e6, 3e6).seats] == pytest.approx([1 / 3] * 3 + [0])
    assert [seat.share for seat in plan_of(25e6, 22e6, 20e6, 24e6).seats] == pytest.approx([1 / 4] * 4)


def test_links_are_paced_to_share_the_slowest_and_fast_ones_not_at_all():
    assert rates.expected_rates(plan_of(25e6, 25e6, 25e6, 3e6), "D", set) == pytest.approx(dict.fromkeys("ABC", 1e6))
    assert rates.expected_rates(plan_of(*[200e6] * 4), "D", set) == {}


def test_a_paced_window_covers_the_round_trip_and_little_more():
    window = Window()
    window.on_sent(50_000, 0.0), window.on_acknowledged(50_000, 0.1)
    window.expect(4e6, 0.005, 0.1)
    assert 4e6 * 0.1 <= window.size <= 4 * 4e6 * 0.1
