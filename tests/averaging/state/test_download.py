import copy
import math
import threading

import pytest
import torch
from torch import nn

from averaging import AveragingError, DecentralizedAverager, TrainingAverager
from averaging.transfer import download, report
from averaging.transfer.image import Image
from tests.helpers import (
    PATIENCE,
    all_same,
    copies,
    eventually,
    random,
    small_model,
    step_all,
    train_step,
    wait_for_links,
)

pytestmark = pytest.mark.simulated


class Labelled(DecentralizedAverager):
    def get_current_state(self):
        with self.get_tensors() as tensors:
            return {"from": str(self.peer_id), "pair": (1, [2.5, None])}, tensors, None


def trained(seed, steps, **options):
    model = small_model(seed)
    optimizer = torch.optim.Adam(model.parameters(), **{"lr": 0.01, **options})
    for step in range(steps):
        train_step(model, optimizer, step)
    return model, optimizer


def test_the_donor_with_the_highest_priority_that_shares_is_chosen(run):
    donors = [run.averager([torch.tensor(float(rank))], Labelled) for rank in range(3)]
    joiner = run.averager([own := torch.tensor(-1.0)])
    wait_for_links([*donors, joiner])
    for donor, priority in zip(donors, [5, 9, -1], strict=True):
        donor.state_sharing_priority = priority

    for rank in (1, 0, 2):
        metadata, (value,) = joiner.load_state_from_peers()
        assert (metadata, value.item()) == ({"from": str(donors[rank].peer_id), "pair": (1, [2.5, None])}, rank)
        donors[rank].allow_state_sharing = False
    assert joiner.load_state_from_peers(wait=False).result(PATIENCE) is None
    assert own.item() == -1


def test_every_dtype_and_shape_arrives_losslessly(run):
    tensors = [
        random(300_001, seed=0),
        torch.tensor(True),
        torch.empty(0, 2),
        torch.arange(5),
        torch.tensor([math.nan]),
    ]
    tensors += [random(3, 5, seed=1, dtype=dtype).T for dtype in (torch.bfloat16, torch.float64, torch.complex128)]
    run.averager([]).get_current_state = lambda: (None, tensors, None)
    assert all_same([run.averager([]).load_state_from_peers()[1], tensors])


def test_joiner_and_donor_take_an_identical_next_step(run, tmp_path):
    (donor_model, donor_optimizer), (model, optimizer) = trained(0, 5, amsgrad=True), trained(1, 0, lr=7.0)
    extras = [[random(3, seed=rank), torch.tensor(rank)] for rank in range(2)]
    run.trainer(donor_optimizer, extra_tensors=extras[0]).local_step = 42
    joiner = run.trainer(optimizer, extra_tensors=extras[1])

    assert joiner.load_state_from_peers() is True

    assert joiner.local_step == 42 and all_same(extras)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    train_step(donor_model, donor_optimizer, seed=9), train_step(model, optimizer, seed=9)
    assert all_same([model.parameters(), donor_model.parameters()])


class WithItsOwnStateDict(torch.optim.SGD):
    def state_dict(self):
        return {**super().state_dict(), "more": 1}


@pytest.mark.parametrize("kind", [torch.optim.SGD, WithItsOwnStateDict])
def test_state_that_is_wider_than_its_parameter_keeps_its_precision(run, kind):
    parameters = [nn.Parameter(torch.zeros(3, dtype=torch.bfloat16)) for _ in range(2)]
    optimizers = [kind([each], 0.1) for each in parameters]
    optimizers[0].state[parameters[0]]["master"] = master = random(3, seed=0)
    run.trainer(optimizers[0])
    assert run.trainer(optimizers[1]).load_state_from_peers()
    assert all_same([[master], [optimizers[1].state[parameters[1]]["master"]]])


def test_the_freshest_state_is_preferred(run):
    peers = [trained(rank, steps) for rank, steps in enumerate([2, 6, 4, 0])]
    averagers = [run.trainer(optimizer) for _, optimizer in peers]
    wait_for_links(averagers)
    assert averagers[3].load_state_from_peers()
    assert all_same([peers[3][0].parameters(), peers[1][0].parameters()])


def test_the_state_is_of_one_step_while_the_donor_trains_and_waits_for_a_round(run):
    def counters():
        parameters = [nn.Parameter(torch.zeros(5_000)) for _ in range(30)]
        return parameters, torch.optim.SGD(parameters, 1.0, foreach=False), torch.zeros(1)

    (donor_parameters, donor_optimizer, _), (parameters, optimizer, _) = counters(), counters()
    run.trainer(donor_optimizer).step(wait=False)
    joiner, stop = run.trainer(optimizer), threading.Event()
    for parameter in donor_parameters:
        parameter.grad = -torch.ones_like(parameter)

    def train():
        while not stop.is_set():
            donor_optimizer.step()

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        eventually(lambda: donor_parameters[-1][0] > 0)
        for _ in range(8):
            assert joiner.load_state_from_peers()
            (steps,) = torch.cat(parameters).unique().tolist()
            assert steps == joiner.get_current_state()[0]["optimizer_steps"] > 0
    finally:
        stop.set()
        trainer.join()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda model: model[0].bias.data.fill_(math.nan), "parameter 1 holds NaN"),
        (lambda model: setattr(model[0].bias, "data", torch.zeros(9)), "parameter 1 is float32 (8,) here"),
    ],
)
def test_an_unfit_state_changes_nothing_and_the_next_donor_is_tried(run, caplog, spoil, words):
    (bad, bad_optimizer), (good, good_optimizer), (model, optimizer) = trained(0, 9), trained(1, 3), trained(2, 1)
    spoil(bad)
    averagers = [run.trainer(bad_optimizer), run.trainer(optimizer)]
    before, state_before = copies(model.parameters()), copy.deepcopy(optimizer.state_dict()["state"])

    assert averagers[1].load_state_from_peers() is False
    assert words in caplog.text and all_same([before, model.parameters()])
    torch.testing.assert_close(optimizer.state_dict()["state"], state_before)

    wait_for_links([*averagers, run.trainer(good_optimizer)])
    assert averagers[1].load_state_from_peers() and all_same([model.parameters(), good.parameters()])


def test_loading_drops_a_step_whose_snapshot_it_replaces(run):
    run.trainer(trained(0, 1)[1])
    joiner = run.trainer(trained(1, 0)[1])
    future = joiner.step(wait=False)
    assert joiner.load_state_from_peers()
    with pytest.raises(AveragingError, match="replaced its snapshot"):
        future.result(PATIENCE)


def test_a_state_over_the_limit_is_refused(run, caplog):
    run.averager([torch.zeros(1000)])
    assert run.averager([], max_state_bytes=3999).load_state_from_peers() is None
    assert "max_state_bytes" in caplog.text


def test_a_donor_that_raises_or_hangs_is_passed_over(run):
    hang = threading.Event()
    donors = [run.averager([torch.tensor(float(rank))]) for rank in range(3)]
    donors[0].get_current_state, donors[1].get_current_state = lambda: 1 / 0, hang.wait
    donors[0].state_sharing_priority, donors[1].state_sharing_priority = 2, 1
    joiner = run.averager([], next_chunk_timeout=3)
    wait_for_links([*donors, joiner])
    try:
        assert joiner.load_state_from_peers()[1][0].item() == 2
    finally:
        hang.set()


def test_a_timeout_gives_up_and_says_so(run, caplog):
    hang = threading.Event()
    run.averager([]).get_current_state = hang.wait
    try:
        assert run.averager([]).load_state_from_peers(timeout=0.5) is None
    finally:
        hang.set()
    assert "No state was loaded" in caplog.text


def test_damaged_data_is_refused(run, monkeypatch, caplog):
    seal = Image.hash_pieces

    def seal_then_damage(image):
        seal(image)
        image.piece(1)[0] ^= 1

    monkeypatch.setattr(Image, "hash_pieces", seal_then_damage)
    run.averager([torch.arange(200_000.0)])
    assert run.averager([]).load_state_from_peers() is None
    assert "does not match its digest" in caplog.text


class Tap:
    """Counts the pieces that each donor delivers, and loses those of the first one past a quota."""

    def __init__(self, monkeypatch, quota=math.inf):
        self.pieces, self.reached_quota = {}, threading.Event()
        deliver, snapshots = download.Download.on_message, []

        def on_message(receiver, peer, message, data):
            kind = type(message).__name__
            if kind == "SnapshotTaken" and len(snapshots) < 2:  # so that neither donor gets a head start
                snapshots.append((receiver, peer, message, data))
                for held in snapshots if len(snapshots) == 2 else ():
                    deliver(*held)
                return
            if kind == "Piece":
                self.pieces[peer] = self.pieces.get(peer, 0) + 1
                if peer == next(iter(self.pieces)) and self.pieces[peer] > quota:
                    return self.reached_quota.set()
            deliver(receiver, peer, message, data)

        monkeypatch.setattr(download.Download, "on_message", on_message)


@pytest.mark.parametrize("quota", [math.inf, 3])
def test_donors_with_the_same_snapshot_share_the_work_and_cover_for_one_that_stalls(run, monkeypatch, caplog, quota):
    monkeypatch.setattr(report, "FIRST_PROGRESS_SECONDS", 0)
    state = [random(4_000_000, seed=0)]
    averagers = [run.averager(copies(state)), run.averager(copies(state)), run.averager([], next_chunk_timeout=3600)]
    wait_for_links(averagers)
    tap = Tap(monkeypatch, quota)
    assert all_same([averagers[2].load_state_from_peers()[1], state])
    assert len(tap.pieces) == 2
    assert "Downloading state: 0% of 16.0 MB, from 2 donor(s)" in caplog.text


def test_an_override_that_takes_the_trainer_s_lock_does_not_stop_it(run):
    lock, stop = threading.Lock(), threading.Event()

    class Locking(TrainingAverager):
        def get_current_state(self):
            with lock:
                return super().get_current_state()

    model, optimizer = trained(0, 1)
    run.trainer(optimizer, kind=Locking)

    def train():
        while not stop.wait(0.02):
            with lock:
                train_step(model, optimizer, seed=0)

    trainer = threading.Thread(target=train, daemon=True)
    trainer.start()
    try:
        assert run.trainer(trained(1, 0)[1]).load_state_from_peers()
    finally:
        stop.set()
    trainer.join(PATIENCE)
    assert not trainer.is_alive()


def test_a_state_from_before_the_first_step_is_taken_whole_and_leaves_the_averager_working(run):
    model, optimizer = trained(1, 0)
    averagers = run.trainers([trained(0, 0)[1], optimizer], average_opt_statistics=["exp_avg_sq"])
    train_step(model, optimizer, seed=0)
    averagers[1].local_step = 5
    assert averagers[1].load_state_from_peers()
    assert averagers[1].local_step == 0 and not optimizer.state
    assert len(step_all(averagers)[1]) == 2


def test_other_names_and_a_nan_statistic_are_refused(run, caplog):
    _, diverged = trained(0, 1)
    next(iter(diverged.state.values()))["exp_avg"].fill_(math.nan)
    averagers = [
        run.trainer(diverged),
        run.trainer(trained(1, 1)[1], parameter_names="abcd"),
        run.trainer(trained(2, 0)[1]),
    ]
    wait_for_links(averagers)
    assert not averagers[2].load_state_from_peers()
    assert "exp_avg holds NaN" in caplog.text and "parameter 0, it has a" in caplog.text
