"""A seeded synthetic log of orders' events, and what the engine makes of it with no broker."""

import numpy as np

from stream_knn.backtest.timeline import Timeline
from stream_knn.engine import Engine
from stream_knn.state.directory import save_seed
from tests.kafka.configs import START
from tests.kafka.orders import DAY, write_csv

HOUR = 3600
SHOPS = 8
_ORDERS_A_DAY = 40  # so that the watermark, which lags by 24 outcomes, passes most ticks
WATCHED = {
    "features": {"km": "number", "carrier": "category"},
    "targets": {"late": "deadline"},
    "fields": {"label_time": "time", "status": "status"},
    "when": {
        "query": {"status": "created"},
        "update": {"status": ["packed", "shipped"]},
        "ask": {"status": "check"},
        "cancel": {"status": "canceled"},
        "outcome": {"status": "delivered"},
    },
    "watch": {"every": "1d"},
    "kafka": {"topics": {"outcomes": "outcomes"}},
}
ONE_TOPIC = {"kafka": {"topics": dict.fromkeys(("samples", "queries", "outcomes"), "events")}}
BY_SHOP = {"fields": WATCHED["fields"] | {"key": "shop"}}
TEXTBOOK = {"model": {"adaptive": False, "k": 10}}


def created(id, seconds, days=3, **fields):
    time = START + seconds
    order = {"due_time": time + days * DAY, "km": 100, "carrier": "c0"}
    return {"id": id, "time": time, "status": "created"} | order | fields


def event(id, seconds, status):
    return {"id": id, "time": START + seconds, "status": status}


def deliveries(seconds, name="d"):
    """Enough orders, created and delivered on time, to carry the watermark to `seconds`."""
    ids = [f"{name}{number}" for number in range(40)]
    return [created(id, seconds - HOUR) for id in ids] + [
        event(id, seconds, "delivered") for id in ids
    ]


def synthetic_log(orders, seed=5):
    """Events in the order of their times, no two of which are equal."""
    chance, events, days = np.random.default_rng(seed), [], orders / _ORDERS_A_DAY
    for number, began in enumerate(np.sort(chance.uniform(0, days * DAY, orders)).tolist()):
        id, km, carrier = f"o{number}", round(chance.uniform(10, 1000)), int(chance.integers(4))
        took = DAY * (0.5 + km / (300 + 150 * carrier) + chance.exponential(0.6))
        events.append(created(id, began, km=km, carrier=f"c{carrier}", shop=f"s{number % SHOPS}"))
        packed, shipped, asked = began + took * np.sort(chance.random(3))
        events += [event(id, packed, "packed"), event(id, shipped, "shipped")]
        events += [event(id, asked, "check")] * (number % 5 == 0)
        events.append(event(id, began + took, "canceled" if number % 17 == 0 else "delivered"))
    events.sort(key=lambda each: each["time"])
    latest = 0
    for each in events:
        each["time"] = latest = max(round(each["time"]), latest + 1)
        if "due_time" in each:
            each["due_time"] = latest + 3 * DAY
    return events


def send_log(service, events):
    """Keyed by id, as Java's client would partition them. A query with a shop is keyed by that."""
    is_keyed = service.config.fields.key is not None
    for role in ("queries", "outcomes"):
        is_shared = service.topics.queries == service.topics.outcomes
        chosen = [
            (each["shop"] if is_keyed and "shop" in each else each["id"], each)
            for each in events
            if (role == "outcomes") == (each["status"] == "delivered" and not is_shared)
        ]
        service.send(role, chosen, partitioner="murmur2")


def replayed(service, events, *, as_seed=False):
    """The predictions and the alerts that one engine gives for these events."""
    engine, predictions, alerts = Engine(service.config), [], []
    file = write_csv(service.folder / "events.csv", events)
    for part in Timeline(service.config, file, lambda _: None):
        results = engine.process(part.batch)
        predictions += [each.to_dict() for each in results.to_list()]
        alerts += [each.to_dict() for each in results.alerts.to_list()]
    if as_seed:
        save_seed(service.state, engine.state())
    return predictions, alerts


def without_repeats(values):
    """The first of each prediction or alert, in order. A repeat must be the same in every field."""
    first = {}
    for each in values:
        if "error" in each:
            continue
        kind = each.get("trigger") or each.get("change")
        assert first.setdefault((each["id"], each["revision"], kind, each["time"]), each) == each
    return list(first.values())


def listed(alerts):
    """The ids that a table keyed by id shows as at risk or overdue."""
    table = {each["id"]: each["change"] for each in alerts}
    return {id for id, change in table.items() if change in ("at_risk", "overdue")}
