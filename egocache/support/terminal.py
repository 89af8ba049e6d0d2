"""Text for people: tables, progress and remarks. The last two go to stderr, so that stdout holds results alone."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

log = logging.getLogger("egocache")

_LOG_INTERVAL_S = 20


class Described(Protocol):
    """A result that can put itself in words."""

    def describe(self) -> str: ...


@contextmanager
def progress(title: str, total: float, unit: str) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with each amount of work done. Shows the rate and the time left.

    A terminal gets a live bar; a log file gets a line now and then.
    """
    console = Console(stderr=True)
    live = console.is_terminal and total > 0 and log.isEnabledFor(logging.INFO)
    columns = TextColumn(title, markup=False), BarColumn(), TextColumn("{task.description}", markup=False)
    started_s = logged_s = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, logged_s
        done = min(done + amount, total)
        now_s = time.monotonic()
        if done <= 0:
            return
        rate = done / max(now_s - started_s, 1e-3)
        left = duration((total - done) / rate)
        text = f"{done:,.0f}/{total:,.0f} {unit}, {rate:,.1f}/s, {left} left"
        if live:
            bar.update(task, completed=done, description=text)
        elif now_s - logged_s >= _LOG_INTERVAL_S:
            logged_s = now_s
            log.info("%s: %s", title, text)

    with Progress(*columns, console=console, disable=not live, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield advance


def some(names: list[str], shown: int = 5) -> str:
    """`a, b, c and 7 more`."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}"


def duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """Aligned columns that fit the terminal. Cells are shown as they are, never as markup."""
    columns = Table(*header, box=None, pad_edge=False)
    for row in rows:
        columns.add_row(*map(str, row))
    console = Console(markup=False, emoji=False, highlight=False, color_system=None)
    if not console.is_terminal:
        console.width = 200
    with console.capture() as captured:
        console.print(columns)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
