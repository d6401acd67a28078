from aiokafka import TopicPartition

from stream_knn.kafka.cursors import Cursor
from stream_knn.kafka.marks import read_marks, spell_mark

COUNTS = {"outcomes": 1, "queries": 2}
OUTCOMES = TopicPartition("outcomes", 0)
FIRST, SECOND = (TopicPartition("queries", number) for number in range(2))
MARKS = {FIRST: {OUTCOMES: 2**40, FIRST: 7}, SECOND: {OUTCOMES: 30, FIRST: 9, SECOND: 0}}
TEXTS = {partition: spell_mark(mark, COUNTS) for partition, mark in MARKS.items()}
COMMITTED = {OUTCOMES: Cursor(50), FIRST: Cursor(8)}


def test_marks_are_read_back_as_they_were_committed():
    assert read_marks(TEXTS, COMMITTED, COUNTS, "queries") == {0: MARKS[FIRST], 1: MARKS[SECOND]}


def test_a_commit_with_no_mark_stands_for_the_groups_offsets_and_no_commit_for_nothing():
    marks = read_marks({FIRST: "another client's note"}, COMMITTED, COUNTS, "queries")
    assert marks == {0: {OUTCOMES: 50, FIRST: 8}, 1: {}}


def test_after_partitions_are_added_only_what_every_mark_covers_counts_as_said():
    marks = read_marks(TEXTS, COMMITTED, COUNTS | {"queries": 3}, "queries")
    assert marks == {number: {OUTCOMES: 30, FIRST: 7} for number in range(3)}
