"""One model on a broker: its config, its topics, and workers in this process or in their own."""

import asyncio
import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from contextlib import asynccontextmanager
from pathlib import Path

import msgpack

from stream_knn.config import load_config
from stream_knn.kafka.topology import Topology
from stream_knn.kafka.worker import Settings, Worker
from tests.brokers.apache import free_port
from tests.brokers.client import WAIT_SECONDS, wait_for
from tests.brokers.forking import Forked

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "stream_knn"]
# The first worker of a test run may have to compile.
PATIENCE_SECONDS = 3 * WAIT_SECONDS
# How often a worker looks for news. Shorter times change only how soon it notices.
QUICK_TIMERS = {
    "stream_knn.kafka.group.audit.ROUND_SECONDS": 0.2,
    "stream_knn.kafka.group.member.HEARTBEAT_MS": 50,
    "stream_knn.kafka.group.member.METADATA_MS": 500,
    "stream_knn.kafka.ops.monitor.STATS_SECONDS": 0.1,
    "stream_knn.kafka.worker.TICK_SECONDS": 0.1,
}
# How long the group waits for a worker that is killed or frozen.
SHORT_SESSION_MS = 2000
SHORT_SESSION = {"stream_knn.kafka.group.member.SESSION_MS": SHORT_SESSION_MS}


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{key}" = {as_toml(each)}' for key, each in value.items()) + "}"
    return json.dumps(value)


def environment(**variables):
    ours = {name: value for name, value in os.environ.items() if not name.startswith("STREAM_KNN")}
    return ours | {"PYTHONPATH": str(ROOT)} | variables


def command(*arguments, cwd=None, **variables):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=environment(**variables),
        timeout=PATIENCE_SECONDS,
    )


# Built once, since that loads every trusted certificate.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(port, path):
    """The status and text of a page; the status is None while nothing listens."""
    try:
        with _DIRECT.open(f"http://127.0.0.1:{port}{path}", timeout=10) as page:
            return page.status, page.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""


class Service:
    """`table` is a config. Its topics' names get a prefix, so that tests can share a broker."""

    def __init__(self, client, folder, table, partitions=1, create=True):
        self.client, self.name = client, f"test-{uuid.uuid4().hex[:8]}"
        self.folder = Path(folder, self.name)
        self.folder.mkdir()
        self.path, self.state = self.folder / "config.toml", self.folder / "state"
        kafka = table.get("kafka", {})
        topics = {role: f"{self.name}.{name}" for role, name in kafka.get("topics", {}).items()}
        kafka = {"bootstrap": client.address, **kafka, "topics": topics}
        self.table = {**table, "name": self.name, "kafka": kafka}
        self.configure()
        self.topics = self.config.kafka.topics
        self._readers, self._processes, self._workers = {}, [], []
        if create:
            client.create(Topology(self.config).topics, partitions)

    def configure(self, **sections):
        self.table |= sections
        self.path.write_text("".join(f"{k} = {as_toml(v)}\n" for k, v in self.table.items()))
        self.config = load_config(self.path)

    def send(self, role, records, **options):
        self.client.send(getattr(self.topics, role), records, **options)

    def read(self, role="predictions"):
        return self._reader(role).poll()

    def _reader(self, role):
        if role not in self._readers:
            decode = json.loads if self.config.kafka.format == "json" else msgpack.unpackb
            topic = getattr(self.topics, role)
            is_plain = role in ("predictions", "alerts") and self.config.kafka.format != "avro"
            self._readers[role] = self.client.reader(topic, decode if is_plain else None)
        return self._readers[role]

    def count(self, role="predictions"):
        return len(self.read(role).to_end().messages)

    @asynccontextmanager
    async def worker(self, state=None, **settings):
        """A worker in this event loop."""
        worker = Worker(self.config, Settings(state or self.state, **settings))
        task = asyncio.create_task(worker.run())
        self._workers.append(task)
        try:
            yield worker
        finally:
            self._workers.remove(task)
            worker.stop()
            await task

    async def until(self, condition):
        """Wait for a condition. A worker that ends meanwhile raises its error here."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (result := condition()):
            for task in filter(asyncio.Task.done, self._workers):
                task.result()
            assert time.monotonic() < deadline, "timed out"
            await asyncio.sleep(0.02)
        return result

    async def answers(self, ids):
        """The first reply for each id."""
        await self.until(lambda: self.read().first.keys() >= set(ids))
        return [self.read().first[id] for id in ids]

    def is_committed(self):
        """Whether the group has replied for all that the input topics hold."""
        for role in ("queries", "samples", "outcomes"):
            topic = getattr(self.topics, role)
            size = self._reader(role).size()
            if self.client.committed(self.name, topic, self.client.partitions(topic)) < size:
                return False
        return True

    async def ask(self, record, **options):
        id = uuid.uuid4().hex
        self.send("queries", [{**record, "id": id}], **options)
        return (await self.answers([id]))[0]

    def spawn(self, *options, state=None, **variables):
        """A worker in a process of its own, started as a user would start it."""
        return self._start(SpawnedWorker, options, state, variables)

    def fork(self, *options, state=None, constants=None):
        """The same, but forked, which is quicker."""
        return self._start(ForkedWorker, options, state, constants)

    def _start(self, kind, options, state, settings):
        log, port = self.folder / f"worker-{len(self._processes)}.log", free_port()
        arguments = ["run", self.path, "--state-dir", state or self.state, *options, "--http", port]
        self._processes.append(process := kind(arguments, log, settings))
        process.port, process.log_path = port, log
        return process

    def command(self, name, *arguments, status=0):
        """Run a command on this config in a forked process, and return what it printed."""
        log = self.folder / f"{name}.log"
        self._processes.append(process := Forked([name, self.path, *arguments], log))
        assert process.wait(PATIENCE_SECONDS) == status, log.read_text()
        return log.read_text()

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        for reader in self._readers.values():
            reader.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class WorkerProcess:
    """What tests ask of a worker's process, once `Service` has set its `port` and `log_path`."""

    @property
    def log(self):
        return self.log_path.read_text()

    def get(self, path):
        return fetch(self.port, path)

    def until(self, condition, seconds=PATIENCE_SECONDS):
        def checked():
            assert self.poll() is None, self.log
            return condition()

        return wait_for(checked, seconds)

    def wait_until_ready(self):
        self.until(lambda: self.get("/readyz")[0] == 200)
        return self

    def metric(self, name):
        """The sum of a metric over its labels."""
        lines = (line.rpartition(" ") for line in self.get("/metrics")[1].splitlines())
        return sum(float(value) for series, _, value in lines if series.split("{")[0] == name)

    def stop(self):
        self.terminate()
        assert self.wait(WAIT_SECONDS) == 0, self.log


class SpawnedWorker(WorkerProcess, subprocess.Popen):
    def __init__(self, arguments, log, variables):
        with log.open("w") as output:
            line = [*COMMAND, *map(str, arguments)]
            super().__init__(line, stderr=output, env=environment(**variables))


class ForkedWorker(WorkerProcess, Forked):
    pass
