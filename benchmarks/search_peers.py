"""Sliding windows built on hnswlib, USearch and faiss, each batched as an expert would.

A peer takes a block of samples at a time, in place of the oldest. `search` returns sequence
numbers. `BREADTHS` are the settings of its speed-for-recall knob, cheapest first.
"""

from functools import partial

import faiss
import hnswlib
import numpy as np
from usearch.index import Index

faiss.omp_set_num_threads(1)
# By default, faiss would not use BLAS for a block of this size, and be up to nine times slower.
faiss.cvar.distance_compute_blas_threshold = 20


class Hnswlib:
    """Replaces in place: an insert under an old label updates that node."""

    BREADTHS = (10, 16, 24, 32, 48, 64, 96, 128, 160, 200, 256, 384)

    def __init__(self, points, links, build_breadth):
        self.size = self.count = len(points)
        self.seqs = np.arange(self.size)
        self.index = hnswlib.Index("l2", points.shape[1])
        self.index.init_index(self.size, links, build_breadth)
        self.index.add_items(points)

    def replace(self, points):
        seqs = self.count + np.arange(len(points))
        self.index.add_items(points, seqs % self.size, num_threads=1)
        self.seqs[seqs % self.size] = seqs
        self.count += len(points)

    def search(self, points, k, breadth):
        self.index.set_ef(breadth)
        return self.seqs[self.index.knn_query(points, k, num_threads=1)[0]]


class USearch:
    BREADTHS = Hnswlib.BREADTHS

    def __init__(self, points, links, build_breadth):
        self.size = self.count = len(points)
        self.index = Index(
            ndim=points.shape[1],
            metric="l2sq",
            dtype="f32",
            connectivity=links,
            expansion_add=build_breadth,
        )
        self.index.add(np.arange(self.size), points)

    def replace(self, points):
        seqs = self.count + np.arange(len(points))
        self.index.remove(seqs - self.size, threads=1)
        self.index.add(seqs, points, threads=1)
        self.count += len(points)

    def search(self, points, k, breadth):
        self.index.expansion_search = breadth
        return self.index.search(points, k, threads=1).keys.astype(np.int64)


class FaissFlat:
    """Exact, over a ring of vectors."""

    BREADTHS = (1,)

    def __init__(self, points):
        self.ring, self.seqs, self.count = points.copy(), np.arange(len(points)), len(points)

    def replace(self, points):
        seqs = self.count + np.arange(len(points))
        self.ring[seqs % len(self.ring)], self.seqs[seqs % len(self.ring)] = points, seqs
        self.count += len(points)

    def search(self, points, k, _):
        return self.seqs[faiss.knn(points, self.ring, k)[1]]


class FaissLists:
    """Inverted lists, trained on the first window. Training again is not charged for."""

    BREADTHS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512)

    def __init__(self, points, recipe):
        self.size = self.count = len(points)
        self.index = faiss.index_factory(points.shape[1], recipe)
        self.index.cp.niter, self.index.cp.max_points_per_centroid = 8, 48
        self.index.train(points)
        self.index.set_direct_map_type(faiss.DirectMap.Hashtable)
        self.index.add_with_ids(points, np.arange(self.size))

    def replace(self, points):
        seqs = self.count + np.arange(len(points))
        self.index.remove_ids(faiss.IDSelectorArray(expired := seqs - self.size))
        self.index.add_with_ids(points, expired + self.size)
        self.count += len(points)

    def search(self, points, k, breadth):
        self.index.nprobe = breadth
        return self.index.search(points, k)[1]


CODES = ("Flat", "SQfp16", "SQ8")
PEERS = {
    "hnswlib M=16 ef_c=200": lambda points: Hnswlib(points, 16, 200),
    "hnswlib M=32 ef_c=128": lambda points: Hnswlib(points, 32, 128),
    "USearch M=32 ef_c=128": lambda points: USearch(points, 32, 128),
    "faiss flat": FaissFlat,
    **{
        f"faiss {recipe}": partial(FaissLists, recipe=recipe)
        for recipe in (f"IVF{lists},{codes}" for lists in (256, 512, 1024) for codes in CODES)
    },
}
