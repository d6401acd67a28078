import importlib.util
import json
import signal
import socket
import subprocess
import sys

import pytest

from stream_knn.cli.logs import LOGGER_NAMES
from stream_knn.kafka.tools.embedded import embedded_broker
from tests.brokers.service import COMMAND, as_toml, command, environment
from tests.kafka.configs import JOINED, KEYED, LINE


@pytest.fixture
def offline(tmp_path):
    """Writes a config whose broker is a loopback port that is reserved and closed."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))

        def write(table):
            kafka = {
                "bootstrap": f"127.0.0.1:{reserved.getsockname()[1]}",
                **table.get("kafka", {}),
            }
            lines = (f"{k} = {as_toml(v)}\n" for k, v in (table | {"kafka": kafka}).items())
            (path := tmp_path / "line.toml").write_text("".join(lines))
            return path

        yield write


def test_help_imports_nothing_heavy():
    code = "import sys, stream_knn.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, env=environment())
    assert not {"numpy", "numba", "aiokafka", "rich", "pyarrow"} & set(loaded.split())


def test_each_module_that_keeps_an_earlier_logger_name_exists():
    assert [module for module in LOGGER_NAMES if not importlib.util.find_spec(module)] == []


SHARED = {"kafka": {"topics": {"queries": "events", "outcomes": "events"}}}


@pytest.mark.parametrize(
    ("table", "arguments", "status", "message"),
    [
        (LINE, ["topics"], 1, "connection refused"),
        (LINE, ["tail", "--bootstrap", "127.0.0.1:port"], 2, "write it as HOST:PORT"),
        (LINE, ["tail", "--alerts"], 2, "no [watch]"),
        (LINE, ["run", "--http", "nowhere"], 2, "--http nowhere"),
        (LINE, ["run", "--state-dir", "line.toml"], 2, "cannot keep state in line.toml"),
        (LINE, ["send", "file.csv", "--as", "outcomes"], 2, "kafka.topics.outcomes"),
        (LINE | SHARED, ["send", "file.csv", "--as", "queries"], 2, "more than one role"),
        (LINE | SHARED, ["run"], 2, "[when]"),
        (LINE | {"kafka": {"sasl": {"mechanism": "PLAIN"}}}, ["topics"], 2, "SASL_USERNAME"),
        (LINE | {"window": {"\\u001b[2J": 1}}, ["topics"], 2, "unknown key window.\\x1b[2J"),
    ],
)
def test_a_mistake_is_named_without_a_traceback(
    offline, tmp_path, table, arguments, status, message
):
    result = command(arguments[0], offline(table), *arguments[1:], cwd=tmp_path)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr and "Traceback" not in result.stderr


def test_topics_creates_what_is_missing_and_notes_short_retention(kafka, service):
    line = service(JOINED | {"window": {"max_age": "30d"}}, create=False)
    line.client.create([line.topics.queries], 2)

    result = command("topics", line.path)

    rows = {row.split()[0]: " ".join(row.split()[1:]) for row in result.stdout.splitlines()}
    assert rows[line.topics.queries] == "exists partitions: 2 retention: 7 days"
    assert rows[line.topics.outcomes] == "created partitions: 2 retention: 97 days"
    assert f"{line.topics.queries} would need a retention of 97 days" in result.stderr
    again = command("topics", line.path).stdout
    assert "created" not in again and again.count("97 days") == 2


def test_send_run_and_tail(service, tmp_path):
    shops, file = service(KEYED, partitions=3), tmp_path / "shops.csv"
    file.write_text(
        "id,shop,x,y,time,label_time\n"
        "late,a,1,,2024-01-03,\n"
        "first,a,2,yes,2024-01-01,2024-01-02\n"
        "other,b,3,no,2024-01-01,2024-01-02\n"
    )
    assert "sent 2 outcomes" in command("send", shops.path, file, "--as", "outcomes").stdout
    assert "sent 3 queries" in command("send", shops.path, file, "--as", "queries").stdout

    worker = shops.spawn().wait_until_ready()
    worker.send_signal(signal.SIGINT)
    assert worker.wait() == 0 and "Traceback" not in worker.log

    line = [*COMMAND, "tail", shops.path]
    with subprocess.Popen(line, stdout=subprocess.PIPE, env=environment()) as tail:
        answers = [json.loads(tail.stdout.readline()) for _ in range(3)]
        tail.send_signal(signal.SIGINT)
    assert tail.returncode == 0
    neighbors = {answer["id"]: answer["neighbors"]["ids"] for answer in answers}
    assert neighbors == {"first": [], "other": [], "late": ["first"]}


def test_topics_names_a_broker_without_admin_calls(offline):
    with embedded_broker() as address:
        result = command("topics", offline(LINE), "--bootstrap", address)
    assert result.returncode == 1 and "takes no admin calls" in result.stderr
