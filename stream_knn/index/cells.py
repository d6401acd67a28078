"""Cells as the nodes of a generation: far cheaper than a graph to add to and to search."""

import math
from typing import Any, Self

import numpy as np

from stream_knn.batch import Array
from stream_knn.index import cell_scan
from stream_knn.index.cell_store import BLOCKS, CELL, UNMASKED, Store, add
from stream_knn.index.codes import BLOCK, SQUARE, TILE, Coded, Readers
from stream_knn.index.probes import share_out
from stream_knn.index.window import aligned_copy

# For each unit of breadth. The least breadth then held a recall of 0.99 on all the data tried.
REACH = 0.03
# More points at once would not fit the CPU's cache.
_BATCH = 512
# Threads pay for themselves from about this many points.
_PARALLEL_POINTS = 64


class Cells:
    def __init__(self, size: int, capacity: int) -> None:
        self.count = 0
        self._store = Store.allocate(size, capacity)

    def add(self, points: Array) -> None:
        add(self._store, points, self.count, Readers.allocate(TILE + 1, points.shape[1]))
        self.count += len(points)

    def mask(self, nodes: Array) -> None:
        blocks, lanes = np.divmod(self._store.places[nodes], BLOCK)
        self._store.coded.figures[blocks, SQUARE, lanes] = np.nan
        np.subtract.at(self._store.cells[UNMASKED], self._store.members[blocks, CELL], 1)

    def nearest(
        self, points: Array, within: Array, k: int, breadth: int, unmasked: int
    ) -> tuple[Array, Array]:
        wanted = k + math.ceil(breadth / 2)
        nodes = np.empty((len(points), wanted), np.int64)
        lengths = np.empty(nodes.shape, np.float32)

        def search(start: int, stop: int) -> None:
            for first in range(start, stop, _BATCH):
                part = slice(first, min(first + _BATCH, stop))
                asked = self._store, points[part], within[part]
                work = cell_scan.Work.allocate(self._store, part.stop - first, wanted)
                cell_scan.pick(*asked, REACH * breadth, wanted, work)
                cell_scan.read(*asked, work, nodes[part], lengths[part])

        if len(points) >= _PARALLEL_POINTS:
            share_out(search, len(points))
        else:
            search(0, len(points))
        return nodes, lengths

    def state(self) -> dict[str, Any]:
        """For a closed generation. Masking alone changes one, so the rest is shared, not copied."""
        store, used = self._store, slice(int(self._store.tally[BLOCKS]))
        return store._asdict() | {
            "cells": store.cells.copy(),
            "members": store.members[used],
            "coded": [store.coded.codes[used], store.coded.figures[used].copy()],
            "count": self.count,
        }

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Self:
        cells, coded = cls.__new__(cls), Coded._make(map(aligned_copy, state["coded"]))
        cells._store = Store._make([*(np.array(state[name]) for name in Store._fields[:-1]), coded])
        cells.count = state["count"]
        return cells
