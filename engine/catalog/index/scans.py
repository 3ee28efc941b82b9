"""Columns in the order of a trie's entries. Each takes a pass over the catalog, so it is cached."""

from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from ...arrays import Array, Floats
from ...jit.pointers import reference_to
from ..entries.table import EntryTable
from ..query.filters import Filter
from .bitmap import NO_BITMAP, to_bitmap
from .peaks import BLOCK, TERM, find_peaks
from .trie import Trie

# A bitmap and a set of peaks take a quarter of a byte for each entry, and an attribute eight.
_CACHED_FILTERS, _CACHED_ATTRIBUTES = 64, 4

Rule = tuple[Filter | str, float]  # a filter or an attribute's name, and the boost's `by`


@dataclass(frozen=True)
class Terms:
    records: Array  # of `Term`
    columns: list[Array]  # which the records point at


class Scans:
    """Of one version of a catalog. Nothing here refers back to it, so it is freed at once."""

    def __init__(self, entries: EntryTable, trie: Trie) -> None:
        self._size = len(trie.order)
        self.passing = lru_cache(_CACHED_FILTERS)(partial(_passing, entries, trie))
        self._values = lru_cache(_CACHED_ATTRIBUTES)(partial(_values, entries, trie))
        self._peaks = lru_cache(_CACHED_FILTERS)(_place_for_peaks)

    def terms(self, rules: tuple[Rule, ...]) -> Terms:
        records, columns = np.zeros(len(rules), TERM), []
        for record, (source, by) in zip(records, rules, strict=True):
            is_attribute = isinstance(source, str)
            columns.append(self._values(source) if is_attribute else self.passing(source))
            record["values" if is_attribute else "members"] = reference_to(columns[-1])
            record["by"] = by
        return Terms(records, columns)

    def peaks(self, rules: tuple[Rule, ...], terms: Terms, filter: Filter | None) -> Floats:
        """`terms` are those of `rules`."""
        found = self._peaks(rules, filter)
        if not found:
            peaks = np.empty(self._size // BLOCK)
            find_peaks(terms.records, self.passing(filter) if filter else NO_BITMAP, peaks)
            found.append(peaks)
        return found[0]


def _place_for_peaks(rules: tuple[Rule, ...], filter: Filter | None) -> list[Floats]:
    """The first request fills it. Its columns are no part of the key, so the cache keeps none."""
    return []


def _passing(entries: EntryTable, trie: Trie, filter: Filter) -> Array:
    return to_bitmap(filter.matches(entries).take(entries.rows_of(trie.order)))


def _values(entries: EntryTable, trie: Trie, attribute: str) -> Floats:
    by_row = entries.scan(attribute, lambda columns: columns.numbers(attribute), np.float64)
    return by_row.take(entries.rows_of(trie.order))
