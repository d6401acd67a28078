import pytest

from stream_knn.backtest.replay import replay
from tests.records.helpers import configure, write_jsonl
from tests.records.lives import LOG, at, created, event

FORGETS = LOG | {"when": LOG["when"] | {"forget": {"status": "erased"}}}
YEAR = 24 * 365


def step(status, hour, due=None):
    return event("a", status, hour, due_time=at(due))


def score(tmp_path, rows, **sections):
    """The summary of an order that is created at hour 0, and promised for hour 72."""
    path = write_jsonl(tmp_path / "a.jsonl", [created("a", 0), *rows])
    return replay(configure(FORGETS, **sections), path, warm_up=0).summary


@pytest.mark.parametrize(
    ("rows", "late"),
    [
        ([step("delivered", 72)], [0]),
        ([step("delivered", 73)], [1]),
        ([step("shipped", 10)], []),
        ([step("shipped", 72, due=90), step("delivered", 80)], [0]),
        ([step("shipped", 73, due=90), step("delivered", 80)], [1]),
        ([step("shipped", -1, due=90), step("delivered", 80)], [0]),
        ([step("shipped", 10, due=20), step("shipped", 30, due=90), step("delivered", 40)], [1]),
        ([step("shipped", 80, due=99), step("shipped", 9, due=90), step("delivered", 95)], [0]),
        ([step("delivered", 50), step("shipped", 60, due=40)], [0]),
        ([step("check", 10, due=90), step("delivered", 80, due=90)], [1]),
        ([created("a", 5, due=200), step("delivered", 80)], [1]),
        ([step("delivered", 50), step("delivered", 80)], [1]),
        ([step("canceled", 72)], []),
        ([step("canceled", 73)], [1]),
        ([step("shipped", 10, due=90), step("canceled", 80)], []),
        ([step("canceled", 10), step("delivered", 80)], []),
        ([step("delivered", 10), step("canceled", 80)], [0]),
        ([step("erased", 10), step("delivered", 80)], []),
        ([step("erased", 10), created("a", 20), step("delivered", 80)], [0]),
        ([step("delivered", 80), created("a", YEAR), step("delivered", YEAR + 1)], [1, 0]),
    ],
)
def test_an_item_is_judged_by_the_due_time_that_finally_counted(tmp_path, rows, late):
    target = score(tmp_path, rows).targets["late"]
    assert target.scored == len(late)
    if late:
        assert target.observed_rate == target.events["first"].late_rate == sum(late) / len(late)


def test_a_first_promise_never_moves(tmp_path):
    rows = [step("shipped", 10, due=90), step("delivered", 80)]
    targets = {"late": {"kind": "deadline", "promise": "first"}, "moved": "deadline"}
    late, moved = score(tmp_path, rows, targets=targets).targets.values()
    assert (late.events["later"].late_rate, moved.events["later"].late_rate) == (1, 0)
    assert (bool(late.thresholds), moved.thresholds) == (True, None)


def test_an_outcome_that_brings_a_further_target_leaves_the_end_alone(tmp_path):
    rows = [step("delivered", 50), step("delivered", 80) | {"stars": 5}]
    summary = score(tmp_path, rows, targets={"late": "deadline", "stars": "class"})
    assert (summary.targets["late"].observed_rate, summary.targets["stars"].scored) == (0, 1)


def test_a_prediction_past_the_due_time_or_for_a_due_time_of_its_own_is_not_scored(tmp_path):
    rows = [step("check", 5), step("check", 6, due=10), step("check", 72), step("check", 73)]
    rows += [step("shipped", 74), step("delivered", 80)]
    rows += [created("b", 1, due=-1), event("b", "delivered", 9)]
    summary = score(tmp_path, rows)
    late = summary.targets["late"]
    assert (summary.predictions["ask"], summary.queries) == (4, 2)
    assert (late.scored, late.events["first"].scored, late.events["later"].scored) == (1, 1, 2)


def test_a_forgotten_item_is_counted_once(tmp_path):
    rows = [step("erased", 5), step("erased", 6), event("stranger", "erased", 7)]
    assert score(tmp_path, rows).forgotten == 1
