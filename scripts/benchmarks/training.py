"""Loss against bytes. It counts all that crosses loopback, so `scripts/benchmark` gives it a network of its own."""

import argparse
import itertools
import logging
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

import averaging
from averaging.testing import LocalSwarm, Peer
from scripts.benchmarks.tasks import Code, Photos

PEERS = 4
WARM_UP = 50
POINTS = 10
HELD_OUT = 2048
TUNING_SEED = 100
SEEDS = (0, 1, 2)
EVERY = 50

Curve = list[tuple[float, float]]  # bytes that one peer has sent, and the held-out loss


@dataclass(frozen=True)
class Recipe:
    strategy: averaging.Strategy
    compression: str | None = None
    task: type[Code | Photos] = Code
    lr: float = 5e-3
    weight_decay: float = 0.1
    steps: int = 6000
    split: str = "report"
    seed: int = TUNING_SEED
    peers: int = PEERS
    has_slow_peer: bool = False


class Trainee:
    def __init__(self, recipe: Recipe) -> None:
        torch.manual_seed(recipe.seed)
        self.model = recipe.task()
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), recipe.lr, weight_decay=recipe.weight_decay, fused=True
        )
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: max(0, min((step + 1) / WARM_UP, 1 - step / recipe.steps))
        )
        self._held_out = self.model.examples(recipe.split, HELD_OUT, torch.Generator().manual_seed(0))
        self._batches = [
            torch.Generator().manual_seed(PEERS * recipe.seed + rank + 1) for rank in range(max(PEERS, recipe.peers))
        ]

    def backward(self, *ranks: int) -> None:
        self.optimizer.zero_grad()
        batches = [self.model.examples("training", self.model.batch, self._batches[rank]) for rank in ranks]
        self.model(torch.cat(batches)).backward()

    def step(self) -> None:
        self.optimizer.step()
        self.schedule.step()

    @torch.no_grad()
    def loss(self) -> float:
        return self.model(self._held_out).item()


def train(peer: Peer, recipe: Recipe, run: str) -> Curve:
    logging.getLogger("averaging").setLevel(logging.ERROR)
    trainee = Trainee(recipe)
    options = {"strategy": recipe.strategy, "compression": recipe.compression, "scheduler": trainee.schedule}
    is_slow = recipe.has_slow_peer and peer.rank == PEERS - 1
    curve: Curve = []
    began = loopback_bytes()
    peer.barrier()
    if peer.rank >= recipe.peers:
        return curve
    with averaging.attach(trainee.optimizer, run=run, node=peer.node, min_peers=recipe.peers, **options) as averager:
        for point in range(1, POINTS + 1):
            while averager.steps < point * recipe.steps // POINTS:
                started = time.monotonic()
                trainee.backward(peer.rank)
                time.sleep(4 * (time.monotonic() - started) * is_slow)
                trainee.step()
            if point == POINTS:
                averager.flush()
            if peer.rank == 0:
                curve.append(((loopback_bytes() - began) / recipe.peers, trainee.loss()))
    return curve


def train_pooled(peer: Peer, recipes: list[Recipe]) -> list[list[float]]:
    """One process on the pooled batch equals `SyncGradients`, and is quicker. Each peer takes some of the recipes."""
    losses: list[list[float]] = []
    for recipe in recipes[peer.rank :: PEERS]:
        trainee = Trainee(recipe)
        losses.append([])
        for _ in range(POINTS):
            for _ in range(recipe.steps // POINTS):
                trainee.backward(*range(PEERS))
                trainee.step()
            losses[-1].append(trainee.loss())
    return losses


def loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


class Bench(LocalSwarm):
    _runs = itertools.count()

    def curve(self, recipe: Recipe) -> Curve:
        return self.run(train, recipe, f"run {next(self._runs)}", timeout=None)[0]

    def curves(self, recipe: Recipe) -> list[Curve]:
        """Return one for each seed. `SyncGradients` sends as much in every step, so a tenth of them tell its bytes."""
        seeded = [replace(recipe, seed=seed) for seed in SEEDS]
        if not recipe.strategy.is_synchronous:
            return [self.curve(each) for each in seeded]
        sent, _ = self.curve(replace(recipe, steps=recipe.steps // POINTS))[-1]
        by_peer = self.run(train_pooled, seeded, timeout=None)
        return [[(point * sent, loss) for point, loss in enumerate(losses, 1)] for (losses,) in by_peer[: len(SEEDS)]]

    def compare(self, recipes: dict[str, Recipe]) -> dict[str, Curve]:
        """Print each against the first, seed by seed, and return the mean curves."""
        curves: dict[str, list[Curve]] = {}
        for name, recipe in recipes.items():
            curves[name] = self.curves(recipe)
            sent, losses = zip(*(curve[-1] for curve in curves[name]), strict=True)
            first_sent, first_losses = zip(*(curve[-1] for curve in next(iter(curves.values()))), strict=True)
            gaps = [loss / first - 1 for loss, first in zip(losses, first_losses, strict=True)]
            print(
                f"{name}: loss {statistics.mean(losses):.4f} ({min(losses):.4f} to {max(losses):.4f}), "
                f"{statistics.mean(gaps):+.1%} ({min(gaps):+.1%} to {max(gaps):+.1%}), "
                f"{statistics.mean(sent) / 1e6:.2f} MB a peer, {sum(first_sent) / sum(sent):.0f} times fewer",
                flush=True,
            )
        return {name: torch.tensor(each).mean(0).tolist() for name, each in curves.items()}


def tuning(bench: Bench, _: argparse.Namespace) -> None:
    """Eight trials for each side, at half the length, on a split and a seed that no report uses."""
    base = Recipe(averaging.SyncGradients(), steps=3000, split="tuning")
    trials = [replace(base, lr=lr, weight_decay=decay) for lr in (3e-3, 5e-3, 1e-2, 2e-2) for decay in (0.01, 0.1)]
    by_peer = bench.run(train_pooled, trials, timeout=None)
    losses = {trial: by_peer[index % PEERS][index // PEERS][-1] for index, trial in enumerate(trials)}
    for trial, loss in losses.items():
        print(f"SyncGradients, lr {trial.lr}, weight decay {trial.weight_decay}: {loss:.4f}", flush=True)
    best = min(trials, key=losses.__getitem__)
    for lr, outer_lr, decay in itertools.product((5e-3, 1e-2), (1.5, 2.0), (0.95, 1.0)):
        strategy = averaging.SparseLoCo(EVERY, error_decay=decay, outer_lr=outer_lr)
        sent, loss = bench.curve(replace(best, strategy=strategy, lr=lr))[-1]
        print(f"SparseLoCo, lr {lr}, outer_lr {outer_lr}, error_decay {decay}: {loss:.4f}, {sent:,.0f} B", flush=True)


def code(bench: Bench, options: argparse.Namespace) -> None:
    recipes = {
        "SyncGradients": Recipe(averaging.SyncGradients(), lr=2e-2),
        "SparseLoCo": Recipe(averaging.SparseLoCo(EVERY)),
        "DiLoCo, int4": Recipe(averaging.DiLoCo(every=30, outer_lr=0.9, outer_momentum=0.6), "int4"),
        "LocalSGD": Recipe(averaging.LocalSGD(every=30, statistics_every=90, max_delay=1)),
    }
    curves = bench.compare(recipes)
    if options.plot:
        plot(curves, options.plot)


def photos(bench: Bench, _: argparse.Namespace) -> None:
    """Nothing was tuned on this task, so it has AdamW's defaults too."""
    base = Recipe(averaging.SyncGradients(), task=Photos, lr=1e-3, weight_decay=0.01, steps=2000)
    bench.compare({"SyncGradients": base, "SparseLoCo": replace(base, strategy=averaging.SparseLoCo(EVERY))})


def slow_peer(bench: Bench, _: argparse.Namespace) -> None:
    base = Recipe(averaging.SparseLoCo(target_batch_size=3 * EVERY), steps=3000, peers=3)
    bench.compare({"Three peers": base, "With one five times slower": replace(base, peers=4, has_slow_peer=True)})


def plot(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot([sent / 1e6 for sent, _ in curve], [loss for _, loss in curve], ".-", label=name)
    axes.set(xscale="log", xlabel="MB sent by each peer", ylabel="held-out loss, nats a character")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


SCENARIOS = {"code": code, "photos": photos, "slow-peer": slow_peer, "tuning": tuning}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/benchmark training", description=__doc__)
    parser.add_argument("scenario", choices=SCENARIOS, nargs="?", default="code")
    parser.add_argument("--plot", type=Path, metavar="FILE.png")
    arguments = parser.parse_args()
    with Bench(PEERS, processes=True) as swarm:
        SCENARIOS[arguments.scenario](swarm, arguments)
