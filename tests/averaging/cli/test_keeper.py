import errno
import json
import os
import signal

import pytest
import safetensors.torch
import torch

from averaging import DiLoCo, LocalSGD, SyncGradients, attach
from averaging.protocol.run.positions import Position
from averaging.roles.helper import Helper
from averaging.transfer import stored
from averaging.watching import backup
from tests.averaging.cli.tools import invoke, start
from tests.averaging.strategies.trainee import Trainee, assert_one_model, decaying
from tests.helpers import all_same, copies, eventually

pytestmark = pytest.mark.simulated


def kept_steps(folder):
    return sorted(copy.position.steps for copy in stored.copies_in(folder))


@pytest.fixture
def keeper(run, shared_swarm, tmp_path):
    return lambda **options: Helper(
        shared_swarm.nodes[4], run.prefix, **{"assists": False, "keep_dir": tmp_path, "keep_every": 0.05, **options}
    )


def train_and_leave(run, strategy, folder, steps, **details):
    trainee = Trainee(scheduler=decaying, **details).attach(run, strategy)
    trainee.train(range(steps))
    eventually(lambda: steps in kept_steps(folder))
    trainee.handle.shutdown()
    return trainee


@pytest.mark.parametrize("strategy", [SyncGradients(), LocalSGD(2), DiLoCo(2)], ids=repr)
@pytest.mark.parametrize("way", ["served", "served by an assistant", "folder", "file"])
def test_a_run_comes_back_from_its_keeper_as_if_it_had_never_stopped(run, keeper, tmp_path, strategy, way):
    with keeper():
        train_and_leave(run, strategy, tmp_path, 4)
    heir = Trainee(seed=7, scheduler=decaying)
    if way.startswith("served"):
        with keeper(assists="assistant" in way):
            heir.attach(run, strategy, start_run=False)
    else:
        heir.attach(run, strategy, resume=tmp_path if way == "folder" else max(tmp_path.glob("*.state")))
    heir.train(range(4, 8))
    heir.handle.shutdown()

    unbroken = Trainee(scheduler=decaying).attach(run, strategy)
    unbroken.train(range(8))
    assert_one_model([heir, unbroken])
    assert heir.handle.steps == 8


def test_it_keeps_three_copies_and_the_last_of_an_origin_that_was_overtaken(run, keeper, tmp_path):
    with keeper():
        first = train_and_leave(run, SyncGradients(), tmp_path, 2)
        second = Trainee(seed=1, scheduler=decaying).attach(run, SyncGradients(), trained_steps=10)
        for step in range(11, 16):
            second.train([step])
            eventually(lambda step=step: step in kept_steps(tmp_path))
    assert kept_steps(tmp_path)[-4:] == [2, 13, 14, 15]
    old = next(copy for copy in stored.copies_in(tmp_path) if copy.position.steps == 2)
    assert all_same([old.load()[1], first.weights])


def test_a_full_disk_and_a_damaged_file_leave_the_last_good_copy(run, keeper, tmp_path, monkeypatch, shared_swarm):
    def fill_up(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def status():
        shown = invoke("status", "--join", *shared_swarm.initial_peers, "--run", run.prefix, "--json").stdout
        return json.loads(shown)["runs"][0]["newest_copy"]

    with keeper():
        trainee = train_and_leave(run, SyncGradients(), tmp_path, 2)
        good = copies(trainee.weights)
        with monkeypatch.context() as patch:
            patch.setattr(stored.StoredImage, "_write", fill_up)
            trainee.attach(run, SyncGradients()).train([2])
            copy = eventually(lambda: (shown := status())["problem"] and shown)
            assert copy["step"] == kept_steps(tmp_path)[-1] == 2 and "No space left" in copy["problem"]
        eventually(lambda: 3 in kept_steps(tmp_path))
        trainee.handle.shutdown()
    newest = max(tmp_path.glob("*.state"))
    newest.write_bytes(newest.read_bytes()[:-1])
    with keeper():
        assert all_same([Trainee(seed=5).attach(run, SyncGradients()).weights, good])
    assert not list(tmp_path.glob(".*.part"))


@pytest.mark.real
def test_the_command_keeps_through_sigkill_and_status_shows_the_age(swarm, tmp_path):
    def node():
        return start(
            "node",
            "--join",
            *swarm.initial_peers,
            "--keep",
            " kept ",
            "--keep-dir",
            tmp_path / "new",
            "--keep-every",
            0.01,
        )

    def attached(trainee, **options):
        trainee.handle = attach(
            trainee.optimizer, run="kept", strategy=SyncGradients(), node=swarm.add_node(), **options
        )
        return trainee

    process, trainee, history = node(), attached(Trainee()), {}

    def step_until_kept():
        trainee.train([trainee.handle.steps])
        history[trainee.handle.steps] = copies(trainee.weights)
        return len(kept_steps(tmp_path / "new")) >= 3

    try:
        eventually(step_until_kept, 120)
        process.kill(), process.communicate(), trainee.handle.shutdown()
        process = node()
        heir = attached(Trainee(seed=5), start_run=False, timeout=120)
        assert heir.handle.steps == kept_steps(tmp_path / "new")[-1] and all_same(
            [heir.weights, history[heir.handle.steps]]
        )
        shown = invoke("status", "--join", *swarm.initial_peers, "--run", "kept").stdout
        assert f"The newest copy is of step {heir.handle.steps}, saved 0:0" in shown and "keeper" in shown
        heir.handle.shutdown()
    finally:
        process.send_signal(signal.SIGTERM)
    assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode == 0


def test_mistakes_with_a_keeper_are_explained(keeper, tmp_path, shared_swarm, run):
    assert "go together" in invoke("node", "--keep", "run").stderr
    with keeper(), pytest.raises(ValueError, match="another keeper"):
        Helper(shared_swarm.nodes[3], run.prefix, keep_dir=tmp_path)


def test_a_file_of_peermean_checkpoint_resumes_with_its_steps_schedule_and_origin(run, shared_swarm, tmp_path, caplog):
    first, path = Trainee(scheduler=decaying).attach(run, DiLoCo(2)), tmp_path / "model.safetensors"
    first.train(range(4))
    invoke("checkpoint", "--join", *shared_swarm.initial_peers, "--run", run.prefix, "-o", path)
    with Trainee(scheduler=decaying).attach(run, DiLoCo(2), resume=path).handle as beside:
        assert beside.state_dict()["metadata"]["state"], "the run's whole state beats its weights alone"
    first.handle.shutdown()

    heir = Trainee(seed=5, scheduler=decaying).attach(run, DiLoCo(2), resume=path)
    assert_one_model([first, heir])
    assert heir.handle.steps == heir.scheduler.last_epoch == 4 and "replaced" not in caplog.text
    assert heir.optimizer.param_groups[0]["lr"] == first.optimizer.param_groups[0]["lr"]


def test_every_keeps_three_files_and_the_last_of_each_origin(tmp_path):
    path = tmp_path / "model[1].safetensors"

    def save(origin, step):
        position = Position(float(step), step, b"id", origin, step)
        return backup.save_beside_earlier(backup.Weights("run", step, position, {"w": torch.tensor(step)}), path)

    assert [bool(save(*each)) for each in [(b"a", 5), (b"a", 6), (b"b", 2), *((b"b", n) for n in range(7, 12))]] == [
        *[False, False, True],
        *[False] * 5,
    ]
    steps = {each.name: int(safetensors.torch.load_file(each)["w"]) for each in tmp_path.iterdir()}
    assert sorted(steps.values()) == [5, 6, 9, 10, 11] and steps[path.name] == 11


def test_checkpoint_prefers_the_keeper_s_copy_to_a_peer_that_has_not_loaded_it(run, keeper, tmp_path, shared_swarm):
    with keeper():
        trained = train_and_leave(run, SyncGradients(), tmp_path, 2)
        run.averager([torch.zeros(1)])
        invoke("checkpoint", "--join", *shared_swarm.initial_peers, "--run", run.prefix, "-o", tmp_path / "w")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "w"), trained.model.state_dict(), rtol=0, atol=0)


def test_a_flush_waits_for_the_copy_of_the_final_model(run, keeper, tmp_path, shared_swarm):
    with keeper(keep_every=3600):
        trainee = Trainee().attach(run, DiLoCo(2))
        trainee.train(range(2))
        eventually(lambda: kept_steps(tmp_path))
        shared_swarm.shape(shared_swarm.nodes[4], delay=0.3)
        trainee.train(range(2, 5))
        trainee.handle.flush(), trainee.handle.shutdown()
        assert all_same([stored.copies_in(tmp_path)[-1].load()[1], trainee.weights])


def test_no_flipped_bit_of_a_keeper_s_file_loads(run, keeper, tmp_path):
    with keeper():
        train_and_leave(run, SyncGradients(), tmp_path, 1)
    whole, damaged = max(tmp_path.glob("*.state")).read_bytes(), tmp_path / "damaged"
    assert b"maximize" in whole
    for place in range(len(whole)):
        damaged.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=r"damaged|not a keeper's file"):
            stored.StoredImage.open(damaged).load()
