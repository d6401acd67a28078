"""A backtest on the terminal. Users' text goes in as `Text`, so it is never read as markup."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Final

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from stream_knn.backtest import replay
from stream_knn.backtest.report import text
from stream_knn.backtest.report.item_text import (
    TitledTable,
    disruption_table,
    item_tables,
    item_verdicts,
)
from stream_knn.backtest.summary import BacktestSummary
from stream_knn.cli.logs import printable

_VALUES_ON_TERMINAL: Final = 8
_COLUMN_GAP: Final = 3


@contextmanager
def progress_bar() -> Iterator[replay.Progress]:
    console = Console(stderr=True)
    columns = (
        "{task.description}",
        BarColumn(),
        TextColumn("{task.completed:,}"),
        TimeElapsedColumn(),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Reading", total=None)
        yield lambda stage, done, total: bar.update(
            task, description=stage, completed=done, total=total
        )


def print_summary(summary: BacktestSummary) -> None:
    console = Console(highlight=False)

    def say(lines: Iterable[str], style: str = "") -> None:
        for line in lines:
            console.print(Text(printable(line), style), soft_wrap=not console.is_terminal)

    def draw(table: text.TextTable) -> None:
        console.print(_table(table, console.width))

    def show(part: TitledTable) -> None:
        say(["", part.title], "bold")
        say([part.note])
        draw(part.table)

    say(text.overview(summary))
    for name, target in summary.targets.items():
        say(["", f"{name}: {text.verdict(target)}", *item_verdicts(target)], "bold")
        if target.scored:
            draw(text.score_table(target))
            say(text.details(target))
        for part in item_tables(target):
            show(part)
    if disruptions := disruption_table(summary, _VALUES_ON_TERMINAL):
        show(disruptions)
    for feature in summary.categories:
        say([""])
        draw(text.category_table(summary, feature, _VALUES_ON_TERMINAL))
    for notice in summary.notices:
        say(["", f"Note: {notice}"], "yellow")


def _table(content: text.TextTable, width: int) -> Table:
    """If it is too wide, its headings are broken into words before any of its cells is."""
    columns = zip(content.head, *content.rows, strict=True)
    is_wide = sum(max(map(len, cells)) + _COLUMN_GAP for cells in columns) > width
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=is_wide)
    for position, title in enumerate(map(printable, content.head)):
        heading = title.replace(" ", "\n") if is_wide and position else title
        table.add_column(Text(heading), justify="right" if position else "left")
    for row in content.rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table
