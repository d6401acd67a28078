"""Picks the columns that hold a file's id and times, by their names and their order in time."""

import re
import time
from collections.abc import Iterable
from typing import Final

import numpy as np

from stream_knn.infer_config.profile import Profile
from stream_knn.records.conversion import MAX_AHEAD
from stream_knn.records.paths import fold

ID_NAME: Final = re.compile(r"\b(id|uuid|guid|key|no|nr|number|ref)$")
_DUE_NAME: Final = re.compile(r"\b(due|promis|estimat|expect|sched|deadline|eta|plan|limit)")
_START_NAME: Final = re.compile(r"\b(creat|placed|purchas|order|open|start|request|submit|sent)")
_END_NAME: Final = re.compile(
    r"\b(label|outcome|deliver|resol|clos|complet|arriv|finish|end|settl|decid|receiv)"
)
# Rows without a time, or with one in the future, are rejected, so there must be few of them.
_NEARLY_ALL: Final = 0.97


def pick_fields(columns: list[Profile]) -> dict[str, Profile]:
    """The columns for `id`, `time`, `label_time` and `due_time`, where there are any."""
    named = {fold(column.name): column for column in columns}
    times = [column for column in columns if column.content == "time"]
    past = [column for column in times if _nearly_all(column.known < time.time() + MAX_AHEAD)]
    picked: dict[str, Profile] = {}

    def pick(key: str, allowed: list[Profile], best_first: Iterable[Profile]) -> None:
        taken = [each.name for each in picked.values()]
        default = [each for each in allowed if each is named.get(key)]
        if found := [each for each in (*default, *best_first) if each.name not in taken]:
            picked[key] = found[0]

    keys = [each for each in columns if each.unique and (each.content == "text" or each.whole)]
    pick("id", keys, (each for each in keys if ID_NAME.search(each.words)))
    complete = [each for each in past if len(each.known) >= _NEARLY_ALL * len(each.values)]
    starts = [each for each in complete if fold(each.name) not in ("label_time", "due_time")]
    pick("time", complete, sorted(starts, key=_as_start))
    if start := picked.get("time"):
        later = [each for each in times if each is not start and _follows(each, start)]
        pick("due_time", times, (each for each in later if _DUE_NAME.search(each.words)))
        ends = [
            each
            for each in past
            if _follows(each, start)
            and _END_NAME.search(each.words)
            and not _DUE_NAME.search(each.words)
        ]
        pick("label_time", past, sorted(ends, key=lambda each: -np.median(each.known)))
    return picked


def _as_start(column: Profile) -> tuple[bool, bool, float]:
    """Least for the column that is most like the moment at which an item is scored."""
    ends = bool(_END_NAME.search(column.words) or _DUE_NAME.search(column.words))
    return ends, not _START_NAME.search(column.words), float(np.median(column.known))


def _follows(column: Profile, start: Profile) -> bool:
    """A date without a time of day may seem to come up to a day early."""
    gaps = column.values - start.values
    return _nearly_all(gaps[~np.isnan(gaps)] > -MAX_AHEAD)


def _nearly_all(truths: np.ndarray) -> bool:
    return bool(len(truths) and truths.mean() >= _NEARLY_ALL)
