"""Plays many seeded synthetic streams, each with its own mess, through the merge and the engine.

    python -m benchmarks.simulation [SEEDS] [--first SEED] [--processes N]

In `tests/simulation/`, `scenario.py` and `lives.py` draw the streams, and `checks.py` and
`item_checks.py` say what must hold.
"""

import argparse
import multiprocessing
import sys

from stream_knn.warm_up import warm_up
from tests.simulation.checks import faults_of


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="?", default=2000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--processes", type=int, help="default: one for each core")
    options = parser.parse_args()
    warm_up(lambda: None)  # or each process would compile
    faulty = comparisons = 0
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        seeds = range(options.first, options.first + options.seeds)
        for faults, compared in pool.imap(faults_of, seeds, chunksize=10):
            faulty, comparisons = faulty + bool(faults), comparisons + compared
            print(*faults, sep="\n", end="\n" * bool(faults), flush=True)
    print(f"{faulty} of {len(seeds):,} seeds had a fault; {comparisons:,} losses were compared")
    sys.exit(bool(faulty))


if __name__ == "__main__":
    main()
