"""Writes synthetic order status events, as one topic would carry them, in JSON Lines.

    python examples/orders/events.py events.jsonl
    stream-knn replay examples/orders/orders.toml events.jsonl

Each order is created, then packed, shipped and delivered, or cancelled; a few parcels are lost.
Only the first event describes the order, and none says whether it was late. The shop moves its
promise when it had to wait for stock, and some visitors ask for a quote at checkout. One carrier
slows down part of the way through.
"""

import argparse
import json
import random
from datetime import UTC, datetime, timedelta

START = datetime(2025, 1, 6, tzinfo=UTC)
DAYS = 100
SLOWDOWN_DAYS = range(50, 75)
KM_A_DAY = {"road": 330, "rail": 420, "air": 1100}
QUOTED, OUT_OF_STOCK, CANCELLED, LOST = 0.1, 0.02, 0.03, 0.005


def moment(day):
    return (START + timedelta(days=day)).strftime("%Y-%m-%dT%H:%M:%SZ")


def date(day):
    return moment(day)[:10]


def order_events(number, placed, rng):
    carrier = rng.choice(list(KM_A_DAY))
    distance, weight = rng.uniform(30, 2400), rng.lognormvariate(0.5, 0.9)
    promised = placed + 3 + round(distance / 450)
    order = {
        "placed_at": moment(placed),
        "promised_on": date(promised),
        "carrier": carrier,
        "parcel": {"distance_km": round(distance), "weight_kg": round(weight, 2)},
    }

    def event(status, day, **fields):
        return {"order_id": f"o-{number}", "status": status, "updated_at": moment(day), **fields}

    if rng.random() < QUOTED:
        yield event("quote", placed, **order) | {"order_id": f"cart-{number}"}
    yield event("created", placed, **order)
    fate = rng.random()
    if fate < CANCELLED:
        yield event("cancelled", placed + rng.uniform(0.01, 1))
        return
    weekend = {4: 1.5, 5: 1.0}.get(int(placed + START.weekday()) % 7, 0)
    packed = placed + rng.uniform(0.1, 0.7) + weekend + (weight > 6)
    moved = {}
    if rng.random() < OUT_OF_STOCK:
        packed, moved = packed + 2, {"promised_on": date(promised + 2)}
    yield event("packed", packed, **moved)
    shipped = packed + rng.uniform(0.1, 0.3)
    yield event("shipped", shipped)
    slowed = carrier == "rail" and int(placed) in SLOWDOWN_DAYS
    transit = distance / KM_A_DAY[carrier] * rng.lognormvariate(0.5 * slowed - 0.1, 0.25)
    if fate > CANCELLED + LOST:
        yield event("delivered", shipped + transit)


def status_events(orders=6000, seed=0):
    """Every event of that many orders, in the order in which they happen."""
    rng = random.Random(seed)
    placed = sorted(rng.uniform(0, DAYS) for _ in range(orders))
    events = [event for n, at in enumerate(placed) for event in order_events(n, at, rng)]
    return sorted(events, key=lambda event: (event["updated_at"], event["status"] != "delivered"))


def write_events(path, orders=6000):
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(json.dumps(event) + "\n" for event in status_events(orders))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write synthetic order status events.")
    parser.add_argument("path")
    parser.add_argument("--orders", type=int, default=6000)
    write_events(**vars(parser.parse_args()))
