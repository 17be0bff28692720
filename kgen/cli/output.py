"""Results go to stdout, and progress, notes and errors to stderr. No text is ever read as markup."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from kgen import cache
from kgen.problems.files import one_line, write_text
from kgen.report.tables import table_text
from kgen.report.wording import duration
from kgen.tuner.jobs import OnProgress, Progress


class UsageError(Exception):
    """Flags that do not go together."""


def say(text: str) -> None:
    print(one_line(text))


def note(text: str) -> None:
    print(one_line(text), file=sys.stderr)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun.replace('binary', 'binarie')}s"


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]], numbers: Sequence[str] = ()) -> None:
    """Fits the terminal. Piped, each row is one line."""
    print(table_text(columns, rows, numbers, shutil.get_terminal_size().columns if sys.stdout.isatty() else None))


def print_code(text: str, language: str) -> None:
    if not sys.stdout.isatty():
        sys.stdout.write(text)
        return
    from rich.console import Console
    from rich.syntax import Syntax

    Console().print(Syntax(text, language, theme="ansi_dark", word_wrap=True))


def check_output(file: Path, source: Path | None = None) -> None:
    """Refuses a place that cannot or must not be written, before any long work."""
    kept = {"the input": source}
    with suppress(cache.CacheError):  # there is no folder for a cache, so none can be overwritten
        kept["the cache"] = cache.path()
    for what, path in kept.items():
        if path and os.path.realpath(file) == os.path.realpath(path):
            raise UsageError(f"{file} is {what} itself; write to another file")
    if os.path.isdir(file):
        raise UsageError(f"{file} is a directory")
    if not os.path.isdir(file.parent):
        raise UsageError(f"{file}: there is no folder {file.parent}")


def write_output(file: Path, text: str) -> None:
    check_output(file)
    write_text(file, text)


@contextmanager
def progress_bar() -> Iterator[OnProgress]:
    """Draws only on a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
    from rich.progress import Progress as Bar
    from rich.table import Column

    text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    columns = (BarColumn(24), TaskProgressColumn(), TimeElapsedColumn(), text)
    console = Console(stderr=True)
    with Bar(*columns, console=console, transient=True, expand=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=1)
        yield lambda now: bar.update(task, completed=now.fraction, description=_describe(now))


def _describe(now: Progress) -> str:
    parts = [
        now.jobs > 1 and f"{now.finished} of {now.jobs} done",
        now.trials and plural(now.trials, "trial"),
        now.best_us and f"best {duration(now.best_us)}",
        now.entry,
    ]
    return one_line(", ".join(str(part) for part in parts if part))
