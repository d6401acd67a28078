"""The join, deadlines, corrections and forgetting."""

import numpy as np
import pytest

from stream_knn.batch import ASK, FORGET, OUTCOME, QUERY, SAMPLE, Batch
from stream_knn.engine import Engine
from tests.engine.join.reference import Reference
from tests.streams import configure, events, in_pieces, queries

DAY = 86400.0
NAN = np.nan


@pytest.mark.parametrize("seed", range(24))
def test_any_order_and_batching_agrees_with_the_reference_model(seed):
    rng = np.random.default_rng(seed)
    count, ids = 4000, int(rng.choice([8, 60, 600]))
    size, join_size = int(rng.choice([5, 40, 500])), int(rng.choice([4, 50, 5000]))
    max_age, join_max_age = int(rng.choice([15, 300, 9000])), int(rng.choice([20, 200, 9000]))
    config = configure(
        1,
        {"amount": "number", "late": "deadline"},
        {"size": size, "max_age": f"{max_age}s"},
        {"size": join_size, "max_age": f"{join_max_age}s"},
        adaptive=False,
        scale="none",
        k=6,
    )
    roles = rng.choice([QUERY, OUTCOME, SAMPLE, FORGET], count, p=[0.5, 0.35, 0.1, 0.05])
    names = (rng.integers(ids, size=count) + np.arange(count) // 20).astype(str).tolist()
    times = np.arange(count) // 2 + rng.integers(1, 30, count)
    xs, dues = rng.integers(12, size=count), times + rng.integers(0, 60, count)
    amounts = rng.choice([1, 2, NAN], count)
    batch = events(config, roles, xs, amounts, times, ids=names, time=times, label_time=times)
    batch.starts[:, 1] = np.where(roles == OUTCOME, NAN, dues)

    reference, expected = Reference(6, size, max_age, join_size, join_max_age), []
    for role, id, x, time, due, amount in zip(roles, names, xs, times, dues, amounts, strict=True):
        amount = None if np.isnan(amount) else amount
        if role == QUERY:
            expected.append(reference.query(id, x, time, due))
        elif role == OUTCOME:
            reference.outcome(id, time, amount)
        elif role == SAMPLE:
            reference.sample(id, x, time, due, amount)
        else:
            reference.forget(id, time)

    engine = Engine(config)
    got = in_pieces(engine, batch, rng, mean=60)
    for prediction, (nearest, held, learned) in zip(got, expected, strict=True):
        assert prediction.neighbors.ids == [id for _, id, _ in nearest]
        assert prediction.neighbors.distances == [distance for distance, _, _ in nearest]
        for target, labels in prediction.neighbors.labels.items():
            assert labels == [each.get(target) for _, _, each in nearest]
        assert (prediction.window.size, prediction.window.learned) == (held, learned)
    stats = engine.stats()
    for name in ("corrected", "forgotten", "too_old", "overdue", "expired", "unmatched"):
        assert getattr(stats, name) == reference.counts[name], name
    overdue = sum(each.missed_at is not None for each in reference.waiting.values())
    assert (stats.waiting, stats.past_due) == (len(reference.waiting) - overdue, overdue)


class Shop:
    """An engine with one deadline, driven an event at a time. Times are in days."""

    def __init__(self, targets=None):
        targets = targets or {"late": "deadline"}
        # With a target that is not timed, predictions list the window's samples.
        targets = targets | {"unused": "number"} if "late" in targets else targets
        self.config = configure(1, targets, join={}, adaptive=False, scale="none", k=1000)
        self.engine = Engine(self.config)

    def send(self, role, id, day, starts=NAN, labels=None, x=0.0):
        batch = events(self.config, role, [x], ids=[id], time=day * DAY, label_time=day * DAY)
        batch.starts[0, : np.size(starts)] = np.multiply(starts, DAY)
        for column, label in zip(batch.labels, labels or [day * DAY], strict=False):
            column[0] = None if column.dtype == object and labels is None else label
        self.engine.process(batch)

    def deliver_others(self, day, labels=None, count=32):
        """Enough other items are asked about and delivered to move every clock to this day."""
        for role in (QUERY, OUTCOME):
            for number in range(count):
                self.send(role, f"other {day} {number}", day, starts=day + 99, labels=labels)

    def learned(self, target="late"):
        """The labels in the window, less those of `deliver_others`."""
        [got] = self.engine.process(events(self.config, ASK, [0.0], ids=["probe"])).to_list()
        labels = zip(got.neighbors.ids, got.neighbors.labels[target], strict=True)
        return {id: label for id, label in labels if not id.startswith("other ")}


def test_an_item_is_late_once_the_outcomes_pass_its_due_time():
    shop = Shop()
    shop.send(QUERY, "slow", 0, starts=5)
    shop.deliver_others(4)
    assert shop.learned() == {}
    shop.deliver_others(6)
    assert shop.learned() == {"slow": "1"}
    shop.send(OUTCOME, "slow", 20)
    assert (shop.engine.stats().learned, shop.engine.stats().corrected) == (65, 0)


def test_a_stalled_outcomes_feed_marks_nothing_late():
    shop = Shop()
    for day in range(10):
        shop.send(QUERY, f"order {day}", day, starts=day + 2)
    assert shop.learned() == {}
    for day in range(10):
        shop.send(OUTCOME, f"order {day}", day + 1)
    assert shop.learned() == {f"order {day}": "0" for day in range(10)}
    assert shop.engine.stats().overdue == 0


def test_labels_may_be_early_repeated_corrected_or_absent():
    shop = Shop({"y": "class"})
    shop.send(OUTCOME, "early", 0, labels=["a"])
    shop.send(OUTCOME, "stray", 0, labels=["a"])
    for id in ("early", "twice", "corrected", "never"):
        shop.send(QUERY, id, 1)
    for id, label in (("twice", "a"), ("twice", "a"), ("corrected", "a"), ("corrected", "b")):
        shop.send(OUTCOME, id, 2, labels=[label])
    shop.deliver_others(63, ["a"])
    stats = shop.engine.stats()
    assert (stats.learned, stats.corrected, stats.expired, stats.unmatched) == (35, 1, 1, 1)
    assert shop.learned("y") == {"early": "a", "twice": "a", "corrected": "b"}


def test_a_cancelled_order_is_never_late_even_if_its_query_is_repeated():
    shop = Shop()
    shop.send(QUERY, "cancelled", 0, starts=5)
    shop.send(FORGET, "cancelled", 1)
    shop.send(QUERY, "cancelled", 0, starts=5)
    shop.send(QUERY, "kept", 0, starts=5)
    shop.deliver_others(30)
    assert shop.learned() == {"kept": "1"}


def test_other_targets_follow_an_overdue_deadline():
    days = {"kind": "duration", "from": "placed", "to": "delivered", "unit": "d"}
    targets = {"late": "deadline", "very_late": {"kind": "deadline", "grace": "5d"}, "days": days}
    shop = Shop(targets)
    shop.send(QUERY, "slow", 1, starts=[5, 10, 1])
    shop.deliver_others(6)
    assert [shop.learned(each)["slow"] for each in targets] == ["1", None, None]
    shop.deliver_others(11)
    assert [shop.learned(each)["slow"] for each in targets] == ["1", "1", None]
    shop.send(OUTCOME, "slow", 13, labels=[13 * DAY] * 3)
    assert [shop.learned(each)["slow"] for each in targets] == ["1", "1", 12]
    assert shop.engine.stats().learned == 65


def test_queries_without_times_survive_the_first_time_seen():
    shop = Shop({"y": "class"})
    shop.send(QUERY, "a", NAN)
    shop.deliver_others(20_000, ["a"])
    shop.send(OUTCOME, "a", 20_000, labels=["late"])
    assert shop.learned("y") == {"a": "late"}


def test_more_items_fall_due_at_once_than_one_round_holds():
    shop, count = Shop(), 20_000
    batch = queries(shop.config, np.arange(count), time=0.0)
    batch.starts[:, 0] = DAY
    others = [f"other {number}" for number in range(2)]
    asked = events(shop.config, QUERY, [0, 0], ids=others, time=0.0)
    last = events(shop.config, OUTCOME, [0, 0], 2 * DAY, ids=others, label_time=2 * DAY)
    asked.values[:], asked.starts[:] = -count, 9 * DAY
    shop.engine.process(Batch.concatenate([batch, asked, last]))
    assert shop.learned() == {f"q{each}": "1" for each in range(1000)}
    assert shop.engine.stats().learned == count + 2
