"""The shortcut for single records gives what the conversion of whole columns gives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_knn.batch import FORGET, OUTCOME, QUERY, SAMPLE, Batch
from stream_knn.records.batch_ops import columns_of
from stream_knn.records.conversion import RowWriter, convert
from stream_knn.records.filters import SKIP
from stream_knn.records.schema import RecordSchema
from tests.records.helpers import NOW, configure
from tests.records.strategies import VALUES

EVERYTHING = configure(
    features={
        "x": {"kind": "number", "invalid": "missing"},
        "c": "category",
        "place": {"kind": "location", "lat": "a", "lon": "b"},
        "span": {"kind": "duration", "from": "time", "to": "due_time", "unit": "h"},
        "v": {"kind": "vector", "size": 2},
    },
    targets={"y": "class", "late": {"kind": "deadline", "grace": "1d"}},
    fields={"key": "k"},
)
GOOD = {"id": 1, "k": "a", "x": 1, "c": 2, "a": 3, "b": 4, "v": [5, 6], "y": 7}
GOOD |= {"time": "2024-01-01", "due_time": "2024-01-02", "label_time": "2024-01-03"}


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(changes=st.dictionaries(st.sampled_from(list(GOOD)), VALUES, max_size=2))
def test_a_single_record_reads_as_a_row_of_columns(changes):
    schema, record = RecordSchema(EVERYTHING), GOOD | changes
    single = Batch.blank(EVERYTHING, 1, SAMPLE)
    columns = {field: [value] for field, value in record.items()}
    batch, faults = convert(schema, columns, np.full(1, SAMPLE, np.uint8), NOW)
    assert RowWriter(schema, SAMPLE).write(record, NOW, single, 0) == faults.get(0)
    if not faults:
        np.testing.assert_equal(columns_of(single), columns_of(batch))


TIMELESS = configure(
    features={"x": "number", "c": "category", "a": "number"},
    targets={"y": "class", "late": {"kind": "deadline", "after": "1d"}},
)


@pytest.mark.parametrize("config", [EVERYTHING, TIMELESS])
@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    roles=st.lists(st.sampled_from([QUERY, SAMPLE, OUTCOME, FORGET, SKIP]), min_size=2, max_size=2),
    changes=st.dictionaries(st.sampled_from(list(GOOD)), VALUES, max_size=1),
    absent=st.sets(st.sampled_from(["time", "label_time"])),
)
def test_stamped_records_of_any_role_read_as_their_columns_do(config, roles, changes, absent):
    schema, roles, stamps = RecordSchema(config), np.array(roles, np.uint8), NOW - np.arange(2)
    columns = {
        field: [GOOD[field], changes.get(field, GOOD[field])] for field in GOOD.keys() - absent
    }
    few, faults = Batch.blank(config, len(roles), SKIP), {}
    for row in np.flatnonzero(roles != SKIP).tolist():
        record = {field: column[row] for field, column in columns.items()}
        writer = RowWriter(schema, roles.item(row))
        if cause := writer.write(record, stamps.item(row), few, row, stamps.item(row)):
            faults[row] = cause
    many, expected = convert(schema, columns, roles, stamps, stamps)
    assert faults == expected
    for row, role in enumerate(roles):
        names = ["roles"] if role == SKIP else ["roles", "ids", "time"]
        names += {QUERY: ["values", "starts"], FORGET: ["label_time"], SKIP: []}.get(
            role, ["label_time", "starts"] + ["values"] * int(role == SAMPLE)
        )
        for name in names:
            np.testing.assert_equal(getattr(few, name)[row], getattr(many, name)[row], name)
        if role in (SAMPLE, OUTCOME):
            np.testing.assert_equal(
                *([each[row] for each in batch.labels] for batch in (few, many))
            )
