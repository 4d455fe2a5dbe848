import concurrent.futures
import gc
import math
from unittest import mock

import pytest
import torch

import averaging
from averaging import AveragingError, NoGroupError, NonFiniteError, SchemaMismatchError
from averaging.tensors import average
from averaging.tensors.snapshot import Snapshot
from tests.conftest import exactly
from tests.helpers import PATIENCE, all_same, copies, eventually, random, start_steps, step_all, wait_for_links

pytestmark = pytest.mark.simulated


def test_the_errors_share_hivemind_s_name():
    assert averaging.AllreduceException is AveragingError
    assert all(issubclass(kind, AveragingError) for kind in (NoGroupError, SchemaMismatchError, NonFiniteError))


@pytest.mark.parametrize(
    ("theirs", "described"),
    [
        ([torch.zeros(2), torch.zeros(4, 3)], r"float32 \(4, 3\)"),
        ([torch.zeros(2), torch.zeros(3, 4, dtype=torch.float16)], r"float16 \(3, 4\)"),
        ([torch.zeros(2)], "missing"),
    ],
)
def test_different_tensors_give_the_first_name_and_both_descriptions(run, theirs, described):
    ours = [torch.ones(2), torch.ones(3, 4)]
    futures = start_steps(run.group([ours, theirs], min_matchmaking_time=0.5))
    with pytest.raises(SchemaMismatchError, match=rf"^tensor 1 .*float32 \(3, 4\).*{described}"):
        futures[0].result()
    with pytest.raises(SchemaMismatchError, match=rf"^tensor 1 .*{described}.*float32 \(3, 4\)"):
        futures[1].result()
    assert all(tensor.eq(1).all() for tensor in ours)


def test_one_odd_peer_does_not_stop_the_others(run):
    shapes = [3, 3, 4]
    averagers = [run.averager([torch.zeros(size)], min_matchmaking_time=0.5) for size in shapes]
    wait_for_links(averagers)
    odd = averagers[2].step(wait=False)
    assert [len(result) for result in step_all(averagers[:2])] == [2, 2]
    with pytest.raises(SchemaMismatchError):
        odd.result(PATIENCE)


@pytest.mark.parametrize(("usual_seconds", "level"), [(20, "INFO"), (0.1, "WARNING")])
def test_a_lone_peer_logs_why_it_waits_and_times_out(run, caplog, monkeypatch, usual_seconds, level):
    monkeypatch.setattr("averaging.protocol.round.diagnosis.USUAL_START_SECONDS", usual_seconds)
    caplog.set_level("INFO", "averaging")
    with pytest.raises(NoGroupError, match=r"no other peer.*same run name"):
        run.averager([torch.zeros(1)]).step(timeout=1)
    assert [each.levelname for each in caplog.records if "Waiting for a group" in each.getMessage()] == [level]


def test_a_timeout_names_the_peer_that_did_not_step(run):
    waiting, idle = run.group([[torch.zeros(1)], [torch.zeros(1)]])
    wait_for_links([waiting, idle])
    with pytest.raises(NoGroupError, match=f"{idle.peer_id} has not called step"):
        waiting.step(timeout=0.3)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"weight": -1}, ValueError, "weight"),
        ({"weight": math.nan}, ValueError, "weight"),
        ({"weight": torch.tensor(math.inf)}, ValueError, "weight"),
        ({"weight": torch.ones(2)}, TypeError, "weight"),
        ({"weight": "3"}, TypeError, "weight"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"metrics": {"loss": "low"}}, TypeError, "loss"),
        ({"metrics": 0.3}, TypeError, "metrics"),
        ({"gather": object()}, TypeError, "gather"),
        ({"gather": bytes(200_000)}, ValueError, "gather"),
        ({"require_trigger": True}, ValueError, "wait=False"),
    ],
)
def test_bad_step_arguments_are_named(run, options, error, words):
    with pytest.raises(error, match=words):
        run.averager([torch.zeros(1)]).step(**options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"min_group_size": 3, "target_group_size": 2}, "below min_group_size"),
        ({"min_group_size": 0}, "min_group_size"),
        ({"prefix": " "}, "prefix"),
        ({"bandwidth": -1}, "bandwidth"),
        ({"client_mode": True, "auxiliary": True}, "auxiliary"),
        ({"compression": "zip"}, "compression"),
    ],
)
def test_bad_settings_are_named(run, options, words):
    with pytest.raises(ValueError, match=words):
        run.averager([torch.zeros(1)], **options)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_non_finite_peer_is_excluded_and_healed(run, poison):
    tensors = [[torch.full([50_000], value), torch.full([2], value)] for value in (1.0, 3.0, 1000.0)]
    tensors[2][1][1] = poison
    averagers = run.group(tensors)
    futures = [each.step(wait=False, metrics={"loss": loss}) for each, loss in zip(averagers, (1, 2, 99), strict=True)]

    for result in [future.result(PATIENCE) for future in futures]:
        assert result.excluded == {averagers[2].peer_id: "tensor 1 holds NaN or infinity"}
        assert (result.weights[averagers[2].peer_id], result.metrics["loss"]) == (0, 1.5)
    assert all(tensor.eq(2).all() for own in tensors for tensor in own)


@pytest.mark.parametrize(
    ("values", "weights", "error"),
    [
        ([math.nan, math.inf], [1, 1], NonFiniteError),
        ([math.nan, 1.0], [1, 0], NonFiniteError),
        ([1.0, 2.0], [0, 0], AveragingError),
    ],
)
def test_with_nothing_to_average_the_step_raises_and_changes_nothing(run, values, weights, error):
    tensors = [[torch.tensor([value]), random(3, seed=rank)] for rank, value in enumerate(values)]
    before = [copies(own) for own in tensors]
    for future in start_steps(run.group(tensors), weights):
        with pytest.raises(error, match="weight"):
            future.result()
    assert all(all_same(pair) for pair in zip(tensors, before, strict=True))


def test_a_cancelled_step_changes_nothing_and_the_next_one_works(run):
    tensors = [[torch.tensor([0.0])], [torch.tensor([8.0])]]
    averagers = run.group(tensors)
    future = averagers[0].step(wait=False)
    assert future.cancel() and concurrent.futures.wait([future], 0).done
    with pytest.raises(concurrent.futures.CancelledError):
        future.result()
    assert tensors[0][0].item() == 0
    step_all(averagers)
    assert [own[0].item() for own in tensors] == [4, 4]


def test_timeouts_hold_for_queued_and_untriggered_steps(run):
    averager = run.averager([torch.zeros(1)])
    averager.step(wait=False)
    with pytest.raises(NoGroupError, match="behind an earlier step"):
        averager.step(timeout=0.1)
    with pytest.raises(AveragingError, match="allow_allreduce"):
        averager.step(wait=False, require_trigger=True, timeout=0.1).result(PATIENCE)


def test_a_tensor_that_changes_shape_during_a_round_stops_all_of_it(run):
    tensors = [[torch.zeros(2), torch.zeros(2)], [torch.ones(2), torch.ones(2)]]
    futures = start_steps(run.group(tensors))
    tensors[0][1].resize_(3)
    with pytest.raises(AveragingError, match="tensor 1 changed its shape"):
        futures[0].result()
    assert tensors[0][0].tolist() == [0, 0]


def test_shutdown_fails_pending_steps_and_frees_the_prefix(run):
    with run.averager([torch.zeros(1)], start=False) as averager:
        assert not averager.is_alive()
        with pytest.raises(AveragingError, match="has not started"):
            averager.step()
        averager.run_in_background()
        assert averager.is_alive()
        with pytest.raises(ValueError, match="its own node"):
            run.averager([torch.zeros(1)], dht=averager.dht)
        future = averager.step(wait=False)
    averager.shutdown()

    assert not averager.is_alive()
    with pytest.raises(AveragingError, match="shut down"):
        future.result(PATIENCE)
    with pytest.raises(AveragingError, match="shut down"):
        averager.step()
    again = [
        run.averager([torch.zeros(1)], dht=averager.dht, **exactly(2)),
        run.averager([torch.ones(1)], **exactly(2)),
    ]
    assert len(step_all(again)[0]) == 2


def test_stopping_the_node_fails_its_averager_s_step(run, swarm):
    averager = run.averager([torch.zeros(1)], dht=swarm.add_node())
    future = averager.step(wait=False)
    averager.dht.shutdown()
    with pytest.raises(AveragingError, match="node was shut down"):
        future.result(PATIENCE)
    eventually(lambda: not averager.is_alive())


def test_ctrl_c_during_the_merge_applies_nothing_and_the_result_says_so(run, monkeypatch):
    tensors = [[torch.zeros(1), torch.zeros(1)], [torch.ones(1), torch.ones(1)]]
    future, _ = start_steps(run.group(tensors))
    monkeypatch.setattr(average, "_same_bits", mock.Mock(side_effect=[True, KeyboardInterrupt]))
    with pytest.raises(KeyboardInterrupt):
        future.result()
    with pytest.raises(AveragingError, match="interrupted"):
        future.result()
    assert [tensor.item() for tensor in tensors[0]] == [0, 0]


def test_no_snapshot_waits_for_the_garbage_collector(run):
    averagers = run.group([[torch.zeros(100_000)], [torch.ones(100_000)]])
    gc.collect(), gc.disable()
    try:
        futures = start_steps(averagers) + start_steps(averagers)
        assert all(future.result() for future in futures)
        futures.append(averagers[0].step(wait=False, timeout=0.05))
        assert futures[-1].exception()
        futures.append(averagers[0].step(wait=False))
        assert futures[-1].cancel()
        eventually(lambda: not any(type(each) is Snapshot for each in gc.get_objects()), 10)
    finally:
        gc.enable()
