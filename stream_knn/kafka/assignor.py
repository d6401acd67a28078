"""Gives each shard to a worker whose copy of it knows the most.

Each member reports the lineage of its copies as it joins, and hears the best of each shard with its
partitions. Where all copies are equal, as in a shared folder, this is Kafka's range assignor.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.coordinator.protocol import (
    ConsumerProtocolMemberAssignment,
    ConsumerProtocolMemberMetadata,
)

from stream_knn.kafka.lineage import Lineage

# By shard. A worker leaves out a shard that another worker keeps in the same folder.
Report = dict[int, Lineage]


class ShardAssignor:
    """`topics` are those whose partitions go with the shard of the same number."""

    # Members must agree on the name, and a rolling upgrade has some that know only this one.
    name = RangePartitionAssignor.name
    version = RangePartitionAssignor.version

    def __init__(self, topics: Collection[str]) -> None:
        self._topics = topics
        self.report: Report = {}
        """What this worker says when it next joins."""
        self.best: Report = {}
        """The best copy of each shard among the members, at the last rebalance."""

    def metadata(self, topics: Iterable[str]) -> Any:
        report = msgspec.msgpack.encode(self.report)
        return ConsumerProtocolMemberMetadata(self.version, list(topics), report)

    def assign(self, cluster: Any, members: Mapping[str, Any]) -> dict[str, Any]:
        reports = {member: _decode(each.user_data) for member, each in members.items()}
        best = _best_of(reports.values())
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
        shares: dict[str, defaultdict[str, list[int]]] = {m: defaultdict(list) for m in members}
        for member, share in RangePartitionAssignor.assign(cluster, members).items():
            for topic, number in share.partitions():
                owner = owners.get(number, member) if topic in self._topics else member
                shares[owner][topic].append(number)
        news = msgspec.msgpack.encode(best)
        return {
            member: ConsumerProtocolMemberAssignment(self.version, sorted(share.items()), news)
            for member, share in shares.items()
        }

    def on_assignment(self, assignment: Any) -> None:
        self.best = _decode(assignment.user_data)


def _decode(data: bytes | None) -> Report:
    """A member of an earlier release says nothing, and so may be given any shard."""
    try:
        return msgspec.msgpack.decode(data or b"", type=Report)
    except msgspec.DecodeError:
        return {}


def _best_of(reports: Iterable[Report]) -> Report:
    best: Report = {}
    for report in reports:
        for number, lineage in report.items():
            if number not in best or lineage.rank > best[number].rank:
                best[number] = lineage
    return best


def _balance(holders: Mapping[int, list[str]]) -> dict[int, str]:
    """Give each shard to the least busy of its holders, starting with those that have fewest."""
    load: Counter[str] = Counter()
    owners = {}
    for number in sorted(holders, key=lambda each: (len(holders[each]), each)):
        owners[number] = owner = min(holders[number], key=lambda member: load[member])
        load[owner] += 1
    return owners
