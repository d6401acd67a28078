"""Brings each item's events together, in a file where they are rows of their own."""

from collections.abc import Iterator

import numpy as np

from stream_knn.arrays import Array
from stream_knn.backtest.fates import FateFinder
from stream_knn.batch import Batch
from stream_knn.jit.hashmap import hash_ids
from stream_knn.records.batch_ops import batch_of, columns_of
from stream_knn.records.files.external_sort import ExternalSorter, KeyedColumns


def id_codes(ids: Array) -> Array:
    """float64 [n]: 52 bits of each id's hash, which can be the real part of a sort key."""
    return (np.fromiter(hash_ids(ids), np.uint64, len(ids)) >> 12).astype(np.float64)


class OutcomeMatcher:
    """Events are sorted by id, so that no more than a few items are in memory at once."""

    def __init__(self, finder: FateFinder) -> None:
        self._finder, self._sorter = finder, ExternalSorter()

    def add(self, keys: Array, rows: Array, batch: Batch) -> None:
        self._sorter.add([id_codes(batch.ids) + 1j * rows, keys, rows, *columns_of(batch)])

    def matched(self) -> Iterator[KeyedColumns]:
        """The events as keys, rows, the columns of their `Findings`, and a batch's columns."""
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
        batch = batch_of(columns)
        findings = self._finder.find(batch, keys, self._finder.number_items(batch, codes.real))
        return [keys, rows, *findings.columns(), *columns]
