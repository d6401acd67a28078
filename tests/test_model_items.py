"""`Model` follows an item from its query to its end."""

import pandas as pd
import pytest

from stream_knn import ConfigError, Model, RecordError
from stream_knn.records import answers
from tests.records.helpers import PLAIN
from tests.records.lives import LOG, TABLE, at, created, event, row

TEXTBOOK = {"model": {"adaptive": False}}
WATCHED = LOG | TEXTBOOK | {"watch": {"every": "10h"}}


def moment(prediction):
    return prediction.id, prediction.trigger, prediction.status, prediction.revision


def others_end(model, first, last):
    """An order an hour, each delivered at once, which carries the watermark on."""
    for hour in range(first, last):
        assert model.predict_one(created(f"o{hour}", hour)).trigger == "query"
        model.learn_one(event(f"o{hour}", "delivered", hour + 0.5))


@pytest.fixture
def model():
    model = Model.from_config(LOG | TEXTBOOK)
    others_end(model, -10, 0)
    return model


def test_an_update_is_answered_and_an_ask_changes_nothing(model):
    assert moment(model.predict_one(created("a", 0))) == ("a", "query", "created", 0)
    moved = model.update({"id": "a", "time": at(1), "status": "packed", "due_time": at(96)})
    assert moment(moved) == ("a", "update", "packed", 1)
    assert (moved.time, moved.targets["late"].due_time) == (
        "2025-01-01T01:00:00Z",
        "2025-01-05T00:00:00Z",
    )
    asked = model.ask({"id": "a", "time": at(2)})
    assert moment(asked) == ("a", "ask", "packed", 1)
    model.predict_one(created("b", 2))
    assert model.ask({"id": "b", "km": 900}).neighbors != model.ask({"id": "b"}).neighbors
    assert model.ask({"id": "quote", "km": 5}).trigger == "ask"
    assert model.predict_one(event("a", "check", 2)) == asked
    assert model.stats().waiting == 2


def test_an_update_that_comes_early_waits_and_its_query_gets_its_own_answer(model):
    assert model.update(event("a", "shipped", 1)) is None
    assert moment(model.predict_one(created("a", 0))) == ("a", "query", "created", 0)
    assert model.ask({"id": "a"}).status == "shipped"


@pytest.mark.parametrize("call", ["cancel", "learn_one"])
def test_a_canceled_item_is_no_longer_open(model, call):
    model.predict_one(created("a", 0))
    getattr(model, call)(event("a", "canceled", 1))
    assert model.update(event("a", "shipped", 2)) is None
    with pytest.raises(RecordError, match="id: no item 'a' is open"):
        model.ask({"id": "a"})
    blank = model.predict_one(event("a", "shipped", 2))
    assert (blank.trigger, blank.low_support, blank.reasons) == ("update", True, ["not_open"])
    assert (blank.targets["late"].value, blank.targets["late"].eta) == (None, None)


def test_a_table_gets_one_prediction_a_row_and_the_same_as_single_calls():
    records = [event("a", "approved", 1), created("a", 0), event("a", "shipped", 2)]
    records += [event("a", "check", 3), event("nobody", "check", 3), event("b", "shipped", 4)]
    one, many = (Model.from_config(LOG | TEXTBOOK) for _ in range(2))
    found = many.predict_many(pd.DataFrame(records))
    assert found == [one.predict_one(each) for each in records]
    assert [each.trigger for each in found] == ["update", "query", "update", "ask", "ask", "update"]
    assert ["not_open" in each.reasons for each in found] == [1, 0, 0, 0, 1, 1]
    assert many.predict_many(pd.DataFrame([event("a", "shipped", 2)]))[0].revision == 2


@pytest.mark.parametrize("as_table", [False, True])
def test_learning_a_log_takes_only_its_outcomes_for_labels(as_table):
    records = [created(id, 0) for id in "abc"] + [event("a", "shipped", 1), event("a", "check", 2)]
    records += [event("b", "canceled", 3), event("c", "delivered", 4)]
    model = Model.from_config(LOG | TEXTBOOK)
    if as_table:
        model.learn_many(pd.DataFrame(records))
    else:
        for record in records:
            model.learn_one(record)
    asked = model.ask({"id": "a"})
    labels = dict(zip(asked.neighbors.ids, asked.neighbors.labels["late"], strict=True))
    assert (asked.status, model.stats().waiting) == ("shipped", 1)
    assert {id: label for id, label in labels.items() if label} == {"c": "0"}


def test_a_row_with_milestones_is_answered_as_of_its_last():
    model = Model.from_config(TABLE | TEXTBOOK)
    model.learn_many(pd.DataFrame([row("a", "delivered", 0, 1, 2, 3), row("b", "approved", 4, 5)]))
    assert moment(model.ask({"id": "b"})) == ("b", "ask", "approved", 1)
    assert moment(model.update({"id": "b", "shipped_at": at(6)})) == ("b", "update", "shipped", 2)
    assert moment(model.predict_one(row("c", "shipped", 7, 8, 9))) == ("c", "update", "shipped", 2)
    found = model.predict_many(pd.DataFrame([row("d", "approved", 10, 11), row("e", None, 12)]))
    assert list(map(moment, found)) == [("d", "update", "approved", 1), ("e", "query", None, 0)]


def overdue_orders(*ids):
    model = Model.from_config(WATCHED)
    others_end(model, -50, 0)
    for id in ids:
        model.predict_one(created(id, 0, due=30))
    others_end(model, 0, 100)
    return model


def test_timers_and_alerts_wait_until_they_are_taken_once():
    model = overdue_orders("a")
    timers = [each for each in model.take_timers() if each.id == "a"]
    revisions = [each.revision for each in timers]
    assert len(timers) > 2 and revisions == sorted(set(revisions))
    assert {each.trigger for each in timers} == {"timer"}
    model.learn_one(event("a", "delivered", 100))
    changes = [each.change for each in model.take_alerts() if each.id == "a"]
    assert changes[-2:] == ["overdue", "closed"]
    model.take_timers()
    assert (model.take_timers(), model.take_alerts()) == ([], [])


def test_only_the_newest_wait(monkeypatch):
    whole = overdue_orders("a", "b", "c")
    monkeypatch.setattr(answers, "MAX_UNTAKEN_TIMERS", 2)
    monkeypatch.setattr(answers, "MAX_UNTAKEN_ALERTS", 2)
    bounded = overdue_orders("a", "b", "c")
    timers, alerts = whole.take_timers(), whole.take_alerts()
    assert min(len(timers), len(alerts)) > 2
    assert (bounded.take_timers(), bounded.take_alerts()) == (timers[-2:], alerts[-2:])


def test_a_forgotten_item_leaves_only_its_closed_alert():
    model = overdue_orders("a", "b")
    for id in ["a", *(f"o{hour}" for hour in range(-50, 100))]:
        model.forget(id)
    timers = model.take_timers()
    assert {each.id for each in timers} == {"b"}
    assert {id for each in timers for id in each.neighbors.ids} <= {"b"}
    assert [each.change for each in model.take_alerts() if each.id == "a"] == ["closed"]


def test_a_steady_stream_has_no_drift_events(model):
    assert model.take_drift_events() == []


@pytest.mark.parametrize("call", ["update", "cancel"])
def test_changing_an_item_needs_the_join_and_an_id(model, call):
    with pytest.raises(ConfigError, match=f"when.{call}"):
        getattr(Model.from_config(PLAIN), call)({"id": "a"})
    with pytest.raises(RecordError, match="id: is missing"):
        getattr(model, call)({"time": at(1)})
