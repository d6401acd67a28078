"""One worker speaks for each item, and nothing that it owes is lost when it dies."""

import shutil
import signal
import time
from collections import Counter

import pytest

from tests.brokers.client import wait_for
from tests.brokers.service import QUICK_TIMERS, SHORT_SESSION
from tests.kafka.configs import START
from tests.kafka.item_log import (
    BY_SHOP,
    HOUR,
    ONE_TOPIC,
    WATCHED,
    created,
    deliveries,
    event,
    listed,
    replayed,
    send_log,
    synthetic_log,
    without_repeats,
)
from tests.kafka.orders import DAY, write_csv

pytestmark = pytest.mark.usefixtures("kafka")

QUICK = QUICK_TIMERS | SHORT_SESSION


def published(service):
    return service.read().to_end().values, service.read("alerts").to_end().values


def by_item(values):
    return sorted(values, key=lambda each: (each["id"], each["revision"], each["time"]))


def kill(worker):
    worker.kill()
    worker.wait()


def wait_until_shared(service, workers):
    def replies_for(worker):
        return worker.log.rpartition("partitions to reply for: ")[2]

    wait_for(lambda: all(f"1 of {service.topics.queries}" in replies_for(w) for w in workers))


def test_a_backlog_gives_the_results_of_a_replay_across_kills(service):
    orders, events = service(WATCHED), synthetic_log(1500)
    predictions, alerts = replayed(orders, events)
    send_log(orders, events)
    small_steps = QUICK | {"stream_knn.kafka.source.merge.STEP_BYTES": 50_000}

    for share in (0.2, 0.6):
        worker = orders.fork("--snapshot-every", 0.05, constants=small_steps)
        worker.until(lambda: len(orders.read().values) > share * len(predictions))  # noqa: B023
        kill(worker)
    worker = orders.fork(constants=small_steps)
    worker.until(orders.is_committed)
    worker.stop()

    assert tuple(map(without_repeats, published(orders))) == (predictions, alerts)


def test_a_replica_says_all_that_a_dead_one_left_unsaid(service):
    """The events of one partition apply in one order, so both replicas compute the same."""
    orders, events = service(WATCHED | ONE_TOPIC, partitions=2), synthetic_log(600)
    predictions, alerts = replayed(orders, events)
    workers = [orders.fork(state=orders.folder / name, constants=QUICK) for name in "ab"]
    wait_until_shared(orders, workers)
    half = len(events) // 2
    orders.send("queries", events[:half], partition=0)
    wait_for(orders.is_committed)
    assert all(each.until(lambda: each.metric("stream_knn_alerts_total")) for each in workers)  # noqa: B023
    assert without_repeats(orders.read("alerts").to_end().values) == orders.read("alerts").values

    # The one that replies for the events dies, and the other reads on past all of them.
    workers.sort(key=lambda each: each.metric("stream_knn_latency_seconds_count"))
    kill(workers.pop())
    orders.send("queries", events[half:], partition=0)
    workers[0].until(orders.is_committed)
    workers[0].stop()

    found = [by_item(without_repeats(each)) for each in published(orders)]
    assert found[1] == by_item(alerts)
    # An ask is answered as its item stands by then.
    assert [each for each in found[0] if each["trigger"] != "ask"] == by_item(
        each for each in predictions if each["trigger"] != "ask"
    )


@pytest.mark.parametrize("folders", ["aa", "ab"], ids=["shared folder", "a folder each"])
def test_shards_answer_each_event_once_wherever_it_comes_and_lose_none_in_a_kill(service, folders):
    orders, events = service(WATCHED | BY_SHOP, partitions=2), synthetic_log(500)
    half, options = len(events) // 2, ("--snapshot-every", 0.05)
    send_log(orders, [*events[:half], event("never", events[half]["time"] - START, "check")])
    eager = QUICK | {"stream_knn.kafka.worker.HANDOVER_SECONDS": 0.5}  # for standby copies
    workers = [orders.fork(*options, state=orders.folder / n, constants=eager) for n in folders]
    wait_until_shared(orders, workers)
    wait_for(orders.is_committed)
    for worker in workers:
        worker.until(lambda: not worker.metric("stream_knn_lag"))  # noqa: B023

    def answered():
        replies = orders.read().to_end().values
        return Counter((r["id"], r.get("trigger")) for r in replies if r.get("trigger") != "timer")

    def asked(events):
        triggers = {"created": "query", "packed": "update", "shipped": "update", "check": "ask"}
        return Counter((e["id"], triggers[e["status"]]) for e in events if e["status"] in triggers)

    expected = asked(events[:half]) + Counter([("never", None)])
    wait_for(lambda: answered() >= expected)
    assert answered() == expected

    # The rest comes while both are frozen with no fetch in flight, and so is merged in order.
    for worker in workers:
        worker.send_signal(signal.SIGSTOP)
    time.sleep(0.2)
    send_log(orders, events[half:])
    kill(workers.pop())
    workers[0].send_signal(signal.SIGCONT)
    workers[0].until(lambda: workers[0].metric("stream_knn_shards") == 2 and orders.is_committed())
    workers[0].until(lambda: not workers[0].metric("stream_knn_lag"))
    workers[0].stop()

    queries = [m for m in orders.read("queries").to_end().messages if m.key().startswith(b"s")]
    homes, wanted = {m.key().decode(): m.partition() for m in queries}, ([], [])
    for shard in range(2):
        own = [
            e for e in events if e["status"] != "check" and homes.get(e.get("shop"), shard) == shard
        ]
        for total, part in zip(wanted, replayed(orders, own), strict=True):
            total += part
    for found, expected in zip(published(orders), wanted, strict=True):
        unasked = [each for each in found if each.get("trigger") != "ask"]
        assert expected and by_item(without_repeats(unasked)) == by_item(expected)
    assert answered()["never", None] == 1
    assert answered() >= asked(events)


@pytest.mark.parametrize("table", [{}, BY_SHOP], ids=["replicas", "shards"])
async def test_a_rebuild_sends_no_history_and_goes_on_from_there(service, table):
    orders, events = service(WATCHED | table), synthetic_log(400)
    send_log(orders, events[: len(events) // 2])
    async with orders.worker():
        await orders.until(orders.is_committed)
    shutil.rmtree(orders.state)
    send_log(orders, events[len(events) // 2 :])

    async with orders.worker():
        await orders.until(orders.is_committed)

    assert published(orders) == replayed(orders, events)


async def test_a_warm_start_sends_no_history_though_the_topics_hold_it(service):
    orders, events = service(WATCHED | {"join": {"max_age": "4d"}}), synthetic_log(600)
    history = events[: len(events) * 3 // 4]
    said = {
        (v["id"], v["revision"]) for part in replayed(orders, history, as_seed=True) for v in part
    }
    send_log(orders, events)

    async with orders.worker():
        await orders.until(orders.is_committed)

    predictions, alerts = published(orders)
    timers = [each for each in predictions if each.get("trigger") == "timer"]
    ended = {each["id"] for each in history if each["status"] in ("delivered", "canceled")}
    for sent in (timers, alerts):
        assert sent and not said & {(each["id"], each["revision"]) for each in sent}
        assert not ended & {each["id"] for each in sent}


async def test_one_shard_speaks_for_an_item_that_a_warm_start_gave_to_all(service):
    orders = service(WATCHED | BY_SHOP, partitions=2)
    shops = ("s0", "s1", "s2", "s3")
    history = [created(f"w-{shop}", 0, shop=shop) for shop in shops]
    history += [each | {"shop": "s0"} for each in deliveries(HOUR)]
    file = write_csv(orders.folder / "history.csv", history)
    orders.command("replay", file, "--save-state", orders.state)
    events = [event(f"w-{s}", DAY, status) for status in ("packed", "check") for s in shops]
    events += [each | {"shop": s} for s in shops for each in deliveries(4 * DAY, s)]
    send_log(orders, sorted(events, key=lambda each: each["time"]))

    async with orders.worker():
        await orders.until(orders.is_committed)

    predictions, alerts = ([v for v in each if v["id"][0] == "w"] for each in published(orders))
    triggers = Counter(each["trigger"] for each in predictions)
    assert triggers["update"] == triggers["ask"] == len(shops)
    overdue = [each["id"] for each in alerts if each["change"] == "overdue"]
    assert sorted(overdue) == [f"w-{shop}" for shop in shops]


async def test_an_item_that_another_speaker_called_at_risk_is_closed_when_it_ends(service):
    orders = service(WATCHED | ONE_TOPIC, partitions=2)
    ids = ["ended", "ends later", "stays open"]
    send_log(orders, [*(created(id, 0) for id in ids), event("ended", HOUR, "delivered")])
    # As a replica would have, whose risks were a little higher.
    theirs = [{"id": id, "change": "at_risk", "revision": 0} for id in ids]
    orders.send("alerts", theirs, partitioner="murmur2")

    async with orders.worker():
        await orders.until(lambda: listed(orders.read("alerts").values) == set(ids[1:]))
        send_log(orders, [event("ends later", 2 * HOUR, "canceled")])
        await orders.until(lambda: listed(orders.read("alerts").values) == set(ids[2:]))

    closings = [each for each in published(orders)[1] if each["change"] == "closed"]
    assert sorted((each["id"], each["revision"]) for each in closings) == [(i, 1) for i in ids[:2]]


async def test_an_alert_that_the_mark_covers_is_sent_if_the_topic_turns_out_to_lack_it(service):
    """As when the last speaker had read the same messages in another order."""
    orders = service(WATCHED | ONE_TOPIC)
    events = [created("said", 0), created("unsaid", 1), *deliveries(5 * DAY)]
    _, alerts = replayed(orders, events)
    send_log(orders, events[:2])
    async with orders.worker():
        await orders.until(orders.is_committed)
    send_log(orders, events[2:])
    orders.send("alerts", alerts[:1])
    orders.client.commit(orders.name, orders.topics.queries, len(events))

    async with orders.worker():
        await orders.until(lambda: "unsaid" in orders.read("alerts").first)

    assert published(orders)[1] == alerts
