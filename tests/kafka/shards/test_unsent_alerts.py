"""A shard whose snapshot is written before its alerts are delivered."""

import pytest

from stream_knn.config import load_config
from stream_knn.kafka.cursors import Cursor
from stream_knn.kafka.marks import Duty, offsets_of
from stream_knn.kafka.shards.manager import apply_step, assume_duties
from stream_knn.kafka.shards.shard import Shard
from stream_knn.state.snapshot import read_snapshot, write_snapshot
from tests.kafka.item_log import ONE_TOPIC, WATCHED, created, deliveries
from tests.kafka.orders import DAY
from tests.kafka.source.reading import Reading, deliver, messages

TABLE = WATCHED | ONE_TOPIC
CONFIG = load_config(TABLE)
EVENTS = [created("order-kept", 0), created("order-erased", 0), *deliveries(5 * DAY)]


async def saved_after(events, path):
    """A snapshot of a shard that has applied the events, and the alerts that they raised."""
    reading, shard = Reading(TABLE, {("events", 0): len(events)}), Shard(CONFIG, None, None)
    [buffer] = reading.buffers
    shard.cursors[buffer.partition] = Cursor(0)
    deliver(buffer, messages(events))
    result = apply_step([shard], await reading.step())
    write_snapshot(path, shard.state())
    return read_snapshot(path), alerts_of(result)


def alerts_of(result):
    return [alert for each in result.alerts for alert in each.alerts.to_list()]


def owed(saved, is_delivered):
    shard = Shard(CONFIG, None, saved)
    mark = offsets_of(shard.cursors) if is_delivered else {}
    return alerts_of(assume_duties({shard: Duty(1, {0: mark})}, {}))


@pytest.mark.parametrize("is_delivered", [False, True])
async def test_they_are_sent_after_a_restart_unless_the_mark_covers_them(tmp_path, is_delivered):
    saved, alerts = await saved_after(EVENTS, tmp_path / "snapshot")
    assert [each.change for each in alerts] == ["overdue", "overdue"]
    assert owed(saved, is_delivered) == ([] if is_delivered else alerts)


async def test_a_forgotten_items_alerts_are_not_saved(tmp_path):
    saved, alerts = await saved_after([*EVENTS, "order-erased"], path := tmp_path / "snapshot")
    assert (alerts[-1].id, alerts[-1].change) == ("order-erased", "closed")
    assert [each.id for each in owed(saved, False)] == ["order-kept"]
    assert b"order-erased" not in path.read_bytes()
