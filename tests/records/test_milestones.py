"""A table with one row an order gives the same events as a file, as messages and in Python."""

import numpy as np
import pytest

from stream_knn import RecordError
from stream_knn.batch import OUTCOME, QUERY, SAMPLE, UPDATE
from stream_knn.records.calls import record_events, table_events
from stream_knn.records.files.reader import FileReader
from stream_knn.records.schema import RecordSchema
from tests.records.helpers import configure, read, write_csv, write_jsonl
from tests.records.lives import CHANGES, TABLE, at, replayed, row, sent, story

ROWS = [
    row("done", "delivered", 0, 1, 20, 50),
    row("open", "shipped", 2, 3, 21),
    row("skips", "delivered", 4, None, 22, 51),
    row("swapped", "delivered", 6, 24, 23, 52),
    row("early", "delivered", 8, 7, 60, 53),
    row("dropped", "canceled", 9, 10),
    row("at once", "canceled", 11),
    row("dated", "canceled", 12, 13, None, 30),
]


def expected(opens="query", stage=None):
    return [
        ("done", opens, stage, 0),
        ("done", "update", "approved", 1),
        ("open", opens, stage, 2),
        ("open", "update", "approved", 3),
        ("skips", opens, stage, 4),
        ("swapped", opens, stage, 6),
        ("early", "update", "approved", 7),
        ("early", opens, stage, 8),
        ("dropped", opens, stage, 9),
        ("dropped", "update", "approved", 10),
        ("dropped", "cancel", None, 10),
        ("at once", opens, stage, 11),
        ("at once", "cancel", None, 11),
        ("dated", opens, stage, 12),
        ("dated", "update", "approved", 13),
        ("done", "update", "shipped", 20),
        ("open", "update", "shipped", 21),
        ("skips", "update", "shipped", 22),
        ("swapped", "update", "shipped", 23),
        ("swapped", "update", "approved", 24),
        ("dated", "cancel", None, 30),
        ("done", "outcome", None, 50),
        ("skips", "outcome", None, 51),
        ("swapped", "outcome", None, 52),
        ("early", "outcome", None, 53),
    ]


EITHER = pytest.mark.parametrize(("table", "stage"), [(TABLE, None), (CHANGES, "created")])


@EITHER
def test_a_file_gives_each_rows_life_and_nothing_ahead_of_its_time(tmp_path, table, stage):
    batch = replayed(table, write_csv(tmp_path / "a.csv", ROWS))
    assert story(batch) == expected(stage=stage)
    assert np.isnan(batch.labels[0]).tolist() == (batch.roles != OUTCOME).tolist()
    updates = batch.take(batch.roles == UPDATE)
    assert np.isnan(updates.values).all() and np.isnan(updates.starts).all()


@EITHER
def test_a_table_to_learn_gives_the_same_with_queries_that_need_no_answer(table, stage):
    columns = {field: [each[field] for each in ROWS] for field in ROWS[0]}
    events = table_events(RecordSchema(configure(table)), columns, SAMPLE, str)
    assert story(events.batch) == expected("hold", stage)
    assert [ROWS[source]["id"] for source in events.sources] == events.batch.ids.tolist()


@EITHER
@pytest.mark.parametrize("kafka", [{}, {"envelope": "debezium"}])
def test_what_is_sent_reads_as_the_same_events(tmp_path, table, stage, kafka):
    config, path = configure(table, kafka=kafka), write_csv(tmp_path / "a.csv", ROWS)
    queries = read(config, sent(config, path, "queries"), [QUERY])
    outcomes = read(config, sent(config, path, "outcomes"), [OUTCOME])
    # The queries are read with no regard to outcomes, so a worker is the one to skip this.
    after_its_end = ("early", "update", "shipped", 60)
    assert story(queries.batch) == [*expected(stage=stage)[:-4], after_its_end]
    assert story(outcomes.batch) == expected()[-4:]
    assert queries.rejected == outcomes.rejected == []
    assert queries.positions.tolist() == list(range(len(queries.batch)))


def test_a_table_whose_features_are_all_times_is_learned_as_whole_rows():
    schema = RecordSchema(configure(TABLE, features={"hour": "hour"}))
    columns = {field: [each[field] for each in ROWS] for field in ROWS[0]}
    assert story(table_events(schema, columns, SAMPLE, str).batch) == expected("hold")


def test_a_query_that_is_sent_holds_nothing_of_its_future(tmp_path):
    query, update, _ = sent(configure(TABLE), write_csv(tmp_path / "a.csv", ROWS[:1]), "queries")
    assert set(query) == {"id", "placed", "km", "carrier", "due_time"}
    assert set(update) == {"id", "approved_at"}


@pytest.mark.parametrize("padding", [0, 20])
def test_a_stream_of_changes_needs_no_update_filter(padding):
    changes = [row("a", "created", 0), row("a", "approved", 0, 1), row("b", "packed", 0)]
    changes += [row("a", "delivered", 0, 1, 20, 50), row("c", "canceled", 2, 3)]
    decoded = read(configure(CHANGES), changes + [{"status": "x"}] * padding, [QUERY, OUTCOME])
    assert story(decoded.batch) == [
        ("a", "query", "created", 0),
        ("a", "update", "approved", 1),
        ("a", "update", "approved", 1),
        ("a", "update", "shipped", 20),
        ("a", "outcome", None, 50),
        ("c", "update", "approved", 3),
        ("c", "cancel", None, 3),
    ]
    assert (decoded.positions.tolist(), decoded.skipped) == ([0, 1, 3, 3, 3, 4, 4], 1 + padding)


def test_a_dump_of_changes_gives_each_query_once(tmp_path):
    changes = [row("a", "created", 0), row("a", "shipped", 0, None, 20)]
    changes += [row("a", "delivered", 0, None, 20, 50)]
    batch = replayed(CHANGES, write_jsonl(tmp_path / "a.jsonl", changes))
    assert [role for _, role, _, _ in story(batch)] == ["query", "update", "update", "outcome"]


def test_a_sample_opens_its_item_so_that_its_milestones_count():
    assert story(read(configure(TABLE), ROWS[:1], [SAMPLE]).batch) == [
        ("done", "hold", None, 0),
        ("done", "update", "approved", 1),
        ("done", "update", "shipped", 20),
        ("done", "sample", None, 50),
    ]


def test_a_query_under_way_does_not_begin_in_its_present_status():
    statuses = read(configure(TABLE), ROWS[1:2], [QUERY]).batch.statuses
    assert statuses.tolist() == [None, "approved", "shipped"]


def test_an_update_happens_no_earlier_than_its_milestones():
    record = {"id": "a", "placed": at(0), "shipped_at": at(5), "due_time": at(99)}
    batch = record_events(RecordSchema(configure(TABLE)), record, UPDATE, str).batch
    assert story(batch) == [("a", "update", "shipped", 5), ("a", "update", None, 5)]
    np.testing.assert_equal(batch.starts[:, 0], [np.nan, at(99)])


def test_milestones_may_name_the_first_stage_and_the_end(tmp_path):
    table = TABLE | {"milestones": {"new": "placed", "delivered": "ended"}}
    config, path = configure(table), write_csv(tmp_path / "a.csv", ROWS[:1])
    opening = [("done", "query", None, 0), ("done", "update", "new", 0)]
    assert story(replayed(table, path)) == [*opening, ("done", "outcome", None, 50)]
    assert story(read(config, sent(config, path, "queries"), [QUERY]).batch) == opening


def test_a_query_filter_still_picks_the_rows_of_a_table(tmp_path):
    table = TABLE | {"when": TABLE["when"] | {"query": {"carrier": "rail"}}}
    rows = [each | {"carrier": "air"} for each in ROWS[:-1]] + ROWS[-1:]
    assert set(replayed(table, write_csv(tmp_path / "a.csv", rows)).ids) == {"dated"}


def test_an_unreadable_milestone_is_an_error_that_names_its_field(tmp_path):
    config, bad = configure(TABLE), ROWS[0] | {"shipped_at": "soon"}
    cause = "shipped_at: 'soon' is not a time"
    decoded = read(config, [bad, ROWS[2]], [QUERY])
    assert ([each.cause for each in decoded.rejected], set(decoded.batch.ids)) == (
        [cause],
        {"skips"},
    )
    reader = FileReader(config, write_csv(tmp_path / "a.csv", [bad, *ROWS * 3]))
    assert sum(len(part.batch) for part in reader) == 3 * len(ROWS)
    assert list(map(str, reader.rejections.problems)) == [f"row 0: {cause}"]
    with pytest.raises(RecordError, match=cause):
        record_events(RecordSchema(config), bad, QUERY, str)
