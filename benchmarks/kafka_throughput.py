"""Textbook kNN through Apache Kafka, beside two aiokafka and hnswlib workers.

    python -m benchmarks.kafka_throughput DATA

Each works off a backlog of flights: 11 numbers, one sample a query, k = 10, window 50,000. Timing
starts once the window is full; for the per-message worker, sooner, which favors it. CPU time is the
worker's alone, while wall time includes the broker on the same cores.
"""

import time

from benchmarks.kafka_bench import (
    FLIGHTS,
    OURS,
    START,
    WINDOW,
    broker,
    contender,
    cpu_seconds,
    data_folder,
    flight_pairs,
)
from tests.brokers.service import Service

TEXTBOOK = FLIGHTS | {"model": {"adaptive": False, "k": 10, "scale": "none"}}
# For each contender, the predictions between which it is timed.
SPANS = {OURS: (WINDOW, 350_000), "batched": (WINDOW, 110_000), "per_message": (2000, 7000)}
# The backlog goes on past the span, so that reading ahead costs the same at both ends.
TAIL = 60_000


def measure(name, service, data):
    pairs = list(flight_pairs(data, SPANS[name][1] + TAIL))
    service.send("queries", (q | {"time": START + n} for n, (q, _) in enumerate(pairs)))
    times = ({"time": START + n, "label_time": START + n + 1} for n in range(len(pairs)))
    service.send("samples", (s | at for (_, s), at in zip(pairs, times, strict=True)))
    predictions, marks = service.client.reader(service.topics.predictions, None), []
    with contender(name, service) as process:
        for goal in SPANS[name]:
            while (count := predictions.size()) < goal:
                assert process.poll() is None
                time.sleep(0.01)
            marks.append((count, time.perf_counter(), cpu_seconds(process)))
    predictions.close()
    count, wall, cpu = (end - begin for begin, end in zip(*marks, strict=True))
    return {"wall": 2 * count / wall, "cpu": 2 * count / cpu}


def main(data=None):
    """Returns each contender's events a second, of wall time and of CPU time."""
    data, rates = data or data_folder(__doc__), {}
    with broker() as (_, client, folder):
        for name in reversed(SPANS):
            with Service(client, folder, TEXTBOOK) as service:
                rates[name] = measure(name, service, data)
    print(f"{'worker':<12} {'events/s':>10} {'/CPU s':>10}   ours is faster by (wall, CPU)")
    for name, rate in rates.items():
        ratios = ", ".join(f"{rates[OURS][clock] / rate[clock]:.1f}x" for clock in rate)
        print(f"{name:<12} {rate['wall']:>10,.0f} {rate['cpu']:>10,.0f}   {ratios}")
    return rates


if __name__ == "__main__":
    main()
