"""`peermean estimate` beside real volunteers behind routers, with the manual's server. It needs root."""

import itertools
import logging
import os
import resource
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil
import torch

import averaging
from averaging.planning.estimate import Estimate, Plan, forecast
from averaging.planning.links import Links
from averaging.testing import Peer
from scripts.benchmarks.home import run_one
from scripts.benchmarks.scale import RUN, Server, interface_bytes

STEP_SECONDS = 0.25
WARM_UP, ROUNDS, MOST_ROUNDS = 2, 5, 100


class Case(NamedTuple):
    strategy: str
    parameters: int
    homes: int
    up: float
    down: float
    server: float
    strict: int = 0  # routers

    def estimate(self) -> Estimate:
        relayed = 1 - (self.homes - self.strict) * (self.homes - self.strict - 1) / (self.homes * (self.homes - 1))
        links = Links(self.homes, *(each * 125_000 for each in (self.up, self.down, self.server)), relayed)
        estimates = forecast(Plan(self.parameters, STEP_SECONDS, links, gpu_bytes=0)).strategies
        return next(each for each in estimates if each.strategy == self.strategy)


FITTED = [
    Case("SyncGradients", 2_000_000, 4, 20, 100, 200),
    Case("DiLoCo", 10_000_000, 3, 10, 50, 100),
    Case("LocalSGD", 600_000, 5, 20, 100, 20),
    Case("SyncGradients", 800_000, 5, 10, 40, 15, strict=5),
    Case("SyncGradients", 1_200_000, 6, 15, 60, 25, strict=1),
    Case("SyncGradients", 1_000_000, 4, 25, 50, 30, strict=4),
    Case("SyncGradients", 900_000, 5, 18, 80, 16, strict=1),
    Case("DiLoCo", 4_000_000, 6, 12, 30, 12),
]
UNSEEN = [
    Case("SyncGradients", 700_000, 6, 20, 60, 24, strict=6),
    Case("SyncGradients", 1_000_000, 6, 25, 100, 20, strict=1),
    Case("DiLoCo", 6_000_000, 5, 10, 40, 10),
    Case("LocalSGD", 1_000_000, 3, 12, 30, 150),
    Case("DiLoCo", 8_000_000, 4, 30, 5, 60),
    Case("SparseLoCo", 6_000_000, 3, 12, 2, 50),
]


def volunteer(peer: Peer, case: Case, invitation: str, every: int) -> None:
    """It reports after each round: the time, the round's seconds, its steps, the bytes sent, and its peak memory."""
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    weights = [torch.nn.Parameter(torch.zeros(case.parameters // 20)) for _ in range(20)]
    optimizer = torch.optim.AdamW(weights, fused=True)
    for each in weights:
        each.grad = torch.randn_like(each)
    strategy = getattr(averaging, case.strategy)(*([] if case.strategy == "SyncGradients" else [every]))
    options = {"compression": "int2" if case.strategy == "DiLoCo" else None, "min_peers": case.homes}
    averager = averaging.attach(optimizer, run=RUN, strategy=strategy, node=peer.node, access_key=invitation, **options)
    last, began = None, time.monotonic()
    for step in range(every * MOST_ROUNDS):
        time.sleep(max(0.0, began + STEP_SECONDS - time.monotonic()))
        before = time.monotonic()
        for each in weights:
            each.grad.neg_()
        optimizer.step()
        is_new, last = averager.last_round is not last, averager.last_round
        began = time.monotonic() if is_new else before  # the optimizer's own work is part of a step
        if is_new:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            peak += sum(each.memory_info().rss for each in psutil.Process().children())
            peer.report((time.monotonic(), last.seconds, step, interface_bytes(os.getpid())[1], peak))


def compared(case: Case) -> str:
    guess = case.estimate()
    every = min(guess.every, round(1.3 * guess.round_seconds / STEP_SECONDS))  # a period only adds its sleep
    with Server(mbits=(case.server, case.server)) as server:
        homes = [
            server.add_home(
                volunteer,
                case,
                server.invite(f"v{rank}"),
                every,
                mbits=(case.up, case.down),
                is_strict=rank < case.strict,
            )
            for rank in range(case.homes)
        ]
        reports, served = [], []
        while not any(server.log.parent.glob("*.state")):  # the keeper's first copy is no part of a usual round
            for each in homes:
                each.next_report(600)
        for _ in range(WARM_UP + ROUNDS):
            reports.append([each.next_report(600) for each in homes])
            served.append(server.bytes_sent())
    sent = [statistics.mean(each[3] for each in row) for row in reports]
    periods = 86_400 / guess.period_seconds
    figures = {
        "round": (guess.round_seconds, statistics.median(each[1] for row in reports[WARM_UP:] for each in row)),
        "MB sent": (guess.bytes_a_day / periods / 1e6, _usual_rise(sent) / 1e6),
        "by the server": (guess.server_bytes_a_day / periods / 1e6, _usual_rise(served) / 1e6),
        "MB of memory": (guess.ram_bytes / 1e6, max(each[4] for each in reports[-1]) / 1e6),
    }
    listed = (
        f"{name} {told:.3g} against {seen:.3g} ({told / seen - 1:+.0%})" for name, (told, seen) in figures.items()
    )
    return f"{case}: {', '.join(listed)}"


def _usual_rise(totals: Sequence[float]) -> float:
    return statistics.median(after - before for before, after in itertools.pairwise(totals[WARM_UP - 1 :]))


def _print_all(cases: list[Case]) -> None:
    for case in cases:
        print(compared(case), flush=True)


if __name__ == "__main__":
    run_one("estimates", __doc__, {"fitted": lambda: _print_all(FITTED), "unseen": lambda: _print_all(UNSEEN)})
