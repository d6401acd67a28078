"""A step's rows where a config follows items, each with its origin and what is owed for it."""

from dataclasses import dataclass, replace

import numpy as np
from aiokafka import TopicPartition

from stream_knn.arrays import Array
from stream_knn.batch import ASK, UPDATE
from stream_knn.kafka.marks import OffsetMark
from stream_knn.kafka.source.buffer import DecodedRecords
from stream_knn.kafka.source.merge import Parts, fit_queries


def at_or_past(
    partitions: list[TopicPartition], origins: Array, offsets: Array, mark: OffsetMark
) -> Array:
    """bool [n]: whether a mark has yet to cover each message."""
    starts = np.array([mark.get(each, 0) for each in partitions], np.int64)
    return np.asarray(offsets >= starts[origins])


@dataclass(slots=True)
class ItemRows:
    records: DecodedRecords
    partitions: list[TopicPartition]
    origins: Array
    """int64 [n]: each row's place in `partitions`."""
    needs_reply: Array
    """bool [n]."""
    is_repeated_update: Array
    """bool [n]: the updates that were applied before, and so go to the engine as asks."""

    @staticmethod
    def of(parts: Parts, merged: DecodedRecords) -> ItemRows:
        origins = np.arange(len(parts)).repeat([len(each) for each in parts.values()])
        if len(parts) > 1:
            places = np.concatenate([each.order for each in parts.values()])
            origins = origins[places.argsort(kind="stable")]
        return ItemRows(merged, list(parts), origins, *np.zeros((2, len(merged)), bool))

    @property
    def partition_numbers(self) -> Array:
        return np.asarray(np.array([each.partition for each in self.partitions])[self.origins])

    def past(self, mark: OffsetMark) -> Array:
        return at_or_past(self.partitions, self.origins, self.records.offsets, mark)

    def for_engine(
        self, applies: Array, is_new: Array, needs_reply: Array, answers: Array
    ) -> ItemRows:
        """Those of the rows `applies` that are new or need a reply, in the roles that then fit.

        The arguments are bool [n]. A new query is held unless `answers` has it.
        """
        batch = self.records.batch
        roles, keep = fit_queries(batch.roles, is_new, answers)
        keep = applies & np.where(is_new, keep, keep & needs_reply)
        at, is_repeated = np.flatnonzero(keep), (roles == UPDATE) & ~is_new
        records = replace(self.records, batch=replace(batch, roles=roles))
        if len(at) < len(keep) or is_repeated.any():
            records = records.take(at)  # It is a copy, which no other shard shares.
            batch, again = records.batch, is_repeated[at]
            batch.roles[again], batch.values[again], batch.starts[again] = ASK, np.nan, np.nan
        return ItemRows(
            records, self.partitions, self.origins[at], needs_reply[at], is_repeated[at]
        )
