"""A table of prompts, for `batch` and `eval`: each row as the JSON of its request."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic_core import to_json

from ..engine.errors import InvalidRequest, LoadError, quote
from ..engine.plain import whole
from ..engine.tables import cells
from ..engine.tables.delimited import SEPARATORS, Expected, read_header
from ..engine.tables.files import error_at
from ..engine.tables.names import ITEM_SYNONYMS, id_column, normalized, one_of
from ..engine.tables.table import Table, is_key
from .defaults import FIELDS, Defaults
from .flags import ENTRY_LISTS, LIST_OF_PROMPTS, is_free_text, read_value
from .interactions import USERS, has_interactions

_PROMPTS, _OTHER_PROMPTS = ("prompt", "text"), ("messages", "history")
PLACEHOLDER = re.compile(r"\{((?:[^\W\d][\w -]*)?)\}")  # Other braces, such as JSON's, are text.


def open_table(path: Path, template: str | None, own: str) -> Table:
    """`own` is the command's field: id or expected."""
    if not (placeholders := PLACEHOLDER.findall("{}" if template is None else template)):
        raise LoadError("--template needs {} or {column} where each row's text goes.")
    named = set(map(normalized, filter(None, placeholders))) | ({own} - {"id"})
    names = {*_PROMPTS, *_OTHER_PROMPTS, *named}
    header = read_header(path, Expected(names)) if path.suffix.lower() in SEPARATORS else names
    if names.isdisjoint(map(normalized, header)):  # Among prompts, "user" is only a word.
        names = {*USERS, *ITEM_SYNONYMS}
    return Table.open(path, Expected(names))


def holds_requests(table: Table, defaults: Defaults) -> bool:
    """False if its rows are interactions."""
    prompts = {*_sure_prompts(defaults), *_OTHER_PROMPTS}
    has_prompts = defaults.template is not None or prompts & set(map(normalized, table.names))
    return bool(has_prompts) or not has_interactions(table)


def read_rows(table: Table, defaults: Defaults, own: str) -> Iterator[tuple[int, str]]:
    """Yields (line number, JSON) for each row."""
    template = defaults.template
    parts = PLACEHOLDER.split("{}" if template is None else template)  # text, a name, text, …
    try:
        columns = dict(_read_columns(table, parts, own, defaults))
    except InvalidRequest as error:
        raise LoadError(f"{table.path}: {error.message}") from error
    numbers = list(map(int, table.numbers))
    columns.setdefault("id", numbers)
    for number, *row in zip(numbers, *columns.values(), strict=True):
        yield number, to_json(dict(zip(columns, row, strict=True)), inf_nan_mode="null").decode()


def _sure_prompts(defaults: Defaults) -> tuple[str, ...]:
    """To a recommender, a `text` beside items is only a review."""
    return ("prompt",) if defaults.recommends else _PROMPTS


def _read_columns(
    table: Table, parts: list[str], own: str, defaults: Defaults
) -> Iterator[tuple[str, list[Any]]]:
    """Yields each request field with its value for every row.

    A column that is named after a field sets it, unless the template uses that column. Other
    columns set no field.
    """
    by_field = {normalized(name): name for name in table.names}
    is_bare = parts == ["", "", ""]
    sources = []
    has_history = "history" in by_field and by_field.keys().isdisjoint(_sure_prompts(defaults))
    if not (is_bare and ("messages" in by_field or has_history)):
        sources = [_source(table, placeholder) for placeholder in parts[1::2]]
        prompts = table.read(sources[0]).to_pylist() if is_bare else None
        yield "prompt", prompts or _fill(table, parts[::2], sources)
    if name := _id_column(table, has_history, may_guess=own == "id"):
        yield "id", list(map(whole, table.read(name, cells.ids).to_pylist()))
    for field, name in by_field.items():
        # Beside a prompt, a column such as a chat's history is no field.
        if name in sources or field in ("id", "prompt") or (sources and field == "history"):
            continue
        if field in (*ENTRY_LISTS, own):
            yield field, _each(table, name, table.read(name, cells.id_lists), _whole_ids)
        elif field in FIELDS and (field != "baseline" or _holds_lists(table, name)):
            yield field, _read_field(table, name, field)


def _id_column(table: Table, has_history: bool, may_guess: bool) -> str | None:
    name = one_of(table.names, ["id"], "id")
    if not name and has_history:
        name = one_of(table.names, USERS, "id")
    if not name and may_guess:
        name = id_column(table.names, lambda other: is_key(table.columns[other]))
    return name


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
            "in --template for each that the prompt needs. Interactions need the columns user and "
            "item, and a file without a header ends in .txt."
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
            read_value(field, FIELDS[field], value)
            if isinstance(value, str)
            else _as_written(value)
        )

    is_text = field == "stop" or is_free_text(FIELDS[field])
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
