"""What the engine's benchmarks share: the data folder, timing, tables and mixed streams."""

import argparse
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from pyarrow import csv

from stream_knn.batch import QUERY, SAMPLE
from stream_knn.config import load_config
from stream_knn.jit import threads
from tests.streams import events

DRIFT = (
    *("electricity", "weather", "sea"),
    *("moving_squares", "transient_chessboard", "rotating_hyperplane"),
)
BATCH = 4096

DELAY_CONFIGS = {
    "flights": {
        "features": {
            **dict.fromkeys(("carrier", "origin"), "category"),
            "destination": {"kind": "location", "lat": "dest_lat", "lon": "dest_lon"},
            **dict.fromkeys(("distance", "hour"), "number"),
            "weekday": {"kind": "cyclic", "period": 7},
            **dict.fromkeys(
                ("temp", "humid", "wind_speed", "precip", "pressure", "visib"), "number"
            ),
        },
        "targets": {"late": "class", "delay_minutes": "number"},
    },
    "orders": {
        "features": {
            **dict.fromkeys(("customer_state", "seller_state", "category"), "category"),
            "customer": {"kind": "location", "lat": "customer_lat", "lon": "customer_lng"},
            "seller": {"kind": "location", "lat": "seller_lat", "lon": "seller_lng"},
            **dict.fromkeys(
                ("distance_km", "promised_days", "price", "freight", "weight_g", "items"), "number"
            ),
        },
        "targets": {"late": "deadline", "delivery_days": "number"},
    },
}
DELAYS = tuple(DELAY_CONFIGS)


def arguments(description, parts):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "data", type=Path, help="a folder with flights.csv.gz, orders.csv.gz and drift/"
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part is named {unknown.pop()}")
    return options.data, options.parts or list(parts)


def stream_file(data, name):
    return Path(data, "" if name in DELAYS else "drift", f"{name}.csv.gz")


def stream_config(data, name, window=50_000, **model):
    table = DELAY_CONFIGS.get(name)
    if table is None:
        *features, _ = csv.open_csv(stream_file(data, name)).schema.names
        table = {"features": dict.fromkeys(features, "number"), "targets": {"label": "class"}}
    return load_config(table | {"window": {"size": window}, "model": model})


def drift_arrays(data, name):
    *columns, labels = csv.read_csv(stream_file(data, name)).columns
    return np.column_stack(columns).astype(float), labels.to_numpy()


@contextmanager
def one_core():
    before, threads.THREADS = threads.THREADS, 1
    try:
        yield
    finally:
        threads.THREADS = before


def cpu_time(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def wall_time(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def mixed(config, learned, asked, first_id=0):
    """Samples, each after an equal share of the queries."""
    ratio = len(asked) // len(learned)
    roles = np.tile([QUERY] * ratio + [SAMPLE], len(learned))
    values = np.empty((len(roles), learned.shape[1]))
    values[roles == QUERY], values[roles == SAMPLE] = asked, learned
    ids = first_id + np.arange(len(roles))
    return events(config, roles, values, (np.nan_to_num(values[:, 0]) > 0).astype(int), ids=ids)


def feed(engine, batch):
    """Process a stream in batches of a size that a busy worker sees. Returns all distances."""
    parts = (batch.take(slice(at, at + BATCH)) for at in range(0, len(batch), BATCH))
    return np.concatenate([engine.process(part).distances for part in parts])


def show(title, header, rows):
    """Print a Markdown table."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
