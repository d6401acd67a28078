"""Where the adaptive estimator keeps what it has learned, and its working figures."""

from typing import Final, NamedTuple

from stream_knn.arrays import Array

# Rows of `History.beliefs`; the trend's weights follow.
BASE_RATE: Final = 0  # each class's share, or a number's mean
RECENT_TREND: Final = 1
WEIGHTS: Final = 2

# Entries of `History.losses`, from the end. Each expert's loss comes first, then a number's band.
SEEN: Final = -1
SPREAD: Final = -2  # of a number's labels
LAG: Final = -3  # the mean number of samples learned between a query and its label
LEAD: Final = -4  # how much better than the blend the agile mix alone has lately done

# Rows of `Work.rows`; the evidence comes first.
AGILE_VOTE: Final = 5
STEADY_VOTE: Final = 6
BLENDED: Final = 7
FINAL: Final = 8
OWN_VOTE: Final = 9
RESIDUAL: Final = 10
LOG_BASE: Final = 11
ANCHORED: Final = 12
OFFSETS: Final = 13  # a row for each of the plain votes
WORK_ROWS = 16


class Work(NamedTuple):
    """Scratch space, shared by all models."""

    votes: Array
    """[experts, columns]"""
    rows: Array
    """[WORK_ROWS, columns]"""
    labels: Array
    """[horizons + 2, k]"""
    lines: Array
    """[5, enough for any of: terms, experts, a gradient]"""
    square: Array
    """[PIECES, PIECES]"""
    drifts: Array
    """int64 [probes]: the horizon that each probe saw a collapse to, or NONE."""


class Skills(NamedTuple):
    """What one target has learned, beside its history."""

    fit: Array
    squares: Array
    watch: Array
    """See `drift`. Like `horizon`, it serves only the first target."""
    horizon: Array
    """[horizons]: each one's share of the latest vote."""
    closeness: Array
    """See `strays`."""
    anchor: Array
