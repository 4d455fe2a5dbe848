"""What thin uplinks do to the loss. The product's own peers train the small transformer in memory, in virtual time."""

import logging
import statistics
import sys
import time

import torch

import averaging
from averaging.roles.helper import Helper
from averaging.testing import Internet, LocalSwarm
from scripts.benchmarks.home import at_once
from scripts.benchmarks.recipes import SEEDS, Recipe, Trainee
from tests.simulation.virtual_time import VirtualTime

FAST, THIN, STEPS = 4, 2, 1200
UP_MBIT, THIN_MBIT, DOWN_MBIT = 0.5, 0.2, 20
STRATEGIES = {"DiLoCo": averaging.DiLoCo(30), "LocalSGD": averaging.LocalSGD(30, max_delay=0)}


def train(strategy: averaging.Strategy, seed: int, thin: int) -> tuple[float, float]:
    """Return the held-out loss, and the part of their values that the thin peers have delivered."""
    team = [Trainee(Recipe(strategy, steps=STEPS, seed=seed)) for _ in range(FAST + thin)]
    rounds: list[averaging.RoundResult] = []
    with VirtualTime(seed), LocalSwarm(0, internet=(internet := Internet())) as swarm:
        nodes = [swarm.add_node(network=internet.home()) for _ in team]
        for rank, node in enumerate(nodes):
            swarm.shape(node, mbit=DOWN_MBIT, up_mbit=UP_MBIT if rank < FAST else THIN_MBIT)

        def work(rank: int) -> None:
            me, options = team[rank], {"node": nodes[rank], "on_round": rounds.append if rank == 0 else None}
            with averaging.attach(me.optimizers, run="thin", strategy=strategy, min_peers=len(team), **options) as run:
                for _ in run.range(STEPS):
                    time.sleep(0.01)
                    me.backward(rank)
                    me.step()

        with Helper(swarm.bootstrap, "thin"):
            at_once(work, range(len(team)))
    shares = [each.delivered[node.peer_id] for each in rounds[:-2] for node in nodes[FAST:]]
    return team[0].loss(), statistics.mean(shares or [0.0])


def main() -> None:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    for name in sys.argv[1:] or STRATEGIES:
        for seed in SEEDS:
            (loss, share), (without, _) = (train(STRATEGIES[name], seed, thin) for thin in (THIN, 0))
            print(
                f"{name}, seed {seed}: {loss:.3f} with {THIN} peers that deliver {share:.0%}, "
                f"and {without:.3f} without them ({loss / without - 1:+.1%})",
                flush=True,
            )


if __name__ == "__main__":
    main()
