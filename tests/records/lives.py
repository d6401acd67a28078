"""Configs and synthetic records that follow orders through their stages."""

import numpy as np

from stream_knn.backtest.timeline import Timeline
from stream_knn.batch import ASK, CANCEL, FORGET, HOLD, OUTCOME, QUERY, SAMPLE, UPDATE, Batch
from stream_knn.event_time import event_times
from stream_knn.records.files.outbox import Outbox
from tests.records.helpers import configure, seconds

START = seconds("2025-01-01")
ROLE_NAMES = {QUERY: "query", HOLD: "hold", UPDATE: "update", ASK: "ask", SAMPLE: "sample"}
ROLE_NAMES |= {OUTCOME: "outcome", CANCEL: "cancel", FORGET: "forget"}

ORDERS = {"features": {"km": "number", "carrier": "category"}, "targets": {"late": "deadline"}}
LOG = ORDERS | {
    "fields": {"label_time": "time", "status": "status"},
    "when": {
        "query": {"status": "created"},
        "update": {"status": ["approved", "shipped"]},
        "ask": {"status": "check"},
        "cancel": {"status": "canceled"},
        "outcome": {"status": "delivered"},
    },
}
TABLE = ORDERS | {
    "fields": {"time": "placed", "label_time": "ended", "status": "status"},
    "milestones": {"approved": "approved_at", "shipped": "shipped_at"},
    "when": {"cancel": {"status": "canceled"}},
}
# The same table, with the filters that the stream of its changes needs.
CHANGES = TABLE | {
    "when": TABLE["when"] | {"query": {"status": "created"}, "outcome": {"status": "delivered"}}
}


def at(hour):
    return None if hour is None else START + 3600 * hour


def event(id, status, hour, **fields):
    return {"id": id, "status": status, "time": at(hour)} | fields


def created(id, hour, due=72, km=100, **fields):
    return event(id, "created", hour, due_time=at(hour + due), km=km, carrier="rail") | fields


def row(id, status, placed, approved=None, shipped=None, ended=None):
    times = {"placed": placed, "approved_at": approved, "shipped_at": shipped, "ended": ended}
    fields = {"id": id, "status": status, "km": 100, "carrier": "rail", "due_time": at(placed + 72)}
    return fields | {name: at(hour) for name, hour in times.items()}


def story(batch):
    """Each event as its id, role, status and hour."""
    hours = [None if np.isnan(each) else (each - START) / 3600 for each in event_times(batch)]
    statuses = [None] * len(batch) if batch.statuses is None else batch.statuses
    roles = map(ROLE_NAMES.get, batch.roles.tolist())
    return list(zip(batch.ids, roles, statuses, hours, strict=True))


def replayed(table, path):
    timeline = Timeline(configure(table), path, lambda rows: None)
    return Batch.concatenate([each.batch for each in timeline])


def sent(config, path, topic):
    return [each.record for records in Outbox(config, path, topic) for each in records]
