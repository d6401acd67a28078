"""How this worker's copies of the shards compare with those of the group's other members."""

import logging
from collections.abc import Mapping

from aiokafka import TopicPartition

from stream_knn.kafka.assignor import Report, ShardAssignor
from stream_knn.kafka.copies import Summary
from stream_knn.kafka.lineage import Lineage
from stream_knn.kafka.offsets import Offsets
from stream_knn.kafka.routes import Routes
from stream_knn.kafka.store import Store

log = logging.getLogger(__name__)


class Standing:
    def __init__(self, routes: Routes, store: Store, offsets: Offsets) -> None:
        self._routes, self._store, self._offsets = routes, store, offsets
        self.assignor = ShardAssignor(routes.sharded)
        self._counts: Mapping[str, int] = {}
        self._begins: dict[TopicPartition, int] = {}
        self._best_rank: dict[int, int] = {}
        self.outranked: set[int] = set()
        """The shards of which a worker has a better copy, whether or not it is running now."""

    async def survey(self, counts: Mapping[str, int]) -> None:
        """Find what Kafka has dropped, which a copy that is behind can no longer catch up on."""
        self._begins = await self._offsets.beginnings(self._routes.partitions(counts))
        self._counts = counts

    def prepare_report(self) -> None:
        self.assignor.report = self._lineages()

    def is_misreported(self) -> bool:
        """Whether a copy has turned out to know less, or more, than the group was told."""
        report = self.assignor.report
        return any(report.get(n, now).rank != now.rank for n, now in self._lineages().items())

    def note_assignment(self, shards: set[int | None]) -> None:
        report, best = self.assignor.report, self.assignor.best
        for number, lineage in best.items():
            # With no better copy in sight, its worker may just be restarting.
            if number in report and lineage.rank > report[number].rank:
                self._best_rank[number] = lineage.rank
        self.outranked = {
            number
            for number, rank in self._best_rank.items()
            if number in report and rank > report[number].rank
        }
        if served := sorted(each for each in self.outranked if each in shards):
            log.warning(
                "answering for shards %s without all of their history, until the worker that has "
                "it is back",
                served,
            )
        if spared := sorted(self.outranked - shards):
            log.warning(
                "shards %s stay with workers that have more of their history; to share them, copy "
                "those workers' shard snapshots to this state folder while this worker is stopped",
                spared,
            )

    def is_superseded(self, number: int, lineage: Lineage) -> bool:
        best = self.assignor.best.get(number)
        return best is not None and best.supersedes(lineage)

    def _lineages(self) -> Report:
        lineages = {}
        for number in range(self._routes.shard_count(self._counts)):
            shard = self._store.shards.get(number)
            held = shard and Summary(shard.lineage, shard.cursors)
            if summary := held or self._store.copies.summary(number):
                learned = self._routes.feeding(number, (), self._counts)
                lineages[number] = summary.caught_up({p: self._begins[p] for p in learned})
        return lineages
