"""The worker's own record of the replying cursors, for when the group's offsets have expired.

It covers every input partition, because after a stop any of them may come to this worker. It is
used only where the group has no offset, so that moving the group's offsets back still rewinds.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from aiokafka import TopicPartition

from stream_knn.kafka.feed import Cursor


class Replied:
    def __init__(self) -> None:
        self._heard: dict[TopicPartition, Cursor] = {}
        self._restored: dict[TopicPartition, frozenset[Cursor]] = {}

    def restore(self, saved: Iterable[Any]) -> None:
        """Take in one snapshot's record. Those of a folder's shards may be of different ages."""
        for topic, number, offset, mark in saved:
            partition, cursor = TopicPartition(topic, number), Cursor(offset, mark and tuple(mark))
            self._restored[partition] = self._restored.get(partition, frozenset()) | {cursor}

    def update(self, cursors: Mapping[TopicPartition, Cursor]) -> list[TopicPartition]:
        """Note where the cursors stand now. Returns the partitions whose cursor has moved."""
        news = {partition: Cursor(each.offset, each.mark) for partition, each in cursors.items()}
        moved = [each for each in news if news[each] != self._furthest(each)]
        # A new dictionary, since a snapshot may be reading the old one on another thread.
        self._heard = self._heard | news
        return moved

    def candidates(self, partition: TopicPartition) -> list[Cursor]:
        """The furthest first. Any of them may belong to an earlier topic of the same name."""
        if partition in self._heard:
            return [self._heard[partition]]
        return sorted(self._restored.get(partition, ()), key=lambda each: -each.offset)

    def state(self) -> list[Any]:
        cursors = {each: self._furthest(each) for each in self._restored | self._heard}
        return [[*partition, each.offset, each.mark] for partition, each in cursors.items()]

    def _furthest(self, partition: TopicPartition) -> Cursor:
        return next(iter(self.candidates(partition)), Cursor(0))
