"""With `fields.key`, tells which one shard answers for an id. It does no I/O.

An ask by id names no key, so every shard reads it, and none can see the others' items. But every
shard reads all queries too, and an item's *home* is the partition of its query. Two shards note it:
the home, and the shard that the id hashes to. The second answers for an id that has no home, if
only to say that no such item is open.

A warm start gives every shard all of its open items. Each then has its home where Kafka's default
partitioner would put its key, and the other shards keep quiet about it.
"""

from collections import OrderedDict
from itertools import islice, repeat
from typing import Any, Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import ASK, UPDATE, Batch
from stream_knn.config import Config
from stream_knn.jit.hashmap import hash_ids
from stream_knn.kafka.sink.partitioner import partitions_of_texts

# A home outlasts its item by so many closings, so that shards agree on an ask that races with one.
LINGER: Final = 4096


def inherited_homes(engine: dict[str, Any], count: int) -> dict[str, Any] | None:
    """The saved state for each of `count` shards that start from this state of an engine."""
    if not (join := engine["join"]):
        return None
    keys = list(map(engine["keys"].get, join["queries"]["entries"]["model"].tolist(), repeat("")))
    ids = np.fromiter(hash_ids(np.array(join["ids"], object)), np.uint64)
    return {"ids": ids, "homes": partitions_of_texts(keys, count), "closed": [], "closings": 0}


class ItemHomes:
    """Ids are kept as their hashes."""

    def __init__(self, config: Config, shard: int, saved: dict[str, Any] | None) -> None:
        self._shard, self._has_asks = shard, config.when.ask is not None
        self._limit = 2 * config.join.size  # its own items, and as many that hash to it
        self._homes: dict[int, int] = {}
        self._closed: OrderedDict[int, int] = OrderedDict()
        """For each id that lingers, the closings up to its own."""
        self._closings = 0
        if saved:
            self._homes = dict(zip(saved["ids"].tolist(), saved["homes"].tolist(), strict=True))
            self._closed, self._closings = OrderedDict(saved["closed"]), saved["closings"]

    def route(self, batch: Batch, partitions: Array, is_new: Array, count: int) -> Array:
        """Follow the new rows. Returns bool [n]: the asks that this shard of `count` answers.

        `partitions` has the number of each row's partition. An ask that has a key stays on it.
        """
        answers, homes = np.zeros(len(batch), bool), self._homes
        if not (self._has_asks or homes):
            return answers
        assert batch.keys is not None
        # Row by row, since every shard must come to the same answer wherever its steps end.
        rows = np.flatnonzero((batch.roles == ASK) | (is_new & (batch.roles != UPDATE)))
        columns = rows.tolist(), batch.roles[rows].tolist(), partitions[rows].tolist()
        for row, role, partition, id in zip(*columns, hash_ids(batch.ids[rows]), strict=True):
            if role == ASK:
                home = partition % count if batch.keys[row] else homes.get(id, id % count)
                answers[row] = home == self._shard
            elif role > ASK:
                self._close(id)
            elif self._closed.pop(id, None) is not None:
                homes[id] = partition
            elif self._has_asks and self._shard in (partition, id % count):
                homes.setdefault(id, partition)
        return answers

    def _close(self, id: int) -> None:
        self._closings += 1
        if id in self._homes:
            self._closed.setdefault(id, self._closings)

    def is_elsewhere(self, ids: Array) -> Array:
        """bool [n]: whether another shard speaks for each of this shard's items."""
        homes = map(self._homes.get, hash_ids(ids), repeat(self._shard))
        return np.asarray(np.fromiter(homes, np.int64, len(ids)) != self._shard)

    def tidy(self) -> None:
        """Call it after a step, whose closed items are still spoken of."""
        closed, homes = self._closed, self._homes
        while closed and next(iter(closed.values())) <= self._closings - LINGER:
            homes.pop(closed.popitem(last=False)[0], None)
        if len(homes) > self._limit:  # The oldest quarter have left the join, never having closed.
            self._homes = dict(islice(homes.items(), len(homes) // 4, None))

    def state(self) -> dict[str, Any]:
        homes = self._homes
        return {
            "ids": np.fromiter(homes, np.uint64, len(homes)),
            "homes": np.fromiter(homes.values(), np.int64, len(homes)),
            "closed": [[*each] for each in self._closed.items()],
            "closings": self._closings,
        }
