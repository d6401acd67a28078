"""Updates, asks and cancels, as messages and as rows of a file."""

import numpy as np
import pytest

from stream_knn.batch import OUTCOME, QUERY, SAMPLE, Batch, category_code
from stream_knn.records.batch_ops import batch_of, columns_of
from stream_knn.records.files.external_sort import ExternalSorter
from stream_knn.records.files.outbox import Outbox
from tests.records.helpers import NOW, configure, read, write_jsonl
from tests.records.lives import LOG, at, created, event, replayed, sent, story

BOTH = [QUERY, OUTCOME]
APART = LOG | {"fields": {"time": "time", "label_time": "changed", "status": "status"}}
KEYED = LOG | {"fields": LOG["fields"] | {"key": "shop", "id": "id"}}
LIFE = [
    created("a", 0),
    created("b", 1),
    event("a", "shipped", 2),
    event("a", "check", 3),
    event("b", "canceled", 4),
    event("a", "delivered", 5),
]
STORY = [
    ("a", "query", "created", 0),
    ("b", "query", "created", 1),
    ("a", "update", "shipped", 2),
    ("a", "ask", None, 3),
    ("b", "cancel", None, 4),
    ("a", "outcome", None, 5),
]


@pytest.fixture(params=[0, 20], ids=["one by one", "as columns"])
def decode(request):
    """Reads records behind so many that match no filter."""

    def read_padded(table, records, roles=BOTH, **options):
        padding = [event("other", "packed", 0)] * request.param
        return read(configure(table), padding + records, roles, **options)

    return read_padded


def test_thin_events_are_valid_and_only_an_outcome_has_a_label(decode):
    decoded = decode(LOG, LIFE)
    assert (story(decoded.batch), decoded.rejected) == (STORY, [])
    np.testing.assert_equal(decoded.batch.labels[0], [np.nan] * 5 + [at(5)])
    np.testing.assert_equal(decoded.batch.time[:4], [at(hour) for hour in range(4)])
    assert np.isnan(decoded.batch.values[2:4]).all() and np.isnan(decoded.batch.starts[2:]).all()


@pytest.mark.parametrize("role", [QUERY, SAMPLE, OUTCOME])
def test_their_filters_apply_on_every_topic(role):
    assert story(read(configure(LOG), LIFE[2:5], [role]).batch) == STORY[2:5]


def test_where_filters_overlap_the_later_step_of_a_life_wins():
    order = ["forget", "outcome", "cancel", "sample", "ask", "update", "query"]
    config = configure(when={role: {role: True} for role in order})
    records = [{"id": 1, "y": 1} | dict.fromkeys(order[skip:], True) for skip in range(len(order))]
    batch = read(config, records, [QUERY, SAMPLE, OUTCOME]).batch
    assert [role for _, role, _, _ in story(batch)] == order


@pytest.mark.parametrize("status", ["shipped", "check", "canceled"])
def test_the_time_is_the_label_time_or_else_the_time_or_else_the_timestamp(decode, status):
    records = [
        event("a", status, 1, changed=at(2)),
        event("a", status, 1),
        event("a", status, None),
    ]
    batch = decode(APART, records, stamp=at(3)).batch
    assert [hour for *_, hour in story(batch)] == [2, 1, 3]
    assert np.isnan(batch.labels[0]).all()


def test_an_update_may_bring_only_some_features_or_only_a_due_time(decode):
    records = [event("a", "shipped", 1, carrier="air"), event("a", "shipped", 2, due_time=at(99))]
    batch = decode(LOG, records).batch
    np.testing.assert_equal(batch.values, [[np.nan, category_code("air")], [np.nan, np.nan]])
    np.testing.assert_equal(batch.starts[:, 0], [np.nan, at(99)])


def test_only_what_describes_an_item_starts_a_deadline_that_counts_from_its_time(decode):
    table = LOG | {"targets": {"late": {"kind": "deadline", "after": "10h"}}}
    table["features"] = LOG["features"] | {"hour": "hour"}
    quote, moved = event("q", "check", 6, km=5), event("a", "shipped", 7, km=5)
    batch = decode(table, [*LIFE, quote, moved]).batch
    np.testing.assert_equal(batch.starts[:, 0], [at(10), at(11), *[np.nan] * 4, at(16), np.nan])
    assert np.isnan(batch.values[3]).all()


@pytest.mark.parametrize(
    ("record", "cause", "is_query"),
    [
        (event(None, "shipped", 1), "id: is missing", True),
        (event(None, "canceled", 1), "id: is missing", False),
        (event(None, "check", 1, shop="x"), "id: is missing, and so is every feature", True),
        (event(None, "check", 1, km=1), "shop: is missing", True),
        (event("a", "shipped", 1, km="far"), "km: 'far' is not a number", True),
        (event("a", "canceled", 1, time="soon"), "time: 'soon' is not a time", False),
        (event("a", "shipped", 1, time=NOW + 1e6), "more than a day in the future", True),
    ],
)
def test_a_fault_is_named_and_costs_no_other_event(decode, record, cause, is_query):
    keyless = [*LIFE[2:5], event(None, "check", None, km=1, shop="x")]
    decoded = decode(KEYED, [record, *keyless])
    [rejected] = decoded.rejected
    assert (cause in rejected.cause, rejected.is_query) == (True, is_query)
    assert len(decoded.batch) == len(keyless)


def test_debezium_filters_the_new_row_and_a_row_that_is_new_opens_its_item():
    when = LOG["when"] | {"query": {"status": ["created", "shipped"]}}
    config = configure(LOG, when=when, kafka={"envelope": "debezium"})
    old, new = created("a", 0), created("a", 1, status="shipped")
    changes = [{"op": op, "before": old, "after": new} for op in "rcu"]
    changes += [{"op": "u", "before": new, "after": new | {"status": "canceled"}}]
    changes += [{"op": "d", "before": new}]
    roles = [role for _, role, _, _ in story(read(config, changes, BOTH).batch)]
    assert roles == ["query", "query", "update", "cancel"]


def test_in_a_file_closings_come_first_at_equal_times_and_the_rest_in_file_order(tmp_path):
    records = [event("a", "check", 1), created("b", 1), event("a", "shipped", 1)]
    records += [event("c", "canceled", 1), event("a", "check", None), created("a", 0)]
    assert story(replayed(LOG, write_jsonl(tmp_path / "a.jsonl", records))) == [
        ("a", "query", "created", 0),
        ("c", "cancel", None, 1),
        ("a", "ask", None, 1),
        ("b", "query", "created", 1),
        ("a", "update", "shipped", 1),
        ("a", "ask", None, None),
    ]


def test_a_log_with_no_outcome_filter_takes_no_query_for_its_own_outcome(tmp_path):
    when = {role: LOG["when"][role] for role in ("update", "ask", "cancel")}
    batch = replayed(LOG | {"when": when}, write_jsonl(tmp_path / "a.jsonl", LIFE[:5]))
    assert story(batch) == STORY[:5]


def test_a_log_is_sent_as_the_events_that_it_replays_as(tmp_path):
    config, path = configure(LOG), write_jsonl(tmp_path / "a.jsonl", LIFE[::-1])
    assert story(replayed(LOG, path)) == STORY
    assert story(read(config, sent(config, path, "queries"), [QUERY]).batch) == STORY[:4]
    assert story(read(config, sent(config, path, "outcomes"), [OUTCOME]).batch) == STORY[4:]


def test_an_update_is_sent_under_the_key_of_its_query(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [created("a", 0, shop="x"), event("a", "shipped", 1)])
    [messages] = Outbox(configure(KEYED), path, "queries")
    assert [each.key for each in messages] == ["x", "x"]


@pytest.mark.parametrize("table", [LOG, KEYED, KEYED | {"fields": {"key": "shop"}}])
def test_keys_and_statuses_survive_a_sort_on_disk(table):
    batch = read(configure(table), [created(n, n, shop="x") for n in range(5)], BOTH).batch
    sorter = ExternalSorter(run_bytes=1)
    sorter.add([np.arange(5, dtype=complex), *columns_of(batch)])
    back = Batch.concatenate([batch_of(columns) for _, *columns in sorter.sorted()])
    for name in ("ids", "keys", "statuses", "values", "labels"):
        np.testing.assert_equal(getattr(back, name), getattr(batch, name))
