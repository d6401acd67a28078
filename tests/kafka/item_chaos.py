"""The synthetic stream of items for `benchmarks/chaos.py`, and its verifier.

Workers race each other and the producer, so no two runs give the same risks. The verifier therefore
follows the *stuck* items, which stay open until the run is over, and so must become overdue.
"""

from collections import defaultdict
from contextlib import suppress

import msgpack

from tests.brokers.client import wait_for
from tests.brokers.service import PATIENCE_SECONDS
from tests.kafka.item_log import BY_SHOP, WATCHED, created, deliveries, event, listed
from tests.kafka.orders import DAY

SHOPS = 12
DAYS = 30
_EVENTS_AN_ITEM = 3
_STUCK_SHARE = 0.1
_CANCELED_SHARE = 0.05


def table(count, keyed):
    return WATCHED | (BY_SHOP if keyed else {}) | {"model": {"adaptive": False, "k": 10}}


def _addressed(record, keyed):
    """With `fields.key`, an event that has no shop goes by its id, and so to any partition."""
    role = "outcomes" if record["status"] == "delivered" else "queries"
    return role, record.get("shop", record["id"]) if keyed else record["id"], record


def synthetic_events(count, per_round, keyed, chance):
    """(role, Kafka key, record) of queries, updates, asks, cancels and outcomes."""
    records, items = [], count // _EVENTS_AN_ITEM
    for number in range(items):
        began, km, draw = number * DAYS * DAY // items, chance.randrange(1000), chance.random()
        id = f"stuck-{number}" if draw < _STUCK_SHARE else f"i{number}"
        shop, took = (
            f"shop-{chance.randrange(SHOPS)}",
            round(DAY * (1 + km / 500 + chance.random())),
        )
        records.append(created(id, began, km=km, shop=shop))
        if draw < _STUCK_SHARE:
            # This update follows its query in one partition, so no revision depends on a race.
            records += [event(id, began, "packed") | {"shop": shop}]
            records += [event(id, began + DAYS * DAY * per_round // count, "check")]
        else:
            end = "canceled" if draw > 1 - _CANCELED_SHARE else "delivered"
            records += [event(id, began + took // 2, "shipped"), event(id, began + took, end)]
    records.sort(key=lambda each: each["time"])
    return [_addressed(each, keyed) for each in records]


def _send(service, producer, records):
    for record in records:
        role, key, _ = _addressed(record, service.config.fields.key is not None)
        producer.produce(getattr(service.topics, role), msgpack.packb(record), key)
    assert producer.flush(PATIENCE_SECONDS) == 0
    wait_for(service.is_committed, PATIENCE_SECONDS)


def _left_after_waiting(find):
    with suppress(TimeoutError):
        wait_for(lambda: not find(), PATIENCE_SECONDS)
    return len(find())


def verify(service, producer):
    sent = [
        msgpack.unpackb(message.value())
        for role in ("queries", "outcomes")
        for message in service.read(role).to_end().messages
    ]
    opened = {each["id"] for each in sent if each["status"] == "created"}
    stuck = {id for id in opened if id.startswith("stuck")}
    # These carry every shard's watermark far past the last due time.
    last = [
        each | {"shop": f"shop-{n}"} if each["status"] == "created" else each
        for n in range(SHOPS)
        for each in deliveries((DAYS + 20) * DAY, f"last-{n}-")
    ]
    for status in ("created", "delivered"):
        _send(service, producer, [each for each in last if each["status"] == status])

    def lacking(ids, role, field, value):
        return lambda: ids - {v["id"] for v in service.read(role).values if v.get(field) == value}

    faults = {
        name: _left_after_waiting(lacking(*wanted))
        for name, wanted in {
            "unanswered": (opened, "predictions", "trigger", "query"),
            "unanswered_updates": (stuck, "predictions", "trigger", "update"),
            "unanswered_asks": (stuck, "predictions", "trigger", "ask"),
            "missing_timers": (stuck, "predictions", "trigger", "timer"),
            "missing_overdue_alerts": (stuck, "alerts", "change", "overdue"),
        }.items()
    }
    ends = [event(id, (DAYS + 21) * DAY, "canceled") for id in sorted(stuck)]
    _send(service, producer, ends)
    faults["never_closed"] = _left_after_waiting(lambda: listed(service.read("alerts").values))

    alerts, revisions = service.read("alerts").to_end().values, defaultdict(set)
    for each in alerts:
        if each["change"] == "overdue" and each["id"] in stuck:
            revisions[each["id"]].add(each["revision"])
    faults["repeats_with_another_revision"] = sum(len(each) > 1 for each in revisions.values())
    faults["dead_letters"] = service.count("dead_letters")
    repeated = len(alerts) - len({(a["id"], a["revision"], a["change"]) for a in alerts})
    counts = {"events": len(sent), "queries": len(opened), "stuck": len(stuck)}
    return {**counts, "alerts": len(alerts), "repeated_alerts": repeated, "faults": faults}
