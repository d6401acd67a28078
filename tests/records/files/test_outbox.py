import pytest

from stream_knn.batch import FORGET, OUTCOME, QUERY, SAMPLE
from tests.records.helpers import PARCELS, configure, parcels, read, seconds, write_csv
from tests.records.lives import sent


@pytest.mark.parametrize(
    ("topic", "by", "fields"),
    [
        ("queries", "time", {"id", "time", "km", "grams", "carrier"}),
        ("outcomes", "label_time", {"id", "time", "label_time", "late", "days"}),
        ("samples", "label_time", set(parcels()[0])),
    ],
)
def test_each_role_goes_in_its_own_order_with_its_own_fields(tmp_path, topic, by, fields):
    records = sent(configure(PARCELS), write_csv(tmp_path / "a.csv", parcels()), topic)
    expected = sorted((each for each in parcels() if each[by]), key=lambda each: each[by])
    assert [each["id"] for each in records] == [each["id"] for each in expected]
    assert set().union(*records) == fields


@pytest.mark.parametrize("envelope", [{}, {"envelope": "debezium"}])
def test_what_only_the_whole_file_could_settle_is_spelled_out(tmp_path, envelope):
    path, config = tmp_path / "a.csv", configure(kafka=envelope)
    path.write_text("time;x;y\n13/02/2024;0,5;a\n01/02/2024;1,234;b\n")
    batch = read(config, sent(config, path, "samples"), [SAMPLE]).batch
    assert (batch.ids.tolist(), batch.values[:, 0].tolist()) == (["1", "0"], [1.234, 0.5])
    assert batch.time[0] == seconds("2024-02-01")


def test_status_events_go_to_the_topic_of_their_role(tmp_path):
    config = configure(when={role: {"s": role} for role in ("query", "outcome", "forget")})
    rows = [{"id": 1, "s": s, "x": 1, "y": 1} for s in ("query", "other", "outcome", "forget")]
    path = write_csv(tmp_path / "a.csv", rows)
    assert read(config, sent(config, path, "queries"), [QUERY]).batch.roles.tolist() == [QUERY]
    outcomes = read(config, sent(config, path, "outcomes"), [OUTCOME]).batch
    assert outcomes.roles.tolist() == [OUTCOME, FORGET]


def test_a_file_of_outcomes_need_not_repeat_the_due_times(tmp_path):
    config = configure({"features": {"x": "number"}, "targets": {"late": "deadline"}})
    path = write_csv(tmp_path / "a.csv", [{"id": "a", "label_time": "2024-02-01"}])
    batch = read(config, sent(config, path, "outcomes"), [OUTCOME]).batch
    assert (batch.ids.tolist(), batch.labels[0].tolist()) == (["a"], [seconds("2024-02-01")])
