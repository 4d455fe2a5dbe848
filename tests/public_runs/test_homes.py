"""Homes reduce over direct links where the server is the limit, and the server relays for those that cannot punch."""

import json
import time

import pytest
import torch

from averaging import SyncGradients
from averaging.protocol.round.home_shares import best_split
from averaging.protocol.wire.messages import AveragingMode, Offer
from averaging.roles import homes
from averaging.testing.liars import corrupt
from peers import loop
from peers.mesh import pair_messages, pairs
from peers.transport.network import Endpoint
from tests.averaging.cli.tools import invoke
from tests.helpers import all_same, eventually, roster_of, together
from tests.public_runs.flat import MBIT, Flat, mean_change, plain_diloco
from tests.public_runs.test_departures import assert_each_value_is_a_mean, round_without

pytestmark = pytest.mark.simulated

SIZE = 200_000
STRATEGIES = {"sync": SyncGradients, "diloco": plain_diloco}


def team_of(public, strategy=plain_diloco, count=6, server_mbit=MBIT / 2, first=None, **options):
    """The first has a strict router. They have held a round, so the server knows its link."""
    public.swarm.shape(public.swarm.bootstrap, mbit=5 * MBIT, up_mbit=server_mbit)
    options = {"size": SIZE, **options}
    team = [Flat(public, 0, strategy(), **options, **first or {"is_strict": True})]
    team += [Flat(public, rank, strategy(), **options) for rank in range(1, count)]
    together(Flat.step, team)
    assert {len(each.rounds[-1]) for each in team} == {count}
    return team


def routes_of(member):
    return {peer: link.route for peer, link in roster_of(member.handle).links_to_members().items()}


def step(public, team):
    """Return the payloads that the server has sent."""
    before = public.server.roster.total_traffic()[0]
    moved, *_ = together(Flat.step, team)
    torch.testing.assert_close(moved, torch.full_like(moved, mean_change(team)))
    assert all_same([each.weight] for each in team) and {each.rounds[-1].attempts for each in team} == {1}
    time.sleep(2)
    return (public.server.roster.total_traffic()[0] - before) / (4 * SIZE)


@pytest.fixture(autouse=True)
def _no_spot_checks(monkeypatch):
    monkeypatch.setattr("averaging.protocol.round.audit.SPOT_CHECKS", 1 << 60)


@pytest.mark.parametrize("first", [{"is_strict": True}, {"client_mode": True}])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_server_carries_only_the_pairs_that_have_no_direct_link(public, strategy, first):
    odd, *others = team = team_of(public, STRATEGIES[strategy], first=first)
    assert 1.9 < step(public, team) < 2.2
    assert set(routes_of(odd).values()) == {"relay"}
    assert all(sorted(routes_of(each).values()) == ["relay", *["tls"] * 4] for each in others)


def test_a_server_that_is_fast_enough_reduces_everything(public):
    team = team_of(public, server_mbit=10 * MBIT)
    assert step(public, team) == pytest.approx(6, abs=0.1)


def test_homes_that_turn_out_slower_than_the_server_give_their_shares_back(public):
    public.swarm.shape(public.swarm.bootstrap, mbit=5 * MBIT)
    team = [Flat(public, rank, plain_diloco(), SIZE, min_peers=6) for rank in range(6)]
    for each in team:
        public.swarm.shape(each.node, mbit=MBIT, up_mbit=MBIT / 10)
    sent = [step(public, team) for _ in range(16)]
    assert sent[1] < 3 and sent[-2:] == pytest.approx([6, 6], abs=0.1)


def test_a_spot_check_does_not_cost_the_homes_their_shares(public, monkeypatch):
    team = team_of(public, server_mbit=1.5 * MBIT)
    step(public, team)
    with monkeypatch.context() as checking:
        checking.setattr("averaging.protocol.round.audit.SPOT_CHECKS", 1)
        step(public, team)
    assert team[0].rounds[-1].seconds > 1.25 * team[0].rounds[-2].seconds and step(public, team) < 3


def test_in_a_larger_run_only_a_few_homes_link_to_all(public, monkeypatch, no_searching):
    monkeypatch.setattr(homes, "MAX_HUBS", 4)
    monkeypatch.setattr("peers.mesh.relay.NEIGHBOURS_EACH_WAY", 1)
    monkeypatch.setattr("peers.mesh.broker.FIRST_HOMES", 0)
    team = team_of(public, count=9, first={"is_strict": False})
    assert [step(public, team) for _ in range(2)][-1] < 2
    assert sorted(len(routes_of(each)) for each in team) == [4] * 5 + [8] * 4


def test_a_router_that_forgets_its_connections_in_a_round_costs_no_second_attempt_and_is_punched_again(public):
    team = team_of(public)
    step(public, team)
    forgetful, internet = team[2], public.swarm.internet

    def forget(_):
        internet.routers.forget(forgetful.node.host.network.machine.gateway)
        public.swarm._started[forgetful.node].conditions.release()

    public.swarm.stall(forgetful.node, at="reduce", after=3).add_done_callback(forget)
    together(Flat.step, team)
    assert {(len(each.rounds[-1]), each.rounds[-1].attempts) for each in team} == {(6, 1)}
    assert all_same([each.weight] for each in team) and team[0].rounds[-1].seconds > 5
    eventually(lambda: together(Flat.step, team) and sorted(routes_of(forgetful).values()) == ["relay", *["tls"] * 4])


@pytest.mark.parametrize("how", ["kill", "freeze", "leave"])
@pytest.mark.parametrize(("place", "at"), [(0, "contribute"), (1, "contribute"), (1, "reduce")])
@pytest.mark.parametrize(("strategy", "audit"), [("sync", False), ("diloco", False), ("diloco", True)])
def test_a_round_goes_on_when_a_home_goes_whether_it_reduces_or_not(public, strategy, audit, place, at, how):
    team = team_of(public, STRATEGIES[strategy], count=5, audit=audit)
    leaver = team.pop(place)
    assert_each_value_is_a_mean(round_without(public, leaver, team, how, at), leaver, team)
    assert any(link.traffic[0] > SIZE for link in roster_of(team[-1].handle).pairs.links())


def test_a_pair_that_breaks_has_the_round_tried_again(public):
    team = team_of(public)

    def cut(_):
        next(roster_of(team[2].handle).pairs.links()).drop("it sent nonsense")
        public.swarm._started[team[2].node].conditions.release()

    public.swarm.stall(team[2].node, at="contribute", after=1).add_done_callback(cut)
    moved, *_ = together(Flat.step, team)
    torch.testing.assert_close(moved, torch.full_like(moved, mean_change(team)))
    assert team[0].rounds[-1].attempts == 2 and all_same([each.weight] for each in team)


def test_the_server_catches_a_home_that_sends_a_false_mean(public, caplog):
    *honest, liar = team = team_of(public, timeout=60)
    corrupt(liar.node.host, lambda mean: mean.mul_(1.1))

    def try_step(member):
        try:
            return member.step()
        except Exception:
            assert member is liar

    moved, *_ = together(try_step, team)
    torch.testing.assert_close(moved, torch.full_like(moved, mean_change(honest)))
    assert f"{liar.node.peer_id} has sent a false mean, so it is left out for good" in caplog.text


def test_status_and_doctor_say_which_links_are_direct(public, tmp_path):
    team = team_of(public, count=3)
    shown = {each["name"]: each for each in json.loads(public.command("status", "--json").stdout)["runs"][0]["peers"]}
    assert [(shown[name]["direct_links"], shown[name]["relayed_links"]) for name in ("v0", "v1")] == [(0, 2), (1, 1)]
    assert shown["v2"]["relayed_to"] == [str(team[0].node.peer_id)]
    assert "The server relays between v0 and v1, v2." in public.command("status").stdout
    (invitation := tmp_path / "my.invite").write_text(public.invite("Ada"))
    assert "2 of 3 link(s) to other homes are direct" in invoke("doctor", "--key-file", invitation).stdout
    assert "stay behind the server" in invoke("doctor", "--key-file", invitation, "--client-mode").stdout


def test_a_volunteer_who_stays_behind_the_server_punches_for_nobody(public, monkeypatch):
    other = Flat(public, 1, plain_diloco(), SIZE)
    monkeypatch.setenv("PEERMEAN_CLIENT_MODE", "1")
    shy = Flat(public, 0, plain_diloco(), SIZE)
    server, holes = public.server.roster, []
    monkeypatch.setattr(type(shy.node.host.network._network), "hole", lambda network: holes.append(network))

    async def insist():
        server.broker.pair(*(str(each.node.peer_id) for each in (shy, other)))
        (number,) = server.broker._pairs
        link = server.links[str(shy.node.peer_id)]
        pair_messages.send(link, pair_messages.FROM_BROKER, pair_messages.Show(number, 7, None))

    loop.run(insist())
    eventually(lambda: routes_of(shy))
    time.sleep(10)
    assert list(routes_of(shy).values()) == ["relay"] and not holes


@pytest.mark.parametrize(
    ("named", "is_near", "is_dialed"),
    [
        ("203.0.113.9", True, False),
        ("127.0.0.1", True, False),
        ("169.254.169.254", True, False),
        ("192.168.1.7", False, False),
        ("192.168.1.7", True, True),
        ("2001:db8::7", False, True),
        ("::ffff:10.0.0.1", False, False),
        ("1.2.3", True, False),
    ],
)
def test_a_member_cannot_aim_others_at_any_address_that_it_names(named, is_near, is_dialed):
    own, seen = Endpoint(named, 80), Endpoint("198.51.100.2", 4000)
    meeting = pair_messages.Meet(pair_messages.Card(1, endpoints=(own,)), seen, is_near)
    assert pairs._targets_in(meeting) == [own] * is_dialed + [seen]


@pytest.mark.parametrize(("server", "tunnels"), [(1, 0), (1, 1), (3, 1), (20, 0)])
def test_no_other_share_of_the_server_s_gives_a_shorter_round(server, tunnels):
    offers = [Offer(AveragingMode.AUX, is_assistant=True), *[Offer(AveragingMode.CLIENT, uplink=1.0)] * 8]

    def seconds(own):
        return max((8 * own + 2 * tunnels * (1 - own)) / server, 1 + 6 * (1 - own) / 5 if own < 1 else 0)

    split = best_split(offers, dict.fromkeys(range(1, 6), tunnels), server)
    assert sum(split.shares) == pytest.approx(1) and not any(split.shares[6:])
    assert seconds(split.shares[0]) <= 1.01 * min(seconds(own / 1000) for own in range(1001))
