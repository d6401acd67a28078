"""The approximate indexes: the window as generations of HNSW graphs, or of cells.

The newest samples are scanned exactly, the open generation takes inserts at fixed counts, the
oldest has its expired samples masked, and one that has wholly expired is dropped. Whatever a
generation cannot answer well is scanned exactly instead.
"""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from stream_knn.batch import Array
from stream_knn.features.geometry import Geometry
from stream_knn.features.scales import Scales
from stream_knn.index.audits import Audits
from stream_knn.index.cells import FULL_BREADTH, Cells
from stream_knn.index.embedding import Embedding
from stream_knn.index.exact import ExactIndex
from stream_knn.index.generation import Generation
from stream_knn.index.graph import Graph, Nodes
from stream_knn.index.probes import FROM, UNTIL, Probes
from stream_knn.index.rerank import rerank
from stream_knn.index.window import Window

KINDS: dict[str, type[Nodes]] = {"hnsw": Graph, "cells": Cells}

# More generations make inserts cheaper and searches dearer. The cap bounds the time to rebuild one.
GENERATIONS = 2
MAX_GENERATION = 131_072
INSERT_BLOCK = 256
# An index begun on a full window takes it in by this many samples a cut, so that answers go on.
MAX_CATCH_UP = 4096
# Scanning this many samples is faster than searching a generation.
SMALL = 512
# With nested horizons, the short ones are exact.
EXACT_HORIZON = 2048
# A generation is rebuilt once the geometry has moved this far from the one it was built in.
MAX_DISTORTION = 0.25

# Probes are grouped around this many of themselves, by their first few components.
_PIVOTS = 48
_SKETCH = 32


def _by_locality(vectors: Array) -> Array:
    """An order in which similar probes follow each other, and find their nodes in cache."""
    if len(vectors) < 2 * _PIVOTS or not vectors.shape[1]:
        return np.arange(len(vectors))
    with np.errstate(all="ignore"):
        sketches = vectors[:, :_SKETCH] - vectors[0, :_SKETCH]
        pivots = sketches[:: len(vectors) // _PIVOTS]
        nearness = np.einsum("ij,kj->ik", sketches, pivots) - (pivots * pivots).sum(axis=1) / 2
    first = nearness.argmax(axis=1)
    # Pivots that are near each other are then brought together too.
    return np.lexsort((first, pivots[first].sum(axis=1)))


class ApproximateIndex:
    def __init__(self, name: str, window: Window, size: int, recall: float) -> None:
        self.name, self._kind = name, KINDS[name]
        self._window = window
        self._exact = ExactIndex(window, sealing=False)
        blocks = math.ceil(min(max(size / GENERATIONS, 2 * SMALL), MAX_GENERATION) / INSERT_BLOCK)
        self._capacity = blocks * INSERT_BLOCK
        self._target = recall
        self._generations: list[Generation] = []
        self._audits = Audits()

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

    def measure_by(self, geometry: Geometry, scales: Scales) -> None:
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
            newest.insert(window.rows, min(hi, newest.start + self._capacity))
            if newest.stop == newest.start + self._capacity:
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

    def search(self, probes: Probes, count: int) -> None:
        # Cells suit some data and not other, so they read everything until audits have tried them.
        is_on_trial = self._audits.probation and self._kind is Cells
        self._search(probes, count, FULL_BREADTH if is_on_trial else self.breadth)

    def _search(self, probes: Probes, count: int, breadth: int) -> None:
        plan = probes.plan[:count]
        graphed = self._generations[-1].stop if self._generations else 0
        edge = np.minimum(plan[:, UNTIL] - EXACT_HORIZON * (len(probes.horizons) > 1), graphed)
        ranges = plan[:, : UNTIL + 1].copy()
        ranges[:, FROM] = np.maximum(plan[:, FROM], edge)
        self._exact.scan(probes, ranges, count, afresh=True)
        order = _by_locality(probes.vectors[:count])
        for generation in reversed(self._generations):
            ranges[:, FROM] = np.maximum(plan[:, FROM], generation.start)
            ranges[:, UNTIL] = np.minimum(edge, generation.stop)
            self._search_generation(generation, probes, ranges, order, breadth)
            if (ranges[:, UNTIL] > ranges[:, FROM]).any():
                self._exact.scan(probes, ranges, count, afresh=False)

    def _search_generation(
        self, generation: Generation, probes: Probes, ranges: Array, order: Array, breadth: int
    ) -> None:
        """Serve the probes that this generation can, emptying their ranges."""
        share = generation.unmasked_share
        # A mostly masked graph is slow: a search walks the masked nodes too.
        chosen = order[
            (ranges[:, UNTIL] - ranges[:, FROM])[order] > SMALL * (1 + 2 * (share < 0.1))
        ]
        if not len(chosen) or not generation.unmasked:
            return
        points = generation.embed(probes.scalars, probes.vectors, chosen)
        complete = points[:, -1] == 0
        if not complete.all():  # no point of the graph's space stands for a missing value
            chosen, points = chosen[complete], points[complete]
        nodes, squares = generation.nodes.nearest(points, probes.k, breadth, generation.unmasked)
        geometry = self._embedding.geometry
        if generation.start not in self._tightness:
            tightness = 0.0 if generation.has_gaps else generation.embedding.tightness(geometry)
            self._tightness[generation.start] = tightness
        rerank(
            self._window.rows,
            geometry,
            probes,
            ranges,
            chosen,
            nodes,
            squares,
            generation.start,
            generation.newest,
            generation.older,
            self._tightness[generation.start],
            nodes.shape[1] == generation.unmasked,
        )

    def audit(self, probes: Probes, probe: int) -> None:
        """Check one searched probe against exact search, and widen or narrow later searches."""
        mine = slice(probe, probe + 1)
        check = Probes(
            probes.plan[mine],
            probes.scalars[mine],
            probes.vectors[mine],
            probes.horizons,
            probes.seqs[mine].copy(),
            probes.distances[mine].copy(),
            probes.k,
        )
        if self._audits.probation:
            self._search(check, 1, self.breadth)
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
        self._audits = Audits(**state["audits"])
