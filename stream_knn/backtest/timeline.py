"""A file as the events that a worker would have seen, in the order in which they happened."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.backtest.truth import OutcomeMatcher, Truth
from stream_knn.batch import OUTCOME, QUERY, SAMPLE, Batch, Rejection
from stream_knn.config import Config
from stream_knn.records.batch_ops import batch_of, columns_of
from stream_knn.records.coercion import CategoryText
from stream_knn.records.files.event_order import EventOrder
from stream_knn.records.files.external_sort import ExternalSorter
from stream_knn.records.files.reader import FileBatch, FileReader
from stream_knn.records.filters import ITEM

# Large enough to hide the cost of a call, and small enough for a lively progress bar.
BATCH_EVENTS: Final = 8192
# The values of a category feature that are scored apart. The rest are scored together.
_MAX_CATEGORY_VALUES: Final = 500


class ReplayBatch(NamedTuple):
    batch: Batch
    rows: Array
    """The row of the file behind each event."""
    truth: Array
    """[n, targets]: the true value of each label, and of each query's eventual outcome."""


class CategoryValues(NamedTuple):
    column: int
    field: str
    values: dict[float, str]
    """The text behind each code."""


class Timeline:
    """Reads the whole file when it is made, and can then be iterated once."""

    def __init__(self, config: Config, path: Path, on_read: Callable[[int], None]) -> None:
        self.reader, self.truth = FileReader(config, path), Truth(config)
        self.categories, column = dict[str, CategoryValues](), 0
        for name, feature in config.features.items():
            if feature.geometry == "category":
                self.categories[name] = CategoryValues(column, feature.field or name, {})
            column += feature.width
        self.queries = self.labels = self.early_labels = 0
        self._sorter, self._refused = ExternalSorter(), set[int]()
        matcher = None if self.reader.itemized else OutcomeMatcher(self.truth)
        order = EventOrder(self.reader.timed)
        for part in self.reader:
            self._note_categories(part)
            batch, rows, truth = self._events(part)
            keys = order.keys(batch, rows)
            if matcher is None:
                self._sorter.add([keys, rows, truth, *columns_of(batch)])
            else:
                matcher.add(keys, rows, batch)
            on_read(self.reader.rows)
        for matched in matcher.matched() if matcher else ():
            self._sorter.add(matched)

    def __iter__(self) -> Iterator[ReplayBatch]:
        for _, *part in self._sorter.sorted():
            for start in range(0, len(part[0]), BATCH_EVENTS):
                rows, truth, *columns = (each[start : start + BATCH_EVENTS] for each in part)
                yield ReplayBatch(batch_of(columns), rows, truth)

    def reject(self, events: ReplayBatch, refused: list[Rejection]) -> None:
        """Count the rows that the engine refused among the rejected ones, once each."""
        for position, cause in refused:
            if (row := int(events.rows[position])) not in self._refused:
                self._refused.add(row)
                self.reader.rejections.add(row, cause)
        self.reader.rejections.check(self.reader.path, self.reader.rows)

    def _events(self, part: FileBatch) -> ReplayBatch:
        """Split each item into its query, its milestones and, if it has ended, its end."""
        batch, truth = part.batch, self.truth.of(part.batch)
        items = batch.roles == ITEM
        answered = items & ((part.ends == SAMPLE) | (part.ends == OUTCOME))
        truth[items & ~answered] = np.nan
        events, source, _ = self.reader.events(part)
        self.queries += int(np.count_nonzero(events.roles == QUERY))
        self.labels += int(np.count_nonzero((events.roles == SAMPLE) | (events.roles == OUTCOME)))
        self.early_labels += int(np.count_nonzero(answered & (batch.label_time <= batch.time)))
        return ReplayBatch(events, part.rows[source], truth[source])

    def _note_categories(self, part: FileBatch) -> None:
        for column, field, values in self.categories.values():
            codes, first = np.unique(part.batch.values[:, column], return_index=True)
            for at in np.argsort(first).tolist():
                if len(values) == _MAX_CATEGORY_VALUES:
                    break
                if codes[at] not in values and not np.isnan(codes[at]):
                    cell = part.chunk.columns[field][part.positions[first[at]]]
                    values[float(codes[at])] = CategoryText().one(cell)
