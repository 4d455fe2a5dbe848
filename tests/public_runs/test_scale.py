"""Many volunteers: they come and go in every round, and what each of them costs stays the same."""

import time
from unittest import mock

import pytest

from averaging import AveragingError, SyncGradients
from averaging.protocol.round import topology
from peers.discovery import directory
from peers.mesh import connector, introductions, room
from peers.timeouts import DUPLICATE_SECONDS
from peers.transport.packets import Packer
from tests.averaging.strategies.trainee import Trainee, assert_one_model, finish
from tests.helpers import eventually, history_of, roster_of, together
from tests.public_runs.throng import Throng

pytestmark = pytest.mark.simulated


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("size", [70, pytest.param(200, marks=pytest.mark.thorough)])
def test_volunteers_come_and_go_in_every_round_and_end_on_the_same_bits(public, no_searching, size):
    throng = Throng(public, size)
    results = [throng.round(leavers=2) for _ in range(3)]
    throng.finish()
    assert all(each.attempts == 1 and len(each) >= size - 4 and 0 in each.delivered.values() for each in results)
    assert len(throng.members) == size
    assert_one_model(throng.members)
    assert history_of(throng.witness.handle).known.progress.credit.keys() >= {
        f"v{each.rank}" for each in throng.members
    }


def test_a_large_run_lists_and_introduces_only_a_few_and_outlives_its_hubs(among_servers, internet, monkeypatch):
    monkeypatch.setattr(topology, "LEAST_HUBS", 3)
    monkeypatch.setattr("averaging.rounds.neighbours.SPARE_HUBS", 2)
    monkeypatch.setattr(directory, "CROWDED_PAGE", 4)
    monkeypatch.setattr(introductions, "MAX_INTRODUCED", 8)
    team = [among_servers.join(f"v{rank}", SyncGradients(), rank) for rank in range(24)]
    together(lambda each: each.train([0]), team)
    time.sleep(61)
    page = internet.dht[roster_of(team[0].handle)._connector._directory._page]
    assert len(page) < 20
    hubs = sorted(team, key=lambda each: len(roster_of(each.handle).links))[-3:]
    assert max(len(roster_of(each.handle).links) for each in team if each not in hubs) <= 4, "with the server"
    for hub in hubs[:2]:
        hub.handle.shutdown()
        team.remove(hub)
    team.append(among_servers.join("late", SyncGradients(), 99))
    finish(team, [1, 2])
    assert_one_model(team)
    assert {len(each.handle.last_round) for each in team} == {23}


def test_a_full_server_turns_newcomers_away_and_still_answers_its_organiser(public, monkeypatch, caplog):
    monkeypatch.setattr(room, "MAX_LINKS", 5)
    team = [public.join(f"v{rank}", SyncGradients(), rank) for rank in range(4)]
    with pytest.raises(AveragingError, match="the run is full"):
        public.join("one too many", SyncGradients(), 4)
    together(lambda each: each.train([0]), team)
    assert "v3" in public.command("status").stdout and caplog.text.count("is full with 4 links") == 1
    team.pop().handle.shutdown()
    eventually(lambda: len(public.server.roster.links) == 3)
    team.append(public.join("in its place", SyncGradients(), trainee=Trainee(5)))
    finish(team, [1])
    assert_one_model(team)


def test_a_crowded_server_s_rarer_heartbeats_keep_a_link_alive_and_still_show_a_freeze(public, monkeypatch):
    monkeypatch.setattr(connector, "CROWDED_LINKS", 1)
    team = [public.join(f"v{rank}", SyncGradients(), rank) for rank in range(3)]
    links = dict(public.server.roster.links)
    with mock.patch.object(Packer, "unpack", autospec=True, side_effect=Packer.unpack) as unpack:
        time.sleep(60)
    assert unpack.call_count == pytest.approx(2 * (60 + 15 + 15), rel=0.1) and public.server.roster.links == links
    public.swarm.freeze(team[-1].handle.node)
    time.sleep(DUPLICATE_SECONDS)
    assert len(public.server.roster.links) == 2
