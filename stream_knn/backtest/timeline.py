"""A file as the events that a worker would have seen, in the order in which they happened."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.backtest.fates import FateFinder, Fates
from stream_knn.backtest.matcher import OutcomeMatcher
from stream_knn.backtest.truth import Truth
from stream_knn.batch import FORGET, OUTCOME, QUERY, SAMPLE, UPDATE, Batch, Rejection
from stream_knn.config import Config
from stream_knn.records.batch_ops import batch_of, columns_of
from stream_knn.records.coercion import CategoryText
from stream_knn.records.files.event_order import EventOrder
from stream_knn.records.files.external_sort import ExternalSorter, KeyedColumns
from stream_knn.records.files.reader import FileBatch, FileReader
from stream_knn.records.filters import ITEM

# Large enough to hide the cost of a call, and small enough for a lively progress bar.
BATCH_EVENTS: Final = 8192
# The values of a category feature that are scored apart. The rest are scored together.
_MAX_CATEGORY_VALUES: Final = 500
_MAX_STATUSES: Final = 1000


class ReplayBatch(NamedTuple):
    batch: Batch
    keys: Array
    """complex [n]: each event's place in the `EventOrder`."""
    rows: Array
    """The row of the file behind each event."""
    truth: Array
    opens: Array
    fates: Fates | None
    """See `Findings`."""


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
        self.statuses = Counter[str | None]()
        """How many queries and updates have each of the commoner statuses."""
        self.items = self.unended = self.labels = self.early_labels = self.forgotten = 0
        self._sorter, self._refused = ExternalSorter(), set[int]()
        self._finder, self._has_fates = FateFinder(config, self.truth), bool(config.deadlines)
        # A table's row tells all there is to know of its item.
        is_table = self.reader.is_table or (self.reader.itemized and not self._has_fates)
        matcher = None if is_table else OutcomeMatcher(self._finder)
        order = EventOrder(self.reader.timed)
        for part in self.reader:
            self._note_categories(part)
            batch, sources, truth = self._events(part)
            keys = order.keys(batch, rows := part.rows[sources])
            if matcher is not None:
                matcher.add(keys, rows, batch)
            elif len(batch):
                self._add(self._from_table(batch, keys, rows, truth))
            on_read(self.reader.rows)
        for matched in matcher.matched() if matcher else ():
            self._add(matched)
        self.forgotten += self._finder.forgotten

    def __iter__(self) -> Iterator[ReplayBatch]:
        for part in self._sorter.sorted():
            for start in range(0, len(part[0]), BATCH_EVENTS):
                yield self._named([each[start : start + BATCH_EVENTS] for each in part])

    def _named(self, part: KeyedColumns) -> ReplayBatch:
        keys, rows, truth, opens, *columns = part
        count = len(Fates._fields) * self._has_fates
        fates = Fates(*columns[:count]) if count else None
        return ReplayBatch(batch_of(columns[count:]), keys, rows, truth, opens, fates)

    def _add(self, part: KeyedColumns) -> None:
        events = self._named(part)
        self.items += int(np.count_nonzero(events.opens))
        if events.fates is not None:
            self.unended += int(np.isposinf(events.fates.closing_keys.real[events.opens]).sum())
        self._sorter.add(part)

    def _from_table(self, batch: Batch, keys: Array, rows: Array, truth: Array) -> KeyedColumns:
        self.forgotten += int(np.count_nonzero(batch.roles == FORGET))
        if not self._has_fates:
            return [keys, rows, truth, batch.roles == QUERY, *columns_of(batch)]
        order = np.lexsort((keys.imag, keys.real, rows))
        batch, keys = batch.take(order), keys[order]
        findings = self._finder.find(batch, keys, rows - rows[0])
        return [keys, rows, *findings.columns(), *columns_of(batch)]

    def reject(self, events: ReplayBatch, refused: list[Rejection]) -> None:
        """Count the rows that the engine refused among the rejected ones, once each."""
        for position, cause in refused:
            if (row := int(events.rows[position])) not in self._refused:
                self._refused.add(row)
                self.reader.rejections.add(row, cause)
        self.reader.rejections.check(self.reader.path, self.reader.rows)

    def _events(self, part: FileBatch) -> tuple[Batch, Array, Array]:
        """Split each item into its query, its milestones and, if it has ended, its end.

        With each event come its position in `part`, and the truth that its own row tells.
        """
        batch, truth = part.batch, self.truth.of(part.batch)
        items = batch.roles == ITEM
        answered = items & ((part.ends == SAMPLE) | (part.ends == OUTCOME))
        truth[items & ~answered] = np.nan
        events, source, _ = self.reader.events(part)
        if self._has_fates and events.statuses is not None:
            self.statuses.update(events.statuses[events.roles <= UPDATE].tolist())
            self.statuses = Counter(dict(self.statuses.most_common(_MAX_STATUSES)))
        self.labels += int(np.count_nonzero((events.roles == SAMPLE) | (events.roles == OUTCOME)))
        self.early_labels += int(np.count_nonzero(answered & (batch.label_time <= batch.time)))
        return events, source, truth[source]

    def _note_categories(self, part: FileBatch) -> None:
        for column, field, values in self.categories.values():
            codes, first = np.unique(part.batch.values[:, column], return_index=True)
            for at in np.argsort(first).tolist():
                if len(values) == _MAX_CATEGORY_VALUES:
                    break
                if codes[at] not in values and not np.isnan(codes[at]):
                    cell = part.chunk.columns[field][part.positions[first[at]]]
                    values[float(codes[at])] = CategoryText().one(cell)
