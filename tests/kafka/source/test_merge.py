"""The order of the merge, against plain references."""

import random

import pytest

from stream_knn.kafka.source import merge
from tests.kafka.configs import START
from tests.kafka.source.reading import (
    CLASSES,
    DEADLINES,
    Reading,
    deliver,
    ids_of,
    messages,
    outcome,
    query,
)

MIXED = CLASSES | {
    "when": {"query": {"kind": "query"}, "outcome": {"kind": "outcome"}},
    "kafka": {"topics": {"queries": "events", "outcomes": "events"}},
}


def earliest_head_first(partitions):
    """Each event is (place, is a query, partition, id)."""
    rest, merged = [list(events) for events in partitions], []
    while any(rest):
        merged.append(min(filter(None, rest), key=lambda events: events[0]).pop(0))
    return [event[-1] for event in merged]


def by_time_alone(events):
    """Each event is (time, is a query, partition, id, timestamp). A tombstone has no time."""
    placed, following = [], (float("inf"), False)
    for time, asks, number, id, written in reversed(events):
        following = following if time is None else (time, asks)
        placed.append(
            (*(min((written, False), following) if time is None else following), number, id)
        )
    return placed[::-1]


def with_witnesses(events):
    """Replace the times that later messages of the partition contradict."""
    corrected = []
    for at, (time, asks, number, id, written) in enumerate(events):
        later = [event[0] for event in events[at + 1 :] if event[0] is not None][:32]
        if time is not None and (earlier := [each for each in later if each < time]):
            time = min(time, written)
            if len(earlier) > len(later) / 2:
                time, asks = min((time, asks), (min(earlier), False))
        corrected.append((time, asks, number, id, written))
    return by_time_alone(corrected)


def random_partitions(chance, noise):
    def event(number, at):
        time = None if chance.random() < 0.1 else at // 3 + noise()
        asks = time is not None and chance.random() < 0.5
        return time, asks, number, f"{number}-{at}", at // 3 + chance.randint(-9, 9)

    counts = [chance.randint(0, 120) for _ in range(chance.randint(1, 4))]
    return [[event(number, at) for at in range(count)] for number, count in enumerate(counts)]


async def merged(partitions, chance):
    def message(time, asks, _, id, written):
        if time is None:
            return id, START + written
        event = (
            query(id, time) | {"kind": "query"} if asks else outcome(id, time) | {"kind": "outcome"}
        )
        return event, START + written

    logs = [messages([message(*event) for event in events]) for events in partitions]
    reading = Reading(MIXED, {("events", number): len(log) for number, log in enumerate(logs)})
    return ids_of(await reading.work_off(logs, chance, chance.choice([3, 50])))


@pytest.fixture(params=["whole steps", "steps cut short"])
def step_bytes(request, monkeypatch):
    if request.param == "steps cut short":
        monkeypatch.setattr(merge, "STEP_BYTES", 5000)


@pytest.mark.usefixtures("step_bytes")
@pytest.mark.parametrize("seed", range(50))
async def test_any_arrival_of_an_ordered_backlog_merges_as_taking_the_earliest_head(seed):
    chance = random.Random(seed)
    partitions = random_partitions(chance, lambda: 0)
    assert await merged(partitions, chance) == earliest_head_first(map(by_time_alone, partitions))


@pytest.mark.usefixtures("step_bytes")
@pytest.mark.parametrize("seed", range(50))
async def test_a_disordered_backlog_merges_the_same_however_it_arrives(seed):
    chance = random.Random(seed)
    errors = [*range(-3, 4), *range(-3, 4), 5000, -5000]
    partitions = random_partitions(chance, lambda: chance.choice(errors))
    assert await merged(partitions, chance) == earliest_head_first(map(with_witnesses, partitions))


@pytest.mark.parametrize("table", [CLASSES, DEADLINES], ids=["classes", "deadlines"])
@pytest.mark.parametrize("error", [3 * 3600, 10**7, -(10**8)])
@pytest.mark.parametrize("at", [0, 50, 98])
@pytest.mark.parametrize("topic", ["outcomes", "queries"])
async def test_one_wrong_time_moves_no_other_message(table, error, at, topic):
    events = {
        "outcomes": [outcome(f"o{n}", 2 * n) for n in range(100)],
        "queries": [query(f"q{n}", 2 * n + 1) for n in range(100)],
    }
    events[topic].insert(at, (outcome if topic == "outcomes" else query)("wrong", error))
    logs = list(map(messages, events.values()))
    reading = Reading(table, {(name, 0): len(each) for name, each in events.items()})

    found = ids_of(await reading.work_off(logs, random.Random(0), 20))

    found.remove("wrong")
    assert found == [f"{kind}{n}" for n in range(100) for kind in "oq"]


async def test_a_live_worker_at_the_end_of_its_partitions_waits_for_nothing():
    reading = Reading(DEADLINES, {("outcomes", 0): 0, ("queries", 0): 0})
    outcomes, queries = reading.buffers
    for offset, event in enumerate([outcome("a", 5), "gone", outcome("b", 1)]):
        deliver(outcomes, messages([event], offset))
        deliver(queries, messages([query("q", 0)], offset))
        assert len(ids_of(await reading.drain())) == 2


async def test_more_tombstones_than_memory_allows_hold_up_nothing():
    logs = [
        messages([outcome("first", 0), *["gone"] * 500, outcome("second", 2)]),
        messages([query("between", 1), query("last", 3)]),
    ]
    reading = Reading(CLASSES, {("outcomes", 0): 502, ("queries", 0): 2})
    reading.buffers[0].read_ahead.share = 50_000

    found = ids_of(await reading.work_off(logs, random.Random(0), 100))

    assert found.index("first") < found.index("gone") and found.count("gone") == 500
    assert [id for id in found if id != "gone"] == ["first", "between", "second", "last"]
