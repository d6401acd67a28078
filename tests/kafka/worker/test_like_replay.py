"""With one partition a topic, a backlog gives the predictions of `replay`."""

import time
import tomllib

import msgspec
import pytest

from examples.flights.stream import write_flights
from tests.brokers.service import ROOT
from tests.kafka.configs import START, ids
from tests.kafka.orders import DAY, ORDERS, outcomes_of, queries_of, synthetic_orders, write_csv

pytestmark = pytest.mark.usefixtures("kafka")


async def assert_like_replay(service, file):
    replayed = service.folder / "replayed.jsonl"
    service.command("replay", file, "--predictions", replayed)
    expected = list(map(msgspec.json.decode, replayed.read_bytes().splitlines()))
    async with service.worker():
        await service.until(lambda: len(service.read().values) >= len(expected))
    for found, wanted in zip(service.read().values, expected, strict=True):
        assert found == wanted
    assert service.count("dead_letters") == 0
    return len(expected)


async def test_the_flights_as_samples_and_queries(service, tmp_path):
    table = tomllib.loads((ROOT / "examples/flights/flights.toml").read_text())
    flights = service(table)
    write_flights(file := tmp_path / "flights.csv")
    for role in ("samples", "queries"):
        flights.command("send", file, "--as", role)
    assert await assert_like_replay(flights, file) == 100_000


async def test_orders_as_queries_and_outcomes(service, tmp_path):
    orders, file = service(ORDERS), write_csv(tmp_path / "orders.csv", synthetic_orders(12_000))
    for role in ("queries", "outcomes"):
        orders.command("send", file, "--as", role)
    assert await assert_like_replay(orders, file) == 12_000


async def test_orders_as_status_events_on_one_topic(service, tmp_path):
    when = {"query": {"status": "created"}, "outcome": {"status": "delivered"}}
    topics = {"queries": "events", "outcomes": "events"}
    orders = service(ORDERS | {"when": when, "kafka": {"topics": topics}})
    rows = synthetic_orders(12_000)
    events = [{**each, "status": "delivered"} for each in outcomes_of(rows)]
    events += [{**each, "status": "created"} for each in queries_of(rows)]
    events += [{"id": each["id"], "time": each["time"] + 1, "status": "shipped"} for each in rows]
    events.sort(key=lambda event: event.get("label_time") or event["time"])
    orders.send("queries", events)
    assert await assert_like_replay(orders, write_csv(tmp_path / "events.csv", events)) == 12_000


@pytest.mark.parametrize("count", [1, 5000], ids=["one", "more than a chunk"])
async def test_tombstones_in_a_backlog_neither_hold_up_outcomes_nor_overtake_their_items(
    service, count
):
    orders = service(ORDERS)
    item = {"due_time": START + 400 * DAY, "km": 1, "kg": 1, "carrier": "c"}
    days = {"forgotten": 0, "kept": 1, "much later": 200}
    orders.send(
        "queries", [item | {"id": id, "time": START + day * DAY} for id, day in days.items()]
    )
    tombstones = [(id, None) for id in ["forgotten", *["nobody"] * count]]
    first, second = (
        {"id": id, "label_time": START + 2 * DAY, "days": 1} for id in ("forgotten", "kept")
    )
    orders.send("outcomes", [first, *tombstones, second])

    async with orders.worker():
        [answer] = await orders.answers(["much later"])

    assert answer["neighbors"]["ids"] == ["kept"]


async def test_a_week_without_outcomes_makes_nothing_late(service):
    orders = service(ORDERS | {"model": {"adaptive": False, "k": 500}})
    times = [START + hour * 3600 for hour in range(14 * 24)]
    rows = [
        {"id": f"o{t}", "time": t, "due_time": t + 2 * DAY, "km": t % 97, "kg": 1, "carrier": "c"}
        | {"label_time": t + DAY, "days": 1}
        for t in times
    ]
    outcomes = outcomes_of(rows)
    orders.send("outcomes", outcomes[: 5 * 24])
    orders.send("queries", queries_of(rows))

    async with orders.worker():
        stalled = await orders.answers(ids(rows))
        orders.send("outcomes", outcomes[5 * 24 :])
        probe = queries_of(rows)[-1]
        while (caught_up := await orders.ask(probe))["window"]["size"] < len(rows):
            pass

    assert stalled[-1]["window"]["size"] == 5 * 24
    for answer in (*stalled, caught_up):
        assert "1" not in answer["neighbors"]["labels"]["late"]
    assert len(caught_up["neighbors"]["ids"]) == len(rows)


async def test_nothing_is_overdue_before_its_time_whatever_the_producers_clocks_say(service):
    orders, now = service(ORDERS), round(time.time())
    item = {"time": now, "due_time": now + 1800, "km": 1, "kg": 1, "carrier": "c"}
    rows = [item | {"id": f"o{number}"} for number in range(100)]
    ahead = now + 3000  # a broker refuses timestamps that are over an hour ahead
    orders.send("queries", rows)
    outcomes = [{"id": id, "label_time": ahead, "days": 1} for id in ids(rows[:50])]
    orders.send("outcomes", outcomes, timestamp=1000 * ahead)

    async with orders.worker():
        while (answer := await orders.ask(item))["window"]["size"] < 50:
            pass

    assert answer["window"]["size"] == 50
