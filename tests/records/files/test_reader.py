import gzip
import re
import zipfile

import msgpack
import pyarrow as pa
import pytest
from pyarrow import parquet

from stream_knn import UserError
from stream_knn.records.files import csv
from tests.records.helpers import PARCELS, backtest, configure, parcels, write_csv, write_jsonl

CONFIG = configure(PARCELS)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """A clean CSV file's text and predictions."""
    path = write_csv(tmp_path_factory.mktemp("clean") / "clean.csv", parcels())
    answers, summary = backtest(CONFIG, path)
    assert (len(answers), summary.learned, summary.rejected) == (60, 55, 0)
    return path.read_text(), answers


def replay_text(folder, text, name="file.csv", config=CONFIG):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return backtest(config, folder / name)


def zipped(path, records):
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(write_csv(path.with_suffix(""), records), "inner.csv")


WRITERS = {
    "a.tsv": lambda path, records: write_csv(path, records, delimiter="\t"),
    "a.jsonl": write_jsonl,
    "a.JSONL.GZ": lambda path, records: path.write_bytes(
        gzip.compress(write_jsonl(path, records).read_bytes())
    ),
    "a.csv.zip": zipped,
    "a [1].parquet": lambda path, records: parquet.write_table(pa.Table.from_pylist(records), path),
    "a.msgpack": lambda path, records: path.write_bytes(
        b"".join(msgpack.packb(record, datetime=True) for record in records)
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_predictions(tmp_path, clean, name):
    WRITERS[name](tmp_path / name, parcels())
    assert backtest(CONFIG, tmp_path / name)[0] == clean[1]


@pytest.mark.parametrize("name", ["a.jsonl", "a [1].parquet", "a.msgpack"])
def test_nested_fields_and_vectors_read_as_flat_ones_do(tmp_path, name):
    features = {"x": {"kind": "number", "field": "a.b.x"}, "v": {"kind": "vector", "size": 2}}
    config = configure(features=features)
    WRITERS[name](tmp_path / name, [{"a": {"b": {"x": n}}, "v": [n, 1], "y": n} for n in range(9)])
    flat = write_csv(tmp_path / "a.csv", [{"a.b.x": n, "v": [n, 1], "y": n} for n in range(9)])
    assert backtest(config, tmp_path / name)[0] == backtest(config, flat)[0]


def lines(change):
    return lambda text: "\n".join(change(text.splitlines())) + "\n"


def dates(pattern):
    return lambda text: re.sub(r"(\d{4})-(\d\d)-(\d\d)", pattern, text)


def european(text):
    return text.replace(",", ";").replace(".", ",")


def group(text, mark, separator):
    """Put a mark between the thousands of `km` and `grams`."""
    rows = [row.split(separator) for row in text.splitlines()]
    for row in rows:
        row[2:4] = [
            f'"{cell}"' for cell in (re.sub(r"^(\d)(\d{3})", rf"\1{mark}\2", c) for c in row[2:4])
        ]
    return "\n".join(separator.join(row) for row in rows)


SAVED_AS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bare cr": lambda text: text.replace("\n", "\r"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 5),
    "tabs under a csv name": lambda text: text.replace(",", "\t"),
    "semicolons with decimal commas": european,
    "thousands points": lambda text: group(european(text), ".", ";"),
    "thousands spaces": lambda text: group(european(text), "\u00a0", ";"),
    "thousands commas": lambda text: group(text, ",", ","),
    "title": lambda text: "Parcels, January\n\n" + text,
    "padded title": lambda text: "Parcels,,,,,,,\n,,,,,,,\n" + text,
    "empty rows": lines(lambda rows: [*rows[:4], "", "  ", ",,,,,,,", *rows[4:], ""]),
    "header case": lines(lambda rows: [rows[0].upper(), *rows[1:]]),
    "stray spaces": lambda text: text.replace(",", " , "),
    "quotes after spaces": lambda text: re.sub(",(air|rail|road),", r', "\1",', text),
    "unnamed index": lines(lambda rows: [f"{n - 1 if n else ''},{r}" for n, r in enumerate(rows)]),
    "trailing separator": lines(lambda rows: [rows[0], *(row + "," for row in rows[1:])]),
    "whole numbers with a point": lambda text: re.sub(r":00,([01]),", r":00,\1.0,", text),
    "day first": dates(r"\3/\2/\1"),
    "month first": dates(r"\2/\3/\1"),
    "dotted dates": dates(r"\3.\2.\1"),
    "month names": dates(lambda m: f"{int(m[3])}-{['Jan', 'Feb'][int(m[2]) - 1]}-{m[1][2:]}"),
}


@pytest.mark.parametrize("kind", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, clean, kind):
    text = SAVED_AS[kind](clean[0])
    assert text != clean[0]
    answers, summary = replay_text(tmp_path, text)
    assert (summary.rows, summary.problems) == (60, [])
    assert answers == clean[1]


def test_a_totals_row_is_set_aside(tmp_path):
    text = "id,x,y\n" + "".join(f"{n},{n},1\n" for n in range(30)) + "Total,435,30\n"
    _, summary = replay_text(tmp_path, text, config=configure())
    assert [str(each) for each in summary.problems] == [
        "row 30: the row holds totals, not a record"
    ]


def test_bad_rows_keep_their_numbers_across_chunks_and_are_summed_up(tmp_path, monkeypatch):
    monkeypatch.setattr(csv, "CHUNK_BYTES", 128)
    rows = [f"{n},1" for n in range(200)]
    rows[3], rows[50], rows[120], rows[150], rows[199] = "a,1", "1,2,3", "b,1", "7", "1,2,3"
    text = "x,y\n" + "\n".join([*rows[:90], "", " ", *rows[90:]])
    answers, summary = replay_text(tmp_path, text, config=configure())
    assert [int(each.id) for each in answers] == sorted(set(range(200)) - {3, 50, 120, 150, 199})
    assert [str(each) for each in summary.problems] == [
        "row 50: expected 2 cells, found 3 (and 2 more like it)",
        "row 3: x: 'a' is not a number (and 1 more like it)",
    ]


def test_a_bad_json_line_costs_only_itself(tmp_path):
    rows = ['{"x": 1, "y": 1}'] * 40 + ["{oops", '{"z": "' + "." * 3_000_000 + '"}', '{"x": 2}']
    answers, summary = replay_text(tmp_path, "\n".join(rows), "a.jsonl", configure())
    assert (answers[-1].id, [each.row for each in summary.problems]) == ("42", [40, 41])


def test_the_day_order_may_show_only_late_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(csv, "CHUNK_BYTES", 128)
    text = "time,x,y\n01/03/2024,0,a\n" + "02/01/2024,0,a\n" * 50 + "13/01/2024,0,a\n"
    answers, _ = replay_text(tmp_path, text, config=configure())
    assert [each.id for each in answers[-2:]] == ["51", "0"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "time,x,y\n01/02/2024,1,a\n03/04/2024,2,b\n", "time: '01/02/2024' is ambiguous"),
        ("a.csv", "x;y\n1,234;a\n2,500;b\n", "row 0: x: '1,234' is ambiguous"),
        ("a.csv", "x,z\n1,a\n", "no column for 'y'; the columns are 'x', 'z'"),
        ("a.csv", "x,x,y\n1,2,a\n", "2 columns are named 'x'"),
        ("a.csv", "x,y\n" + "1,a\n" * 15 + "n/a,a\n", '(?s)1 of 16 rows.*invalid = "missing"'),
        ("a.csv", "time,x,y\n2024-01-01,1,a\n,1,a\n", "row 1: time: is missing"),
        ("a.csv", "x,y\n1,é\n".encode("latin-1"), "not UTF-8"),
        ("a.csv", "x,y\n" + "1,a\n" * 50 + '"2,b\n' + "1,a\n" * 50, "quote at .*2,b.* not closed"),
        ("a.csv", "x,y\n" + "1,a\n" * 50 + '2,"b\n' + "1,a\n" * 50, "quote at 'b' is not closed"),
        ("a.csv", "x,y", "no data rows"),
        ("a.csv", "", "empty"),
        ("a.csv.gz", gzip.compress(b"x,y\n" + b"1,a\n" * 99)[:-12], "a.csv.gz: "),
        ("a.json", '[{"x": 1, "y": 1}]', "one record a line"),
        ("a.parquet", "x,y\n1,a\n", "a.parquet: "),
        ("a.msgpack", b"\x81\xa1x\x01\xc1", "byte 4 is damaged"),
        ("a.msgpack", msgpack.packb({"x": 1, "y": 1}) + b"\x82\xa1x", "ends in the middle"),
        ("a.xlsx", "", "cannot tell the format"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_trusted_is_refused_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(UserError, match=cause):
        replay_text(tmp_path, content, name, configure())
