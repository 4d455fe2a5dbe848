import asyncio
import concurrent.futures
import math
import pickle
import time

import numpy as np
import pytest
import torch

import averaging
from averaging import AveragingMode
from tests.conftest import exactly
from tests.helpers import (
    PATIENCE,
    all_same,
    copies,
    finished,
    random,
    roster_of,
    same_bits,
    start_steps,
    step_all,
    wait_for_links,
    weighted_mean,
)

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("route", ["tls", "libp2p"])
def test_every_member_gets_the_same_weighted_mean(run, swarm, route):
    tensors = [[random(1_200_000, seed=rank), random(7, 3, seed=10 + rank)] for rank in range(4)]
    weights = [1, 2.5, 0, 40]
    expected = [weighted_mean(column, weights) for column in zip(*tensors, strict=True)]
    averagers = [run.averager(own, dht=swarm.add_node(direct=route == "tls"), **exactly(4)) for own in tensors]

    results = step_all(averagers, weights)

    assert {link.route for each in averagers for link in roster_of(each).links.values()} == {route}
    torch.testing.assert_close(tensors[0], expected, rtol=2e-7, atol=1e-12)
    assert all_same(tensors)
    assert len({result.digest for result in results}) == 1
    assert results[0].weights == {each.peer_id: weight for each, weight in zip(averagers, weights, strict=True)}


def test_the_result_holds_gathered_values_and_the_pooled_loss(run):
    averagers = run.group([[torch.zeros(2)] for _ in range(3)])
    gathers = [{"batch": (1, "two", b"3"), 4: [None]}, None, np.float32(0.5)]
    weights = [np.int64(1), torch.tensor(3.0), 4]
    metrics = [{"loss": 8.0, "mine": 7}, {"loss": torch.tensor(4.0, requires_grad=True)}, {"loss": np.float16(1)}]

    futures = [
        each.step(gather, weight=weight, metrics=own, wait=False)
        for each, gather, weight, own in zip(averagers, gathers, weights, metrics, strict=True)
    ]

    for result in [future.result(PATIENCE) for future in futures]:
        assert result == {each.peer_id: gather for each, gather in zip(averagers, gathers, strict=True)}
        assert result.metrics == {"loss": pytest.approx((8 + 12 + 4) / 8), "mine": 7}
        assert (result.attempts, result.excluded) == (1, {})
        assert result.seconds > 0 and result.bytes_sent > 0
        assert pickle.loads(pickle.dumps(result)).weights == result.weights


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_dtype_keeps_its_precision_and_travels_at_its_own_width(run, dtype):
    tensors = [[1 + random(200_000, seed=rank, dtype=dtype).abs()] for rank in range(2)]
    expected = weighted_mean([own[0] for own in tensors], [1, 2])

    results = step_all(run.group(tensors), [1, 2])

    torch.testing.assert_close(tensors[0][0], expected, rtol=2 * torch.finfo(dtype).eps, atol=0)
    assert all_same(tensors)
    assert expected.nbytes <= results[0].bytes_sent < 1.02 * expected.nbytes


@pytest.mark.parametrize("weights", [[1, 1, 1], [1e308, 1e308, 3e307], [1e-320, 7, 1e12]])
def test_values_at_their_maximum_stay_finite_with_any_weights(run, weights):
    extremes = [torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min], dtype=dtype) for dtype in FLOATS]
    tensors = [copies(extremes) for _ in weights]
    step_all(run.group(tensors), weights)
    assert all_same([extremes, *tensors])


def test_empty_scalar_tied_strided_and_integer_tensors(run):
    def make(rank):
        tied = random(4, seed=rank)
        image = random(2, 3, 4, 5, seed=rank)
        image = image.to(memory_format=torch.channels_last) if rank else image
        halves = random(3, seed=rank, dtype=torch.float16)
        columns = random(4, 6, seed=rank)[:, ::2]
        return [torch.empty(0, 3), torch.tensor(float(rank)), tied, tied, halves, image, columns, torch.tensor([rank])]

    tensors = [make(0), make(1)]
    expected = [weighted_mean(column) for column in zip(*tensors, strict=True)]

    step_all(run.group(tensors))

    for rank, own in enumerate(tensors):
        torch.testing.assert_close(own[:-1], expected[:-1])
        assert own[-1].item() == rank
    assert tensors[1][5].is_contiguous(memory_format=torch.channels_last)


def test_a_round_with_no_tensors_still_gathers(run):
    averagers = run.group([[], []])
    assert [len(result) for result in step_all(averagers)] == [2, 2]


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.zeros(2, dtype=torch.complex64).conj(), "conjugate view"),
        (torch.zeros(2, dtype=torch.float8_e4m3fn), "float8"),
        (torch.zeros(1).expand(3), "expanded"),
        (torch.zeros(1, device="meta"), "meta"),
        (np.zeros(2), "ndarray"),
    ],
)
def test_a_tensor_that_cannot_be_averaged_is_refused_by_name(run, tensor, words):
    with pytest.raises(TypeError, match=f"tensor 1 .*{words}"):
        run.averager([torch.zeros(1), tensor])


def test_clients_and_auxiliary_peers_take_part(run, shared_swarm):
    tensors = [[random(400_000, seed=rank)] for rank in range(4)]
    helper_before, expected = copies(tensors[3]), weighted_mean([own[0] for own in tensors[:3]])
    with averaging.testing.LocalSwarm(0, initial_peers=shared_swarm.initial_peers) as outsiders:
        averagers = [
            run.averager(tensors[0], dht=outsiders.add_node(client_mode=True), **exactly(4)),
            run.averager(tensors[1], client_mode=True, **exactly(4)),
            run.averager(tensors[2], **exactly(4)),
            run.averager(tensors[3], auxiliary=True, **exactly(4)),
        ]
        results = step_all(averagers)

    modes = [AveragingMode.CLIENT, AveragingMode.CLIENT, AveragingMode.NODE, AveragingMode.AUX]
    assert [each.mode for each in averagers] == modes
    torch.testing.assert_close(tensors[0][0], expected)
    assert all_same(tensors[:3]) and all_same([tensors[3], helper_before])
    assert results[3].bytes_sent > expected.nbytes, "the helper reduces a share"
    assert results[0].weights[averagers[3].peer_id] == 0


def test_clients_alone_average_through_an_auxiliary_peer(run):
    tensors = [[torch.full([3], value)] for value in (1.0, 5.0, math.nan)]
    modes = [{"client_mode": True}, {"client_mode": True}, {"auxiliary": True}]
    results = step_all([run.averager(own, **mode, **exactly(3)) for own, mode in zip(tensors, modes, strict=True)])
    assert tensors[0][0].tolist() == tensors[1][0].tolist() == [3, 3, 3]
    assert len({result.digest for result in results}) == 1


def test_a_round_closes_once_everyone_in_the_run_is_there(run):
    averagers = [run.averager([torch.zeros(1)], min_matchmaking_time=3600) for _ in range(4)]
    wait_for_links(averagers)
    for _ in range(5):
        assert [len(result) for result in step_all(averagers, timeout=None)] == [4] * 4


def test_a_straggler_is_left_out_once_the_wait_ends(run):
    averagers = [run.averager([torch.zeros(1)], min_matchmaking_time=0.2) for _ in range(3)]
    assert [len(result) for result in step_all(averagers[:2])] == [2, 2]


def test_scheduled_time_replaces_the_wait_for_stragglers(run):
    averagers = [run.averager([torch.zeros(1)], min_matchmaking_time=3600) for _ in range(3)]
    results = step_all(averagers[:2], scheduled_time=time.time() + 0.2, timeout=None)
    assert [len(result) for result in results] == [2, 2]


def test_more_peers_than_the_target_size_form_several_groups(run):
    tensors = [[torch.tensor(float(2**rank))] for rank in range(4)]
    averagers = [run.averager(own, **exactly(2)) for own in tensors]
    values = {each.peer_id: own[0].item() for each, own in zip(averagers, tensors, strict=True)}
    for result, own in zip(step_all(averagers), tensors, strict=True):
        assert len(result) == 2 and own[0].item() == sum(values[peer] for peer in result) / 2


def test_declared_bandwidth_moves_work_to_the_fast_peer(run):
    averagers = [run.averager([torch.zeros(500_000)], bandwidth=rate, **exactly(3)) for rate in (1000, 1, 0)]
    sent = [result.bytes_sent / 2e6 for result in step_all(averagers)]
    assert sent == pytest.approx([2, 1, 1], abs=0.02)


def test_alpha_moves_part_of_the_way(run):
    tensors = [[torch.tensor([0.0])], [torch.tensor([8.0])]]
    step_all(run.group(tensors, averaging_alpha=0.25))
    assert [own[0].item() for own in tensors] == [1, 7]


def test_tensors_change_only_when_the_user_asks_and_keep_what_was_added_meanwhile(run):
    tensors = [[torch.tensor([0.0])], [torch.tensor([8.0])]]
    averagers = run.group(tensors)
    futures = start_steps(averagers)
    tensors[0][0] += 100
    finished(futures)
    assert [own[0].item() for own in tensors] == [100, 8]

    with averagers[0].get_tensors() as (merged,):
        assert merged.item() == 104
    for future in futures * 2:
        future.result()
    assert [own[0].item() for own in tensors] == [104, 4]


def test_queued_steps_count_each_change_once(run):
    tensors = [[torch.tensor([0.0])], [torch.tensor([8.0])]]
    first, second = run.group(tensors)
    futures = [first.step(wait=False)]
    tensors[0][0] += 2
    futures += [first.step(wait=False), second.step(wait=False), second.step(wait=False)]
    for future in reversed(futures):
        future.result(PATIENCE)
    assert [own[0].item() for own in tensors] == [5, 5]


def test_a_triggered_step_takes_its_snapshot_and_weight_at_the_trigger(run):
    tensors = [[torch.tensor([0.0])], [torch.tensor([8.0])]]
    first, second = run.group(tensors)
    held, other = first.step(wait=False, require_trigger=True), second.step(wait=False)
    assert not concurrent.futures.wait([held, other], 0.3).done
    tensors[0][0] += 4
    held.weight = 3
    held.allow_allreduce()
    held.result(PATIENCE), other.result(PATIENCE)
    assert [own[0].item() for own in tensors] == [5, 5]


async def test_a_step_can_be_awaited(run):
    tensors = [[torch.tensor([0.0])], [torch.tensor([8.0])]]
    results = await asyncio.gather(*(asyncio.ensure_future(_wait(each)) for each in start_steps(run.group(tensors))))
    assert [len(result) for result in results] == [2, 2]
    assert [own[0].item() for own in tensors] == [4, 4]


async def _wait(future):
    return await future


def test_a_done_callback_may_block_on_another_step(run):
    first, second = run.group([[torch.zeros(1)], [torch.ones(1)]])
    chained = concurrent.futures.Future()
    first.step(wait=False).add_done_callback(lambda _: chained.set_result(first.step(timeout=PATIENCE)))
    second.step(timeout=PATIENCE), second.step(timeout=PATIENCE)
    assert len(chained.result(PATIENCE)) == 2


def test_a_step_in_inference_mode_does_not_spoil_the_next(run):
    tensors = [[torch.zeros(2)], [torch.inference_mode()(torch.ones)(2)]]
    averagers = run.group(tensors)
    with torch.inference_mode():
        step_all(averagers)
    tensors[0][0] += 1
    step_all(averagers)
    assert same_bits(tensors[1][0], torch.ones(2))
