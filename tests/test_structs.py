"""Named state: its defaults, and how it is restored."""

import numpy as np

from stream_knn.arrays import Array
from stream_knn.structs import Struct


class Inner(Struct):
    low: float = -1.0
    ring: Array = np.arange(3.0)


class Before(Struct):
    count: int
    inner: Inner


class After(Struct):
    added: float = 7.0
    inner: Inner
    count: int


def test_a_new_struct_has_its_defaults_and_shares_nothing():
    first, second = Before.new(2, count=[4, 5]), Before.new()
    first["inner"]["ring"] += 1
    assert first["count"].tolist() == [4, 5]
    assert (second["inner"]["low"].item(), second["inner"]["ring"].tolist()) == (-1, [[0, 1, 2]])


def test_saved_fields_are_matched_by_name_and_a_new_one_keeps_its_default():
    saved = Before.new(2, count=[4, 5])
    saved["inner"]["low"] = 9
    restored = After.restore(saved)
    assert restored[["added", "count"]].tolist() == [(7, 4), (7, 5)]
    assert restored["inner"]["low"].tolist() == [9, 9]
