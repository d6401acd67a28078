import json

import pytest

from stream_knn.batch import FORGET, OUTCOME, QUERY, SAMPLE
from tests.records.helpers import backtest, configure, read, seconds, write_csv, write_jsonl

WHEN = {"query": {"status": "created"}, "outcome": {"status": "delivered"}}
COLUMNS = [
    {"field": "id", "type": "int32"},
    {"field": "time", "type": "int64", "name": "io.debezium.time.MicroTimestamp"},
    {"field": "due_time", "type": "int32", "name": "io.debezium.time.Date"},
    {"field": "label_time", "type": "string", "name": "io.debezium.time.ZonedTimestamp"},
    {
        "field": "x",
        "type": "bytes",
        "name": "org.apache.kafka.connect.data.Decimal",
        "parameters": {"scale": "2"},
    },
]
ROW = {"id": 7, "status": "created", "time": 1735689600_000000, "due_time": 20093, "x": "19.99"}


def config(**when):
    kafka = {"format": "json", "envelope": "debezium"}
    return configure(targets={"late": "deadline"}, when=WHEN | when, kafka=kafka)


def event(op, row, columns=None):
    body = {"before": None, "after": None, "op": op, "source": {"table": "orders"}, "ts_ms": 1}
    body["before" if op == "d" else "after"] = row
    sides = [{"field": side, "type": "struct", "fields": columns} for side in ("before", "after")]
    return {"schema": {"type": "struct", "fields": sides}, "payload": body} if columns else body


def changes(events, keys=None, **when):
    return read(config(**when), events, [QUERY, OUTCOME], keys)


@pytest.mark.parametrize("change", [event("c", ROW), event("c", ROW | {"x": "B88="}, COLUMNS)])
def test_days_microseconds_and_decimals_are_decoded(change):
    batch = changes([change]).batch
    assert (batch.ids[0], batch.values[0, 0]) == ("7", 19.99)
    assert (batch.time[0], batch.starts[0, 0]) == (seconds("2025-01-01"), seconds("2025-01-05"))


def test_a_negative_decimal_of_variable_scale_is_decoded():
    columns = [{"field": "x", "name": "io.debezium.data.VariableScaleDecimal"}]
    change = event("c", ROW | {"x": {"scale": 1, "value": "/w=="}}, columns)
    assert changes([change]).batch.values[0, 0] == -0.1


def test_a_base64_decimal_without_its_schema_names_the_connector_setting():
    [rejected] = changes([event("c", ROW | {"x": "B88="})]).rejected
    assert "decimal.handling.mode=string" in rejected.cause


def test_a_snapshot_row_that_is_already_delivered_is_a_sample():
    delivered = ROW | {"status": "delivered", "label_time": "2025-01-03T00:00:00Z"}
    decoded = changes([event("r", ROW), event("r", delivered), event("u", delivered)])
    assert decoded.batch.roles.tolist() == [QUERY, SAMPLE, OUTCOME]


def test_a_deleted_row_is_forgotten_only_if_the_config_says_so():
    events, keys = [event("d", ROW), None, event("t", None)], [b'{"id": 7}'] * 3
    assert changes(events, keys).skipped == 3
    decoded = changes(events, keys, forget={"op": "d"})
    assert (decoded.batch.roles.tolist(), decoded.skipped) == ([FORGET, FORGET], 1)


@pytest.mark.parametrize("key", [{"id": 7}, {"schema": {}, "payload": {"id": 7}}])
def test_a_delete_without_its_row_takes_the_id_from_the_struct_key(key):
    decoded = changes([event("d", None)], [json.dumps(key).encode()], forget={"__op": "d"})
    assert decoded.batch.ids.tolist() == ["7"]


def test_what_is_no_change_event_is_rejected_with_the_cause():
    broken = {"schema": {"fields": 3}, "payload": event("c", ROW)}
    flat, schema = changes([ROW, broken]).rejected
    assert "remove kafka.envelope" in flat.cause
    assert schema.cause.startswith("schema:")


def test_one_config_serves_a_dump_of_the_topic_and_an_export_of_the_rows(tmp_path):
    rows = []
    for number in range(5):
        row = ROW | {
            "id": number,
            "x": number,
            "time": f"2025-01-0{number + 1}",
            "label_time": None,
        }
        rows += [row, row | {"status": "delivered", "label_time": f"2025-01-0{number + 3}"}]
    settings = config(forget={"op": "d"})
    dump = write_jsonl(tmp_path / "dump.jsonl", [event("u", row) for row in rows])
    answers, summary = backtest(settings, dump)
    assert (summary.queries, summary.learned) == (5, 5)
    assert answers == backtest(settings, write_csv(tmp_path / "rows.csv", rows))[0]
