"""Alerts and times, as users see them."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from importlib.resources import files

import jsonschema
import msgspec
import numpy as np
import pytest

from stream_knn import Alert
from stream_knn.alert import AT_RISK, CLOSED, AlertEntry, Alerts, spell_time, spell_times

SCHEMA = json.loads(files("stream_knn").joinpath("schemas/alert.schema.json").read_text())
NOON = datetime(2025, 3, 4, 12, tzinfo=UTC).timestamp()


def two_alerts():
    entries = AlertEntry.new(
        2, time=[NOON, np.nan], change=[AT_RISK, CLOSED], risk=[0.62, np.nan], revision=[2, 3]
    )
    entries["timing"][0] = tuple(NOON + 3600 * np.arange(1, 5))
    return Alerts(np.array(["a", "b"], object), np.array(["shipped", None], object), entries)


def test_an_alert_has_its_fields_in_order_and_null_for_what_is_unknown():
    first, second = (each.to_dict() for each in two_alerts().to_list())
    assert list(first.items()) == [
        ("id", "a"),
        ("time", "2025-03-04T12:00:00Z"),
        ("change", "at_risk"),
        ("risk", 0.62),
        ("status", "shipped"),
        ("revision", 2),
        ("due_time", "2025-03-04T13:00:00Z"),
        ("eta", {f"p{p}": f"2025-03-04T{h}:00:00Z" for p, h in ((10, 14), (50, 15), (90, 16))}),
    ]
    assert second == dict.fromkeys(first) | {"id": "b", "change": "closed", "revision": 3}
    assert "status" not in replace(two_alerts(), statuses=None).to_list()[1].to_dict()
    assert Alerts.none().to_list() == []


def test_the_published_schema_is_that_of_the_struct_and_alerts_fit_it():
    assert SCHEMA["$defs"] == msgspec.json.schema_components([Alert])[1]
    for alert in two_alerts().to_list():
        jsonschema.validate(alert.to_dict(), SCHEMA)


def test_times_are_spelled_as_the_standard_library_does():
    rng = np.random.default_rng(0)
    seconds = rng.uniform(-6e10, 2.5e11, 300) * rng.choice([1, 1e-2, 1e-9], 300)
    seconds[::3] = seconds[::3].round()
    spelled = [datetime.fromtimestamp(each, UTC).isoformat()[:-6] + "Z" for each in seconds]
    assert spell_times(seconds) == list(map(spell_time, seconds.tolist())) == spelled


@pytest.mark.parametrize("repeats", [1, 20])
def test_a_time_beyond_the_calendar_is_clamped(repeats):
    seconds = np.array([1e30, np.inf, -1e30, np.nan] * repeats)
    last, first = "9999-12-31T23:59:59Z", "0001-01-01T00:00:00Z"
    assert spell_times(seconds) == [last, last, first, None] * repeats
