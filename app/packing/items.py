"""Builds a recommender's catalog from the file of --ids."""

from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from ...engine.catalog.catalog import Catalog
from ...engine.catalog.codebooks import Codebooks
from ...engine.catalog.entries.dataframes import as_attributes
from ...engine.catalog.entries.rows import encode_ids
from ...engine.catalog.entries.table import EntryTable
from ...engine.catalog.store import Catalogs
from ...engine.errors import InvalidEntry, InvalidRequest, LoadError
from ...engine.recommender import ITEMS
from ...engine.tables.files import TABLE_SUFFIXES, error_at
from ...engine.tokenizer.vocabulary import Vocabulary
from .codebooks import CodeReader
from .id_files import CodeTable


@dataclass(frozen=True)
class Items:
    catalog: Catalog
    codebooks: list[list[int]]
    notes: list[str]


def build_items(
    path: Path,
    table: CodeTable | None,
    first_id: int | None,
    reader: CodeReader,
    vocabulary: Vocabulary,
) -> Items:
    """`table` has the file's codes, unless it is a catalog file."""
    catalogs = Catalogs(vocabulary, max_bytes=1 << 62)
    codebooks, notes = [], table.notes.copy() if table else []
    try:
        if table is None:
            catalogs.put(ITEMS, path)
        elif isinstance(table.codes, pa.Array):
            catalogs.put(ITEMS, _entries(table, "tokens", table.codes))
        else:
            try:
                reading = reader.read(table)
            except LoadError as error:
                raise LoadError(f"{path}: {error.message}") from error
            tokens, codebooks = reading.tokens, reading.codebooks
            lists = pa.FixedSizeListArray.from_arrays(tokens.ravel(), tokens.shape[1])
            catalogs.put(ITEMS, _entries(table, "token_ids", lists))
            notes.append(f"Each has {tokens.shape[1]} codes, and {reading.meaning}.")
        catalog = catalogs.get(ITEMS)
        shown = reader.codebooks_of(catalog)
        Codebooks(shown, vocabulary).check_items(catalog, "entries")  # Flags may contradict heads.
    except InvalidRequest as error:
        if table and isinstance(error, InvalidEntry):
            raise error_at(path, table.place(error.index), f"the item {error.reason}") from error
        raise LoadError(f"{path}: {error.message}") from error

    # Without ids, a history can name an entry of words by its text, but not one of tokens.
    if not catalog.entries.base.id_kinds.any() and (first_id is not None or not catalog.has_words):
        catalog = _numbered(path, catalog, first_id, vocabulary)
        notes.append(f"Their ids count from {first_id or 0}, which --first-id can change.")
    elif first_id is not None:
        raise LoadError(f"--first-id is for a file without ids, and {path} has its own.")
    if schema := catalog.entries.schema:
        notes.append(f"Their attributes are {', '.join(schema)}.")
    return Items(catalog, codebooks or shown, [f"{catalog.size:,} items.", *notes])


def _entries(table: CodeTable, field: str, lists: pa.Array) -> pa.Table:
    columns = {field: lists} | ({} if table.ids is None else {"id": table.ids})
    # They go in one column, so that none is taken for an item's text or id.
    if attributes := as_attributes(table.attributes).arrays:
        columns["attributes"] = pa.StructArray.from_arrays(attributes.values(), list(attributes))
    return pa.table(columns)


def _numbered(
    path: Path, catalog: Catalog, first_id: int | None, vocabulary: Vocabulary
) -> Catalog:
    # A table's ids may be under an unknown name, or in an index that was not read.
    if first_id is None and (catalog.entries.schema or path.suffix.lower() in TABLE_SUFFIXES):
        raise LoadError(
            f"{path} has no ids. Name their column id, or give --first-id to number the rows."
        )
    kinds, ids = encode_ids(range(first_id or 0, (first_id or 0) + catalog.size))
    rows = replace(catalog.entries.base, id_kinds=kinds, ids=ids)
    return Catalog(vocabulary, EntryTable.of(rows), catalog.tries, catalog.skipped)
