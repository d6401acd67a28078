"""Rows that a database deleted, as Debezium and Connect tell of them."""

import json

import numpy as np
import pytest

from stream_knn.batch import FORGET, OUTCOME, QUERY, SAMPLE
from stream_knn.records.files import jsonl_msgpack
from stream_knn.records.files.outbox import Outbox
from stream_knn.records.files.reader import FileReader
from tests.records.helpers import backtest, configure, read, seconds, write_jsonl
from tests.records.serde.test_debezium import COLUMNS, ROW, WHEN, changes, event

JSON = {"format": "json"}
DELETES = {"forget": {"op": "d"}}
# What PostgreSQL's connector puts in the NOT NULL columns of a deleted row.
BLANKED = {"status": "", "time": 0, "label_time": "1970-01-01T00:00:00Z", "shop": ""}


def cdc(when=WHEN, **sections):
    return configure(when=when | DELETES, kafka=JSON | {"envelope": "debezium"}, **sections)


def placed(id, day):
    return event("c", {"id": id, "status": "created", "x": day, "time": f"2025-01-{day:02}"})


def delivered(id, day):
    row = {"id": id, "status": "delivered", "x": day, "y": "a", "shop": f"shop of {id}"}
    return event("u", row | {"time": "2025-01-01", "label_time": f"2025-01-{day:02}"})


def deleted(id):
    return event("d", BLANKED | {"id": id})


def wrapped(row):
    return {"schema": {"type": "struct", "fields": COLUMNS}, "payload": row}


@pytest.mark.parametrize("value", [None, b"null", {"schema": None, "payload": None}])
@pytest.mark.parametrize("key", [b'{"id":7}', b"Struct{id=7}", b"7"])
def test_a_tombstone_alone_forgets_where_deletes_do(value, key):
    batch = changes([value], [key], forget={"__op": ["d", "t"]}).batch
    assert (batch.roles.tolist(), batch.ids.tolist()) == ([FORGET], ["7"])
    assert changes([value], [key], forget={"status": "canceled"}).skipped == 1


@pytest.mark.parametrize("before", [BLANKED | {"id": 7}, ROW, ROW | {"time": "infinity"}])
def test_a_delete_has_no_time(before):
    batch = changes([event("d", before)], **DELETES).batch
    assert batch.ids.tolist() == ["7"] and np.isnan([batch.time, batch.label_time]).all()


def test_a_delete_does_not_forget_an_id_that_the_connector_made_up():
    decoded = changes([deleted(0)] * 2, [b'{"serial":7}', b'{"id":0}'], **DELETES)
    assert decoded.positions.tolist() == [1] and "['serial']" in decoded.rejected[0].cause


def test_a_flattened_delete_loses_only_its_false_times():
    config = configure(when={"forget": {"__deleted": True}}, kafka=JSON)
    rows = [BLANKED, {"label_time": "2025-01-02"}]
    batch = read(config, [row | {"id": 7, "__deleted": "true"} for row in rows]).batch
    np.testing.assert_equal(batch.label_time, [np.nan, seconds("2025-01-02")])
    assert np.isnan(batch.time).all()


def test_a_flattened_row_is_taken_out_of_its_wrapper(tmp_path):
    config, row = configure(kafka=JSON), ROW | {"x": "B88=", "y": "a", "time": 86_400_000_000}
    records = [wrapped(row), {"id": 8, "x": 1, "y": "a", "time": "2025-01-01", "payload": {}}]
    [part] = FileReader(config, write_jsonl(tmp_path / "flat.jsonl", records), SAMPLE)
    for batch in (read(config, records).batch, part.batch):
        assert (batch.ids.tolist(), batch.values[:, 0].tolist()) == (["7", "8"], [19.99, 1])
        assert batch.time[0] == seconds("1970-01-02")


def test_a_wrapper_that_holds_no_row_is_rejected():
    records = [{"schema": None, "payload": 5}, {"schema": {"fields": 3}, "payload": ROW}]
    number, schema = read(configure(kafka=JSON), records, [QUERY]).rejected
    assert "expected a map" in number.cause and schema.cause.startswith("schema:")


def test_a_config_that_names_the_payload_still_finds_it(tmp_path):
    config = configure(features={"x": {"kind": "number", "field": "payload.x"}}, kafka=JSON)
    records = [wrapped({"x": 2}), b'{"schema": null, "payload": {"x": 3, "y": NaN}}']
    [part] = FileReader(config, write_jsonl(tmp_path / "flat.jsonl", records[:1]), QUERY)
    assert read(config, records, [QUERY]).batch.values.tolist() == [[2], [3]]
    assert part.batch.values.tolist() == [[2]]


def history():
    """Order 1 is deleted for good. Order 2 is deleted, and then inserted again as it was."""
    both = [placed(1, 1), placed(2, 1), delivered(1, 2), delivered(2, 3), placed("before", 4)]
    return [*both, deleted(1), None, deleted(2), None, placed("after", 5), delivered(2, 3)]


@pytest.mark.parametrize("rows_at_once", [1000, 5])
def test_replay_forgets_a_deleted_row_where_its_delete_stands(tmp_path, monkeypatch, rows_at_once):
    monkeypatch.setattr(jsonl_msgpack, "CHUNK_RECORDS", rows_at_once)
    config = cdc({"query": WHEN["query"], "sample": WHEN["outcome"]})
    answers, summary = backtest(config, write_jsonl(tmp_path / "dump.jsonl", history()))
    listed = {each.id: sorted(each.neighbors.ids) for each in answers}
    assert (listed["before"], listed["after"], summary.rejected) == (["1", "2"], ["2"], 0)


@pytest.mark.parametrize("rows_at_once", [1000, 5])
def test_send_keeps_a_delete_in_its_place_and_gives_it_no_time(tmp_path, monkeypatch, rows_at_once):
    monkeypatch.setattr(jsonl_msgpack, "CHUNK_RECORDS", rows_at_once)
    [sent] = Outbox(cdc(), write_jsonl(tmp_path / "dump.jsonl", history()), "outcomes")
    batch = read(cdc(), [each.record for each in sent], [OUTCOME]).batch
    assert batch.roles.tolist() == [OUTCOME, OUTCOME, FORGET, FORGET, OUTCOME]
    assert batch.ids.tolist() == ["1", "2", "1", "2", "2"]
    assert "1970" not in json.dumps([each.record for each in sent])


def test_send_takes_a_delete_to_the_shard_of_its_sample(tmp_path):
    config = cdc({"sample": WHEN["outcome"]}, fields={"key": "shop"})
    path = write_jsonl(tmp_path / "dump.jsonl", [delivered(1, 2), delivered(2, 3), deleted(1)])
    [sent] = Outbox(config, path, "samples")
    assert [each.key for each in sent] == ["shop of 1", "shop of 2", "shop of 1"]


def test_a_forget_in_a_file_needs_no_time(tmp_path):
    rows = [{"id": n, "x": n, "y": "a", "time": f"2025-01-0{n}"} for n in (1, 2, 3)]
    rows.insert(2, {"id": 1, "gone": True})
    config = configure(when={"forget": {"gone": True}})
    answers, _ = backtest(config, write_jsonl(tmp_path / "rows.jsonl", rows))
    assert [each.neighbors.ids for each in answers] == [[], ["1"], ["2"]]


def test_a_tombstone_in_a_file_is_reported_since_it_names_no_item(tmp_path):
    rows = [{"id": n, "x": n, "y": "a"} for n in range(30)]
    _, summary = backtest(configure(), write_jsonl(tmp_path / "flat.jsonl", [*rows, None]))
    assert "tombstone" in summary.problems[0].cause
