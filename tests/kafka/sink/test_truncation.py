"""What is left of a reply that is too large for its topic."""

import json
from contextlib import ExitStack

import msgpack
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

from stream_knn import Model
from stream_knn.kafka.messages import size_of
from stream_knn.kafka.sink.serializer import Serializer
from stream_knn.records.serde.codecs import encoder
from tests.kafka.configs import ADAPTIVE, WORDY
from tests.records.helpers import configure
from tests.records.registry import Registry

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
    serializer, whole = Serializer(config), prediction.targets["y"]
    message = (b"asker", value := encoder(config)(prediction), [TRACE])
    kept = []
    for room in (len(value) - 1, 30_000, 10_000, 4000, 1000, 300):
        key, cut, headers = smaller = serializer.truncate(
            config.kafka.topics.predictions, message, room
        )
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
    smaller = Serializer(config).truncate(config.kafka.topics.predictions, message, 200)
    assert smaller[0] == b"q" and 190 < size_of(smaller) <= 200
    assert cause.startswith(decode(smaller[1])["error"])


def test_a_prediction_keeps_its_eta_to_the_last():
    config, eta = configure(kafka={"format": "json"}), dict.fromkeys(("p10", "p50", "p90"), "soon")
    late = {"value": "1", "probabilities": {"0": 0.4, "1": 0.6}, "eta": eta}
    neighbors = {"ids": ["n" * 500], "distances": [0.0], "labels": {"late": [None]}}
    value = json.dumps({"id": "q", "targets": {"late": late}, "neighbors": neighbors}).encode()
    _, cut, _ = Serializer(config).truncate(config.kafka.topics.predictions, (b"q", value, []), 190)
    kept = json.loads(cut)["targets"]["late"]
    assert kept["eta"] == eta and len(kept["probabilities"]) < 2
