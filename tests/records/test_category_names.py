import pytest

from stream_knn import Model
from stream_knn.batch import category_code
from stream_knn.records.category_names import GENERATION_NAMES
from stream_knn.records.files.reader import FileReader
from tests.records.helpers import PARCELS, configure, parcels, write_csv
from tests.records.lives import ORDERS, row

TEXTBOOK = {"model": {"adaptive": False}}
JUNK = [f"junk {number}" for number in range(2 * GENERATION_NAMES + 500)]


def test_a_file_names_its_categories_as_they_were_read(tmp_path):
    rows = [row("a", None, 0) | {"carrier": each} for each in (" rail ", "2.0", None)]
    rows = [each | {"time": "13/01/2025", "label_time": None} for each in rows]
    reader = FileReader(configure(ORDERS), write_csv(tmp_path / "a.csv", rows))
    list(reader)
    assert dict(reader.category_names) == {category_code(each): each for each in ("rail", "2")}


def test_no_names_are_kept_without_a_timed_target(tmp_path):
    reader = FileReader(configure(PARCELS), write_csv(tmp_path / "a.csv", parcels()))
    list(reader)
    assert not reader.category_names


@pytest.mark.parametrize("as_table", [False, True])
def test_junk_is_bounded_and_pushes_out_neither_common_values_nor_another_feature(as_table):
    features = {"carrier": "category", "shop": "category"}
    model = Model.from_config(ORDERS | TEXTBOOK | {"features": features})
    model.predict_one({"shop": "seen once"})
    common = [f"carrier {number}" for number in range(20)]
    if as_table:
        carriers = common * 2 + JUNK
        model.predict_many({"carrier": carriers, "shop": [None] * len(carriers)})
    else:
        for carrier in common + JUNK + common:
            model.predict_one({"carrier": carrier})
    names = model.category_names
    assert all(names.get(category_code(each)) == each for each in [*common, "seen once"])
    assert len(names) <= 2 * GENERATION_NAMES + 1
