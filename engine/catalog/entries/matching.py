"""Finds entries by the words in them, for a person who is looking for an item."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...arrays import Ints
from .forms import TOKEN_IDS
from .ragged import Ragged
from .rows import Rows
from .table import EntryTable

_SLICE = 2048  # Their rows are copied together, and each may have long attributes.


def with_words(table: EntryTable, entries: Ints, words: list[str], wanted: int) -> Ints:
    """Returns those of `entries` that have every word in their id, text or string attributes.

    It may stop once it has as many as are `wanted`.
    """
    found = entries[:0]
    for start in range(0, len(entries), _SLICE):
        some = entries[start : start + _SLICE]
        for word in words:
            some = some[np.array(table.read(some, partial(_have_word, word)), np.bool_)]
        if len(found := np.concatenate([found, some])) >= wanted:
            break
    return found


def _have_word(word: str, part: Rows, numbers: Ints) -> list[bool]:
    match = partial(pc.match_substring, pattern=word, ignore_case=True)
    rows = part.take(numbers)
    has_word = np.array(match(_as_strings(rows.ids)), np.bool_)
    texts = np.flatnonzero(rows.forms < TOKEN_IDS)
    has_word[texts] |= np.array(match(_as_strings(rows.contents.take(texts))), np.bool_)
    if rows.attributes:
        has_word |= rows.attributes.any_string(match)
    return list(has_word.tolist())


def _as_strings(runs: Ragged) -> pa.Array:
    buffers = map(pa.py_buffer, (runs.bounds, runs.values))
    return pa.LargeStringArray.from_buffers(len(runs), *buffers)
