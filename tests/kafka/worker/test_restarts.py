import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from stream_knn.errors import ConfigError, UserError
from stream_knn.state.directory import WHOLE_MODEL, SnapshotFiles
from tests.brokers.service import SHORT_SESSION
from tests.kafka.configs import JOINED, LINE, START, ids, queries, samples, window, window_once
from tests.kafka.orders import DAY, ORDERS, outcomes_of, queries_of, synthetic_orders, write_csv

pytestmark = pytest.mark.usefixtures("kafka")


async def learn(service, records, **settings):
    """Run a worker until it has read `records`, and return its next answer."""
    service.send("samples", records)
    async with service.worker(**settings):
        return await service.ask({"x": 0})


def test_a_worker_killed_at_random_gives_the_predictions_of_one_never_killed(service):
    rows = synthetic_orders(50_000)

    def run(index, kills):
        orders, chance = (
            service(ORDERS | {"model": {"index": index}}),
            random.Random(index),
        )
        orders.send("outcomes", outcomes_of(rows))
        orders.send("queries", queries_of(rows))
        topic, slot = orders.topics.queries, SnapshotFiles(orders.state, WHOLE_MODEL)
        predictions = orders.client.reader(orders.topics.predictions, None)

        def first_answers():
            return {each.key(): each.value() for each in reversed(predictions.to_end().messages)}

        for is_snapshot_ahead in kills:
            goal = predictions.size() + chance.randrange(3000, 8000)
            worker = orders.fork("--snapshot-every", "0.02", constants=SHORT_SESSION)
            worker.until(lambda goal=goal: predictions.size() > goal and slot.exists())
            worker.kill()
            worker.wait()
            saved = next(at for name, _, at, *_ in slot.load()["cursors"] if name == topic)
            answered = len(first_answers())
            assert 0 < saved <= answered and saved < len(rows)
            orders.client.commit(orders.name, topic, saved // 2 if is_snapshot_ahead else answered)
        worker = orders.fork().wait_until_ready()
        worker.stop()
        answers = first_answers()
        predictions.close()
        assert len(answers) == len(rows)
        return answers

    with ThreadPoolExecutor() as pool:
        killed = {index: pool.submit(run, index, [False, True]) for index in ("exact", "hnsw")}
        for index, outcome in killed.items():
            expected, found = run(index, []), outcome.result()
            assert [id for id in expected if found[id] != expected[id]][-5:] == []


async def test_a_restart_answers_nothing_twice_and_needs_no_topic_history(service):
    line = service(LINE)
    line.send("samples", [b"garbage"])
    await learn(line, samples(range(5)))
    line.client.drop_before(line.topics.samples, 6)

    answer = await learn(line, samples([5]))

    assert window(answer).keys() == set(ids(samples(range(6))))
    assert (line.count(), line.count("dead_letters")) == (2, 1)


async def test_without_a_snapshot_the_window_is_rebuilt_and_the_forgotten_stay_so(service):
    line = service(LINE)
    before = await learn(line, [*samples(range(3)), ("s1", None)])
    shutil.rmtree(line.state)
    after = await learn(line, [])
    assert window(before) == window(after) == {"s0": "a", "s2": "a"}
    assert line.count() == 2


@pytest.mark.parametrize("role", ["samples", "outcomes"])
async def test_forgetting_reaches_every_file_while_the_worker_runs(service, role):
    def on_disk(text):
        try:
            return any(text in path.read_bytes() for path in line.state.iterdir())
        except FileNotFoundError:
            return True

    line = service(JOINED | {"model": LINE["model"] | {"index": "hnsw"}})
    line.send("queries", [{"id": "private-query", "x": 1}])
    await learn(line, [{"id": "private-sample", "x": 1, "y": "a"}])
    await learn(line, samples([2]))
    assert on_disk(b"private-sample") and on_disk(b"private-query")

    async with line.worker(snapshot_seconds=0.2):
        line.send(role, [("private-sample", None), ("private-query", None)])
        await line.until(lambda: not on_disk(b"private-"))
    assert window(await learn(line, [])) == {"s2": "a"}


async def test_a_damaged_snapshot_falls_back_to_the_one_before(service, caplog):
    line = service(LINE)
    await learn(line, samples([1]))
    await learn(line, samples([2]))
    line.client.drop_before(line.topics.samples, 1)
    current = line.state / "model.snapshot"
    current.write_bytes(current.read_bytes()[:-9])

    answer = await learn(line, [])

    assert (window(answer).keys(), answer["window"]["learned"]) == ({"s1", "s2"}, 2)
    assert "model.snapshot is damaged" in caplog.text and "falling back" in caplog.text


async def test_with_every_snapshot_damaged_only_whole_topics_may_stand_in(service):
    line = service(LINE)
    await learn(line, samples([1, 2]))
    (line.state / "model.snapshot").write_bytes(b"")
    assert window(await learn(line, [])).keys() == {"s1", "s2"}

    (line.state / "model.snapshot").write_bytes(b"")
    line.client.drop_before(line.topics.samples, 1)
    with pytest.raises(UserError, match="no snapshot is usable"):
        await learn(line, [])


async def test_a_cold_start_is_refused_while_dropped_queries_could_be_waiting(service):
    line = service(JOINED | {"join": {"max_age": "10d"}})
    line.send("queries", [{"id": f"q{n}", "x": n, "time": START + n * DAY} for n in range(30)])
    line.client.drop_before(line.topics.queries, 5)
    async with line.worker(line.folder / "long enough"):
        await line.answers(["q29"])

    line.client.drop_before(line.topics.queries, 25)
    refusal = line.command("run", "--state-dir", line.state, status=2)
    assert "--save-state" in refusal and "--cold-start" in refusal
    assert not list(line.state.glob("*.snapshot"))
    await learn(line, [], cold_start=True)


async def test_a_config_change_keeps_the_window_or_leaves_the_snapshot_intact(service):
    line = service(LINE | {"features": {"x": "number", "z": "number"}})
    await learn(line, samples(range(5), z=1))
    line.client.drop_before(line.topics.samples, 5)
    saved = (line.state / "model.snapshot").read_bytes()

    line.configure(features={"x": "number", "added": "number"})
    with pytest.raises(ConfigError, match=r"features\.added"):
        await learn(line, [])
    assert (line.state / "model.snapshot").read_bytes() == saved

    line.configure(features={"x": "number"}, model=LINE["model"] | {"k": 2})
    assert list(window(await learn(line, []))) == ["s0", "s1"]


async def test_a_state_folder_serves_one_worker_of_one_model(service):
    line, other = service(LINE), service(LINE)
    async with line.worker():
        await line.ask({"x": 0})
        second = line.command("run", "--state-dir", line.state, status=2)
    assert "another worker" in second
    with pytest.raises(ConfigError, match=f"state of '{line.name}'"):
        await learn(other, [], state=line.state)


async def test_a_replica_starts_from_a_copy_of_a_snapshot(service):
    line = service(LINE)
    await learn(line, samples(range(3)))
    line.client.drop_before(line.topics.samples, 3)
    (copy := line.folder / "replica").mkdir()
    shutil.copy(line.state / "model.snapshot", copy)
    assert len(window(await learn(line, samples([3]), state=copy))) == 4


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("first_day", [3, 20])
async def test_a_warm_start_knows_the_history_and_its_open_orders(
    service, caplog, keyed, first_day
):
    line = service(JOINED | {"fields": {"key": "shop"} if keyed else {}}, partitions=2)
    history = [
        {"id": f"o{day}", "shop": "a", "x": day, "time": START + day * DAY} for day in range(6)
    ]
    labels = [{"id": o["id"], "y": "old", "label_time": o["time"] + 60} for o in history[:5]]
    rows = [*(o | label for o, label in zip(history, labels, strict=False)), history[5]]
    file = write_csv(line.folder / "history.csv", rows)
    line.command("replay", file, "--save-state", line.state)

    line.send("queries", history[first_day:], partition=1)
    closing = {"id": "o5", "y": "new", "label_time": START + 20 * DAY}
    line.send("outcomes", [*labels[first_day:], closing], partition=0)
    line.send("queries", queries([0], shop="a", time=START + 21 * DAY), partition=1)
    async with line.worker():
        (answer,) = await line.answers(["q0"])

    assert window(answer) == {f"o{day}": "old" for day in range(5)} | {"o5": "new"}
    assert answer["window"]["learned"] == 6
    assert ("gap: the saved history ends" in caplog.text) == (first_day == 20)


async def test_an_outcome_finds_a_query_that_was_asked_before_the_restart(service):
    line = service(JOINED)
    line.send("queries", queries([7]))
    await learn(line, [])
    line.client.drop_before(line.topics.queries, 2)
    line.send("outcomes", [{"id": "q7", "y": "b"}])
    async with line.worker():
        await window_once(line, lambda found: found == {"q7": "b"})
