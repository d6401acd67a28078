"""Who speaks for an item, and how much of that has been said. It does no I/O.

One worker *speaks* for each item: it publishes the item's timers and alerts. Among replicas, that
is the owner of the queries partition that the id hashes to. With `fields.key` it is the owner of
the item's shard, who also answers the item's updates and asks.

An outcome on any partition may set off a timer, so the replying cursors cannot tell what has been
said. Each queries partition therefore has a *mark*, which is committed beside its offset: for each
input partition, the offset below which all that concerns its items has been delivered.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple
from zlib import crc32

from aiokafka import TopicPartition

from stream_knn.kafka.cursors import Cursors

OffsetMark = Mapping[TopicPartition, int]
"""An input partition that is left out has had nothing said of it."""

_TOPIC: Final = re.compile(r"([0-9a-f]{8}):([0-9a-f,]*)")


class Duty(NamedTuple):
    """The items that a shard speaks for."""

    partitions: int
    """How many the queries topic has."""
    marks: Mapping[int, OffsetMark]
    """By number, those of them that this worker owns."""


def offsets_of(cursors: Cursors) -> dict[TopicPartition, int]:
    return {partition: each.offset for partition, each in cursors.items()}


def covers(mark: OffsetMark, offsets: OffsetMark) -> bool:
    return all(mark.get(partition, 0) >= offset for partition, offset in offsets.items())


def furthest(first: OffsetMark, second: OffsetMark) -> OffsetMark:
    return {each: max(first.get(each, 0), second.get(each, 0)) for each in {*first, *second}}


def earliest(marks: Iterable[OffsetMark]) -> OffsetMark:
    """What all of them cover."""
    first, *others = marks
    return {each: min([first[each], *(mark.get(each, 0) for mark in others)]) for each in first}


def spell_mark(mark: OffsetMark, counts: Mapping[str, int]) -> str:
    """For each input topic in `counts`, a hash of its name and its offsets, all in hex."""
    parts = []
    for topic, count in counts.items():
        offsets = (mark.get(TopicPartition(topic, number)) for number in range(count))
        spelled = ",".join("" if each is None else f"{each:x}" for each in offsets)
        parts.append(f"{crc32(topic.encode()):08x}:{spelled}")
    return ";".join(parts)


def read_marks(
    texts: Mapping[TopicPartition, str], committed: Cursors, counts: Mapping[str, int], queries: str
) -> dict[int, OffsetMark]:
    """The mark of each partition of the topic `queries`, given the group's commits.

    - A partition with no commit has had nothing said, as in a new group.
    - One whose commit has no mark takes the group's offsets. They were reset, or were committed
      before the config had `[watch]`.
    - Added partitions move items from one to another, so then only what all marks cover is sure.
    """
    count, topics = counts.get(queries, 0), {f"{crc32(each.encode()):08x}": each for each in counts}
    marks: dict[int, OffsetMark] = {}
    has_grown = False
    for number in range(count):
        partition = TopicPartition(queries, number)
        found = _TOPIC.findall(texts.get(partition, ""))
        lists = {topics[name]: offsets.split(",") for name, offsets in found if name in topics}
        if queries in lists:
            has_grown |= len(lists[queries]) < count
            marks[number] = {
                TopicPartition(topic, at): int(offset, 16)
                for topic, offsets in lists.items()
                for at, offset in enumerate(offsets)
                if offset
            }
        elif partition in committed:
            marks[number] = offsets_of(committed)
    if has_grown:
        return dict.fromkeys(range(count), earliest(marks.values()))
    return {number: marks.get(number, {}) for number in range(count)}
