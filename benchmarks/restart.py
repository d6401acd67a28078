"""How soon a worker with a million synthetic samples answers again, and how soon it stops.

python -m benchmarks.restart [INDEX]
"""

import sys
import time

import numpy as np

from benchmarks.kafka_bench import FLIGHTS, NUMBERS, START, broker
from stream_knn.batch import SAMPLE, Batch
from stream_knn.engine import Engine
from stream_knn.state.directory import save_seed
from stream_knn.warm_up import warm_up
from tests.brokers.service import Service

SAMPLES = 1_000_000
HIDDEN = 4  # the features vary along this many directions, as real tables' do


def seed(service):
    chance, batch = np.random.default_rng(0), Batch.blank(service.config, SAMPLES, SAMPLE)
    batch.ids[:] = [f"order-{number}" for number in range(SAMPLES)]
    batch.values[:] = chance.normal(size=(SAMPLES, HIDDEN)) @ chance.normal(
        size=(HIDDEN, len(NUMBERS))
    )
    batch.labels[0][:] = np.where(batch.values[:, 0] > 0, "1", "0").tolist()
    batch.label_time[:] = START + np.arange(SAMPLES)
    warm_up(lambda: None, service.config)
    engine = Engine(service.config)
    engine.process(batch)
    save_seed(service.state, engine.state())


def start(service, id):
    """A new worker, and the seconds until it has answered a query that was waiting."""
    service.send("queries", [{"id": id, **dict.fromkeys(NUMBERS, 0.5)}])
    began, worker = time.perf_counter(), service.spawn()
    answer = worker.until(lambda: service.read().first.get(id))
    assert answer["window"]["size"] == SAMPLES
    return worker, time.perf_counter() - began


def stop(worker):
    began = time.perf_counter()
    worker.stop()
    return time.perf_counter() - began


def main(index="auto"):
    table, seconds = FLIGHTS | {"window": {"size": SAMPLES}, "model": {"index": index}}, {}
    with broker() as (kafka, client, folder), Service(client, folder, table) as service:
        seed(service)
        worker, _ = start(service, "first")
        seconds["SIGTERM"] = stop(worker)
        worker, seconds["first answer after SIGTERM"] = start(service, "second")
        worker.kill()
        worker.wait()
        worker, seconds["first answer after kill -9"] = start(service, "third")
        kafka.kill()
        seconds["SIGTERM with the broker gone"] = stop(worker)
        megabytes = (service.state / "model.snapshot").stat().st_size / 1e6
    print(f"index = {index}, snapshot of {megabytes:.0f} MB")
    for name, value in seconds.items():
        print(f"{name:<30} {value:.1f} s")
    return seconds


if __name__ == "__main__":
    main(*sys.argv[1:])
