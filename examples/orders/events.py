"""Writes synthetic order status events, as one topic would carry them, in JSON Lines.

    python examples/orders/events.py events.jsonl
    stream-knn replay examples/orders/orders.toml events.jsonl

Each order is created, then shipped and delivered, or cancelled; a few parcels are lost. Every
event repeats the order's fields, and none says whether the order was late. One carrier slows down
part of the way through.
"""

import argparse
import json
import random
from datetime import UTC, datetime, timedelta

START = datetime(2025, 1, 6, tzinfo=UTC)
DAYS = 240
SLOWDOWN_DAYS = range(130, 190)
KM_A_DAY = {"road": 330, "rail": 420, "air": 1100}
CANCELLED, LOST = 0.03, 0.005


def order_events(number, placed, rng):
    carrier = rng.choice(list(KM_A_DAY))
    distance, weight = rng.uniform(30, 2400), rng.lognormvariate(0.5, 0.9)
    promised = placed + timedelta(days=3 + round(distance / 450))
    order = {
        "order_id": f"o-{number}",
        "placed_at": placed.isoformat(timespec="seconds"),
        "promised_on": promised.date().isoformat(),
        "carrier": carrier,
        "parcel": {"distance_km": round(distance), "weight_kg": round(weight, 2)},
    }

    def event(status, days):
        at = (placed + timedelta(days=days)).isoformat(timespec="seconds")
        return {"status": status, "updated_at": at, **order}

    yield event("created", 0)
    fate = rng.random()
    if fate < CANCELLED:
        yield event("cancelled", rng.uniform(0.01, 1))
        return
    weekend = {4: 1.5, 5: 1.0}.get(placed.weekday(), 0)
    packing = rng.uniform(0.2, 1) + weekend + (weight > 6)
    yield event("shipped", packing)
    slowed = carrier == "rail" and (placed - START).days in SLOWDOWN_DAYS
    transit = distance / KM_A_DAY[carrier] * rng.lognormvariate(0.5 * slowed - 0.1, 0.25)
    if fate > CANCELLED + LOST:
        yield event("delivered", packing + transit)


def status_events(orders=20_000, seed=0):
    """Every event of that many orders, in the order in which they happen."""
    rng = random.Random(seed)
    placed = sorted(START + timedelta(days=rng.uniform(0, DAYS)) for _ in range(orders))
    events = [event for n, at in enumerate(placed) for event in order_events(n, at, rng)]
    return sorted(events, key=lambda event: (event["updated_at"], event["status"] != "delivered"))


def write_events(path, orders=20_000):
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(json.dumps(event) + "\n" for event in status_events(orders))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write synthetic order status events.")
    parser.add_argument("path")
    parser.add_argument("--orders", type=int, default=20_000)
    write_events(**vars(parser.parse_args()))
