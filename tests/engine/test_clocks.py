"""No single record, and no feed but the right one, moves what is overdue, old or known."""

import numpy as np
import pytest

from stream_knn.batch import ASK, FORGET, OUTCOME, QUERY, SAMPLE, Batch, Transit
from stream_knn.engine import Engine
from stream_knn.jit.hashmap import hash_ids
from tests.streams import configure, events, queries, samples

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0
NO_IDS = np.empty(0, np.int64)


class Kitchen:
    """An order a minute, promised in 45 minutes and delivered in 30."""

    def __init__(self, promise=45 * MINUTE, **settings):
        self.config = configure(1, {"late": "deadline"}, adaptive=False, **settings)
        self.engine, self.promise = Engine(self.config), promise

    def orders(self, numbers, role=QUERY):
        times = MINUTE * np.asarray(numbers, float)
        ends = times + 30 * MINUTE
        batch = events(self.config, role, times, ends, ids=numbers, time=times, label_time=ends)
        batch.starts[:, 0] = times + self.promise
        return batch

    def outcomes(self, numbers, shift=0.0):
        batch = self.orders(numbers, OUTCOME)
        batch.label_time += shift
        batch.labels[0] += shift
        return batch

    def serve(self, start, stop):
        """These minutes' orders, and the outcomes that come in them."""
        parts = [
            self.outcomes(range(max(start - 30, 0), stop - 30)),
            self.orders(range(start, stop)),
        ]
        batch = Batch.concatenate(parts)
        moments = np.where(batch.roles == QUERY, batch.time, batch.label_time)
        self.engine.process(batch.take(np.argsort(moments, kind="stable")))

    @property
    def overdue(self):
        return self.engine.stats().overdue


@pytest.mark.parametrize(("served", "ahead"), [(200, 1), (200, 20), (30, 1)])
def test_outcomes_that_are_stamped_ahead_make_nothing_late(served, ahead):
    kitchen = Kitchen()
    kitchen.engine.process(kitchen.orders(range(30)))
    if served > 30:
        kitchen.serve(30, served)
    kitchen.engine.process(kitchen.outcomes(range(served - ahead, served), shift=3 * HOUR))
    kitchen.serve(served, served + 400)
    assert kitchen.overdue == 0


def test_no_outcome_counts_as_later_than_its_timestamp():
    kitchen = Kitchen()
    kitchen.engine.process(kitchen.orders(range(100)))
    skewed = kitchen.outcomes(range(0, 100, 2), shift=3 * HOUR)
    kitchen.engine.process(skewed, Transit(np.full(50, 50.5 * MINUTE), np.inf, NO_IDS, np.empty(0)))
    assert kitchen.overdue == 5  # orders 1 to 5


@pytest.mark.parametrize("role", [SAMPLE, OUTCOME])
def test_labels_that_close_no_order_make_nothing_late(role):
    kitchen = Kitchen()
    kitchen.serve(0, 200)
    kitchen.engine.process(kitchen.orders(range(200, 900)))
    kitchen.engine.process(kitchen.orders(range(900, 1000), role))
    assert kitchen.overdue == 0


def test_nothing_is_late_past_the_watermark_of_a_partition_that_is_held():
    kitchen = Kitchen()
    kitchen.engine.process(kitchen.orders(range(400)))
    held = Transit(np.full(200, np.nan), 50.5 * MINUTE, NO_IDS, np.empty(0))
    kitchen.engine.process(kitchen.outcomes(range(0, 400, 2)), held)
    assert kitchen.overdue == 3


def test_an_order_whose_outcome_is_on_its_way_is_late_only_if_that_is():
    kitchen, waiting = Kitchen(), np.array(["1", "3"], object)
    kitchen.engine.process(kitchen.orders(range(400)))
    ids = np.fromiter(hash_ids(waiting), np.uint64).view(np.int64)
    transit = Transit(np.full(398, np.nan), np.inf, ids, np.array([31, 49]) * MINUTE)
    kitchen.engine.process(kitchen.outcomes([n for n in range(400) if n not in (1, 3)]), transit)
    assert (kitchen.overdue, kitchen.engine.stats().waiting) == (1, 1)


@pytest.mark.parametrize("first", [QUERY, OUTCOME])
def test_years_of_one_topic_may_come_before_the_other(first):
    kitchen, numbers = Kitchen(), range(0, 1_000_000, 1000)
    for role in (first, QUERY + OUTCOME - first):
        kitchen.engine.process(kitchen.orders(numbers, role))
    stats = kitchen.engine.stats()
    assert (stats.learned, stats.overdue, stats.expired, stats.unmatched) == (1000, 0, 0, 0)


def test_old_queries_that_are_sent_again_do_not_turn_late():
    kitchen, numbers = Kitchen(), range(0, 300_000, 1000)
    for number in numbers:
        kitchen.engine.process(
            Batch.concatenate([kitchen.orders([number]), kitchen.outcomes([number])])
        )
    kitchen.engine.process(kitchen.orders(numbers))
    kitchen.serve(300_000, 300_031)
    kitchen.engine.process(kitchen.outcomes(range(300_001, 300_031)))
    assert (kitchen.overdue, kitchen.engine.stats().corrected) == (0, 0)


def test_an_order_waits_past_a_promise_that_is_longer_than_the_join():
    config, rng = configure(1, {"late": "deadline"}), np.random.default_rng(0)
    times = 6 * HOUR * np.arange(4000)
    ends = times + DAY * rng.normal(128, 25, 4000)
    rows, moments = np.tile(np.arange(4000), 2), np.concatenate([times, ends])
    roles, points = np.repeat([QUERY, OUTCOME], 4000), rng.normal(size=4000)[rows]
    batch = events(config, roles, points, moments, ids=rows, time=times[rows], label_time=moments)
    batch.starts[:, 0] = times[rows] + 153 * DAY
    got = (engine := Engine(config)).process(batch.take(np.argsort(moments)))
    risks = got.targets["late"].among(["1"])[1][2000:]
    assert (engine.stats().expired, engine.stats().learned) == (0, 4000)
    assert risks.mean() == pytest.approx(np.mean(ends - times > 153 * DAY), abs=0.03)


@pytest.mark.parametrize(("join", "is_cut_short"), [({}, False), ({"max_age": "60d"}, True)])
def test_a_query_waits_as_long_as_outcomes_take_unless_a_limit_is_set(join, is_cut_short):
    config, rng = configure(1, {"y": "number"}, join=join, adaptive=False), np.random.default_rng(0)
    times = 6 * HOUR * np.arange(4000)
    moments = np.concatenate([times, times + DAY * rng.gamma(6, 20, 4000)])
    rows, roles = np.tile(np.arange(4000), 2), np.repeat([QUERY, OUTCOME], 4000)
    batch = events(config, roles, rows, rows, ids=rows, time=times[rows], label_time=moments)
    (engine := Engine(config)).process(batch.take(np.argsort(moments)))
    assert engine.stats().expired > 3000 if is_cut_short else engine.stats().expired < 10


@pytest.mark.parametrize(("join", "waiting"), [({}, 1000), ({"max_age": "100d"}, 124)])
def test_while_no_outcome_comes_only_a_limit_that_is_set_ends_a_wait(join, waiting):
    engine, days = Engine(config := configure(1, join=join, adaptive=False)), np.arange(1000)
    engine.process(queries(config, days, time=DAY * days))
    assert engine.stats().waiting == waiting  # with the 23 by which the clock lags


@pytest.mark.parametrize("before", ["query", "sample", "queries", "samples", "reversed"])
def test_a_history_is_tuned_on_whatever_came_before_it(before):
    rng, config = np.random.default_rng(1), configure(2, {"y": "class", "n": "number"})
    points, times = rng.normal(size=(4000, 2)), HOUR * np.arange(4000)
    labels = (rng.random(4000) < 0.06).astype(int), points[:, 0] + rng.normal(size=4000)
    history = samples(config, points, *labels, time=times, label_time=times + 3 * DAY)
    engine, count, now = Engine(config), 100 if before.endswith("s") else 1, 200 * DAY
    if before == "reversed":
        history = history.take(np.arange(4000)[::-1])
    else:
        role, recent = QUERY if "quer" in before else SAMPLE, [each[:count] for each in labels]
        engine.process(events(config, role, points[:count], *recent, prefix="live", time=now))
    engine.process(history)
    got = engine.process(queries(config, rng.normal(size=(500, 2)), time=now))
    assert engine.stats().quality["y"].scored > 3990
    assert got.targets["y"].among(["1"])[1].mean() == pytest.approx(0.06, abs=0.02)
    assert np.isfinite(got.targets["n"].interval).all() and np.isfinite(got.support).all()


@pytest.mark.parametrize("role", [QUERY, SAMPLE, FORGET])
def test_one_record_far_ahead_neither_empties_the_window_nor_keeps_it(role):
    config = configure(1, {"y": "number"}, {"max_age": "6h"}, adaptive=False)
    engine = Engine(config)

    def learn(start, stop):
        minutes = np.arange(start, stop)
        engine.process(samples(config, minutes, minutes, ids=minutes, time=MINUTE * minutes))

    def seen_at(minute):
        asked = events(config, ASK, [0], ids=["probe"], time=MINUTE * minute)
        return engine.process(asked).to_list()[0].window.size

    learn(0, 500)
    engine.process(events(config, role, [0], [0], ids=["odd"], time=500 * MINUTE + 9 * HOUR))
    engine = Engine.from_state(config, engine.state())
    learn(500, 600)
    assert (seen_at(600), engine.stats().too_old) == (360 + (role == SAMPLE), 0)
    learn(600, 1000)
    assert (seen_at(1000), seen_at(1300), seen_at(1400)) == (360, 60, 0)
    assert engine.stats().size < 400


def test_a_backfill_that_is_too_old_displaces_nothing():
    config = configure(1, {"y": "number"}, {"max_age": "6h", "size": 200}, adaptive=False)
    engine, rows = Engine(config), np.arange(100)
    engine.process(samples(config, rows, rows, time=DAY + MINUTE * rows))
    engine.process(samples(config, np.arange(500), np.arange(500), prefix="old", time=0.0))
    assert (engine.stats().size, engine.stats().too_old) == (100, 500)
