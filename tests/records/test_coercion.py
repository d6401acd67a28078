from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_knn.errors import ConfigError
from stream_knn.records.coercion import Category, Id, Number, Text, Vector
from stream_knn.records.times import Time, calendar
from tests.records.helpers import seconds
from tests.records.strategies import VALUES

NOON = seconds("2024-01-31T12:30:00")


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ([1, 1.0, "1", "1.0", " 1 ", np.int8(1), Decimal("1.00")], "1"),
        ([True, "TRUE", "true", np.True_], "true"),
        ([None, "", " ", float("nan"), "NaN"], None),
        (["007"], "007"),
    ],
)
def test_spellings_of_one_class_are_the_same(values, text):
    assert Text().many(values)[0].tolist() == [text] * len(values)


def test_true_and_one_are_different_classes():
    assert Text().many([1, True, 0, False])[0].tolist() == ["1", "true", "0", "false"]


@pytest.mark.parametrize(
    "value",
    [
        "2024-01-31T12:30:00Z",
        "2024-01-31 12:30",
        "2024-01-31T09:30:00-03:00",
        "2024-01-31 12:30:00 UTC",
        "20240131T123000Z",
        "2024/01/31 12:30:00",
        "31.01.2024 12:30",
        "31/01/2024 12:30",
        "1/31/24 12:30 PM",
        "31-Jan-24 12:30",
        "January 31, 2024 12:30",
        "Wed, 31 Jan 2024 13:30:00 +0100",
        datetime(2024, 1, 31, 12, 30),
        datetime(2024, 1, 31, 12, 30, tzinfo=UTC),
        np.datetime64("2024-01-31T12:30", "ns"),
        NOON,
        int(NOON * 1e3),
        int(NOON * 1e6),
        str(int(NOON * 1e3)),
    ],
)
def test_spellings_of_one_time_are_the_same(value):
    assert Time().one(value) == Time().many([value])[0][0] == NOON


def test_a_date_is_its_midnight():
    assert Time().one("2-Jun-06") == Time().one(date(2006, 6, 2)) == seconds("2006-06-02")
    assert Time().one("2006-06-02Z") == seconds("2006-06-02")  # Debezium's IsoDate.


def test_milliseconds_are_not_mistaken_for_a_compact_date():
    assert Time().many(["1701010100000"])[0][0] == 1701010100


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("03/04/2024", "ambiguous.*time_formats"),
        (86400, "before 1980.*epoch_s"),
        (45292.5, "serial"),
        ("2024-02-30", "not a time"),
        ("soon", "not a time"),
        (True, "not a time"),
        (float("inf"), "not a time"),
        ([1], "not a time"),
    ],
)
def test_a_doubtful_time_is_refused_with_its_cause(value, cause):
    with pytest.raises(ValueError, match=cause):
        Time().one(value)


def test_time_formats_settle_the_doubt():
    assert Time(["%d/%m/%Y"]).one("03/04/2024") == seconds("2024-04-03")
    assert Time(["%m/%d/%Y"]).one("03/04/2024 10:00") == seconds("2024-03-04T10:00")
    assert Time(["epoch_s"]).one(60) == 60
    assert Time(["epoch_ms"]).one(5e8) == 5e5
    with pytest.raises(ConfigError, match="dd/mm"):
        Time(["dd/mm"])


RULES = [
    Number(),
    Text(),
    Category(),
    Id(),
    Vector(2),
    Time(),
    calendar(Time(), None, lambda t: t.hour),
]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(column=st.lists(VALUES, max_size=3))
def test_a_column_reads_as_its_values_do_alone(rule, column):
    read, faults = rule.many(column)
    for row, value in enumerate(column):
        try:
            expected, cause = rule.one(value), None
        except ValueError as error:
            expected, cause = rule.blank, str(error)
        assert faults.get(row) == cause
        np.testing.assert_equal(read[row], expected)
