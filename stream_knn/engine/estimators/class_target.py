"""What both estimators do for a class: decide on an answer, and score the probabilities."""

from collections.abc import Sequence

import numpy as np

from stream_knn.arrays import Array
from stream_knn.config import Target
from stream_knn.engine.classes import ClassSlot
from stream_knn.engine.estimators.running_loss import LOSS_MEMORY, TargetStats, count_loss
from stream_knn.jit.basics import NONE
from stream_knn.jit.compile import helper, inline
from stream_knn.structs import Struct, Structs


class DecisionRule(Struct):
    """How one target's answer is decided."""

    position: int
    """Among the config's targets."""
    is_class: bool
    positive: int
    """The slot of the class that `cutoff` applies to, or NONE."""
    cutoff: float
    balance: bool


def decision_rule(
    position: int, target: Target, slots: Sequence[str | None]
) -> Structs[DecisionRule]:
    name = target.positive_among([each for each in slots if each]) if target.cutoff else None
    return DecisionRule.new(
        position=position,
        is_class=target.is_class,
        positive=slots.index(name) if name else NONE,
        cutoff=target.cutoff or 0.0,
        balance=target.balance,
    )


@helper
def decide(rule: DecisionRule, rates: Array, shares: Array, labels: Array) -> int:
    """The class to answer with. A tie goes to the class that comes first among `labels`."""
    if rule.positive != NONE and shares[rule.positive] >= rule.cutoff:
        return rule.positive
    best, highest = max(rule.positive, 0), 0.0
    for at in range(len(labels) + len(shares)):
        label = labels[at] if at < len(labels) else at - len(labels)
        if label == label and label != rule.positive:
            candidate = int(label)
            score = shares[candidate] / (rates[candidate] + 1 / LOSS_MEMORY if rule.balance else 1)
            if score > highest:
                best, highest = candidate, score
    return best


@inline
def write_shares(shares: Array, slots: Structs[ClassSlot], version: int, out: Array) -> None:
    """Copy shares, with NaN for a class that was not yet learned at `version`."""
    for label in range(len(shares)):
        out[label] = shares[label] if slots[label].first_seen <= version else np.nan


@inline
def brier(shares: Array, label: int) -> float:
    """Halved, so that with two classes it is the usual (p - y)^2."""
    total = 0.0
    for each in range(len(shares)):
        gap = shares[each] - (each == label)
        total += gap * gap
    return total / 2


@helper
def score_class(stats: TargetStats, rates: Array, shares: Array, label: int) -> None:
    """Score predicted `shares` against the running class `rates`, and move those."""
    step = count_loss(stats, brier(shares, label), brier(rates, label))
    for each in range(len(rates)):
        rates[each] += step * ((each == label) - rates[each])
