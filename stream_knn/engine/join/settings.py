"""What the join's kernels need to know of a config."""

from collections.abc import Collection
from typing import Final

import numpy as np

from stream_knn.arrays import Array
from stream_knn.batch import category_code
from stream_knn.config import Config
from stream_knn.engine.join.state import JoinRules
from stream_knn.features.encoding import FeatureEncoding
from stream_knn.jit.basics import NONE
from stream_knn.structs import Structs

# With no `join.max_age`, a query waits at least this many times as long as quick outcomes take.
_WAITS: Final = 6.0


def join_rules(config: Config) -> Structs[JoinRules]:
    names, targets, max_age = list(config.targets), config.targets, config.join.max_age

    def bits(chosen: Collection[str]) -> int:
        return sum(1 << names.index(name) for name in chosen)

    return JoinRules.new(
        size=config.join.size,
        max_age=config.join.patience,
        stretch=_WAITS if max_age is None else 0.0,
        ages_by_queries=max_age is not None and not config.deadlines,
        first_status=_first_status(config),
        first_deadline=names.index(config.deadlines[0]) if config.deadlines else NONE,
        watched=names.index(config.watched) if config.watched else NONE,
        every=(config.watch and config.watch.every) or np.nan,
        movable=bits(
            [
                name
                for name in config.deadlines
                if targets[name].after is None and targets[name].promise == "latest"
            ]
        ),
        timed=bits(config.timed_targets),
        has_only_curves=config.has_only_curves,
    )


def _first_status(config: Config) -> float:
    """The first that `when.query` lists. Any others are those of items that are under way."""
    listed = (config.when.query or {}).get(config.fields.status or "")
    first = listed[0] if isinstance(listed, list) and listed else listed
    return category_code(first.strip()) if isinstance(first, str) else np.nan


def fixed_features(config: Config, encoding: FeatureEncoding) -> Array:
    """See `JoinState.is_fixed`."""
    fields = config.fields
    of_each_event = {fields.time or "time", fields.label_time or "label_time", fields.status}
    is_fixed = [
        bool(of_each_event.intersection(filter(None, (each.field, each.start, each.end))))
        for each in encoding.features
    ]
    return np.array(is_fixed, bool)[encoding.scalar_features]
