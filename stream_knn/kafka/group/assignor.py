"""Gives each shard to a worker whose copy of it knows the most.

Each member reports the lineage of its copies as it joins, and gets back the best lineage of each
shard. With no shards, or equal copies as in a shared folder, this is Kafka's range assignor.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from aiokafka import TopicPartition
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.coordinator.protocol import (
    ConsumerProtocolMemberAssignment,
    ConsumerProtocolMemberMetadata,
)

from stream_knn.kafka.offsets import Offsets
from stream_knn.kafka.shards.lineage import Lineage
from stream_knn.kafka.shards.manager import ShardManager
from stream_knn.kafka.topology import Counts, Topology

log = logging.getLogger(__name__)

# By shard. A worker leaves out a shard that another worker keeps in the same folder.
CopyReport = dict[int, Lineage]


class ShardAssignor:
    """aiokafka calls `metadata` and `on_assignment` on each member, and `assign` on the leader."""

    # Members must agree on the name, and a rolling upgrade has some that know only this one.
    name = RangePartitionAssignor.name
    version = RangePartitionAssignor.version

    def __init__(self, topology: Topology, manager: ShardManager, offsets: Offsets) -> None:
        self._topology, self._manager, self._offsets = topology, manager, offsets
        self._counts: Counts = {}
        self._begins: dict[TopicPartition, int] = {}
        self._best_rank: dict[int, int] = {}
        self._report: CopyReport = {}
        """What this worker says when it next joins."""
        self._best: CopyReport = {}
        """The best copy of each shard among the members, at the last rebalance."""

    def metadata(self, topics: Iterable[str]) -> Any:
        report = msgspec.msgpack.encode(self._report)
        return ConsumerProtocolMemberMetadata(self.version, list(topics), report)

    def assign(self, cluster: Any, members: Mapping[str, Any]) -> dict[str, Any]:
        reports = {member: _decode(each.user_data) for member, each in members.items()}
        best: CopyReport = {}
        for report in reports.values():
            for number, lineage in report.items():
                best[number] = max(best.get(number, lineage), lineage, key=lambda each: each.rank)
        holders = {
            number: [
                member
                for member, report in sorted(reports.items())
                if report.get(number, lineage).rank == lineage.rank
            ]
            for number, lineage in best.items()
        }
        is_free_choice = all(len(each) == len(members) for each in holders.values())
        owners = {} if is_free_choice else _balance(holders)
        assigned: dict[str, defaultdict[str, list[int]]] = {m: defaultdict(list) for m in members}
        for member, own in RangePartitionAssignor.assign(cluster, members).items():
            for topic, number in own.partitions():
                owner = owners.get(number, member) if topic in self._topology.sharded else member
                assigned[owner][topic].append(number)
        news = msgspec.msgpack.encode(best)
        return {
            member: ConsumerProtocolMemberAssignment(self.version, sorted(own.items()), news)
            for member, own in assigned.items()
        }

    def on_assignment(self, assignment: Any) -> None:
        self._best = _decode(assignment.user_data)

    async def survey(self, counts: Counts) -> None:
        """Find what Kafka has dropped, which a copy that is behind can no longer catch up on."""
        self._begins = await self._offsets.beginnings(self._topology.partitions(counts))
        self._counts = counts

    def prepare_report(self) -> None:
        self._report = self._lineages()

    def is_misreported(self) -> bool:
        """Whether a copy has turned out to know less, or more, than the group was told."""
        report = self._report
        return any(report.get(n, now).rank != now.rank for n, now in self._lineages().items())

    def find_outranked(self, shards: set[int | None]) -> set[int]:
        """Returns the shards of which another worker, running or not, has a better copy."""
        report, best = self._report, self._best
        for number, lineage in best.items():
            # With no better copy in sight, its worker may just be restarting.
            if number in report and lineage.rank > report[number].rank:
                self._best_rank[number] = lineage.rank
        outranked = {
            number
            for number, rank in self._best_rank.items()
            if number in report and rank > report[number].rank
        }
        if served := sorted(each for each in outranked if each in shards):
            log.warning(
                "answering for shards %s without all of their history, until the worker that has "
                "it is back",
                served,
            )
        if spared := sorted(outranked - shards):
            log.warning(
                "shards %s stay with workers that have more of their history; to share them, copy "
                "those workers' shard snapshots to this state folder while this worker is stopped",
                spared,
            )
        return outranked

    def is_superseded(self, number: int, lineage: Lineage) -> bool:
        best = self._best.get(number)
        return best is not None and best.supersedes(lineage)

    def _lineages(self) -> CopyReport:
        lineages = {}
        for number in range(self._topology.shard_count(self._counts)):
            shard = self._manager.shards.get(number)
            if copy := shard or self._manager.catalog.summary(number):
                learned = self._topology.learned_by(number, self._counts)
                begins = {each: self._begins[each] for each in learned}
                lineages[number] = copy.lineage.resuming(copy.cursors, begins)
        return lineages


def _decode(data: bytes | None) -> CopyReport:
    """A member of an earlier release says nothing, and so may be given any shard."""
    try:
        return msgspec.msgpack.decode(data or b"", type=CopyReport)
    except msgspec.DecodeError:
        return {}


def _balance(holders: Mapping[int, list[str]]) -> dict[int, str]:
    """Give each shard to the least busy of its holders, starting with those that have fewest."""
    load: Counter[str] = Counter()
    owners = {}
    for number in sorted(holders, key=lambda each: (len(holders[each]), each)):
        owners[number] = owner = min(holders[number], key=lambda member: load[member])
        load[owner] += 1
    return owners
