"""What really happened to each item, as numbers that predictions can be scored against."""

from collections.abc import Iterator
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import FORGET, QUERY, Batch, category_code
from stream_knn.config import Config
from stream_knn.engine.derived_labels import resolve_labels, target_units
from stream_knn.records.batch_ops import batch_of, columns_of
from stream_knn.records.files.external_sort import ExternalSorter, KeyedColumns

# More than a model holds at once. Items of any further class are not scored.
_MAX_SCORED_CLASSES: Final = 1024


class Truth:
    def __init__(self, config: Config) -> None:
        self._targets, self._units = list(config.targets.values()), target_units(config)
        self.classes: list[dict[str, int]] = [
            {"0": 0, "1": 1} if target.kind == "deadline" else {} for target in self._targets
        ]
        """For each target, the position of each class."""

    def of(self, batch: Batch) -> Array:
        """[n, targets]: each row's own label as a number or a class's position, else NaN."""
        truth = np.empty((len(batch), len(self._targets)))
        for at, target in enumerate(self._targets):
            labels, is_text = batch.labels[at], target.kind == "class"
            truth[:, at] = self._positions(labels.tolist(), self.classes[at]) if is_text else labels
        resolve_labels(self._units, batch.starts, truth)
        return truth

    def _positions(self, labels: list[str | None], classes: dict[str, int]) -> Array:
        for label in dict.fromkeys(labels):
            if label is not None and len(classes) < _MAX_SCORED_CLASSES:
                classes.setdefault(label, len(classes))
        return np.fromiter(map(classes.get, labels), np.float64, len(labels))  # type: ignore[arg-type]


class OutcomeMatcher:
    """Gives each query the truth from its id's outcomes, in a file where those are other rows.

    Events are sorted by id, so that no more than a few items are in memory at once.
    """

    def __init__(self, truth: Truth) -> None:
        self._truth, self._sorter = truth, ExternalSorter()

    def add(self, keys: Array, rows: Array, batch: Batch) -> None:
        codes = np.fromiter(map(category_code, batch.ids), np.float64, len(keys))
        self._sorter.add([codes + 1j * rows, keys, rows, *columns_of(batch)])

    def matched(self) -> Iterator[KeyedColumns]:
        """The events as keys, rows, truth and a batch's columns."""
        held: KeyedColumns = []
        for part in self._sorter.sorted():
            if held:
                part = [np.concatenate(pair) for pair in zip(held, part, strict=True)]
            codes = part[0].real  # The last item may go on in the next part.
            last_item = np.searchsorted(codes, codes[-1])
            held = [column[last_item:] for column in part]
            if last_item:
                yield self._match([column[:last_item] for column in part])
        if held:
            yield self._match(held)

    def _match(self, part: KeyedColumns) -> KeyedColumns:
        codes, keys, *_ = part
        order = np.lexsort((keys.imag, keys.real, codes.real))
        codes, keys, rows, *columns = (column[order] for column in part)
        batch, item = batch_of(columns), np.unique(codes.real, return_inverse=True)[1]
        asks = batch.roles == QUERY
        own_starts = batch.starts
        first_start = _per_item(item[::-1], np.where(asks[:, None], own_starts, np.nan)[::-1])[item]
        batch.starts = np.where(np.isnan(first_start), own_starts, first_start)
        truth = self._truth.of(batch)
        truth[asks | (batch.roles == FORGET)] = np.nan
        truth[asks] = _per_item(item, truth)[item[asks]]
        return [keys, rows, truth, *columns]


def _per_item(item: Array, values: Array) -> Array:
    """For each item and column, the last value that is not NaN."""
    last = np.full((item.max() + 1, values.shape[1]), np.nan)
    for column in range(values.shape[1]):
        known = np.flatnonzero(~np.isnan(values[:, column]))[::-1]
        items, first = np.unique(item[known], return_index=True)
        last[items, column] = values[known[first], column]
    return last
