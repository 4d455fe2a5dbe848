"""A joiner on a slow link, beside peers that keep training."""

import contextlib
import copy
import gc
import io
import itertools
import re
import sys
import threading

import pytest
import torch
from torch import nn

from averaging import AveragingError, DiLoCo, LocalSGD, SyncGradients
from averaging.tensors.average import Average
from averaging.training.joining import Joining
from averaging.training.running_round import RunningRound
from averaging.transfer import download, report
from averaging.transfer.image import Image
from tests.averaging.strategies.trainee import (
    Trainee,
    assert_one_model,
    decaying,
    each_strategy,
    finish,
    team,
    through_a_file,
)
from tests.helpers import all_same, copies, eventually, history_of, random, small_model, together

pytestmark = pytest.mark.simulated


def with_base(kilobytes, same=False, trained=False):
    def build(seed):
        model = nn.Sequential(nn.BatchNorm1d(6), small_model(seed))
        model.base = nn.Parameter(random(kilobytes * 125, seed=0 if same else seed), requires_grad=trained)
        return model

    return build


@contextlib.contextmanager
def training(trainees, pause=0.02):
    """They train until the block ends, and then flush."""
    stop, threads, errors = threading.Event(), [], []

    def loop(each):
        try:
            for step in range(100_000):
                if stop.wait(pause):
                    return each.handle.flush(timeout=100)
                each.train([step])
        except BaseException as error:
            errors.append(error)

    def add(each):
        threads.append(threading.Thread(target=loop, args=[each], daemon=True))
        threads[-1].start()

    for each in trainees:
        add(each)
    try:
        yield add
    finally:
        stop.set()
    for thread in threads:
        thread.join()
    assert not errors


@pytest.fixture
def traffic(monkeypatch):
    """The bytes of tensors that have been downloaded, and the rounds that have been replayed."""
    counts, store, replay = {"bytes": 0, "rounds": 0}, download.Download._store, Joining._replay_round

    async def counting_store(self, shortfall, stock, donor):
        counts["bytes"] += sum(map(len, donor.arrived.values()))
        await store(self, shortfall, stock, donor)

    def counting_replay(self, logged):
        counts["rounds"] += 1
        replay(self, logged)

    monkeypatch.setattr(download.Download, "_store", counting_store)
    monkeypatch.setattr(Joining, "_replay_round", counting_replay)
    return counts


def slow_node(shared_swarm, mbit):
    shared_swarm.shape(node := shared_swarm.nodes[4], mbit=mbit)
    return node


@each_strategy
def test_the_run_goes_on_during_a_slow_download_and_the_joiner_replays_its_way_to_a_seat(
    run, shared_swarm, strategy, traffic, caplog
):
    details, rounds = {"model": with_base(1500), "scheduler": decaying}, []
    trainees = team(run, strategy, 2, options={"on_round": rounds.append, "min_matchmaking_time": 30}, **details)
    joiner = Trainee(2, seed=5, **details)
    with training(trainees) as add:
        eventually(lambda: rounds)
        before = len(rounds)
        joiner.attach(run, strategy, node=slow_node(shared_swarm, 4), min_peers=2, min_matchmaking_time=30)
        assert len(rounds) >= before + 8 and traffic["rounds"] >= 4 and joiner.handle.steps >= 4
        add(joiner)
        eventually(lambda: rounds[-1].weights.get(joiner.handle.peer_id))
        seated = len(rounds)
        eventually(lambda: len(rounds) > seated + 6)
        assert "drifted" not in caplog.text
    assert all_same(each.model.state_dict().values() for each in [*trainees, joiner])
    assert traffic["bytes"] < 2.5e6, "the base came once"


@pytest.mark.parametrize("compression", [None, "int4", "int2"])
@pytest.mark.parametrize("strategy", [SyncGradients(max_grad_norm=0.1), DiLoCo(2), LocalSGD(2, max_delay=0)], ids=repr)
@pytest.mark.parametrize("size", [1, 2])
def test_a_replay_ends_on_the_bits_of_those_who_were_there(run, strategy, compression, size, traffic, monkeypatch):
    details = {"model": with_base(1), "scheduler": decaying}
    trainees = team(run, strategy, size, options={"compression": compression}, **details)
    together(lambda each: each.train(range(4)), trainees)
    state = Image.contents

    def overtaken(image):
        monkeypatch.setattr(Image, "contents", state)
        going_on = threading.Thread(target=together, args=[lambda each: each.train(range(4, 10)), trainees])
        going_on.start()
        return state(image)

    install = Joining.install_download

    def late_install(self, keeps_work):
        eventually(lambda: all(each.scheduler.last_epoch == 10 for each in trainees))
        eventually(lambda: self._historian._history.known.others.donors().popitem()[1].position.steps == 10)
        install(self, keeps_work)

    monkeypatch.setattr(Image, "contents", overtaken)
    monkeypatch.setattr(Joining, "install_download", late_install)
    joiner = Trainee(2, seed=5, **details).attach(run, strategy, compression=compression)

    assert traffic["rounds"] == (6 if isinstance(strategy, SyncGradients) else 3) and joiner.handle.steps == 10
    assert all_same(each.model.state_dict().values() for each in [*trainees, joiner])
    assert joiner.scheduler.state_dict() == trainees[0].scheduler.state_dict()
    own, theirs = (each.handle.state_dict()["metadata"] for each in (joiner, trainees[0]))
    torch.testing.assert_close(own["strategy"], theirs["strategy"], rtol=0, atol=0)
    if isinstance(strategy, SyncGradients):
        torch.testing.assert_close(own["state"], theirs["state"], rtol=0, atol=0)
    assert own["groups"] == theirs["groups"]


def test_a_joiner_fetches_only_what_differs_and_keeps_its_optimizer_s_memory(run, traffic):
    donor, joiner = (Trainee(seed=seed, model=with_base(2000, same=True)) for seed in range(2))
    joiner.train([0])
    places = [each.data_ptr() for state in joiner.optimizer.state.values() for each in state.values() if each.ndim]
    donor.attach(run, SyncGradients()).train(range(3))
    joiner.attach(run, SyncGradients())
    assert_one_model([donor, joiner])
    torch.testing.assert_close(joiner.optimizer.state_dict()["state"], donor.optimizer.state_dict()["state"])
    assert traffic["bytes"] < 4000
    assert places == [
        each.data_ptr() for state in joiner.optimizer.state.values() for each in state.values() if each.ndim
    ]


@pytest.mark.parametrize("fault", ["disconnect", "another donor"])
def test_a_broken_download_goes_on_where_it_stopped(run, shared_swarm, traffic, fault):
    trainees = team(run, SyncGradients(), 2 if fault == "another donor" else 1, model=with_base(6000))
    together(lambda each: each.train(range(2)), trainees)
    if fault == "another donor":
        trainees[1].handle._trainer.session.sharing.priority = -1
    node, joiner = slow_node(shared_swarm, 30), Trainee(2, seed=5, model=with_base(6000))

    def strike():
        eventually(lambda: traffic["bytes"] > 3e6)
        shared_swarm.disconnect(node) if fault == "disconnect" else trainees.pop(0).handle.shutdown()

    together(lambda job: job(), [strike, lambda: joiner.attach(run, SyncGradients(), node=node)])
    assert_one_model([*trainees, joiner])
    assert traffic["bytes"] < 6.6e6


def test_a_link_that_cannot_gain_on_the_run_sits_out_and_is_told_the_rate(run, shared_swarm, caplog):
    class Wide(Trainee):
        def loss(self, inputs):
            return super().loss(inputs) + self.model.base.square().mean()

    details = {"model": with_base(700, trained=True), "optimizer": lambda each: torch.optim.SGD(each, 0.01)}
    donor, other = (Wide(rank, **details).attach(run, SyncGradients()) for rank in (0, 2))
    joiner = Wide(1, seed=5, **details)
    with training([donor, other], pause=0.1) as add:
        eventually(lambda: donor.handle.steps)
        joiner.attach(run, SyncGradients(), node=slow_node(shared_swarm, 2))
        needed, got = map(
            float, re.search(r"needs more than (\S+) Mbit/s, and it got (\S+) Mbit/s", caplog.text).groups()
        )
        assert got < 2.5 < needed < 70
        before = joiner.handle.steps, donor.handle.steps
        add(joiner)
        eventually(lambda: donor.handle.steps > before[1] + 20)
        assert joiner.handle.steps == before[0] and len(donor.handle.last_round) == 2
    assert_one_model([donor, joiner])


@pytest.mark.parametrize("strategy", [SyncGradients(), DiLoCo(2), LocalSGD(2)], ids=lambda each: each.name)
def test_a_peer_that_is_alone_stands_still_for_a_joiner_that_could_not_gain_on_it(run, shared_swarm, strategy):
    class Wide(Trainee):
        def loss(self, inputs):
            return super().loss(inputs) + self.model.base.square().mean()

    details = {"model": with_base(300, trained=True), "optimizer": lambda each: torch.optim.SGD(each, 0.01)}
    donor, joiner = Wide(**details).attach(run, strategy), Wide(1, seed=5, **details)
    with training([donor], pause=0.1) as add:
        eventually(lambda: donor.handle.steps > 4)
        add(joiner.attach(run, strategy, node=slow_node(shared_swarm, 2)))
        eventually(lambda: len(donor.handle.last_round) == 2, 60)
    assert_one_model([donor, joiner])


@pytest.mark.parametrize("through_data", [False, True])
def test_a_joiner_never_gets_the_weights_that_a_donor_has_swapped_in_to_evaluate(run, through_data):
    donor = Trainee().attach(run, SyncGradients())
    donor.train(range(2))
    real = copies(donor.weights)

    def swap_in(values):
        for weight, value in zip(donor.weights, values, strict=True):
            (weight.data if through_data else weight.detach()).copy_(value)

    swap_in([each / 2 for each in real])
    threading.Timer(1, swap_in, [real]).start()
    assert all_same([Trainee(seed=1).attach(run, SyncGradients()).weights, real])


@pytest.mark.parametrize("strategy", [LocalSGD(2), DiLoCo(2, delay=1, outer_lr=1, outer_momentum=0)], ids=repr)
def test_idle_donors_serve_the_round_that_they_have_yet_to_apply(run, strategy):
    trainees = team(run, strategy, 2)
    together(lambda each: each.train(range(2)), trainees)
    eventually(lambda: all(history_of(each.handle).committed for each in trainees))
    mean = [(one + other) / 2 for one, other in zip(*(each.weights for each in trainees), strict=True)]
    joiner = Trainee(2, seed=5).attach(run, strategy, min_peers=2)
    torch.testing.assert_close(joiner.weights, mean, rtol=1e-12, atol=1e-12)
    finish([*trainees, joiner], [])
    assert_one_model([*trainees, joiner])


def test_a_terminal_gets_a_bar_and_no_log_lines(run, shared_swarm, monkeypatch, caplog):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(report, "FIRST_PROGRESS_SECONDS", 0)
    Trainee(model=with_base(1000)).attach(run, LocalSGD(2))
    Trainee(seed=1, model=with_base(1000)).attach(run, LocalSGD(2), node=slow_node(shared_swarm, 16))
    assert re.search(r"\rDownloading state \[[# ]{20}\] \d+% of 1.0 MB", terminal.getvalue())
    assert "Downloading" not in caplog.text


@pytest.mark.parametrize("strategy", [SyncGradients(), LocalSGD(2), DiLoCo(2)], ids=repr)
def test_a_state_dict_inside_on_round_holds_the_weights_after_that_round(run, strategy):
    trainee, saved = Trainee(), []
    trainee.attach(run, strategy, on_round=lambda _: saved.append(copy.deepcopy(trainee.handle.state_dict())))
    trainee.train(range(2))
    assert all_same([saved[-1]["tensors"], trainee.weights]) and saved[-1]["metadata"]["step"] == 2


def test_a_flush_says_that_it_is_cut_off_and_ends_on_one_model_once_the_link_is_back(run, shared_swarm):
    loner, *others = trainees = team(run, SyncGradients(), 3, options={"min_peers": 1, "min_matchmaking_time": 20})
    together(lambda each: each.train(range(2)), trainees)
    shared_swarm.partition(0)
    eventually(lambda: [len(history_of(each.handle).known.others.members) for each in trainees] == [0, 1, 1])
    finish(others, range(2, 4))
    with pytest.raises(AveragingError, match="no quorum: only 1 of the last round's 3 voter"):
        loner.handle.flush(60)
    shared_swarm.heal()
    eventually(lambda: history_of(loner.handle).catch_up.donors())
    finish(trainees, [])
    assert_one_model(trainees)


def test_a_round_that_cannot_be_applied_costs_a_download_and_not_the_run(run, monkeypatch, caplog):
    trainees, merge = team(run, LocalSGD(2, max_delay=0), 2), Average.apply
    failures = [MemoryError("no room")]

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        merge(*arguments)

    monkeypatch.setattr(Average, "apply", fail_once)
    finish(trainees, range(4))
    assert_one_model(trainees)
    assert "no room" in caplog.text


def test_no_round_or_download_keeps_its_tensors_alive_until_a_collection(run):
    def alive():
        return [each for each in gc.get_objects() if type(each) in (RunningRound, Image)]

    seeds = itertools.count()
    gc.collect(), gc.disable()
    try:
        before = len(alive())
        finish(team(run, DiLoCo(1), 2, model=lambda _: small_model(next(seeds))), range(3))
        eventually(lambda: len(alive()) <= before, 10)
    finally:
        gc.enable()


def test_a_peer_takes_nothing_from_a_donor_that_has_gone_back(run, monkeypatch):
    behind, donor = trainees = team(run, SyncGradients(), 2, options={"min_peers": 1})
    together(lambda each: each.train([0]), trainees)
    early = through_a_file(donor.handle.state_dict())
    together(lambda each: each.train([1]), trainees)
    before, start = copies(behind.weights), Joining.start
    donor.train([2])

    def go_back_first(*arguments):
        donor.handle.load_state_dict(early)
        start(*arguments)

    eventually(lambda: history_of(behind.handle).catch_up.donors())
    monkeypatch.setattr(Joining, "start", go_back_first)
    assert not behind.handle._trainer.catch_up() and all_same([before, behind.weights])
    assert history_of(behind.handle).catch_up.problem == "the donor has gone back to an earlier state"


def test_a_flush_waits_for_a_peer_that_is_too_far_away_to_reach_a_round_in_the_usual_time(run, shared_swarm):
    trainees = team(run, DiLoCo(2), 3, options={"min_peers": 1, "min_matchmaking_time": 0.3})
    together(lambda each: each.train(range(2)), trainees)
    shared_swarm.shape(shared_swarm.nodes[2], delay=1)
    finish(trainees, range(2, 5))
    assert_one_model(trainees)
    assert all(len(history_of(each.handle).known.progress.electorate.voters) == 3 for each in trainees)
