"""A batch's responses as a table, with a row for each output or ranked entry."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pydantic_core import from_json

from .table_writer import write_table
from .terminal import showing_progress
from .wire.body import Json

_ON_EVERY_ROW = ("catalog_version", "unknown", "warning")
_ON_THE_FIRST_ROW = ("prompt_logprobs", "trace")


def write_answers(
    responses: Path, requests: Callable[[], Iterable[tuple[int, object]]], count: int, target: Path
) -> None:
    """`responses` has `count` lines of JSON. `requests` gives the line number and id of each."""

    def rows() -> Iterator[Json]:
        with responses.open("rb") as lines:
            for (number, id), line in zip(requests(), lines, strict=True):
                yield from ({"id": id, "line": number, **row} for row in _rows(from_json(line)))
                advance()

    with showing_progress("Writing, in two passes", 2 * count) as advance:
        write_table(rows, ["id", "line", "rank"], target)


def _rows(response: Json) -> Iterator[Json]:
    if "error" in response:
        yield {"error": response["error"]["message"]}
        return
    shared = {name: response[name] for name in _ON_EVERY_ROW if name in response}
    first = {name: response[name] for name in _ON_THE_FIRST_ROW if name in response}
    items, proven = response.get("results") or response.get("outputs", ()), response["proven"]
    if not items:  # Its warning says why.
        yield shared
    for rank, item in enumerate(items, 1):
        is_proven = None if proven is None else rank <= proven
        yield {"rank": rank, **item, "proven": is_proven, **shared, **(first if rank == 1 else {})}
