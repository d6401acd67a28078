"""Outcomes that come long after later ones, on synthetic orders of which one in ten is late."""

import numpy as np

from stream_knn.batch import OUTCOME, QUERY, Batch
from stream_knn.engine import Engine
from tests.streams import configure, events

HOUR, DAY = 3600.0, 86400.0
TIMES = np.arange(0, 30 * DAY, 180)
DAYS = TIMES // DAY


def play(nights):
    """One of two carriers holds its reports until midnight on these days.

    Returns each order's risk, and how many orders became overdue on each day.
    """
    rng, config = np.random.default_rng(0), configure(2, {"late": "deadline"})
    points = np.column_stack([rng.random(len(TIMES)), rng.integers(2, size=len(TIMES))])
    ends = TIMES + HOUR * np.where(rng.random(len(TIMES)) < 0.1, 8, rng.uniform(1, 4, len(TIMES)))
    is_held = (points[:, 1] == 1) & np.isin(ends // DAY, nights)
    arrivals = np.concatenate([TIMES, np.where(is_held, (ends // DAY + 1) * DAY - 1, ends)])
    roles = QUERY, OUTCOME
    batch = Batch.concatenate(
        [events(config, role, points, ends, time=TIMES, label_time=ends) for role in roles]
    )
    batch.starts[:, 0] = np.tile(TIMES + 4 * HOUR, 2)
    engine, order, risks, overdue = Engine(config), np.argsort(arrivals, kind="stable"), [], []
    for day in range(30):
        answers = engine.process(batch.take(order[arrivals[order] // DAY == day])).to_list()
        risks += [(each.targets["late"].probabilities or {}).get("1", 0) for each in answers]
        overdue.append(engine.stats().overdue)
        engine = Engine.from_state(config, engine.state())
    return np.array(risks), np.diff(overdue, prepend=0)


def test_nightly_reports_leave_the_risk_right_at_every_hour_once_they_are_a_habit():
    risks, overdue = play(nights=range(30))
    by_hour = [risks[(DAYS >= 5) & (hour == TIMES % DAY // HOUR)].mean() for hour in range(24)]
    assert min(by_hour) > 0.07 and max(by_hour) < 0.13
    assert overdue[5:].sum() == 0


def test_one_incident_delays_no_overdue_order():
    assert play(nights=[5])[1][7:].tolist() == play(nights=[])[1][7:].tolist()


def test_a_habit_that_ends_lapses():
    usual = play(nights=[])[1][20:]
    assert play(nights=range(10))[1][20:].tolist() == usual.tolist()
    assert usual.min() > 20
