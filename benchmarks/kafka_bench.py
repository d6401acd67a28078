"""What the benchmarks through Apache Kafka share: the broker, the flights, and the contenders."""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
from pyarrow import csv

from stream_knn.records.serde.codecs import encoder
from stream_knn.warm_up import warm_up
from tests.brokers.apache import ApacheKafka
from tests.brokers.client import Client
from tests.brokers.service import Service, environment

OURS = "stream_knn"
WINDOW = 50_000
NUMBERS = (
    *("dest_lat", "dest_lon", "distance", "hour", "weekday"),
    *("temp", "humid", "wind_speed", "precip", "pressure", "visib"),
)
FLIGHTS = {
    "features": dict.fromkeys(NUMBERS, "number"),
    "targets": {"late": "class"},
    "window": {"size": WINDOW},
}
TEXTBOOK = FLIGHTS | {"model": {"adaptive": False, "k": 10, "scale": "none"}}
START = 1_600_000_000


def data_folder(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="a folder with flights.csv.gz")
    return parser.parse_args().data


@contextmanager
def broker(jvm=("-Xms1g", "-Xmx1g")):
    """Yields Apache Kafka, a client of it, and a scratch folder."""
    with tempfile.TemporaryDirectory() as folder, ApacheKafka(folder, jvm=jvm) as kafka:
        yield kafka, Client(kafka.address), folder


def cpu_seconds(process):
    times = psutil.Process(process.pid).cpu_times()
    return times.user + times.system


def standardized_numbers(table):
    values = np.column_stack([table[name].to_numpy() for name in NUMBERS])
    return np.nan_to_num((values - np.nanmean(values, 0)) / np.nanstd(values, 0))


def flight_pairs(data, count):
    """Each labeled flight as a query and as a sample, standardized, going round as needed."""
    table = csv.read_csv(Path(data, "flights.csv.gz"))
    table = table.filter(table["late"].is_valid())
    rows = standardized_numbers(table).tolist()
    labels = table["late"].to_pylist()
    for number in range(count):
        query = {"id": f"f{number}", **dict(zip(NUMBERS, rows[number % len(rows)], strict=True))}
        yield query, query | {"late": labels[number % len(rows)]}


@contextmanager
def contender(name, service, *options):
    """Our worker or a peer, as a process."""
    if name == OURS:
        warm_up(lambda: None, service.config)
        process = service.spawn(*options)
    else:
        line = [sys.executable, "-m", "benchmarks.kafka_peers", name, service.path]
        process = subprocess.Popen(line, env=environment())
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def send_backlog(service, pairs):
    """Publish queries and their samples, with times that interleave them."""
    encode, queries, samples = encoder(service.config), [], []
    for moment, (query, sample) in enumerate(pairs, START):
        queries.append((query["id"], encode(query | {"time": moment})))
        samples.append((query["id"], encode(sample | {"time": moment, "label_time": moment + 1})))
    service.send("queries", queries)
    service.send("samples", samples)


def work_off(name, backlog, span):
    """A new contender's events a second on a backlog, between two counts of predictions."""
    client, marks = backlog.client, []
    with Service(client, backlog.folder, backlog.table, create=False) as service:
        inputs = {"samples": backlog.topics.samples, "queries": backlog.topics.queries}
        service.configure(kafka=service.table["kafka"] | {"topics": inputs})
        client.create([service.topics.predictions, service.topics.dead_letters])
        predictions = client.reader(service.topics.predictions, None)
        with contender(name, service) as process:
            for goal in span:
                while (count := predictions.size()) < goal:
                    assert process.poll() is None
                    time.sleep(0.01)
                marks.append((count, time.perf_counter(), cpu_seconds(process)))
        predictions.close()
    count, wall, cpu = (end - begin for begin, end in zip(*marks, strict=True))
    return {"wall": 2 * count / wall, "cpu": 2 * count / cpu}
