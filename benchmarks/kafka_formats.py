"""What a message's format and length cost the worker, through Apache Kafka.

    python -m benchmarks.kafka_formats

The messages are synthetic, and the window is tiny, so that little of the time is the engine's.
"""

import numpy as np

from benchmarks.kafka_bench import OURS, TEXTBOOK, broker, send_backlog, work_off
from tests.brokers.service import Service

NAMES = [f"x{at}" for at in range(11)]
# For each shape: its features, the numbers in a message, and the pairs in its backlog.
SHAPES = {
    "11 numbers": (dict.fromkeys(NAMES, "number"), len(NAMES), 250_000),
    "a vector of 384": ({"x": {"kind": "vector", "size": 384}}, 384, 25_000),
}


def pairs(width, count):
    for number, row in enumerate(np.random.default_rng(0).normal(size=(count, width))):
        values = row.tolist()
        fields = dict(zip(NAMES, values, strict=True)) if width == len(NAMES) else {"x": values}
        query = {"id": f"f{number}", **fields}
        yield query, query | {"late": number % 2}


def main():
    print(f"{'microseconds a pair':<28} {'wall':>6} {'CPU':>6}")
    with broker() as (_, client, folder):
        for shape, (features, width, count) in SHAPES.items():
            for format in ("msgpack", "json"):
                table = {"features": features, "window": {"size": 64}, "kafka": {"format": format}}
                with Service(client, folder, TEXTBOOK | table) as backlog:
                    send_backlog(backlog, pairs(width, count))
                    rate = work_off(OURS, backlog, (count // 10, count * 3 // 4))
                wall, cpu = 2e6 / rate["wall"], 2e6 / rate["cpu"]
                print(f"{f'{shape}, {format}':<28} {wall:>6.1f} {cpu:>6.1f}")


if __name__ == "__main__":
    main()
