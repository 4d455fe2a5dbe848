import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

from averaging import DiLoCo, LocalSGD, RunStoppedError, SyncGradients
from averaging.protocol.run.orders import Order
from tests import helpers
from tests.averaging.strategies.trainee import Trainee, assert_one_model, batch, decaying, finish, through_a_file
from tests.helpers import PATIENCE, eventually, output_of, start_script, together

pytestmark = pytest.mark.simulated

NAMES = ["Ada", "Bob"]


def history_of(trainee):
    return helpers.history_of(trainee.handle)


def order(public, team, *arguments):
    before = [history_of(each)._heard_order for each in team]
    assert public.command("control", *arguments).exit_code == 0
    eventually(lambda: all(history_of(each)._heard_order != old for each, old in zip(team, before, strict=True)))


def train(team, steps):
    together(lambda each: each.train(steps), team)


def test_a_scaled_rate_equals_one_process_that_scales_it_at_that_step_and_reaches_a_joiner(public):
    team = public.team(SyncGradients(), NAMES, {"scheduler": decaying})
    reference = Trainee(scheduler=decaying)

    def follow(steps, scale):
        for step in steps:
            reference.optimizer.param_groups[0]["lr"] = scale * 0.02 * 0.9**step
            reference.step(torch.cat([batch(each.rank, step) for each in team]))

    train(team, range(2)), follow(range(2), 1)
    order(public, team, "--lr-scale", 0.25)
    train(team, range(2, 4)), follow(range(2, 4), 0.25)
    assert team[0].optimizer.param_groups[0]["lr"] == pytest.approx(0.02 * 0.9**4), "the schedule is untouched"
    team.append(public.join("Cy", SyncGradients(), trainee=Trainee(2, scheduler=decaying), min_peers=3))
    finish(team, range(4, 6)), follow(range(4, 6), 0.25)
    assert_one_model(team, reference)


@pytest.mark.parametrize("strategy", [SyncGradients(), LocalSGD(2), DiLoCo(2, delay=1)], ids=lambda each: each.name)
def test_all_pause_at_one_step_and_go_on_and_stop_on_one_model(public, caplog, strategy):
    team = public.team(strategy, NAMES)
    finish(team, range(2))
    order(public, team, "--pause", "--lr-scale", 0.5)

    def loop(trainee):
        with pytest.raises(RunStoppedError, match="The organiser has stopped the run"):
            trainee.train(range(2, 100_000))

    with ThreadPoolExecutor(2) as pool, public.watcher() as watcher:
        loops = [pool.submit(loop, each) for each in team]
        eventually(lambda: caplog.text.count("has paused the run") == 2)
        (paused_at,) = {each.handle.steps for each in team}
        (status,) = watcher.look()
        assert (status.state, status.step, status.lr_scale) == ("paused", paused_at, 0.5)
        late = public.join("Cy", strategy, 2)
        assert late.handle.steps == paused_at and history_of(late).is_halted
        late.handle.shutdown()
        order(public, team, "--resume")
        eventually(lambda: all(each.handle.steps > paused_at for each in team))
        order(public, team, "--stop")
        [each.result(PATIENCE) for each in loops]
    assert_one_model(team)
    assert history_of(team[0]).known.progress.order.lr_scale == 0.5


def test_an_order_survives_a_keepers_restart_and_does_not_bind_a_new_run_of_that_name(public, tmp_path, monkeypatch):
    with public.serve(keep_dir=tmp_path):
        ada = public.join("Ada", SyncGradients())
        finish([ada], range(3))
        ada.handle.shutdown()
        assert public.command("control", "--lr-scale", 0).exit_code == 0
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    with public.serve(keep_dir=tmp_path):
        bob = public.join("Bob", SyncGradients(), 1)
        finish([bob], range(3, 5))
        assert_one_model([ada, bob])
        assert history_of(bob).known.progress.credit == {"Ada": 12, "Bob": 8}
        bob.handle.shutdown()
    public.serve()
    afresh, reference = public.join("Cy", SyncGradients()), Trainee()
    afresh.train(range(3)), reference.train(range(3))
    assert_one_model([afresh], reference)


def test_an_old_or_forged_order_changes_nothing(public):
    team = public.team(SyncGradients(), NAMES)
    train(team, [0])
    order(public, team, "--lr-scale", 0)
    old = history_of(team[0])._heard_order
    order(public, team, "--lr-scale", 2)
    train(team, [1])
    current = history_of(team[0]).known.progress.order
    for step, shown in enumerate([old, replace(old, serial=2 * old.serial), Order(old.lineage, 0, serial=1 << 61)], 2):
        history_of(team[1])._heard_order, history_of(team[1])._carried_serial = shown, 0
        train(team, [step])
        assert history_of(team[0]).known.progress.order == current and current.lr_scale == 2

    saved = through_a_file(team[0].handle.state_dict())
    team[0].handle.load_state_dict(saved)
    assert history_of(team[0]).known.progress.order == current
    saved["metadata"]["counters"]["order"][2] = "stopped"
    team[0].handle.load_state_dict(saved)
    assert not history_of(team[0]).is_halted


def test_an_order_that_reaches_nobody_is_an_error(public):
    public.server.shutdown()
    assert "has not been told" in public.command("control", "--pause").stderr
    public.serve()
    public.join("Ada", SyncGradients())
    assert "no round yet" in public.command("control", "--pause").stderr
    assert public.command("control", "--pause", "--stop").exit_code == public.command("control").exit_code == 2


def test_a_stopped_script_exits_quietly():
    assert output_of(start_script("import averaging; raise averaging.RunStoppedError('stopped')")) == ""


def test_a_stopped_run_that_everyone_has_left_can_be_resumed(public):
    ada = public.join("Ada", SyncGradients())
    ada.train([0]), order(public, [ada], "--stop")
    with pytest.raises(RunStoppedError):
        ada.train([1, 2])
    saved = through_a_file(ada.handle.state_dict())
    ada.handle.shutdown()
    assert public.command("control", "--resume").exit_code == 0
    again, reference = public.join("Ada", SyncGradients(), resume=saved), Trainee()
    again.train([2]), reference.train(range(3))
    assert_one_model([again], reference)


@pytest.mark.parametrize("strategy", [DiLoCo(10), SyncGradients()], ids=lambda each: each.name)
def test_a_stop_that_follows_a_resume_at_once_ends_all_at_one_step(public, strategy):
    team = public.team(strategy, NAMES, min_peers=1)

    def work(trainee):
        with pytest.raises(RunStoppedError):
            while True:
                time.sleep(0.01 * (1 + trainee.rank))
                trainee.train([0])

    def steer():
        for word in ("--pause", "--resume", "--stop"):
            time.sleep(3 * (word != "--stop"))
            assert public.command("control", word).exit_code == 0

    together(lambda each: work(each) if each else steer(), [*team, None])
    assert_one_model(team)
    assert len({each.handle.steps for each in team}) == 1
