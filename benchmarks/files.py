"""How reading scales: a replay's time and memory by file size, and its time by file format.

    python -m benchmarks.files [--rows 1000000 10000000] [--format-rows 200000]

The files are synthetic and unsorted, and each is replayed in a process of its own. The model is
small on purpose, so that reading, sorting and scoring are most of what is measured.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from stream_knn.backtest.replay import replay
from stream_knn.config import load_config
from stream_knn.records.files.writer import write_records

NUMBERS = 6
CONFIG = {
    "features": {"carrier": "category", **{f"x{at}": "number" for at in range(NUMBERS)}},
    "targets": {"late": "class"},
    "window": {"size": 1000},
    "model": {"adaptive": False},
}
PART_ROWS = 250_000
YEAR, WEEK = 365 * 86400, 7 * 86400


def table(first, rows):
    rng = np.random.default_rng(first)
    numbers = rng.normal(size=(NUMBERS, rows)).round(4)
    placed = np.datetime64("2023-01-01T00:00:00") + rng.integers(0, YEAR, rows)
    return pa.table(
        {
            "id": [f"order-{number}" for number in range(first, first + rows)],
            "time": placed,
            "label_time": placed + rng.integers(1, WEEK, rows),
            "carrier": rng.choice(["air", "rail", "road", "sea"], rows),
            **{f"x{at}": column for at, column in enumerate(numbers)},
            "late": (numbers[0] + rng.normal(size=rows) > 1).astype(int),
        }
    )


def write_csv(path, rows):
    with csv.CSVWriter(path, table(0, 1).schema) as writer:
        for first in range(0, rows, PART_ROWS):
            writer.write(table(first, min(PART_ROWS, rows - first)))


def measure_here(path):
    """Replay a file in this process, after a small one has loaded the kernels and libraries."""
    config, small = load_config(CONFIG), path.with_name("small.csv")
    write_csv(small, 5000)
    replay(config, small)
    start = time.process_time()
    rows = replay(config, path).summary.rows
    seconds = time.process_time() - start
    # Unlike getrusage, this does not inherit the parent's peak.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return {"rows": rows, "microseconds": seconds / rows * 1e6, "megabytes": peak / 1024}


def compare(title, paths):
    print(f"\n{title:<22}{'rows':>12}{'CPU us a row':>14}{'ratio':>7}{'peak MB':>9}")
    first = None
    for path in paths:
        command = [sys.executable, "-m", "benchmarks.files", "--measure", str(path)]
        result = json.loads(subprocess.check_output(command))
        first = first or result["microseconds"]
        print(
            f"{path.name:<22}{result['rows']:>12,}{result['microseconds']:>14.2f}"
            f"{result['microseconds'] / first:>7.2f}{result['megabytes']:>9.0f}",
            flush=True,
        )
        path.unlink()


def by_size(folder, sizes):
    for rows in sizes:
        write_csv(folder / f"{rows}.csv", rows)
        yield folder / f"{rows}.csv"


def by_format(folder, rows):
    records = table(0, rows).to_pylist()
    for suffix in ("csv", "csv.gz", "parquet", "jsonl", "msgpack"):
        write_records(folder / f"orders.{suffix}", records)
        yield folder / f"orders.{suffix}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000_000, 10_000_000])
    parser.add_argument("--format-rows", type=int, default=200_000, help="0 leaves this part out")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure_here(options.measure)))
        return
    with tempfile.TemporaryDirectory() as folder:
        if options.rows:
            compare("By size", by_size(Path(folder), options.rows))
        if options.format_rows:
            compare("By format", by_format(Path(folder), options.format_rows))


if __name__ == "__main__":
    main()
