"""The organiser takes a run back to one of the keeper's copies, for good."""

import errno
import os
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from averaging import DiLoCo, LocalSGD, SyncGradients
from averaging.protocol.run.news import StateInstalled
from averaging.protocol.run.positions import Position
from averaging.protocol.run.progress import Progress
from averaging.transfer import shelf, stored
from averaging.watching.timeline import Timeline
from tests.averaging.cli.tools import invoke
from tests.averaging.strategies.trainee import decaying, finish
from tests.helpers import all_same, copies, copies_in, eventually, history_of, rot, saved_step, together
from tests.public_runs.conftest import PublicRun
from tests.public_runs.month import Month

pytestmark = pytest.mark.simulated


def train_and_keep(team, steps, folder, period=1):
    """Return the common weights after each round."""
    kept = {}
    for step in steps:
        together(lambda each, step=step: each.train([step]), team)
        if (step + 1) % period == 0:
            kept[step + 1] = copies(team[0].weights)
            position = history_of(team[0].handle).known.progress.position
            eventually(lambda position=position: position in [each.position for each in copies_in(folder)])
    return kept


@pytest.fixture
def folder(public, tmp_path):
    public.serve(keep_dir=tmp_path / "backups", keep_every=0.1)
    return tmp_path / "backups"


@pytest.mark.parametrize(
    "strategy", [SyncGradients(), LocalSGD(2, max_delay=0), DiLoCo(2, outer_lr=0.7)], ids=lambda each: each.name
)
def test_all_go_back_to_the_copy_with_its_steps_schedule_and_credit(public, folder, strategy, caplog):
    team = public.team(strategy, ["Ada", "Bob"], {"scheduler": decaying})
    kept = train_and_keep(team, range(8), folder, period=2)
    target = max(each.position.steps for each in copies_in(folder) if each.position.steps <= 4)
    files = set(folder.glob("*.state"))
    assert "The run is back at step 4," in public.command("control", "--rollback", 4).stderr and target == 4
    public.serve(keep_dir=folder, keep_every=0.1)
    eventually(lambda: all(history_of(each.handle).catch_up.donors() for each in team))
    finish(team, [])
    assert all_same([kept[4], *(each.weights for each in team)]) and "rolled the run back" in caplog.text
    assert [(each.handle.steps, each.scheduler.last_epoch) for each in team] == [(4, 4)] * 2
    assert history_of(team[0].handle).known.progress.credit == {"Ada": 16, "Bob": 16}
    assert files < set(folder.glob("*.state"))
    assert "rolled it back to step 4" in public.command("status").stdout


def test_the_default_outer_step_goes_on_as_if_the_undone_rounds_had_never_been(public, folder, tmp_path):
    team = public.team(DiLoCo(2), ["Ada", "Bob"])
    train_and_keep(team, range(8), folder, period=2)
    public.command("control", "--rollback", 4)
    eventually(lambda: all(history_of(each.handle).catch_up.donors() for each in team))
    finish(team, [])
    (tmp_path / "other").mkdir()
    with PublicRun(public.swarm, tmp_path / "other") as other:
        finish(reference := other.team(DiLoCo(2), ["Ada", "Bob"]), range(4))
    assert all_same(each.weights for each in team + reference)


def test_it_reaches_a_peer_that_was_away_and_a_file_that_comes_back(public, folder):
    ada, away = team = public.team(SyncGradients(), ["Ada", "Bob"], min_peers=1)
    train_and_keep(team, range(6), folder)
    saved = {**ada.handle.state_dict(), "tensors": copies(ada.weights)}
    public.swarm.freeze(away.handle.node)
    assert public.command("control", "--rollback", 2).exit_code == 0
    time.sleep(10), ada.train(range(2))
    before, steps = copies(ada.weights), ada.handle.steps
    public.swarm.resume(away.handle.node)
    eventually(lambda: history_of(away.handle).catch_up.donors())
    team.append(public.join("Cy", SyncGradients(), 2, resume=saved))
    finish(team, [])
    assert all_same([before, *(each.weights for each in team)]) and steps == 3


def test_a_second_rollback_passes_over_abandoned_copies_and_later_orders_keep_it(public, folder, tmp_path):
    ada = public.join("Ada", SyncGradients())
    train_and_keep([ada], range(6), folder)
    public.command("control", "--rollback", 2, "--lr-scale", 0.5)
    eventually(lambda: history_of(ada.handle).catch_up.donors())
    kept = train_and_keep([ada], range(2), folder)
    assert ada.handle.steps == 3 and history_of(ada.handle).known.progress.order.lr_scale == 0.5
    public.command("control", "--lr-scale", 1)
    invoke("checkpoint", "--from", folder, "--step", 5, "-o", tmp_path / "model.safetensors")
    assert saved_step(tmp_path / "model.safetensors") == 3
    assert "back at step 3," in public.command("control", "--rollback", 5).stderr
    bob = public.join("Bob", SyncGradients(), 1)
    assert all_same([kept[2], bob.weights]) and history_of(bob.handle).known.progress.position.generation == 2


def test_a_rollback_that_cannot_be_done_says_why_and_changes_nothing(public, tmp_path):
    ada = public.join("Ada", SyncGradients())
    ada.train(range(3))
    assert "No keeper with a copy" in public.command("control", "--rollback", 2).stderr
    public.serve(keep_dir=tmp_path / "backups", keep_every=0.1)
    eventually(lambda: copies_in(tmp_path / "backups"))
    (first,) = (tmp_path / "backups").glob("*.state")
    train_and_keep([ada], range(3, 5), tmp_path / "backups")
    assert "earliest copy is of step 3" in public.command("control", "--rollback", 2).stderr
    rot(first)
    assert "The copy of step 3 is damaged" in public.command("control", "--rollback", 3).stderr
    ada.train([5])
    assert ada.handle.steps == 6 and "back at step 4," in public.command("control", "--rollback", 4).stderr


def test_nobody_takes_a_generation_that_the_organiser_has_not_signed(public, folder, caplog):
    honest, liar = team = public.team(SyncGradients(), ["Ada", "Eve"], min_peers=1)
    train_and_keep(team, range(2), folder)
    liar.weights[0].data.fill_(7)
    trainer = liar.handle._trainer
    trainer.safepoints.touch()
    progress = trainer.historian.view.progress
    trainer.historian.post(StateInstalled(replace(progress, position=replace(progress.position, generation=1))))
    eventually(lambda: history_of(honest.handle).catch_up.donors())
    train_and_keep([honest], [2], folder)
    assert "a rollback that the organiser has not ordered" in caplog.text and honest.weights[0].max() < 7
    assert {each.position.generation for each in copies_in(folder)} == {0}


def test_the_dashboard_cuts_its_curve_and_tells_of_it(public, folder):
    ada, timeline = public.join("Ada", SyncGradients()), Timeline()
    with public.watcher() as watcher:
        for step in range(8):
            if step == 6:
                public.command("control", "--rollback", 2)
                timeline.add(watcher.look())
            train_and_keep([ada], [step], folder)
            timeline.add(watcher.look())
    (story,) = timeline._stories.values()
    assert [each.step for each in story.points] == [1, 2, 3] and story.status.contributors[0].samples == 12
    assert [each.text for each in story.events if "roll" in each.text] == [
        "The organiser rolled the run back to step 2"
    ]


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=60), st.integers(2, 12))
def test_thinning_keeps_the_first_and_the_newest_within_the_bound(gaps, most):
    line = []
    for rounds, steps in enumerate(torch.tensor(gaps).cumsum(0).tolist(), 1):
        line.append(Position(float(steps), rounds, b"id", b"origin", steps))
        while len(line) > most:
            line.remove(shelf.least_missed(line))
        assert (line[0].rounds, line[-1].rounds) == (1, rounds) and shelf.line_of(
            list(map(Progress, line[::-1]))
        ) == line


@pytest.mark.parametrize("strategy", [SyncGradients(), DiLoCo(4)], ids=lambda each: each.name)
def test_nobody_goes_on_alone_if_the_server_dies_as_they_load_the_copy(swarm, tmp_path, strategy):
    with Month(swarm, tmp_path) as month:
        volunteers = month.volunteers(3, strategy)
        time.sleep(12)
        month.command("control", "--rollback", month.kept_steps()[0])
        eventually(lambda: any(each.progress.position.generation for each in volunteers))
        month.server.kill()
        time.sleep(0.1)
        rounds = [len(each.rounds) for each in volunteers]
        time.sleep(30)
        assert [len(each.rounds) for each in volunteers] == rounds
        month.server.come_back(), month.wait_for_all()


def test_a_file_of_weights_keeps_its_generation(public, folder, tmp_path):
    ada = public.join("Ada", SyncGradients())
    train_and_keep([ada], range(6), folder)
    public.command("control", "--rollback", 2)
    eventually(lambda: history_of(ada.handle).catch_up.donors())
    train_and_keep([ada], range(2), folder)
    invoke("checkpoint", "--from", folder, "-o", path := tmp_path / "model.safetensors")
    ada.handle.shutdown(), public.serve()
    heir = public.join("Bob", SyncGradients(), resume=path)
    assert history_of(heir.handle).known.progress.position.generation == 1 and all_same([ada.weights, heir.weights])


def test_abandoned_copies_stay_so_without_the_first_of_the_new_generation(public, folder):
    ada = public.join("Ada", SyncGradients())
    train_and_keep([ada], range(6), folder)
    public.command("control", "--rollback", 2)
    eventually(lambda: history_of(ada.handle).catch_up.donors())
    train_and_keep([ada], range(6), folder)
    rest = [each.progress for each in copies_in(folder) if not (each.position.generation and each.position.steps < 7)]
    assert {(each.generation, each.steps) for each in shelf.line_of(rest)} <= {(0, 1), (0, 2), (1, 7)}


@pytest.mark.parametrize("room", [2, 0])
def test_on_a_full_disk_it_takes_the_room_of_the_copy_that_it_abandons_or_says_why_not(
    public, folder, monkeypatch, room
):
    def write_if_room(image, *arguments):
        if len(list(folder.glob("*.state"))) >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(image, *arguments)

    ada, write = public.join("Ada", SyncGradients()), stored.StoredImage._write
    train_and_keep([ada], range(2 if room else 5), folder)
    monkeypatch.setattr(stored.StoredImage, "_write", write_if_room)
    told = public.command("control", "--rollback", 1).stderr
    assert ("back at step 1" if room else "No space left") in told
    assert len(copies_in(folder)) == (2 if room else 3)


def test_a_run_goes_back_to_the_pretrained_weights_that_it_began_with(public, folder):
    ada = public.join("Ada", DiLoCo(2), trained_steps=1)
    pretrained = copies(ada.weights)
    eventually(lambda: copies_in(folder))
    train_and_keep([ada], range(4), folder, period=2)
    assert "back at step 1," in public.command("control", "--rollback", 1).stderr
    assert public.command("control", "--lr-scale", 0.5).exit_code == 0
    finish([ada], [])
    assert all_same([pretrained, ada.weights]) and ada.handle.steps == 1
    assert history_of(ada.handle).known.progress.order.lr_scale == 0.5
