import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from averaging.protocol.round.bans import BanList, Blame
from averaging.protocol.round.grouping import arrange
from averaging.protocol.round.topology import largest_group
from averaging.protocol.wire.messages import AveragingMode, Join, Offer
from averaging.timeouts import MAX_BAN_SECONDS

NODE, CLIENT, AUX = AveragingMode
ASSISTANT = Offer(AUX, 0.0, is_assistant=True)


def groups_of(offers, least=2, most=4, shuns=None, broken=()):
    def join(peer, offer):
        linked = frozenset(other for other in offers if {peer, other} != set(broken))
        return Join(bytes(16), bytes(16), offer, *((1, 64) if offer.is_assistant else (least, most)), None, linked)

    return arrange(next(iter(offers)), {peer: join(peer, offer) for peer, offer in offers.items()}, shuns or {}).groups


def mix(count, size, rounds, seed):
    """Return how much of the weighted spread is left."""
    rng = random.Random(seed)
    values, weights = ({f"p{n}": rng.uniform(1, 10) for n in range(count)} for _ in range(2))
    last, mean = dict.fromkeys(values, b""), sum(values[p] * weights[p] for p in values) / sum(weights.values())
    before = max(values.values()) - min(values.values())
    for _ in range(rounds):
        arrivals = rng.sample(list(values), count)
        groups = groups_of({p: Offer(weight=weights[p], last_group=last[p]) for p in arrivals}, most=size)
        assert sorted(peer for group in groups for peer in group) == sorted(values)
        for number, group in enumerate(groups):
            assert 2 <= len(group) <= max(size, 3)
            total = sum(weights[peer] for peer in group)
            average = sum(values[peer] * weights[peer] for peer in group) / total
            for peer in group:
                values[peer], weights[peer], last[peer] = average, total / len(group), bytes([number])
    return (max(*values.values(), mean) - min(*values.values(), mean)) / before


@pytest.mark.parametrize(("size", "axes"), [(4, 2), (4, 3), (2, 4), (3, 3), (8, 2)])
def test_a_full_grid_reaches_the_exact_mean_in_one_round_for_each_axis(size, axes):
    assert mix(size**axes, size, axes, seed=0) < 1e-12


def test_any_count_leaves_nobody_alone_and_shrinks_the_spread_100_times_in_6_rounds():
    assert {count: left for count in range(2, 65) for seed in range(3) if (left := mix(count, 4, 6, seed)) > 0.01} == {}


@given(
    st.lists(st.sampled_from([Offer(), Offer(CLIENT), Offer(CLIENT), Offer(AUX), ASSISTANT]), max_size=30),
    st.sampled_from([Offer(), ASSISTANT]),
    st.integers(1, 4),
    st.integers(0, 3),
)
def test_every_group_has_a_reducer_values_and_a_size_that_suits(followers, leader, least, extra):
    offers = {f"p{n}": offer for n, offer in enumerate([leader, *followers])}
    groups = groups_of(offers, least, least + extra)
    seated = [peer for group in groups for peer in group]
    members = [offer for offer in offers.values() if not offer.is_assistant]
    assert len(set(seated)) == len(seated) and (not groups or "p0" in seated)
    assert groups or len(members) < least or any(offer.mode is AUX for offer in members)
    for group in groups:
        modes = {offer.mode for offer in group.values()}
        assert modes - {CLIENT} and modes - {AUX}
        assert least <= sum(not offer.is_assistant for offer in group.values()) <= largest_group(least, least + extra)


def test_the_ends_of_a_broken_link_take_part_as_clients():
    (group,) = groups_of(dict.fromkeys("ABCD", Offer()), broken="CD")
    assert [offer.mode for offer in group.values()] == [NODE, NODE, CLIENT, CLIENT]


@pytest.mark.parametrize("shuns", [{"A": "D"}, {"B": "D", "C": "D", "D": "B"}, {"D": "ABC"}])
def test_the_peer_in_the_most_quarrels_is_the_one_left_out(shuns):
    assert [list(group) for group in groups_of(dict.fromkeys("ABCD", Offer()), shuns=shuns)] == [list("ABC")]


def test_bans_grow_while_a_peer_keeps_spoiling_and_fade_when_it_stops():
    record = BanList()
    bans = [record.on_aborted(Blame("S"), 0) for _ in range(20)]
    assert bans[:6] == [0, 0, 10, 20, 40, 80] and bans[-1] == MAX_BAN_SECONDS
    assert list(record.shunned(3599)) == ["S"] and not record.shunned(3600)
    for _ in range(200):
        record.on_committed(["S"])
    assert [record.on_aborted(Blame("S"), 0) for _ in range(3)] == [0, 0, 10]
