import pytest

from tests.simulation.crowd import Crowd
from tests.simulation.star import Star


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_1024_peers_in_groups_of_32_shrink_the_spread_100_times_in_4_rounds_while_5_percent_fail():
    crowd = Crowd(1024, 32)
    before, total = crowd.spread(), sum(crowd.values.values())
    for _ in range(4):
        crowd.round(failing=0.05)
        assert len(crowd.groups) >= 0.94 * 1024 and all(2 <= len(group) <= 32 for group in crowd.groups.values())
    assert crowd.spread() < before / 100 and sum(crowd.values.values()) == pytest.approx(total)


def test_links_and_messages_do_not_grow_from_100_to_1000_peers():
    costs = []
    for size in (100, 1000):
        crowd = Crowd(size, 8)
        crowd.round()
        assert len(crowd.groups) == size
        costs.append(crowd.contributor_costs())
    assert all(large < 1.3 * small for small, large in zip(*costs, strict=True))


@pytest.mark.timeout(600)
def test_1000_peers_take_one_mean_while_some_fail_and_a_contributor_s_cost_stays_flat():
    small = Star(50)
    small.round(), small.round()
    star = Star(1000)
    before = dict(star.values)
    star.round(failing=0.01)
    (members,) = star.plans.values()
    assert len(members) == 990
    (mean,) = {star.values[name] for name in members}
    assert mean == pytest.approx(sum(before[name] for name in members) / 990)
    star.round()
    assert len(set(star.values.values())) == 1
    links, messages = star.contributor_costs()
    assert links == small.contributor_costs()[0] == 8 and messages <= 1.3 * small.contributor_costs()[1]


@pytest.mark.parametrize("seed", range(4))
def test_the_mean_stays_one_while_hubs_die(seed):
    star = Star(70, seed)
    for _ in range(4):
        star.round(failing=0.15)
        (members,) = star.plans.values()
        assert members == star._live.keys() and len({star.values[name] for name in members}) == 1


def test_the_best_connected_peers_become_the_hubs_and_stay():
    star = Star(30, rates=lambda name: 1e7 if name in fast else 1e6)
    fast = set(sorted(star.values)[:8])
    for _ in range(10):
        star.round()
    assert star.hubs == fast
