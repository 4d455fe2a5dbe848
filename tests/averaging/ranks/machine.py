"""Machines with several ranks on gloo. Each process is forked from one that has already imported torch."""

import contextlib
import multiprocessing
import os
import socket
import traceback

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from averaging import attach
from tests.averaging.strategies.trainee import Trainee, adam, batch
from tests.helpers import PATIENCE, small_model

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload([__name__, "torch._dynamo", "torch.distributed.tensor"])


class RankFailedError(Exception):
    pass


@contextlib.contextmanager
def machine(ranks, function, *arguments):
    """Yield what waits for the list of every rank's `function(*arguments)`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    pipes = [context.Pipe(duplex=False) for _ in range(ranks)]
    processes = [
        context.Process(target=_main, args=(rank, ranks, port, end, function, arguments))
        for rank, (_, end) in enumerate(pipes)
    ]

    def results(may_fail=False):
        outcomes = [_outcome(end) for end, _ in pipes]
        if failures := [each for each in outcomes if isinstance(each, RankFailedError) and not may_fail]:
            raise RankFailedError("\n".join(map(str, failures)))
        return outcomes

    try:
        for process, (_, end) in zip(processes, pipes, strict=True):
            process.start()
            end.close()
        yield results
    finally:
        for process in processes:
            process.kill()
            process.join()


def _outcome(pipe):
    assert pipe.poll(PATIENCE), "a rank hangs"
    try:
        return multiprocessing.reduction.pickle.loads(pipe.recv_bytes())
    except EOFError:
        return RankFailedError("it died")


def _main(rank, ranks, port, pipe, function, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        dist.init_process_group("gloo")
        outcome = function(*arguments)
    except BaseException:
        outcome = RankFailedError(traceback.format_exc())
    pipe.send_bytes(multiprocessing.reduction.pickle.dumps(outcome))


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


class Rank(Trainee):
    """Its ranks share out each batch that a one-process trainee of the same number would take."""

    def __init__(self, layout, number, *, seed=0, optimizer=adam, scheduler=None, model=small_model):
        self.rank, self.layout, self.model, self.handle = number, layout, model(seed).double(), None
        if layout == "ddp":
            self.model = DistributedDataParallel(self.model)
        else:
            shape = (2, dist.get_world_size() // 2) if layout == "hsdp" else (dist.get_world_size(),)
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
            for module in (self.model[0], self.model):
                fully_shard(module, mesh=mesh)
        self.optimizer = optimizer(self.model.parameters())
        self.scheduler = scheduler and scheduler(self.optimizer)

    def attach(self, where, strategy, **options):
        group = dist.group.WORLD if self.layout == "ddp" else None
        options = {"model": self.model, "scheduler": self.scheduler, "process_group": group, **where, **options}
        self.handle = attach(self.optimizer, strategy=strategy, **options)
        return self

    @property
    def weights(self):
        return [whole(each) for each in self.model.parameters()]

    def train(self, steps, size=12):
        for step in steps:
            self.step(batch(self.rank, step, size).chunk(dist.get_world_size())[dist.get_rank()])
