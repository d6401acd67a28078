"""The column batch that carries events into the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from stream_knn.arrays import Array
from stream_knn.config import Config

# What an event is. Those that are answered come first, so `roles <= ASK` finds them all.
QUERY: Final = 0  # answered; moves the clock, and waits in the join as an open item
HOLD: Final = 1  # a query that is not to be answered here
UPDATE: Final = 2  # changes an open item, which is answered again
DRY_QUERY: Final = 3  # a query that is only answered: it has no id, or was applied before
ASK: Final = 4  # answered from its own features, an open item's or both; changes no state
SAMPLE: Final = 5
OUTCOME: Final = 6
CANCEL: Final = 7  # closes an open item with no outcome
FORGET: Final = 8

# Larger magnitudes would overflow when differences are squared and summed in float32.
MAX_MAGNITUDE: Final = 1e30


def category_code(text: str) -> float:
    """The number that stands for a category: 52 bits of its hash, so no vocabulary can grow."""
    return float(xxh3_64_intdigest(text.encode()) >> 12)


class Rejection(NamedTuple):
    """A record that cannot be used: its position in the input, and the field and cause."""

    row: int
    cause: str


class Transit(NamedTuple):
    """What a source of several partitions knows beyond a batch. Files and programs need none."""

    timestamps: Array
    """float64 [n]: when each row of the batch was written, in seconds; NaN if unknown."""
    watermark_limit: float
    """Outcomes from this time on may exist that cannot be read yet; infinite if none can."""
    awaited_ids: Array
    """int64 [m]: the `hash_ids` of labels that were read ahead, in this batch or after it."""
    awaited_times: Array
    """float64 [m]: their `label_time`. None of them is to be learned as later than that."""


@dataclass(slots=True)
class Batch:
    """Events in the order in which they apply, one a row.

    Times are seconds since the epoch. NaN is absent; anything else is finite and at most
    `MAX_MAGNITUDE`. Arrays are C-contiguous and writable, and the engine changes none of them.
    """

    roles: Array
    """uint8 [n]."""
    ids: Array
    """object [n], of str."""
    keys: Array | None
    """object [n], of str; None without `fields.key`. Only queries and samples need a key."""
    time: Array
    """float64 [n]: when the item was to be scored or, for an update or an ask, its own time."""
    label_time: Array
    """float64 [n]: when a sample, outcome, cancel or forget became known. Otherwise ignored."""
    values: Array
    """float64 [n, config.width]: the features in config order, unscaled. A category is its
    `category_code`, a location is latitude then longitude in degrees, and a duration is in its
    unit. A location or vector is missing as a whole. Ignored for the roles after SAMPLE."""
    labels: list[Array]
    """For each target, [n]. class: object, str or None. number: float64. deadline: float64, the
    time of the outcome. duration: float64, the `to` time. Only samples and outcomes have any."""
    starts: Array
    """float64 [n, targets]. deadline: the due time, with `grace` or `after` added. duration: the
    `from` time. Otherwise NaN. A query's or its outcome's will do."""
    statuses: Array | None
    """object [n], of str or None: the stage that a query or an update begins. None unless
    `Config.has_stages`."""

    @classmethod
    def blank(cls, config: Config, rows: int, role: int) -> Batch:
        """A batch with everything absent, to be filled in."""
        return cls(
            roles=np.full(rows, role, np.uint8),
            ids=np.empty(rows, object),
            keys=np.empty(rows, object) if config.fields.key else None,
            time=np.full(rows, np.nan),
            label_time=np.full(rows, np.nan),
            values=np.full((rows, config.width), np.nan),
            labels=[
                np.empty(rows, object) if target.kind == "class" else np.full(rows, np.nan)
                for target in config.targets.values()
            ],
            starts=np.full((rows, len(config.targets)), np.nan),
            statuses=np.empty(rows, object) if config.has_stages else None,
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Batch]) -> Batch:
        keys = [part.keys for part in parts if part.keys is not None]
        statuses = [part.statuses for part in parts if part.statuses is not None]
        return cls(
            np.concatenate([part.roles for part in parts]),
            np.concatenate([part.ids for part in parts]),
            np.concatenate(keys) if keys else None,
            np.concatenate([part.time for part in parts]),
            np.concatenate([part.label_time for part in parts]),
            np.concatenate([part.values for part in parts]),
            [np.concatenate(each) for each in zip(*(part.labels for part in parts), strict=True)],
            np.concatenate([part.starts for part in parts]),
            np.concatenate(statuses) if statuses else None,
        )

    def __len__(self) -> int:
        return len(self.roles)

    def take(self, rows: Array | slice) -> Batch:
        return Batch(
            self.roles[rows],
            self.ids[rows],
            None if self.keys is None else self.keys[rows],
            self.time[rows],
            self.label_time[rows],
            self.values[rows],
            [column[rows] for column in self.labels],
            self.starts[rows],
            None if self.statuses is None else self.statuses[rows],
        )
