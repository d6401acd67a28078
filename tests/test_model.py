import copy
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from stream_knn import ConfigError, Model, RecordError, UserError
from tests.records.helpers import PARCELS, PLAIN, backtest, configure, parcels, write_csv

JOINED = PLAIN | {"kafka": {"topics": {"outcomes": "outcomes"}}}


@pytest.mark.parametrize("index", ["exact", "hnsw"])
@pytest.mark.parametrize(
    ("k", "weights", "risk", "minutes"),
    [(3, "uniform", 0.3333, 20), (3, "distance", 0.5455, 16.3636), (1, "uniform", 1, 10)],
)
def test_the_worked_example_in_python_and_in_replay(tmp_path, index, k, weights, risk, minutes):
    settings = {"adaptive": False, "scale": "none", "k": k, "weights": weights, "index": index}
    config = PLAIN | {"targets": {"late": "class", "minutes": "number"}, "model": settings}
    rows = [("A", 1.9, 1, 10), ("B", 2.2, 0, 20), ("C", 2.3, 0, 30), ("Q", 2.0, None, None)]
    records = [dict(zip(("id", "x", "late", "minutes"), row, strict=True)) for row in rows]
    model = Model.from_config(config)
    for record in records[:3]:
        model.learn_one(record)
    prediction = model.predict_one(records[3])
    assert prediction.neighbors.ids == ["A", "B", "C"][:k]
    assert prediction.neighbors.distances == pytest.approx([0.1, 0.2, 0.3][:k], abs=1e-6)
    assert prediction.targets["late"].probabilities["1"] == pytest.approx(risk, abs=1e-4)
    assert prediction.targets["minutes"].value == pytest.approx(minutes, abs=1e-4)
    assert backtest(configure(config), write_csv(tmp_path / "a.csv", records))[0][-1] == prediction


TABLES = {
    "lists": lambda records: pa.Table.from_pylist(records).to_pydict(),
    "arrays": lambda records: {k: v.to_numpy() for k, v in pd.DataFrame(records).items()},
    "pandas": pd.DataFrame,
    "pandas, nullable": lambda records: pd.DataFrame(records).convert_dtypes(),
    "pandas, objects": lambda records: pd.DataFrame(records).convert_dtypes().astype(object),
    "pandas, indexed": lambda rows: (
        pd.DataFrame(rows).astype({"carrier": "category"}).set_index("id")
    ),
    "polars": pl.DataFrame,
    "polars, lazy": pl.LazyFrame,
    "polars, categorical": lambda rows: pl.DataFrame(rows).cast({"carrier": pl.Categorical}),
    "arrow": pa.Table.from_pylist,
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_gives_what_its_records_give_one_by_one(kind):
    samples, queries = parcels(150), parcels(20, seed=1)
    one, many = Model.from_config(PARCELS), Model.from_config(PARCELS)
    for record in samples:
        if record["late"] is not None:
            one.learn_one(record)
    many.learn_many(TABLES[kind](samples))
    assert many.predict_many(TABLES[kind](queries)) == [one.predict_one(each) for each in queries]


def test_a_data_frame_gives_the_predictions_of_its_file(tmp_path):
    frame = pd.DataFrame(parcels()).drop(columns="label_time").sort_values("time")
    frame.to_csv(tmp_path / "a.csv")
    model, answers = Model.from_config(PARCELS), []
    for row in range(len(frame)):
        answers += model.predict_many(frame[row : row + 1])
        model.learn_many(frame[row : row + 1])
    assert answers == backtest(configure(PARCELS), tmp_path / "a.csv")[0]


def test_a_matrix_is_a_column_of_vectors_and_long_ids_stay_exact():
    model = Model.from_config(PLAIN | {"features": {"v": {"kind": "vector", "size": 3}}})
    model.learn_many({"id": pa.array([2**60 + 1, None, 5]), "v": np.eye(3), "y": [1, 2, 3]})
    assert model.predict_one({"v": np.eye(3)[0]}).neighbors.ids[0] == str(2**60 + 1)


@pytest.mark.parametrize(
    ("call", "argument", "cause"),
    [
        ("learn_one", {"x": "ten", "y": 1}, "x: 'ten' is not a number"),
        ("learn_one", {"x": 1}, "y: is missing"),
        ("learn_one", {"x": 1, "y": 1, "time": "2900-01-01"}, "future"),
        ("predict_one", [1], "expected a dict"),
        ("learn_many", {"x": [1, np.inf], "y": [1, 1]}, "row 1: x: inf"),
        ("learn_many", {"x": [1, 2], "y": [1]}, "differ in length"),
        ("learn_many", {"x": [1]}, "y: is missing"),
        ("predict_many", {"z": [1]}, "no column for 'x'"),
        ("predict_many", {"x": 1}, "x: expected a column"),
        ("predict_many", np.eye(2), "expected a dict of arrays"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(call, argument, cause):
    model = Model.from_config(PLAIN)
    model.learn_one({"id": "kept", "x": 0, "y": 1})
    model.learn_one({"id": "waiting", "x": 1, "y": 1})
    with pytest.raises(UserError, match=cause):
        getattr(model, call)(argument)
    assert model.predict_one({"x": 0}).neighbors.ids == ["kept", "waiting"]


def test_a_key_past_the_limit_is_refused_by_the_call_that_brings_it():
    config = PLAIN | {"fields": {"key": "k"}, "model": {"adaptive": False, "max_keys": 2}}
    model = Model.from_config(config)
    for key in "aab":
        model.learn_one({"k": key, "x": 0, "y": key})
    with pytest.raises(RecordError, match="key"):
        model.learn_one({"k": "c", "x": 0, "y": "a"})
    assert model.predict_one({"k": "b", "x": 0}).neighbors.labels["y"] == ["b"]
    assert list(model.feature_weights("a")) == ["x"]


def test_with_the_join_a_record_without_features_is_an_outcome():
    model = Model.from_config(JOINED)
    model.predict_one({"id": "a", "x": 1})
    model.predict_many({"id": ["b", "c", None], "x": [2, 3, 4]})
    assert model.stats().waiting == 3
    model.learn_one({"id": "a", "y": "first"})
    model.learn_many({"id": ["b"], "y": ["second"]})
    model.learn_many({"id": ["c", "d"], "x": [None, 9], "y": ["third", "sample"]})
    assert model.predict_one({"x": 0}).neighbors.labels["y"] == [
        "first",
        "second",
        "third",
        "sample",
    ]
    assert model.stats().waiting == 0


def test_a_forgotten_sample_leaves_answers_and_the_saved_file(tmp_path):
    model = Model.from_config(PLAIN)
    for name in ("stays", "private-17"):
        model.learn_one({"id": name, "x": 1, "y": 1})
    model.forget("private-17")
    model.save(tmp_path / "model")
    assert model.predict_one({"x": 1}).neighbors.ids == ["stays"]
    assert b"private-17" not in (tmp_path / "model").read_bytes()


def test_a_failed_save_names_the_file_that_was_asked_for(tmp_path):
    path = tmp_path / "absent" / "model"
    with pytest.raises(FileNotFoundError) as caught:
        Model.from_config(PLAIN).save(path)
    assert caught.value.filename == str(path)


def test_a_loaded_or_copied_model_goes_on_as_the_original_does(tmp_path):
    model = Model.from_config(PLAIN | {"model": {}})
    for number in range(100):
        model.learn_one({"x": number, "y": number % 3})
    model.predict_one({"x": 1})
    model.save(tmp_path / "model")
    twins = [model, Model.load(tmp_path / "model"), copy.deepcopy(model)]
    for each in twins:
        each.learn_one({"x": 0.5, "y": 1})
    first, *others = (each.predict_one({"x": 1}) for each in twins)
    assert first.window.size == 101
    assert others == [first, first]


def test_loading_takes_a_new_config_only_if_the_samples_still_serve(tmp_path):
    model = Model.from_config(PLAIN)
    model.learn_many({"x": [1, 2, 3], "y": [1, 2, 3]})
    model.save(tmp_path / "model")
    narrow = Model.load(tmp_path / "model", PLAIN | {"model": {"adaptive": False, "k": 1}})
    assert narrow.predict_one({"x": 3}).neighbors.labels == {"y": ["3"]}
    with pytest.raises(ConfigError, match="other"):
        Model.load(tmp_path / "model", PLAIN | {"features": {"other": "number"}})


def test_importing_the_package_does_not_import_numpy():
    code = "import sys, stream_knn.cli; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
