import argparse
import collections
import concurrent.futures
import functools
import os
import sys
import traceback

import torch

from tests.simulation import crowd, star, throngs
from tests.simulation.judge import ViolationError
from tests.simulation.run import Run
from tests.simulation.shortcuts import SHORTCUTS, first_violation
from tests.simulation.world import World

BATCH = 20
WORLDS = {"rounds": World, "runs": Run}


def run_batch(kinds, seeds):
    torch.set_num_threads(1)
    counts = collections.Counter()
    for seed in seeds:
        try:
            worlds = [kind(seed).run() for kind in kinds]
        except ViolationError as violation:
            return counts, str(violation)
        except Exception:
            return counts, f"{traceback.format_exc()}\nSeed {seed} crashed the protocol."
        for world in worlds:
            counts.update(world.faults)
        counts.update(schedules=1)
    return counts, None


def main():
    parser = argparse.ArgumentParser(prog="scripts/simulate", description="Run the protocol through seeded faults.")
    parser.add_argument("--schedules", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seed", type=int, help="print the transcript of this one schedule")
    parser.add_argument("--shortcuts", action="store_true", help="show that each unsafe rule is caught")
    parser.add_argument("--crowds", action="store_true", help="measure swarms of up to 10,000 peers")
    parser.add_argument("--volunteers", type=int, nargs="+", help="count what each costs in runs of these sizes")
    parser.add_argument("--only", choices=WORLDS, help="plain rounds, or training runs. The default is both.")
    options = parser.parse_args()
    if options.volunteers:
        return throngs.report(options.volunteers)
    if options.crowds:
        return star.report() or crowd.report()
    kinds = [WORLDS[options.only]] if options.only else list(WORLDS.values())
    seeds = range(options.schedules)
    if options.seed is not None:
        _, failure = run_batch(kinds, [options.seed])
        print(failure or "\n\n".join(kind(options.seed).run().transcript() for kind in kinds))
        return bool(failure)
    if options.shortcuts:
        found = {name: first_violation(name, seeds) for name in SHORTCUTS}
        for name, violation in found.items():
            print(f"{name}: seed {violation.seed}, {violation.reason}" if violation else f"{name}: NOT CAUGHT")
        return not all(found.values())
    total = collections.Counter()
    with concurrent.futures.ProcessPoolExecutor(options.jobs) as pool:
        for counts, failure in pool.map(
            functools.partial(run_batch, kinds), [seeds[start : start + BATCH] for start in seeds[::BATCH]]
        ):
            total.update(counts)
            if failure:
                pool.shutdown(cancel_futures=True)
                print(failure)
                return True
            print(f"{total['schedules']} schedules", file=sys.stderr)
    print("No violation:", ", ".join(f"{count} {name}" for name, count in sorted(total.items())))
    return False


if __name__ == "__main__":
    sys.exit(main())
