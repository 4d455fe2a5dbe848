import pytest

from tests.simulation.crowd import Crowd
from tests.simulation.star import Star


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_1024_peers_in_groups_of_32_shrink_the_spread_100_times_in_4_rounds_while_5_percent_fail():
    crowd = Crowd(1024, 32)
    before = crowd.spread()
    for _ in range(4):
        crowd.round(failing=0.05)
        assert len(crowd.groups) >= 0.94 * 1024 and all(2 <= len(group) <= 32 for group in crowd.groups.values())
    assert crowd.spread() < before / 100


def test_links_and_messages_do_not_grow_from_100_to_1000_peers():
    costs = []
    for size in (100, 1000):
        crowd = Crowd(size, 8)
        crowd.round()
        assert len(crowd.groups) == size
        costs.append(crowd.contributor_costs())
    assert all(large < 1.3 * small for small, large in zip(*costs, strict=True))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("size", [400, pytest.param(10_000, marks=pytest.mark.thorough)])
def test_a_crowd_keeps_one_model_while_some_come_and_go_and_a_contributor_s_cost_stays_flat(size):
    small, star = Star(100), Star(size)
    for _ in range(3):
        small.round(failing=0.01), star.round(failing=0.01)
        (members,) = star.plans.values()
        assert members >= star.models.keys() and len(star.models) == 0.99 * size
    assert len(set(star.models.values())) == 1
    small.round(), star.round()
    links, messages = star.contributor_costs()
    assert links == small.contributor_costs()[0] == 8 and messages <= 1.3 * small.contributor_costs()[1]


@pytest.mark.parametrize("seed", range(4))
def test_the_mean_stays_one_while_hubs_die(seed):
    star = Star(70, seed)
    for _ in range(4):
        star.round(failing=0.15)
        (members,) = star.plans.values()
        assert members >= star.models.keys() and len(set(star.models.values())) == 1


def test_the_best_connected_peers_become_the_hubs_and_stay():
    star = Star(30, rates=lambda name: 1e7 if name in fast else 1e6)
    fast = set(sorted(star.values)[:8])
    for _ in range(10):
        star.round()
    assert star.hubs == fast
