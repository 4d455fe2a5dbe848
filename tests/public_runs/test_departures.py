"""A member that dies, freezes or leaves during a round costs the others no second upload."""

import contextlib
import math
import threading
import time

import pytest
import torch

from averaging import AveragingError, SparseLoCo, SyncGradients
from averaging.protocol.round import topology
from tests.helpers import all_same, driver_of, session_of, together
from tests.public_runs.flat import Flat, mean_change, plain_diloco, warmed_up

pytestmark = pytest.mark.simulated

STRATEGIES = {"sync": SyncGradients, "diloco": plain_diloco}


def round_without(public, leaver, others, how="kill", at="contribute", after=3):
    """Return how far the others' model has moved."""

    def step_in_vain():
        with contextlib.suppress(AveragingError):
            leaver.step()

    struck = getattr(public.swarm, "stall" if how == "leave" else how)(leaver.node, at=at, after=after)
    if how == "leave":
        struck.add_done_callback(lambda _: session_of(leaver.handle).close())
    threading.Thread(target=step_in_vain, daemon=True).start()
    moved, *_ = together(Flat.step, others)
    assert struck.done() and all_same([each.weight] for each in others)
    assert {each.rounds[-1].attempts for each in others} == {1}
    session_of(leaver.handle).close()
    return moved


def assert_each_value_is_a_mean(moved, leaver, others, tolerance=1e-5):
    """It has the leaver in it or not, as often as the round says."""
    has_leaver = (moved - mean_change([leaver, *others])).abs() < tolerance
    assert (has_leaver | ((moved - mean_change(others)).abs() < tolerance)).all()
    delivered = others[0].rounds[-1].delivered
    assert delivered.get(leaver.node.peer_id, 0) == pytest.approx(has_leaver.double().mean().item())
    assert [delivered[each.node.peer_id] for each in others] == [1] * len(others)
    return delivered.get(leaver.node.peer_id)


@pytest.mark.parametrize("how", ["kill", "freeze", "leave"])
@pytest.mark.parametrize(("at", "after"), [("contribute", 0), ("contribute", 5), ("ready", 0)])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_volunteers_send_each_chunk_once_whenever_another_goes(public, strategy, at, after, how):
    *others, leaver = warmed_up(public, 4, STRATEGIES[strategy])
    usual = others[0].rounds[-1].seconds
    moved = round_without(public, leaver, others, how, at, after)
    delivered = assert_each_value_is_a_mean(moved, leaver, others)
    assert all(set(each.uploads.values()) == {1} for each in others)
    if at == "ready":
        assert delivered == 1
    elif strategy == "sync":
        assert delivered is None, "an exact mean lists only those who are in all of it"
    else:
        assert delivered < 1 and (after or not delivered)
    assert how == "freeze" or others[0].rounds[-1].seconds < 2.2 * usual


@pytest.mark.parametrize("codec", ["fp16", "bf16", "int8", "int4", "int2"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_that_holds_with_every_codec(public, strategy, codec):
    *others, leaver = warmed_up(public, 4, STRATEGIES[strategy], compression=codec)
    assert_each_value_is_a_mean(round_without(public, leaver, others, after=2), leaver, others, tolerance=0.02)
    assert all(set(each.uploads.values()) == {1} for each in others)


def test_that_holds_for_sparse_changes(public):
    *others, leaver = warmed_up(public, 4, lambda: SparseLoCo(1))
    assert round_without(public, leaver, others, after=0).any()
    assert others[0].rounds[-1].delivered[leaver.node.peer_id] == 0
    assert all(set(each.uploads.values()) == {1} for each in others)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_that_holds_through_audited_hubs(among_servers, monkeypatch, strategy):
    monkeypatch.setattr(topology, "LEAST_HUBS", 3)
    monkeypatch.setattr(topology, "MAX_HUBS", 3)
    monkeypatch.setattr(topology, "FASTER", math.inf)  # a change of hubs may cost an attempt
    team = warmed_up(among_servers, 6, STRATEGIES[strategy])
    time.sleep(2)  # for the hubs that the last round named to take their places, so that the next names them again
    together(Flat.step, team)
    leaver = next(each for each in team if not driver_of(each.handle).neighbours.is_hub)
    others = [each for each in team if each is not leaver]
    assert_each_value_is_a_mean(round_without(among_servers, leaver, others), leaver, others)
    assert all(set(each.uploads.values()) == {1} for each in others)


@pytest.mark.parametrize("audit", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_reducer_s_death_costs_only_its_shard(among_servers, strategy, audit):
    *others, leaver = warmed_up(among_servers, 5, STRATEGIES[strategy], audit=audit)
    assert_each_value_is_a_mean(round_without(among_servers, leaver, others, at="reduce", after=4), leaver, others)
    chunks = set().union(*(each.uploads for each in others))
    again = {index for each in others for index, count in each.uploads.items() if count > 1}
    assert 0 < len(again) <= 0.3 * len(chunks) and max(again) - min(again) <= 0.3 * len(chunks)


def test_a_frozen_member_delays_a_round_by_less_than_its_usual_length(public, monkeypatch):
    monkeypatch.setattr("tests.public_runs.flat.MBIT", 2)
    *others, leaver = warmed_up(public, 4, SyncGradients)
    usual = others[0].rounds[-1].seconds
    moved = round_without(public, leaver, others, "freeze", after=10)
    torch.testing.assert_close(moved, torch.full_like(moved, mean_change(others)))
    assert usual > 5 and others[0].rounds[-1].seconds < 2 * usual
