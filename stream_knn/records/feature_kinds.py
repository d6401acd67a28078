"""How each kind of feature is read from a record. The kinds are listed in `config/features.py`."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from stream_knn.config import Feature
from stream_knn.config.base import SECONDS
from stream_knn.records.coercion import Category, Coercer, Number, Vector
from stream_knn.records.times import Time, calendar

Formula = Callable[..., Any]
"""Computes one column of a feature from its inputs, which are all numbers or all arrays."""


class Recipe(NamedTuple):
    inputs: Sequence[tuple[str | None, Coercer]]
    """The fields to read, each with its rule. `Transformed` applies a function to one field."""
    formulas: Sequence[Formula] = ()
    """One for each of the feature's columns. With none, the only input is the feature."""


def recipe_for(feature: Feature, number: Number, time: Time) -> Recipe:
    """`number` and `time` are the config's rules for reading those."""
    match feature.kind:
        case "number" | "cyclic":
            return Recipe([(feature.field, number)])
        case "category":
            return Recipe([(feature.field, Category(lenient=feature.invalid == "missing"))])
        case "vector":
            return Recipe([(feature.field, Vector(feature.width))])
        case "location":  # Adding zero times the other makes both NaN if either is.
            both = [lambda lat, lon: lat + 0 * lon, lambda lat, lon: lon + 0 * lat]
            return Recipe([(feature.lat, Number(90)), (feature.lon, Number(360))], both)
        case "duration":
            unit = SECONDS[feature.unit or "s"]
            ends = [(feature.start, time), (feature.end, time)]
            return Recipe(ends, [lambda start, end: (end - start) / unit])
        case "hour":
            return Recipe([(feature.field, calendar(time, feature.zone, _hour_of_day))])
        case "weekday":  # Monday is 0.
            return Recipe([(feature.field, calendar(time, feature.zone, datetime.weekday))])
    raise NotImplementedError(f"the feature kind {feature.kind!r} has no recipe")


def _hour_of_day(local: datetime) -> float:
    return local.hour + local.minute / 60 + local.second / 3600
