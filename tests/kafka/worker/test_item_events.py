"""Updates, asks, cancels, timers and alerts, through one worker."""

import json
from datetime import UTC, datetime

import pytest

from tests.kafka.configs import START
from tests.kafka.item_log import (
    HOUR,
    ONE_TOPIC,
    TEXTBOOK,
    WATCHED,
    created,
    deliveries,
    event,
    replayed,
    send_log,
    synthetic_log,
)
from tests.kafka.orders import DAY

pytestmark = pytest.mark.usefixtures("kafka")


async def test_one_topic_that_serves_every_role_gives_the_results_of_a_replay(service):
    orders, events = service(WATCHED | ONE_TOPIC), synthetic_log(400)
    predictions, alerts = replayed(orders, events)
    orders.send("queries", events, headers={"trace": "t"})

    async with orders.worker():
        await orders.until(orders.is_committed)

    assert orders.read().to_end().values == predictions
    assert orders.read("alerts").to_end().values == alerts
    assert {each["trigger"] for each in predictions} == {"query", "update", "ask", "timer"}
    assert {each["change"] for each in alerts} == {"at_risk", "recovered", "overdue", "closed"}
    for topic in (orders.read(), orders.read("alerts")):
        for message, value in zip(topic.messages, topic.values, strict=True):
            is_reply = value.get("trigger") in ("query", "update", "ask")
            assert message.key().decode() == value["id"]
            assert message.headers() == ([("trace", b"t")] if is_reply else None)
    printed = orders.command("tail", "--alerts", "--no-follow")
    assert list(map(json.loads, printed.splitlines())) == alerts


async def test_events_count_on_any_topic_and_an_ask_for_no_open_item_gets_an_error(service):
    orders = service(WATCHED | TEXTBOOK)
    orders.send("queries", [created("a", 0), created("b", 1), event("never", 9, "check")])
    orders.send("samples", [event("a", 2, "packed"), event("b", 5, "check")])
    orders.send("outcomes", [event("a", 3, "shipped"), event("b", 4, "canceled")])
    orders.send("outcomes", [event("b", 6, "shipped"), event("a", 7, "check")])

    async with orders.worker():
        await orders.until(orders.is_committed)

    replies = orders.read().to_end().values
    assert [(r["id"], r["trigger"], r["revision"]) for r in replies if "error" not in r] == [
        ("a", "query", 0),
        ("b", "query", 0),
        ("a", "update", 1),
        ("a", "update", 2),
        ("a", "ask", 2),
    ]
    errors = {each["id"]: each["error"] for each in replies if "error" in each}
    assert errors.keys() == {"b", "never"} and "no item with this id is open" in errors["b"]
    assert orders.count("dead_letters") == 0


async def test_a_stalled_outcomes_feed_raises_no_alert_and_no_later_timer(service):
    """Every order takes one day of its three, but the last hundred outcomes are never sent."""
    orders, events = service(WATCHED | {"watch": {"every": "6h"}}), []
    for number in range(300):
        id, began = f"o{number}", number * HOUR
        events += [created(id, began, km=number % 50), event(id, began + 60, "packed")]
        events += [event(id, began + DAY + number % 7 * 600, "delivered")] * (number < 200)
    send_log(orders, sorted(events, key=lambda each: each["time"]))

    async with orders.worker():
        await orders.until(orders.is_committed)

    assert orders.count("alerts") == 0
    timers = [each for each in orders.read().to_end().values if each["trigger"] == "timer"]
    last_outcome = datetime.fromtimestamp(START + 200 * HOUR + DAY, UTC)
    assert timers and all(datetime.fromisoformat(each["time"]) < last_outcome for each in timers)


async def test_a_cancel_that_is_read_ahead_keeps_its_item_from_being_overdue(service):
    orders = service(WATCHED | TEXTBOOK | ONE_TOPIC)
    opened = [created("canceled", 0), created("lost", 0)]
    orders.send("queries", [*opened, *deliveries(5 * DAY), event("canceled", DAY, "canceled")])

    async with orders.worker():
        await orders.until(orders.is_committed)

    alerts = orders.read("alerts").to_end().values
    assert [(each["id"], each["change"]) for each in alerts] == [("lost", "overdue")]


async def test_replies_overtake_a_burst_of_timers_but_never_their_own_items(service, monkeypatch):
    monkeypatch.setattr("stream_knn.kafka.sink.publisher.PAUSE_SECONDS", 1)
    orders, count = service(WATCHED | TEXTBOOK | ONE_TOPIC), 3000
    orders.send("queries", [created(f"o{number}", 0) for number in range(count)])

    async with orders.worker():
        await orders.until(orders.is_committed)
        orders.send("queries", deliveries(DAY + HOUR))
        await orders.until(orders.is_committed)
        orders.send("queries", [event("o999", DAY + 2 * HOUR, "packed")])
        await orders.until(orders.is_committed)
        early = list(orders.read().to_end().values)

    assert 0 < sum(each["trigger"] == "timer" for each in early) < count // 10
    assert [each["trigger"] for each in early if each["id"] == "o999"] == [
        "query",
        "timer",
        "update",
    ]
    timers = [each["id"] for each in orders.read().to_end().values if each["trigger"] == "timer"]
    assert sorted(timers) == sorted(f"o{number}" for number in range(count))


async def test_a_change_stream_answers_each_milestone_and_counts_each_message_once(service):
    stages = {"milestones": {"packed": "packed_at", "shipped": "shipped_at"}}
    table = {name: WATCHED[name] for name in ("features", "targets", "kafka")}
    orders = service(table | stages | TEXTBOOK)
    row = {"id": "a", "time": START, "due_time": START + DAY, "km": 1, "carrier": "c"}
    orders.send("queries", [row | {"packed_at": START + 1, "shipped_at": START + 2}])

    async with orders.worker() as worker:
        await orders.until(orders.is_committed)

    replies = orders.read().to_end().values
    assert [each["status"] for each in replies] == [None, "packed", "shipped"]
    assert worker.monitor.messages.total() == 1
