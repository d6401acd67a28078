"""Keeps the marks of the partitions that this worker speaks for, and hears of the others'."""

from collections.abc import Collection

from aiokafka import TopicPartition

from stream_knn.kafka.cursors import NEVER
from stream_knn.kafka.marks import (
    Duty,
    OffsetMark,
    earliest,
    furthest,
    offsets_of,
    read_marks,
    spell_mark,
)
from stream_knn.kafka.offsets import Commits
from stream_knn.kafka.topology import Counts, Topology


def committed_marks(topology: Topology, commits: Commits, counts: Counts) -> dict[int, OffsetMark]:
    queries = topology.config.kafka.topics.queries
    return read_marks(commits.marks, commits.cursors, topology.input_counts(counts), queries)


class Duties:
    def __init__(self, topology: Topology) -> None:
        self._topology, self._queries = topology, topology.config.kafka.topics.queries
        self._counts: Counts = {}
        self.marks: dict[int, OffsetMark] = {}
        """Those of its own queries partitions, as of the last `advance`."""
        self._others: list[OffsetMark] = [{}]

    def reassign(self, owned: Collection[TopicPartition], commits: Commits, counts: Counts) -> None:
        """What this worker has said may be past what it has committed."""
        topology = self._topology
        said = self.marks if topology.shard_count(counts) == self.count else {}
        marks = committed_marks(topology, commits, counts)
        numbers = [each.partition for each in owned if each.topic == self._queries]
        self._counts = topology.input_counts(counts)
        self.marks = {n: furthest(marks.get(n, {}), said.get(n, {})) for n in numbers}
        self.hear(commits, owned)

    @property
    def count(self) -> int:
        return self._topology.shard_count(self._counts)

    def of_shard(self, number: int | None) -> Duty:
        """Later advances leave it alone."""
        return Duty(
            self.count, dict(self.marks) if number is None else {number: self.marks[number]}
        )

    def advance(self, spoken: OffsetMark) -> None:
        self.marks = {number: furthest(mark, spoken) for number, mark in self.marks.items()}

    def hear(self, commits: Commits, owned: Collection[TopicPartition]) -> None:
        """Take in how far the other workers have spoken and replied."""
        topology, replied = self._topology, offsets_of(commits.cursors)
        marks = committed_marks(topology, commits, self._counts) if topology.has_marks else {}
        self._others = [mark for number, mark in marks.items() if number not in self.marks]
        unowned = [each for each in topology.partitions(self._counts) if each not in owned]
        self._others.append(
            dict.fromkeys(owned, NEVER) | {each: replied.get(each, 0) for each in unowned}
        )

    def delivered(self, shard: int | None) -> OffsetMark:
        """The offsets below which no worker owes anything for a shard's items."""
        if shard is not None:
            return self.marks.get(shard, {})
        return earliest([*self._others, *self.marks.values()])

    def spelled(self) -> dict[TopicPartition, str]:
        """The marks to commit."""
        marks = self.marks if self._topology.has_marks else {}
        return {TopicPartition(self._queries, n): spell_mark(marks[n], self._counts) for n in marks}
