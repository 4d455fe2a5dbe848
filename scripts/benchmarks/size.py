"""Time and memory of two attached peers with a large model, a process each. Gradients are fixed, so no model runs."""

import argparse
import asyncio
import importlib
import logging
import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Callable
from multiprocessing.synchronize import Barrier
from typing import Any

import psutil
import torch

import averaging
from peers import Node
from peers.transport.link import Connection
from peers.transport.network import DirectOffer
from peers.transport.sockets import SocketRoute

WARM_UP = 3  # rounds, by when the joiner's log is gone
ROUNDS = 3
PACKET = 1 << 20
STRATEGIES = {
    "sync": (averaging.SyncGradients(), 1),
    "local": (averaging.LocalSGD(every=2, max_delay=0), 2),
    "background": (averaging.LocalSGD(every=2, max_delay=1), 2),
    "diloco": (averaging.DiLoCo(every=2), 2),
    "streaming": (averaging.DiLoCo(every=8, fragments=4, delay=1), 2),
}


class Peak:
    """The most memory that has been added since the start, as seen every 5 ms."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._start = self._most = self._process.memory_info().rss
        threading.Thread(target=self._watch, daemon=True).start()

    def take(self) -> int:
        most, self._most = self._most, self._process.memory_info().rss
        return int(max(most, self._most) - self._start)

    def _watch(self) -> None:
        while True:
            self._most = max(self._most, self._process.memory_info().rss)
            time.sleep(0.005)


def open_device(name: str) -> tuple[torch.device, Callable[[], tuple[int, int]]]:
    """Return it, and what tells the bytes that it holds now and has held at most since the last call."""
    if name == "stand-in":
        stand_in = importlib.import_module("tests.devices.stand_in")
        return stand_in.DEVICE, lambda: (stand_in.memory["now"], stand_in.memory.pop("peak", 0))
    device = torch.device(name)

    def held() -> tuple[int, int]:
        figures = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return figures

    return device, held if device.type == "cuda" else lambda: (0, 0)


def train(rank: int, options: argparse.Namespace, address: str, barrier: Barrier, reports: Any) -> None:
    torch.set_num_threads(1)
    strategy, every = STRATEGIES[options.strategy]
    device, device_peak = open_device(options.device if rank == 0 else options.other_device or options.device)
    count = int(options.millions * 1e6)
    weights = [
        torch.empty(count // options.tensors, dtype=getattr(torch, options.dtype), device=device)
        for _ in range(options.tensors)
    ]
    for weight in weights:
        weight.uniform_(rank, rank + 1).requires_grad_().grad = torch.full_like(weight, 1 + rank)
    optimizer = getattr(torch.optim, options.optimizer)(weights, 0.01, foreach=device.type == "cuda")

    def seconds_for(steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            optimizer.step()
        weights[-1].view(-1)[0].item()  # which waits for the device
        return time.perf_counter() - started

    alone = min(seconds_for(every) for _ in range(2))
    held_before = device_peak()[0]
    with Node([address]) as node:
        attach = averaging.attach  # which imports it
        peak = Peak()
        settings = {"compression": options.compression, "work_on": options.work_on, "min_matchmaking_time": 300}
        logging.getLogger("averaging").setLevel(logging.ERROR)
        if rank == 0:
            averager = attach(optimizer, run="size", strategy=strategy, node=node, **settings)
            seconds_for(4 * every if options.strategy == "streaming" else every)
        barrier.wait()
        started = time.perf_counter()
        spent = time.process_time()
        if rank == 1:
            averager = attach(optimizer, run="size", strategy=strategy, node=node, **settings)
        barrier.wait()
        report = {"join": time.perf_counter() - started, "join bytes": peak.take() / count}
        report["join cpu"] = time.process_time() - spent
        time.sleep(0.5)  # for the donor to let go of its copy
        seconds_for(WARM_UP * every)
        peak.take()
        spent = time.process_time()
        report["round"] = statistics.median(seconds_for(every) - alone for _ in range(ROUNDS))
        report["round cpu"] = (time.process_time() - spent) / ROUNDS - alone
        report["round bytes"] = peak.take() / count
        if device.type != "cpu":
            report["device bytes"] = (device_peak()[1] - held_before) / count
        averager.flush()
        report["members"] = len(averager.last_round or ())
        report["sum"] = sum(
            each.detach().cpu().sum(dtype=torch.float64).item() for each in weights[:: len(weights) // 3 + 1]
        )
        reports.put((rank, report))
        averager.shutdown()


def measure(options: argparse.Namespace) -> None:
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(2)
    reports = context.Queue()
    with Node() as node:
        arguments = options, str(node.get_visible_maddrs()[0]), barrier, reports
        peers = [context.Process(target=train, args=(rank, *arguments)) for rank in range(2)]
        try:
            for peer in peers:
                peer.start()
            donor, joiner = (report for _, report in sorted(reports.get(timeout=900) for _ in peers))
        finally:
            for peer in peers:
                peer.join(10)
                peer.kill()
    if donor["sum"] != joiner["sum"] or donor["members"] != 2:
        raise SystemExit(f"The peers did not end on one model: {donor}, {joiner}")
    on_device = f", and {donor['device bytes']:.1f} on the device" if "device bytes" in donor else ""
    print(
        f"{options.strategy}: a round adds {max(donor['round'], joiner['round']):.2f} s, and "
        f"{max(donor['round bytes'], joiner['round bytes']):.1f} bytes a parameter on the host{on_device}. "
        f"The join takes {joiner['join']:.1f} s, with {donor['join bytes']:.1f} bytes on the donor "
        f"and {joiner['join bytes']:.1f} on the joiner. "
        f"Both together use the processor for {donor['round cpu'] + joiner['round cpu']:.2f} s in a round, "
        f"and {donor['join cpu'] + joiner['join cpu']:.2f} s in the join."
    )


async def exchange(connection: Connection, nbytes: int) -> float:
    packet = os.urandom(PACKET)

    async def repeat(call: Any, *arguments: bytes) -> None:
        for _ in range(nbytes // PACKET):
            await call(*arguments)

    seconds = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        await asyncio.gather(repeat(connection.write, packet), repeat(connection.read))
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def dial(offer: DirectOffer, nbytes: int) -> None:
    async def main() -> None:
        await exchange(await SocketRoute().dial("127.0.0.1", offer), nbytes)
        await asyncio.sleep(60)  # until the listener has its last packet, and ends us

    asyncio.run(main())


async def floor(nbytes: int) -> None:
    listener = SocketRoute()
    await listener.listen(["127.0.0.1"], 0)
    with listener.offer() as (offer, guest):
        other = multiprocessing.get_context("spawn").Process(target=dial, args=(offer, nbytes))
        other.start()
        try:
            print(f"The sockets alone take {await exchange(await guest, nbytes):.2f} s for a round's bytes.")
        finally:
            other.kill()
            await listener.stop()


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark size", description=__doc__)
    parser.add_argument("strategy", choices=[*STRATEGIES, "floor"], help="floor only sends the bytes, through TLS")
    parser.add_argument("--millions", type=float, default=124, help="of parameters")
    parser.add_argument("--tensors", type=int, default=124)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--optimizer", choices=["AdamW", "SGD"], default="AdamW")
    parser.add_argument("--compression")
    parser.add_argument(
        "--device", default="cpu", help="such as cuda:0. With stand-in, only the device's memory means anything."
    )
    parser.add_argument("--other-device", help="of the second peer, if it differs")
    parser.add_argument("--work-on", choices=["host", "device"])
    options = parser.parse_args()
    if options.strategy == "floor":
        asyncio.run(floor(int(options.millions * 1e6) * getattr(torch, options.dtype).itemsize))
    else:
        measure(options)


if __name__ == "__main__":
    main()
