import errno
import itertools
import json
import os
import signal
import stat
import time

import pytest
import safetensors.torch
import torch

from averaging import AveragingError, DiLoCo, LocalSGD, SyncGradients, attach
from averaging.protocol.run.positions import Position
from averaging.roles.helper import Helper
from averaging.transfer import stored
from averaging.watching import backup
from tests.averaging.cli.tools import invoke, start
from tests.averaging.strategies.trainee import Trainee, assert_one_model, decaying, finish, team
from tests.conftest import Run
from tests.helpers import (
    all_same,
    copies,
    copies_in,
    eventually,
    output_of,
    rot,
    saved_step,
    small_model,
    start_script,
    together,
)

pytestmark = pytest.mark.simulated


def kept_steps(folder):
    return sorted(copy.position.steps for copy in copies_in(folder))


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


def test_copies_thin_out_with_age_and_the_first_stays(run, keeper, tmp_path):
    with keeper(keep_copies=6):
        trainee = Trainee().attach(run, SyncGradients())
        for step in range(1, 101):
            trainee.train([step])
            eventually(lambda step=step: step in kept_steps(tmp_path))
    kept = kept_steps(tmp_path)
    gaps = [later - earlier for earlier, later in itertools.pairwise(kept)]
    assert (len(kept), kept[0], kept[-1]) == (6, 1, 100) and gaps[-1] <= 4 and max(gaps) <= 75, kept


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
    strategy = DiLoCo(2, outer_momentum=0.9)
    first, path = Trainee(scheduler=decaying).attach(run, strategy), tmp_path / "model.safetensors"
    first.train(range(4))
    invoke("checkpoint", "--join", *shared_swarm.initial_peers, "--run", run.prefix, "-o", path)
    with Trainee(scheduler=decaying).attach(run, strategy, resume=path).handle as beside:
        assert beside.state_dict()["metadata"]["strategy"]["velocities"], (
            "the run's whole state beats its weights alone"
        )
    first.handle.shutdown()

    heir = Trainee(seed=5, scheduler=decaying).attach(run, strategy, resume=path)
    assert_one_model([first, heir])
    assert heir.handle.steps == heir.scheduler.last_epoch == 4 and "replaced" not in caplog.text
    assert heir.optimizer.param_groups[0]["lr"] == first.optimizer.param_groups[0]["lr"]


def test_every_keeps_three_files_and_the_last_of_each_origin(tmp_path):
    path = tmp_path / "model[1].safetensors"

    def save(origin, step):
        position = Position(float(step), step, b"id", origin, step)
        return backup.save_if_newer(backup.Weights("run", step, position, {"w": torch.tensor(step)}), path)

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
        assert all_same([copies_in(tmp_path)[-1].load()[1], trainee.weights])


def test_no_flipped_bit_of_a_keeper_s_file_loads(run, keeper, tmp_path):
    with keeper():
        train_and_leave(run, SyncGradients(), tmp_path, 1)
    whole, damaged = max(tmp_path.glob("*.state")).read_bytes(), tmp_path / "damaged"
    assert b"maximize" in whole
    for place in range(len(whole)):
        damaged.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=r"damaged|not a keeper's file"):
            stored.StoredImage.open(damaged).load()


@pytest.mark.parametrize(
    "strategy", [LocalSGD(4), LocalSGD(4, max_delay=0), DiLoCo(4), DiLoCo(4, delay=1)], ids=lambda each: each.name
)
def test_a_copy_in_the_middle_of_a_period_is_the_last_round_s_common_state(
    run, keeper, shared_swarm, tmp_path, strategy
):
    def with_norm(seed):
        return torch.nn.Sequential(small_model(seed), torch.nn.BatchNorm1d(3))

    details = {"model": with_norm, "scheduler": decaying}
    trainees = team(run, strategy, 2, **details)
    together(lambda each: each.train(range(4)), trainees)
    with Run(shared_swarm.nodes) as blocking:
        twins = team(blocking, type(strategy)(4), 2, **details)
        finish(twins, range(4))
    together(lambda each: (each.train([4]), time.sleep(1), each.train(range(5, 7))), trainees)
    path = tmp_path / "model.safetensors"
    invoke("checkpoint", "--join", *shared_swarm.initial_peers, "--run", run.prefix, "-o", path)
    with keeper():
        eventually(lambda: kept_steps(tmp_path))
    [each.handle.shutdown() for each in trainees]
    for source in (path, tmp_path):
        heir = Trainee(seed=5, **details).attach(run, strategy, resume=source)
        assert_one_model([heir, twins[0]])
        assert torch.equal(heir.model[1].running_mean, twins[0].model[1].running_mean)
        assert (heir.handle.steps, heir.scheduler.last_epoch) == (4, 4)
        assert heir.optimizer.param_groups[0]["lr"] == twins[0].optimizer.param_groups[0]["lr"]
        heir.handle.shutdown()


@pytest.mark.parametrize("strategy", [SyncGradients(), LocalSGD(2), DiLoCo(2)], ids=lambda each: each.name)
def test_the_last_peers_to_leave_hand_over_and_others_do_not_wait(run, keeper, tmp_path, strategy):
    first, *last = trainees = team(run, strategy, 3)
    with keeper(keep_every=3600):
        together(lambda each: [(each.train([step]), time.sleep(1)) for step in range(10)], trainees)
        began = time.monotonic()
        first.handle.shutdown()
        assert time.monotonic() < began + 1 and kept_steps(tmp_path)[-1] <= 2
        together(lambda each: each.handle.shutdown(), last)
        assert kept_steps(tmp_path)[-1] == 10


@pytest.mark.real
def test_a_script_that_just_ends_hands_over_too(run, keeper, shared_swarm, tmp_path):
    script = """
    import sys, torch, averaging
    optimizer = torch.optim.SGD([weight := torch.zeros(1, requires_grad=True)], 1)
    averaging.attach(optimizer, run=sys.argv[1], initial_peers=sys.argv[2], strategy=averaging.SyncGradients())
    for _ in range(100):
        weight.grad = torch.ones(1)
        optimizer.step()
    """
    with keeper(keep_every=3600):
        output_of(start_script(script, run.prefix, shared_swarm.initial_peers[0]))
    assert kept_steps(tmp_path)[-1] == 100


def test_a_run_that_returns_from_its_keeper_reads_on(run, keeper):
    seen = []
    with keeper():
        for _ in range(2):
            trainee = Trainee().attach(run, SyncGradients())
            seen += (indices := list(itertools.islice(trainee.handle.sampler(20), 10)))
            trainee.train(indices), trainee.handle.shutdown()
    assert sorted(seen) == list(range(20))


def two_copies(run, folder):
    trainee, weights = Trainee().attach(run, SyncGradients()), []
    for step in range(2):
        trainee.train([step]), weights.append(copies(trainee.weights))
        eventually(lambda step=step: step + 1 in kept_steps(folder))
    trainee.handle.shutdown()
    return weights, sorted(folder.glob("*.state"))


def test_a_copy_that_rots_while_the_keeper_runs_gives_way_and_is_named(run, keeper, shared_swarm, tmp_path):
    with keeper():
        weights, (_, newest) = two_copies(run, tmp_path)
        rot(newest)
        assert all_same([Trainee(seed=5).attach(run, SyncGradients()).weights, weights[0]])
        shown = invoke("status", "--join", *shared_swarm.initial_peers, "--run", run.prefix, "--json").stdout
    assert newest.name in json.loads(shown)["runs"][0]["keepers"][0]["unreadable"] and newest.exists()


@pytest.mark.parametrize("spoil", ["newer", "damaged", "cut short"])
def test_a_folder_that_cannot_be_read_never_opens_as_empty(run, keeper, tmp_path, spoil):
    with keeper():
        _, paths = two_copies(run, tmp_path)
    for path in paths[spoil == "newer" :]:
        data = path.read_bytes()
        spoiled = {
            "newer": data.replace(b"version\x02", b"version\x09"),
            "damaged": b"?" + data,
            "cut short": data[:-1],
        }
        path.write_bytes(spoiled[spoil])
    with pytest.raises(ValueError, match="format version 9" if spoil == "newer" else r"can read none.*\.state"):
        keeper()
    with pytest.raises(ValueError, match="format version 9" if spoil == "newer" else "no whole copy"):
        Trainee().attach(run, SyncGradients(), resume=tmp_path)
    assert sorted(tmp_path.glob("*.state")) == paths
    Helper(run.averager([]).dht, "another run", keep_dir=tmp_path).shutdown()


def test_it_goes_on_with_room_for_two_copies_and_no_sync_of_a_folder(run, keeper, tmp_path, monkeypatch):
    write, sync = stored.StoredImage._write, os.fsync

    def write_if_room(image, *arguments):
        if len(list(tmp_path.glob("*.state"))) >= 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(image, *arguments)

    def sync_only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        sync(descriptor)

    monkeypatch.setattr(stored.StoredImage, "_write", write_if_room), monkeypatch.setattr(os, "fsync", sync_only_files)
    with keeper():
        trainee = Trainee().attach(run, SyncGradients())
        for step in range(1, 6):
            trainee.train([step])
            eventually(lambda step=step: step in kept_steps(tmp_path))
    assert kept_steps(tmp_path) == [4, 5]


@pytest.mark.parametrize("words", ["--keep-every nan", "--keep-every inf", "--keep-every 0", "--keep-copies 1"])
def test_senseless_values_are_refused(tmp_path, words):
    result = invoke("node", "--keep", "run", "--keep-dir", tmp_path / "new", *words.split())
    assert result.exit_code == 2 and words.split()[0] in result.stderr and not (tmp_path / "new").exists()


def test_checkpoint_reads_a_keeper_s_files_and_loses_nothing_that_is_in_its_way(run, keeper, tmp_path):
    with keeper():
        weights, (first, _) = two_copies(run, tmp_path)
    path, key = tmp_path / "model.safetensors", tmp_path / "organiser.key"
    for source, step in [([tmp_path], 2), ([tmp_path, "--step", 1], 1), ([first], 1)]:
        assert invoke("checkpoint", "--from", *source, "-o", path).exit_code == 0
        safetensors.torch.load_model(model := small_model(9).double(), path)
        assert all_same([model.parameters(), weights[step - 1]])
    assert sorted(map(saved_step, tmp_path.glob("model*"))) == [1, 2]
    key.write_text("secret")
    assert "Choose another name" in invoke("checkpoint", "--from", tmp_path, "-o", key).stderr
    assert key.read_text() == "secret"
    assert "earliest copy is of step 1" in invoke("checkpoint", "--from", tmp_path, "--step", 0, "-o", path).stderr


def test_no_flipped_bit_changes_what_a_checkpoint_file_loads_as(tmp_path):
    weights = backup.Weights("run", 3, Position(3.0, 3, b"id", b"origin", 3), {"w": torch.arange(4.0)})
    weights.save(path := tmp_path / "model.safetensors")
    whole = path.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")  # of the header, whose entries come in another order each time
    header = json.dumps(json.loads(whole[8:end]), sort_keys=True, separators=(",", ":")).encode()
    path.write_bytes(whole := whole[:8] + header.ljust(end - 8) + whole[end:])
    assert backup.Weights.load(path).step == 3
    digit = whole.index(b'"schedule":"') + len('"schedule":"')  # with which the schedule becomes a number
    for place, bit in [(digit, 3), *((place, place % 8) for place in range(len(whole)))]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        with pytest.raises(ValueError):
            backup.Weights.load(path)


@pytest.mark.parametrize("steps", [4, 12])
def test_a_round_that_a_trainer_has_yet_to_apply_is_in_the_copy(run, keeper, shared_swarm, tmp_path, steps):
    trainees = team(run, LocalSGD(4), 2)
    together(lambda each: [(each.train([step]), time.sleep(1)) for step in range(steps)], trainees)
    invoke("checkpoint", "--join", *shared_swarm.initial_peers, "--run", run.prefix, "-o", path := tmp_path / "w")
    expected = [(one + other) / 2 for one, other in zip(*(copies(each.weights) for each in trainees), strict=True)]
    safetensors.torch.load_model(model := small_model(9).double(), path)
    torch.testing.assert_close(list(model.parameters()), expected, rtol=0, atol=1e-15)
    assert saved_step(path) == steps


def test_when_all_copies_have_rotted_nobody_starts_the_run_afresh(run, keeper, tmp_path):
    with keeper():
        for path in two_copies(run, tmp_path)[1]:
            rot(path)
        for _ in range(2):
            with pytest.raises(AveragingError, match=r"no copy that it can read.*\.state: it is cut short or damaged"):
                Trainee().attach(run, SyncGradients())
