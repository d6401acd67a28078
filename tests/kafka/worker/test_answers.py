import json

import msgpack
import pytest
from aiokafka.partitioner import DefaultPartitioner

from tests.kafka.configs import KEYED, LINE, ids, queries, samples, window


@pytest.mark.parametrize("index", ["exact", "hnsw"])
@pytest.mark.parametrize(
    ("k", "weights", "late", "minutes"),
    [(3, "uniform", 1 / 3, 20), (3, "distance", 0.5455, 16.3636), (1, "uniform", 1, 10)],
)
async def test_the_worked_example(service, index, k, weights, late, minutes):
    model = {"adaptive": False, "k": k, "weights": weights, "scale": "none", "index": index}
    targets = {"late": "class", "minutes": "number"}
    orders = service({"features": {"x": "number"}, "targets": targets, "model": model})
    rows = zip("ABC", (1.9, 2.2, 2.3), (1, 0, 0), (10, 20, 30), strict=True)
    orders.send("samples", [dict(zip(("id", "x", *targets), row, strict=True)) for row in rows])

    async with orders.worker():
        answer = await orders.ask({"x": 2.0})

    assert answer["neighbors"]["ids"] == list("ABC"[:k])
    assert answer["neighbors"]["distances"] == pytest.approx([0.1, 0.2, 0.3][:k], abs=1e-6)
    assert answer["targets"]["late"]["probabilities"]["1"] == pytest.approx(late, abs=1e-4)
    assert answer["targets"]["late"]["value"] == ("1" if late > 0.5 else "0")
    assert answer["targets"]["minutes"]["value"] == pytest.approx(minutes, abs=1e-4)


async def test_a_prediction_keeps_its_querys_key_and_headers(service):
    line = service(LINE, partitions=4)
    headers = [("trace", b"\x00\xff"), ("trace", None)]
    line.send("queries", [(f"customer-{n}", q) for n, q in enumerate(queries(range(20)))])
    line.send("queries", [msgpack.packb({"id": "keyless", "x": 1})], headers=headers)

    async with line.worker():
        await line.until(lambda: len(line.read().messages) == 21)

    by_key = {message.key(): message for message in line.read().messages}
    assert by_key.keys() == {b"keyless", *(b"customer-%d" % n for n in range(20))}
    assert by_key[b"keyless"].headers() == headers
    for key, message in by_key.items():
        assert message.partition() == DefaultPartitioner()(key, range(4), range(4))


async def test_a_record_without_an_id_is_named_for_its_place(service):
    line = service(LINE)
    line.send("samples", [{"x": 1, "y": "a"}, {"x": 1, "y": "b"}], partition=0)
    async with line.worker():
        answer = await line.ask({"x": 0})
    topic = line.topics.samples
    assert window(answer) == {f"{topic}:0:0": "a", f"{topic}:0:1": "b"}


@pytest.mark.parametrize("format", ["msgpack", "json"])
async def test_each_unusable_message_is_a_dead_letter_and_the_next_is_answered(service, format):
    features = {"x": "number", "v": {"kind": "vector", "size": 2}}
    line = service(LINE | {"features": features, "kafka": {"format": format}})
    encode = msgpack.packb if format == "msgpack" else lambda record: json.dumps(record).encode()
    nest = (
        b"\x81\xa1x" + b"\x91" * 10**5 + b"\1" if format == "msgpack" else b'{"x":' + b"[" * 10**5
    )
    bad = {
        b"\xc1\xff garbage": "not a",
        encode([1, 2]): "map",
        encode({"id": "word", "x": "seven"}): "x: ",
        encode({"id": "short", "v": [1, 2, 3]}): "v: ",
        encode({"id": "infinite", "x": float("inf")}): "x: ",
        encode({"id": "future", "x": 1, "time": "2900-01-01T00:00:00Z"}): "time: ",
        nest: "nested",
    }
    line.send("queries", [*bad, encode({"id": "good", "x": 1})], partition=0)

    async with line.worker():
        *errors, good = await line.answers(["word", "short", "infinite", "future", "good"])
        await line.until(lambda: len(line.read("dead_letters").messages) == len(bad))

    assert good["reasons"] == ["too_few_neighbors"]
    assert [error.keys() for error in errors] == [{"id", "error"}] * 4
    letters = {each.value(): dict(each.headers()) for each in line.read("dead_letters").messages}
    for offset, (original, cause) in enumerate(bad.items()):
        headers = {name: value.decode() for name, value in letters[original].items()}
        assert cause in headers.pop("cause")
        assert headers == {"topic": line.topics.queries, "partition": "0", "offset": str(offset)}


async def test_an_oversized_message_blocks_nothing_though_its_dead_letter_is_too_large(
    kafka, service
):
    line = service(LINE, create=False)
    topics = line.topics
    line.client.create([topics.samples, topics.queries], settings={"max.message.bytes": 8 << 20})
    line.client.create([topics.dead_letters])
    line.client.create([topics.predictions], settings={"max.message.bytes": 20_000})
    huge = msgpack.packb({"id": "huge", "x": 1, "padding": "p" * (3 << 20)})
    line.send("samples", samples(range(50)))
    line.send("queries", [b"small", huge, b"small too", *queries(range(200))])
    line.send("queries", queries([200]), headers=[("baggage", b"b" * 30_000)])

    async with line.worker():
        await line.answers(ids(queries(range(201))))
        await line.until(lambda: len(line.read("dead_letters").messages) >= 3)

    letters = {dict(m.headers())["offset"]: m for m in line.read("dead_letters").messages}
    assert [letters[b"0"].value(), letters[b"2"].value()] == [b"small", b"small too"]
    assert huge.startswith(letters[b"1"].value())
    assert dict(letters[b"1"].headers())["truncated"] == b"%d" % len(huge)


async def test_a_class_past_the_limit_is_a_dead_letter(service):
    line = service(LINE)
    line.send("samples", [{"id": f"s{n}", "x": n, "y": f"class {n}"} for n in range(1100)])
    async with line.worker():
        learned = (await line.ask({"x": 0}))["window"]["learned"]
        assert learned < 1100
        await line.until(lambda: len(line.read("dead_letters").messages) == 1100 - learned)


async def test_odd_keys_and_text_stop_nothing(service):
    line = service(KEYED | {"kafka": {"format": "json"}})
    half = "\ud800"  # Half a character: JSON can spell it, and UTF-8 cannot.
    plain = {"id": "a", "x": 1, "y": "a", "shop": "a"}
    odd = [json.dumps(plain | {field: half}).encode() for field in plain]
    odd += [(None, None), (b"\xff", None), (b"", b""), (b"\xff", b"{}")]
    line.send("samples", odd, partition=0)
    line.send("queries", [*odd, json.dumps(plain | {"id": "good"}).encode()], partition=0)
    async with line.worker():
        (answer,) = await line.answers(["good"])
    assert "error" not in answer and line.count("dead_letters") >= len(odd)


async def test_a_tombstone_erases_its_item_or_is_a_dead_letter_whatever_its_key(service):
    line = service(LINE)
    names = ["1", "2", "3", "4", "5", "kept", '{"odd":1}', "8 chars."]
    keys = [b'"1"', b'{"id":2}', b'{"schema":null,"payload":3}', b"Struct{id=4}"]
    keys += [(5).to_bytes(8), b'{"order":"kept"}', b'{"odd":1}', b"8 chars.", None]
    line.send("samples", [{"id": name, "x": 1, "y": "a"} for name in names], partition=0)
    line.send("samples", [(key, None) for key in keys], partition=0)
    async with line.worker():
        assert window(await line.ask({"x": 0})) == {"kept": "a"}
        await line.until(lambda: len(line.read("dead_letters").messages) == 3)
    letters = [dict(each.headers()) for each in line.read("dead_letters").messages]
    causes = [each["cause"] for each in sorted(letters, key=lambda each: int(each["offset"]))]
    assert b"['order']" in causes[0] and b"no key" in causes[2]
