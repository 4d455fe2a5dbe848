"""Peers of several processes, against peers of one process that take the same batches."""

import contextlib
import itertools
import os
import uuid

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from averaging import DiLoCo, LocalSGD, NoGroupError, SparseLoCo, SyncGradients, attach
from averaging.strategies import Payload, Strategy
from peers import Node
from tests.averaging.ranks.machine import Rank, context, machine
from tests.averaging.strategies.trainee import Trainee, batch, decaying, momentum_sgd, through_a_file
from tests.conftest import Run
from tests.helpers import PATIENCE, all_same, eventually, history_of, small_model, together, train_step

THREE = {"min_peers": 3, "target_group_size": 3}
STEPS = 6


class Shrinking(Strategy):
    """It says nothing of what it uses, keeps the parameters from `setup`, and writes through `.data`."""

    def setup(self):
        self.weights = list(self.host.parameters().values())

    def after_step(self):
        for each in self.weights:
            each.data.mul_(0.99)

    def contribute(self):
        return Payload(parameters=True)


CASES = [
    (SyncGradients(max_grad_norm=0.5), None),
    (LocalSGD(2, max_delay=0), None),
    (DiLoCo(2), "int8"),
    (SparseLoCo(2, density=0.01), None),
    (DiLoCo(4, fragments=2, delay=1), None),
    (Shrinking(), None),
]


@pytest.fixture
def where(shared_swarm):
    return {"run": uuid.uuid4().hex, "initial_peers": shared_swarm.initial_peers}


def summary(trainee):
    handle = trainee.handle
    rate = trainee.scheduler and (trainee.scheduler.last_epoch, trainee.scheduler.get_last_lr())
    return {"weights": trainee.weights, "steps": handle.steps, "rate": rate, "members": len(handle.last_round)}


def train_through(trainee):
    with trainee.handle:
        trainee.train(range(STEPS), 12)
        trainee.handle.flush()
        return summary(trainee)


def each_case(layout, number, where):
    with contextlib.nullcontext() if dist.get_rank() else Node(where["initial_peers"]) as node:
        return [
            train_through(
                Rank(layout, number, scheduler=decaying).attach(
                    {"run": f"{where['run']} {index}", "node": node}, strategy, compression=codec, **THREE
                )
            )
            for index, (strategy, codec) in enumerate(CASES)
        ]


def test_a_plain_a_ddp_and_an_fsdp2_peer_share_runs_under_every_strategy(shared_swarm, where):
    """Three ranks divide none of the first dimensions evenly but that of 3."""
    ours = []
    with machine(2, each_case, "ddp", 1, where) as ddp, machine(3, each_case, "fsdp", 2, where) as fsdp:
        for index, (strategy, codec) in enumerate(CASES):
            with Run(shared_swarm.nodes) as run:
                run.prefix = f"{where['run']} {index}"
                ours.append(
                    train_through(Trainee(0, scheduler=decaying).attach(run, strategy, compression=codec, **THREE))
                )
        theirs = [*ddp(), *fsdp()]
    for (strategy, codec), *ends in zip(CASES, ours, *theirs, strict=True):
        assert all_same(each["weights"] for each in ends), strategy
        with Run(shared_swarm.nodes) as run:
            plain = [
                Trainee(rank, scheduler=decaying).attach(run, strategy, compression=codec, **THREE) for rank in range(3)
            ]
            expected = together(train_through, plain)[0]
        tolerance = (
            0.1 if strategy.codec() else 5e-3 if codec else 1e-9
        )  # who reduces a value decides who owes its rounding
        torch.testing.assert_close(ends[0]["weights"], expected.pop("weights"), rtol=0, atol=tolerance)
        assert all(each | expected == each for each in ends), strategy
    pooled = Trainee(scheduler=decaying)
    pooled.optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(pooled.weights, 0.5) and None)
    for step in range(STEPS):
        pooled.step(torch.cat([batch(rank, step, 12) for rank in range(3)]))
    torch.testing.assert_close(ours[0]["weights"], pooled.weights, rtol=0, atol=1e-9)


def join_then_give(layout, where, turns):
    """Join a trained run, train on alone, and then serve a joiner while the loop is elsewhere."""
    rank = Rank(layout, 0, seed=5, scheduler=decaying).attach(where, SyncGradients())
    joined = rank.weights, rank.handle.steps
    turns.wait(PATIENCE), turns.wait(PATIENCE)
    rank.train(range(3, 6))
    turns.wait(PATIENCE), turns.wait(PATIENCE)
    return joined, summary(rank)


@pytest.mark.parametrize(("layout", "ranks"), [("ddp", 2), ("hsdp", 4)])
def test_ranks_join_a_run_and_give_its_state_on(run, where, layout, ranks):
    run.prefix = where["run"]
    donor = Trainee(scheduler=decaying).attach(run, SyncGradients())
    reference = Trainee(scheduler=decaying)
    donor.train(range(3), 12)
    turns = context.Barrier(ranks + 1)
    with machine(ranks, join_then_give, layout, where, turns) as results:
        turns.wait(PATIENCE)
        donor.handle.shutdown()
        turns.wait(PATIENCE), turns.wait(PATIENCE)
        heir = Trainee(seed=9, scheduler=decaying).attach(run, SyncGradients())
        heir.handle.shutdown()
        turns.wait(PATIENCE)
        outcomes = results()
    reference.train(range(6), 12)
    for (weights, steps), end in outcomes:
        assert steps == 3 and all_same([weights, donor.weights])
        assert all_same([end["weights"], heir.weights])
        assert end["rate"] == (6, reference.scheduler.get_last_lr())
    heir.train([6], 12), reference.train([6], 12)
    torch.testing.assert_close(heir.weights, reference.weights, rtol=0, atol=1e-9)


def with_a_frozen_layer(seed):
    model = small_model(seed)
    model[0].bias.requires_grad_(False)
    return model


def save_and_resume(layout, strategy, where, folder):
    details = {"scheduler": decaying, "model": with_a_frozen_layer}
    with contextlib.nullcontext() if dist.get_rank() else Node(where["initial_peers"]) as node:
        where = {"run": where["run"], "node": node}
        first = Rank(layout, 0, **details).attach(where, strategy)
        first.train(range(4))
        torch.save(first.handle.state_dict(), folder / f"{dist.get_rank()}.pt")
        first.handle.shutdown()
        dist.barrier()
        with pytest.raises(ValueError, match="rank other than 0"):
            Rank(layout, 0, **details).attach(where, strategy, resume=folder / "1.pt")
        second = Rank(layout, 0, seed=3, **details).attach(where, strategy, resume=folder / f"{dist.get_rank()}.pt")
        second.train(range(4, 9))
        second.handle.flush()
        end = summary(second)
        if dist.get_rank():
            second.handle.shutdown()
        dist.barrier()
        return end, None if dist.get_rank() else through_a_file(second.handle.state_dict())["tensors"]


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@pytest.mark.parametrize("strategy", [DiLoCo(4, fragments=2, delay=1), SyncGradients(36)], ids=["diloco", "target"])
def test_a_checkpoint_of_ranks_resumes_on_ranks_and_in_one_process(run, where, layout, strategy, tmp_path):
    with machine(2, save_and_resume, layout, strategy, where, tmp_path) as results:
        (end, saved), (other, _) = results()
    run.prefix = where["run"]
    details = {"scheduler": decaying, "model": with_a_frozen_layer}
    for first, options in [(0, {}), (4, {"resume": tmp_path / "0.pt"})]:
        alone = Trainee(seed=first, **details).attach(run, strategy, **options)
        with alone.handle:
            alone.train(range(first, 9), 12)
            alone.handle.flush()
        torch.testing.assert_close(end["weights"], alone.weights, rtol=0, atol=1e-9)
    assert (
        all_same([end["weights"], other["weights"], saved]) and end["rate"] == other["rate"] == summary(alone)["rate"]
    )


def flush_early(layout, where):
    rank = Rank(layout, 1, scheduler=decaying)
    reports = []
    rank.attach(where, SyncGradients(), min_peers=2, target_group_size=2, on_round=reports.append)
    indices = list(itertools.islice(rank.handle.sampler(30), 10))
    rank.train(range(2))
    rank.handle.flush()
    return summary(rank), indices, [sum(each.weights.values()) for each in reports]


def test_ranks_that_flush_early_follow_the_others_and_each_reads_its_own_data(run, where):
    run.prefix = where["run"]
    with machine(2, flush_early, "fsdp", where) as results:
        plain = Trainee(scheduler=decaying).attach(run, SyncGradients(), min_peers=2, target_group_size=2)
        plain.train(range(5), 12)
        indices = list(itertools.islice(plain.handle.sampler(30), 10))
        plain.handle.flush()
        outcomes = results()
    for end, own, samples in outcomes:
        indices += own
        assert all_same([end["weights"], plain.weights]) and (end["steps"], end["rate"][0]) == (5, 5)
        assert samples == [24, 24, 12, 12, 12]
    assert sorted(indices) == list(range(30))


def recover_from_nan(where):
    rank = Rank("fsdp", 1)
    reports = []
    rank.attach(where, DiLoCo(1), model=None, min_peers=2, target_group_size=2, on_round=reports.append)
    for step in range(3):
        rank.step(batch(1, step) * (torch.nan if step == 1 else 1))
    inputs = batch(0, 0)
    with torch.no_grad():
        rank.model(inputs)  # which leaves FSDP2 with whole copies
        rank.handle.flush()
        return [len(each.excluded) for each in reports[:3]], rank.model(inputs)


def test_ranks_recover_from_nan_and_evaluate_the_final_weights(run, where):
    run.prefix = where["run"]
    with machine(2, recover_from_nan, where) as results:
        plain = Trainee()
        plain.handle = run.attach(plain.optimizer, DiLoCo(1), min_peers=2, target_group_size=2)
        plain.train(range(5))
        plain.handle.flush()
        for excluded, outputs in results():
            assert excluded == [0, 1, 0]
            torch.testing.assert_close(outputs, plain.model(batch(0, 0)))


def lose_a_rank(where, lost, how):
    """The gradients are set by hand, so that it is we who notice, and not DDP."""
    weight = nn.Parameter(torch.zeros(3))
    optimizer = torch.optim.SGD([weight], 1.0)
    with attach(optimizer, strategy=SyncGradients(), process_group=dist.group.WORLD, **where) as handle:
        for step in range(3):
            if (step, dist.get_rank()) == (2, lost) and how == "dies":
                os._exit(1)
            if (step, dist.get_rank()) == (2, lost):
                handle.flush() if how == "strays" else 1 / 0
            weight.grad = torch.ones(3)
            optimizer.step()


@pytest.mark.parametrize(
    ("lost", "how", "message"),
    [(1, "dies", "Rank 1 of this peer has died"), (0, "raises", "Rank 0 of this"), (2, "strays", "rank 2 is in flush")],
)
def test_the_other_ranks_end_with_an_error_and_the_run_goes_on(run, where, lost, how, message):
    run.prefix = where["run"]
    weight = nn.Parameter(torch.zeros(3))
    optimizer = torch.optim.SGD([weight], 1.0)
    handle = run.attach(optimizer, SyncGradients())
    with machine(3, lose_a_rank, where, lost, how) as results:
        eventually(lambda: history_of(handle).known.others.present)
        for _ in range(4):
            weight.grad = torch.ones(3)
            optimizer.step()
        errors = results(may_fail=True)
    assert all(message in str(each) for rank, each in enumerate(errors) if rank != lost), errors
    assert weight.tolist() == [-4] * 3 and len(handle.last_round) == 1


def refusals(where):
    group = {"process_group": dist.group.WORLD, "strategy": SyncGradients(), **where}
    model = small_model(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(RuntimeError, match="gradients differ"), attach(optimizer, **group):
        train_step(model, optimizer, seed=dist.get_rank())
    with pytest.raises(ValueError, match="pipeline"):
        attach(torch.optim.SGD(model[2 * dist.get_rank()].parameters(), 0.1), **group)
    with pytest.raises(TypeError, match="ZeroRedundancyOptimizer"):
        attach(ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1), **group)
    split = parallelize_module(small_model(0), init_device_mesh("cpu", (2,)), {"0": ColwiseParallel()})
    with pytest.raises(TypeError, match="tensor parallelism"):
        attach(torch.optim.SGD(split.parameters(), 0.1, foreach=False), model=split, **group)

    wrapped = DistributedDataParallel(model)
    with attach(optimizer, min_peers=2, timeout=0.2, **group):
        for _ in range(2):
            with pytest.raises(NoGroupError, match="needs 2 members"):
                train_step(wrapped, optimizer, seed=dist.get_rank())
    with pytest.raises(ValueError, match=r"Call attach on every rank, with process_group="):
        attach(optimizer, strategy=SyncGradients(), **where)
    from torchao.optim import AdamW8bit

    with pytest.raises(TypeError, match="AdamW8bit quantises each shard"):
        Rank("fsdp", 0, optimizer=AdamW8bit).attach(where, SyncGradients())
    return True


def test_what_would_train_wrongly_is_refused_on_every_rank(where):
    with machine(2, refusals, where) as results:
        assert results() == [True, True]


def clip_in_the_loop(trainee, steps, part):
    for step in steps:
        trainee.optimizer.param_groups[0]["lr"] = 0.05 / (1 + step)
        trainee.optimizer.zero_grad()
        trainee.loss(part(step)).backward()
        nn.utils.clip_grad_norm_(trainee.model.parameters(), 0.1)
        trainee.optimizer.step()
    return trainee.weights


def ordinary_script(layout, where):
    rank = Rank(layout, 1, optimizer=momentum_sgd).attach(where, SyncGradients(), model=None, min_peers=2)
    return clip_in_the_loop(rank, rank.handle.range(4), lambda step: batch(1 + dist.get_rank(), step))


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_ranks_that_clip_and_set_their_rate_in_a_range_equal_one_process(run, where, layout):
    run.prefix = where["run"]
    with machine(2, ordinary_script, layout, where) as results:
        plain = Trainee(optimizer=momentum_sgd).attach(run, SyncGradients(), min_peers=2)
        ends = [clip_in_the_loop(plain, plain.handle.range(4), lambda step: batch(0, step)), *results()]
    pooled = Trainee(optimizer=momentum_sgd)
    clip_in_the_loop(pooled, range(4), lambda step: torch.cat([batch(rank, step) for rank in range(3)]))
    assert all_same(ends)
    torch.testing.assert_close(ends[0], pooled.weights, rtol=0, atol=1e-9)
