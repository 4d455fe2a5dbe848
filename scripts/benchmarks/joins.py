"""What a joiner costs two training peers. A step sleeps for 0.18 s, so the links and the protocol set the pace."""

import argparse
import concurrent.futures
import contextlib
import logging
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch
from torch import nn

import averaging
from averaging.testing import LocalSwarm
from peers import Node
from scripts.benchmarks.counting import sent_messages

STEP_SECONDS = 0.18
CALM_SECONDS = 10.0
MBIT = 8
STRATEGIES = {
    "SyncGradients": averaging.SyncGradients(),
    "SyncGradients, target": averaging.SyncGradients(target_batch_size=8),
    "LocalSGD": averaging.LocalSGD(every=4),
    "DiLoCo": averaging.DiLoCo(every=4),
    "DiLoCo, streaming": averaging.DiLoCo(every=8, fragments=2, delay=2),
}


class Trainer:
    """Trained tensors beside frozen ones, which only a download moves."""

    def __init__(self, seed: int, trained: list[int], frozen: list[int], frozen_seed: int) -> None:
        own = torch.Generator().manual_seed(seed)
        base = torch.Generator().manual_seed(frozen_seed)
        self.model = nn.ParameterList(torch.randn(count, generator=own) for count in trained)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-3)
        self.model.extend(nn.Parameter(torch.randn(count, generator=base), requires_grad=False) for count in frozen)
        self.batches = 0

    def attach(self, node: Node, strategy: averaging.Strategy, min_peers: int = 2) -> "Trainer":
        options = {"run": "joins", "node": node, "model": self.model, "min_peers": min_peers}
        self.averager = averaging.attach(self.optimizer, strategy=strategy, **options)
        return self

    def step(self) -> None:
        for weight in self.optimizer.param_groups[0]["params"]:
            weight.grad = weight.detach().sin()
        self.optimizer.step()
        self.batches += 1


Disturbance = Callable[[LocalSwarm, Trainer, list[tuple[Trainer, Node]]], None]


def small(seed: int) -> Trainer:
    """22 MB, which take 22 s at 8 Mbit/s."""
    return Trainer(seed, [2_500] * 4, [5_500_000], seed)


@contextlib.contextmanager
def training(*trainers: Trainer) -> Iterator[None]:
    stop = threading.Event()

    def loop(trainer: Trainer) -> None:
        with contextlib.suppress(averaging.AveragingError):  # at its shutdown
            while not stop.wait(STEP_SECONDS):
                trainer.step()

    for trainer in trainers:
        threading.Thread(target=loop, args=[trainer], daemon=True).start()
    try:
        yield
    finally:
        stop.set()
        for trainer in trainers:
            trainer.averager.shutdown()


def pace_beside(strategy: averaging.Strategy, joiners: int, disturb: Disturbance) -> str:
    """The joiners' nodes and models are made first, because that work would be done on their own machines."""

    def pace(work: Callable[[], None]) -> tuple[float, float]:
        before = pair[0].batches
        began = time.monotonic()
        work()
        seconds = time.monotonic() - began
        return (pair[0].batches - before) / seconds, seconds

    with LocalSwarm(2) as swarm:
        pair = [small(seed).attach(node, strategy) for seed, node in enumerate(swarm.nodes)]
        waiting = [(small(5 + number), swarm.add_node()) for number in range(joiners)]
        for _, node in waiting:
            swarm.shape(node, mbit=MBIT)
        with training(*pair):
            time.sleep(4)
            calm, _ = pace(lambda: time.sleep(CALM_SECONDS))
            disturbed, seconds = pace(lambda: disturb(swarm, pair[0], waiting))
    return f"{disturbed / calm:.0%} over {seconds:.0f} s"


def slow_join(strategy: averaging.Strategy) -> str:
    def join(_: LocalSwarm, veteran: Trainer, waiting: list[tuple[Trainer, Node]]) -> None:
        """Until the joiner has a seat."""
        ((joiner, node),) = waiting
        with training(joiner.attach(node, strategy)):
            for _poll in range(3000):
                if len(veteran.averager.last_round or ()) == 3:
                    return
                time.sleep(0.02)
        raise RuntimeError(f"The joiner got no seat, at step {joiner.averager.steps}")

    return pace_beside(strategy, 1, join)


def dying_joiners(strategy: averaging.Strategy) -> str:
    def join_and_die(swarm: LocalSwarm, _: Trainer, waiting: list[tuple[Trainer, Node]]) -> None:
        for joiner, node in waiting:
            joining = concurrent.futures.ThreadPoolExecutor(1).submit(joiner.attach, node, strategy)
            time.sleep(3)
            swarm.kill(node)
            assert joining.exception(60), "it should have died in the middle of its download"

    return pace_beside(strategy, 6, join_and_die)


def lora() -> str:
    """The shapes of distilgpt2, with adapters of rank 8 on its six attention layers."""
    block = [768] * 6 + [768 * 2304, 2304, 768 * 768, 768 * 3072, 3072, 3072 * 768]
    frozen = [50257 * 768, 1024 * 768, 768, 768, *block * 6]
    trained = [768 * 8, 8 * 2304] * 6
    with LocalSwarm(2) as swarm:
        donor = Trainer(0, trained, frozen, 9).attach(swarm.nodes[0], averaging.SyncGradients(), 1)
        donor.step()
        joiner = Trainer(1, trained, frozen, 9)
        with (
            sent_messages() as sizes,
            joiner.attach(swarm.nodes[1], averaging.SyncGradients(), 1).averager,
            donor.averager,
        ):
            assert all(map(torch.equal, donor.model, joiner.model))
    received = sizes[str(swarm.nodes[0].peer_id)]
    least = 3 * 4 * sum(trained)
    return (
        f"{sum(received) / 1e6:.2f} MB, {sum(received) / least - 1:+.1%}, beside a base of {4e-6 * sum(frozen):.0f} MB"
    )


def catch_up_memory() -> str:
    """With no GPU, this counts the optimizer's tensors that a catch-up replaces and so holds twice."""
    with LocalSwarm(2) as swarm:
        donor, laggard = (Trainer(seed, [1_000_000] * 8, [], 0) for seed in range(2))
        laggard.step()
        old = [each for state in laggard.optimizer.state.values() for each in state.values()]
        with donor.attach(swarm.nodes[0], averaging.SyncGradients(), 1).averager:
            donor.step(), donor.step()
            laggard.attach(swarm.nodes[1], averaging.SyncGradients(), 1).averager.shutdown()
    assert all(map(torch.equal, donor.model, laggard.model))
    places = {each.data_ptr() for each in old}
    new = [each for state in laggard.optimizer.state.values() for each in state.values()]
    return f"{sum(each.nbytes for each in new if each.data_ptr() not in places)} bytes, for 8 million parameters"


def keeper_memory() -> str:
    with tempfile.TemporaryDirectory() as folder, LocalSwarm(2) as swarm:
        options = ["--join", *swarm.initial_peers, "--keep", "joins", "--keep-dir", folder]
        command = [Path(sys.executable).with_name("peermean"), "node", *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as keeper:
            try:
                keeper.stdout.readline()
                before = psutil.Process(keeper.pid).memory_info().rss
                first = Trainer(0, [8_000_000] * 5, [], 0).attach(swarm.nodes[0], averaging.SyncGradients(), 1)
                with first.averager:
                    first.step()
                    first.averager.flush()
                second = Trainer(1, [8_000_000] * 5, [], 0).attach(swarm.nodes[1], averaging.SyncGradients(), 1)
                second.averager.shutdown()
                assert all(map(torch.equal, first.model, second.model))
                peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{keeper.pid}/status").read_text())[1])
            finally:
                keeper.terminate()
    return f"{(peak - before) / 1e6:.0f} MB, to store and serve 480 MB"


def main() -> None:
    argparse.ArgumentParser(prog="scripts/benchmark joins", description=__doc__).parse_args()
    logging.getLogger("averaging").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    for label, measure in [("pace during a slow download", slow_join), ("pace beside dying joiners", dying_joiners)]:
        with concurrent.futures.ThreadPoolExecutor(len(STRATEGIES)) as pool:  # they mostly sleep
            for name, figure in zip(STRATEGIES, pool.map(measure, STRATEGIES.values()), strict=True):
                print(f"{label:34} {name:22} {figure}", flush=True)
    print(f"{'what a LoRA joiner fetches':57} {lora()}")
    print(f"{'new tensors in a catch-up':57} {catch_up_memory()}")
    print(f"{'added memory of a keeper':57} {keeper_memory()}")


if __name__ == "__main__":
    main()
