"""The commands that work on files: `init`, `replay` and `condense`."""

import logging
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_knn.errors import UserError

if TYPE_CHECKING:
    from stream_knn.config import Config
    from stream_knn.prediction import Predictions

log = logging.getLogger(__name__)

INTERRUPTED = 130

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="The model's TOML file.")]
DataPath = Annotated[
    Path,
    typer.Argument(
        metavar="FILE", help="CSV, TSV, JSON Lines, Parquet or MessagePack; may be .gz."
    ),
]


def init(
    file: DataPath,
    target: Annotated[
        list[str], typer.Option(metavar="NAME", help="The column to predict. May be repeated.")
    ],
) -> None:
    """Print a working config for a file."""
    from stream_knn.infer_config.propose import propose

    sys.stdout.buffer.write(propose(file, target).encode())


def replay(
    config: ConfigPath,
    file: DataPath,
    predictions: Annotated[
        Path | None, typer.Option(metavar="OUT.jsonl", help="Write every prediction.")
    ] = None,
    alerts: Annotated[
        Path | None,
        typer.Option(metavar="OUT.jsonl", help="Write the alerts of a config with a watch table."),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="OUT.html", help="Write a page with charts.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    save_state: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the model, for `run` to start from.")
    ] = None,
) -> None:
    """Backtest a file with the worker's own engine, beside baselines."""
    import msgspec

    from stream_knn.backtest.replay import replay as run_backtest
    from stream_knn.backtest.report.html import render
    from stream_knn.cli.backtest_output import print_summary, progress_bar
    from stream_knn.config import load_config
    from stream_knn.state.directory import check_seedable, save_seed

    settings = load_config(config)
    if alerts is not None and settings.watch is None:
        needs = "" if settings.deadlines else ', and a target of kind = "deadline"'
        raise UserError(f"--alerts: {config} raises no alerts; add a [watch] table{needs}")
    _check_outputs([config, file], [predictions, alerts, report])
    if save_state is not None:
        check_seedable(save_state)
    _load_kernels(settings)
    with _writer(predictions, alerts) as write, progress_bar() as progress:
        backtest = run_backtest(settings, file, on_predictions=write, on_progress=progress)
    log_problems(backtest.summary.problems)
    if save_state is not None:
        save_seed(save_state, backtest.engine.state())
    if report is not None:
        report.write_text(render(backtest), "utf-8")
    if json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(backtest.summary)) + b"\n")
    else:
        print_summary(backtest.summary)


def condense(
    config: ConfigPath,
    file: DataPath,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="Its suffix names the format.")],
) -> None:
    """Write a smaller sample file, without samples that mislead or add nothing."""
    from stream_knn.condense.sample_file import condense_file
    from stream_knn.config import load_config

    settings = load_config(config)
    _check_outputs([config, file], [out])
    _load_kernels(settings)
    result = condense_file(settings, file, out)
    log_problems(result.problems)
    print(f"Kept {result.kept:,} of {result.samples:,} samples.")


def log_problems(problems: Iterable[object]) -> None:
    for problem in problems:
        log.warning("rejected %s", problem)


def _load_kernels(config: Config) -> None:
    from stream_knn.warm_up import COMPILING, warm_up

    # The compiler would swallow a KeyboardInterrupt, and then fail. There is nothing to save yet.
    before = signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    try:
        warm_up(lambda: log.info(COMPILING), config)
    finally:
        signal.signal(signal.SIGINT, before)


def _check_outputs(inputs: list[Path], outputs: list[Path | None]) -> None:
    """Refuse now what would otherwise destroy an input, or fail only after the work is done."""
    taken = {path.resolve() for path in inputs}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise UserError(f"{path} is named twice, and would be overwritten; choose another name")
        if path.is_dir() or not path.parent.is_dir():
            raise UserError(f"{path}: name a file in a folder that exists")
        taken.add(path.resolve())


@contextmanager
def _writer(
    predictions: Path | None, alerts: Path | None
) -> Iterator[Callable[[Predictions], None]]:
    import msgspec

    encode = msgspec.json.Encoder().encode_lines
    with ExitStack() as stack:
        # Opened only once the replay is under way, so that a bad input destroys nothing.
        file = cache(lambda path: stack.enter_context(path.open("wb")))

        def write(part: Predictions) -> None:
            if predictions is not None:
                file(predictions).write(encode(part.to_list()))
            if alerts is not None:
                file(alerts).write(encode(part.alerts.to_list()))

        yield write
