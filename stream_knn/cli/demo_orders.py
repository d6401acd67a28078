"""Seeded synthetic orders, with a disruption part-way and a few that are unlike any other."""

from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import numpy as np

DAYS: Final = 20
ORDERS_A_DAY: Final = 300
DISRUPTION_DAY: Final = 10
CARRIERS: Final = ("falcon", "heron", "swift")

_DAY: Final = 86400
_FIRST_DAY: Final = 1_704_067_200  # 2024-01-01
_STRANGE: Final[dict[int, dict[str, Any]]] = {6: {"weight_kg": 480.0}, 16: {"carrier": "drone"}}

CONFIG: Final[dict[str, Any]] = {
    "features": {"distance_km": "number", "weight_kg": "number", "carrier": "category"},
    "targets": {"late": "class", "days": "number"},
    "window": {"size": 4000},
    "model": {"index": "hnsw"},
}


class Order(NamedTuple):
    query: dict[str, Any]
    outcome: dict[str, Any]
    day: int
    is_strange: bool


def synthetic_days(seed: int = 7) -> Iterator[list[Order]]:
    """Each day's orders. From the disruption on, the fastest carrier is the slowest."""
    random = np.random.default_rng(seed)
    for day in range(DAYS):
        km_a_day = (260, 480, 800) if day >= DISRUPTION_DAY else (900, 480, 280)
        orders = []
        for number, time in enumerate(np.sort(random.uniform(day, day + 1, ORDERS_A_DAY))):
            carrier = int(random.integers(len(CARRIERS)))
            distance, weight = random.uniform(50, 1500), random.uniform(0.2, 20)
            days = 0.3 + distance / km_a_day[carrier] + weight / 40 + random.normal(0, 0.08)
            query = {
                "id": f"o-{day * ORDERS_A_DAY + number}",
                "time": int(_FIRST_DAY + time * _DAY),
                "distance_km": round(distance),
                "weight_kg": round(weight, 1),
                "carrier": CARRIERS[carrier],
            }
            is_strange = number == 0 and day in _STRANGE
            query |= _STRANGE[day] if is_strange else {}
            outcome = {
                "id": query["id"],
                "label_time": int(_FIRST_DAY + (time + days) * _DAY),
                "late": int(days > 2.2),
                "days": round(days, 1),
            }
            orders.append(Order(query, outcome, day, is_strange))
        yield orders
