"""The approximate indexes: the window as generations of HNSW graphs, or of cells.

The newest samples are scanned exactly, the open generation takes inserts at fixed counts, the
oldest has its expired samples masked, and one that has wholly expired is dropped. Whatever a
generation cannot answer well is scanned exactly instead.
"""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from stream_knn.arrays import Array
from stream_knn.features.distance import DistanceParams
from stream_knn.features.scaling import Scales
from stream_knn.index.ann.backend import AnnBackend
from stream_knn.index.ann.cells.backend import CellsBackend
from stream_knn.index.ann.embedding import Embedding
from stream_knn.index.ann.generation import Generation
from stream_knn.index.ann.hnsw import HnswBackend
from stream_knn.index.ann.recall import RecallController
from stream_knn.index.ann.rerank import SLACK, rerank
from stream_knn.index.exact.index import ExactIndex
from stream_knn.index.search_batch import FROM, UNTIL, SearchBatch
from stream_knn.window import Window

KINDS: dict[str, type[AnnBackend]] = {"hnsw": HnswBackend, "cells": CellsBackend}

# More generations make inserts cheaper and searches dearer. The cap bounds the time to rebuild one.
GENERATIONS = 2
MAX_GENERATION = 262_144
INSERT_BLOCK = 256
# An index begun on a full window takes it in by this many samples a cut, so that answers go on.
MAX_CATCH_UP = 4096
# Scanning this many samples is faster than searching a generation.
SMALL = 512
# With nested horizons, the short ones are exact.
EXACT_HORIZON = 2048
# A generation is rebuilt once the geometry has moved this far from the one it was built in.
MAX_DISTORTION = 0.25


def _ranges(starts: Array, stops: Array) -> Array:
    ranges = np.empty((len(starts), 2), np.int64)
    ranges[:, FROM], ranges[:, UNTIL] = starts, stops
    return ranges


class ApproximateIndex:
    def __init__(self, name: str, window: Window, size: int, recall: float) -> None:
        self.name, self._kind = name, KINDS[name]
        self._window = window
        self._exact = ExactIndex(window, sealing=False)
        blocks = math.ceil(min(max(size / GENERATIONS, 2 * SMALL), MAX_GENERATION) / INSERT_BLOCK)
        self._capacity = blocks * INSERT_BLOCK
        self._target = recall
        self._generations: list[Generation] = []
        self._audits = RecallController()

    @property
    def recall(self) -> float | None:
        return self._audits.recall

    @property
    def breadth(self) -> int:
        return self._audits.breadth

    @property
    def audit_gap(self) -> int:
        rows = self._window.rows
        return self._audits.gap(self._window.live * (rows.scalars.shape[1] + rows.vectors.shape[1]))

    def measure_by(self, geometry: DistanceParams, scales: Scales) -> None:
        self._embedding = Embedding(geometry, scales.center)
        self._exact.measure_by(geometry, scales)
        self._tightness: dict[int, float] = {}

    def settle(self) -> None:
        window = self._window
        lo, hi = window.lo, window.hi
        self._generations = generations = [each for each in self._generations if each.stop > lo]
        if generations and generations[0].start < lo:
            generations[0].close()
            generations[0].mask(lo)
        self._rebuild_one()
        hi = min(hi, self._graphed_to() + MAX_CATCH_UP)
        while window.live > SMALL and hi - (start := self._graphed_to()) >= INSERT_BLOCK:
            if not generations or not generations[-1].is_open:
                generations.append(self._begin(start))
            newest = generations[-1]
            newest.insert(window.rows, min(hi, newest.end))
            if newest.stop == newest.end:
                newest.close()
        self._tightness.clear()

    def _graphed_to(self) -> int:
        return self._generations[-1].stop if self._generations else self._window.lo

    def _begin(self, start: int) -> Generation:
        generation = Generation(start, self._capacity, self._embedding)
        generation.open(self._kind)
        return generation

    def _rebuild_one(self) -> None:
        for at, old in reversed(list(enumerate(self._generations))):
            if old.embedding.distortion(self._embedding.geometry) > MAX_DISTORTION:
                self._generations[at] = new = self._begin(max(old.start, self._window.lo))
                new.insert(self._window.rows, old.stop)
                if not old.is_open:
                    new.close()
                return

    def search(self, probes: SearchBatch, count: int) -> None:
        plan, is_nested = probes.plan[:count], len(probes.horizons) > 1
        graphed = self._generations[-1].stop if self._generations else 0
        edge = np.minimum(plan[:, UNTIL] - EXACT_HORIZON * is_nested, graphed)
        newest = _ranges(np.maximum(plan[:, FROM], edge), plan[:, UNTIL])
        # Scans are quicker once near neighbors are known, but nested lists must grow in order.
        self._exact.scan(probes, newest if is_nested else _ranges(edge, edge), count, afresh=True)
        left = [] if is_nested else [newest]
        for each in reversed(self._generations):
            left.append(_ranges(np.maximum(plan[:, FROM], each.start), np.minimum(edge, each.stop)))
            self._search_generation(each, probes, left[-1])
        for ranges in left:
            if (ranges[:, UNTIL] > ranges[:, FROM]).any():
                self._exact.scan(probes, ranges, count, afresh=False)

    def _search_generation(
        self, generation: Generation, probes: SearchBatch, ranges: Array
    ) -> None:
        """Serve the probes that this generation can, emptying their ranges."""
        # A mostly masked graph is slow: a search walks the masked nodes too.
        small = SMALL * (1 + 2 * (self._kind is HnswBackend and generation.unmasked_share < 0.1))
        chosen = np.flatnonzero(ranges[:, UNTIL] - ranges[:, FROM] > small)
        if not len(chosen) or not generation.unmasked:
            return
        points = generation.embed(probes.scalars, probes.vectors, chosen)
        complete = points[:, -1] == 0
        if not complete.all():  # no point of the graph's space stands for a missing value
            chosen, points = chosen[complete], points[complete]
        geometry = self._embedding.geometry
        if generation.start not in self._tightness:
            tightness = 0.0 if generation.has_gaps else generation.embedding.tightness(geometry)
            self._tightness[generation.start] = tightness
        tightness = self._tightness[generation.start]
        # The shortest horizon that reaches the range has the loosest list.
        shortest = probes.horizons.searchsorted(
            probes.plan[chosen, UNTIL] - ranges[chosen, UNTIL], "right"
        )
        within = probes.distances[chosen, shortest, probes.k - 1]
        within = within * (SLACK / tightness) if tightness else np.full(len(chosen), np.inf)
        asked = points, within, probes.k, self.breadth, generation.unmasked
        for which, nodes, lengths in generation.nodes.nearest(*asked):
            rerank(
                self._window.rows,
                geometry,
                probes,
                ranges,
                chosen[which],
                shortest[which],
                nodes,
                lengths,
                generation.start,
                generation.newest,
                generation.older,
                tightness,
            )

    def audit(self, probes: SearchBatch, probe: int) -> None:
        """Check one searched probe against exact search, and widen or narrow later searches."""
        mine = slice(probe, probe + 1)
        check = SearchBatch(
            probes.plan[mine],
            probes.scalars[mine],
            probes.vectors[mine],
            probes.horizons,
            probes.seqs[mine].copy(),
            probes.distances[mine].copy(),
            probes.k,
        )
        found = check.distances[0, -1, : probes.k].copy()
        self._exact.scan(check, check.plan, 1, afresh=True)
        true = check.distances[0, -1, : probes.k]
        true = true[true < np.inf]
        if len(true):
            hits = int(np.count_nonzero(found <= true[-1] * (1 + 1e-6)))
            self._audits.note(hits, len(true), self._target)

    def note_forgotten(self, keys: Array) -> None:
        for generation in self._generations:
            generation.note_forgotten(keys)

    def state(self) -> dict[str, Any]:
        return {
            "generations": [each.state(self._window.lo) for each in self._generations],
            "audits": asdict(self._audits),
        }

    def restore(self, state: dict[str, Any]) -> None:
        rows, lo = self._window.rows, self._window.lo
        self._generations = [
            Generation.restore(each, self._kind, rows, lo) for each in state["generations"]
        ]
        self._audits = RecallController(**state["audits"])
