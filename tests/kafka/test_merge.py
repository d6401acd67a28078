"""The parts of the hot path that need no broker, against plain references."""

import random

import numpy as np
import pytest
from aiokafka import ConsumerRecord, TopicPartition
from aiokafka.partitioner import DefaultPartitioner

from stream_knn.batch import QUERY, SAMPLE, Batch
from stream_knn.config import load_config
from stream_knn.kafka.feed import Cursor, Feed, Rows, merge_order, take_step
from stream_knn.kafka.partitioner import partitions_of
from tests.kafka.configs import LINE

CONFIG = load_config(LINE)


def earliest_head_first(partitions):
    """Each event is (time, is a query, partition, offset)."""
    rest, merged = [list(events) for events in partitions], []
    while any(rest):
        merged.append(min(filter(None, rest), key=lambda events: events[0]).pop(0))
    return [event[2:] for event in merged]


def as_rows(events):
    times, asks, _, offsets = map(np.array, zip(*events, strict=True))
    batch = Batch.blank(CONFIG, len(events), SAMPLE)
    batch.roles[asks] = QUERY
    batch.time[asks], batch.label_time[~asks] = times[asks], times[~asks]
    records = (ConsumerRecord("t", p, o, 0, 0, None, None, None, 0, 0, ()) for *_, p, o in events)
    order = merge_order(batch, np.zeros(len(events)))
    return Rows(batch, np.fromiter(records, object), offsets, order, np.ones(len(events), bool))


@pytest.mark.parametrize("seed", range(100))
def test_any_arrival_of_a_backlog_merges_as_taking_the_earliest_head(seed):
    chance = random.Random(seed)
    partitions = [
        [
            (at // 3 + chance.randint(-3, 3), chance.random() < 0.5, number, at)
            for at in range(chance.randint(0, 40))
        ]
        for number in range(chance.randint(1, 4))
    ]
    feeds = [
        Feed(TopicPartition("t", number), Cursor(0), 0, fetched_to=0, end=len(events))
        for number, events in enumerate(partitions)
    ]
    merged = []
    while any(feed.cursor.offset < feed.end for feed in feeds):
        feed = chance.choice(feeds)
        arrived = partitions[feed.partition.partition][feed.fetched_to :][: chance.randint(1, 9)]
        if feed.rows is None and arrived:
            feed.rows, feed.fetched_to = as_rows(arrived), feed.fetched_to + len(arrived)
        if parts := [piece.rows for piece in take_step(feeds)]:
            merged += [(each.partition, each.offset) for each in Rows.merge(parts).records]

    assert merged == earliest_head_first(partitions)


def test_keys_go_where_the_java_client_puts_them():
    chance = random.Random(1)
    keys = [chance.randbytes(length) for length in range(40) for _ in range(20)]
    for count in (1, 6, 1009):
        expected = [DefaultPartitioner()(key, range(count), ()) for key in keys]
        assert partitions_of(keys, count).tolist() == expected
    assert 0 <= partitions_of([b"a", None], 3)[1] < 3
