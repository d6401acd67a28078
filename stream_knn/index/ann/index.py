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
from stream_knn.index.ann.rerank import EMBEDDING_SLACK, NodeSamples, Offer, rerank
from stream_knn.index.base import Index
from stream_knn.index.exact.index import ExactIndex
from stream_knn.index.search_batch import SearchBatch, SearchRequest, narrowed
from stream_knn.structs import Structs
from stream_knn.window import Window

BACKENDS: dict[str, type[AnnBackend]] = {"hnsw": HnswBackend, "cells": CellsBackend}

# More generations make inserts cheaper and searches dearer. The cap bounds the time to rebuild one.
_GENERATIONS = 2
MAX_GENERATION = 262_144
_INSERT_BLOCK = 256
# An index begun on a full window takes it in by this many samples a refresh, so answers go on.
_MAX_CATCH_UP = 4096
# Scanning this many samples is faster than searching a generation.
_SMALL = 512
# With nested horizons, the short ones are exact.
_EXACT_HORIZON = 2048
# A generation is rebuilt once the distance has moved this far from the one it was built in.
_MAX_DISTORTION = 0.25


class ApproximateIndex(Index):
    def __init__(self, name: str, window: Window, size: int, recall: float) -> None:
        self.name, self._backend = name, BACKENDS[name]
        self._window = window
        self._exact = ExactIndex(window, sealing=False)
        blocks = math.ceil(
            min(max(size / _GENERATIONS, 2 * _SMALL), MAX_GENERATION) / _INSERT_BLOCK
        )
        self._capacity = blocks * _INSERT_BLOCK
        self._target = recall
        self.generations: list[Generation] = []
        self._controller = RecallController()

    @property
    def recall(self) -> float | None:
        return self._controller.recall

    @property
    def breadth(self) -> int:
        return self._controller.breadth

    @property
    def audit_gap(self) -> int:
        samples = self._window.samples
        return self._controller.gap(
            self._window.live * (samples.scalars.shape[1] + samples.vectors.shape[1])
        )

    def set_distance(self, metric: DistanceParams, scales: Scales) -> None:
        self._embedding = Embedding(metric, scales.center)
        self._exact.set_distance(metric, scales)
        self._tightness: dict[int, float] = {}

    def refresh(self) -> None:
        window = self._window
        lo, hi = window.lo, window.hi
        self.generations = generations = [each for each in self.generations if each.stop > lo]
        if generations and generations[0].start < lo:
            generations[0].close()
            generations[0].mask(lo)
        self._rebuild_one()
        hi = min(hi, self._indexed_to() + _MAX_CATCH_UP)
        while window.live > _SMALL and hi - (start := self._indexed_to()) >= _INSERT_BLOCK:
            if not generations or not generations[-1].is_open:
                generations.append(self._begin(start))
            newest = generations[-1]
            newest.insert(window.samples, min(hi, newest.end))
            if newest.stop == newest.end:
                newest.close()
        self._tightness.clear()

    def _indexed_to(self) -> int:
        return self.generations[-1].stop if self.generations else self._window.lo

    def _begin(self, start: int) -> Generation:
        generation = Generation(start, self._capacity, self._embedding)
        generation.open(self._backend)
        return generation

    def _rebuild_one(self) -> None:
        for at, old in reversed(list(enumerate(self.generations))):
            if old.embedding.distortion(self._embedding.metric) > _MAX_DISTORTION:
                self.generations[at] = new = self._begin(max(old.start, self._window.lo))
                new.insert(self._window.samples, old.stop)
                if not old.is_open:
                    new.close()
                return

    def search(self, searches: SearchBatch, count: int) -> None:
        requests, is_nested = searches.requests[:count], len(searches.horizons) > 1
        starts, stops = requests["start"], requests["stop"]
        indexed = self.generations[-1].stop if self.generations else 0
        edge = np.minimum(stops - _EXACT_HORIZON * is_nested, indexed)
        newest = narrowed(requests, np.maximum(starts, edge), stops)
        # Scans are quicker once near neighbors are known, but nested lists must grow in order.
        first = newest if is_nested else narrowed(requests, edge, edge)
        self._exact.search_ranges(searches, first, count, afresh=True)
        left = [] if is_nested else [newest]
        for each in reversed(self.generations):
            ranges = narrowed(requests, np.maximum(starts, each.start), np.minimum(edge, each.stop))
            self._search_generation(each, searches, ranges)
            left.append(ranges)
        for ranges in left:
            if (ranges["stop"] > ranges["start"]).any():
                self._exact.search_ranges(searches, ranges, count, afresh=False)

    def _search_generation(
        self, generation: Generation, searches: SearchBatch, ranges: Structs[SearchRequest]
    ) -> None:
        """Serve the searches that this generation can, and empty their ranges."""
        # A mostly masked graph is slow: a search walks the masked nodes too.
        small = _SMALL * (
            1 + 2 * (self._backend is HnswBackend and generation.unmasked_share < 0.1)
        )
        chosen = np.flatnonzero(ranges["stop"] - ranges["start"] > small)
        if not len(chosen) or not generation.unmasked:
            return
        points = generation.embed(searches.scalars, searches.vectors, chosen)
        complete = points[:, -1] == 0
        if not complete.all():  # no point of the graph's space stands for a missing value
            chosen, points = chosen[complete], points[complete]
        metric = self._embedding.metric
        if generation.start not in self._tightness:
            tightness = 0.0 if generation.has_gaps else generation.embedding.tightness(metric)
            self._tightness[generation.start] = tightness
        tightness = self._tightness[generation.start]
        # The shortest horizon that reaches the range has the loosest list.
        shortest = searches.horizons.searchsorted(
            searches.requests["stop"][chosen] - ranges["stop"][chosen], "right"
        )
        within = searches.distances[chosen, shortest, searches.k - 1]
        within = (
            within * (EMBEDDING_SLACK / tightness) if tightness else np.full(len(chosen), np.inf)
        )
        asked = points, within, searches.k, self.breadth, generation.unmasked
        chains = NodeSamples(generation.start, generation.newest, generation.older)
        for which, nodes, lengths in generation.nodes.nearest(*asked):
            offer = Offer(chosen[which], shortest[which], nodes, lengths, tightness)
            rerank(self._window.samples, metric, searches, ranges, chains, offer)

    def audit(self, searches: SearchBatch, search: int) -> None:
        """Check one search against exact search, and widen or narrow later searches."""
        mine = slice(search, search + 1)
        check = SearchBatch(
            searches.requests[mine],
            searches.scalars[mine],
            searches.vectors[mine],
            searches.horizons,
            searches.seqs[mine].copy(),
            searches.distances[mine].copy(),
            searches.k,
        )
        found = check.distances[0, -1, : searches.k].copy()
        self._exact.search_ranges(check, check.requests, 1, afresh=True)
        true = check.distances[0, -1, : searches.k]
        true = true[true < np.inf]
        if len(true):
            hits = int(np.count_nonzero(found <= true[-1] * (1 + 1e-6)))
            self._controller.note(hits, len(true), self._target)

    def note_forgotten(self, id_hashes: Array) -> None:
        for generation in self.generations:
            generation.note_forgotten(id_hashes)

    def state(self) -> dict[str, Any]:
        return {
            "generations": [each.state(self._window.lo) for each in self.generations],
            "audits": asdict(self._controller),
        }

    def restore(self, state: dict[str, Any]) -> None:
        samples, lo = self._window.samples, self._window.lo
        self.generations = [
            Generation.restore(each, self._backend, samples, lo) for each in state["generations"]
        ]
        self._controller = RecallController(**state["audits"])
