"""A catalog as CSV or TSV, which may have a title, and may be several files joined."""

import csv
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

from ...engine.catalog.schema import is_attribute_name
from ...engine.errors import InvalidRequest, LoadError, quote
from ..files import error_at, read_lines
from .attribute_cells import AttributeColumns
from .cells import token_ids, token_names

log = logging.getLogger(__name__)

Lines = Iterator[tuple[int, str]]  # each after its number

_SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|"}
_CONTENTS = {"text", "token_ids", "tokens"}
_TITLE_LINES = 10
_COLUMNS = {"id", *_CONTENTS}
_MAY_BE_HEADER = re.compile("text|token", re.IGNORECASE)
_JOINED_MID_LINE = re.compile(r'\ufeff"?(id|text|tokens|token.ids)"?$', re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    separator: str
    cells: list[str]
    names: list[str]  # the cells, spelled as `_COLUMNS` are

    @cached_property
    def attributes(self) -> list[tuple[int, str]]:
        """The further columns, each after its index. Of two with one name, the first counts."""
        first = {name: at for at, name in reversed(list(enumerate(self.names)))}
        further = (name for name in first if name not in _COLUMNS and is_attribute_name(name))
        return sorted((first[name], name) for name in further)


def read_table(path: Path) -> Iterator[tuple[str, object]]:
    """An attribute's kind depends on all its cells, so from the first on the file is read twice."""
    notes: dict[str, str] = {}  # each doubt, and the first place that raised it
    columns: AttributeColumns | None = None
    for place, entry, cells in _read_rows(path, notes):
        if cells and not columns:
            columns = AttributeColumns((at, row) for at, _, row in _read_rows(path, {}))
            notes |= columns.notes
        if columns and (attributes := columns.read(cells)):
            entry["attributes"] = attributes
        yield place, next(iter(entry.values())) if len(entry) == 1 else entry
    for note, place in notes.items():
        log.warning("%s, %s: %s", path, place, note)


def _read_rows(
    path: Path, notes: dict[str, str]
) -> Iterator[tuple[str, dict[str, object], dict[str, str]]]:
    """Each row's place, its id and content, and its further cells that are not empty."""
    separators = _SEPARATORS[path.suffix.lower()]
    lines = _without_title(enumerate(read_lines(path), 1), separators)
    header: _Header | None = None
    has_entries = False
    for number, line in lines:
        place = f"line {number}"
        try:
            found = _as_header(line, separators)
            if found and (header is None or _replaces(found, header, has_entries)):
                _check_header(found, header if has_entries else None)
                header, header_place, is_new = found, place, True
            elif header and any(cells := _read_row(line, lines, header.separator)):
                entry = _as_entry(header, cells)
                if is_new and (note := _columns_not_read(header)):
                    notes.setdefault(note, header_place)
                if found and "id" not in entry and _name(str(entry.get("text"))) in _CONTENTS:
                    notes.setdefault("this row may be a header, but was read as an entry", place)
                has_entries, is_new = True, False
                further = header.attributes
                yield place, entry, {n: cells[at] for at, n in further if any(cells[at : at + 1])}
        except csv.Error as error:
            advice = 'put a cell that begins with " in quotes, and double each " in it'
            raise error_at(path, place, f"{error}; {advice}") from error
        except (ValueError, SyntaxError, InvalidRequest) as error:
            raise error_at(path, place, str(error)) from error
    if header is None:
        raise LoadError(f"{path} has no header row with a text, token_ids or tokens column.")


def _without_title(lines: Lines, separators: str) -> Lines:
    """A title such as "Tokens" would pass for the header, unless one with text follows it."""
    head = list(islice(lines, _TITLE_LINES))
    for at, (_, line) in enumerate(head):
        if header := _as_header(line, separators):
            if _has_other_contents(header):
                return chain(head[at:], lines)
            if "id" in header.names:
                break
    return chain(head, lines)


def _read_row(line: str, rest: Lines, separator: str) -> list[str]:
    """The row that begins with `line`. A quoted cell may take more lines from `rest`."""
    lines = chain([line], (text for _, text in rest))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    return [cell.strip() for cell in next(reader)]


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower())


def _as_header(line: str, separators: str) -> _Header | None:
    """This line as a header, if it names a column of entries."""
    if _MAY_BE_HEADER.search(line) and len(line) < csv.field_size_limit():
        for separator in separators:
            [row] = csv.reader([line], delimiter=separator, skipinitialspace=True)
            cells = [cell.strip() for cell in row]
            if _CONTENTS.intersection(names := [_name(cell) for cell in cells]):
                return _Header(separator, cells, names)
    return None


def _replaces(found: _Header, header: _Header, has_entries: bool) -> bool:
    """Whether a later line is a header too, and not a row that holds a word such as "text"."""
    old, new = set(header.names) - {""}, set(found.names) - {""}
    if len(new) < 2:
        return False
    if new == old or {"id"} < new <= _COLUMNS or found.names[0] == header.names[0] == "id":
        return True  # Another file was joined on.
    # A title such as "Cities, text" has no column of ids, and comes before any entry.
    names_ids = any(name == "id" or name.endswith("_id") for name in new)
    return names_ids and not has_entries and "id" not in old


def _check_header(header: _Header, earlier: _Header | None) -> None:
    if earlier and ("id" in earlier.names) != ("id" in header.names):
        raise ValueError("this is a second header, and only one of the two has an id column")
    read = _COLUMNS - {"tokens"} if _has_other_contents(header) else _COLUMNS
    if twice := sorted(name for name in read if header.names.count(name) > 1):
        raise ValueError(f"there are two {twice[0]} columns")


def _has_other_contents(header: _Header) -> bool:
    """Beside text or token_ids, a tokens column may be only a note, such as their number."""
    return "text" in header.names or "token_ids" in header.names


def _columns_not_read(header: _Header) -> str | None:
    notes = []
    others = [c or "(unnamed)" for c in header.cells if _name(c) not in _COLUMNS]
    if others and "id" not in header.names:
        listed = ", ".join(map(quote, others))
        notes.append(f"no column is named id, so entries have no ids. Not read as ids: {listed}")
    read = {at for at, _ in header.attributes}
    pairs = enumerate(zip(header.cells, header.names, strict=True))
    if unfit := [
        cell for at, (cell, name) in pairs if name and not (at in read or name in _COLUMNS)
    ]:
        listed = ", ".join(map(quote, unfit))
        notes.append(f"not read, as the name is taken or no attribute may have it: {listed}")
    if "tokens" in header.names and _has_other_contents(header):
        notes.append("the tokens column is read only in rows without text or token_ids")
    return "; ".join(notes) or None


def _as_entry(header: _Header, cells: list[str]) -> dict[str, object]:
    if any(map(_JOINED_MID_LINE.search, cells)):
        raise ValueError("another file's header begins in mid-line; put a line break before it")
    if [cell for cell in cells if cell] == [cell for cell in header.cells if cell]:
        raise ValueError(
            "the header is repeated; delete this line or, if it is an entry, "
            "write the header in another letter case"
        )
    if any(cells[len(header.names) :]):
        raise ValueError("more cells than the header has; quote a cell that holds the separator")
    row = dict(zip(header.names, cells, strict=False))
    field, value = _content(row)
    if "id" not in header.names:
        return {field: value}
    if not row.get("id"):
        raise ValueError("the id is empty")
    return {"id": row["id"], field: value}


def _content(row: dict[str, str]) -> tuple[str, object]:
    text, ids, names = row.get("text"), row.get("token_ids"), row.get("tokens")
    if text and ids:
        raise ValueError("a row takes either text or token_ids, not both")
    if text:
        return "text", text
    if ids:
        return "token_ids", token_ids(ids)
    if names:
        return "tokens", token_names(names)
    raise ValueError("a row needs text, token_ids or tokens")
