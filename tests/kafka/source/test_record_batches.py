"""Cutting a batch changes no message."""

import random

import pytest
from aiokafka.errors import CorruptRecordException
from aiokafka.record.legacy_records import LegacyRecordBatchBuilder

from stream_knn.kafka.source.decompression import PLAIN_BLOCK_BYTES
from stream_knn.kafka.source.record_batches import RecordBatches
from tests.kafka.source.reading import (
    CODECS,
    Message,
    record_batch,
)

MEGABYTE = 1 << 20


def unpacked(batches, max_count=100, max_bytes=50_000):
    return [
        [Message(each.offset, each.timestamp, each.key, each.value, each.headers) for each in run]
        for run, _ in batches.runs(max_count, max_bytes)
    ]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("start", [1000, 1003, 2500])
def test_batches_of_any_size_come_in_bounded_runs_of_the_same_messages(codec, start):
    chance = random.Random(start)
    sizes = [chance.choice([0, 1, 60, 130, 9000]) for _ in range(3000)]
    sizes[2000] = 2 * PLAIN_BLOCK_BYTES
    log = [
        Message(at, chance.randrange(10**12), b"%d" % at, b"v" * size or None, [("h", b"1")])
        for at, size in enumerate(sizes, 1000)
    ]
    cuts = [(0, 5), (5, 6), (6, 300), (300, 2990), (2990, 3000)]
    data = b"".join(record_batch(log[begin:end], CODECS[codec]) for begin, end in cuts)

    batches = RecordBatches(data[:-1], start, [])
    runs = unpacked(batches)

    assert batches.position == 3990
    assert [each for run in runs for each in run] == log[start - 1000 : 2990]
    assert max(map(len, runs)) <= 100
    assert max(sum(len(each.value or b"") for each in run[:-1]) for run in runs) < 50_000


def test_messages_in_the_format_before_record_batches_are_read():
    builder = LegacyRecordBatchBuilder(1, 0, MEGABYTE)
    log = [Message(at, 5, b"k", b"v") for at in range(3)]
    for each in log:
        builder.append(each.offset, each.timestamp, each.key, each.value)
    batches = RecordBatches(bytes(builder.build()), 1, [])
    assert (batches.position, unpacked(batches)) == (3, [log[1:2], log[2:]])


def test_a_damaged_batch_is_refused():
    data = record_batch([Message(0, 0, None, b"value")], CODECS["zstd"])
    with pytest.raises(CorruptRecordException, match="offset 0 fails its checksum"):
        unpacked(RecordBatches(data[:-1] + bytes([data[-1] ^ 1]), 0, []))
