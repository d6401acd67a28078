"""Lists each query's neighbors, and judges how well they support an answer.

A probe's *remoteness* is its mean distance to its nearest neighbors. Support compares a query's
with that of recent samples, each taken as of its own `time`. Queries never enter the reference,
so a stream of strange queries stays flagged for as long as it lasts.
"""

from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.learner.window_update import is_drawn
from stream_knn.engine.output import OutputColumns
from stream_knn.index.search_batch import NONE, SLOT, TEACHES, SearchBatch
from stream_knn.jit.compile import inline, kernel
from stream_knn.prediction import CLASS_LIST, FAR, FOUND, TOO_FEW
from stream_knn.window import WindowColumns

REFERENCE = 1024
# One sample in this many enters the reference, so that it spans many thousands.
REFERENCE_EVERY: Final = 8
MIN_REFERENCE: Final = 100
NEAREST: Final = 10  # the neighbors that remoteness averages over, and that adaptive mode needs


@inline
def _count_as_remote(reference: Array, remoteness: np.float32) -> int:
    count = np.int32(0)  # as wide as a value, so that the loop runs on whole vectors
    for at in range(len(reference)):
        count = np.int32(count + (reference[at] >= remoteness))
    return int(count)


@inline
def _support(reference: Array, taught: int, remoteness: np.float32) -> float:
    """The earliest third is left out: a nearly empty window made those samples look remote."""
    used = min(len(reference), max(MIN_REFERENCE, 2 * taught // 3))
    end = (taught - 1) % len(reference) + 1
    count = _count_as_remote(reference[max(end - used, 0) : end], remoteness)
    count += _count_as_remote(reference[len(reference) - max(used - end, 0) :], remoteness)
    return count / used


@kernel
def report(
    rows: WindowColumns,
    probes: SearchBatch,
    count: int,
    sheet: OutputColumns,
    listing: Array,
    slots: Array,
    reference: Array,
    taught: int,
    fences: Array,
    needed: int,
    false_alarm_rate: float,
    cosine: bool,
    class_list: int,
) -> tuple[int, int, int]:
    """Fill in the sheet. Under cosine, first turn chords into distances.

    `reference` is a float32 ring that `taught` samples have entered so far. A query with fewer
    than `needed` neighbors is flagged. Each answer gets its neighbors' rows in `listing`, and its
    slot in `slots`. Returns the new `taught`, the number of answers, and their first slot if no
    other answers lie among them, or else NONE.
    """
    answered = 0
    for probe in range(count):
        if cosine:
            for horizon in range(len(probes.horizons)):
                chords = probes.distances[probe, horizon]
                for place in range(len(chords)):
                    chords[place] *= chords[place] / 2
        seqs, distances = probes.seqs[probe, -1], probes.distances[probe, -1]
        found, total = 0, 0.0
        while found < probes.k and seqs[found] != NONE:
            total += distances[found] if found < NEAREST else 0.0
            found += 1
        remoteness = np.float32(total / min(found, NEAREST))
        slot = probes.plan[probe, SLOT]
        if slot != NONE:
            for place in range(listing.shape[1]):
                row = seqs[place] - rows.base if place < found else 0
                listing[answered, place], sheet.distances[slot, place] = row, distances[place]
                for target in range(len(sheet.labels)):
                    label = rows.labels[row, target] if place < found else np.nan
                    sheet.labels[target, slot, place] = label
                    sheet.places[target, slot, place] = int(label) if 0 <= label < 2**31 else NONE
            slots[answered] = slot
            answered += 1
            support = np.nan
            if taught >= MIN_REFERENCE and found:
                support = _support(reference, taught, remoteness)
            far = support < false_alarm_rate
            # A feature that has little weight, or none yet, can still be out of all range.
            for column in range(fences.shape[1]):
                value = probes.scalars[probe, column]
                far |= (value < fences[0, column]) | (value > fences[1, column])
            sheet.support[slot], sheet.counts[slot, FOUND] = support, found
            sheet.counts[slot, CLASS_LIST] = class_list
            sheet.flags[slot, FAR], sheet.flags[slot, TOO_FEW] = far and found > 0, found < needed
        seq = probes.plan[probe, TEACHES]
        for column in range(fences.shape[1] if seq != NONE else 0):
            value, margin = probes.scalars[probe, column], fences[2, column]
            if value == value:
                fences[0, column] = min(fences[0, column], value - margin)
                fences[1, column] = max(fences[1, column], value + margin)
        if seq != NONE and found >= min(needed, NEAREST) and is_drawn(seq, REFERENCE_EVERY):
            reference[taught % len(reference)] = remoteness
            taught += 1
    in_a_row = answered > 0 and slots[answered - 1] - slots[0] == answered - 1
    return taught, answered, slots[0] if in_a_row else NONE
