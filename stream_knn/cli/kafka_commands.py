"""The commands that talk to Kafka."""

import math
import os
import sys
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from stream_knn.cli.file_commands import ConfigPath, log_problems
from stream_knn.cli.logs import set_up_logging
from stream_knn.errors import UserError

if TYPE_CHECKING:
    from stream_knn.config import Config

Bootstrap = Annotated[
    str | None,
    Option(
        metavar="HOST:PORT",
        envvar="STREAM_KNN_BOOTSTRAP",
        help="The brokers, in place of the config's kafka.bootstrap.",
    ),
]


class LogFormat(StrEnum):
    text = "text"
    json = "json"


class Role(StrEnum):
    samples = "samples"
    queries = "queries"
    outcomes = "outcomes"


def demo(
    bootstrap: Annotated[
        str | None, Option(metavar="HOST:PORT", help="A broker, in place of the embedded one.")
    ] = None,
) -> None:
    """Score synthetic orders through a broker and the real worker."""
    from stream_knn.cli.demo import run_demo

    run_demo(bootstrap)


def run(
    config_path: ConfigPath,
    bootstrap: Bootstrap = None,
    state_dir: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            envvar="STREAM_KNN_STATE_DIR",
            help="Where snapshots are kept.  [default: ./NAME.state]",
        ),
    ] = None,
    http: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            envvar="STREAM_KNN_HTTP",
            help="Serve /healthz, /readyz and /metrics. A port alone means loopback.",
        ),
    ] = None,
    snapshot_every: Annotated[
        float, Option(metavar="SECONDS", min=0.01, help="The longest that a change goes unsaved.")
    ] = 60,
    cold_start: Annotated[
        bool,
        Option("--cold-start", help="With no snapshot, start from what the topics still hold."),
    ] = False,
    log_format: Annotated[LogFormat, Option(envvar="STREAM_KNN_LOG_FORMAT")] = LogFormat.text,
    verbose: Annotated[bool, Option("--verbose", help="Log the Kafka client's work too.")] = False,
) -> None:
    """Run the worker until SIGTERM or Ctrl-C."""
    from stream_knn.cli.process import parse_address, quit_on_signals, run_worker

    quit_on_signals()
    set_up_logging(as_json=log_format is LogFormat.json, verbose=verbose)
    if not math.isfinite(snapshot_every):
        raise UserError(f"--snapshot-every {snapshot_every}: give a number of seconds")
    config, address = _load(config_path, bootstrap), parse_address(http) if http else None

    from stream_knn.kafka.worker import Settings

    folder = state_dir or Path(f"{config.name}.state")
    run_worker(config, Settings(folder, snapshot_every, cold_start), address)


def topics(
    config_path: ConfigPath,
    bootstrap: Bootstrap = None,
    partitions: Annotated[
        int | None, Option(min=1, help="Of a new topic.  [default: as the existing ones, or 6]")
    ] = None,
    replication_factor: Annotated[
        int | None, Option(min=1, help="Of a new topic.  [default: 3, or every broker]")
    ] = None,
) -> None:
    """Create the missing topics, with retention enough to rebuild the model."""
    from stream_knn.kafka import connection
    from stream_knn.kafka.tools.topics import create_topics

    config = _load(config_path, bootstrap)
    found = connection.run(create_topics(config, partitions, replication_factor))
    width = max(len(topic.name) for topic in found)
    for name, is_new, count, keeps, needs in found:
        print(
            f"{name:<{width}}  {'created' if is_new else 'exists '}  partitions: {count}  "
            f"retention: {_spell_retention(keeps)}"
        )
        if keeps is not None and needs is not None and keeps < needs:
            print(
                f"note: to rebuild the model, {name} would need a retention of "
                f"{_spell_retention(needs)}; the snapshots may be the only copy, so back them up",
                file=sys.stderr,
            )


def send(
    config_path: ConfigPath,
    file: Annotated[Path, Argument(metavar="FILE", help="A table, as for replay.")],
    role: Annotated[Role, Option("--as", help="The topic to publish to.")],
    bootstrap: Bootstrap = None,
) -> None:
    """Publish a file's rows in the order of their event times."""
    from stream_knn.kafka import connection
    from stream_knn.kafka.tools.send import send_outbox, topic_for
    from stream_knn.records.files.outbox import Outbox

    config = _load(config_path, bootstrap)
    topic = topic_for(config, role.value)
    outbox = Outbox(config, file, role.value)
    log_problems(outbox.rejections.problems)
    sent = connection.run(send_outbox(config, role.value, outbox))
    print(f"sent {sent:,} {role.value} to {topic}")


def tail(
    config_path: ConfigPath,
    bootstrap: Bootstrap = None,
    alerts: Annotated[bool, Option("--alerts", help="Print the alerts instead.")] = False,
    new: Annotated[bool, Option("--new", help="Skip those made so far.")] = False,
    follow: Annotated[bool, Option(help="Wait for more at the end of the topic.")] = True,
) -> None:
    """Print predictions as JSON Lines, from the first, until Ctrl-C."""
    from stream_knn.cli.process import quit_on_signals
    from stream_knn.kafka import connection
    from stream_knn.kafka.tools.tail import copy_topic

    quit_on_signals()
    config = _load(config_path, bootstrap)
    if alerts and config.watch is None:
        raise UserError("--alerts: the config has no [watch] table, so it raises no alerts")
    topic = config.kafka.topics.alerts if alerts else config.kafka.topics.predictions
    try:
        connection.run(copy_topic(config, topic, sys.stdout.buffer, not new, follow))
    except BrokenPipeError:  # as after `| head`; Python would try to flush once more
        os._exit(0)


def _load(path: Path, bootstrap: str | None) -> Config:
    from stream_knn.config import load_config

    config = load_config(path)
    config.kafka.bootstrap = bootstrap or config.kafka.bootstrap
    return config


def _spell_retention(seconds: float | None) -> str:
    if seconds is None:
        return "the broker's default"
    return "unlimited" if math.isinf(seconds) else f"{seconds / 86400:.4g} days"


COMMANDS: list[Callable[..., None]] = [demo, run, topics, send, tail]
