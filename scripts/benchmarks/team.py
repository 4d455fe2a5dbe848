"""Starts the workers of one library, and times checked rounds on them."""

import contextlib
import itertools
import json
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import psutil

from scripts.benchmarks.network import Host

WARM_UP = 2


class WrongMeanError(Exception):
    pass


class Team(contextlib.ExitStack):
    def __init__(self, library: str, hosts: Sequence[Host]) -> None:
        super().__init__()
        self._numbers = itertools.count(1)
        self._tolerance = 1e-5
        with contextlib.ExitStack() as cleanup:
            self.workers = []
            for host in hosts:
                command = host.command(sys.executable, "-m", "scripts.benchmarks.worker")
                self.workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
                cleanup.callback(_end, self.workers[-1])
            bootstrap = None
            for rank, (host, worker) in enumerate(zip(hosts, self.workers, strict=True)):
                (address,) = call([worker], "start", library, rank, len(hosts), host.address, host.interface, bootstrap)
                bootstrap = bootstrap or address
            self.push(cleanup.pop_all())

    def prepare(self, megabytes: float, tensors: int = 16, **options: Any) -> None:
        self._tolerance = 0.02 if options.get("compression") else 1e-5
        call(self.workers, "prepare", f"run{next(self._numbers)}", int(megabytes * 250_000), tensors, options)

    def round(self) -> list[dict[str, float]]:
        number = next(self._numbers)
        call(self.workers, "fill", number)
        reports = call(self.workers, "step")
        self.check(number)
        return reports

    def check(self, number: int) -> None:
        if not all(error < self._tolerance for error in call(self.workers, "error", number)):
            raise WrongMeanError

    def seconds(self, rounds: int) -> list[float]:
        """Return the slowest peer's time for each round after the warm-up."""
        return [max(report["seconds"] for report in self.round()) for _ in range(WARM_UP + rounds)][WARM_UP:]

    @contextlib.contextmanager
    def memory(self) -> Iterator[list[int]]:
        """Yield a list that fills with samples of the last worker's memory, its children's included."""
        process = psutil.Process(self.workers[-1].pid)
        stop = threading.Event()
        samples = []

        def sample() -> None:
            samples.append(sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]))

        def watch() -> None:
            while not stop.wait(0.05):
                sample()

        sample()
        (watcher := threading.Thread(target=watch)).start()
        try:
            yield samples
        finally:
            stop.set()
            watcher.join()


def call(workers: Sequence[subprocess.Popen], method: str, *arguments: Any) -> list[Any]:
    for worker in workers:
        print(json.dumps([method, *arguments]), file=worker.stdin, flush=True)
    answers = [worker.stdout.readline() for worker in workers]
    if not all(answers):
        raise SystemExit(f"A worker failed in {method}.")
    return [json.loads(answer) for answer in answers]


def _end(worker: subprocess.Popen) -> None:
    family = []
    with contextlib.suppress(psutil.Error, OSError, subprocess.TimeoutExpired):
        family = psutil.Process(worker.pid).children(recursive=True)
        worker.communicate('["stop"]\n', timeout=15)
    worker.kill()
    worker.wait()
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
