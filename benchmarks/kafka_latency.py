"""Latency through Apache Kafka at 1,000 queries a second, beside a worker that only echoes.

    python -m benchmarks.kafka_latency DATA

Ours is the default adaptive model on the flights' 11 numbers. Its window of 50,000 is full, it
learns 1,000 samples a second, and it takes a snapshot every five seconds. A query's latency runs
from when it was due to be sent until a consumer has its prediction. The two take turns, so that
both meet the same broker.
"""

import gc
import time
from contextlib import ExitStack
from itertools import islice
from threading import Thread

import msgpack
import numpy as np
from confluent_kafka import TopicPartition

from benchmarks.kafka_bench import (
    FLIGHTS,
    OURS,
    WINDOW,
    broker,
    contender,
    cpu_seconds,
    data_folder,
    flight_pairs,
)
from tests.brokers.service import Service

RATE = 1000
TURN_SECONDS = 8
TURNS = 3  # after one that warms the broker up


def play(service, pairs, producer):
    """Send the pairs on schedule, and return each query's latency in milliseconds."""
    topics, consumer, arrivals = service.topics, service.client.consumer(), {}
    partition = TopicPartition(topics.predictions, 0)
    partition.offset = consumer.get_watermark_offsets(partition)[1]
    consumer.assign([partition])
    consumer.poll(0.5)
    packed = [(query["id"], msgpack.packb(query), msgpack.packb(sample)) for query, sample in pairs]

    def listen():
        while len(arrivals) < len(packed) and (message := consumer.poll(30)) is not None:
            arrivals[message.key().decode()] = time.perf_counter()

    (listener := Thread(target=listen)).start()
    due = time.perf_counter() + np.arange(len(packed)) / RATE
    for moment, (id, query, sample) in zip(due.tolist(), packed, strict=True):
        time.sleep(max(0, moment - time.perf_counter()))
        producer.produce(topics.queries, query, id)
        producer.produce(topics.samples, sample, id)
        producer.poll(0)
    listener.join()
    consumer.close()
    return 1000 * (np.array([arrivals[id] for id, *_ in packed]) - due)


def main(data=None):
    """Returns each contender's percentiles in milliseconds, and its share of a core."""
    data, count = data or data_folder(__doc__), RATE * TURN_SECONDS
    pairs = flight_pairs(data, WINDOW + count * (TURNS + 1))
    history = [sample for _, sample in islice(pairs, WINDOW)]
    with broker() as (_, client, folder), ExitStack() as stack:
        services, processes, producer = {}, {}, client.producer(linger_ms=0)
        for name in ("echo", OURS):
            services[name] = service = stack.enter_context(Service(client, folder, FLIGHTS))
            service.send("samples", history)
            processes[name] = stack.enter_context(contender(name, service, "--snapshot-every", 5))
        processes[OURS].wait_until_ready()
        latencies, cpu = {name: [] for name in services}, dict.fromkeys(services, 0)
        gc.disable()
        stack.callback(gc.enable)
        for turn in range(TURNS + 1):
            batch = list(islice(pairs, count))
            for name, service in services.items():
                before = cpu_seconds(processes[name])
                measured = play(service, batch, producer)
                if turn:
                    latencies[name].append(measured)
                    cpu[name] += (cpu_seconds(processes[name]) - before) / TURNS / TURN_SECONDS
    results = {}
    for name, turns in latencies.items():
        p50, p99, p999 = np.percentile(turns, [50, 99, 99.9])
        results[name] = {"p50": p50, "p99": p99, "p99.9": p999, "cpu": cpu[name]}
        print(f"{name:<12} p50 {p50:.2f} ms  p99 {p99:.2f}  p99.9 {p999:.2f}  CPU {cpu[name]:.0%}")
    print(f"p99 is {results[OURS]['p99'] / results['echo']['p99']:.2f}x the echo's")
    return results


if __name__ == "__main__":
    main()
