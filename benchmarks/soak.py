"""A worker's memory over five million synthetic events, and then while its output is blocked.

    python -m benchmarks.soak

No id or category ever repeats. A tenth of the queries get no outcome, and some outcomes have no
query, so every bounded store fills up.
"""

import time

import numpy as np
import psutil

from benchmarks.kafka_bench import OURS, START, broker, contender
from tests.brokers.service import Service

EVENTS = 5_000_000
ROUNDS = 10
BLOCKED_SECONDS = 10
TABLE = {
    "features": {"x": "number", "z": "number", "coupon": "category"},
    "targets": {"y": "class"},
    "join": {"size": 20_000},
    "window": {"size": 5000},
    "kafka": {"compression": "lz4", "topics": {"outcomes": "outcomes"}},
}
# With this at zero, the broker refuses every message that is a millisecond old when it arrives.
GATE = "message.timestamp.before.max.ms"


def send_round(service, number):
    """Returns the number of queries sent so far."""
    count = EVENTS // ROUNDS // 2
    values = np.random.default_rng(number).random((count, 2)).tolist()
    rows = list(enumerate(values, number * count))
    outcomes = (
        {"id": f"o{n}" if n % 10 else f"stray{n}", "label_time": START + n + 100, "y": x > 0.5}
        for n, (x, _) in rows
    )
    queries = (
        {"id": f"o{n}", "time": START + n, "x": x, "z": z, "coupon": f"c{n}"} for n, (x, z) in rows
    )
    service.send("queries", queries)
    service.send("outcomes", outcomes)
    return (number + 1) * count


def main():
    """Returns the resident megabytes after each round, and their peak while blocked."""
    megabytes = []
    with (
        broker() as (_, client, folder),
        Service(client, folder, TABLE) as service,
        contender(OURS, service, "--snapshot-every", 5) as worker,
    ):
        process = psutil.Process(worker.wait_until_ready().pid)

        def catch_up(queries):
            worker.until(lambda: worker.metric("stream_knn_messages_total") >= 2 * queries)

        for number in range(ROUNDS):
            process.suspend()  # Each round is a backlog, so that outcomes keep pace with queries.
            queries = send_round(service, number)
            process.resume()
            catch_up(queries)
            megabytes.append(process.memory_info().rss / 1e6)
            print(f"{2 * queries:>9,} events {megabytes[-1]:>6.0f} MB", flush=True)
        client.set(service.topics.predictions, GATE, 0)
        for number in (ROUNDS, ROUNDS + 1):
            queries = send_round(service, number)
        blocked = 0
        for _ in range(BLOCKED_SECONDS):
            time.sleep(1)
            blocked = max(blocked, process.memory_info().rss / 1e6)
        unread = 2 * queries - worker.metric("stream_knn_messages_total")
        print(f"output blocked, {unread:,.0f} events waiting: {blocked:.0f} MB")
        client.set(service.topics.predictions, GATE, 10**9)
        catch_up(queries)
    return {"rounds": megabytes, "blocked": blocked}


if __name__ == "__main__":
    main()
