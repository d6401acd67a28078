"""Positions in the input partitions. Each partition has two, which need not agree.

Below a shard's *learning* cursor, everything is in its engine. Below the group's *replying* cursor,
every query has its prediction and every unusable message its dead letter.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, Final, NamedTuple

from aiokafka import TopicPartition

NEVER: Final = sys.maxsize  # the replying offset of a partition that another worker replies for


class Cursor(NamedTuple):
    offset: int
    """The next offset to read."""
    fingerprint: tuple[int, int] | None = None
    """The offset and timestamp of a message that was read, by which to recognize the topic."""
    topic_epoch: int = 0
    """How often the topic was found recreated, so that ids made from offsets never repeat."""


Cursors = dict[TopicPartition, Cursor]


def load_cursors(saved: Iterable[Any]) -> Cursors:
    """Read a snapshot's rows, each a topic, a partition, and the fields of a cursor."""
    return {
        TopicPartition(topic, number): Cursor(offset, fingerprint and tuple(fingerprint), *epoch)
        for topic, number, offset, fingerprint, *epoch in saved
    }


class ReplyingCursors:
    """The snapshots' copy of the replying cursors, for when the group's offsets have expired.

    It covers every input partition, because after a stop any of them may come to this worker. It is
    used only where the group has no offset, so that moving the group's offsets back still rewinds.
    """

    def __init__(self) -> None:
        self._current: Cursors = {}
        self._restored: dict[TopicPartition, frozenset[Cursor]] = {}

    def restore(self, saved: Iterable[Any]) -> None:
        """Take in one snapshot's copy. The snapshots of a folder may be of different ages."""
        for partition, cursor in load_cursors(saved).items():
            self._restored[partition] = self._restored.get(partition, frozenset()) | {cursor}

    def update(self, cursors: Mapping[TopicPartition, Cursor]) -> list[TopicPartition]:
        """Note where the cursors stand now. Returns the partitions whose cursor has moved."""
        news = {partition: each._replace(topic_epoch=0) for partition, each in cursors.items()}
        moved = [each for each in news if news[each] != self._furthest(each)]
        # A new dictionary, since a snapshot may be reading the old one on another thread.
        self._current = self._current | news
        return moved

    def candidates(self, partition: TopicPartition) -> list[Cursor]:
        """The furthest first. Any of them may belong to an earlier topic of the same name."""
        if partition in self._current:
            return [self._current[partition]]
        return sorted(self._restored.get(partition, ()), key=lambda each: -each.offset)

    def state(self) -> list[Any]:
        cursors = {each: self._furthest(each) for each in self._restored | self._current}
        return [[*partition, each.offset, each.fingerprint] for partition, each in cursors.items()]

    def _furthest(self, partition: TopicPartition) -> Cursor:
        return next(iter(self.candidates(partition)), Cursor(0))
