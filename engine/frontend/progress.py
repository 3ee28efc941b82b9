"""A progress bar for the blocking calls. It is tqdm's, so that it nests under a trainer's own."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def showing_progress(what: str, total: int) -> Iterator[Callable[[], object]]:
    """Yields a function to call after each request. Only a terminal gets a bar, and not to keep."""
    if not (sys.stderr and sys.stderr.isatty()):  # Even a disabled bar would start a thread.
        yield lambda: None
        return
    from tqdm import tqdm

    with tqdm(desc=what, total=total, unit=" prompts", leave=False) as bar:
        yield bar.update
