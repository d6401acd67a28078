"""Lists in a prediction the neighbors that its curve rests on.

The textbook model lists its k. The adaptive model lists the nearest that say something, and those
of another stage only if its own has too few. A difference in stage adds no distance here.
"""

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.derived_labels import DEADLINE, resolve_label
from stream_knn.engine.output import NeighborOutput
from stream_knn.engine.survival.neighbors import (
    CurveRules,
    CurveScratch,
    Population,
    measure,
)
from stream_knn.engine.survival.spells import take_stage
from stream_knn.jit.basics import NONE, fill
from stream_knn.jit.compile import spliced


@spliced
def choose_listed(
    population: Population,
    rules: CurveRules,
    work: CurveScratch,
    sources: Array,
    rows: Array,
    distances: Array,
) -> int:
    """Fill in the rows and distances of the neighbors to list, nearest first, and count them."""
    subject, spells, found, peers = work.subject[0], population.spells, 0, 0
    for at in range(subject.count):
        peers += spells[work.rows[at]].stage == subject.stage and work.seen[at].is_telling > 0
    fill(rows, 0)
    fill(distances, np.inf)
    for at in range(subject.count):
        row = work.rows[at]
        is_peer = spells[row].stage == subject.stage
        is_apt = work.seen[at].is_telling > 0 and (is_peer or peers < len(rows))
        if found == len(rows) or not (is_apt or rules.k):
            continue
        if not is_peer:
            take_stage(sources, work.point, spells[row].stage)
        length = measure(population.samples, population.metric, work.point, work.vector, row)
        length = length * length / 2 if rules.is_cosine else length
        if not is_peer:
            take_stage(sources, work.point, subject.stage)
        place, found = found, found + 1
        while place and distances[place - 1] > length:
            rows[place], distances[place] = rows[place - 1], distances[place - 1]
            place -= 1
        rows[place], distances[place] = row, length
    return found


@spliced
def write_labels(
    population: Population,
    units: Array,
    known_until: float,
    rows: Array,
    output: NeighborOutput,
    answer: int,
) -> None:
    """An open neighbor has no label, unless it has missed that deadline."""
    for target, unit in enumerate(units):
        labels, slots = output.labels[target, answer], output.slots[target, answer]
        fill(labels, np.nan)
        fill(slots, NONE)
        for place, row in enumerate(rows):
            spell, start = population.spells[row], population.samples.labels[row, target]
            known = spell.closed if spell.closed < np.inf else known_until
            if spell.has_ended or (unit == DEADLINE and known > start):
                labels[place] = label = resolve_label(unit, start, known)
                slots[place] = int(label) if unit == DEADLINE and label == label else NONE
