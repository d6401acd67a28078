"""Cells as the nodes of a generation: far cheaper than a graph to add to and to search."""

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from stream_knn.arrays import Array, aligned_copy
from stream_knn.index.ann.backend import FAILED, Candidates
from stream_knn.index.ann.cells import list_scan
from stream_knn.index.ann.cells.inverted_lists import BLOCKS, CELL, UNMASKED, InvertedLists, add
from stream_knn.index.ann.cells.probing import pick
from stream_knn.index.ann.cells.quantizer import LIST_BLOCK, SQUARE, TILE, Coded, Readers
from stream_knn.index.ann.cells.shortlists import Shortlists, unpack
from stream_knn.jit.threads import share_out

# For each unit of breadth. The least breadth then held a recall of 0.99 on all the data tried.
REACH = 0.03
# More points at once would not fit the CPU's cache.
_BATCH = 512
# Threads pay for themselves from about this many points.
_PARALLEL_POINTS = 64
# Room for the nodes that are gathered at once. At worst, a point gathers them all.
_GATHERED = 2**21
_FARTHEST = 1e30  # fits a float32


class CellsBackend:
    def __init__(self, size: int, capacity: int) -> None:
        self.count = 0
        self._store = InvertedLists.allocate(size, capacity)

    @staticmethod
    def resumes() -> bool:
        """`state` keeps no spare blocks to add to."""
        return False

    def add(self, points: Array) -> None:
        add(self._store, points, self.count, Readers.allocate(TILE + 1, points.shape[1]))
        self.count += len(points)

    def mask(self, nodes: Array) -> None:
        blocks, lanes = np.divmod(self._store.places[nodes], LIST_BLOCK)
        self._store.coded.figures[blocks, SQUARE, lanes] = np.nan
        np.subtract.at(self._store.cells[UNMASKED], self._store.members[blocks, CELL], 1)

    def nearest(
        self, points: Array, within: Array, k: int, breadth: int, unmasked: int
    ) -> Iterator[Candidates]:
        wanted, within = k + math.ceil(breadth / 2), np.minimum(within, _FARTHEST)
        nodes = np.empty((len(points), wanted), np.int64)
        lengths, blurs = np.empty(nodes.shape, np.float32), np.empty(len(points))

        def read(part: Array | slice, lists: Shortlists) -> None:
            some, store = points[part], self._store
            readers = Readers.allocate(*some.shape)
            picks = np.empty((store.cells.shape[1], len(some) + 1), np.int16)
            pick(store, some, within[part], REACH * breadth, wanted, readers, picks)
            list_scan.read(store, some, readers, picks, lists)

        def rank(start: int, stop: int) -> None:
            for first in range(start, stop, _BATCH):
                part = slice(first, min(first + _BATCH, stop))
                read(part, lists := Shortlists.to_rank(within[part], wanted))
                unpack(lists.entries, k, nodes[part], lengths[part], blurs[part])

        if len(points) >= _PARALLEL_POINTS:
            share_out(rank, len(points))
        else:
            rank(0, len(points))
        blurred = np.flatnonzero(blurs == blurs)
        nodes[blurred] = FAILED
        yield Candidates(slice(None), nodes, lengths)
        together = min(_BATCH, _GATHERED // unmasked)
        for first in range(0, len(blurred), together):
            part = blurred[first : first + together]
            read(part, lists := Shortlists.to_gather(blurs[part], unmasked))
            places = np.arange(lists.counts.max())
            gathered = np.where(
                places < lists.counts[:, None], lists.entries[:, : len(places)], FAILED
            )
            yield Candidates(part, gathered, np.zeros(gathered.shape, np.float32))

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
        cells._store = InvertedLists._make(
            [*(np.array(state[name]) for name in InvertedLists._fields[:-1]), coded]
        )
        cells.count = state["count"]
        return cells
