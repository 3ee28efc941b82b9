"""A catalog as a NumPy array: a row of token ids, or of token names, for each entry."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import LoadError

LONG_ID = 16  # tokens. More columns than this, and than rows, suggest a transposed array.


def open_npy(path: Path) -> Any:
    import numpy as np  # Commands start faster without it.

    try:
        # Unlike `np.load`, this has no way to unpickle.
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        message = f"{path} is not an array of integers as np.save writes it: {error}"
        raise LoadError(message) from error


def read_npy(path: Path) -> Iterator[tuple[str, object]]:
    if (array := open_npy(path)).ndim != 2:
        raise LoadError(f"{path} has the shape {array.shape}. Save it as [entries, tokens].")
    if array.shape[1] > max(len(array), LONG_ID):
        rows, columns = array.shape
        raise LoadError(
            f"{path} has the shape {array.shape}: {rows} entries of {columns} tokens, or {columns} "
            f"of {rows}? For {columns} entries, save its transpose; for {rows}, use JSON."
        )
    if array.dtype.kind not in "iuU":
        raise LoadError(f"{path} holds {array.dtype}, but token ids are integers.")
    for number, row in enumerate(array):
        yield f"row {number} (from 0)", row.tolist()
