"""Finds entries by the words in them, for a person who is looking for an item."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...arrays import Bools, Ints
from .forms import TOKEN_IDS
from .ragged import Ragged
from .rows import Rows
from .table import EntryTable


def with_words(table: EntryTable, entries: Ints, words: list[str]) -> Ints:
    """Returns those of `entries` that have every word in their id, text or string attributes."""
    for word in words:
        entries = entries[np.array(table.read(entries, partial(_have_word, word)), np.bool_)]
    return entries


def _have_word(word: str, part: Rows, numbers: Ints) -> list[bool]:
    def match(strings: pa.Array) -> Bools:
        found = pc.match_substring(strings, word, ignore_case=True)
        return np.array(found.fill_null(False), np.bool_)

    rows = part.take(numbers)
    has_word = match(_as_strings(rows.ids))
    texts = np.flatnonzero(rows.forms < TOKEN_IDS)
    has_word[texts] |= match(_as_strings(rows.contents.take(texts)))
    if rows.attributes:
        has_word |= rows.attributes.any_string(match)
    return list(has_word.tolist())


def _as_strings(runs: Ragged) -> pa.Array:
    buffers = map(pa.py_buffer, (runs.bounds, runs.values))
    return pa.LargeStringArray.from_buffers(len(runs), *buffers)
