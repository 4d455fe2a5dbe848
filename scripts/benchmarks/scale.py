"""The manual's server with real volunteers behind routers: its pace while they leave, and its size. It needs root."""

import asyncio
import contextlib
import hashlib
import itertools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil

import averaging
from averaging.testing import LocalSwarm, Peer
from averaging.testing.process import PeerProcess
from peers import Node, addresses, descriptors, loop
from peers.admission import handshake
from peers.admission.access import key_for
from peers.admission.gatekeeper import Gatekeeper
from peers.admission.invitations import Organiser
from peers.errors import LinkError
from peers.mesh.connector import protocol_of
from peers.roles import Profile
from peers.transport.link import Ends, Link
from scripts.benchmarks.home import Sleeper, at_once, run_one
from scripts.benchmarks.internet import Internet

COMMAND = str(Path(sys.executable).with_name("peermean"))
RUN = "my-run"
PARAMETERS, UP_MBIT, DOWN_MBIT, STEP_SECONDS = 500_000, 4, 40, 0.5
STAYERS, ROUNDS, FREEZES, ARRIVALS = 6, 8, 2, 4


class Server(contextlib.ExitStack):
    """`peermean node`, as the manual starts it."""

    def __init__(self, launcher: Sequence[str] = (), mbits: tuple[float, ...] = ()) -> None:
        super().__init__()
        self.internet, self.swarm = self.enter_context(Internet()), self.enter_context(LocalSwarm(0))
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self._organiser, self.log = Organiser(key := Organiser.generate()), Path(folder, "log")
        self._environment = os.environ | {"PEERMEAN_ACCESS_KEY": key}
        self._host = self.internet.server(*mbits)
        words = [*launcher, COMMAND, "node", "--host", "0.0.0.0"]
        words += ["--assist", RUN, "--keep", RUN, "--keep-dir", folder]
        process = subprocess.Popen(
            self._host.command(*words),
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=self.enter_context(self.log.open("w")),
            text=True,
        )
        self.callback(process.wait), self.callback(process.terminate)
        self.address = process.stdout.readline().strip()
        self._family = [node := psutil.Process(process.pid), *node.children()]

    def invite(self, name: str) -> str:
        return self._organiser.invite(RUN, name, [self.address]).text

    def stop_the_run(self) -> None:
        words = self._host.command(COMMAND, "control", "--run", RUN, "--join", self.address, "--stop")
        subprocess.run(words, env=self._environment, check=True, capture_output=True)

    def add_home(self, function: Any, *arguments: Any, mbits: tuple[float, ...] = (), **router: bool) -> PeerProcess:
        launcher = self.internet.home(*mbits, **router).command()
        return self.swarm.add_peer(function, *arguments, launcher=launcher, initial_peers=self.address, listed=False)

    def bytes_sent(self) -> int:
        return interface_bytes(self._family[0].pid)[1]

    def usage(self, seconds: float) -> dict[str, float]:
        """Of the node and its daemon."""

        def totals() -> tuple[float, int, int]:
            return sum(sum(each.cpu_times()[:2]) for each in self._family), *interface_bytes(self._family[0].pid)

        before = totals()
        time.sleep(seconds)
        busy, down, up = ((late - early) / seconds for early, late in zip(before, totals(), strict=True))
        return {
            "MB": sum(each.memory_info().rss for each in self._family) / 1e6,
            "descriptors of the node": self._family[0].num_fds(),
            "of the daemon": self._family[1].num_fds(),
            "% of a core": 100 * busy,
            "kbit/s in": down / 125,
            "kbit/s out": up / 125,
        }


def interface_bytes(pid: int) -> tuple[int, int]:
    """Return what that process's host has received and sent, with headers."""
    counts = Path(f"/proc/{pid}/net/dev").read_text().partition("eth0:")[2].split()
    return int(counts[0]), int(counts[8])


def _listed(figures: dict[str, float]) -> str:
    return ", ".join(f"{value:.4g} {unit}" for unit, value in figures.items())


def volunteer(peer: Peer, invitation: str) -> bytes:
    """It reports each round, and ends when the organiser stops the run."""
    logging.disable(logging.WARNING)
    peer.report("started")
    peer.receive()
    me = Sleeper(peer.node, RUN, PARAMETERS, strategy=averaging.DiLoCo(every=10), access_key=invitation)
    with contextlib.suppress(averaging.RunStoppedError):
        for seen in itertools.count():
            result = me.train(STEP_SECONDS, lambda own, seen=seen: len(own.rounds) > seen).rounds[seen]
            peer.report((time.monotonic(), result.attempts, {str(one): part for one, part in result.delivered.items()}))
    return hashlib.sha256(me.weight.detach().numpy().tobytes()).digest()


def departures() -> None:
    """One home has a tenth of the others' uplink. Then one volunteer is killed in every round, and then one freezes."""
    with Server() as server:
        swarm = server.swarm
        homes = [
            server.add_home(volunteer, server.invite(f"v{rank}"), mbits=(UP_MBIT / (10 if rank == 1 else 1), DOWN_MBIT))
            for rank in range(STAYERS + ROUNDS + FREEZES + 2 * ARRIVALS)
        ]
        for each in homes:
            each.next_report(600)
        (witness, slow), leavers, spares = homes[:2], homes[STAYERS:-ARRIVALS], homes[-ARRIVALS:]
        for each in homes[:-ARRIVALS]:
            each.send("train")
        while len(witness.next_report(600)[2]) < STAYERS + len(leavers):
            pass
        last = [witness.next_report(600) for _ in range(3)][-1]

        def kill(number: int) -> None:
            at, after = ("ready", 0) if number % 4 == 3 else ("contribute", 3 * number)
            swarm.kill(leavers.pop(), at=at, after=after)

        def replace(number: int) -> None:
            kill(number)
            spares.pop().send("train")

        phases = {
            "No departure": (ROUNDS, lambda number: None),
            "A kill in every round": (ROUNDS, kill),
            "A freeze in every round": (FREEZES, lambda number: swarm.freeze(leavers.pop(), at="contribute", after=10)),
            "A kill and an arrival in every round": (ARRIVALS, replace),
        }
        usual = 0.0
        for name, (count, fault) in phases.items():
            reports = [last]
            for number in range(count):
                fault(number)
                reports.append(last := witness.next_report(600))
            seconds = (last[0] - reports[0][0]) / count
            usual = usual or seconds
            delivered = statistics.mean(each[2].get(slow.name, 0) for each in reports[1:])
            print(
                f"{name}: {seconds:.2f} s a period, {usual / seconds:.1%} of the pace. The slow home delivers "
                f"{delivered:.1%}, and {sum(each[1] > 1 for each in reports[1:])} of {count} rounds were tried again.",
                flush=True,
            )
        server.stop_the_run()
        print(f"{len({each.result(600) for each in homes[:STAYERS]})} model(s) at the end.")


def household(peer: Peer, invitations: list[str]) -> None:
    logging.disable(logging.WARNING)
    descriptors.raise_limit()
    options = {"strategy": averaging.DiLoCo(timedelta(seconds=60))}
    team = [Sleeper(None, RUN, 100, access_key=each, **options) for each in invitations]
    peer.report("joined")
    at_once(lambda each: each.train(1, lambda own: len(own.times) > 9999), team)


def size(homes: int = 6, volunteers_a_home: int = 25) -> None:
    """A tiny model, a step a second and a round a minute, so the figures leave out the tensors."""
    with Server() as server:
        figures = {}
        for home in range(1, homes + 1):
            names = [f"volunteer {home}.{number}" for number in range(volunteers_a_home)]
            server.add_home(household, list(map(server.invite, names))).next_report(600)
            if home in (homes // 2, homes):
                time.sleep(20)
                figures[home * volunteers_a_home] = usage = server.usage(120)
                print(f"{home * volunteers_a_home} volunteers: {_listed(usage)}", flush=True)
        (few, small), (many, large) = figures.items()
        print("Each further one:", _listed({unit: (large[unit] - small[unit]) / (many - few) for unit in large}))


def bare_links(peer: Peer, address: str, invitations: list[str]) -> tuple[int, int]:
    """Volunteers that only hold their link. Each link outlives its daemon, of which a thousand would take 65 GB."""
    descriptors.raise_limit()
    links, refused = [], 0

    async def link_up(node: Node, invitation: str) -> None:
        network, profile, key = node.host.network, Profile(listens=False), key_for(RUN, invitation)
        me, server = str(node.peer_id), str(addresses.peer_id_in(address))
        own = handshake.Credentials(me, profile, key, Gatekeeper(me, profile.role, key.invitation, (), RUN))
        stream = await network.dial(server, [address], protocol_of(RUN))
        connection, theirs, _, is_crowded = await handshake.dial(stream, own, network.direct)
        link = Link(connection, Ends(server, "", theirs, profile, is_crowded))
        links.append(asyncio.create_task(link.run(lambda message: None)))

    for invitation in invitations:
        with Node(address, client_mode=True) as node:
            try:
                loop.run(link_up(node, invitation))
            except LinkError:
                refused += 1
    peer.report("linked")
    peer.receive()
    return sum(not each.done() for each in links), refused


def links(count: int = 1200) -> None:
    """Links that carry only heartbeats. One server cannot raise its limit on descriptors, and one has the usual one."""
    for limits, tries in (("256:256", 150), ("1024:", count)):
        with Server(["prlimit", f"--nofile={limits}"]) as server:
            invitations = [server.invite(f"v{number}") for number in range(tries)]
            home = server.add_home(bare_links, server.address, invitations)
            home.next_report(1800)
            usage = server.usage(30)
            home.send("count")
            alive, refused = home.result(60)
            lines = len(server.log.read_text().splitlines())
            print(
                f"Limit {limits} {alive} links held, {refused} refused, {lines} lines logged, {_listed(usage)}",
                flush=True,
            )


if __name__ == "__main__":
    run_one("scale", __doc__, {"departures": departures, "size": size, "links": links})
