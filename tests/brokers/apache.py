"""One Apache Kafka node on loopback, from the jars that `pom.xml` names."""

import hashlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

POM = Path(__file__).with_name("pom.xml")
CLUSTER_ID = "c3RyZWFtLWtubi10ZXN0cw"
START_SECONDS = 90
# The quick compiler alone starts sooner, and leaves more of two cores to the worker.
QUICK_JVM = ("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")


class KafkaUnavailable(Exception):
    """This machine cannot fetch or run Apache Kafka."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fetch_jars():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stream_knn_tests"
    jars = cache / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:12]}"
    if not shutil.which("java"):
        raise KafkaUnavailable("Apache Kafka needs Java 17, which is not installed")
    if jars.exists():
        return jars
    if not shutil.which("mvn"):
        raise KafkaUnavailable("fetching Apache Kafka needs Maven, which is not installed")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        pom, fetched = shutil.copy(POM, scratch), Path(scratch, "jars")
        goal = ["dependency:copy-dependencies", f"-DoutputDirectory={fetched}"]
        maven = subprocess.run(
            ["mvn", "-B", "-q", "-f", pom, *goal], capture_output=True, text=True
        )
        if maven.returncode:
            raise KafkaUnavailable(f"Maven could not fetch Apache Kafka: {maven.stdout[-500:]}")
        if not jars.exists():
            fetched.rename(jars)
    return jars


def java(main, *arguments, jvm=QUICK_JVM):
    """The command that runs one of Kafka's classes."""
    return ["java", *jvm, "-cp", f"{fetch_jars()}/*", main, *map(str, arguments)]


class ApacheKafka:
    """`listeners` maps extra listeners' names to their protocols; their ports are in `ports`.

    With `beside`, it is a second broker in that node's cluster.
    """

    def __init__(
        self, folder, settings=None, listeners=None, format_with=(), jvm=QUICK_JVM, beside=None
    ):
        self._folder, self._jvm, self._process = Path(folder), jvm, None
        protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        self.ports = {name: free_port() for name in protocols}
        self.address = f"127.0.0.1:{self.ports['PLAINTEXT']}"
        if beside:
            del self.ports["CONTROLLER"]
        urls = ",".join(f"{name}://127.0.0.1:{port}" for name, port in self.ports.items())
        properties = {
            "process.roles": "broker" if beside else "broker,controller",
            "node.id": 2 if beside else 1,
            "listeners": urls,
            "advertised.listeners": urls,
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"1@127.0.0.1:{(beside or self).ports['CONTROLLER']}",
            "log.dirs": self._folder / "data",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "log.cleaner.dedupe.buffer.size": 1 << 22,
            "log.cleaner.backoff.ms": 200,
            # A killed node may register again only when its old session has ended.
            "broker.session.timeout.ms": 2000,
            "broker.heartbeat.interval.ms": 200,
            **(settings or {}),
        }
        self._properties = self._folder / "server.properties"
        self._properties.write_text("".join(f"{k}={v}\n" for k, v in properties.items()))
        arguments = ["format", "-t", CLUSTER_ID, "-c", self._properties, *format_with]
        formatting = subprocess.run(
            java("kafka.tools.StorageTool", *arguments), capture_output=True
        )
        if formatting.returncode:
            raise KafkaUnavailable(f"Apache Kafka does not run here: {formatting.stderr[-500:]}")

    def start(self):
        log = self._folder / "kafka.log"
        with log.open("w") as output:
            command = java("kafka.Kafka", self._properties, jvm=self._jvm)
            self._process = subprocess.Popen(command, stdout=output, stderr=output)
        deadline = time.monotonic() + START_SECONDS
        while "Kafka Server started" not in log.read_text():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"Apache Kafka did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.1)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def signal(self, number):
        self._process.send_signal(number)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
