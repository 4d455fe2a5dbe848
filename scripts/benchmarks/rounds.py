"""Time checked rounds of peermean, beside hivemind and gloo. Scenarios with shaped links need root and iproute2."""

import argparse
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from scripts.benchmarks import network
from scripts.benchmarks.network import Host
from scripts.benchmarks.team import Team, WrongMeanError, call

LIBRARIES = ["peermean", "hivemind", "gloo"]
LOOPBACK = [Host()] * 4
ROUND_TRIP = 0.1


def ideal_seconds(megabytes: float, mbits: Sequence[float]) -> float:
    """Every peer must move one payload, and all together 2 (n - 1) of them."""
    return 8 * megabytes * max(1 / min(mbits), 2 * (len(mbits) - 1) / sum(mbits))


def on_loopback(library: str) -> Iterator[tuple[str, str]]:
    with Team(library, LOOPBACK) as team:
        team.prepare(0.0064)
        yield "6 kB", f"{median(team.seconds(12)):.3f} s"
        team.prepare(0.0064, target_group_size=None)
        yield "6 kB, no group size", f"{median(team.seconds(12 if library != 'hivemind' else 2)):.3f} s"
        team.prepare(100)
        yield "100 MB", f"{median(team.seconds(5)):.2f} s"


def memory(library: str) -> Iterator[tuple[str, str]]:
    with Team(library, LOOPBACK) as team:
        team.prepare(0.0064)  # so that imports do not count
        with team.memory() as samples:
            team.prepare(400)
            team.seconds(1)
    # The worker itself holds two payloads: its parameters, and the pattern to check them with.
    yield "400 MB, peak memory added", f"{(max(samples) - samples[0]) / 400e6 - 2:.2f} payloads"


def scaling(library: str) -> Iterator[tuple[str, str]]:
    if library != "peermean":
        return
    with Team(library, LOOPBACK) as team:
        times: dict[tuple[int, int], list[float]] = {(100, 1): [], (100, 2000): [], (40, 16): [], (400, 16): []}
        for shape in [*times, *list(times)[:3]]:
            team.prepare(*shape)
            times[shape] += team.seconds(4)
    one, many, small, large = map(median, times.values())
    yield "100 MB, 2,000 tensors against 1", f"{many / one:.2f} times as long"
    yield "400 MB against 40 MB", f"{large / small:.1f} times as long"


def shaped(megabytes: float, mbits: list[int], compression: str | None, library: str) -> Iterator[tuple[str, str]]:
    if compression and library != "peermean":
        return
    with network.switched(mbits) as hosts, Team(library, hosts) as team:
        team.prepare(megabytes, **({"compression": compression} if compression else {}))
        share = ideal_seconds(megabytes, mbits) / median(team.seconds(3))
    yield f"{megabytes} MB at {'/'.join(map(str, mbits))} Mbit/s {compression or ''}", f"{share:.2f} of the fp32 limit"


def recovery(library: str) -> Iterator[tuple[str, str]]:
    if library != "peermean":
        return
    with network.switched([200] * 4) as hosts, Team(library, hosts) as team:
        team.prepare(16)
        for mbit in (25, 200):
            hosts[-1].set_rate(mbit)
            # With four peers, one that reduces a share f sends 1 + 2 f payloads.
            shares = [(team.round()[-1]["sent"] / 16e6 - 1) / 2 for _ in range(4)]
            yield f"one link's shard, round by round at {mbit} Mbit/s", ", ".join(f"{share:.0%}" for share in shares)


def long_links(library: str) -> Iterator[tuple[str, str]]:
    with network.distant([100] * 4, ROUND_TRIP) as hosts, Team(library, hosts) as team:
        team.prepare(0.0064, 1)
        yield "6 kB, 100 ms apart", f"{median(team.seconds(5)) / ROUND_TRIP:.1f} round trips"
        team.prepare(32)
        share = ideal_seconds(32, [100] * 4) / median(team.seconds(3))
        yield "32 MB at 100 Mbit/s, 100 ms apart", f"{share:.2f} of the fp32 limit"


def overlap(library: str) -> Iterator[tuple[str, str]]:
    if library == "gloo":
        return
    with network.switched([100] * 2) as hosts, Team(library, hosts) as team:
        team.prepare(32)
        team.seconds(0)
        for core, worker in enumerate(team.workers):
            call([worker], "pin", core, core)
        yield "training during a round, on the averager's core", f"{_pace_kept(team, 2):.0%}"
        for core, worker in enumerate(team.workers):
            call([worker], "pin", core, 1)
        yield "training during a round, on a core of its own", f"{_pace_kept(team, 1):.0%}"


def _pace_kept(team: Team, trainers: int) -> float:
    """The other workers only average."""
    training = team.workers[:trainers]
    kept = []
    for number in range(5):
        call(team.workers, "fill", number)
        alone = call(training, "train", 2.0)
        with ThreadPoolExecutor() as pool:
            averaging = pool.submit(call, team.workers[trainers:], "step")
            during = call(training, "train", None)
            averaging.result()
        team.check(number)
        kept.append(sum(during) / sum(alone))
    return median(kept)


SCENARIOS = {
    "loopback": on_loopback,
    "memory": memory,
    "scaling": scaling,
    "even": functools.partial(shaped, 32, [100] * 4, None),
    "uneven": functools.partial(shaped, 16, [200, 200, 200, 25], None),
    "int8": functools.partial(shaped, 32, [100] * 4, "int8"),
    "recovery": recovery,
    "long": long_links,
    "overlap": overlap,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)}; the default is all")
    parser.add_argument("--only", choices=LIBRARIES, action="append")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - SCENARIOS.keys():
        parser.error(f"no such scenario: {', '.join(unknown)}")
    wrong = set()
    for name in options.scenarios or SCENARIOS:
        for library in options.only or LIBRARIES:
            try:
                for label, figure in SCENARIOS[name](library):
                    print(f"{label:52} {library:9} {figure}", flush=True)
            except WrongMeanError:
                wrong.add(library)
                print(f"{name:52} {library:9} a round gave a wrong mean", flush=True)
    if "peermean" in wrong:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
