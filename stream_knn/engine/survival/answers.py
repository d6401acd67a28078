"""Reads each timed target's answer off one curve, so that the risk and the ETA agree.

The adaptive model's risk for the first deadline is the stacker's. The curve is then rescaled on
each side of that due time to match it (Jeffrey's rule), and all else is read from the result.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.arrays import Array
from stream_knn.engine.derived_labels import DEADLINE, PLAIN, resolve_label
from stream_knn.engine.estimators.class_target import DecisionRule, decide
from stream_knn.engine.estimators.running_loss import LOSS_MEMORY, TargetStats, count_loss
from stream_knn.engine.events import EventHeader
from stream_knn.engine.item_events import ENDS, ItemEvent
from stream_knn.engine.output import TimedOutput
from stream_knn.engine.survival.kaplan_meier import Curve, survival_at, time_at
from stream_knn.engine.survival.stages.risk_stacker import bounded
from stream_knn.jit.compile import helper, inline, spliced
from stream_knn.jit.simd import scratch
from stream_knn.prediction import PROBABILITIES
from stream_knn.structs import Struct, Structs

_WHOLE_SECONDS_FROM: Final = 60.0  # an ETA that is further off than this has no fraction
_MAX_LOSS: Final = 100.0  # times the baseline's, once it has had
_SETTLING: Final = 20  # so many labels
_LEAST_SHARE: Final = 1e-12


class TimedTarget(Struct):
    unit: float
    """See `target_units`. It is PLAIN for a target that is not timed."""
    coverage: float
    rule: DecisionRule


class TimedStats(Struct):
    losses: TargetStats
    """Of the answer to each item's query."""
    labels: int
    mean: float
    """These count samples too."""


class Distribution(NamedTuple):
    """A curve of the seconds from `now`, in which `plain` of the mass past `due` is made `risk`."""

    now: float
    due: float
    plain: float
    risk: float


@inline
def matched(curve: Curve, now: float, due: float, risk: float) -> Distribution:
    """`risk` is NaN to leave the curve as it is."""
    if risk != risk:
        return Distribution(now, np.nan, 0.5, 0.5)
    plain = min(max(survival_at(curve, due - now), _LEAST_SHARE), 1 - _LEAST_SHARE)
    return Distribution(now, due, plain, risk)


@inline
def _risk_past(shown: Distribution, due: float, level: float) -> float:
    """`level` is the plain curve's at that due time."""
    if due == shown.due:
        return shown.risk
    if level <= shown.plain:
        return level * shown.risk / shown.plain
    return 1 - (1 - level) * (1 - shown.risk) / (1 - shown.plain)


@helper
def _end_by(curve: Curve, shown: Distribution, chance: float) -> float:
    """The time by which the item ends with this chance. It is on the due time's proper side."""
    is_late = 1 - chance < shown.risk
    level = (
        (1 - chance) * shown.plain / shown.risk
        if is_late
        else 1 - chance * (1 - shown.plain) / (1 - shown.risk)
    )
    left = time_at(curve, max(min(level, 1 - 1e-6), _LEAST_SHARE))
    end = shown.now + left
    end = float(np.ceil(end - 1e-5)) if left > _WHOLE_SECONDS_FROM else end
    if is_late and end <= shown.due:
        return shown.due + 1e-3
    return shown.due if not is_late and end > shown.due else end


@helper
def _write_risk(
    target: TimedTarget,
    rate: float,
    risks: tuple[float, float],
    output: TimedOutput,
    at: int,
    answer: int,
) -> None:
    """`risks` are the final one and the plain curve's. NaN gives no answer."""
    risk, vote = risks
    shares, rates = output.shares[at, answer], scratch(np.float64, 2)
    shares[-1, 0], shares[-1, 1] = 1 - vote, vote  # VOTES, if there is such a plane
    shares[PROBABILITIES, 0], shares[PROBABILITIES, 1] = 1 - risk, risk
    rates[0], rates[1] = 1 - rate, rate
    value = 1 if risk == 1 else decide(target.rule, rates, shares[PROBABILITIES], rates[:0])
    output.answers[at, answer].value = value if risk == risk else np.nan


@inline
def answer_of(unit: float, output: TimedOutput, at: int, answer: int) -> float:
    """The risk or the duration that has been written."""
    if unit == DEADLINE:
        return float(output.shares[at, answer, PROBABILITIES, 1])
    return float(output.answers[at, answer].value)


@spliced
def write_without_curve(
    targets: Structs[TimedTarget],
    stats: Structs[TimedStats],
    event: EventHeader,
    now: float,
    starts: Array,
    first_answers: Array,
    output: TimedOutput,
) -> None:
    """Write what stands unless a curve replaces it: the window's answer, now or at the query."""
    for at, target in enumerate(targets):
        timing, answer = output.timings[at, event.answer], output.answers[at, event.answer]
        if target.unit == DEADLINE:
            timing.due = starts[at]
            timing.p10 = timing.p50 = timing.p90 = np.nan
            if timing.due <= now or not event.is_searched:
                risk = 1.0 if timing.due <= now else first_answers[at]
                _write_risk(target, stats[at].mean, (risk, risk), output, at, event.answer)
        elif target.unit != PLAIN:
            if not event.is_searched:
                answer.value = answer.vote = first_answers[at]
                answer.lower = answer.upper = np.nan
            if answer.value < (now - starts[at]) / target.unit:  # It has been open for longer.
                answer.value = answer.vote = answer.lower = answer.upper = np.nan


@spliced
def write_from_curve(
    targets: Structs[TimedTarget],
    stats: Structs[TimedStats],
    curve: Curve,
    shown: Distribution,
    starts: Array,
    output: TimedOutput,
    row: int,
) -> None:
    median = _end_by(curve, shown, 0.5)
    for at, target in enumerate(targets):
        timing, answer, start = output.timings[at, row], output.answers[at, row], starts[at]
        if target.unit == DEADLINE:
            timing.p10, timing.p90 = _end_by(curve, shown, 0.1), _end_by(curve, shown, 0.9)
            timing.p50 = median
            if start > shown.now:
                risk = vote = survival_at(curve, start - shown.now)
                if curve.shape[0].is_smooth:
                    risk = bounded(_risk_past(shown, start, vote))
                _write_risk(target, stats[at].mean, (risk, vote), output, at, row)
        elif target.unit != PLAIN and start == start:
            miss = (1 - target.coverage) / 2
            answer.value = (median - start) / target.unit
            answer.lower = (_end_by(curve, shown, miss) - start) / target.unit
            answer.upper = (_end_by(curve, shown, 1 - miss) - start) / target.unit
            answer.vote = (shown.now + time_at(curve, 0.5) - start) / target.unit


@spliced
def score_answers(
    targets: Structs[TimedTarget],
    stats: Structs[TimedStats],
    item: ItemEvent,
    starts: Array,
    first_answers: Array,
) -> None:
    """Take in a closed item's labels. With no outcome it has only the deadlines that it missed."""
    for at, target in enumerate(targets):
        own, is_risk = stats[at], target.unit == DEADLINE
        label = resolve_label(target.unit, starts[at], item.time)
        if (
            target.unit == PLAIN
            or label != label
            or not (item.action == ENDS or (is_risk and label))
        ):
            continue
        is_limited = own.losses.scored >= _SETTLING and not is_risk
        limit = _MAX_LOSS * own.losses.baseline_loss if is_limited else np.inf
        error, surprise = (
            min(abs(label - first_answers[at]), limit),
            min(abs(label - own.mean), limit),
        )
        if first_answers[at] == first_answers[at] and own.labels:
            count_loss(own.losses, error ** (1 + is_risk), surprise ** (1 + is_risk))
        own.labels += 1
        own.mean += math.copysign(surprise, label - own.mean) / min(own.labels, LOSS_MEMORY)
