"""Every kind of feature in the config's table can be read from a record."""

import numpy as np
import pytest

from stream_knn.batch import QUERY, Batch
from stream_knn.config.features import FEATURE_KINDS
from stream_knn.records.conversion import RowWriter, convert
from stream_knn.records.schema import RecordSchema
from tests.records.helpers import NOW, configure

KEYS = {"size": 2, "period": 7, "lat": "a", "lon": "b", "from": "a", "to": "b"}


def values_of(feature, *records):
    """The feature's columns for each record, which must be the same together and one at a time."""
    schema = RecordSchema(configure(features={"x": feature}))
    columns = {field: [record.get(field) for record in records] for field in schema.fields}
    together, faults = convert(schema, columns, np.full(len(records), QUERY, np.uint8), NOW)
    alone, writer = Batch.blank(schema.config, len(records), QUERY), RowWriter(schema, QUERY)
    causes = [writer.write(record, NOW, alone, row) for row, record in enumerate(records)]
    assert not faults and not any(causes)
    np.testing.assert_equal(alone.values, together.values)
    return together.values


@pytest.mark.parametrize("kind", FEATURE_KINDS)
def test_a_feature_whose_fields_are_absent_is_missing_in_all_its_columns(kind):
    feature = {"kind": kind} | {key: KEYS[key] for key in FEATURE_KINDS[kind].needs}
    assert np.isnan(values_of(feature, {})).all()


@pytest.mark.parametrize(
    ("feature", "expected"),
    [
        ({"kind": "hour", "zone": "America/New_York"}, [22.5, 23.5]),
        ({"kind": "weekday", "zone": "America/New_York"}, [6, 6]),
        ({"kind": "weekday"}, [0, 0]),
    ],
)
def test_hour_and_weekday_follow_the_zone_through_daylight_saving(feature, expected):
    records = {"time": "2024-01-01T03:30:00Z"}, {"time": "2024-07-01T03:30:00Z"}
    assert values_of(feature, *records)[:, 0].tolist() == expected
