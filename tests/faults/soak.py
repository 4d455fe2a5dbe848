"""Four peers check every round. Two of them are watched for leaks, and the other two are killed in turn."""

import argparse
import collections
import itertools
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from averaging import DecentralizedAverager
from averaging.testing import LocalSwarm
from tests.faults import revival
from tests.faults.tools import PATTERN, finish_checked_step, start_checked_step

MAX_ROUNDS = 10_000_000
ALLOWED_GROWTH = {"megabytes": 40, "threads": 4, "descriptors": 8}


def take_part(peer, starting_gun):
    logging.getLogger("averaging").setLevel(logging.ERROR)
    torch.testing.assert_close(PATTERN, PATTERN)  # its first call imports for a second, and the others would wait
    peer.report("ready")
    while not starting_gun.exists():
        time.sleep(0.01)
    averager = DecentralizedAverager([PATTERN.clone()], peer.node, prefix="soak", target_group_size=4)
    for number in range(MAX_ROUNDS):
        result = finish_checked_step(averager, start_checked_step(averager, 1 + peer.rank + number % 7))
        peer.report((time.monotonic(), result.digest, tuple(map(str, result)), result.attempts))


def usage(process):
    watched = psutil.Process(process.pid)
    family = [watched, *watched.children()]
    return {
        "megabytes": sum(each.memory_info().rss for each in family) / 1e6,
        "threads": watched.num_threads(),
        "descriptors": sum(each.num_fds() for each in family),
    }


class Soak:
    def __init__(self, swarm, folder, seconds):
        self._swarm, self._folder, self._seconds, self._started = swarm, folder, seconds, 0
        starters = [self._start() for _ in range(4)]
        for process, _ in starters:
            process.next_report(300)
        for _, gun in starters:
            gun.touch()
        self.watched = [process for process, _ in starters[:2]]
        self._mortal = collections.deque(process for process, _ in starters[2:])
        self.kills, self.samples = 0, []
        self.watched[0].next_report()

    def run(self, rounds, *, kills):
        """Return the rounds of one watched peer, and how long they took.

        A spare process starts in every period, with or without kills, because starting Python takes CPU time too.
        """
        began, records = time.monotonic(), []
        while len(records) < rounds:
            period_end, (spare, gun) = time.monotonic() + self._seconds, self._start()
            spare.next_report(300)
            time.sleep(max(0, period_end - time.monotonic()))
            for process in [*self.watched, *self._mortal]:
                if process.outcome.done():
                    process.result()  # a wrong mean or a failed step ends a peer
            self.samples.append([usage(process) for process in self.watched])
            if kills:
                self._mortal.popleft().kill()
                self._mortal.append(spare)
                self.kills += 1
                gun.touch()
            else:
                spare.kill()
            records += self._compare_records()
        return records, time.monotonic() - began

    def _compare_records(self):
        now, histories = time.monotonic(), [[], []]
        for process, history in zip(self.watched, histories, strict=True):
            while not history or history[-1][0] < now:
                history.append(process.next_report())
        members = [{digest: peers for _, digest, peers, _ in history} for history in histories]
        everyone = set(histories[0][-1][2]) & set(histories[1][-1][2])
        for _, digest, peers, _ in histories[0][2:-2]:
            assert not everyone <= set(peers) or members[1].get(digest) == peers, f"the peers disagree on {digest}"
        return histories[0]

    def _start(self):
        self._started += 1
        gun = self._folder / str(self._started)
        return self._swarm.add_peer(take_part, gun), gun


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--every", type=float, default=3, help="the fewest seconds between two kills")
    parser.add_argument("--generations", type=int, default=4, help="of trainers in a kept run, which are all killed")
    parser.add_argument("--only", choices=["rounds", "revivals"])
    options = parser.parse_args()
    if options.only != "rounds":
        revival.report(options.generations)
    if options.only == "revivals":
        return False
    with tempfile.TemporaryDirectory() as folder, LocalSwarm(4) as swarm:
        soak = Soak(swarm, Path(folder), options.every)
        calm, calm_seconds = soak.run(options.rounds // 2, kills=False)
        soak.samples.clear()
        stormy, stormy_seconds = soak.run(options.rounds, kills=True)

    def contributions(records):
        return sum(len(peers) for _, _, peers, _ in records)

    kept = (contributions(stormy) / stormy_seconds) / (contributions(calm) / calm_seconds)
    retried = sum(attempts > 1 for *_, attempts in stormy)
    longest = max(later[0] - earlier[0] for earlier, later in itertools.pairwise(stormy))
    print(f"{len(stormy)} rounds in {stormy_seconds:.0f} s with {soak.kills} kills: no wrong result, {retried} retried")
    print(f"Longest round: {longest:.2f} s. Contributions a second, against the same run without kills: {kept:.0%}")
    third, leaks = max(1, len(soak.samples) // 3), False
    for name, allowed in ALLOWED_GROWTH.items():
        for rank in range(2):
            early, late = (
                statistics.median(s[rank][name] for s in part) for part in (soak.samples[:third], soak.samples[-third:])
            )
            leaks |= late - early > allowed
            print(f"Peer {rank} {name}: {early:.0f} -> {late:.0f}{' GROWS' * (late - early > allowed)}")
    return leaks


if __name__ == "__main__":
    sys.exit(main())
