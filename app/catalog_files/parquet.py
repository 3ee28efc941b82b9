"""A catalog as Parquet. The engine reads the table as it is, column by column."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...engine.errors import LoadError
from .json_files import gather_attributes


def read_arrow_table(path: Path) -> Any:
    import pyarrow as pa  # Commands start faster without it.
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            return pq.ParquetFile(file).read()
    except (pa.ArrowException, OSError) as error:
        raise LoadError(f"Cannot read {path} as Parquet: {error}") from error


def read_parquet(path: Path) -> Iterator[tuple[str, object]]:
    rows = (row for batch in read_arrow_table(path).to_batches() for row in batch.to_pylist())
    for number, row in enumerate(rows):
        place = f"row {number} (from 0)"
        yield place, gather_attributes(path, place, row)
