"""One training run of `scripts/benchmark training`, on real peers or in one process."""

import contextlib
import logging
import threading
import time
from dataclasses import dataclass

import psutil
import torch

import averaging
from averaging.testing import Internet, LocalSwarm, Peer
from scripts.benchmarks.tasks import Code, Task
from tests.simulation.virtual_time import VirtualTime

POINTS = 8
HELD_OUT = 2048
TUNING_SEED = 100
SEEDS = (0, 1, 2)
MOST_PEERS = 16

_SEEDING = threading.Lock()  # peers in memory share one generator

Curve = list[tuple[float, float]]  # bytes that one peer has sent, and the held-out loss


@dataclass(frozen=True)
class Recipe:
    strategy: averaging.Strategy
    compression: str | None = None
    task: type[Task] = Code
    lr: float = 5e-3
    weight_decay: float = 0.1
    warm_up: int = 50
    steps: int = 6000
    split: str = "report"
    seed: int = TUNING_SEED
    peers: tuple[int, ...] = (4,)  # in each of so many equal parts of the run
    has_slow_peer: bool = False
    has_muon: bool = False
    forgetful: int = 0  # peers that lose their optimizer's state at each point, as joiners would

    def peers_before(self, point: int) -> int:
        return self.peers[(point - 1) * len(self.peers) // POINTS]

    def share_of_lr(self, step: int) -> float:
        return max(0, min((step + 1) / self.warm_up, 1 - step / self.steps))


class Trainee:
    def __init__(self, recipe: Recipe) -> None:
        with _SEEDING:
            torch.manual_seed(recipe.seed)
            self.model = recipe.task()
        named, options = dict(self.model.named_parameters()), {"lr": recipe.lr, "weight_decay": recipe.weight_decay}
        hidden = [name for name, each in named.items() if recipe.has_muon and "layers" in name and each.ndim == 2]
        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW([each for name, each in named.items() if name not in hidden], **options, fused=True)
        ]
        if hidden:
            matrices = [named[name] for name in hidden]
            self.optimizers.append(torch.optim.Muon(matrices, **options, momentum=0.9, adjust_lr_fn="match_rms_adamw"))
        self.schedules = [torch.optim.lr_scheduler.LambdaLR(each, recipe.share_of_lr) for each in self.optimizers]
        self._held_out = self.model.examples(recipe.split, HELD_OUT, torch.Generator().manual_seed(0))
        self._batches = [
            torch.Generator().manual_seed(MOST_PEERS * recipe.seed + rank + 1) for rank in range(MOST_PEERS)
        ]

    def backward(self, *ranks: int) -> None:
        self.model.zero_grad()
        batches = [self.model.examples("training", self.model.batch, self._batches[rank]) for rank in ranks]
        self.model(torch.cat(batches)).backward()

    def step(self) -> None:
        for each in (*self.optimizers, *self.schedules):
            each.step()

    @torch.no_grad()
    def loss(self) -> float:
        return torch.stack([self.model(each) for each in self._held_out.split(64)]).mean().item()


def train(peer: Peer, recipe: Recipe, run: str) -> Curve:
    """Peers join and leave while the others stand still, so that every strategy gets the same samples."""
    logging.getLogger("averaging").setLevel(logging.ERROR)
    trainee = Trainee(recipe)
    options = {"strategy": recipe.strategy, "compression": recipe.compression, "scheduler": trainee.schedules}
    is_slow = recipe.has_slow_peer and peer.rank == max(recipe.peers) - 1
    averager = None
    curve: Curve = []
    began = loopback_bytes()
    peer.barrier()
    with contextlib.ExitStack() as attached:
        for point in range(1, POINTS + 1):
            if peer.rank >= recipe.peers_before(point):
                attached.close()
                averager = None
            elif averager is None:
                averager = attached.enter_context(
                    averaging.attach(trainee.optimizers, run=run, node=peer.node, min_peers=recipe.peers[0], **options)
                )
            if len(recipe.peers) > 1:
                peer.barrier()
            for optimizer in trainee.optimizers if peer.rank < recipe.forgetful else ():
                optimizer.state.clear()
            while averager and averager.steps < point * recipe.steps // POINTS:
                started = time.monotonic()
                trainee.backward(peer.rank)
                time.sleep(4 * (time.monotonic() - started) * is_slow)
                trainee.step()
            if averager and point == POINTS:
                averager.flush()
            if peer.rank == 0:
                curve.append(((loopback_bytes() - began) / max(recipe.peers), trainee.loss()))
            if len(recipe.peers) > 1:
                peer.barrier()
    return curve


def train_in_one_process(recipe: Recipe) -> Curve:
    """Rounds give the same bits on the network in memory, and the pooled batch equals `SyncGradients`."""
    torch.set_num_threads(1)
    if recipe.strategy.is_synchronous:
        return _train_pooled(recipe)
    with VirtualTime(recipe.seed), LocalSwarm(max(recipe.peers), internet=Internet()) as swarm:
        return [(0.0, loss) for _, loss in swarm.run(train, recipe, "training", timeout=None)[0]]


def _train_pooled(recipe: Recipe) -> Curve:
    trainee = Trainee(recipe)
    curve: Curve = []
    for point in range(1, POINTS + 1):
        for _ in range(recipe.steps // POINTS):
            trainee.backward(*range(recipe.peers_before(point)))
            trainee.step()
        curve.append((0.0, trainee.loss()))
    return curve


def loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent
