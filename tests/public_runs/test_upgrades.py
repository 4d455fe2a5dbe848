"""Trainers in memory, started and ended as `peermean join` does it."""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from averaging import AveragingError, DiLoCo, LocalSGD, RunUpgradedError, SchemaMismatchError, SyncGradients
from averaging.recipes import releases
from averaging.recipes.trial import Trial
from averaging.timeouts import TRIAL_SECONDS
from averaging.training import entering, trainer
from averaging.training.handover import Handover
from tests.averaging.strategies.trainee import Trainee, assert_one_model, batch, finish, through_a_file
from tests.helpers import PATIENCE, all_same, copies_in, eventually, history_of, together, wait_for_company
from tests.public_runs.conftest import PublicRun

pytestmark = pytest.mark.simulated

NAMES = ["Ada", "Bob"]


class Recipes:
    def __init__(self, public, folder):
        self.public, self.folder, self._started = public, folder, threading.local()
        self._seats = {}
        (folder / "recipe").mkdir()

    def handover(self):
        with mock.patch.dict(os.environ, getattr(self._started, "variables", {})):
            return Handover()

    def publish(self, *listeners):
        (self.folder / "recipe" / "train.py").write_text(f"# {time.time()}")
        assert self.public.command("publish", self.folder / "recipe").exit_code == 0
        eventually(lambda: all(history_of(each.handle).upgrade.is_due for each in listeners))

    def start(self, recipe, name, strategy, trainee=None, **options):
        self._started.variables = {"PEERMEAN_RECIPE": str(recipe), "PEERMEAN_HANDOVER_FILE": str(self.folder / name)}
        key = self._seats.setdefault(name, self.public.invite(name))
        try:
            trainee = trainee or Trainee(NAMES.index(name) if name in NAMES else 2, seed=recipe - 1)
            return self.public.join(name, strategy, trainee=trainee, access_key=key, **options)
        finally:
            self._started.variables = {}

    def team(self, recipe, strategy, **options):
        team = together(lambda name: self.start(recipe, name, strategy, **{"min_peers": 2, **options}), NAMES)
        wait_for_company([each.handle for each in team])
        return team


@contextlib.contextmanager
def recipes_in(public, folder):
    made = Recipes(public, folder)
    with mock.patch.object(trainer, "Handover", made.handover), mock.patch.object(entering, "Handover", made.handover):
        made.publish()
        yield made


@pytest.fixture
def recipes(public, tmp_path):
    public.serve(keep_dir=tmp_path / "kept")
    with recipes_in(public, tmp_path) as made:
        yield made


def leave(trainee):
    with trainee.handle, pytest.raises(RunUpgradedError) as raised:
        next(trainee.handle.range(10**6))
    assert raised.value.code is None, "so that a script ends quietly"


def train(team, steps):
    together(lambda each: each.train(steps), team)


def credit_of(trainee):
    return history_of(trainee.handle).known.progress.credit


def slower(parameters):
    return torch.optim.Adam(parameters, 0.005)


@pytest.mark.parametrize("has_keeper", [True, False])
def test_a_new_rate_goes_on_exactly_as_one_process_that_changes_it_there(public, tmp_path, has_keeper):
    public.serve(keep_dir=tmp_path / "kept" if has_keeper else None)
    with recipes_in(public, tmp_path) as recipes:
        old, reference = recipes.team(1, SyncGradients()), Trainee()
        train(old, range(3)), recipes.publish(*old), together(leave, old)
        new = [
            recipes.start(2, name, SyncGradients(), Trainee(rank, seed=5, optimizer=slower), min_peers=2)
            for rank, name in enumerate(NAMES)
        ]
        finish(new, range(3, 6))
    for step in range(6):
        reference.optimizer.param_groups[0]["lr"] = 0.02 if step < 3 else 0.005
        reference.step(torch.cat([batch(rank, step) for rank in range(2)]))
    assert_one_model(new, reference)
    assert credit_of(new[0]) == {"Ada": 24, "Bob": 24} and new[0].handle.steps == 6


def test_a_new_period_takes_the_work_of_half_a_period_along_as_plain_torch_would(recipes):
    old = recipes.team(1, DiLoCo(4, outer_lr=1, outer_momentum=0))
    train(old, range(6)), recipes.publish(*old), together(leave, old)
    new = recipes.team(2, DiLoCo(3, outer_lr=1, outer_momentum=0))
    finish(new, range(6, 12))

    plain = [Trainee(rank) for rank in range(2)]
    for steps in (range(4), range(4, 6), range(6, 9), range(9, 12)):
        for each in plain:
            each.train(steps)
        for one, other in zip(*(each.weights for each in plain), strict=True):
            one.data, other.data = (one.data + other.data) / 2, (one.data + other.data) / 2
    assert_one_model(new, plain[0])
    assert credit_of(new[0]) == {"Ada": 48, "Bob": 48}


@pytest.mark.parametrize(
    ("before", "after", "compression"),
    [
        (DiLoCo(2), DiLoCo(4, fragments=2, delay=1), "int2"),
        (DiLoCo(4, fragments=2, delay=1), DiLoCo(3, outer_lr=0.5), None),
        (LocalSGD(2), LocalSGD(3, statistics_every=6), "fp16"),
        (SyncGradients(), SyncGradients(max_grad_norm=1), "int8"),
    ],
    ids=["fragments", "outer step", "local", "sync"],
)
def test_a_newcomer_that_is_early_waits_for_the_old_recipe_s_last_round(recipes, before, after, compression):
    old = recipes.team(1, before, compression="bf16")
    train(old, range(5)), recipes.publish(*old)
    with ThreadPoolExecutor() as pool:
        early = pool.submit(recipes.start, 2, "Cy", after, compression=compression)
        time.sleep(20)
        assert not early.done()
        together(leave, old)
        new = [early.result(PATIENCE), *recipes.team(2, after, compression=compression)]
    assert all_same(each.weights for each in [*old, *new]) and {each.handle.steps for each in new} == {5}
    wait_for_company([each.handle for each in new]), finish(new, range(5, 11))
    assert_one_model(new)
    assert credit_of(new[0]) == {"Ada": 44, "Bob": 44, "Cy": 24}


def test_one_that_was_away_holds_no_round_under_the_old_recipe_and_catches_up_under_the_new(recipes, swarm):
    ada, bob = old = recipes.team(1, DiLoCo(2), min_peers=1)
    train(old, range(2)), swarm.freeze(bob.handle.node), time.sleep(30)
    recipes.publish(ada), leave(ada)
    ada = recipes.start(2, "Ada", DiLoCo(3))
    ada.train(range(2, 8)), swarm.resume(bob.handle.node)
    eventually(lambda: history_of(bob.handle).upgrade.is_overtaken)
    leave(bob)
    new = [ada, recipes.start(2, "Bob", DiLoCo(3))]
    assert all_same(each.weights for each in new) and new[1].handle.steps == 8
    assert not history_of(ada.handle).known.progress.position.breaks
    with pytest.raises(RunUpgradedError):
        recipes.start(1, "Cy", DiLoCo(2))


def test_a_paused_run_moves_and_stays_paused(recipes):
    old = recipes.team(1, SyncGradients())
    train(old, [0])
    assert recipes.public.command("control", "--pause").exit_code == 0
    time.sleep(1), train(old, [1])
    together(lambda each: leave(each) if each else (time.sleep(5), recipes.publish()), [*old, None])
    assert all(
        history_of(each.handle).is_halted and each.handle.steps == 2 for each in recipes.team(2, SyncGradients())
    )


def test_a_rollback_past_an_upgrade_keeps_the_new_settings(recipes, tmp_path):
    old = recipes.team(1, DiLoCo(2))
    train(old, range(2)), eventually(lambda: copies_in(tmp_path / "kept"))
    train(old, range(2, 6)), recipes.publish(*old), together(leave, old)
    new = recipes.team(2, DiLoCo(3), compression="int8")
    train(new, range(6, 9))
    assert "back at step 2" in recipes.public.command("control", "--rollback", 5).stderr
    time.sleep(1), finish(new, range(4))
    assert_one_model(new)
    assert history_of(new[0].handle).known.progress.position.generation == 1 and new[0].handle.steps == 5


def test_a_script_that_was_started_by_hand_ends_at_an_upgrade_and_only_the_organiser_may_start_another(recipes):
    public = recipes.public
    ada = public.join("Ada", SyncGradients())
    ada.train(range(2)), recipes.publish(ada), leave(ada)
    with pytest.raises(AveragingError, match=r"upgraded this run to recipe 2.*peermean join"):
        public.join("Ada", SyncGradients())
    own = public.join("", SyncGradients(), access_key=public.key, min_peers=2)
    finish([own, bob := recipes.start(2, "Bob", SyncGradients())], [2])
    assert_one_model([own, bob])
    assert credit_of(bob) == {"Ada": 8, "anonymous": 4, "Bob": 4}


def test_a_recipe_that_fails_everywhere_is_backed_out_also_after_the_server_has_restarted(recipes, tmp_path):
    public = recipes.public
    old = recipes.team(1, DiLoCo(2))
    (
        train(old, range(4)),
        time.sleep(1),
        public.serve(keep_dir=tmp_path / "kept"),
        wait_for_company([each.handle for each in old]),
    )
    first = releases.release_in(public.server.roster.decrees)
    recipes.publish(*old), together(leave, old)
    wider = Trainee(model=lambda seed: torch.nn.Linear(6, 3))
    with pytest.raises(ValueError, match="cannot be loaded") as raised:
        recipes.start(2, "Ada", DiLoCo(2), wider)
    with public.caller(recipes._seats["Ada"]) as ada, public.caller(recipes._seats["Bob"]) as bob:
        assert bob.tell_of_try(2) and ada.tell_of_try(2, str(raised.value)) and ada.tell_of_try(2, "again")
        assert ada.release.number == 2, "half of the machines are not enough"
        bob.tell_of_try(2, "a fault"), bob.tell_of_try(2, "a fault"), bob.catch_up()
        assert bob.release == releases.Release(3, first.digest, first.size, restores=1) and bob.fetch(bob.release)
    new = recipes.team(3, DiLoCo(2))
    assert all_same(each.weights for each in [*old, *new])
    shown = public.command("status").stdout
    assert "Recipe 2 failed, and was backed out" in shown and "for Bob, recipe 2 a fault" in shown


def test_one_small_machine_does_not_back_out_what_others_are_getting_to_or_train_with():
    trial = Trial([b"slow"])
    for _ in range(5):
        trial.on_tried(b"small", 0, has_failed=True)
    trial.on_tried(b"slow", 500, has_failed=False)
    assert not trial.has_failed(499 + TRIAL_SECONDS, []) and trial.has_failed(501 + TRIAL_SECONDS, [])
    assert not trial.has_failed(10 * TRIAL_SECONDS, [b"slow"]), "it is in the run, which may be paused"
    trial.on_worked(b"slow", 600)
    assert not trial.has_failed(10 * TRIAL_SECONDS, []) and trial.has_passed(TRIAL_SECONDS + 601)


@pytest.mark.parametrize("how", ["state_dict", "weights"])
def test_a_script_that_loads_its_own_older_checkpoint_loses_no_round(public, tmp_path, how):
    with recipes_in(public, tmp_path) as recipes:
        old = recipes.start(1, "Ada", SyncGradients())
        old.train(range(2))
        saved, weights = through_a_file((old.handle.state_dict(), old.model.state_dict()))
        old.train(range(2, 4)), recipes.publish(old), leave(old)
        new, reference = recipes.start(2, "Ada", SyncGradients()), Trainee()
        if how == "weights":
            new.model.load_state_dict(weights), new.train([99])  # whose gradients are of weights that do not go on
        else:
            new.handle.load_state_dict(saved)
        finish([new], [4]), reference.train(range(5))
    assert_one_model([new], reference)


@pytest.mark.parametrize("source", ["keeper", "folder", "state_dict"])
def test_without_a_recipe_a_new_period_keeps_the_optimizer_and_the_credit(swarm, tmp_path, source, caplog):
    with PublicRun(swarm, tmp_path) as public:
        public.serve(keep_dir=tmp_path / "kept")
        first = public.join("", DiLoCo(2), access_key=public.key, name="Ada")
        finish([first], range(4))
        resume = {"folder": tmp_path / "kept", "state_dict": through_a_file(first.handle.state_dict())}.get(source)
        with pytest.raises(SchemaMismatchError, match=r"every=2.*every=3.*stop all its trainers"):
            public.join("", DiLoCo(3), access_key=public.key, resume=resume)
        first.handle.shutdown()
        second = public.join("", DiLoCo(3), trainee=Trainee(seed=1), access_key=public.key, name="Ada", resume=resume)
        finish([second], range(4, 10))
    reference = Trainee()
    reference.train(range(10))
    assert_one_model([second], reference)
    assert credit_of(second) == {"Ada": 40} and "and goes on with DiLoCo" in caplog.text


def test_a_round_that_a_copy_holds_unapplied_counts_under_its_own_settings(public, tmp_path):
    old = DiLoCo(4, outer_lr=0.5, fragments=2, delay=1)
    team = public.team(old, NAMES, compression="bf16")
    train(team, range(4)), time.sleep(5), public.serve(keep_dir=tmp_path / "kept")
    (copy,) = eventually(lambda: copies_in(tmp_path / "kept"))
    assert copy.load()[0]["rounds"]
    train(team, [4])
    expected = team[0].handle._trainer.strategy.state_dict()
    public.server.shutdown(), together(lambda each: each.handle.shutdown(), team)
    options = {"resume": copy.path, "compression": "fp16", "access_key": public.key}
    loaded = public.join("", DiLoCo(3, outer_lr=0.9), **options).handle._trainer.strategy
    assert all(
        all_same([loaded.state_dict()[key].values(), expected[key].values()]) for key in ("anchors", "velocities")
    )


def test_a_volunteer_s_script_changes_the_period_only_after_a_stop(public, tmp_path):
    public.serve(keep_dir=tmp_path / "kept")
    ada = public.join("Ada", DiLoCo(2))
    finish([ada], range(2)), ada.handle.shutdown()
    with pytest.raises(SchemaMismatchError, match="Only the organiser can change that"):
        public.join("Bob", DiLoCo(3))
    with pytest.raises(SchemaMismatchError, match="keeps its kind of strategy"):
        public.join("", LocalSGD(2), access_key=public.key)
    with public.join("Ada", DiLoCo(2)).handle as again:
        assert public.command("control", "--stop").exit_code == 0
        eventually(lambda: history_of(again)._new_order)
        again.flush()
    assert public.command("control", "--resume").exit_code == 0
    bob = public.join("Bob", DiLoCo(3))
    finish([bob], range(3))
    assert credit_of(bob) == {"Ada": 8, "Bob": 12}
