"""The figures for items that are followed, against pandas and scikit-learn."""

from functools import partial
from types import SimpleNamespace

import msgspec
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from stream_knn.backtest import matcher, timeline
from stream_knn.backtest.items import scorer, traces
from stream_knn.backtest.items.stage_rates import MEDIAN_ENDS
from stream_knn.backtest.replay import replay
from stream_knn.event_time import event_times
from stream_knn.records.files.external_sort import ExternalSorter
from tests.backtest.logs import fates, order_log
from tests.records.helpers import configure, write_jsonl
from tests.records.lives import LOG, ORDERS, TABLE, created, event, replayed, row

ROWS = order_log(400)
FATES = fates(ROWS)
THRESHOLD = 0.45
WATCHED = LOG | {"watch": {"alert_at": THRESHOLD}}


def epoch(text):
    return np.nan if text is None else pd.Timestamp(text).timestamp()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("log") / "a.jsonl", ROWS)


@pytest.fixture(scope="module")
def run(path):
    """One batch holds the whole file, so a prediction's row says when it was sent."""
    times, answers, alerts = event_times(replayed(WATCHED, path)), [], []

    def keep(part):
        for each, sent in zip(part.to_list(), times[part.rows], strict=True):
            late = each.targets["late"]
            answers.append(
                {"id": each.id, "trigger": each.trigger, "status": each.status, "sent": sent}
                | {"time": epoch(each.time), "revision": each.revision}
                | {"risk": late.probabilities.get("1"), "promised": epoch(late.due_time)}
                | {
                    name: epoch(late.eta and getattr(late.eta, name))
                    for name in ("p10", "p50", "p90")
                }
            )
        for each, sent in zip(
            part.alerts.to_list(), times[part.alerts.entries["row"]], strict=True
        ):
            alerts.append({"id": each.id, "change": each.change, "sent": sent})

    result = replay(configure(WATCHED), path, on_predictions=keep)
    every = pd.DataFrame(answers).join(FATES, on="id")
    is_ask = every.trigger == "ask"
    is_repeat = every.duplicated(["id", "trigger", "time"]) & is_ask
    is_repeat |= (
        every[~is_ask].duplicated(["id", "revision"]).reindex(every.index, fill_value=False)
    )
    known = every[~is_repeat & every.late.notna()].copy()
    known["enters"] = known.status != known.groupby("id").status.shift()
    known["entered"] = known.time.where(known.enters).groupby(known.id).ffill()
    return SimpleNamespace(
        summary=result.summary,
        late=result.summary.targets["late"],
        traces=result.traces["late"],
        every=every,
        known=known,
        scored=known[known.counts & (known.sent <= known[["due", "promised"]].min(axis=1))],
        alerts=pd.DataFrame(alerts).join(FATES, on="id"),
    )


def groups(run):
    scored = run.scored
    is_first, is_timer = scored.trigger == "query", scored.trigger == "timer"
    members = {"first": is_first, "later": ~is_first & ~is_timer, "timers": is_timer}
    assert list(run.late.events) == list(members)
    assert list(run.late.stages) == ["created", "approved", "shipped"]
    members |= {name: ~is_timer & (scored.status == name) for name in run.late.stages}
    return [
        (each, scored[members[name]]) for name, each in (run.late.events | run.late.stages).items()
    ]


def check(scores, part, risks, etas):
    ended = part.end.notna() & part.p50.notna()
    assert scores.auc == pytest.approx(metrics.roc_auc_score(part.late, risks), abs=1e-3)
    assert scores.brier == pytest.approx(metrics.brier_score_loss(part.late, risks))
    error = metrics.mean_absolute_error(part.end[ended], etas[ended])
    assert scores.eta_error_hours == pytest.approx(error / 3600)


def test_each_kind_of_event_and_each_stage_is_scored_against_its_items_fate(run):
    assert (run.scored.due != run.scored.promised).any()
    assert run.scored.end.isna().any()
    for summary, part in groups(run):
        assert (summary.scored, summary.late_rate) == (len(part), pytest.approx(part.late.mean()))
        check(summary.model, part, part.risk.fillna(0.5), part.p50)
        ended = part.dropna(subset=["end", "p50"])
        assert summary.model.p90_coverage == pytest.approx((ended.end <= ended.p90).mean())
        within = ended.end.between(ended.p10, ended.p90).mean()
        assert summary.model.interval_coverage == pytest.approx(within)


def test_the_baselines_see_only_the_items_that_had_closed(run):
    entries = run.known[run.known.enters & (run.known.time <= run.known.promised)]
    columns = {
        status: (each.closed.to_numpy(), each.late.to_numpy(), (each.end - each.time).to_numpy())
        for status, each in entries.sort_values("closed").groupby("status")
    }

    def stage_answer(step):
        closed, late, waits = columns[step.status]
        late, waits = late[closed <= step.sent], waits[(closed <= step.sent) & ~np.isnan(waits)]
        if not len(late):
            return 0.5, step.promised
        return late.mean(), max(step.entered + np.median(waits[-MEDIAN_ENDS:]), step.time)

    stage = pd.DataFrame(map(stage_answer, run.scored.itertuples()), run.scored.index)
    for summary, part in groups(run):
        check(summary.baselines["stage_rate"], part, stage[0][part.index], stage[1][part.index])
        check(summary.baselines["promise"], part, part.time >= part.promised, part.promised)


def test_the_targets_own_figures_score_each_items_first_query(run):
    first = run.late.events["first"]
    assert (run.summary.queries, run.summary.warm_up) == (400, 40)
    assert run.late.scored == first.scored == (FATES.counts & FATES.late.notna()).sum()
    assert run.late.model.brier == pytest.approx(first.model.brier)
    queries = run.scored[run.scored.trigger == "query"]
    known = [FATES.late[FATES.closed <= time].mean() for time in queries.time]
    brier = metrics.brier_score_loss(queries.late, np.nan_to_num(known, nan=0.5))
    assert run.late.baselines["running_rate"].brier == pytest.approx(brier)


def check_alerts(summary, alerts):
    first = alerts[alerts.counts & alerts.late.notna()].drop_duplicates("id")
    leads = (first.due - first.sent) / 3600
    assert (summary.alerts, summary.right) == (len(first), first.late.sum())
    assert summary.precision == pytest.approx(first.late.mean())
    assert summary.recall == pytest.approx(first.late.sum() / FATES.late[FATES.counts].sum())
    assert summary.median_lead_hours == pytest.approx(leads.median(), rel=2e-3)
    assert summary.after_deadline == (leads < 0).sum()


def test_the_configured_threshold_agrees_with_the_engines_alerts(run):
    [configured] = [each for each in run.late.thresholds if each.configured]
    assert (configured.threshold, configured.alerts > 50) == (THRESHOLD, True)
    check_alerts(configured, run.alerts[run.alerts.change == "at_risk"])
    assert run.summary.alerts == run.alerts.change.value_counts().to_dict()


def test_each_threshold_counts_the_items_whose_risk_reached_it_in_time(run):
    steps = run.known[(run.known.trigger != "ask") & (run.known.time < run.known.promised)]
    for each in run.late.thresholds:
        check_alerts(each, steps[steps.p50.notna() & (steps.risk >= each.threshold)])


def test_rows_with_no_answer_are_counted_and_not_rejected(run):
    rows = pd.DataFrame(ROWS).join(FATES, on="id")
    is_stray = rows.time >= rows.closed
    updates = rows.status.isin(["approved", "shipped"])
    summary, join = run.summary, run.summary.join
    assert summary.unanswered == (is_stray & (updates | (rows.status == "check"))).sum() > 0
    assert join.canceled == (FATES.closed.notna() & FATES.end.isna()).sum() > 0
    changes = (is_stray & (updates | (rows.status == "canceled"))).sum()
    assert join.skipped_updates == changes - join.canceled
    assert summary.predictions == run.every.trigger.value_counts().to_dict()
    assert (summary.rejected, join.timers) == (0, summary.predictions["timer"])


def test_each_traced_item_has_the_story_that_it_is_shown_for(run):
    assert {each.story for each in run.traces} >= {"caught", "recovered", "on time"}
    for trace in run.traces:
        changes = set(run.alerts.change[run.alerts.id == trace.id])
        assert FATES.late[trace.id] == (trace.story in ("caught", "missed"))
        assert ("at_risk" in changes) == (trace.story in ("caught", "recovered"))
        assert "recovered" in changes or trace.story != "recovered"
        own = run.known[run.known.id == trace.id]
        assert trace.stages == own.status.tolist()
        np.testing.assert_equal(trace.steps["risk"], own.risk.to_numpy())


def flat(summary):
    return pd.json_normalize(msgspec.to_builtins(summary)).iloc[0].to_dict()


def test_the_figures_do_not_depend_on_how_the_work_is_cut_up(run, path, monkeypatch):
    monkeypatch.setattr(timeline, "BATCH_EVENTS", 97)
    monkeypatch.setattr(scorer, "SCORED_AT_ONCE", 150)
    monkeypatch.setattr(traces, "MAX_TRACED_STEPS", 1000)
    for module in (timeline, matcher):
        monkeypatch.setattr(module, "ExternalSorter", partial(ExternalSorter, 50_000))
    result = replay(configure(WATCHED), path)
    late = result.summary.targets["late"]
    for part in ("events", "stages"):
        assert flat(getattr(late, part)) == pytest.approx(flat(getattr(run.late, part)))
    assert late.thresholds == run.late.thresholds
    assert result.traces["late"]
    for trace in result.traces["late"]:
        assert len(trace.steps) == (run.known.id == trace.id).sum()


def test_without_watch_there_are_no_timers_and_the_other_figures_stay(run, path):
    summary = replay(configure(LOG), path).summary
    late = summary.targets["late"]
    watched = {name: run.late.events[name] for name in ("first", "later")}
    assert flat(late.events) == pytest.approx(flat(watched))
    assert flat(late.stages) == pytest.approx(flat(run.late.stages))
    assert summary.alerts is None
    assert any("no timers" in each for each in summary.notices)
    assert not any("no timers" in each for each in run.summary.notices)


def test_a_table_with_milestones_scores_as_its_log_does(tmp_path):
    rng, table, log = np.random.default_rng(0), [], []
    for number in range(120):
        id, hours = f"o{number}", number + np.cumsum([0, *rng.exponential([2, 20, 40])]).round(2)
        status = "canceled" if number % 9 == 0 else "delivered"
        table.append(row(id, status, *hours))
        log += [
            created(id, hours[0]),
            *map(partial(event, id), ("approved", "shipped", status), hours[1:], strict=True),
        ]
    ours, theirs = (
        replay(configure(config, watch={}), write_jsonl(tmp_path / "a.jsonl", rows)).summary
        for config, rows in ((TABLE, table), (LOG, log))
    )
    assert flat(ours.targets["late"].events) == pytest.approx(flat(theirs.targets["late"].events))
    assert ours.targets["late"].thresholds == theirs.targets["late"].thresholds
    assert list(ours.targets["late"].stages) == ["(none)", "approved", "shipped"]


def test_a_plain_table_is_watched_and_a_repeated_row_raises_no_second_alert(tmp_path):
    rng = np.random.default_rng(0)
    rows = [row(f"o{n}", None, n, ended=n + rng.exponential(60)) for n in range(150)]
    fields, alerts = {"time": "placed", "label_time": "ended"}, []
    late = replay(
        configure(ORDERS, fields=fields, watch={"alert_at": 0.2}),
        write_jsonl(tmp_path / "a.jsonl", rows + rows[100:]),
        warm_up=0,
        on_predictions=lambda part: alerts.extend(part.alerts.to_list()),
    ).summary.targets["late"]
    assert (list(late.events), late.stages) == (["first", "timers"], {})
    at_risk = {each.id for each in alerts if each.change == "at_risk"}
    assert at_risk & {each["id"] for each in rows[100:]}
    assert [each.alerts for each in late.thresholds if each.configured] == [len(at_risk)]


def test_rare_statuses_are_scored_together(tmp_path):
    statuses = [f"step{min(number, 30)}" for number in range(40)]
    rows = [created(f"o{n}", n) for n in range(40)]
    rows += [event(f"o{n}", status, n + 1) for n, status in enumerate(statuses)]
    rows += [event(f"o{n}", "delivered", n + 2) for n in range(40)]
    config = configure(LOG, when=LOG["when"] | {"update": {"status": statuses}})
    summary = replay(config, write_jsonl(tmp_path / "a.jsonl", rows), warm_up=0).summary
    scored = {name: each.scored for name, each in summary.targets["late"].stages.items()}
    assert (len(scored), sum(scored.values())) == (scorer.MAX_STAGES_APART + 1, 80)
    assert (scored["created"], scored["step30"], scored["(other)"]) == (40, 10, 16)
