"""What the worker tells the engine of labels that it has not applied, or cannot read yet."""

import math
import random

import msgpack
import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from stream_knn.kafka.connection import client_options
from stream_knn.kafka.source.fetcher import Fetcher, doubt_old_ends
from stream_knn.kafka.source.merge import BURST_WAIT_SECONDS
from tests.kafka.configs import START
from tests.kafka.source.reading import (
    CLASSES,
    DEADLINES,
    Listed,
    Reading,
    deliver,
    ids_of,
    merged,
    messages,
    outcome,
    query,
)

THREE_PARTITIONS = {("outcomes", 0): 0, ("outcomes", 1): 0, ("queries", 0): 0}


def labels_at(times, first=0):
    return messages([outcome(f"o{time}", time) for time in times], first)


def hashed(id):
    return xxh3_64_intdigest(id.encode())


def awaited(transit):
    assert (transit.awaited_ids.dtype, transit.awaited_times.dtype) == (np.int64, np.float64)
    ids, times = transit.awaited_ids.view(np.uint64), transit.awaited_times - START
    return set(zip(ids.tolist(), times.tolist(), strict=True))


async def watermark_of_a_query(reading):
    """The query must be applied at once, whatever the other partitions are doing."""
    queries = reading.buffers[-1]
    deliver(queries, messages([query("q", 10**6)], queries.fetched_to))
    rows, transit = (await reading.drain())[-1]
    assert rows.batch.ids[-1] == "q"
    return transit.watermark_limit - START


async def test_an_open_transaction_holds_the_watermark_until_its_marker_is_read():
    reading = Reading(DEADLINES, THREE_PARTITIONS)
    first, second, _ = reading.buffers
    deliver(first, labels_at(range(100)))
    deliver(second, labels_at(range(200)))
    assert await watermark_of_a_query(reading) == math.inf

    deliver(second, [], open_offsets=5)
    assert await watermark_of_a_query(reading) == 176
    deliver(first, [], open_offsets=1)
    assert await watermark_of_a_query(reading) == 76

    first.receive(Listed([], 102), end=102, high_watermark=102)
    assert await watermark_of_a_query(reading) == 176
    second.receive(Listed(labels_at(range(200, 205), 200), 206), end=206, high_watermark=206)
    assert await watermark_of_a_query(reading) == math.inf


@pytest.mark.parametrize("error", [10**6, -(10**6)])
async def test_one_wrong_time_does_not_move_the_watermark(error):
    reading = Reading(DEADLINES, {("outcomes", 0): 0, ("queries", 0): 0})
    deliver(reading.buffers[0], labels_at([7] * 10 + [error]), open_offsets=1)
    assert await watermark_of_a_query(reading) == 7


async def test_labels_stamped_after_their_writing_do_not_advance_the_watermark():
    reading = Reading(DEADLINES, {("outcomes", 0): 0, ("queries", 0): 0})
    ahead = messages([outcome("o", 3600)] * 40, written=START + 5)
    deliver(reading.buffers[0], ahead, open_offsets=1)
    assert await watermark_of_a_query(reading) == 5


async def test_a_partition_of_labels_holds_the_watermark_until_its_end_is_known():
    reading = Reading(DEADLINES, {("samples", 0): 0, ("queries", 1): 0, ("queries", 0): 0})
    samples, other_queries, _ = reading.buffers
    assert await watermark_of_a_query(reading) == -math.inf

    deliver(samples, messages([query(id, 0) | outcome(id, 9) for id in "st"]))
    assert await watermark_of_a_query(reading) == math.inf
    deliver(other_queries, [], open_offsets=3)
    assert await watermark_of_a_query(reading) == math.inf

    samples.doubt_end()
    assert await watermark_of_a_query(reading) == 9
    deliver(samples, [])
    assert await watermark_of_a_query(reading) == math.inf


@pytest.mark.parametrize(("behind", "expected"), [(0.5, math.inf), (5, 3)])
async def test_an_end_that_is_far_older_than_the_others_holds_the_watermark(behind, expected):
    reading = Reading(DEADLINES, THREE_PARTITIONS)
    silent, other, _ = reading.buffers
    deliver(silent, labels_at([3, 4]))
    deliver(other, labels_at([1]))
    silent.asked_at, other.asked_at = 100 - behind, 100
    doubt_old_ends(reading.buffers)
    assert await watermark_of_a_query(reading) == expected


async def test_a_burst_of_outcomes_waits_until_the_other_partitions_are_asked_again():
    reading = Reading(DEADLINES, THREE_PARTITIONS)
    first, second, _ = reading.buffers
    for buffer in reading.buffers:
        deliver(buffer, [])
        buffer.asked_at = 100.0
    first.grew_at = 100.0
    deliver(first, labels_at(range(0, 6000, 60)))
    assert not ids_of(await reading.drain())

    deliver(second, labels_at(range(30, 6000, 60)))
    first.asked_at = second.asked_at = 100 + BURST_WAIT_SECONDS
    assert ids_of(await reading.drain()) == [f"o{time}" for time in range(0, 6000, 30)]


async def test_outcomes_that_come_as_they_happen_wait_for_nothing():
    reading = Reading(DEADLINES, THREE_PARTITIONS)
    first = reading.buffers[0]
    for buffer in reading.buffers:
        deliver(buffer, [])
    deliver(first, labels_at(range(40)))
    await reading.drain()
    first.grew_at = 100.0
    deliver(first, labels_at(range(40, 50), 40))
    assert len(ids_of(await reading.drain())) == 10


@pytest.mark.parametrize("seed", range(3))
async def test_every_step_lists_the_labels_in_it_and_a_lookahead_of_each_partition(seed):
    chance = random.Random(seed)
    # The second partition lies after all else, so for long it gives no part.
    times = [[*range(3000, 9000), *range(3000)], range(20_000, 25_000)]
    logs = [*map(labels_at, times), messages([query(f"q{n}", n) for n in range(10_000)])]
    reading = Reading(DEADLINES, dict(zip(THREE_PARTITIONS, map(len, logs), strict=True)))

    applied = await reading.work_off(logs, chance, 1500)

    waiting = [[(hashed(f"o{time}"), time) for time in each] for each in times]
    assert len(applied) > 2
    for rows, transit in applied:
        listed, in_step = awaited(transit), set(map(hashed, rows.batch.ids))
        assert listed <= set().union(*waiting)
        for labels in waiting:
            count = sum(id in in_step for id, _ in labels)
            assert listed >= set(labels[: count + 4096])
            del labels[:count]
    assert waiting == [[], []]


async def test_a_transit_is_of_the_moment_when_its_step_was_taken():
    reading = Reading(DEADLINES, {("outcomes", 0): 0})
    [buffer] = reading.buffers
    deliver(buffer, messages([outcome("a", 1), ("gone", -0.001)], written=START + 2.5), 1)
    step = await reading.step()
    deliver(buffer, labels_at([50], 2))
    [(_, later)] = await reading.drain()

    _, transit = merged(step)

    assert (transit.watermark_limit, awaited(transit)) == (-math.inf, {(hashed("a"), 1)})
    np.testing.assert_array_equal(transit.timestamps, [START + 2.5, np.nan])
    assert (later.watermark_limit, awaited(later)) == (math.inf, {(hashed("o50"), 50)})


async def test_without_a_deadline_no_label_is_awaited():
    reading = Reading(CLASSES, {("outcomes", 0): 1000})
    reading.buffers[0].receive(Listed(labels_at(range(100)), 100), 1000, 1000)
    applied = await reading.drain()
    assert len(ids_of(applied)) > 50 and not awaited(applied[0][1])


@pytest.fixture
async def followed(kafka, service):
    """A topic of outcomes on Apache Kafka, and a way to fetch it until a condition holds."""
    orders = service(DEADLINES)
    topic = orders.topics.outcomes
    reading = Reading(orders.table, {(topic, 0): 0})
    [buffer] = reading.buffers
    fetcher = Fetcher(client_options(orders.config.kafka), [topic])
    await fetcher.start()
    fetcher.assign([buffer])

    async def until(condition):
        for _ in range(600):
            await fetcher.poll(wait=True)
            await reading.drain()
            if condition():
                return
        raise AssertionError(f"the buffer stays at {buffer.cursor}, {buffer.watermark}")

    yield orders, buffer, until
    await fetcher.stop()


async def test_on_a_broker_transactions_and_failed_fetches_hold_the_watermark(followed):
    orders, buffer, until = followed
    producer = orders.client.producer(transactional_id=orders.name)
    producer.init_transactions()
    orders.send("outcomes", [outcome("first", 1)] * 2)
    await until(lambda: buffer.cursor.offset == 2 and buffer.watermark == math.inf)

    for finish, end in [(producer.abort_transaction, 4), (producer.commit_transaction, 6)]:
        producer.begin_transaction()
        producer.produce(buffer.partition.topic, msgpack.packb(outcome("second", -end)))
        producer.flush()
        await until(lambda: buffer.watermark == START + 1)
        finish()
        await until(lambda end=end: buffer.cursor.offset == end and buffer.watermark == math.inf)

    orders.client.delete(buffer.partition.topic)
    await until(lambda: buffer.watermark == START - 6)
