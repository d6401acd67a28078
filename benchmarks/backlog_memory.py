"""A worker's peak memory on backlogs that are small on the broker and gigabytes once decompressed.

    python -m benchmarks.backlog_memory [CASE ...]

Each backlog is sent with zstd as samples, as queries and as outcomes, and a new worker reads each.
The target is a deadline, so that the worker also reads ahead of its labels. Linux only.
"""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

import msgpack

from benchmarks.kafka_bench import OURS, START, broker, contender
from tests.brokers.service import Service


class Backlog(NamedTuple):
    messages: int
    message_bytes: int
    partitions: int = 6
    batch_bytes: int = 1_000_000
    """Before compression. This is librdkafka's default."""


CASES = {
    "4KB": Backlog(700_000, 4000),
    "900KB": Backlog(4500, 900_000),
    "huge-batches": Backlog(4500, 900_000, batch_bytes=200_000_000),
    "many-partitions": Backlog(700_000, 4000, partitions=100),
}
ROLES = ("samples", "queries", "outcomes")
TABLE = {
    "features": {"x": "number"},
    "targets": {"late": "deadline"},
    "window": {"size": 5000},
    "kafka": {"topics": {"outcomes": "outcomes"}},
}
PATIENCE_SECONDS = 900


def send(service, role, backlog):
    producer = service.client.producer(
        compression_type="zstd",
        batch_size=backlog.batch_bytes,
        message_max_bytes=backlog.batch_bytes,
        linger_ms=5000,
        queue_buffering_max_kbytes=2_000_000,
    )
    topic, pad = getattr(service.topics, role), "p" * backlog.message_bytes
    for number in range(backlog.messages):
        time = START + number
        record = {"id": f"o{number}", "time": time, "due_time": time + 60, "x": number % 97}
        record |= {"label_time": time + 30, "pad": pad}
        while len(producer) * backlog.message_bytes > 1.5e9 or len(producer) > 90_000:
            producer.poll(0.01)
        producer.produce(topic, msgpack.packb(record), partition=number % backlog.partitions)
    assert producer.flush(PATIENCE_SECONDS) == 0


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) * 1024 / 1e6


def measure(client, folder, role, backlog):
    with Service(client, folder, TABLE, backlog.partitions) as service:
        send(service, role, backlog)
        with contender(OURS, service) as worker:
            worker.until(lambda: worker.get("/readyz")[0] == 200, PATIENCE_SECONDS)
            assert worker.metric("stream_knn_messages_total") == backlog.messages
            assert worker.metric("stream_knn_dead_letters_total") == 0
            return peak_megabytes(worker)


def main(cases=CASES):
    """Returns the peak resident megabytes for each case and role."""
    peaks = {}
    with broker() as (_, client, folder):
        for case in cases:
            for role in ROLES:
                peaks[case, role] = measure(client, folder, role, CASES[case])
                print(f"{case:<16} {role:<9} {peaks[case, role]:>5.0f} MB", flush=True)
    return peaks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    main(parser.parse_args().cases or CASES)
