"""Synthetic logs of orders, and a plain reading of what became of each order."""

import random
from collections import defaultdict

import pandas as pd

from tests.records.lives import at, created, event


def order_log(count, seed=0):
    """Shuffled, with moved promises, cancels, repeated and stray rows, and some with no end."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        id, began, km = f"o{number}", number + rng.random(), rng.randrange(1000)
        shipped = began + 2 + rng.expovariate(1 / 14)
        end = shipped + 10 + km / 25 + rng.expovariate(1 / 8)
        rows += [created(id, began, km=km), event(id, "approved", began + rng.uniform(-0.2, 1))]
        rows += [event(id, "shipped", shipped), event(id, "check", began + 30)]
        if rng.random() < 0.2:
            moved = at(began + rng.choice([60, 90]))
            rows.append(event(id, "shipped", shipped + rng.uniform(0, 70), due_time=moved))
        if (luck := rng.random()) < 0.1:
            rows.append(event(id, "canceled", began + rng.uniform(40, 100)))
        if luck < 0.97:
            rows.append(event(id, "delivered", end + 30 * (luck < 0.1)))
    for row in rows:
        row["time"] = round(row["time"])
        row["due_time"] = row.get("due_time") and round(row["due_time"])
    rows += rng.sample(rows, len(rows) // 10)
    rng.shuffle(rows)
    return rows


def stopped_carrier(name, count=900, stop=500):
    """An order an hour. From hour `stop` on, one of three carriers delivers nothing."""
    rng, rows = random.Random(0), []
    for number in range(count):
        carrier, end = rng.choice(["air", "rail", name]), number + rng.uniform(20, 60)
        rows.append(created(f"o{number}", number) | {"carrier": carrier})
        if carrier != name or end < stop:
            rows.append(event(f"o{number}", "delivered", end))
    return rows


def fates(rows):
    """A frame with a row for each order of `order_log`, in the order of their creation."""
    lives, orders = defaultdict(list), {}
    for row in sorted(rows, key=lambda row: row["time"]):
        lives[row["id"]].append(row)
    for id, life in lives.items():
        first = next(row for row in life if row["status"] == "created")
        order = orders[id] = {"began": first["time"], "due": first["due_time"]}
        for row in life:
            if row["status"] in ("delivered", "canceled"):
                order["closed"], is_late = row["time"], row["time"] > order["due"]
                if row["status"] == "delivered":
                    order |= {"end": row["time"], "late": float(is_late)}
                elif is_late:
                    order["late"] = 1.0
                break
            if row["status"] == "shipped" and row["due_time"] and row["time"] <= order["due"]:
                order["due"] = row["due_time"]
    frame = pd.DataFrame.from_dict(orders, "index").sort_values("began")
    return frame.assign(counts=[number >= len(frame) // 10 for number in range(len(frame))])
