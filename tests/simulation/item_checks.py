"""What must hold for an item's risk and ETA, and over its revisions and alerts."""

import math
from datetime import datetime
from typing import NamedTuple

import msgspec
import numpy as np

from stream_knn.batch import ASK, FORGET, Batch, Transit
from stream_knn.engine import Engine

# An ETA is absurd if it is so many times further off than anything has been seen to take.
ABSURD_P50, ABSURD_P90 = 5, 10
_MAY_FOLLOW = {
    "recovered": {"at_risk", "overdue"},
    "closed": {"at_risk", "overdue"},
    "at_risk": {None, "recovered", "overdue"},
    "overdue": {None, "recovered", "at_risk"},
}


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def timing_faults(time, risk, due_time, eta, longest):
    """Of one prediction or alert. `longest` is the longest wait or promise that has been seen."""
    time, due = seconds(time) if time else math.nan, seconds(due_time) if due_time else math.nan
    if risk is not None and not 0 <= risk <= 1:
        yield f"a risk of {risk}"
    if due <= time and risk != 1:
        yield f"a risk of {risk}, though it is overdue"
    if eta is None:
        return
    p10, p50, p90 = ends = seconds(eta.p10), seconds(eta.p50), seconds(eta.p90)
    if time > p10 or not p10 <= p50 <= p90:
        yield f"{eta}, which is out of order or past"
    if p50 - time > ABSURD_P50 * longest or p90 - time > ABSURD_P90 * longest:
        yield f"an ETA of {[round((end - time) / longest, 1) for end in ends]} longest waits"
    if risk is None and due == due:
        yield "an ETA and no risk"
    for end, level in zip(ends, (0.9, 0.5, 0.1), strict=True):
        is_clear = risk is not None and abs(risk - level) > 1e-6 and abs(end - due) > 1
        if is_clear and (end > due) != (risk > level):
            yield f"a risk of {risk} for {due_time}, but {eta}"


class Call(NamedTuple):
    """A batch that the engine got, and its predictions and alerts, each with its row."""

    batch: Batch
    transit: Transit
    predictions: list
    alerts: list

    def note(self, part, rows=None):
        """`rows` are those of the batch that the engine was given, if not all."""
        rows = np.arange(len(self.batch)) if rows is None else rows
        self.predictions.extend(zip(rows[part.rows].tolist(), part.to_list(), strict=True))
        causes = rows[part.alerts.entries["row"]].tolist()
        self.alerts.extend(zip(causes, part.alerts.to_list(), strict=True))


def history_faults(calls, alert_at):
    """Of all the calls that led to one engine's state."""
    forgotten_at, revisions, alerts = {}, {}, {}
    for number, call in enumerate(calls):
        for row in np.flatnonzero(call.batch.roles == FORGET).tolist():
            forgotten_at.setdefault(call.batch.ids[row], (number, row))
        for row, each in call.predictions:
            # A reply repeats the id that it was asked with, whatever became of that item.
            own = [each.id] * (each.trigger in ("update", "timer"))
            for id in forgotten_at.keys() & {*own, *each.neighbors.ids}:
                if forgotten_at[id] < (number, row):
                    yield f"forgotten: {id} is in the {each.trigger} of {each.id}"
            if own:
                before = revisions.get(each.id, 0)
                if each.revision < before + (each.trigger == "timer"):
                    yield f"revision: {each.revision} after {before} in {each.id}'s {each.trigger}"
                revisions[each.id] = each.revision
            elif each.trigger == "query" and each.revision == 0:  # It may have expired.
                revisions.pop(each.id, None)
        for row, each in call.alerts:
            if forgotten_at.get(each.id, (number, row)) < (number, row):
                yield f"forgotten: {each}"
            if not _may_follow(alerts.get(each.id), each, alert_at):
                yield f"alert: {each} follows {alerts.get(each.id)}"
            alerts[each.id] = None if each.change == "closed" else each


def _may_follow(last, alert, alert_at):
    change = last and last.change
    if change not in _MAY_FOLLOW[alert.change] or (last and alert.revision <= last.revision):
        return False
    if alert.change == "at_risk":
        return alert.risk >= (alert_at / 2 if change == "overdue" else alert_at)
    if alert.change == "overdue":
        return alert.risk == 1 and seconds(alert.due_time) <= seconds(alert.time)
    return alert.change == "closed" or not (alert.risk or 0) >= alert_at / 2


def replay_faults(config, calls, chance):
    """Give a new engine the same rows in other batches, with restarts and half of the asks."""
    engine = Engine(config)
    for call in calls:
        batch, transit, again = call.batch, call.transit, call._replace(predictions=[], alerts=[])
        is_kept = np.array([role != ASK or chance.random() < 0.5 for role in batch.roles], bool)
        kept = np.flatnonzero(is_kept)
        cuts = sorted(chance.randint(0, len(kept)) for _ in range(chance.choice([0, 1, 3])))
        for rows in filter(len, np.split(kept, cuts)):
            own = transit._replace(timestamps=transit.timestamps[rows])
            again.note(engine.process(batch.take(rows), own), rows)
            if chance.random() < 0.1:
                engine = Engine.from_state(config, engine.state())
        expected = [each for each in call.predictions if is_kept[each[0]]] + call.alerts
        got = again.predictions + again.alerts
        if got != expected:
            pairs = zip([*got, None], [*expected, None], strict=False)
            ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
            yield f"replay: {'; '.join(_differences(ours, theirs))}, in {theirs}"
            return


def _differences(ours, theirs):
    ours, theirs = (_flat(msgspec.to_builtins(each)) for each in (ours, theirs))
    return [
        f"{at} is {ours.get(at)}, not {each}" for at, each in theirs.items() if ours.get(at) != each
    ]


def _flat(tree, path=""):
    if not isinstance(tree, dict | list | tuple):
        return {path: tree}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {at: leaf for key, each in branches for at, leaf in _flat(each, f"{path}/{key}").items()}
