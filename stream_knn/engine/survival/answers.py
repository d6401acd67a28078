"""Reads each timed target's answer off one curve, so that the risk and the ETA agree.

The adaptive model's risk for the first deadline is the stacker's. The curve is then rescaled on
each side of that due time to match it (Jeffrey's rule), and everything else is read from the result.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from stream_knn.engine.derived_labels import DEADLINE
from stream_knn.engine.estimators.class_target import DecisionRule, decide
from stream_knn.engine.estimators.running_loss import LOSS_MEMORY, TargetStats, count_loss
from stream_knn.engine.output import TimedOutput
from stream_knn.engine.survival.kaplan_meier import Curve, survival_at, time_at
from stream_knn.engine.survival.risk_stacker import bounded
from stream_knn.jit.compile import helper, inline, spliced
from stream_knn.jit.simd import scratch
from stream_knn.prediction import PROBABILITIES
from stream_knn.structs import Struct

# The risk is averaged over due times this far to either side, in shares of the curve's middle half.
_BLURS: Final = (-0.5, -0.2, 0.0, 0.2, 0.5)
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


@spliced
def blurred_risk(curve: Curve, left: float) -> float:
    """The curve's tail past the due time, less sensitive to which side of it one neighbor fell."""
    width, total = min(time_at(curve, 0.25) - time_at(curve, 0.75), left), 0.0
    for blur in _BLURS:
        total += survival_at(curve, left + blur * width)
    return total / len(_BLURS)


@inline
def matched(curve: Curve, now: float, due: float, risk: float) -> Distribution:
    """`risk` is NaN to leave the curve as it is."""
    if risk != risk:
        return Distribution(now, np.nan, 0.5, 0.5)
    plain = min(max(survival_at(curve, due - now), _LEAST_SHARE), 1 - _LEAST_SHARE)
    return Distribution(now, due, plain, risk)


@inline
def _risk_past(curve: Curve, shown: Distribution, due: float) -> float:
    if due == shown.due:
        return shown.risk
    level = survival_at(curve, due - shown.now)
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
def write_risk(
    target: TimedTarget,
    rate: float,
    risk: float,
    vote: float,
    output: TimedOutput,
    at: int,
    answer: int,
) -> None:
    """A risk of NaN gives no answer."""
    shares, rates = output.shares[at, answer], scratch(np.float64, 2)
    shares[-1, 0], shares[-1, 1] = 1 - vote, vote  # VOTES, if there is such a plane
    shares[PROBABILITIES, 0], shares[PROBABILITIES, 1] = 1 - risk, risk
    rates[0], rates[1] = 1 - rate, rate
    value = 1 if risk == 1 else decide(target.rule, rates, shares[PROBABILITIES], rates[:0])
    output.answers[at, answer].value = value if risk == risk else np.nan


@spliced
def write_deadline(
    curve: Curve,
    shown: Distribution,
    target: TimedTarget,
    rate: float,
    output: TimedOutput,
    at: int,
    answer: int,
) -> None:
    timing = output.timings[at, answer]
    timing.p10, timing.p50 = _end_by(curve, shown, 0.1), _end_by(curve, shown, 0.5)
    timing.p90 = _end_by(curve, shown, 0.9)
    if timing.due > shown.now:
        risk, vote = (
            _risk_past(curve, shown, timing.due),
            survival_at(curve, timing.due - shown.now),
        )
        write_risk(
            target,
            rate,
            bounded(risk) if curve.shape[0].is_smooth else vote,
            vote,
            output,
            at,
            answer,
        )


@spliced
def write_duration(
    curve: Curve,
    shown: Distribution,
    target: TimedTarget,
    start: float,
    output: TimedOutput,
    at: int,
    answer: int,
) -> None:
    out, miss = output.answers[at, answer], (1 - target.coverage) / 2
    out.value = (_end_by(curve, shown, 0.5) - start) / target.unit
    out.lower = (_end_by(curve, shown, miss) - start) / target.unit
    out.upper = (_end_by(curve, shown, 1 - miss) - start) / target.unit
    out.vote = (shown.now + time_at(curve, 0.5) - start) / target.unit


@inline
def answer_of(target: TimedTarget, output: TimedOutput, at: int, answer: int) -> float:
    """The risk or the duration that has been written."""
    is_risk = target.unit == DEADLINE
    return float(
        output.shares[at, answer, PROBABILITIES, 1] if is_risk else output.answers[at, answer].value
    )


@spliced
def score_answer(stats: TimedStats, is_risk: bool, answer: float, label: float) -> None:
    """Take in a label, with the answer that its query got or else NaN."""
    is_limited = stats.losses.scored >= _SETTLING and not is_risk
    limit = _MAX_LOSS * stats.losses.baseline_loss if is_limited else np.inf
    error, surprise = min(abs(label - answer), limit), min(abs(label - stats.mean), limit)
    if answer == answer and stats.labels:
        count_loss(stats.losses, error ** (1 + is_risk), surprise ** (1 + is_risk))
    stats.labels += 1
    stats.mean += math.copysign(surprise, label - stats.mean) / min(stats.labels, LOSS_MEMORY)
