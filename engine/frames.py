"""Results as a pandas DataFrame. pandas is optional."""

from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from typing import Any

from .errors import HornbeamError, InvalidRequest, quote
from .results import Output, Ranked, RankResult, Result

_OPTIONAL = ("entries", "logprobs", "attributes")  # columns only where some row has a value


def to_dataframe(results: Result | RankResult | Iterable[Result | RankResult]) -> Any:
    """A row for each output or ranked entry. `request` is the index of its result."""
    try:
        pandas = import_module("pandas")
    except ImportError as error:
        raise HornbeamError("to_dataframe needs pandas: pip install pandas") from error
    listed = results if isinstance(results, Iterable) else [results]
    rows = [{"request": at, **row} for at, result in enumerate(listed) for row in _rows(result)]
    frame = pandas.DataFrame(rows, columns=None if rows else ["request", "rank", "entry"])
    if any(row["entry"] is None for row in rows):  # pandas would turn whole ids into floats.
        frame["entry"] = pandas.Series([row["entry"] for row in rows], dtype=object)
    unused = [name for name in _OPTIONAL if name in frame and frame[name].isna().all()]
    return frame.drop(columns=unused)


def _rows(result: object) -> Iterator[dict[str, Any]]:
    if not isinstance(result, Result | RankResult):
        raise InvalidRequest(f"to_dataframe takes results, or one, not {quote(result)}.", "results")
    items: Sequence[Output | Ranked] = (
        result.outputs if isinstance(result, Result) else result.results
    )
    for rank, item in enumerate(items, 1):
        proven = None if result.proven is None else rank <= result.proven
        row = {"rank": rank, "entry": item.entry, **vars(item), "proven": proven}
        row.pop("index", None)  # `frame.index` would hide it, and `rank` says the same.
        yield row
