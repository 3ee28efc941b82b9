"""Results as a pandas DataFrame. pandas is optional."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from importlib import import_module
from typing import Any

from ..errors import HornbeamError, InvalidRequest, quote
from ..results import Output, Ranked, RankResult, Result
from .columns import fields_of

_OPTIONAL = ("entries", "logprobs", "attributes")  # columns only where some row has a value


def to_dataframe(results: Result | RankResult | Iterable[Result | RankResult]) -> Any:
    """Returns a row for each output or ranked entry. `request` is the index of its result."""
    try:
        pandas = import_module("pandas")
    except ImportError as error:
        raise HornbeamError("to_dataframe needs pandas: pip install pandas") from error
    listed = results if isinstance(results, Iterable) else [results]
    rows = [{"request": at, **row} for at, result in enumerate(listed) for row in _rows(result)]
    frame = pandas.DataFrame(rows, columns=None if rows else ["request", "rank", "entry"])
    for name in {"entry", *_OPTIONAL}.intersection(frame):
        values = of_one_type([row.get(name) for row in rows])
        # Beside a gap, pandas would turn whole ids into floats.
        frame[name] = pandas.Series(values, dtype=object if None in values else None)
    unused = [name for name in _OPTIONAL if name in frame and frame[name].isna().all()]
    return frame.drop(columns=unused)


def of_one_type(values: list[Any]) -> list[Any]:
    """Makes a column fit for Parquet. Values of mixed types, such as 7 and "B07", become text."""
    import pyarrow as pa

    values = [None if value == {} else value for value in values]
    try:
        pa.array(values)
    except (pa.ArrowException, OverflowError):
        return [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
    return values


def _rows(result: object) -> Iterator[dict[str, Any]]:
    if not isinstance(result, Result | RankResult):
        raise InvalidRequest(f"to_dataframe takes results, or one, not {quote(result)}.", "results")
    items: Sequence[Output | Ranked] = (
        result.outputs if isinstance(result, Result) else result.results
    )
    for rank, item in enumerate(items, 1):
        proven = None if result.proven is None else rank <= result.proven
        row = {"rank": rank, "entry": item.entry, **fields_of(item), "proven": proven}
        row.pop("index", None)  # `frame.index` would hide it, and `rank` says the same.
        if isinstance(item, Output) and item.logprobs is not None:
            row["logprobs"] = list(map(asdict, item.logprobs))
        yield row
