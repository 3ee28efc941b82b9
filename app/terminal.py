"""Notes and progress for a terminal. Users' text is never read as markup."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

STDERR = Console(stderr=True)


def note(message: str) -> None:
    """Prints one line on standard error, above any progress bar."""
    STDERR.print(Text(printable(message)), soft_wrap=True)


def printable(text: str) -> str:
    """Returns the text as one line, with control characters escaped."""
    line = " ".join(text.split())
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)


def progress_bar() -> Progress:
    return Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=STDERR)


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
