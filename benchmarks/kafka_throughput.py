"""Textbook kNN through Apache Kafka, beside two aiokafka and hnswlib workers.

    python -m benchmarks.kafka_throughput DATA

Each works off the same backlog of flights: 11 numbers, one sample a query, k = 10, window 50,000.
Timing starts once the window is full; for the per-message worker, sooner, which favors it. CPU time
is the worker's alone, while wall time includes the broker on the same cores. The workers take
turns, and the figures are medians, after a round in which the broker compiles its hot code.
"""

from statistics import median

from benchmarks.kafka_bench import (
    OURS,
    TEXTBOOK,
    WINDOW,
    broker,
    data_folder,
    flight_pairs,
    send_backlog,
    work_off,
)
from tests.brokers.service import Service

# For each contender, the predictions between which it is timed.
SPANS = {OURS: (WINDOW, 350_000), "batched": (WINDOW, 130_000), "per_message": (1000, 4000)}
# The backlog goes on past the span, so that reading ahead costs the same at both ends.
TAIL = 60_000
ROUNDS = 5


def main(data=None):
    """Returns each contender's events a second, of wall time and of CPU time."""
    data, runs = data or data_folder(__doc__), {name: [] for name in SPANS}
    with broker() as (_, client, folder), Service(client, folder, TEXTBOOK) as backlog:
        send_backlog(backlog, flight_pairs(data, SPANS[OURS][1] + TAIL))
        for _ in range(1 + ROUNDS):
            for name, span in SPANS.items():
                runs[name].append(work_off(name, backlog, span))
    rates = {
        name: {clock: median(run[clock] for run in each[1:]) for clock in ("wall", "cpu")}
        for name, each in runs.items()
    }
    print(f"{'worker':<12} {'events/s':>10} {'(range)':>18} {'/CPU s':>10}   ours by (wall, CPU)")
    for name, rate in rates.items():
        walls = [run["wall"] for run in runs[name][1:]]
        spread = f"{min(walls):,.0f}-{max(walls):,.0f}"
        ratios = ", ".join(f"{rates[OURS][clock] / rate[clock]:.1f}x" for clock in rate)
        print(f"{name:<12} {rate['wall']:>10,.0f} {spread:>18} {rate['cpu']:>10,.0f}   {ratios}")
    return rates


if __name__ == "__main__":
    main()
