"""Read-ahead is bounded by decompressed bytes, and cutting a batch changes no message."""

import random
import tracemalloc
import weakref

import pytest
from aiokafka.errors import CorruptRecordException
from aiokafka.record.legacy_records import LegacyRecordBatchBuilder

from stream_knn.kafka import feed as feed_module
from stream_knn.kafka.decompression import BLOCK_BYTES
from stream_knn.kafka.unpacking import Packed, load_kernel
from tests.kafka.reading import (
    CLASSES,
    DEADLINES,
    Message,
    Reading,
    ids_of,
    messages,
    outcome,
    record_batch,
)

CODECS = {"none": 0, "gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
MEGABYTE = 1 << 20


def unpacked(packed, max_count=100, max_bytes=50_000):
    return [
        [Message(each.offset, each.timestamp, each.key, each.value, each.headers) for each in run]
        for run, _ in packed.runs(max_count, max_bytes)
    ]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("start", [1000, 1003, 2500])
def test_batches_of_any_size_come_in_bounded_runs_of_the_same_messages(codec, start):
    chance = random.Random(start)
    sizes = [chance.choice([0, 1, 60, 130, 9000]) for _ in range(3000)]
    sizes[2000] = 2 * BLOCK_BYTES
    log = [
        Message(at, chance.randrange(10**12), b"%d" % at, b"v" * size or None, [("h", b"1")])
        for at, size in enumerate(sizes, 1000)
    ]
    cuts = [(0, 5), (5, 6), (6, 300), (300, 2990), (2990, 3000)]
    data = b"".join(record_batch(log[begin:end], CODECS[codec]) for begin, end in cuts)

    packed = Packed(data[:-1], start, [])
    runs = unpacked(packed)

    assert packed.position == 3990
    assert [each for run in runs for each in run] == log[start - 1000 : 2990]
    assert max(map(len, runs)) <= 100
    assert max(sum(len(each.value or b"") for each in run[:-1]) for run in runs) < 50_000


def test_messages_in_the_format_before_record_batches_are_read():
    builder = LegacyRecordBatchBuilder(1, 0, MEGABYTE)
    log = [Message(at, 5, b"k", b"v") for at in range(3)]
    for each in log:
        builder.append(each.offset, each.timestamp, each.key, each.value)
    packed = Packed(bytes(builder.build()), 1, [])
    assert (packed.position, unpacked(packed)) == (3, [log[1:2], log[2:]])


def test_a_damaged_batch_is_refused():
    data = record_batch([Message(0, 0, None, b"value")], CODECS["zstd"])
    with pytest.raises(CorruptRecordException, match="offset 0 fails its checksum"):
        unpacked(Packed(data[:-1] + bytes([data[-1] ^ 1]), 0, []))


def padded(count, size, where):
    pad = "p" * size
    events = [
        outcome(f"o{n}", n) | ({"pad": pad} if where == "values" else {}) for n in range(count)
    ]
    log = messages(events)
    for each in log:
        if where == "headers":
            each.headers = [("pad", pad.encode())]
        elif where == "junk":
            each.value = pad.encode()
    return log


@pytest.mark.parametrize("table", [CLASSES, DEADLINES], ids=["classes", "deadlines"])
@pytest.mark.parametrize(
    ("count", "size", "where"),
    [
        (6000, 4000, "values"),
        (27, 900_000, "values"),
        (600, 40_000, "headers"),
        (600, 40_000, "junk"),
    ],
)
async def test_a_backlog_in_single_batches_is_never_held_whole(
    monkeypatch, table, count, size, where
):
    """Three partitions of 24 MB each, against Python's own count of the bytes that are alive."""
    share, data = 2 * MEGABYTE, record_batch(padded(count, size, where), CODECS["zstd"])
    monkeypatch.setattr(feed_module, "STEP_BYTES", MEGABYTE)
    reading = Reading(table, {("outcomes", number): count for number in range(3)})
    for feed in reading.feeds:
        feed.read_ahead.share = share
        feed.receive(Packed(data, 0, []), count, count, count)
    await load_what_is_loaded_once(table, data)

    handed_over, most_held, largest_step = 0, 0, 0
    tracemalloc.start()
    try:
        while step := await reading.step():
            most_held = max(most_held, tracemalloc.get_traced_memory()[0])
            handed_over += sum(len(piece.rows or ()) + len(piece.failures) for piece in step)
            largest_step = max(largest_step, size * sum(len(piece.rows or ()) for piece in step))
    finally:
        tracemalloc.stop()

    assert handed_over == 3 * count
    # Beside its share, a feed has the blocks that it is cutting, and one message too many.
    assert most_held < 3 * (share + 3 * BLOCK_BYTES + size)
    assert largest_step <= MEGABYTE + size
    assert [feed.read_ahead.held for feed in reading.feeds] == [0, 0, 0]


async def load_what_is_loaded_once(table, data):
    load_kernel()
    reading = Reading(table, {("outcomes", 0): 0})
    reading.feeds[0].read_ahead.share = MEGABYTE
    reading.feeds[0].receive(packed := Packed(data, 0, []), *[packed.position] * 3)
    await reading.step()


async def test_rows_that_are_wider_than_their_messages_count_in_full():
    table = DEADLINES | {"features": {"x": {"kind": "vector", "size": 1000}}}
    reading = Reading(table, {("outcomes", 0): 5000})
    [feed] = reading.feeds
    feed.read_ahead.share = 2 * MEGABYTE
    feed.receive(messages([outcome("o", n) for n in range(5000)]), 5000, 5000, 5000)
    await reading.decode()
    assert MEGABYTE < feed.rows.batch.values.nbytes < 3 * MEGABYTE


async def test_a_feed_keeps_no_message_alive_that_it_has_handed_over():
    reading, log = Reading(CLASSES, {("outcomes", 0): 200}), padded(100, 1, "values")
    reading.feeds[0].receive(log, 100, 200, 200)
    references = list(map(weakref.ref, log))
    del log

    count = len(ids_of(await reading.drain()))

    assert 0 < count < 100
    assert [each().offset for each in references if each()] == list(range(count, 100))
