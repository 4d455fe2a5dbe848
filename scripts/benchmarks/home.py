"""Volunteers' conditions: a slow peer, thin links, kills and crowds. Steps only sleep, to spare the processor."""

import argparse
import bisect
import contextlib
import functools
import io
import itertools
import logging
import os
import resource
import runpy
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch

import averaging
from averaging.testing import LocalSwarm, Peer
from peers import Node
from peers.admission.invitations import Organiser
from peers.mesh import connector
from scripts.benchmarks.counting import sent_messages
from scripts.benchmarks.internet import Internet

STEP_SECONDS = 0.1
PERIOD = timedelta(seconds=4)


class Sleeper:
    def __init__(self, node: Node | None, run: str, parameters: int = 10_000, **options: Any) -> None:
        self.weight = torch.nn.Parameter(torch.zeros(parameters))
        self.optimizer = torch.optim.AdamW([self.weight])
        self.rounds: list[averaging.RoundResult] = []
        self.times: list[float] = []  # at which its steps ended
        self.averager = averaging.attach(self.optimizer, run=run, node=node, on_round=self.rounds.append, **options)
        self._gradient = torch.randn(parameters)

    def train(self, seconds: float, is_done: Callable[["Sleeper"], bool]) -> "Sleeper":
        while not is_done(self):
            time.sleep(seconds)
            self.weight.grad = self._gradient.clone()
            self.optimizer.step()
            self.times.append(time.monotonic())
        return self


def at_once(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def unequal() -> None:
    """Four peers, of which one is five times slower."""
    strategies = {
        "DiLoCo(every=40)": averaging.DiLoCo(40),
        "LocalSGD(every=4 s)": averaging.LocalSGD(PERIOD),
        "DiLoCo(every=4 s)": averaging.DiLoCo(PERIOD),
        "DiLoCo(target_batch_size=128)": averaging.DiLoCo(target_batch_size=128),
        "SparseLoCo(every=4 s)": averaging.SparseLoCo(PERIOD),
    }

    def measure(name: str) -> str:
        peers = [Sleeper(node, name, strategy=strategies[name], min_peers=4, min_matchmaking_time=30) for node in nodes]

        def train(rank: int) -> float:
            began = time.monotonic()
            steps = 200 if strategies[name].steps_at_own_pace() else 40
            peers[rank].train(STEP_SECONDS * (5 if rank == 3 else 1), lambda each: each.averager.steps >= steps)
            peers[rank].averager.flush()
            return len(peers[rank].times) * STEP_SECONDS / (time.monotonic() - began)

        return f"{name}: the fast peers compute {min(at_once(train, range(4))[:3]):.0%} of the time, flush included"

    with LocalSwarm(4) as swarm:
        nodes = swarm.nodes
        print(*at_once(measure, list(strategies)), sep="\n")


CHURNED = {"SyncGradients": averaging.SyncGradients(), "DiLoCo(every=10)": averaging.DiLoCo(10)}


def victim(peer: Peer) -> None:
    """It is in every run, so that one process is enough."""
    logging.disable(logging.WARNING)
    at_once(
        lambda name: Sleeper(peer.node, name, strategy=CHURNED[name]).train(
            STEP_SECONDS, lambda each: len(each.times) > 9999
        ),
        list(CHURNED),
    )


def churn() -> None:
    """Three peers stay. A fourth, in a process, is killed once a minute and replaced at once. Last, it is frozen."""
    stop = threading.Event()
    with LocalSwarm(3) as swarm, ThreadPoolExecutor(6) as pool:
        teams = {name: [Sleeper(node, name, strategy=each) for node in swarm.nodes] for name, each in CHURNED.items()}
        for each in itertools.chain(*teams.values()):
            pool.submit(each.train, STEP_SECONDS, lambda _: stop.is_set())
        process = swarm.add_peer(victim)
        marks = []
        for seconds, fault in [(20, None), (15, swarm.kill), (60, swarm.kill), (60, swarm.freeze), (15, None)]:
            time.sleep(seconds)
            marks.append(time.monotonic())
            if fault:
                fault(process)
                process = swarm.add_peer(victim) if fault == swarm.kill else process
        stop.set()
    for name, (first, *_) in teams.items():
        calm, kills, freeze = (
            first.times[bisect.bisect(first.times, marks[start]) - 1 : bisect.bisect(first.times, marks[end])]
            for start, end in ((0, 1), (1, 3), (3, 4))
        )
        paces = [(len(times) - 1) / (times[-1] - times[0]) for times in (calm, kills)]
        pauses = [max(b - a for a, b in itertools.pairwise(times)) - STEP_SECONDS for times in (kills, freeze)]
        print(
            f"{name}: {paces[1] / paces[0]:.1%} of its pace at a kill a minute. The worst pause is {pauses[0]:.2f} s "
            f"around a kill or a join, and {pauses[1]:.1f} s after a freeze."
        )


def crowd(sizes: Sequence[int] = (8, 16, 32, 72)) -> None:
    """Real peers in one process, with a tiny model."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    connector.UNWANTED_SECONDS = 1.0  # so that the count need not wait for early links to close
    everything = [
        averaging.SyncGradients(),
        averaging.LocalSGD(1, max_delay=0),
        averaging.DiLoCo(1),
        averaging.SparseLoCo(1),
    ]
    with LocalSwarm(0) as swarm:
        nodes: list[Node] = []
        for size in sizes:
            nodes += [swarm.add_node() for _ in range(size - len(nodes))]
            for strategy in everything if size == sizes[-1] else everything[:1]:
                print(_crowd_of(nodes, strategy), flush=True)


def _crowd_of(nodes: list[Node], strategy: averaging.Strategy) -> str:
    before = psutil.Process().num_fds()
    peers = [
        Sleeper(node, f"{strategy.name} {len(nodes)}", 100, strategy=strategy, min_peers=len(nodes)) for node in nodes
    ]
    at_once(lambda each: each.train(0, lambda own: len(own.rounds) >= 1), peers)
    time.sleep(2)
    with sent_messages() as sizes:
        began = time.monotonic()
        at_once(lambda each: each.train(0, lambda own: len(own.rounds) >= 4), peers)
        seconds = (time.monotonic() - began) / 3
    descriptors = psutil.Process().num_fds() - before
    links = statistics.median(len(each.averager._trainer.session.roster.links) for each in peers)  # noqa: SLF001
    is_whole = all(len(result) == len(nodes) for each in peers for result in each.rounds)
    if not is_whole or len({each.weight.detach().numpy().tobytes() for each in peers}) != 1:
        raise SystemExit(f"{strategy.name}: {len(nodes)} peers did not take one mean")
    at_once(lambda each: each.averager.shutdown(), peers)
    return (
        f"{strategy.name}, {len(nodes)} peers: {seconds:.2f} s a round, {descriptors} descriptors. The median peer has "
        f"{links:.0f} links and sends {statistics.median(map(len, sizes.values())) / 3:.0f} messages a round."
    )


VOLUNTEERS_A_HOME = 10  # in one process, because 70 copies of torch would take 20 GB


def household(peer: Peer, invitations: list[str]) -> list[tuple[list[int], int, float, bytes]]:
    """Each volunteer has a node and an invitation of its own. All other options are at their defaults."""
    logging.disable(logging.WARNING)

    def join(invitation: str) -> Sleeper:
        return Sleeper(None, "routers", strategy=averaging.DiLoCo(5), access_key=invitation)

    volunteers = [join(each) for each in invitations]
    peer.report("joined")
    peer.receive()
    at_once(lambda each: each.train(1, lambda own: len(own.rounds) >= 4).averager.flush(), volunteers)
    return [
        (
            [len(result) for result in each.rounds],
            len(each.averager._trainer.session.roster.links),  # noqa: SLF001
            statistics.median(result.seconds for result in each.rounds),
            each.weight.detach().numpy().tobytes(),
        )
        for each in volunteers
    ]


def routers(homes: int = 7) -> None:
    """Volunteers with real daemons, behind real routers, and the manual's one server. It needs root."""
    organiser = Organiser(key := Organiser.generate())
    command = [str(Path(sys.executable).with_name("peermean")), "node", "--assist", "routers", "--host", "0.0.0.0"]
    with Internet() as internet, LocalSwarm(0) as swarm:
        environment = os.environ | {"PEERMEAN_ACCESS_KEY": key}
        server = subprocess.Popen(
            internet.server().command(*command), env=environment, stdout=subprocess.PIPE, text=True
        )
        internet.callback(server.wait), internet.callback(server.terminate)
        address = server.stdout.readline().strip()
        peers = []
        for home in range(homes):
            names = [f"volunteer {home}.{number}" for number in range(VOLUNTEERS_A_HOME)]
            invitations = [organiser.invite("routers", name, [address]).text for name in names]
            peers.append(
                swarm.add_peer(household, invitations, launcher=internet.home().command(), initial_peers=address)
            )
        for peer in peers:
            peer.next_report(600)
        for peer in peers:
            peer.send("train")
        sizes, links, seconds, weights = zip(*(each for peer in peers for each in peer.result(600)), strict=True)
    print(
        f"{len(sizes)} volunteers behind {homes} routers: rounds of {sorted(set(itertools.chain(*sizes)))} members, "
        f"{statistics.median(seconds):.1f} s a round, at most {max(links)} link(s) each, {len(set(weights))} model(s)."
    )


def traffic() -> None:
    """What a peer sends in a round of `SparseLoCo`, as the swarm grows."""
    parameters = 1 << 20
    with LocalSwarm(0) as swarm:
        for size in (4, 8, 16, 32):
            nodes = [*swarm.nodes, *(swarm.add_node() for _ in range(size - len(swarm.nodes)))]
            options = {"strategy": averaging.SparseLoCo(1), "min_peers": size}
            peers = [Sleeper(node, f"{size} peers", parameters, **options) for node in nodes]
            at_once(lambda each: each.train(0, lambda own: len(own.rounds) >= 2), peers)
            bits = [8 * each.rounds[-1].bytes_sent / parameters for each in peers]
            print(f"{size} peers: {statistics.mean(bits):.2f} bits a parameter, and at most {max(bits):.2f}")
            at_once(lambda each: each.averager.shutdown(), peers)


def tune_language_model(peer: Peer) -> str:
    """Run the example as it is, with longer steps on all peers but one. A step that holds a round counts as waiting."""
    least_seconds = (3, 4, 6, 15)[peer.rank]
    marks = []  # when each step began and ended, and whether it held a round
    attach = averaging.attach

    def attach_slowed(optimizer: torch.optim.Optimizer, **options: Any) -> averaging.Attachment:
        averager = attach(optimizer, **options | {"node": peer.node, "min_peers": 4})
        step = optimizer.step
        marks.append((0.0, time.monotonic(), False))

        @functools.wraps(step)
        def slowed_step() -> None:
            time.sleep(max(0, marks[-1][1] + least_seconds - time.monotonic()))
            began, last = time.monotonic(), averager.last_round
            step()
            marks.append((began, time.monotonic(), averager.last_round is not last))

        optimizer.step = slowed_step
        flush = averager.flush

        def timed_flush() -> None:
            began = time.monotonic()
            flush()
            marks.append((began, time.monotonic(), True))

        averager.flush = timed_flush
        return averager

    averaging.attach = attach_slowed
    sys.argv[1:] = ["--sparse-every", "200", "--steps", "190", "--length", "32", "--batch-size", "2"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path("docs/examples/language_model.py", run_name="__main__")
    waits = [ended - began for began, ended, has_waited in marks if has_waited]
    share = 1 - sum(waits) / (marks[-1][1] - marks[0][1])
    listed = ", ".join(f"{each:.0f}" for each in waits)
    return f"{len(marks) - 2} steps, {share:.0%} computing, waits of {listed} s, {printed.getvalue().splitlines()[-1]}"


def language_model() -> None:
    """The language-model example, on four unequal peers behind 20 Mbit/s links."""
    with LocalSwarm(4, processes=True) as swarm:
        peers = swarm.start(tune_language_model)
        for peer in peers:
            swarm.shape(peer, mbit=20)
        print(*(peer.result(timeout=None) for peer in peers), sep="\n")


SCENARIOS = {
    "unequal": unequal,
    "churn": churn,
    "crowd": crowd,
    "routers": routers,
    "traffic": traffic,
    "language-model": language_model,
}


def run_one(name: str, description: str | None, scenarios: dict[str, Callable[[], None]]) -> None:
    """Run the scenario that the command line names."""
    parser = argparse.ArgumentParser(prog=f"scripts/benchmark {name}", description=description)
    parser.add_argument("scenario", choices=scenarios)
    torch.set_num_threads(1)
    logging.getLogger("averaging").setLevel(logging.ERROR)
    scenarios[parser.parse_args().scenario]()


if __name__ == "__main__":
    run_one("home", __doc__, SCENARIOS)
