"""Seeded synthetic orders, with a carrier that stalls and a few orders unlike any other."""

from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.records.times import DAY

DemoMessage = dict[str, Any]
"""An event, a prediction or an alert."""

START: Final = 1_709_251_200  # March 1, 2024, so a day's number is its date
DAYS: Final = 19
# The newest 2,048 samples are searched exactly, so the window must outgrow them to use HNSW.
ORDERS_A_DAY: Final = 250
KM_A_DAY: Final = {"falcon": 900, "heron": 750, "swift": 650}
PROMISED_DAYS: Final = 3
STALLED: Final = "falcon"
STALL: Final = range(13, 16)  # the days, from 0, on which its parcels do not move

_STRANGE: Final[dict[int, DemoMessage]] = {7: {"weight_kg": 480.0}, 8: {"carrier": "drone"}}

CONFIG: Final[dict[str, Any]] = {
    "features": {"distance_km": "number", "weight_kg": "number", "carrier": "category"},
    "targets": {"late": {"kind": "deadline", "after": f"{PROMISED_DAYS}d"}},
    "fields": {"label_time": "time", "status": "status"},
    "when": {
        "query": {"status": "created"},
        "update": {"status": ["packed", "shipped"]},
        "outcome": {"status": "delivered"},
    },
    "watch": {"every": "12h"},
    "model": {"index": "hnsw"},
}


class Order(NamedTuple):
    created: DemoMessage
    packed: DemoMessage
    shipped: DemoMessage
    delivered: DemoMessage


class Shop(NamedTuple):
    orders: dict[str, Order]
    """By id, oldest first."""
    followed: Order
    """The stalled carrier's last order of middling distance that is shipped before the stall."""
    strange: list[Order]

    def events_by_day(self) -> list[list[DemoMessage]]:
        days: list[list[DemoMessage]] = [[] for _ in range(DAYS)]
        events = [event for order in self.orders.values() for event in order]
        for event in sorted(events, key=lambda event: event["time"]):
            if day_of(event["time"]) < DAYS:
                days[day_of(event["time"])].append(event)
        return days


def day_of(time: float) -> int:
    return int((time - START) // DAY)


def synthetic_shop(seed: int = 7) -> Shop:
    random = np.random.default_rng(seed)
    orders: list[Order] = []
    for day in range(DAYS):
        for number, placed in enumerate(np.sort(random.uniform(day, day + 1, ORDERS_A_DAY))):
            oddity = _STRANGE.get(day, {}) if number == 0 else {}
            orders.append(_order(f"o-{len(orders)}", placed, oddity, random))
    followed = next(
        order
        for order in reversed(orders)
        if order.created["carrier"] == STALLED
        and 700 < order.created["distance_km"] < 1100
        and day_of(order.shipped["time"]) < STALL.start
    )
    strange = [orders[day * ORDERS_A_DAY] for day in _STRANGE]
    return Shop({order.created["id"]: order for order in orders}, followed, strange)


def _order(id: str, placed: float, oddity: DemoMessage, random: np.random.Generator) -> Order:
    carrier = list(KM_A_DAY)[random.integers(len(KM_A_DAY))]
    distance, weight = random.uniform(50, 1300), random.uniform(0.2, 20)
    packed = placed + (0.15 + weight / 80) * random.lognormal(0, 0.3)
    shipped = packed + random.uniform(0.1, 0.3)
    delivered = shipped + (0.3 + distance / KM_A_DAY[carrier]) * random.lognormal(0, 0.15)
    if carrier == STALLED and delivered > STALL.start and shipped < STALL.stop:
        delivered += STALL.stop - max(shipped, STALL.start)
    order = Order._make(
        {"id": id, "time": int(START + day * DAY), "status": status}
        for status, day in zip(Order._fields, (placed, packed, shipped, delivered), strict=True)
    )
    features = {"distance_km": round(distance), "weight_kg": round(weight, 1), "carrier": carrier}
    order.created.update(features | oddity)
    return order
