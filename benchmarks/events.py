"""The default model's risk and ETA on three event logs, beside LightGBM's.

A log has one row an event, in the order of time. An item's first row has its features and due time,
its last is its end, and a `check` row only asks about it. Every row but the last is scored, unless
it is past the due time or its item is among the first tenth. None of `replay`'s scoring is used.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import brier_score_loss, mean_absolute_error, roc_auc_score

from benchmarks import event_peers
from benchmarks.common import DELAY_CONFIGS, arguments, one_core, show
from stream_knn.backtest.replay import replay
from stream_knn.config import load_config
from stream_knn.prediction import PROBABILITIES

HOUR = 3600
ASKS = "check"
# A stage's own coverage is shown if it has this many scored events.
COMMON_STAGE = 1000


def log_config(features, query, update, outcome):
    statuses = {"query": query, "update": update, "ask": ASKS, "outcome": outcome}
    return {
        "features": features,
        "targets": {"late": "deadline"},
        "fields": {"label_time": "time", "status": "status"},
        "when": {role: {"status": status} for role, status in statuses.items()},
    }


LOGS = {
    "helpdesk": log_config(
        {"hour": "number", "weekday": {"kind": "cyclic", "period": 7}},
        "opened",
        [f"step{number}" for number in range(1, 10)],
        "closed",
    ),
    "orders": log_config(
        {"customer_state": "category", "customer_zip": "number", "seller": "category"}
        | dict.fromkeys(("promised_days", "price", "freight", "items"), "number"),
        "created",
        ["approved", "shipped"],
        "delivered",
    ),
    "flights": log_config(DELAY_CONFIGS["flights"]["features"], "boarding", "departed", "arrived"),
}
REFIT_DAYS = {"helpdesk": 45, "orders": 14, "flights": 3}


def read_events(path):
    """Each row but an item's last, with what became of the item, and the names of the features."""
    log = pd.read_csv(path, dtype={"id": str}, low_memory=False)
    features = [name for name in log if name not in ("id", "time", "status", "due_time")]
    for name in ("time", "due_time"):
        log[name] = (pd.to_datetime(log[name]) - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    items = log.groupby("id", sort=False)
    log[features] = items[features].transform("first")
    log = log.assign(
        due=items.due_time.transform("first"),
        began=items.time.transform("first"),
        end=items.time.transform("last"),
        step=items.cumcount(),
        stage=log.status.mask(log.status == ASKS).groupby(log.id).ffill(),
        is_counted=items.ngroup() >= items.ngroups // 10,
    )[items.cumcount(ascending=False) > 0]
    log["late"] = log.end > log.due
    log["is_scored"] = log.is_counted & (log.time <= log.due)
    return log.reset_index(drop=True), features


def our_answers(config, path, events):
    parts = []

    def keep(predictions):
        late = predictions.targets["late"]
        columns = {"id": predictions.ids, "risk": late.shares[:, PROBABILITIES, 1]}
        parts.append(pd.DataFrame(columns | {name: late.timings[name] for name in ("p50", "p90")}))

    with one_core():
        replay(load_config(config), path, on_predictions=keep)
    answers = pd.concat(parts, ignore_index=True)
    answers["step"] = answers.groupby("id").cumcount()
    return events[["id", "step"]].merge(answers, how="left")


def scores(events, answers):
    """An event with no answer, as one at the very moment of its item's end has, is left out."""
    scored = events.join(answers[["risk", "p50", "p90"]])[events.is_scored].dropna(subset="p50")
    first, later = scored[scored.step == 0], scored[scored.step > 0]
    held = scored.end <= scored.p90
    stages = held.groupby(scored.stage, sort=False).agg(["mean", "size"])
    return {
        "scored": len(scored),
        "first AUC": roc_auc_score(first.late, first.risk),
        "later AUC": roc_auc_score(later.late, later.risk),
        "later Brier": brier_score_loss(later.late, later.risk),
        "ETA error": mean_absolute_error(later.end, later.p50) / HOUR,
        "p90": held.mean(),
        "stages": stages["mean"][stages["size"] >= COMMON_STAGE].to_dict(),
    }


def best_of(runs):
    """Each figure from the run that did best at it. The coverage is that of the best ETA."""
    best = min(runs, key=lambda each: each["ETA error"])
    highest = {name: max(each[name] for each in runs) for name in ("first AUC", "later AUC")}
    return best | highest | {"later Brier": min(each["later Brier"] for each in runs)}


def cells(figures):
    return [
        f"{figures['scored']:,}",
        f"{figures['first AUC']:.3f}",
        f"{figures['later AUC']:.3f} / {figures['later Brier']:.4f}",
        np.format_float_positional(figures["ETA error"], 4, fractional=False, trim="-"),
        f"{figures['p90']:.1%}",
        ", ".join(f"{stage} {held:.1%}" for stage, held in figures["stages"].items()),
    ]


def compare(data, name):
    path = Path(data, "events", f"{name}.csv.gz")
    events, features = read_events(path)
    table = event_peers.feature_table(events, features)
    runs = {
        title: scores(events, event_peers.run_lightgbm(events, table, REFIT_DAYS[name], setting))
        for title, setting in event_peers.SETTINGS.items()
    }
    rows = {
        "stream_knn": scores(events, our_answers(LOGS[name], path, events)),
        "LightGBM, best of each figure": best_of(list(runs.values())),
        **{f"LightGBM, {title}": figures for title, figures in runs.items()},
    }
    header = ["", "Scored", "First, AUC", "Later, AUC / Brier", "Later, ETA's error in hours"]
    header += ["p90 held", "p90 held, by stage"]
    show(name, header, [[title, *cells(figures)] for title, figures in rows.items()])


if __name__ == "__main__":
    folder, parts = arguments(__doc__, LOGS)
    for part in parts:
        compare(folder, part)
