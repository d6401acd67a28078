"""From a target's estimate to its answer, and from its label to its track record.

Both estimators end here. For a class this is the decision; `conformal.py` has a number's part.
"""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.config import Target
from stream_knn.engine.classes import first_slots
from stream_knn.index.search_batch import NONE
from stream_knn.jit.compile import helper, inline

# Entries of `Record.figures`.
SCORED: Final = 0
LOSS: Final = 1
BASELINE_LOSS: Final = 2
MEAN: Final = 3  # of a number's labels
MISS_RATE: Final = 4  # the level that intervals are now cut at
LOWEST: Final = 5  # the range of a number's labels, rounded outward
HIGHEST: Final = 6
SPIKE: Final = 7  # how far a label may differ where most are equal; see `conformal.check_level`
LAST_SPIKE: Final = 8
LEVEL_SINCE: Final = 9  # the sample at which the mean last began again

# Entries of `Record.band`.
READY: Final = 0  # there are enough errors for an interval
ERROR: Final = 1  # the mean absolute error, with outliers clipped
LOW: Final = 2  # quantiles of the errors
MIDDLE: Final = 3
HIGH: Final = 4
BIAS: Final = 5  # their mean
BAND: Final = 6

MEMORY: Final = 1000  # samples, for the running figures
ERRORS: Final = 1000


class Rule(NamedTuple):
    """How one target's answer is decided."""

    target: int
    is_class: bool
    positive: int
    """The class that `cutoff` applies to, or NONE."""
    cutoff: float
    balance: bool
    miss_rate: float

    @classmethod
    def of(cls, position: int, target: Target, slots: Sequence[str | None]) -> "Rule":
        cutoff = target.cutoff
        name = target.positive_among([each for each in slots if each]) if cutoff else None
        positive = slots.index(name) if name else NONE
        miss_rate = 1 - target.coverage
        return cls(position, target.is_class, positive, cutoff or 0.0, target.balance, miss_rate)


class Record(NamedTuple):
    figures: Array
    band: Array
    """For a number: all that a prediction needs of the record."""
    rates: Array
    """[classes]: the running share of each class."""
    errors: Array
    """[2, ERRORS] for a number: recent errors as a ring, and the same in ascending order."""

    @classmethod
    def begin(cls, target: Target) -> "Record":
        figures = np.zeros(LEVEL_SINCE + 1)
        figures[MISS_RATE], figures[LOWEST], figures[HIGHEST] = 1 - target.coverage, np.inf, -np.inf
        rates, errors = np.zeros(first_slots(target)), np.zeros((2, ERRORS * (not target.is_class)))
        return cls(figures, np.zeros(BAND), rates, errors)

    @classmethod
    def restore(cls, state: list[Any]) -> "Record":
        return cls._make(map(np.array, state))


@helper
def decide(rule: Rule, rates: Array, shares: Array, labels: Array) -> int:
    """The class to answer with. A tie goes to the class that comes first among `labels`."""
    if rule.positive != NONE and shares[rule.positive] >= rule.cutoff:
        return rule.positive
    best, highest = max(rule.positive, 0), 0.0
    for at in range(len(labels) + len(shares)):
        label = labels[at] if at < len(labels) else at - len(labels)
        if label == label and label != rule.positive:
            candidate = int(label)
            score = shares[candidate] / (rates[candidate] + 1 / MEMORY if rule.balance else 1)
            if score > highest:
                best, highest = candidate, score
    return best


@helper
def write_shares(shares: Array, debuts: Array, tick: int, out: Array) -> None:
    """Copy shares to every other place, with NaN for a class not yet learned at `tick`."""
    for label in range(len(shares)):
        out[2 * label] = shares[label] if debuts[label] <= tick else np.nan


@inline
def count_loss(figures: Array, loss: float, baseline_loss: float) -> float:
    figures[SCORED] += 1
    step: float = 1 / min(figures[SCORED], MEMORY)
    figures[LOSS] += step * (loss - figures[LOSS])
    figures[BASELINE_LOSS] += step * (baseline_loss - figures[BASELINE_LOSS])
    return step


@inline
def brier(shares: Array, label: int) -> float:
    """Halved, so that with two classes it is the usual (p - y)^2."""
    total = 0.0
    for each in range(len(shares)):
        gap = shares[each] - (each == label)
        total += gap * gap
    return total / 2


@helper
def score_class(record: Record, shares: Array, label: int) -> None:
    step = count_loss(record.figures, brier(shares, label), brier(record.rates, label))
    for each in range(len(record.rates)):
        record.rates[each] += step * ((each == label) - record.rates[each])
