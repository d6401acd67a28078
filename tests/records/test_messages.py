import subprocess
import sys
from datetime import UTC, datetime

import msgpack
import numpy as np
import pytest

from stream_knn.batch import FORGET, OUTCOME, QUERY, SAMPLE, category_code
from stream_knn.records.serde.codecs import MAX_MESSAGE_BYTES
from tests.records.helpers import NOW, configure, read, seconds

FORMATS = ["msgpack", "json"]
SHAPES = {"x": "number", "v": {"kind": "vector", "size": 2}}
GOOD = {"id": "good", "x": 1, "v": [1, 2], "y": "a"}


@pytest.mark.parametrize("form", FORMATS)
def test_every_kind_of_field_lands_in_its_place(form):
    config = configure(
        features={
            "price": {"kind": "number", "field": "order.total"},
            "carrier": "category",
            "to": {"kind": "location", "lat": "geo.lat", "lon": "geo.lon"},
            "promised": {"kind": "duration", "from": "placed", "to": "due_time", "unit": "d"},
            "hour": {"kind": "hour", "zone": "Asia/Tokyo"},
            "note": {"kind": "vector", "size": 2},
        },
        targets={
            "late": {"kind": "deadline", "grace": "1d"},
            "slow": {"kind": "deadline", "after": "45m"},
            "days": {"kind": "duration", "from": "placed", "to": "label_time"},
        },
        fields={"time": "placed", "key": "region"},
        kafka={"format": form},
    )
    record = {"id": 7, "region": 2.0, "order": {"total": "12.5"}, "carrier": "air", "other": [{}]}
    record |= {"geo.lat": 1, "geo": {"lon": 2}, "note": [3, "4"], "placed": "2025-01-01T00:30:00"}
    record |= {"due_time": "2025-01-03T12:30:00Z", "label_time": "2025-01-05"}
    batch = read(config, [record]).batch
    placed, done = seconds("2025-01-01T00:30"), seconds("2025-01-05")
    assert (batch.ids[0], batch.keys[0], batch.time[0]) == ("7", "2", placed)
    assert batch.values[0].tolist() == [12.5, category_code("air"), 1, 2, 2.5, 9.5, 3, 4]
    assert [column[0] for column in batch.labels] == [done] * 3
    assert batch.starts[0].tolist() == [seconds("2025-01-04T12:30"), placed + 2700, placed]


@pytest.mark.parametrize("form", FORMATS)
def test_absent_null_empty_and_nan_are_missing(form):
    records = [{"y": 1}, *({"x": x, "v": x, "y": 1} for x in (None, "", float("nan")))]
    decoded = read(configure(features=SHAPES, kafka={"format": form}), records)
    assert len(decoded.batch) == 4
    assert np.isnan(decoded.batch.values).all()


def test_a_location_or_vector_with_a_gap_is_missing_as_a_whole():
    features = {"p": {"kind": "location", "lat": "a", "lon": "b"}, "v": SHAPES["v"]}
    batch = read(configure(features=features), [{"a": 1, "v": [1, None], "y": 1}]).batch
    assert np.isnan(batch.values).tolist() == [[True] * 4]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": "ten"}, "x: 'ten' is not a number"),
        ({"x": {"a": 1}}, "x: {'a': 1} is not a number"),
        ({"x": float("inf")}, "x: inf is not between"),
        ({"x": 1e31}, "x: 1e+31 is not between"),
        ({"v": [1, 2, 3]}, "v: expected 2 numbers, got 3"),
        ({"v": [1, float("-inf")]}, "v: at position 1, -inf"),
        ({"v": 5}, "v: 5 is not a list"),
        ({"y": "c" * 257}, "longer than 256"),
        ({"y": None}, "y: is missing"),
        ({"time": "2900-01-01"}, "time: '2900-01-01' is more than a day in the future"),
        ({"label_time": "2900-01-01"}, "label_time: '2900-01-01' is more than a day"),
    ],
)
def test_a_bad_field_rejects_only_its_message(form, change, cause):
    config = configure(features=SHAPES, kafka={"format": form})
    decoded = read(config, [GOOD, GOOD | {"id": "bad"} | change, GOOD])
    assert decoded.positions.tolist() == [0, 2]
    assert decoded.batch.values.tolist() == [[1, 1, 2]] * 2
    [rejected] = decoded.rejected
    assert (rejected.position, rejected.id, rejected.is_query) == (1, "bad", False)
    assert cause in rejected.cause


@pytest.mark.parametrize(
    ("form", "message", "cause"),
    [
        ("msgpack", b"\xc1junk", "not a MessagePack record"),
        ("msgpack", b"", "not a MessagePack record"),
        ("msgpack", msgpack.packb([1]), "expected a map"),
        ("msgpack", b"\x81\xa1z" + b"\x91" * 200_000 + b"\x01", "nested too deeply"),
        ("msgpack", b"\x81\xa1x\xdd\xff\xff\xff\xff", "not a MessagePack record"),
        ("msgpack", msgpack.packb({"x": 1, "z": "." * MAX_MESSAGE_BYTES}), "the limit is"),
        ("json", b"\xff\xfe{", "not a JSON record"),
        ("json", b'{"z":' + b"[" * 200_000 + b"]" * 200_000 + b"}", "nested too deeply"),
        ("json", b'{"id": "\\ud800", "x": 1}', "id: "),
        ("json", b'{"id": "' + b"i" * 257 + b'"}', "longer than 256"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_message_is_rejected_alone(form, message, cause):
    decoded = read(configure(kafka={"format": form}), [message, GOOD], roles=[QUERY])
    assert decoded.batch.ids.tolist() == ["good"]
    [rejected] = decoded.rejected
    assert rejected.id is None
    assert cause in rejected.cause


def test_a_field_is_judged_only_where_the_role_uses_it():
    assert not read(configure(), [{"x": 1, "y": [], "label_time": "?"}], [QUERY]).rejected
    assert not read(configure(), [{"id": 1, "x": "?", "y": 1}], [OUTCOME]).rejected


def test_placeholders_are_missing_where_the_config_says_so():
    features = {name: {"kind": name, "invalid": "missing"} for name in ("number", "category")}
    batch = read(configure(features=features), [{"number": "n.d.", "category": "NA", "y": 1}]).batch
    assert np.isnan(batch.values).tolist() == [[True, True]]


def test_a_named_field_is_required_and_a_default_one_is_not():
    assert read(configure(), [{"x": 1}] * 2, [QUERY]).batch.ids.tolist() == ["t:0:0", "t:0:1"]
    [rejected] = read(configure(fields={"time": "at"}), [{"id": "q"}], [QUERY]).rejected
    assert (rejected.cause, rejected.id, rejected.is_query) == ("at: is missing", "q", True)


def test_the_join_needs_real_ids():
    config = configure(kafka={"topics": {"outcomes": "o"}})
    assert read(config, [{"x": 1}], [QUERY]).rejected[0].cause == "id: is missing"


def test_the_kafka_timestamp_stands_in_only_where_a_record_has_no_time():
    at = datetime(2025, 1, 1, tzinfo=UTC)
    samples = read(configure(), [{"y": 1}, {"y": 1, "time": at}], stamp=NOW - 5).batch
    np.testing.assert_equal(samples.label_time, [NOW - 5, np.nan])
    np.testing.assert_equal(samples.time, [np.nan, at.timestamp()])
    assert read(configure(), [{}], [QUERY], stamp=NOW - 5).batch.time[0] == NOW - 5


@pytest.mark.parametrize("stamp", [-1, np.nan, seconds("2900-01-01")])
def test_a_useless_timestamp_gives_way_to_the_clock(stamp):
    decoded = read(configure(), [{}, {"time": "2900-01-01"}], [QUERY], stamp=stamp)
    assert decoded.batch.time.tolist() == [NOW]


def test_a_due_time_may_lie_in_the_future():
    config = configure(targets={"late": "deadline"})
    assert not read(config, [{"id": 1, "due_time": "2030-01-01"}], [QUERY]).rejected


def test_a_tombstone_forgets_its_key_and_has_no_time():
    decoded = read(configure(), [None, None, None], keys=[b"o-1", None, b"\xff"])
    assert (decoded.batch.roles.tolist(), decoded.batch.ids.tolist()) == ([FORGET], ["o-1"])
    assert np.isnan([decoded.batch.time, decoded.batch.label_time]).all()
    assert [each.position for each in decoded.rejected] == [1, 2]
    assert read(configure(), [None], [QUERY], keys=[b"o-1"]).skipped == 1


def test_filters_share_one_topic_among_roles():
    when = {"query": {"s": "new"}, "outcome": {"s": "done", "ok": True}, "forget": {"s": [8, 9]}}
    states = [("new", None), ("sent", None), ("done", "TRUE"), ("done", False), (9.0, None)]
    records = [{"id": 1, "s": state, "ok": ok, "y": 1} for state, ok in states]
    decoded = read(configure(when=when), records, [QUERY, OUTCOME])
    assert decoded.batch.roles.tolist() == [QUERY, OUTCOME, FORGET]
    assert (decoded.positions.tolist(), decoded.skipped) == ([0, 2, 4], 2)


def test_a_role_without_a_filter_takes_the_rest():
    records = [{"id": 1, "y": 1}, {"id": 1, "gone": True}]
    batch = read(configure(when={"forget": {"gone": True}}), records).batch
    assert batch.roles.tolist() == [SAMPLE, FORGET]


def test_a_feature_named_time_is_not_the_event_time():
    decoded = read(configure(features={"time": "category"}), [{"time": "lunch", "y": 1}])
    assert decoded.batch.values.tolist() == [[category_code("lunch")]]


def test_messages_need_no_table_library():
    code = (
        "import sys, stream_knn.records.messages; print({'pyarrow', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
