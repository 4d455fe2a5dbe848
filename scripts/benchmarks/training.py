"""Loss against bytes and peers. It counts all that crosses loopback, so it needs a network of its own."""

import argparse
import json
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from averaging import DiLoCo, LocalSGD, SparseLoCo, SyncGradients
from averaging.testing import LocalSwarm
from scripts.benchmarks.recipes import POINTS, SEEDS, Curve, Recipe, train, train_in_one_process
from scripts.benchmarks.tasks import Digits, Photos

EVERY = 30
THERE_AND_BACK = (2, 4, 8, 16, 16, 8, 4, 2)

# The baseline is tuned for each number of peers. DiLoCo has one setting for all, as a run of volunteers must.
SYNC = Recipe(SyncGradients(), lr=1.4e-2, weight_decay=0.14, warm_up=1500)
DEFAULTS = Recipe(DiLoCo(EVERY), lr=7e-3, weight_decay=0.07, warm_up=1500)
SYNC_BY_PEERS = {
    (2,): replace(SYNC, lr=1e-2, weight_decay=0.1),
    (4,): SYNC,
    (16,): replace(SYNC, lr=1e-2, weight_decay=0.2, warm_up=300),
    THERE_AND_BACK: replace(SYNC, lr=1e-2, weight_decay=0.2, warm_up=300),
}
BY_BYTES = {
    "SyncGradients": SYNC,
    "LocalSGD(30)": replace(DEFAULTS, strategy=LocalSGD(EVERY, statistics_every=90, max_delay=1), lr=1.2e-2),
    "DiLoCo(30), int2": replace(DEFAULTS, compression="int2"),
    "SparseLoCo(80), tuned": replace(
        DEFAULTS, strategy=SparseLoCo(80, error_decay=0.85, outer_lr=2.5), lr=9e-3, weight_decay=0.06
    ),
    "DiLoCo(185), int2": replace(DEFAULTS, strategy=DiLoCo(185), compression="int2", lr=1.2e-2, weight_decay=0.05),
}


class Bench:
    """It keeps each finished run in a file, so that an interrupted benchmark goes on and the plot can use them all."""

    def __init__(self, path: Path | None, most_real: int) -> None:
        self._most_real = most_real
        self._path = path
        self._curves: dict[str, Curve] = json.loads(path.read_text()) if path and path.exists() else {}

    def curves(self, recipes: list[Recipe]) -> list[Curve]:
        missing = [each for each in recipes if repr(each) not in self._curves]
        if pooled := [each for each in missing if each.strategy.is_synchronous or max(each.peers) > self._most_real]:
            with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
                for recipe, curve in zip(pooled, pool.map(train_in_one_process, pooled), strict=True):
                    self._keep(repr(recipe), curve)
        self._on_real_peers({repr(each): each for each in missing if each not in pooled})
        return [self._curves[repr(each)] for each in recipes]

    def seeded(self, recipe: Recipe, *, counts_bytes: bool = False) -> list[Curve]:
        """`SyncGradients` sends as much in every step, so a part of them tells its bytes."""
        curves = self.curves([replace(recipe, seed=seed) for seed in SEEDS])
        if not (counts_bytes and recipe.strategy.is_synchronous):
            return curves
        if (key := f"bytes of {recipe!r}") not in self._curves:
            self._on_real_peers({key: replace(recipe, steps=recipe.steps // POINTS)})
        sent, _ = self._curves[key][-1]
        return [[(point * sent, loss) for point, (_, loss) in enumerate(curve, 1)] for curve in curves]

    def compare(self, name: str, recipe: Recipe, baseline: Recipe, *, counts_bytes: bool = False) -> list[float]:
        """Print it against the baseline, and return how much higher its loss is with each seed."""
        (sent, losses), (base_sent, base_losses) = (
            zip(*(curve[-1] for curve in self.seeded(each, counts_bytes=counts_bytes)), strict=True)
            for each in (recipe, baseline)
        )
        gaps = [loss / base - 1 for loss, base in zip(losses, base_losses, strict=True)]
        text = (
            f"{name}: loss {statistics.mean(losses):.4f} against {statistics.mean(base_losses):.4f}, "
            f"{statistics.mean(gaps):+.1%} ({min(gaps):+.1%} to {max(gaps):+.1%})"
        )
        if counts_bytes:
            text += f", {statistics.mean(sent) / 1e6:.2f} MB a peer, {sum(base_sent) / sum(sent):.0f} times fewer"
        print(text, flush=True)
        return gaps

    def _on_real_peers(self, recipes: dict[str, Recipe]) -> None:
        if recipes:
            with LocalSwarm(max(max(each.peers) for each in recipes.values()), processes=True) as swarm:
                for number, (key, recipe) in enumerate(recipes.items()):
                    self._keep(key, swarm.run(train, recipe, f"run {number}", timeout=None)[0])

    def _keep(self, key: str, curve: Curve) -> None:
        self._curves[key] = curve
        if self._path:
            self._path.write_text(json.dumps(self._curves))


def by_bytes(bench: Bench) -> dict[str, Curve]:
    for name, recipe in BY_BYTES.items():
        bench.compare(name, recipe, SYNC, counts_bytes=True)
    return {
        name: torch.tensor(bench.seeded(each, counts_bytes=True)).mean(0).tolist() for name, each in BY_BYTES.items()
    }


def by_peers(bench: Bench) -> dict[int, list[float]]:
    gaps = {
        peers: bench.compare(f"{peers} peers", replace(DEFAULTS, peers=peers), replace(baseline, peers=peers))
        for peers, baseline in SYNC_BY_PEERS.items()
    }
    return {peers[0]: each for peers, each in gaps.items() if len(peers) == 1}


def other_tasks(bench: Bench) -> dict[str, dict[int, list[float]]]:
    """Nothing was tuned on these, so they have AdamW's defaults too."""
    gaps: dict[str, dict[int, list[float]]] = {}
    for task in (Photos, Digits):
        for peers in (2, 4, 8):
            baseline = Recipe(SyncGradients(), task=task, lr=1e-3, weight_decay=0.01, steps=2000, peers=(peers,))
            recipe, name = replace(baseline, strategy=DiLoCo(EVERY)), f"{task.__name__}, {peers} peers"
            gaps.setdefault(task.__name__, {})[peers] = bench.compare(name, recipe, baseline)
    return gaps


def tuning(bench: Bench) -> None:
    """Try the neighbours of each chosen setting, on a split and a seed that no report uses."""
    for chosen in [
        *(replace(each, peers=peers) for peers, each in SYNC_BY_PEERS.items()),
        *list(BY_BYTES.values())[1:],
    ]:
        trials = [chosen, replace(chosen, warm_up=chosen.warm_up // 4)]
        trials += [replace(chosen, lr=chosen.lr * factor) for factor in (0.5, 2)]
        trials += [replace(chosen, weight_decay=chosen.weight_decay * factor) for factor in (0.5, 2)]
        for trial, curve in zip(trials, bench.curves([replace(each, split="tuning") for each in trials]), strict=True):
            print(f"{curve[-1][1]:.4f}: {trial}", flush=True)


def muon(bench: Bench) -> None:
    baseline = replace(SYNC, has_muon=True)
    bench.compare("DiLoCo(185), int2, Muon", replace(BY_BYTES["DiLoCo(185), int2"], has_muon=True), baseline)


def slow_peer(bench: Bench) -> None:
    three = Recipe(DiLoCo(target_batch_size=3 * EVERY), steps=3000, peers=(3,))
    bench.compare("With one five times slower", replace(three, peers=(4,), has_slow_peer=True), three)


def joins(bench: Bench) -> None:
    short = replace(DEFAULTS, steps=2400, warm_up=600)
    for count in (1, 4):
        bench.compare(f"{count} of 4 peers with new optimizers, 7 times", replace(short, forgetful=count), short)


def plot(bench: Bench) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, curve in by_bytes(bench).items():
        left.plot([sent / 1e6 for sent, _ in curve], [loss for _, loss in curve], ".-", label=name)
    left.set(xscale="log", xlabel="MB sent by each of 4 peers", ylabel="held-out loss, nats a character")
    for task, gaps in {"Code": by_peers(bench), **other_tasks(bench)}.items():
        percent = 100 * torch.tensor(list(gaps.values()))
        right.plot(list(gaps), percent.mean(1), "o-", label=task)
        right.fill_between(list(gaps), percent.amin(1), percent.amax(1), alpha=0.2)
    right.axhline(0, color="black", linewidth=0.8)
    right.set_xscale("log", base=2)
    right.set_xticks([2, 4, 8, 16], ["2", "4", "8", "16"])
    right.set(xlabel="peers", ylabel="loss of DiLoCo(30) above SyncGradients, %")
    for axes in (left, right):
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig("docs/images/training.png", dpi=100)


SCENARIOS = {
    "bytes": by_bytes,
    "peers": by_peers,
    "tasks": other_tasks,
    "muon": muon,
    "slow-peer": slow_peer,
    "joins": joins,
    "tuning": tuning,
    "plot": plot,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/benchmark training", description=__doc__)
    parser.add_argument("scenario", choices=SCENARIOS, nargs="?", default="bytes")
    parser.add_argument(
        "--keep", type=Path, metavar="FILE.json", help="Keep finished runs here, and do not repeat them."
    )
    parser.add_argument(
        "--processes", type=int, default=4, metavar="N", help="Runs of more peers go over a network in memory."
    )
    arguments = parser.parse_args()
    SCENARIOS[arguments.scenario](Bench(arguments.keep, arguments.processes))
