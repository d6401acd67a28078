"""Reads and writes the shards' snapshots, and remembers how much each one knows.

A rebalance cannot wait for snapshots to be read, so their summaries are kept in memory. The methods
that take a `SnapshotFiles` use the disk, and are not for the event loop.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from aiokafka import TopicPartition
from msgspec import structs

from stream_knn.config import Config
from stream_knn.errors import ConfigError
from stream_knn.kafka.feed import Cursor
from stream_knn.kafka.lineage import Lineage
from stream_knn.kafka.replied import Replied
from stream_knn.kafka.shard import Shard, cursors_in
from stream_knn.state.directory import SnapshotFiles, shard_slot


class Summary(NamedTuple):
    lineage: Lineage
    cursors: Mapping[TopicPartition, Cursor]

    def caught_up(self, begins: Mapping[TopicPartition, int]) -> Lineage:
        """The lineage after reading what is left of the partitions that begin at `begins`."""
        lineage = self.lineage
        for partition, begin in begins.items():
            lineage = lineage.resuming(self.cursors.get(partition), begin)
        return lineage


NO_COPY = Summary(Lineage(), {})


class _Entry(NamedTuple):
    summary: Summary
    stamp: object
    """That of the files which the summary describes; None while this worker is changing them."""


class Copies:
    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._entries: dict[int | None, _Entry | None] = {}
        self.replied = Replied()

    def slot(self, number: int) -> SnapshotFiles:
        return shard_slot(self._folder, number)

    def summary(self, number: int) -> Summary | None:
        """None if another worker keeps the shard in this same folder."""
        slot = self.slot(number)
        if number not in self._entries:
            return None if slot.exists() else NO_COPY
        if (entry := self._entries[number]) is None:
            return None
        # The entry is looked up again in case a write of this worker's began in between.
        is_known = entry.stamp in (None, slot.stamp()) or self._entries[number] is not entry
        return entry.summary if is_known else None

    def borrow(self, number: int, slot: SnapshotFiles) -> Summary | None:
        """Lock a shard that this worker does not own. None if another worker has the lock."""
        if not slot.lock():
            self._entries[number] = None
            return None
        if (entry := self._entries.get(number)) and entry.stamp == slot.stamp():
            return entry.summary
        stamp, tree = slot.stamp(), slot.load()
        if tree is not None and "lineage" not in tree:  # Only its engine can tell.
            tree["lineage"] = structs.asdict(self.build(number, slot, tree).lineage)
        if tree is not None:
            self.replied.restore(tree.get("replied", ()))
        self._entries[number] = entry = _Entry(_summarize(tree), stamp)
        return entry.summary

    def take_stock(self, shards: int) -> None:
        for number in range(shards):
            slot = self.slot(number)
            try:
                self.borrow(number, slot)
            finally:
                slot.unlock()

    def restore(self, number: int | None, slot: SnapshotFiles) -> Shard:
        stamp, tree = slot.stamp(), slot.load()
        shard = self.build(number, slot, tree)
        if tree is not None:
            self.replied.restore(tree.get("replied", ()))
        self._entries[number] = _Entry(Summary(shard.lineage, dict(shard.cursors)), stamp)
        return shard

    def build(self, number: int | None, slot: SnapshotFiles, tree: dict[str, Any] | None) -> Shard:
        try:
            return Shard(self._config, number, tree)
        except ConfigError as error:
            raise ConfigError(
                f"{slot.current} does not fit this config, and is left as it was: {error}"
            ) from None

    def save(
        self, number: int | None, slot: SnapshotFiles, tree: dict[str, Any], *, purge: bool
    ) -> None:
        entry = self._entries.get(number)
        summary = entry.summary if entry else NO_COPY
        self._entries[number] = _Entry(summary, None)
        try:
            slot.save(tree | {"replied": self.replied.state()}, purge=purge)
            summary = _summarize(tree)
        finally:
            self._entries[number] = _Entry(summary, slot.stamp())

    def remove(self, number: int, slot: SnapshotFiles) -> None:
        self._entries[number] = _Entry(NO_COPY, None)
        slot.remove()


def _summarize(tree: dict[str, Any] | None) -> Summary:
    return NO_COPY if tree is None else Summary(Lineage(**tree["lineage"]), cursors_in(tree))
