import random
from functools import partial

import numpy as np
import pytest
from sklearn import metrics

from stream_knn import UserError
from stream_knn.backtest import matcher, timeline, truth
from stream_knn.batch import SAMPLE, Batch
from stream_knn.records.files.external_sort import ExternalSorter
from tests.records.helpers import PARCELS, backtest, configure, parcels, write_csv, write_jsonl

RECORDS = parcels(1000)
for stray in RECORDS[::100]:
    stray["carrier"] = f"only {stray['id']}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The summary, and each scored prediction with its record and the labels known before it."""
    path = write_csv(tmp_path_factory.mktemp("run") / "a.csv", RECORDS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timeline, "BATCH_EVENTS", 97)
        answers, summary = backtest(configure(PARCELS, model={}), path)
    by_id = {record["id"]: record for record in RECORDS}
    labels = sorted((r for r in RECORDS if r["label_time"]), key=lambda r: r["label_time"])
    scored = [(each, by_id[each.id]) for each in answers[100:] if by_id[each.id]["label_time"]]
    known = [[each for each in labels if each["label_time"] <= r["time"]] for _, r in scored]
    return summary, *zip(*scored, strict=True), known


def test_a_query_sees_exactly_the_labels_known_by_its_time(run):
    _, answers, _, known = run
    assert [each.window.learned for each in answers] == [len(each) for each in known]


def test_class_scores_agree_with_scikit_learn(run):
    summary, answers, records, known = run
    late, actual = summary.targets["late"], [record["late"] for record in records]
    risks = {
        "model": [each.targets["late"].probabilities.get("1", 0) for each in answers],
        "running_rate": [np.mean([each["late"] for each in labels]) for labels in known],
        "last_label": [labels[-1]["late"] for labels in known],
    }
    assert (late.scored, late.positive) == (len(actual), "1")
    for name, scores in {"model": late.model, **late.baselines}.items():
        assert scores.auc == pytest.approx(metrics.roc_auc_score(actual, risks[name]), abs=2e-4)
        assert scores.brier == pytest.approx(metrics.brier_score_loss(actual, risks[name]))
        assert scores.accuracy == pytest.approx(
            metrics.accuracy_score(actual, np.round(risks[name]))
        )


def test_number_scores_agree_with_scikit_learn(run):
    summary, answers, records, known = run
    days, actual = summary.targets["days"], [record["days"] for record in records]
    values = {
        "model": [each.targets["days"].value for each in answers],
        "running_mean": [np.mean([each["days"] for each in labels]) for labels in known],
        "last_label": [labels[-1]["days"] for labels in known],
    }
    for name, scores in {"model": days.model, **days.baselines}.items():
        assert scores.mae == pytest.approx(metrics.mean_absolute_error(actual, values[name]))
        assert scores.rmse == pytest.approx(metrics.root_mean_squared_error(actual, values[name]))
    intervals = zip((each.targets["days"].interval for each in answers), actual, strict=True)
    held = [bounds[0] <= value <= bounds[1] for bounds, value in intervals if bounds]
    assert days.interval_coverage == pytest.approx(np.mean(held))


def test_errors_are_split_by_flag_and_by_category(run):
    summary, answers, records, _ = run
    wrong = np.array(
        [a.targets["late"].value != str(r["late"]) for a, r in zip(answers, records, strict=True)]
    )
    flagged, late = np.array([each.low_support for each in answers]), summary.targets["late"]
    assert late.flagged.scored == flagged.sum() > 0
    assert late.flagged.error == pytest.approx(wrong[flagged].mean())
    assert late.unflagged.error == pytest.approx(wrong[~flagged].mean())
    assert {each.value: each.error["late"] for each in summary.categories["carrier"][:3]} == {
        name: pytest.approx(wrong[[record["carrier"] == name for record in records]].mean())
        for name in ("air", "rail", "road")
    }
    assert summary.notices == []


def test_many_classes_get_the_summed_brier_score(tmp_path):
    rows = [{"x": random.Random(n).random(), "y": "abc"[n % 3]} for n in range(100)]
    answers, summary = backtest(configure(), write_csv(tmp_path / "a.csv", rows))
    shares = [[each.targets["y"].probabilities[name] for name in "abc"] for each in answers[10:]]
    expected = metrics.brier_score_loss([row["y"] for row in rows[10:]], shares)
    assert summary.targets["y"].model.brier == pytest.approx(expected)
    assert summary.targets["y"].model.auc is None


def test_the_truth_of_each_kind_of_target():
    wait = {"kind": "duration", "from": "a", "to": "b", "unit": "h"}
    config = configure(targets={"y": "class", "n": "number", "late": "deadline", "wait": wait})
    batch, nan = Batch.blank(config, 3, SAMPLE), np.nan
    given = (["b", "a", None], [1.5, nan, 2], [100, 101, nan], [7200, nan, 5400])
    for column, labels in zip(batch.labels, given, strict=True):
        column[:] = labels
    batch.starts[:, 2:] = [100, 3600]
    expected = [[0, 1.5, 0, 1], [1, nan, 1, nan], [nan, 2, nan, 0.5]]
    np.testing.assert_equal(truth.Truth(config).of(batch), expected)


def test_a_label_at_a_querys_time_is_learned_first(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(
        "time,label_time,x,y\n2024-01-02,2024-01-03,1,a\n2024-01-01,2024-01-02,1,a\n"
        "2024-01-01,,1,a\n2024-01-04,2024-01-04,1,a\n"
    )
    answers, summary = backtest(configure(), path)
    seen = [(each.id, sorted(each.neighbors.ids)) for each in answers]
    assert seen == [("1", []), ("2", []), ("0", ["1"]), ("3", ["0", "1"])]
    assert "1 of 3 labels were known no later than their own query" in summary.notices[0]


@pytest.mark.parametrize("time", [{}, {"time": "2024-01-01"}])
def test_instant_labels_follow_their_own_query_and_are_called_out(tmp_path, time):
    path = write_csv(tmp_path / "a.csv", [{"x": 1, "y": 1} | time] * 4)
    answers, summary = backtest(configure(), path)
    assert [each.window.learned for each in answers] == [0, 1, 2, 3]
    assert any("instant" in each and "flatters" in each for each in summary.notices)


def test_status_events_score_as_the_same_items_in_rows_do(tmp_path, monkeypatch):
    records = [each | {"status": "new"} for each in parcels(400)]
    outcome = ("label_time", "late", "days")
    events = [each | dict.fromkeys(outcome) for each in records]
    events += [each | {"status": "done", "km": 0} for each in records if each["label_time"]]
    random.Random(0).shuffle(events)
    joined = configure(PARCELS, kafka={"topics": {"outcomes": "o"}})
    answers, summary = backtest(joined, write_csv(tmp_path / "a.csv", records))
    for module in (timeline, matcher):
        monkeypatch.setattr(module, "ExternalSorter", partial(ExternalSorter, 5000))
    when = {"query": {"status": "new"}, "outcome": {"status": "done"}}
    same, other = backtest(configure(PARCELS, when=when), write_csv(tmp_path / "b.csv", events))
    assert {each.id: each.window for each in same} == {each.id: each.window for each in answers}
    for name, target in summary.targets.items():
        assert other.targets[name].scored == target.scored
        assert other.targets[name].unflagged.error == pytest.approx(target.unflagged.error)


ORDERS = {
    "targets": {"late": {"kind": "deadline", "grace": "1d"}},
    "fields": {"time": "at", "label_time": "at"},
    "when": {role: {"status": role} for role in ("query", "outcome", "forget")},
}


def order_life(tmp_path, *events):
    """What a last query sees after an order that was promised for January 5."""
    rows = [("o", "query", "01", 1), *events, ("other", "query", "20", 50)]
    rows += [("other", "outcome", "21", 50), ("last", "query", "22", 0)]
    records = [
        {"id": name, "status": status, "at": f"2024-01-{day}", "x": x}
        | {"due_time": "2024-01-05" if name == "o" else "2024-02-01"}
        for name, status, day, x in rows
    ]
    config = configure(model={"adaptive": False, "scale": "none"}, **ORDERS)
    answers, summary = backtest(config, write_jsonl(tmp_path / "a.jsonl", records))
    seen = answers[-1].neighbors
    return list(zip(seen.ids, seen.distances, seen.labels["late"], strict=True))[:-1], summary


def test_later_events_add_no_hindsight_and_the_promised_day_is_on_time(tmp_path):
    seen, summary = order_life(tmp_path, ("o", "shipped", "02", 8), ("o", "outcome", "05T18:00", 9))
    assert seen == [("o", 1, "0")]
    assert (summary.skipped, summary.targets["late"].observed_rate) == (1, 0)


def test_an_order_is_late_after_its_grace_or_when_it_never_arrives(tmp_path):
    seen, summary = order_life(tmp_path, ("o", "outcome", "06T00:01", 1))
    assert (seen, summary.targets["late"].observed_rate) == ([("o", 1, "1")], 0.5)
    seen, summary = order_life(tmp_path)
    assert (seen, summary.join.overdue) == ([("o", 1, "1")], 1)


@pytest.mark.parametrize("day", ["01", "03"])
def test_a_cancelled_order_is_forgotten_not_late(tmp_path, day):
    seen, summary = order_life(tmp_path, ("o", "forget", day, 1))
    assert (seen, summary.targets["late"].scored) == ([], 1)


def test_one_row_from_the_year_2900_does_not_expire_the_window(tmp_path):
    rows = [{"time": f"2024-01-{day:02}", "x": day, "y": 1} for day in range(1, 31)]
    rows[9]["time"] = "2900-01-01"
    config = configure(window={"max_age": "90d"})
    answers, summary = backtest(config, write_csv(tmp_path / "a.csv", rows))
    assert (answers[-1].window.size, summary.problems[0].row) == (28, 9)


def test_a_target_with_a_class_for_each_row_is_refused(tmp_path):
    path = write_csv(tmp_path / "a.csv", [{"x": n, "y": f"c{n}"} for n in range(2000)])
    with pytest.raises(UserError, match="class"):
        backtest(configure(), path)


def test_one_timestamp_field_can_both_start_and_end_a_target(tmp_path):
    targets = {
        "slow": {"kind": "deadline", "after": "45m"},
        "minutes": {"kind": "duration", "from": "at", "to": "at", "unit": "m"},
    }
    events = [("a", "query", "10:00"), ("a", "outcome", "11:00"), ("b", "query", "12:00")]
    events += [("b", "outcome", "12:30")]
    rows = [{"id": i, "status": s, "at": f"2024-01-01T{at}", "x": 1} for i, s, at in events]
    path = write_csv(tmp_path / "a.csv", rows)
    answers, summary = backtest(configure(**ORDERS | {"targets": targets}), path)
    assert answers[1].neighbors.labels == {"slow": ["1"], "minutes": [60]}
    assert summary.targets["minutes"].model.mae == 30
