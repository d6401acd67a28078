"""LightGBM on an event log: one row an event, refitted now and then on the items that had ended."""

from typing import NamedTuple

import lightgbm
import numpy as np
import pandas as pd

DAY = 86_400
# The recent rates are means over so many of the items that ended last.
RECENT = (50, 500)
FEWEST_ROWS = 100
# A category with more values is left out. Given the orders' sellers, the trees overfit, and their
# AUC at later events falls from 0.68 to 0.60.
MOST_VALUES = 100
OBJECTIVES = {
    "risk": {"objective": "binary"},
    "p50": {"objective": "l1"},
    "p90": {"objective": "quantile", "alpha": 0.9},
}
SHARED = {"num_threads": 1, "verbosity": -1, "seed": 0, "force_col_wise": True, "max_bin": 127}


class Setting(NamedTuple):
    trees: int
    parameters: dict
    origin: str
    """The column from which the end is counted: the event's `time`, or the `due` time."""
    has_rates: bool = True


SMALL = {"num_leaves": 7, "learning_rate": 0.05, "min_data_in_leaf": 100, "feature_fraction": 0.7}
LARGE = {"num_leaves": 31, "learning_rate": 0.08, "min_data_in_leaf": 100, "feature_fraction": 0.7}
RANDOM = SMALL | {"extra_trees": True}
SETTINGS = {
    "7 leaves, random splits": Setting(120, RANDOM, "time"),
    "7 leaves, random splits, no recent rates": Setting(120, RANDOM, "time", has_rates=False),
    "7 leaves, no recent rates": Setting(120, SMALL, "time", has_rates=False),
    "31 leaves, from the due time": Setting(120, LARGE, "due"),
}


def recent_mean(times, known_at, values, count):
    """For each time, the mean of the last `count` values that were known by then."""
    order = np.argsort(known_at.to_numpy(), kind="stable")
    means = values.iloc[order].astype(float).rolling(count, min_periods=1).mean()
    return np.r_[np.nan, means][np.searchsorted(known_at.iloc[order], times, side="right")]


def feature_table(events, features):
    """What was known at each event: the item's features, how far it has come, and recent rates."""
    moves = events.stage != events.groupby("id").stage.shift()
    entered = events.time.where(moves).groupby(events.id).ffill()
    table = events[[*features, "stage"]].assign(
        in_stage=events.time - entered,
        age=events.time - events.began,
        entered_at_age=entered - events.began,
        left=events.due - events.time,
        left_on_entering=events.due - entered,
        promise=events.due - events.began,
        stages_so_far=moves.groupby(events.id).cumsum(),
        time_of_day=events.time % DAY,
    )
    items, entries = events[events.step == 0], events[moves]
    left_stage = entries.groupby("id").time.shift(-1).fillna(entries.end)
    for count in RECENT:
        for name, values in {"late": items.late, "overrun": items.end - items.due}.items():
            table[f"recent_{name}_{count}"] = recent_mean(events.time, items.end, values, count)
        for stage, stays in entries.groupby("stage"):
            here, exits = events.stage == stage, left_stage[stays.index]
            # An exit at the event's very time may be its own item's, which is not yet known.
            stay = recent_mean(events.time[here] - 1, exits, exits - stays.time, count)
            table.loc[here, f"recent_stay_{count}"] = stay
    values = table.select_dtypes(exclude="number").nunique()
    table = table.astype(dict.fromkeys(values.index, "category"))
    return table.drop(columns=values.index[values > MOST_VALUES])


def run_lightgbm(events, table, refit_days, setting):
    """The risk, p50 and p90 of each scored event. The fits leave out overdue events too."""
    if not setting.has_rates:
        table = table.loc[:, ~table.columns.str.startswith("recent_")]
    answers = pd.DataFrame(np.nan, events.index, list(OBJECTIVES))
    scored, origin = events[events.is_scored], events[setting.origin]
    period, start = refit_days * DAY, scored.time.min()
    for number, asked in scored.groupby((scored.time - start) // period):
        known = (events.end <= start + number * period) & (events.time <= events.due)
        if known.sum() < FEWEST_ROWS:
            raise ValueError("too few items had ended by the end of the warm-up")
        rows, at = lightgbm.Dataset(table[known], params=SHARED, free_raw_data=False), asked.index
        for name, objective in OBJECTIVES.items():
            labels = events.late if name == "risk" else (events.end - origin) / DAY
            rows.set_label(labels[known].astype(float))
            model = lightgbm.train(SHARED | setting.parameters | objective, rows, setting.trees)
            answer = model.predict(table.loc[at], num_threads=1)
            is_risk = name == "risk"
            answers.loc[at, name] = (
                answer if is_risk else np.fmax(origin[at] + answer * DAY, asked.time)
            )
    return answers
