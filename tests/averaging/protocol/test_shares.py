import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.optimize import linprog

from averaging.protocol.round.shares import shares
from averaging.protocol.wire.messages import AveragingMode, Offer

NODE, CLIENT, AUX = AveragingMode


@given(st.lists(st.builds(Offer, mode=st.sampled_from(AveragingMode), bandwidth=st.floats(1, 1000)), max_size=8))
def test_the_slowest_reducer_finishes_as_early_as_a_linear_program_allows(offers):
    trainers = sum(offer.mode is not AUX for offer in offers)
    assume(trainers > 2 and any(offer.mode is not CLIENT for offer in offers))
    costs = [(0, trainers) if offer.mode is AUX else (1, trainers - 2) for offer in offers]  # fixed, and for each share
    count = len(offers)
    rows = [[slope * (i == j) for j in range(count)] + [-offers[i].bandwidth] for i, (_, slope) in enumerate(costs)]
    bounds = [(0, 0 if offer.mode is CLIENT else 1) for offer in offers] + [(0, None)]
    best = linprog([0] * count + [1], rows, [-fixed for fixed, _ in costs], [[1] * count + [0]], [1], bounds).fun

    found = shares(offers)

    seconds = [
        (fixed + slope * share) / offer.bandwidth
        for (fixed, slope), share, offer in zip(costs, found, offers, strict=True)
    ]
    assert sum(found) == pytest.approx(1) and max(seconds) == pytest.approx(best, rel=1e-5)
    assert not any(share for share, offer in zip(found, offers, strict=True) if offer.mode is CLIENT)


def test_peers_that_declare_nothing_share_equally():
    assert shares([Offer()] * 4) == pytest.approx([0.25] * 4)
