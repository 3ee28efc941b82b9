"""Notes and progress for a terminal. Users' text is never read as markup."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

STDERR = Console(stderr=True)
_PROGRESS_SECONDS = 10


def note(message: str) -> None:
    """Prints one line on standard error, above any progress bar."""
    STDERR.print(Text(printable(message)), soft_wrap=True)


def printable(text: str) -> str:
    """Returns the text as one line, with control characters escaped."""
    line = " ".join(text.split())
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)


@contextmanager
def showing_progress(what: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each piece of work. A log gets lines in place of a bar."""
    reported = time.monotonic()

    def advance() -> None:
        nonlocal done, reported
        bar.update(task, completed=(done := done + 1))
        if not STDERR.is_terminal and time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            note(f"{what}: {done:,} of {total:,}")

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=STDERR) as bar:
        task = bar.add_task(escape(printable(what)), total=total, completed=done)
        yield advance


@contextmanager
def showing_log(log: logging.Logger) -> Iterator[None]:
    """Prints this logger's messages as notes. On a terminal, debug messages replace each other
    beside a spinner.
    """
    status, level = STDERR.status(""), log.level

    def show(record: logging.LogRecord) -> bool:
        if record.levelno > logging.DEBUG:
            note(record.getMessage())
        else:
            status.update(Text(record.getMessage()))
            status.start()
        return False  # No handler sees it.

    log.addFilter(show)
    log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        status.stop()
        log.removeFilter(show)
        log.setLevel(level)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
