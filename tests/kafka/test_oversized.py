"""Replies and dead letters that are too large for their topics."""

import json
import tracemalloc
from contextlib import ExitStack

import msgpack
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

from stream_knn import Model
from stream_knn.kafka import limits
from stream_knn.kafka.limits import size_of
from stream_knn.kafka.publisher import Publisher
from stream_knn.kafka.replies import Replies
from stream_knn.records.serde.codecs import encoder
from tests.kafka.configs import LINE, ids, queries, samples
from tests.records.helpers import configure
from tests.records.registry import Registry

ADAPTIVE = LINE | {"model": {}}
WORDY = [{"id": f"s{n}", "x": n, "y": f"{n:03}" + "あ" * 197} for n in range(900)]
TRACE = ("trace", b"1")


@pytest.fixture(scope="module")
def prediction():
    model = Model.from_config(ADAPTIVE)
    model.learn_many({field: [each[field] for each in WORDY[:60]] for field in WORDY[0]})
    return model.predict_one({"id": "q", "x": 30})


@pytest.fixture(params=["json", "msgpack", "avro"])
def codec(request):
    """A config in each format, and another library's decoder for it."""
    with ExitStack() as stack:
        if request.param != "avro":
            decode = json.loads if request.param == "json" else msgpack.unpackb
            yield configure(kafka={"format": request.param}), decode
            return
        url = {"url": stack.enter_context(Registry()).url}
        conf = {"subject.name.strategy.type": "TOPIC"}
        read = AvroDeserializer(SchemaRegistryClient(url), conf=conf)
        context = SerializationContext("t", MessageField.VALUE)
        yield configure(kafka={"format": "avro", "registry": url}), lambda v: read(v, context)


def test_a_prediction_loses_classes_then_neighbors_and_at_last_is_an_error(codec, prediction):
    config, decode = codec
    replies, whole = Replies(config), prediction.targets["y"]
    message = (b"asker", value := encoder(config)(prediction), [TRACE])
    kept = []
    for room in (len(value) - 1, 30_000, 10_000, 4000, 1000, 300):
        key, cut, headers = smaller = replies.shrink(config.kafka.topics.predictions, message, room)
        assert size_of(smaller) <= room
        assert (key, headers) == (b"asker", [TRACE, ("truncated", b"%d" % len(value))])
        if (reply := decode(cut)).get("error"):
            kept.append(reply["error"])
            continue
        estimate, listed = reply["targets"]["y"], reply["neighbors"]["ids"]
        shares = estimate["probabilities"]
        assert estimate["value"] == whole.value and shares.items() <= whole.probabilities.items()
        assert [*shares.values()] == sorted(whole.probabilities.values())[::-1][: len(shares)]
        assert listed == prediction.neighbors.ids[: len(listed)]
        assert room - size_of(smaller) < 1300  # One more class would not have fitted.
        kept.append((len(shares), len(listed)))
    assert kept[0] == (59, 10) and kept[1][1] == 10 and kept[2][0] == 5 and 0 < kept[2][1] < 10
    assert kept[3:5] == [(2, 0), (0, 0)] and "max.message.bytes" in kept[5]


def test_an_error_reply_gives_up_a_huge_key_and_then_the_end_of_its_cause(codec):
    config, decode = codec
    cause = "x: " + "あ" * 300
    message = (b"k" * 5000, encoder(config)({"id": "q", "error": cause}), [TRACE])
    smaller = Replies(config).shrink(config.kafka.topics.predictions, message, 200)
    assert smaller[0] == b"q" and 190 < size_of(smaller) <= 200
    assert cause.startswith(decode(smaller[1])["error"])


def limited(service, table, predictions, dead_letters=None):
    line = service(table, create=False)
    topics = line.topics
    line.client.create([topics.samples, topics.queries])
    line.client.create([topics.predictions], settings=predictions)
    line.client.create([topics.dead_letters], settings=dead_letters)
    return line


async def test_a_backlog_of_huge_predictions_is_answered_in_order_in_little_memory(
    kafka, service, monkeypatch
):
    starts, start = [], Publisher.start
    monkeypatch.setattr(Publisher, "start", lambda self: starts.append(1) or start(self))
    line, asked = limited(service, ADAPTIVE, {"max.message.bytes": 50_000}), queries(range(300))
    line.send("samples", WORDY)
    async with line.worker() as worker:
        first = await line.ask({"x": 0})
        starts.clear()
        tracemalloc.start()
        try:
            line.send("queries", asked)
            await line.until(lambda: worker.monitor.predictions > len(asked))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        await line.answers(ids(asked))

    assert int(dict(line.read().messages[0].headers())["truncated"]) > 1 << 20
    assert all(40_000 < len(each.value()) < 50_000 for each in line.read().messages)
    assert first["targets"]["y"]["value"] in first["targets"]["y"]["probabilities"]
    assert ids(line.read().values[1:]) == ids(asked)
    assert len(starts) < 3 and peak < 100 << 20


async def test_tiny_and_compacted_topics_stop_nothing(kafka, service):
    tiny = {"max.message.bytes": 300, "cleanup.policy": "compact"}
    line = limited(service, LINE, tiny, tiny)
    line.send("samples", WORDY[:3])
    line.send("queries", [b"short", b"long" * 500])
    unusable = {"id": "bad", "x": "あ" * 200}
    line.send("queries", [("k" * 900, unusable), *queries([1])], headers=[("bag", b"b" * 900)])
    async with line.worker():
        bad, good = await line.answers(["bad", "q1"])
        await line.until(lambda: len(line.read("dead_letters").messages) == 3)

    assert bad["error"].startswith("x: ") and "max.message.bytes" in good["error"]
    letters = [dict(each.headers()) for each in line.read("dead_letters").messages]
    assert [each["offset"] for each in letters] == [b"0", b"1", b"2"]
    assert letters[1]["truncated"] == b"2000" and letters[2]["cause"].startswith(b"x: ")


async def test_a_topic_that_takes_nothing_is_logged_and_used_again_once_it_does(
    kafka, service, caplog, monkeypatch
):
    nothing = {"max.message.bytes": 20}
    line = limited(service, LINE, nothing, nothing)
    line.send("samples", samples([1]))
    line.send("queries", [b"junk", *queries([1])])
    async with line.worker() as worker:
        await line.until(lambda: worker.monitor.predictions)
        assert f"{line.topics.predictions} refuses even the shortest form" in caplog.text
        line.client.set(line.topics.predictions, "max.message.bytes", 10_000)
        line.send("predictions", [{"id": "marker"}])
        monkeypatch.setattr(limits, "MEMORY_SECONDS", 0)
        assert (await line.ask({"x": 0}))["neighbors"]["ids"] == ["s1"]
