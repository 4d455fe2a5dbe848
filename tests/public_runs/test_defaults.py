"""The manual's run in memory, with every option at its default: one server, and volunteers behind routers."""

import time
from datetime import timedelta

import pytest
import torch

from averaging import DiLoCo, LocalSGD, SparseLoCo, SyncGradients
from averaging.codecs.builtin import CODECS
from averaging.training import display
from peers.discovery import reach
from tests.averaging.strategies.trainee import Trainee, assert_one_model, batch, finish
from tests.helpers import all_same, copies_in, eventually, roster_of, session_of, together

pytestmark = pytest.mark.simulated

STEP_SECONDS = 1.0  # so that a period is longer than a newcomer's wait for company
STRATEGIES = {
    "sync": SyncGradients(),
    "target": SyncGradients(target_batch_size=48),
    "local": LocalSGD(4),
    "diloco": DiLoCo(4),
    "streaming": DiLoCo(8, fragments=2, delay=1),
    "by time": DiLoCo(timedelta(seconds=4)),
    "by samples": DiLoCo(target_batch_size=48),
    "sparse": SparseLoCo(4),
}


class Volunteer(Trainee):
    def __init__(self, public, rank, strategy, **options):
        super().__init__(rank)
        self.rounds = []
        self.attach(public, strategy, access_key=public.invite(f"v{rank}"), on_round=self.rounds.append, **options)

    def train_until(self, is_done):
        while not is_done():
            time.sleep(STEP_SECONDS)
            self.train([self.handle.steps])
        return self


def crowd(public, size, strategy):
    """They all arrive at once."""
    nodes = together(lambda _: public.new_node(), range(size))
    return together(lambda rank: Volunteer(public, rank, strategy, node=nodes[rank]), range(size))


@pytest.mark.parametrize("starts", [(0, 0, 0), (0, 7, 19)], ids=["at once", "in turn"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_round_has_all_three_and_the_keeper_ends_on_their_bits(public, tmp_path, strategy, starts):
    public.serve(keep_dir=tmp_path / "backups")
    began, rounds_at = time.monotonic(), {}

    def volunteer(rank):
        time.sleep(starts[rank])
        me = Volunteer(public, rank, STRATEGIES[strategy]).train_until(lambda: time.monotonic() > began + 35)
        rounds_at[rank] = len(me.rounds)
        me.train_until(lambda: time.monotonic() > began + 60).handle.flush()
        return me

    team = together(volunteer, range(3))
    for each in team:
        later = each.rounds[rounds_at[each.rank] :]
        assert len(later) >= 3 and {len(result) for result in later} == {3}
    kept = max(copies_in(tmp_path / "backups"), key=lambda copy: copy.position.samples)
    assert all_same([kept.load()[1], *(each.weights for each in team)])


@pytest.mark.parametrize("size", [3, 70])
def test_volunteers_take_one_mean_through_one_server(public, no_searching, size):
    team = crowd(public, size, SyncGradients())
    reference = Trainee()
    together(lambda each: each.train([0]), team)
    reference.step(torch.cat([batch(rank, 0) for rank in range(size)]))
    assert {len(result) for each in team for result in each.rounds} == {size}
    assert {len(roster_of(each.handle).links) for each in team} == {1}
    assert_one_model(team, reference)


def test_a_flush_brings_more_peers_than_a_group_holds_to_one_model(public, no_searching):
    team = crowd(public, 66, LocalSGD(1))
    finish(team, range(1))
    assert_one_model(team)
    assert not all_same([team[0].weights, Trainee().weights])


@pytest.mark.parametrize("place", ["on the server", "beside it"])
def test_the_organiser_s_own_trainer_takes_part_from_the_server_s_private_network(public, internet, place):
    server = public.swarm.bootstrap.host.network.machine
    machine = server if place == "on the server" else internet.home(beside=server)
    options = (
        {"host_maddrs": "/ip4/0.0.0.0/tcp/0", "announce_maddrs": "/ip4/10.9.9.9/tcp/9"} if machine is server else {}
    )
    own = Trainee().attach(
        public, SyncGradients(), node=public.swarm.add_node(network=machine, **options), access_key=public.key
    )
    team, reference = [own, *(Volunteer(public, rank, SyncGradients()) for rank in (1, 2))], Trainee()
    assert not own.handle.node.client_mode, "it has passed the dial-back"
    for step in range(3):
        time.sleep(5)
        together(lambda each: each.train([step]), team)  # noqa: B023
        reference.step(torch.cat([batch(rank, step) for rank in range(3)]))
    assert_one_model(team, reference)


@pytest.mark.parametrize("draw", range(4))  # of peer ids, which decide whose dial wins
def test_a_dial_back_that_goes_unanswered_proves_nothing(public, draw):
    del public.swarm.bootstrap.host.network.handlers[reach.PROTOCOL]
    team = [Volunteer(public, rank, SyncGradients()) for rank in range(2)]
    together(lambda each: each.train([0]), team)
    assert [(session_of(each.handle).mode.name, len(each.rounds[0])) for each in team] == [("CLIENT", 2)] * 2


def test_members_prove_each_other_where_their_initial_peer_dials_nobody_back(among_servers):
    del among_servers.swarm.bootstrap.host.network.handlers[reach.PROTOCOL]
    team = [Volunteer(among_servers, rank, SyncGradients(), min_peers=2) for rank in range(2)]
    finish(team, range(2))
    eventually(lambda: [session_of(each.handle).mode.name for each in team] == ["NODE"] * 2)
    assert_one_model(team)


def test_a_peer_that_trains_alone_beside_others_says_why_everywhere(public, caplog):
    class Own(type(CODECS["bf16"])):
        name = "own"

    team = [Volunteer(public, rank, DiLoCo(2), compression=Own(torch.bfloat16)) for rank in range(2)]
    team[0].train_until(lambda: team[0].rounds)
    reason = "the assistant cannot reduce for this run: the members use a codec of their own"
    assert f"This peer trains alone, because {reason}" in caplog.text
    assert f"alone because {reason}" in display.line_for(session_of(team[0].handle).report(), 0, 0)
    assert reason in " ".join(public.command("status").stdout.split())


def test_a_straggler_holds_no_second_round_at_a_step_that_the_others_are_still_averaging(among_servers):
    team = [Volunteer(among_servers, rank, SyncGradients(), min_matchmaking_time=2) for rank in range(3)]
    together(lambda each: each.train([0]), team)
    for each in team:
        among_servers.swarm.shape(each.handle.node, mbit=0.01)
    together(lambda each: (time.sleep(3.5 * (each.rank == 2)), each.train([1])), team)
    assert len(team[0].rounds[1]) == 2 and team[0].rounds[1].seconds > 5, "the straggler came during that round"
    assert [each.handle.steps for each in team] == [2] * 3
    assert_one_model(team)
