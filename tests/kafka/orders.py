"""Seeded synthetic orders, with deadlines and with outcomes that come days later or never."""

import csv

import numpy as np

from tests.kafka.configs import START

DAY = 86400
ORDERS = {
    "features": {"km": "number", "kg": "number", "carrier": "category"},
    "targets": {"late": "deadline", "days": "number"},
    "window": {"size": 5000},
    "kafka": {"topics": {"outcomes": "outcomes"}},
}
_QUERY_FIELDS = ("id", "time", "due_time", "km", "kg", "carrier")


def synthetic_orders(count, days=100, seed=3):
    chance = np.random.default_rng(seed)
    orders = []
    # Whole minutes, so that many events tie.
    for number, minute in enumerate(np.sort(chance.integers(days * 1440, size=count)).tolist()):
        km, kg, carrier = chance.uniform(10, 1000), chance.uniform(1, 20), int(chance.integers(4))
        took = round(1 + km / (150 + 60 * carrier) + chance.exponential(0.7), 2)
        time = START + 60 * minute
        values = (f"o{number}", time, time + 5 * DAY, round(km, 2), round(kg, 2), f"c{carrier}")
        orders.append(order := dict(zip(_QUERY_FIELDS, values, strict=True)))
        if chance.random() > 0.02:
            order |= {"label_time": time + 60 * round(took * 1440), "days": took}
    return orders


def queries_of(orders):
    return [{field: order[field] for field in _QUERY_FIELDS} for order in orders]


def outcomes_of(orders):
    delivered = sorted((o for o in orders if "days" in o), key=lambda order: order["label_time"])
    return [{field: order[field] for field in ("id", "label_time", "days")} for order in delivered]


def write_csv(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(field for row in rows for field in row)))
        writer.writeheader()
        writer.writerows(rows)
    return path
