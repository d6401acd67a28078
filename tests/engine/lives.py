"""Synthetic orders that are created, packed, shipped and delivered, as batches for the engine."""

import numpy as np
import pandas as pd

from stream_knn.alert import CHANGES
from stream_knn.batch import ASK, CANCEL, FORGET, OUTCOME, QUERY, UPDATE, Batch, category_code
from stream_knn.config import load_config
from stream_knn.prediction import TRIGGERS

HOUR, DAY = 3600.0, 86400.0
START = 1_700_006_400.0  # a midnight
CARRIERS = ["air", "rail", "road", "sea"]
NAMES = {category_code(each): each for each in CARRIERS}
ROLES = {"created": QUERY, "check": ASK, "delivered": OUTCOME, "canceled": CANCEL, "erased": FORGET}
DAYS = {"kind": "duration", "from": "time", "to": "time", "unit": "d"}


def life_config(**tables):
    base = {
        "features": {"km": "number", "carrier": "category"},
        "targets": {"late": "deadline"},
        "fields": {"label_time": "time", "status": "status"} | tables.pop("fields", {}),
        "when": {"query": {"status": "created"}, "update": {"status": ["packed", "shipped"]}},
    }
    return load_config(base | tables)


def to_batch(config, log):
    """`log` has id, status and time, in seconds from START, and any of km, carrier and due."""
    log = pd.DataFrame(log)
    log = log.reindex(columns=["id", "status", "time", "km", "carrier", "due", "key"])
    batch, times = Batch.blank(config, len(log), UPDATE), START + log.time.to_numpy(float)
    batch.roles[:] = roles = log.status.map(ROLES).fillna(UPDATE).to_numpy()
    batch.ids[:] = log.id.astype(str).tolist()
    batch.time[:], batch.label_time[:] = times, np.where(roles > ASK, times, np.nan)
    batch.values[:, 0] = log.km
    batch.values[:, 1] = log.carrier.map({name: code for code, name in NAMES.items()})
    for at, target in enumerate(config.targets.values()):
        if target.kind == "deadline":
            batch.starts[:, at] = START + log.due.to_numpy(float) + (target.grace or 0)
        elif target.kind == "duration":
            batch.starts[:, at] = np.where(roles == QUERY, times, np.nan)
        batch.labels[at][:] = np.where(roles == OUTCOME, times, np.nan)
    if batch.statuses is not None:
        batch.statuses[:] = [each if isinstance(each, str) else None for each in log.status]
    if batch.keys is not None:
        batch.keys[:] = [each if isinstance(each, str) else None for each in log.key]
    return batch


def orders(count, seed=0, gap=HOUR / 4, promise=4.5 * DAY, spread=0.2):
    """One row an order, which takes about three days, and longer the farther it goes."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"id": [f"o{each}" for each in range(count)]})
    table["created"] = np.cumsum(rng.exponential(gap, count))
    table["km"], table["carrier"] = rng.uniform(0, 1000, count), rng.choice(CARRIERS, count)
    table["due"] = table.created + promise
    table["packed"] = table.created + rng.gamma(4, HOUR, count)
    table["shipped"] = table.packed + rng.gamma(4, 3 * HOUR, count)
    on_the_way = (1.8 + table.km / 1000) * DAY * rng.lognormal(0, spread, count)
    table["delivered"] = table.shipped + on_the_way
    return table


def log_of(table):
    """Its events in order of time. A stage whose time is NaN never comes."""
    given = [each for each in ("id", "km", "carrier", "due", "key") if each in table]
    parts = [table[given].assign(status="created", time=table.created)]
    for status in ("packed", "shipped", "check", "canceled", "delivered", "erased"):
        if status in table:
            parts.append(table[["id"]].assign(status=status, time=table[status]).dropna())
    return pd.concat(parts).sort_values("time", kind="stable", ignore_index=True)


def messy_log(count, seed=0):
    """With asks, cancels, erasures, lost outcomes, moved promises, repeats and early updates."""
    rng, table = np.random.default_rng(seed), orders(count, seed, promise=3.6 * DAY)

    def some(share, longest):
        times = table.created + rng.uniform(0, longest, count)
        return times.where(rng.random(count) < share)

    table["check"], table["canceled"] = some(0.5, 4 * DAY), some(0.05, 5 * DAY)
    table["erased"], table["key"] = some(0.03, 9 * DAY), rng.choice(["north", "south"], count)
    table["delivered"] = table.delivered.where(rng.random(count) > 0.02)
    moved = table.assign(time=some(0.1, 4 * DAY), due=table.due + DAY, km=table.km / 2)
    log = pd.concat([log_of(table), moved[["id", "time", "due", "km"]].dropna()])
    log = pd.concat([log, log.sample(frac=0.05, random_state=seed)], ignore_index=True)
    arrival = log.time + np.where(
        rng.random(len(log)) < 0.05, rng.exponential(DAY / 3, len(log)), 0
    )
    return log.iloc[np.argsort(arrival.to_numpy(), kind="stable")].reset_index(drop=True)


def answers_of(predictions, target="late"):
    """One row a prediction, with times in seconds from START."""
    columns, moments = predictions.targets[target], predictions.moments
    times = {name: columns.timings[name] - START for name in ("due", "p10", "p50", "p90")}
    return pd.DataFrame(
        {
            "id": predictions.ids,
            "row": predictions.rows,
            "time": moments["time"] - START,
            "trigger": np.take(TRIGGERS, moments["trigger"]),
            "revision": moments["revision"],
            "status": predictions.statuses,
            "risk": columns.shares[:, 0, 1],
        }
        | times
    )


def alerts_of(predictions):
    entries = predictions.alerts.entries
    columns = {name: entries[name] for name in ("row", "risk", "revision")}
    changes, times = np.take(CHANGES, entries["change"]), entries["time"] - START
    return pd.DataFrame({"id": predictions.alerts.ids, "change": changes, "time": times} | columns)
