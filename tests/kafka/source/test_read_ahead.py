"""Read-ahead is bounded by decompressed bytes."""

import tracemalloc
import weakref

import pytest

from stream_knn.kafka.source import merge
from stream_knn.kafka.source.decompression import PLAIN_BLOCK_BYTES
from stream_knn.kafka.source.record_batches import RecordBatches
from stream_knn.kafka.worker import load_own_kernels
from tests.kafka.source.reading import (
    CLASSES,
    CODECS,
    DEADLINES,
    Listed,
    Reading,
    ids_of,
    messages,
    outcome,
    record_batch,
)

MEGABYTE = 1 << 20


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
    monkeypatch.setattr(merge, "STEP_BYTES", MEGABYTE)
    reading = Reading(table, {("outcomes", number): count for number in range(3)})
    for buffer in reading.buffers:
        buffer.read_ahead.share = share
        buffer.receive(RecordBatches(data, 0, []), count, count)
    await load_what_is_loaded_once(table, data)

    handed_over, most_held, largest_step = 0, 0, 0
    tracemalloc.start()
    try:
        while step := await reading.step():
            most_held = max(most_held, tracemalloc.get_traced_memory()[0])
            handed_over += sum(len(part.rows or ()) + len(part.failures) for part in step.slices)
            largest_step = max(
                largest_step, size * sum(len(part.rows or ()) for part in step.slices)
            )
    finally:
        tracemalloc.stop()

    assert handed_over == 3 * count
    # Beside its share, a buffer has the blocks that it is cutting, and one message too many.
    assert most_held < 3 * (share + 3 * PLAIN_BLOCK_BYTES + size)
    assert largest_step <= MEGABYTE + size
    assert [buffer.read_ahead.held for buffer in reading.buffers] == [0, 0, 0]


async def load_what_is_loaded_once(table, data):
    load_own_kernels()
    reading = Reading(table, {("outcomes", 0): 0})
    reading.buffers[0].read_ahead.share = MEGABYTE
    reading.buffers[0].receive(packed := RecordBatches(data, 0, []), *[packed.position] * 2)
    await reading.step()


async def test_rows_that_are_wider_than_their_messages_count_in_full():
    table = DEADLINES | {"features": {"x": {"kind": "vector", "size": 1000}}}
    reading = Reading(table, {("outcomes", 0): 5000})
    [buffer] = reading.buffers
    buffer.read_ahead.share = 2 * MEGABYTE
    buffer.receive(Listed(messages([outcome("o", n) for n in range(5000)]), 5000), 5000, 5000)
    await reading.decode()
    assert MEGABYTE < buffer.rows.batch.values.nbytes < 3 * MEGABYTE


async def test_a_buffer_keeps_no_message_alive_that_it_has_handed_over():
    reading, log = Reading(CLASSES, {("outcomes", 0): 200}), padded(100, 1, "values")
    reading.buffers[0].receive(Listed(log, 100), 200, 200)
    references = list(map(weakref.ref, log))
    del log

    count = len(ids_of(await reading.drain()))

    assert 0 < count < 100
    assert [each().offset for each in references if each()] == list(range(count, 100))
