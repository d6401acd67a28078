"""Lists each query's neighbors, and judges how well they support an answer.

A point's *remoteness* is its mean distance to its nearest neighbors. Support compares a query's
with that of recent samples, each taken as of its own `time`. Queries never enter the reference,
so a stream of strange queries stays flagged for as long as it lasts.
"""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.config import Config
from stream_knn.engine.classes import MAX_CLASSES
from stream_knn.engine.learner.window_update import is_drawn
from stream_knn.engine.output import NeighborOutput
from stream_knn.features.scaling import Fence
from stream_knn.index.search_batch import SearchBatch
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import Plain, inline, kernel, spliced
from stream_knn.prediction import FAR, TOO_FEW
from stream_knn.structs import Struct, Structs
from stream_knn.window import WindowColumns

_REFERENCE: Final = 1024  # samples
# One sample in this many enters the reference, so that it spans many thousands.
REFERENCE_EVERY: Final = 8
_MIN_REFERENCE: Final = 100
_NEAREST: Final = 10  # the neighbors that remoteness averages over, and that adaptive mode needs


class Support(Struct):
    reference: Array = np.zeros(_REFERENCE, np.float32)
    """A ring of the remoteness of recent samples."""
    entered: int
    """How many have entered it so far."""
    needed: int
    """A query with fewer neighbors than this is flagged."""
    false_alarm_rate: float
    is_cosine: bool


def new_support(config: Config) -> Structs[Support]:
    model = config.model
    return Support.new(
        needed=min(_NEAREST, config.window.size) if model.adaptive else model.listed,
        false_alarm_rate=model.false_alarm_rate,
        is_cosine=model.metric == "cosine",
    )


def reference_of(support: Structs[Support]) -> Array:
    return np.asarray(support["reference"][0, : support["entered"].item()])


@inline
def _count_as_remote(reference: Array, remoteness: np.float32) -> int:
    count = np.int32(0)  # as wide as a value, so that the loop runs on whole vectors
    for at in range(len(reference)):
        count = np.int32(count + (reference[at] >= remoteness))
    return int(count)


@spliced
def _score_support(support: Support, remoteness: np.float32) -> float:
    """The earliest third is left out: a nearly empty window made those samples look remote."""
    used = min(_REFERENCE, max(_MIN_REFERENCE, 2 * support.entered // 3))
    end = (support.entered - 1) % _REFERENCE + 1
    count = _count_as_remote(support.reference[max(end - used, 0) : end], remoteness)
    count += _count_as_remote(support.reference[_REFERENCE - max(used - end, 0) :], remoteness)
    return count / used


@spliced
def _is_outside(fences: Structs[Fence], point: Array) -> bool:
    """A feature that has little weight, or none yet, can still be out of all range."""
    is_outside = False
    for column, fence in enumerate(fences):
        is_outside |= (point[column] < fence.lowest) | (point[column] > fence.highest)
    return is_outside


@spliced
def _widen(fences: Structs[Fence], point: Array) -> None:
    for column, fence in enumerate(fences):
        if point[column] == point[column]:
            fence.lowest = min(fence.lowest, point[column] - fence.margin)
            fence.highest = max(fence.highest, point[column] + fence.margin)


@spliced
def _list_neighbors(
    samples: WindowColumns,
    seqs: Array,
    distances: Array,
    output: NeighborOutput,
    answer: int,
    rows: Array,
) -> None:
    for place in range(len(rows)):
        is_found = seqs[place] != NONE
        row = seqs[place] - samples.base if is_found else 0
        rows[place], output.distances[answer, place] = row, distances[place]
        for target in range(len(output.labels)):
            label = samples.labels[row, target] if is_found else np.nan
            output.labels[target, answer, place] = label
            output.slots[target, answer, place] = int(label) if 0 <= label < MAX_CLASSES else NONE


@kernel
def describe_neighbors(
    window: Plain[WindowColumns],
    batch: Plain[SearchBatch],
    count: int,
    state: tuple[Structs[Support], Structs[Fence]],
    class_list: int,
    out: Plain[NeighborOutput],
    listing: tuple[Array, Array],
) -> int:
    """Write each prediction's neighbors and support, and let evaluated samples enter the reference.

    Under cosine, chords are first turned into distances. Fills in `EngineContext.listing`, and
    returns the count of predictions.
    """
    samples, searches = WindowColumns(*window), SearchBatch(*batch)
    output = NeighborOutput(*out)
    (answered, rows), support, fences, answers = listing, state[0][0], state[1], 0
    for search in range(count):
        request, point = searches.requests[search], searches.scalars[search]
        for horizon in range(len(searches.horizons) * support.is_cosine):
            chords = searches.distances[search, horizon]
            for place in range(len(chords)):
                chords[place] *= chords[place] / 2
        seqs, distances = searches.seqs[search, -1], searches.distances[search, -1]
        found, total = 0, 0.0
        while found < searches.k and seqs[found] != NONE:
            total += distances[found] if found < _NEAREST else 0.0
            found += 1
        remoteness, answer = np.float32(total / min(found, _NEAREST)), request.answer
        if answer != NONE:
            _list_neighbors(samples, seqs, distances, output, answer, rows[answers])
            is_judged = support.entered >= _MIN_REFERENCE and found
            output.support[answer] = _score_support(support, remoteness) if is_judged else np.nan
            is_far = output.support[answer] < support.false_alarm_rate or _is_outside(fences, point)
            output.flags[answer, FAR] = is_far and found > 0
            output.flags[answer, TOO_FEW] = found < support.needed
            counts, answered[answers] = output.counts[answer], answer
            counts.found, counts.class_list = found, class_list
            answers += 1
        if request.evaluates != NONE:
            _widen(fences, point)
            if found >= min(support.needed, _NEAREST) and is_drawn(
                request.evaluates, REFERENCE_EVERY
            ):
                support.reference[support.entered % _REFERENCE] = remoteness
                support.entered += 1
    return answers
