"""Small configs, messages and files for the tests of records and backtests."""

import csv
import json
import random
from datetime import UTC, datetime, timedelta

import msgpack
import numpy as np

from stream_knn.backtest.replay import replay
from stream_knn.batch import SAMPLE
from stream_knn.config import load_config
from stream_knn.records.messages import MessageReader

NOW = datetime(2025, 6, 1, tzinfo=UTC).timestamp()
PLAIN = {"features": {"x": "number"}, "targets": {"y": "class"}, "model": {"adaptive": False}}
PARCELS = {
    "features": {"km": "number", "grams": "number", "carrier": "category", "at": "hour"},
    "targets": {"late": "class", "days": "number"},
    "model": {"adaptive": False, "k": 3},
}


def configure(base=PLAIN, **sections):
    return load_config(base | sections)


def seconds(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def read(config, records, roles=(SAMPLE,), keys=None, stamp=NOW):
    """Read records, which independent libraries encode unless they are bytes or None already."""
    pack = (
        (lambda record: json.dumps(record).encode())
        if config.kafka.format == "json"
        else (lambda record: msgpack.packb(record, datetime=True))
    )
    values = [each if each is None or isinstance(each, bytes) else pack(each) for each in records]
    return MessageReader(config).read(
        values,
        (keys or [None] * len(values)).__getitem__,
        np.full(len(values), float(stamp)),
        frozenset(roles),
        "t:0:{}".format,
        NOW,
    )


def parcels(count=60, seed=0):
    """Synthetic deliveries, out of order. Some have no weight, and some no outcome."""
    rng, records = random.Random(seed), []
    for number in range(count):
        placed = datetime(2024, 1, 1, tzinfo=UTC) + timedelta(minutes=rng.randrange(60_000))
        km = rng.randrange(400_000) / 100
        days = round(km / 900 + rng.random() * 2, 2)
        record = {"id": f"p{number}", "time": placed, "km": km}
        record |= {"grams": None if number % 7 == 3 else rng.randrange(1000, 9000)}
        record |= {"carrier": rng.choice(["air", "rail", "road"])}
        done = placed + timedelta(minutes=round(days * 1440))
        outcome = {"label_time": done, "late": int(days > 4), "days": days}
        records.append(record | (dict.fromkeys(outcome) if number % 11 == 5 else outcome))
    return records


def write_csv(path, records, **dialect):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(records[0]), **{"lineterminator": "\n"} | dialect)
        writer.writeheader()
        writer.writerows(records)
    return path


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(each, default=str) + "\n" for each in records))
    return path


def backtest(config, path, **options):
    """The predictions and the summary."""
    answers = []

    def keep(predictions):
        answers.extend(predictions.to_list())

    result = replay(config, path, on_predictions=keep, **options)
    return answers, result.summary
