"""A catalog as CSV, TSV or Parquet. The engine takes the table as it is, column by column."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ... import limits
from ...errors import quote
from ...tables import cells
from ...tables.delimited import Expected
from ...tables.names import normalized
from ...tables.table import Table, is_key
from ..entries.fields import CONTENT_FIELDS, TEXT_SYNONYMS, find_fields

log = logging.getLogger(__name__)

_MEANINGS = {"id": cells.ids, "token_ids": cells.token_ids, "tokens": cells.token_names}


def open_table(path: Path) -> Table:
    return Table.open(path, Expected(CONTENT_FIELDS, TEXT_SYNONYMS))


def read_entries(path: Path, needs_content: bool) -> Iterable[object]:
    entries: Iterable[object] = _typed(open_table(path), needs_content)
    pa.default_memory_pool().release_unused()  # Otherwise Arrow keeps the raw text's memory.
    return entries


def _typed(table: Table, needs_content: bool) -> pa.Table:
    """Returns an Arrow table with the standard field names and with typed cells."""
    fields = find_fields(
        table.names,
        lambda name: needs_content and is_key(table.columns[name]),
        needs_content,
        has_sure_names=not table.is_text,
    )
    for field, name in fields.items():
        if normalized(name) != field:
            log.info("%s: the column %s is read as %s", table.path, quote(name), field)
    table = _without_spare_tokens(table, fields)
    columns = {
        field: table.read(name, _MEANINGS[field]) if field in _MEANINGS else table.read(name)
        for field, name in fields.items()
    }
    return pa.table(columns | further_columns(table, fields.values()))


def further_columns(table: Table, taken: Collection[str]) -> dict[str, Any]:
    """Returns the columns that are not `taken` and can be attributes, with typed cells."""
    names = _within_limits(table, [name for name in table.names if name not in taken])
    return {normalized(name) if table.is_text else name: table.values(name) for name in names}


def _without_spare_tokens(table: Table, fields: dict[str, str]) -> Table:
    """Blanks `tokens` in rows that have text or token_ids: there it may be just a note or count."""
    columns = table.columns
    for other in {"text", "token_ids"} & fields.keys() if "tokens" in fields else ():
        name = fields["tokens"]
        tokens = pc.if_else(columns[fields[other]].is_null(), columns[name], None)
        columns = columns.set_column(table.names.index(name), name, tokens)
    return replace(table, columns=columns)


def _within_limits(table: Table, names: list[str]) -> list[str]:
    """Returns the attribute columns that fit a catalog's limits, so no one has to trim the file."""

    def leave_out(name: str, reason: str) -> None:
        log.warning("%s: the column %s is not read, since %s", table.path, quote(name), reason)
        kept.remove(name)

    kept = [name for name in names if table.columns[name].null_count < len(table.columns)]
    texts = (name for name in kept if cells.are_text(table.columns[name]))
    sizes = {name: pc.binary_length(table.columns[name]).fill_null(0).to_numpy() for name in texts}
    while np.max(totals := sum(sizes.values()), initial=0) > (most := limits.ATTRIBUTE_BYTES):
        row = int(np.argmax(totals))
        del sizes[widest := max(sizes, key=lambda name: sizes[name][row])]
        leave_out(widest, f"{table.place(row)} would have over {most} bytes of attributes")
    for name in kept[limits.ATTRIBUTES :]:
        leave_out(name, f"a catalog may have {limits.ATTRIBUTES} attributes")
    return kept
