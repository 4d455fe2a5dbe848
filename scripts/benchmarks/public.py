"""A public run: a cap on traffic, and what checks on members cost and catch."""

import statistics
import time
from typing import Any

import torch

import averaging
from averaging.protocol.round import audit
from averaging.rounds.audit.auditor import Auditor
from averaging.testing import LocalSwarm, Peer
from scripts.benchmarks.home import Sleeper, at_once, run_one
from scripts.benchmarks.recipes import Recipe, Trainee, loopback_bytes

SYNC = averaging.SyncGradients()


def cap() -> None:
    """All bytes on loopback count, headers included. One side has a cap of 20 Mbit/s."""
    for name, caps in {"A capped joiner": (None, 20), "A capped donor": (20, None)}.items():
        with LocalSwarm(2) as swarm:
            first = Sleeper(swarm.nodes[0], name, 6_000_000, strategy=SYNC, max_mbit=caps[0])
            torch.nn.init.normal_(first.weight)
            first.averager.flush()
            before, began = loopback_bytes(), time.monotonic()
            second = Sleeper(swarm.nodes[1], name, 6_000_000, strategy=SYNC, max_mbit=caps[1])
            joined, sent = time.monotonic(), loopback_bytes()
            at_once(lambda each: each.train(0, lambda own: len(own.times) >= 2), [first, second])
            download = 8e-6 * (sent - before) / (joined - began)
            rounds = 4e-6 * (loopback_bytes() - sent) / (time.monotonic() - joined)
            print(f"{name}: {download:.1f} Mbit/s in the download, and {rounds:.1f} each way in rounds")


def timed_rounds(peer: Peer, run: str, options: dict[str, Any]) -> list[float]:
    sleeper = Sleeper(peer.node, run, 4_000_000, strategy=SYNC, min_peers=4, **options)
    with sleeper.train(0, lambda own: len(own.rounds) >= 12).averager:
        return [each.seconds for each in sleeper.rounds[2:]]


def cost() -> None:
    """Four processes average 16 MB at 100 Mbit/s."""
    with LocalSwarm(4, processes=True) as swarm:
        for options in ({}, {"compression": "int8"}, {"aggregator": "clip"}):
            seconds = []
            for audits in (False, True):
                peers = swarm.start(timed_rounds, f"{options} {audits}", options | {"audit": audits})
                for peer in peers:
                    swarm.shape(peer, mbit=100)
                rounds = [max(each) for each in zip(*(peer.result(None) for peer in peers), strict=True)]
                print(*(f"{each:.2f}" for each in rounds), flush=True)
                seconds.append(statistics.mean(rounds))
            print(f"{options}: {seconds[0]:.2f} s, audited {seconds[1]:.2f} s ({seconds[1] / seconds[0] - 1:+.0%})")


def alarms(rounds: int = 2000) -> None:
    """Three honest peers. So that more is checked, one round in four gets a spot check."""
    audit.SPOT_CHECKS = 4
    compare = Auditor._compare  # noqa: SLF001
    compared: list[None] = []
    Auditor._compare = lambda *arguments: compared.append(compare(*arguments))  # noqa: SLF001
    setups = {name: {"strategy": SYNC, "compression": name} for name in (None, "fp16", "bf16", "int8", "int4")}
    with LocalSwarm(3) as swarm:
        for name, options in (setups | {"top-k": {"strategy": averaging.SparseLoCo(1)}}).items():
            compared.clear()
            peers = [Sleeper(node, str(name), 12_288, audit=True, min_peers=3, **options) for node in swarm.nodes]

            def train(peer: Sleeper) -> int:
                for step in range(rounds):
                    peer.weight.grad = torch.randn(12_288) ** 3 * 10.0 ** (step % 9 - 6)
                    peer.optimizer.step()
                return sum(each.attempts > 1 or len(each) < 3 for each in peer.rounds)

            failures = max(at_once(train, peers))
            print(
                f"{name}: {failures} of {rounds} rounds aborted, with {len(compared)} chunks reduced again", flush=True
            )


def liars(steps: int = 300) -> None:
    """Eight peers train the small transformer under clipping. Two send zeros for their means."""
    with LocalSwarm(8) as swarm:
        for count, audits in ((0, False), (2, False), (2, True)):
            team = [Trainee(Recipe(SYNC, steps=steps)) for _ in swarm.nodes]
            options = {"strategy": averaging.LocalSGD(10, max_delay=0), "aggregator": "clip", "audit": audits}
            handles = [
                averaging.attach(each.optimizers, run=f"{count} {audits}", node=node, min_peers=6, **options)
                for each, node in zip(team, swarm.nodes, strict=True)
            ]
            for node in swarm.nodes[:count]:
                swarm.corrupt(node)

            def train(rank: int, team: list[Trainee] = team, handles: list[averaging.Attachment] = handles) -> None:
                try:
                    while handles[rank].steps < steps:
                        team[rank].backward(rank)
                        team[rank].step()
                    handles[rank].flush()
                except averaging.AveragingError as error:
                    print(f"  Peer {rank}: {error}")
                handles[rank].shutdown()

            at_once(train, range(8))
            print(f"{count} liars, {'with' if audits else 'without'} audits: loss {team[-1].loss():.3f}", flush=True)


SCENARIOS = {"cap": cap, "cost": cost, "alarms": alarms, "liars": liars}

if __name__ == "__main__":
    run_one("public", __doc__, SCENARIOS)
