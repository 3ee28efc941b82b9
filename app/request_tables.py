"""A table of prompts, for `batch` and `eval`: each row as the JSON of its request."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic_core import PydanticSerializationError, to_json

from ..engine.errors import InvalidRequest, LoadError, quote
from ..engine.plain import whole
from ..engine.tables import cells
from ..engine.tables.delimited import Expected
from ..engine.tables.files import error_at
from ..engine.tables.names import id_column, normalized, one_of
from ..engine.tables.table import Table, is_key
from .flags import ENTRY_LISTS, LIST_OF_PROMPTS, is_free_text, read_value
from .wire.generate import GenerateRequest
from .wire.rank import RankRequest

_FIELDS = GenerateRequest.model_fields | RankRequest.model_fields
_PROMPTS = ("prompt", "text")
PLACEHOLDER = re.compile(r"\{((?:[^\W\d][\w -]*)?)\}")  # Other braces, such as JSON's, are text.


def read_rows(path: Path, template: str | None, own: str) -> list[tuple[int, str]]:
    """Returns (line number, JSON) for each row. `own` is the command's field: id or expected."""
    parts = PLACEHOLDER.split("{}" if template is None else template)  # text, a name, text, …
    if len(parts) == 1:
        raise LoadError("--template needs {} or {column} where each row's text goes.")
    named = {normalized(name) for name in parts[1::2] if name}
    table = Table.open(path, Expected({*_PROMPTS, "messages", *named} | ({own} - {"id"})))
    try:
        columns = dict(_read_columns(table, parts, own))
    except InvalidRequest as error:
        raise LoadError(f"{path}: {error.message}") from error
    numbers = range(1, len(table.columns) + 1) if table.lines is None else table.lines.tolist()
    columns.setdefault("id", list(numbers))
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    try:
        texts = [to_json(row, inf_nan_mode="null").decode() for row in rows]
    except PydanticSerializationError as error:
        raise LoadError(f"{path} holds a value that no request can: {error}") from error
    return list(zip(numbers, texts, strict=True))


def _read_columns(table: Table, parts: list[str], own: str) -> Iterator[tuple[str, list[Any]]]:
    """Yields each request field with its value for every row.

    A column that is named after a field sets it, unless the template uses that column. Other
    columns set no field.
    """
    by_field = {normalized(name): name for name in table.names}
    is_bare = parts == ["", "", ""]
    sources = []
    if not (is_bare and "messages" in by_field):
        sources = [_source(table, placeholder) for placeholder in parts[1::2]]
        prompts = table.read(sources[0]).to_pylist() if is_bare else None
        yield "prompt", prompts or _fill(table, parts[::2], sources)
    if own == "id" and (name := id_column(table.names, lambda n: is_key(table.columns[n]))):
        yield "id", list(map(whole, table.read(name, cells.ids).to_pylist()))
    for field, name in by_field.items():
        if name in sources or field in ("id", "prompt"):
            continue
        if field in (*ENTRY_LISTS, own):
            yield field, _each(table, name, table.read(name, cells.id_lists), _whole_ids)
        elif field in _FIELDS and (field != "baseline" or _holds_lists(table, name)):
            yield field, _read_field(table, name, field)


def _holds_lists(table: Table, name: str) -> bool:
    """Tables often have a column "baseline" with another system's answers, which is no field."""
    values = table.read(name).drop_null()[:1].to_pylist()
    return any(isinstance(v, list) or re.match(LIST_OF_PROMPTS, str(v)) for v in values)


def _source(table: Table, placeholder: str) -> str:
    """Returns the name of the column that fills a placeholder."""
    if placeholder:
        name = one_of(table.names, [normalized(placeholder)], placeholder)
    else:
        is_alone = len(table.names) == 1 and not table.is_text  # A CSV file may have no header.
        name = table.names[0] if is_alone else one_of(table.names, _PROMPTS, "prompt")
    if name is None:
        wanted = quote(placeholder) if placeholder else "prompt or text"
        raise InvalidRequest(
            f"It has the columns {quote(table.names, 400)}, and none is {wanted}. Put {{column}} "
            "in --template for each that the prompt needs. A file without a header ends in .txt."
        )
    return name


def _fill(table: Table, texts: list[str], sources: list[str]) -> list[str | None]:
    """Fills the template with each row's cells, verbatim. A row of empty cells gets None."""
    prompts: list[str | None] = []
    for row in zip(*(_texts(table, name) for name in sources), strict=True):
        pieces = ((cell or "") + text for cell, text in zip(row, texts[1:], strict=True))
        prompts.append(texts[0] + "".join(pieces) if any(row) else None)
    return prompts


def _texts(table: Table, name: str) -> list[Any]:
    column = table.read(name)
    try:
        return list(column.cast(pa.large_string()).to_pylist())
    except pa.ArrowException as error:
        message = f"--template needs text, and the column {quote(name)} holds {column.type}."
        raise InvalidRequest(message) from error


def _read_field(table: Table, name: str, field: str) -> list[Any]:
    """Reads a field's column. Numbers and booleans keep their types; text is parsed like a flag."""

    def convert(value: Any) -> Any:
        return (
            read_value(field, _FIELDS[field], value)
            if isinstance(value, str)
            else _as_written(value)
        )

    is_text = field == "stop" or is_free_text(_FIELDS[field])
    return _each(table, name, table.read(name) if is_text else table.values(name), convert)


def _as_written(value: Any) -> Any:
    """Drops the null keys that Parquet adds to give every row's object the same keys."""
    if isinstance(value, dict):
        return {key: _as_written(item) for key, item in value.items() if item is not None}
    return list(map(_as_written, value)) if isinstance(value, list) else whole(value)


def _whole_ids(value: Any) -> Any:
    return list(map(whole, value)) if isinstance(value, list) else [whole(value)]


def _each(table: Table, name: str, column: Any, convert: Callable[[Any], Any]) -> list[Any]:
    found = []
    for row, value in enumerate(column.to_pylist()):
        try:
            found.append(None if value is None else convert(value))
        except InvalidRequest as error:
            problem = f"in the column {quote(name)}, {error.message}"
            raise error_at(table.path, table.place(row), problem) from error
    return found
