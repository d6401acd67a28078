"""Updates, asks and cancels, in any order, and the timers of the items that they concern."""

import itertools

import numpy as np
import pytest

from stream_knn.engine import Engine
from tests.engine.lives import DAY, HOUR, alerts_of, answers_of, life_config, to_batch


def event(status, day, id="a", **fields):
    if "due" in fields:
        fields["due"] *= DAY
    return {"id": id, "status": status, "time": day * DAY} | fields


CREATED = event("created", 0, due=4, km=10.0, carrier="rail")


def others(day):
    """Enough other orders end on this day to carry the watermark to it."""
    ids = [f"other {day} {each}" for each in range(32)]
    created = [event("created", day - 0.5, id, due=day + 9, km=500.0) for id in ids]
    return created + [event("delivered", day, id) for id in ids]


class Shop:
    """With a second target that is not timed, predictions list the window's samples."""

    def __init__(self, late="deadline", k=100, **tables):
        model = {"adaptive": False, "k": k, "scale": "none"}
        targets = {"late": late, "unused": "number"}
        self.config = life_config(targets=targets, model=model, **tables)
        self.engine = Engine(self.config)

    def process(self, *log):
        batch = to_batch(self.config, list(log))
        batch.labels[1][:] = np.nan
        return self.engine.process(batch)

    def send(self, *log):
        answers = answers_of(self.process(*log))
        return answers[answers.id == "a"]

    def sample(self):
        """The label that "a" was learned with and its km, or None if it was not learned."""
        [got] = self.process(event("check", 99, "probe", km=0.0, carrier="rail")).to_list()
        listed = zip(got.neighbors.labels["late"], got.neighbors.distances, strict=True)
        return dict(zip(got.neighbors.ids, listed, strict=True)).get("a")


def test_any_order_of_an_items_events_leaves_it_the_same():
    log = [CREATED, event("packed", 1, km=20.0, due=5), event("shipped", 2, due=6)]
    log += [event(None, 3, km=30.0), event("shipped", 2, due=6)]
    for order in itertools.permutations(log):
        shop = Shop()
        answers = shop.send(*order, event("check", 3.5))
        assert answers.trigger.tolist() == ["query", *["update"] * 4, "ask"]
        assert answers.revision.is_monotonic_increasing and answers.time.is_monotonic_increasing
        assert answers[["status", "due"]].iloc[-1].tolist() == ["shipped", 6 * DAY]
        shop.send(event("delivered", 5.5))
        assert shop.sample() == ("0", 30)


def test_stages_may_be_skipped_or_come_again_and_repeats_change_nothing():
    statuses = ["shipped", "packed", "shipped", "shipped"]
    log = [CREATED, *(event(status, day / 2) for day, status in enumerate(statuses, 1))]
    answers = Shop().send(*log, *log)
    assert answers.status.tolist() == ["created", *statuses, *["shipped"] * 5]
    assert answers.revision.tolist() == [0, 1, 2, 3, 4, *[4] * 5]


@pytest.mark.parametrize(
    ("promise", "day", "due", "label"),
    [("latest", 3, 8, "0"), ("latest", 5, 4, "1"), ("first", 3, 4, "1")],
)
def test_a_new_promise_counts_only_before_the_old_has_passed(promise, day, due, label):
    shop = Shop({"kind": "deadline", "promise": promise})
    answers = shop.send(CREATED, event(None, day, due=8), *others(6), event("delivered", 7))
    assert (answers.due.iloc[-1], shop.sample()[0]) == (due * DAY, label)


@pytest.mark.parametrize("late_news", [event(None, 3, due=8), event("canceled", 3)])
def test_an_item_that_was_taken_for_late_is_withdrawn_by_news_from_before_its_deadline(late_news):
    shop = Shop()
    shop.send(CREATED, *others(5))
    assert shop.sample()[0] == "1"
    shop.send(late_news)
    assert (shop.sample(), shop.engine.stats().past_due) == (None, 0)


@pytest.mark.parametrize("first", [[], others(4.5)], ids=["unnoticed", "noticed"])
def test_canceling_an_overdue_item_leaves_it_late(first):
    shop = Shop()
    shop.send(CREATED, *first, event("canceled", 5), *others(6))
    assert shop.sample()[0] == "1"


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)], ids=["after", "before"])
def test_an_item_that_is_canceled_in_time_is_never_late_and_takes_no_update(order):
    shop = Shop()
    answers = shop.send(*[CREATED, event("canceled", 1)][order], event("shipped", 2), *others(6))
    stats = shop.engine.stats()
    assert (answers.trigger.tolist(), shop.sample()) == (["query"], None)
    assert (stats.canceled, stats.skipped_updates, stats.waiting) == (1, 1, 0)


def test_a_quote_is_answered_but_never_held_or_learned():
    shop = Shop()
    answers = shop.send(CREATED | {"status": "check"}, event("check", 1), *others(6))
    assert (answers.trigger.tolist(), shop.sample()) == (["ask"], None)


def test_an_update_that_waits_is_erased_with_its_item_or_expires():
    shop = Shop(join={"max_age": "2d"})
    shop.send(event("packed", 1), event("packed", 1, "b"), event("erased", 1.5))
    assert shop.engine.stats().early_updates == 1
    shop.send(event("shipped", 2), *others(9))
    assert shop.engine.stats().early_updates == 0


def test_timers_come_each_eighth_of_the_promise_then_thin_out_until_the_item_expires():
    shop = Shop(k=5, watch={}, join={"max_age": "5d"})
    passing = [each for quarter in range(1, 44) for each in others(quarter / 4 + 0.01)]
    predictions = shop.process(CREATED, *passing)
    timers, alerts = answers_of(predictions).query("id == 'a'")[1:], alerts_of(predictions)
    assert (timers.time / DAY).tolist() == [0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 6, 7.5]
    assert (timers.risk[timers.time >= 4 * DAY] == 1).all() and (timers.p10 >= timers.time).all()
    assert alerts.query("id == 'a'").change.tolist()[-2:] == ["overdue", "closed"]


def test_ticks_that_pass_together_give_one_timer_and_the_same_revisions():
    def last_two(days):
        passing = [each for day in days for each in others(day + 0.01)]
        answers = Shop(watch={"every": "6h"}).send(CREATED, *passing, event("shipped", 3.1))
        return len(answers), answers[["time", "revision"]][-2:].to_numpy().tolist()

    expected = [[3 * DAY, 12], [3.1 * DAY, 13]]
    assert last_two(np.arange(1, 13) / 4) == (14, expected)
    assert last_two([3]) == (4, expected)  # The first outcomes move the watermark in two steps.


@pytest.mark.parametrize("ending", ["delivered", "canceled", "erased"])
def test_an_overdue_item_is_announced_once_and_closed_however_it_ends(ending):
    log = [CREATED, CREATED | {"id": "on time"}, event("delivered", 1, "on time"), *others(5)]
    alerts = alerts_of(Shop(watch={}).process(*log, *others(6), event(ending, 6 + HOUR / DAY)))
    alerts = alerts[~alerts.id.str.startswith("other")]
    assert alerts[["id", "change"]].to_numpy().tolist() == [["a", "overdue"], ["a", "closed"]]
    assert alerts.revision.diff().iloc[-1] > 0
