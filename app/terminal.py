"""Notes and progress for a terminal. Users' text is never read as markup."""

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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
