import random
import tomllib
from datetime import timedelta

import pytest
from sklearn import datasets

from stream_knn import UserError
from stream_knn.config import load_config
from stream_knn.infer_config.propose import propose
from tests.records.helpers import backtest, parcels, write_csv, write_jsonl


def proposed(path, *targets):
    """The proposal as a table, once it has replayed its file unedited and lost no row."""
    table = tomllib.loads(propose(path, list(targets)))
    _, summary = backtest(load_config(table), path)
    assert summary.problems == []
    assert all(target.scored for target in summary.targets.values())
    return table


@pytest.mark.parametrize(
    ("name", "kind"),
    [("iris", "class"), ("wine", "class"), ("breast_cancer", "class"), ("diabetes", "number")],
)
def test_scikit_learns_tables_keep_every_feature_and_lose_the_index(tmp_path, name, kind):
    bunch = getattr(datasets, f"load_{name}")(as_frame=True)
    bunch.frame.to_csv(tmp_path / "a.csv")
    table = proposed(tmp_path / "a.csv", "target")
    assert list(table["features"]) == list(bunch.feature_names)
    assert table["targets"] == {"target": kind}


def export():
    rng = random.Random(0)
    for number, each in enumerate(parcels(400)):
        done, due = each["label_time"], each["time"] + timedelta(days=4)
        yield {
            "": number,
            "Order ID": each["id"],
            "Created At": f"{each['time']:%d/%m/%Y %H:%M}",
            "Promised At": f"{due:%d/%m/%Y %H:%M}",
            "Delivered At": f"{done:%d/%m/%Y %H:%M}" if done else "Pending",
            "Weight (g)": each["grams"] or "n/a",
            'Carrier "x"\x1b[1m': each["carrier"],
            "dest_lat": rng.uniform(-30, 0),
            "dest_lng": rng.uniform(-60, -40),
            "store_id": rng.randrange(5),
            "customer": f"c{rng.random()}",
            "comment": f"please ring the bell {rng.random()} times",
            "country": "BR",
            "days_taken": each["days"],
            "refunded": "yes" if each["late"] else "no",
            "Late": each["late"],
        }


def test_an_export_gets_its_ids_times_and_kinds_and_no_leaks(tmp_path):
    path = write_csv(tmp_path / "a.csv", list(export()))
    table = proposed(path, "late")
    assert table["fields"] == {
        "id": "Order ID",
        "time": "Created At",
        "label_time": "Delivered At",
        "due_time": "Promised At",
        "time_formats": ["%d/%m/%Y"],
    }
    assert table["targets"] == {"Late": {"kind": "deadline", "invalid": "missing"}}
    assert table["features"] == {
        "Weight (g)": {"kind": "number", "invalid": "missing"},
        'Carrier "x"\x1b[1m': "category",
        "dest_location": {"kind": "location", "lat": "dest_lat", "lon": "dest_lng"},
        "store_id": "category",
        "days_allowed": {
            "kind": "duration",
            "from": "Created At",
            "to": "Promised At",
            "unit": "d",
        },
    }
    text = propose(path, ["late"])
    assert "\x1b" not in text
    leaks = [line.split()[1] for line in text.splitlines() if "may leak" in line]
    assert leaks == ["days_taken", "refunded"]


def test_a_time_as_the_target_becomes_a_duration(tmp_path):
    table = proposed(write_csv(tmp_path / "a.csv", list(export())), "Delivered At")
    assert table["targets"]["Delivered At"]["kind"] == "duration"


def test_nested_fields_vectors_and_epochs_are_found(tmp_path):
    rng = random.Random(0)
    records = [
        {"ts": 1_700_000_000_000 + n, "a": {"b": rng.random()}, "v": [rng.random(), 1], "y": n % 2}
        for n in range(60)
    ]
    table = proposed(write_jsonl(tmp_path / "a.jsonl", records), "y")
    assert table["features"] == {"a.b": "number", "v": {"kind": "vector", "size": 2}}
    assert table["fields"] == {"time": "ts"}


def test_a_column_named_time_need_not_hold_times(tmp_path):
    rows = [{"time": ["Lunch", "Dinner"][n % 2], "tip": n / 7} for n in range(30)]
    assert proposed(write_csv(tmp_path / "a.csv", rows), "tip")["features"] == {"time": "category"}


def test_remarks_among_numbers_are_placeholders_but_codes_are_categories(tmp_path):
    rows = [
        {"kg": n / 3 if n % 3 else f"See note {n}", "gate": n % 5 if n % 3 else "B2", "y": n % 2}
        for n in range(90)
    ]
    assert proposed(write_csv(tmp_path / "a.csv", rows), "y")["features"] == {
        "kg": {"kind": "number", "invalid": "missing"},
        "gate": "category",
    }


def test_a_file_without_a_header_has_numbered_columns(tmp_path):
    (tmp_path / "a.csv").write_text("".join(f"{n % 7 / 2},{n % 2}\n" for n in range(30)))
    assert proposed(tmp_path / "a.csv", "column2")["features"] == {"column1": "number"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x,lates\n1,2\n", "did you mean 'lates'"),
        ("x,late\n1,\n2,\n", "late: has no numbers or classes"),
        ("x,late\n1,0\n1,1\n", "x: always the same"),
        ("at,late\n01/02/2024,0\n03/04/2024,1\n", "ambiguous"),
    ],
)
def test_a_file_that_gives_no_config_says_why(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        propose(tmp_path / "a.csv", ["late"])
