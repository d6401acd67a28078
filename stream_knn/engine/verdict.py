"""From a target's estimate to its answer, and from its label to its track record.

Both estimators end here. For a class this is the decision. For a number it is an adaptive
conformal interval: quantiles of recent errors, each in units of its own prediction's spread, at
a level that rises after a miss and falls after a hit.
"""

from typing import Any, Final, NamedTuple

import numpy as np

from stream_knn.batch import Array
from stream_knn.config import Target
from stream_knn.index.probes import NONE
from stream_knn.kernel import inline, inner
from stream_knn.prediction import LOWER, UPPER, VALUE

# Entries of `Record.figures`.
SCORED: Final = 0
LOSS: Final = 1
BASELINE_LOSS: Final = 2
MEAN: Final = 3  # of a number's labels
MISS_RATE: Final = 4  # the level that intervals are now cut at

# Entries of `Record.band`.
READY: Final = 0  # there are enough errors for an interval
ERROR: Final = 1  # the mean absolute error, with outliers clipped
LOW: Final = 2  # quantiles of the errors
MIDDLE: Final = 3
HIGH: Final = 4
SIGNED: Final = 5  # a negative label has been seen
BAND: Final = 6

MEMORY: Final = 1000  # samples, for the running figures
ERRORS: Final = 1000
MIN_ERRORS: Final = 20
_LEVEL_SAMPLES: Final = 100
OUTLIER: Final = 10.0  # mean absolute errors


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
    def of(cls, position: int, target: Target, classes: dict[str, int] | None) -> "Rule":
        cutoff = target.cutoff
        name = target.positive_among(classes) if cutoff and classes else None
        positive = classes[name] if classes and name else NONE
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
        figures = np.zeros(5)
        figures[MISS_RATE] = 1 - target.coverage
        return cls(
            figures, np.zeros(BAND), np.zeros(0), np.zeros((2, 0 if target.is_class else ERRORS))
        )

    @classmethod
    def restore(cls, state: list[Any]) -> "Record":
        return cls._make(map(np.array, state))


@inner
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


@inner
def write_shares(shares: Array, debuts: Array, tick: int, out: Array) -> None:
    """Copy shares, with NaN for each class that had not been learned by `tick`."""
    for label in range(len(shares)):
        out[label] = shares[label] if debuts[label] <= tick else np.nan


@inline
def _count(figures: Array, loss: float, baseline_loss: float) -> float:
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


@inner
def score_class(record: Record, shares: Array, label: int) -> None:
    step = _count(record.figures, brier(shares, label), brier(record.rates, label))
    for each in range(len(record.rates)):
        record.rates[each] += step * ((each == label) - record.rates[each])


@inline
def unit_of(band: Array, center: float, deviation: float) -> float:
    """The size of error to expect, given `Record.band` and the neighbors' own mean deviation."""
    unit: float = max((deviation + band[ERROR]) / 2, 1e-12 * abs(center), 1e-100)
    return unit


@inline
def floor_of(band: Array) -> float:
    """A quantity that has never been negative, such as a price, is not predicted so."""
    return 0.0 if band[READY] and not band[SIGNED] else -np.inf


@inline
def write_interval(band: Array, center: float, unit: float, out: Array) -> None:
    """The interval around `center`, stretched if need be to hold `out[VALUE]`."""
    out[LOWER] = out[UPPER] = np.nan
    if band[READY]:
        out[LOWER] = min(max(center + unit * band[LOW], floor_of(band)), out[VALUE])
        out[UPPER] = max(center + unit * band[HIGH], out[VALUE])


@inner
def score_number(
    rule: Rule,
    record: Record,
    band: Array,
    lag: float,
    center: float,
    unit: float,
    value: float,
    label: float,
) -> None:
    """Learn from a label, given the `band` that its prediction had. The mean delay is `lag`."""
    figures, now = record.figures, record.band
    scored, error = int(figures[SCORED]), (label - center) / unit
    miss, surprise = abs(label - center), label - figures[MEAN]
    step = _count(figures, abs(label - value), abs(surprise if scored else label - value))
    if band[READY]:
        missed = not band[LOW] <= error <= band[HIGH]
        # Feedback that is slow must be gentle, or the level would swing.
        level = figures[MISS_RATE] + (rule.miss_rate - missed) / (_LEVEL_SAMPLES + 2 * lag)
        figures[MISS_RATE] = min(max(level, -4 * rule.miss_rate), min(3 * rule.miss_rate, 0.99))
    if now[READY] and now[ERROR] > 0:
        miss = min(miss, OUTLIER * now[ERROR])
    now[SIGNED] = now[SIGNED] or label < 0
    figures[MEAN] += step * surprise
    now[ERROR] += max(step, 0.01) * (miss - now[ERROR])
    _remember(record.errors, scored, error)
    count, ordered = min(scored + 1, ERRORS), record.errors[1]
    if count >= MIN_ERRORS:
        tail = max(int(figures[MISS_RATE] / 2 * (count + 1)) - 1, 0)
        now[LOW], now[MIDDLE], now[HIGH] = (
            ordered[tail],
            ordered[count // 2],
            ordered[count - 1 - tail],
        )
        # Below a level of zero even the extremes are too narrow, and the band is stretched.
        stretch = max(0.0, -figures[MISS_RATE] / rule.miss_rate)
        now[LOW] += stretch * (now[LOW] - now[MIDDLE])
        now[HIGH] += stretch * (now[HIGH] - now[MIDDLE])
        now[READY] = True


@inline
def _remember(errors: Array, scored: int, error: float) -> None:
    """Put an error in place of the oldest."""
    ring, ordered = errors[0], errors[1]
    place = last = min(scored, ERRORS - 1)
    if scored >= ERRORS:
        place = 0
        for at in range(ERRORS):
            place += ordered[at] < ring[scored % ERRORS]
    ring[scored % ERRORS] = error
    while place < last and ordered[place + 1] < error:
        ordered[place] = ordered[place + 1]
        place += 1
    while place > 0 and ordered[place - 1] > error:
        ordered[place] = ordered[place - 1]
        place -= 1
    ordered[place] = error
