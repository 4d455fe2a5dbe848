"""What an assistant rounds away comes back in later rounds."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

from averaging import SparseLoCo, SyncGradients
from averaging.roles.helper import Helper
from averaging.tensors import on_disk
from tests.averaging.cli.tools import invoke
from tests.helpers import all_same, copies_in, driver_of, eventually, random, together
from tests.public_runs.flat import Flat, plain_diloco

pytestmark = pytest.mark.simulated

SIZE = 40_000
SETUPS = {
    "changes": (plain_diloco, {"compression": "int2"}),
    "gradients": (SyncGradients, {"compression": "int2"}),
    "sparse": (lambda: SparseLoCo(1, error_decay=1, outer_lr=1), {}),
}


def team_of(public, setup, **more):
    strategy, options = SETUPS[setup]
    return [Flat(public, rank, strategy(), SIZE, min_peers=3, **options, **more) for rank in range(3)]


def move(team, seed, scale=1.0):
    """Return the true mean."""
    changes = scale * random(len(team), SIZE, seed=seed)
    together(lambda each: each.step(changes[each.rank]), team)
    return changes.mean(0)


def debts_of(helper):
    driver = helper.roster.listener.services[0]
    return sum(driver.settings.compression.debts.values(), torch.zeros(SIZE))


def residuals_of(team):
    kept = [each.handle.state_dict()["unsent"]["compression"]["residuals"] for each in team]
    return sum(value for each in kept for value in each.values())


def assert_nothing_is_lost(team, helpers, moved):
    def lost():
        owed = residuals_of(team) + sum(map(debts_of, helpers))
        return (team[0].weight.data - owed - moved).abs().max()

    eventually(lambda: lost() < 1e-4 * moved.abs().max())
    assert all_same([each.weight] for each in team)


@pytest.mark.parametrize("setup", SETUPS)
def test_the_model_and_all_debts_add_up_to_what_was_contributed(public, setup):
    team = team_of(public, setup)
    moved = sum(move(team, seed) for seed in range(12))
    assert_nothing_is_lost(team, [public.server], moved)
    assert 0 < debts_of(public.server).norm() < 0.3 * moved.norm()


@pytest.mark.parametrize("setup", SETUPS)
def test_a_volunteer_s_assistant_repays_no_faster_than_an_audit_accepts(public, setup, monkeypatch, caplog):
    monkeypatch.setattr("averaging.protocol.round.audit.SPOT_CHECKS", 1)
    server = public.swarm.add_node(network=public.swarm.internet.server())
    with Helper(server, public.prefix, public.invite("helper")) as helper:
        team = team_of(public, setup)
        eventually(lambda: all(len(driver_of(each.handle).linked) == 2 for each in team))
        moved = sum(move(team, seed, scale) for seed, scale in enumerate([1, 1, 100, 0.01, 0, 0, 0, 0, 1, 1]))
        assert_nothing_is_lost(team, [public.server, helper], moved)
        assert debts_of(helper).any()
    assert all(result.attempts == 1 for each in team for result in each.rounds) and "false" not in caplog.text


def test_a_rollback_cancels_the_debts_of_the_spike(public, tmp_path):
    public.serve(keep_dir=tmp_path / "backups", keep_every=0.1)
    team = team_of(public, "changes")
    move(team, 0)
    eventually(lambda: list((tmp_path / "backups").glob("*.state")))
    move(team, 1, scale=1000)
    public.command("control", "--rollback", 1)
    for _ in range(3):
        move(team, 2, scale=0)
    assert team[0].weight.abs().max() < 10


@pytest.fixture
def large_debts(monkeypatch):
    monkeypatch.setattr("averaging.roles.assistant.MAX_DEBTS_IN_MEMORY", 0)
    monkeypatch.setattr("averaging.tensors.on_disk.LEAST_BYTES", 1)


def test_large_debts_lie_on_disk_and_leave_no_file(public, large_debts):
    team = team_of(public, "changes")
    assert_nothing_is_lost(team, [public.server], sum(move(team, seed) for seed in range(3)))
    debts = public.server.roster.listener.services[0].settings.compression.debts.values()
    assert [Path(each.untyped_storage().filename).parent for each in debts] == [on_disk.folder()]
    assert not list(on_disk.folder().iterdir())


def test_an_assistant_with_no_room_for_its_debts_declines_and_says_why(public, large_debts, monkeypatch, caplog):
    monkeypatch.setattr(on_disk, "free_bytes", lambda: 1000)
    together(Flat.step, team := team_of(public, "changes", timeout=5))
    assert "GB free in its cache folder, for what int2 rounds away" in caplog.text
    assert not team[0].rounds


def test_a_flush_applies_what_was_rounded_away_and_the_keeper_holds_the_result(public, tmp_path):
    public.serve(keep_dir=tmp_path / "backups", keep_every=0.1)
    team = team_of(public, "changes")
    moved = move(team, 0)
    error = (team[0].weight - moved).norm()
    eventually(lambda: copies_in(tmp_path / "backups"))
    together(lambda each: each.handle.flush(), team)
    assert_nothing_is_lost(team, [public.server], moved)
    assert (team[0].weight - moved).norm() < error / 2
    invoke("checkpoint", "--from", tmp_path / "backups", "-o", tmp_path / "model.safetensors")
    assert all_same([[team[0].weight], safetensors.torch.load_file(tmp_path / "model.safetensors").values()])
