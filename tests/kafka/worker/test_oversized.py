"""Replies and dead letters that are too large for their topics."""

import tracemalloc

from stream_knn.kafka.sink import size_limit
from stream_knn.kafka.sink.producer import Producer
from tests.kafka.configs import ADAPTIVE, LINE, WORDY, ids, queries, samples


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
    starts, start = [], Producer.start
    monkeypatch.setattr(Producer, "start", lambda self: starts.append(1) or start(self))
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
        monkeypatch.setattr(size_limit, "MEMORY_SECONDS", 0)
        assert (await line.ask({"x": 0}))["neighbors"]["ids"] == ["s1"]
