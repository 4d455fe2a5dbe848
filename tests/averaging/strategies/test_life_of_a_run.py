import contextlib
import dataclasses
import re
import threading
import time

import pytest
import torch
from torch import nn

import averaging
from averaging import AveragingError, DiLoCo, LocalSGD, SchemaMismatchError, SyncGradients
from averaging.training import joining
from averaging.transfer.donor import Donor
from tests.averaging.strategies.trainee import (
    STRATEGIES,
    Trainee,
    assert_one_model,
    decaying,
    each_strategy,
    finish,
    team,
    through_a_file,
)
from tests.helpers import all_same, copies, eventually, history_of, session_of, small_model, together, wait_for_links

pytestmark = pytest.mark.simulated

QUICK = {"min_matchmaking_time": 0.5}


@pytest.mark.parametrize("strategy", [SyncGradients(), LocalSGD(2)], ids=repr)
def test_alone_it_equals_plain_pytorch_and_does_not_wait(run, strategy):
    trainee, plain = Trainee(scheduler=decaying), Trainee(scheduler=decaying)
    trainee.attach(run, strategy, min_matchmaking_time=3600).train(range(7))
    plain.train(range(7))
    trainee.handle.flush()
    assert all_same([trainee.weights, plain.weights])
    assert list(trainee.handle.last_round) == [trainee.handle.peer_id] and "loss" in trainee.handle.last_round.metrics

    trainee.handle.shutdown(), trainee.handle.shutdown()
    assert vars(trainee.optimizer).keys() == vars(plain.optimizer).keys()
    trainee.train([7]), plain.train([7])
    assert all_same([trainee.weights, plain.weights])


@each_strategy
@pytest.mark.parametrize("at_once", [False, True], ids=["in turn", "at once"])
def test_different_random_weights_are_adopted_and_never_averaged(run, shared_swarm, strategy, at_once):
    trainees = [Trainee(rank, seed=rank, optimizer=lambda each: torch.optim.SGD(each, 0.0)) for rank in range(3)]
    starts = [copies(each.weights) for each in trainees]

    def attach(each):
        each.attach(run, strategy, node=shared_swarm.nodes[each.rank], min_peers=3, **QUICK)

    together(attach, trainees) if at_once else list(map(attach, trainees))
    finish(trainees, range(4))
    assert_one_model(trainees)
    assert any(all_same([start, trainees[0].weights]) for start in starts[: 3 if at_once else 1])


@each_strategy
def test_flush_ends_on_one_model_after_unequal_numbers_of_steps(run, strategy):
    trainees = team(run, strategy, 3, scheduler=decaying)
    together(lambda each: (each.train(range([0, 5, 11][each.rank])), each.handle.flush()), trainees)
    assert_one_model(trainees)
    assert not all_same([trainees[0].weights, Trainee().weights])


@each_strategy
def test_a_late_peer_takes_everything_before_it_contributes(run, strategy):
    def with_batchnorm(seed):
        return nn.Sequential(nn.BatchNorm1d(6), small_model(seed))

    details = {"scheduler": lambda each: torch.optim.lr_scheduler.MultiStepLR(each, [1, 9]), "model": with_batchnorm}
    early = Trainee(**details).attach(run, strategy, **QUICK)
    early.train(range(6))
    early.handle.flush()

    late = Trainee(1, seed=5, **details).attach(run, strategy, **QUICK)

    assert all_same(each.model.state_dict().values() for each in (early, late))
    assert late.scheduler.state_dict() == early.scheduler.state_dict() and late.handle.steps == early.handle.steps
    if isinstance(strategy, DiLoCo):  # whose moments are each peer's own
        assert not late.optimizer.state
        early.optimizer.state.clear()
    for each in (early, late):  # the same data from here on, so any state that is missing shows
        each.rank = 0
    wait_for_links([early.handle, late.handle])
    together(lambda each: each.train([6]), [early, late])
    assert_one_model([early, late])
    finish([early, late], range(7, 12))
    assert_one_model([early, late])


def test_once_attach_has_returned_the_others_do_not_step_without_the_newcomer(run, shared_swarm):
    shared_swarm.shape(1, delay=0.2)
    first = Trainee().attach(run, SyncGradients())
    first.train(range(4))
    second = Trainee(1).attach(run, SyncGradients())
    finish([second, first], range(4))
    assert first.handle.steps == second.handle.steps == 8


@each_strategy
def test_a_peer_that_fell_behind_loads_the_state_and_its_stale_work_does_not_count(run, strategy):
    *active, sleeper = team(run, strategy, 3, options={"min_peers": 2, "min_matchmaking_time": 0.1})
    finish(active, range(8))
    before = copies(active[0].weights)
    sleeper.weights[0].data += 100
    sleeper.handle.flush()
    assert all_same([before, sleeper.weights, active[0].weights])


@each_strategy
def test_a_peer_whose_download_stands_still_says_so_sits_out_and_catches_up_later(run, strategy, caplog, monkeypatch):
    monkeypatch.setattr(joining, "LEAST_STALL_SECONDS", 0.1)
    donor, laggard = team(run, strategy, 2, options={"min_peers": 1, "min_matchmaking_time": 0.05, "timeout": 1})
    eventually(lambda: donor.train([0]) or donor.handle.last_round)
    history = history_of(laggard.handle)
    eventually(lambda: history.known.others.ahead_of(history.known.progress.position))
    with monkeypatch.context() as patch:
        patch.setattr(Donor, "on_message", lambda *_: None)
        laggard.train(range(12))
        assert "cannot load its state" in caplog.text and "did not answer" in caplog.text
        assert laggard.handle.last_round is None
        donor.handle.flush()
        eventually(lambda: not history.awaited())
        with pytest.raises(averaging.AveragingError, match=r"this model is behind.*timeout ran out"):
            laggard.handle.flush(timeout=0.2)
    for each in (donor, laggard):
        history_of(each.handle).known.rules.timeout = None
    finish([donor, laggard], [])
    assert_one_model([donor, laggard])
    assert laggard.handle.steps > 0


@each_strategy
def test_a_flush_does_not_wait_for_a_peer_that_has_left(run, strategy):
    stayer, leaver = team(run, strategy, 2)
    finish([stayer, leaver], range(4))
    threading.Timer(0.3, leaver.handle.shutdown).start()
    stayer.train(range(4, 6) if isinstance(strategy, LocalSGD) else [])
    stayer.handle.flush(timeout=60)
    assert stayer.handle.steps >= leaver.handle.steps > 0


def test_a_laggard_is_found_out_before_the_round_when_the_notices_are_stale(run, caplog):
    *active, sleeper = team(run, SyncGradients(), 3, options={"min_peers": 2, "min_matchmaking_time": 0.1})
    together(lambda each: each.train(range(3)), active)
    history_of(sleeper.handle).known.others.ahead_of = lambda position: []
    for each in (*active, sleeper):
        rules = history_of(each.handle).known.rules
        rules.topology = dataclasses.replace(rules.topology, least=3)
    together(lambda each: each.train([3]), [*active, sleeper])
    assert session_of(active[0].handle).telemetry.report().rounds == 4, "no round was held in vain"
    assert_one_model([*active, sleeper])
    assert "are behind" in caplog.text and sleeper.handle.last_round.weights[sleeper.handle.peer_id] == 0


@pytest.mark.parametrize("strategy", [SyncGradients(), LocalSGD(2), DiLoCo(2)], ids=repr)
def test_after_a_partition_the_side_with_the_quorum_goes_on_whatever_the_other_has_seen(run, shared_swarm, strategy):
    loner, *others = trainees = team(run, strategy, 3, options={"min_peers": 1, "timeout": 30})
    finish(trainees, range(2))
    shared_swarm.partition(0)
    wait_for_links([loner.handle], 0)
    rounds = history_of(loner.handle).known.progress.position.rounds
    with pytest.raises(AveragingError, match="no quorum") if strategy.is_synchronous else contextlib.nullcontext():
        loner.train(range(2, 40), size=50)
    finish(others, range(2, 30))
    winner = copies(others[0].weights)
    assert history_of(loner.handle).known.progress.position.rounds == rounds
    shared_swarm.heal()
    wait_for_links([each.handle for each in trainees])

    finish(trainees, [])
    assert_one_model(trainees)
    torch.testing.assert_close(loner.weights, winner, rtol=0, atol=1e-12)


@pytest.mark.parametrize("strategy", [STRATEGIES[0], LocalSGD(100), *STRATEGIES[3:]], ids=repr)
def test_a_whole_swarm_resumes_exactly(run, shared_swarm, strategy):
    trainees = team(run, strategy, 2, scheduler=decaying)
    together(lambda each: each.train(range(6)), trainees)  # the streaming strategy is now in the middle of a round
    saved = [through_a_file(each.handle.state_dict()) for each in trainees]
    finish(trainees, range(6, 13))
    for each in trainees:
        each.handle.shutdown()

    resumed = [Trainee(rank, seed=7 + rank, scheduler=decaying) for rank in range(2)]
    for each, state in zip(resumed, saved, strict=True):
        each.attach(run, strategy, min_peers=2, **QUICK).handle.load_state_dict(state)
    finish(resumed, range(6, 13))

    assert saved[0]["version"] == 3 and resumed[0].handle.steps == 13
    assert_one_model(resumed, trainees[0])


def test_a_checkpoint_holds_gradients_that_wait_for_the_target(run):
    first = Trainee(scheduler=decaying).attach(run, STRATEGIES[1])
    first.train(range(4))
    saved = through_a_file(first.handle.state_dict())
    first.train(range(4, 9)), first.handle.shutdown()
    second = Trainee(seed=3, scheduler=decaying).attach(run, STRATEGIES[1])
    second.handle.load_state_dict(saved)
    second.train(range(4, 9))
    assert_one_model([first, second])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda state: {**state, "version": 4}, "format version 4"),
        (lambda state: state["metadata"], "not the state_dict"),
        (lambda state: {**state, "tensors": state["tensors"][::-1]}, r"0\.weight is float64 \(8, 6\) here"),
        (
            lambda state: {
                **state,
                "metadata": {**state["metadata"], "settings": {"name": "DiLoCo", "version": 1, "values": {}}},
            },
            "it runs DiLoCo",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(run, spoil, words):
    trainee = Trainee().attach(run, LocalSGD(2))
    saved = through_a_file(trainee.handle.state_dict())
    trainee.train([0])
    before = copies(trainee.weights)
    with pytest.raises(ValueError, match=words):
        trainee.handle.load_state_dict(spoil(saved))
    assert all_same([before, trainee.weights])


def test_a_newcomer_with_another_model_or_strategy_is_told_and_the_run_goes_on(run):
    veteran = Trainee().attach(run, SyncGradients())
    veteran.train([0])
    with pytest.raises(SchemaMismatchError, match=r"weight is float64 \(3, 6\) here"):
        Trainee(model=lambda seed: nn.Linear(6, 3)).attach(run, SyncGradients())
    with pytest.raises(SchemaMismatchError, match="it runs SyncGradients"):
        Trainee().attach(run, LocalSGD(2))
    veteran.train([1])
    assert veteran.handle.steps == 2


@pytest.mark.real
def test_the_first_peer_logs_an_address_that_the_environment_can_pass_on(caplog, monkeypatch):
    monkeypatch.delenv("PEERMEAN_INITIAL_PEERS", raising=False)
    first, second = Trainee(seed=0), Trainee(seed=1)
    with averaging.attach(first.optimizer, run="r", strategy=LocalSGD(1)) as handle:
        monkeypatch.setenv("PEERMEAN_INITIAL_PEERS", re.search(r"PEERMEAN_INITIAL_PEERS=(\S+)", caplog.text)[1] + "\n")
        averaging.attach(second.optimizer, run="r", strategy=LocalSGD(1)).shutdown()
        with pytest.raises(ValueError, match="already attached"):
            averaging.attach(first.optimizer, run="r", strategy=LocalSGD(1))
    assert_one_model([first, second])
    assert not handle.node.is_alive()


@each_strategy
def test_flush_waits_for_a_peer_that_pauses_and_covers_what_rounds_do_not_average(run, strategy):
    def with_teacher(seed):
        model = nn.Sequential(nn.BatchNorm1d(6), small_model(seed))
        model.register_parameter("teacher", nn.Parameter(torch.zeros(1), requires_grad=False))
        return model

    def train(each):
        each.train(range(3 + 2 * each.rank))
        each.model.teacher += each.rank
        time.sleep(2 * each.rank)
        each.handle.flush()

    trainees = team(run, strategy, 2, model=with_teacher, options={"min_peers": 1})
    together(train, trainees)
    assert all_same(each.model.state_dict().values() for each in trainees)


def test_weights_loaded_after_attach_are_not_averaged_into_the_run(run):
    early = Trainee().attach(run, LocalSGD(1), **QUICK)
    early.train(range(3))
    late = Trainee(1, optimizer=lambda each: torch.optim.Adam(each, 0.0)).attach(run, LocalSGD(1), **QUICK)
    late.model.load_state_dict(small_model(5).state_dict())
    before = copies(early.weights)
    finish([early, late], [])
    assert all_same([before, early.weights, late.weights])


def test_a_restored_optimizer_outranks_an_untrained_peer_that_came_first(run):
    untrained, restored = Trainee().attach(run, SyncGradients(), **QUICK), Trainee(1, seed=1)
    restored.train(range(3))
    before = copies(restored.weights)
    finish([untrained, restored.attach(run, SyncGradients(), **QUICK)], [])
    assert all_same([before, untrained.weights, restored.weights])


def test_a_late_peer_with_the_same_start_takes_the_progress_before_the_first_round(run):
    Trainee(scheduler=decaying).attach(run, DiLoCo(100)).train(range(9))
    late = Trainee(scheduler=decaying).attach(run, DiLoCo(100))
    assert late.handle.steps == late.scheduler.last_epoch == 9


def test_a_misspelt_statistic_is_refused_even_when_alone(run):
    with pytest.raises(ValueError, match="exp_avg_sq"):
        Trainee().attach(run, LocalSGD(1, statistics=["second"])).train([0])
