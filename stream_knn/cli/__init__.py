"""The `stream-knn` command. Heavy imports stay inside the commands, so that help is instant."""

import atexit
import gc
import logging
import sys
from typing import Any, Final, NoReturn

import typer

from stream_knn.cli import file_commands, kafka_commands
from stream_knn.cli.logs import logs_are_json, printable, set_up_logging
from stream_knn.errors import UserError

# Modules, rows and messages are many and make few cycles, so collecting often only rescans them.
GC_THRESHOLD: Final = 200_000

app = typer.Typer(
    help="Streaming nearest-neighbor predictions for Kafka pipelines.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
commands: list[Any] = [
    *kafka_commands.COMMANDS,
    file_commands.init,
    file_commands.replay,
    file_commands.condense,
]
for command in commands:
    app.command()(command)


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # The last collections would take a quarter of a short run.
    set_up_logging()
    try:
        app(prog_name="stream-knn")
    except UserError as error:
        _fail(error, 2)
    except OSError as error:  # the disk, the network or the broker: a cause, not a bug
        _fail(error, 1)


def _fail(error: Exception, status: int) -> NoReturn:
    if logs_are_json():
        logging.getLogger(__name__).error("%s", error)
    else:
        print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
    sys.exit(status)
