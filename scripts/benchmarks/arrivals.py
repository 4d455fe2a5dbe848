"""The pace of the manual's run while many volunteers join at once. It runs in memory, in virtual time."""

import argparse
import logging
import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch

from averaging import DiLoCo
from averaging.testing import Internet, LocalSwarm
from tests.conftest import homes_on
from tests.public_runs.conftest import PublicRun, nothing_to_find
from tests.public_runs.flat import Flat
from tests.simulation.virtual_time import VirtualTime

PARAMETERS, UP_MBIT, DOWN_MBIT, SERVER_MBIT, EVERY = 500_000, 4, 40, 1000, 10
SETTLING_ROUNDS, MOST_SECONDS = 5, 600


def measure(public: PublicRun, members: int, joiners: int, step_seconds: float, compression: str | None) -> None:
    is_over = threading.Event()
    rounds: list[tuple[float, int]] = []  # of the first member: when each ended, and its members

    def volunteer(rank: int) -> None:
        node = public.new_node()
        public.swarm.shape(node, mbit=DOWN_MBIT, up_mbit=UP_MBIT)
        options = {"on_round": lambda result: rounds.append((time.monotonic(), len(result)))} if rank == 0 else {}
        me = Flat(public, rank, DiLoCo(EVERY), PARAMETERS, node=node, compression=compression, **options)
        change = torch.randn(PARAMETERS)
        while not is_over.is_set():
            time.sleep(step_seconds)
            me.step(change)

    def add(ranks: range, whole_rounds: int) -> None:
        for rank in ranks:
            threading.Thread(target=volunteer, args=[rank], daemon=True).start()
        deadline = time.monotonic() + MOST_SECONDS
        while sum(count == ranks.stop for _, count in rounds) < whole_rounds and time.monotonic() < deadline:
            time.sleep(0.1)

    add(range(members), SETTLING_ROUNDS)
    began, before = rounds[-1][0], len(rounds)
    usual = began - rounds[-2][0]
    add(range(members, members + joiners), 1)
    is_over.set()
    periods = [late - early for (early, _), (late, _) in zip(rounds[before - 1 :], rounds[before:], strict=False)]
    print(
        f"A period takes {usual:.1f} s. While {joiners} join {members}, the run keeps "
        f"{usual / statistics.mean(periods):.0%} of that pace. Its rounds have "
        f"{', '.join(str(count) for _, count in rounds[before:])} members, "
        f"and take {', '.join(f'{each:.1f}' for each in periods)} s."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/benchmark arrivals", description=__doc__)
    parser.add_argument("--members", type=int, default=20)
    parser.add_argument("--joiners", type=int, default=20)
    parser.add_argument("--step-seconds", type=float, default=1.0)
    parser.add_argument("--compression")
    logging.disable(logging.WARNING)
    with (
        tempfile.TemporaryDirectory() as folder,
        VirtualTime(0),
        homes_on(internet := Internet()),
        nothing_to_find(),
        LocalSwarm(0, internet=internet) as swarm,
        PublicRun(swarm, Path(folder)) as run,
    ):
        run.serve(keep_dir=Path(folder, "backups"))
        swarm.shape(swarm.bootstrap, mbit=SERVER_MBIT)
        measure(run, **vars(parser.parse_args()))
