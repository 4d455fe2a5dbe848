"""One peer of a benchmark. It reads a JSON call on each line of its input, and answers on its output."""

import json
import os
import sys
import time
from typing import Any

import psutil
import torch


class Worker:
    def start(self, library: str, rank: int, size: int, address: str, interface: str, bootstrap: str | None) -> str:
        """Return what the other peers need to join this one."""
        torch.set_num_threads(1)
        self._library = library
        self._rank = rank
        self._size = size
        self._averager = None
        if library == "gloo":
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            host, port = (bootstrap or f"{address}:0").split(":")
            self._store = torch.distributed.TCPStore(host, int(port), size, rank == 0, wait_for_workers=False)
            return f"{host}:{self._store.port}"
        if library == "hivemind":
            from hivemind import DHT as Node
        else:
            from peers import Node
        self._node = Node(
            [bootstrap] if bootstrap else [],
            host_maddrs=[f"/ip4/{address}/tcp/0"],
            nat_port_map=False,
            auto_nat=False,
            start=True,
        )
        return str(self._node.get_visible_maddrs()[0])

    def prepare(self, name: str, floats: int, tensors: int, options: dict[str, Any]) -> None:
        tensors = 1 if self._library == "gloo" else tensors  # its users pack their tensors into buckets
        self._patterns = torch.randn(floats, generator=torch.Generator().manual_seed(0)).chunk(tensors)
        self._parameters = [torch.nn.Parameter(each.clone()) for each in self._patterns]
        optimizer = torch.optim.SGD(self._parameters, 0.0)
        if self._library == "gloo":
            if not torch.distributed.is_initialized():
                torch.distributed.init_process_group("gloo", store=self._store, rank=self._rank, world_size=self._size)
            return
        if self._library == "hivemind":
            from hivemind import TrainingAverager
        else:
            from averaging import TrainingAverager
        if self._averager:
            self._averager.shutdown()
        self._averager = TrainingAverager(
            optimizer,
            dht=self._node,
            prefix=name,
            start=True,
            average_parameters=True,
            average_gradients=False,
            initialize_optimizer=False,
            **{"target_group_size": self._size, "min_group_size": self._size, **options},
        )

    def fill(self, number: int) -> None:
        """A shift makes the peers' values differ in more than their scale."""
        for parameter, pattern in zip(self._parameters, self._patterns, strict=True):
            torch.mul(pattern, self._rank + number, out=parameter.data).add_(self._rank)

    def step(self) -> dict[str, float]:
        started = time.perf_counter()
        sent = 0
        if self._averager:
            sent = getattr(self._averager.step(timeout=200), "bytes_sent", 0)
        else:
            (bucket,) = self._parameters
            torch.distributed.all_reduce(bucket.data)
            bucket.data /= self._size
        return {"seconds": time.perf_counter() - started, "sent": sent}

    def error(self, number: int) -> float:
        middle = (self._size - 1) / 2
        wrong = 0.0
        total = 0.0
        for parameter, pattern in zip(self._parameters, self._patterns, strict=True):
            for values, part in zip(parameter.data.split(1 << 20), pattern.split(1 << 20), strict=True):
                truth = part * (middle + number) + middle
                wrong = wrong + (values - truth).square().sum().item()
                total = total + truth.square().sum().item()
        return (wrong / total) ** 0.5

    def pin(self, training_core: int, background_core: int) -> None:
        cores = sorted(os.sched_getaffinity(os.getppid()))
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, [cores[training_core if thread.id == os.getpid() else background_core]])

    def train(self, seconds: float | None) -> float:
        """Return the steps a second of a small model: for a fixed time or, with None, during a background round."""
        layers = [torch.nn.Linear(256, 256) if index % 2 == 0 else torch.nn.GELU() for index in range(8)]
        model = torch.nn.Sequential(*layers)
        inputs = torch.randn(128, 256)
        optimizer = torch.optim.Adam(model.parameters())
        steps = 0
        started = time.perf_counter()
        future = None if seconds else self._averager.step(wait=False, timeout=200)
        while not (future.done() if future else time.perf_counter() > started + seconds):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
            steps += 1
        if future:
            future.result()
        return steps / (time.perf_counter() - started)

    def stop(self) -> None:
        if self._averager:
            self._averager.shutdown()
            self._node.shutdown()


if __name__ == "__main__":
    worker = Worker()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), flush=True)
