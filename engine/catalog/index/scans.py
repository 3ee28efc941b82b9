"""Columns in the order of a trie's entries. Each takes a pass over the catalog, so it is cached."""

from collections.abc import Hashable, Set
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from ... import limits
from ...arrays import NONE, Array, Bools, Floats, Ints
from ...jit.pointers import reference_to
from ...meter import charge
from ..entries.rows import Rows
from ..entries.table import EntryTable
from .bitmap import NO_BITMAP, to_bitmap, to_flags
from .peaks import BLOCK, TERM, find_peaks
from .recent import Recent
from .trie import Trie

# For each entry, a bitmap or a set of peaks takes a quarter of a byte, an attribute's numbers
# eight, and its codes four unless it holds lists.
_CACHED_FILTERS, _CACHED_ATTRIBUTES = 64, 4
_GATHER = 16  # Putting a value in the trie's order takes as long as reading so many bytes.


class Predicate(Hashable, Protocol):
    """A filter on attributes. Equal ones share their cached bitmap."""

    @property
    def attributes(self) -> frozenset[str]: ...

    def matches(self, rows: Rows, /) -> Bools: ...


Rule = tuple[Predicate | str, float]  # a filter or an attribute's name, and the boost's `by`


@dataclass(frozen=True)
class Terms:
    records: Array  # of `Term`
    columns: list[Array]  # which the records point at


@dataclass(frozen=True)
class Codes:
    """An attribute's values, as in `Columns.codes`."""

    bounds: Ints  # [positions + 1] into `values`; empty if no entry has several values
    values: Ints  # Without `bounds`, each position has one here, or NONE.


@dataclass(frozen=True)
class Census:
    """Counts of an attribute's values, among the entries that pass a filter."""

    distinct: int
    longest: int  # the most that one entry has
    missing: int  # entries that have none


class Scans:
    """One catalog version's cache. It does not refer back to that, so both are freed at once."""

    def __init__(self, entries: EntryTable, trie: Trie) -> None:
        self._entries, self._trie, self._size = entries, trie, len(trie.order)
        self._small: Recent[Any] = Recent(3 * _CACHED_FILTERS)  # bitmaps, peaks and censuses
        self._columns: Recent[Any] = Recent(_CACHED_ATTRIBUTES + limits.CAPS)
        self._base_masks: Recent[Array] = Recent(_CACHED_FILTERS)  # packed, by row of the base

    def successor(self, entries: EntryTable, trie: Trie, changed: Set[str] | None) -> "Scans":
        """Returns the cache of a patched or merged catalog, with all that still holds.

        `changed` has the attributes whose values differ, or is None if entries have moved.
        """
        scans = Scans(entries, trie)
        if entries.base is self._entries.base:
            scans._base_masks = self._base_masks
        if changed is not None:
            scans._small = self._small.without(changed)
            scans._columns = self._columns.without(changed)
        return scans

    def passing(self, filter: Predicate) -> Array:
        bitmap: Array = self._small.get(filter, filter.attributes, partial(self._passing, filter))
        return bitmap

    def codes(self, attribute: str) -> Codes:
        key = "codes", attribute
        codes: Codes = self._columns.get(key, {attribute}, partial(self._codes, attribute))
        return codes

    def census(self, attribute: str, filter: Predicate | None) -> Census:
        key, read = (attribute, filter), {attribute, *_attributes(filter)}
        census: Census = self._small.get(key, read, partial(self._census, attribute, filter))
        return census

    def terms(self, rules: tuple[Rule, ...]) -> Terms:
        records, columns = np.zeros(len(rules), TERM), []
        for record, (source, by) in zip(records, rules, strict=True):
            if isinstance(source, str):
                columns.append(self._columns.get(source, {source}, partial(self._values, source)))
            else:
                columns.append(self.passing(source))
            record["values" if isinstance(source, str) else "members"] = reference_to(columns[-1])
            record["by"] = by
        return Terms(records, columns)

    def peaks(self, rules: tuple[Rule, ...], terms: Terms, filter: Predicate | None) -> Floats:
        """Returns the greatest sum of `terms`, which are those of `rules`, in each block."""

        def find() -> Floats:
            charge(_GATHER * self._size * len(rules), held=8 * self._size // BLOCK)
            peaks = np.empty(self._size // BLOCK)
            find_peaks(terms.records, self.passing(filter) if filter else NO_BITMAP, peaks)
            return peaks

        read = _attributes(filter).union(*(_attributes(source) for source, _ in rules))
        peaks: Floats = self._small.get((rules, filter), read, find)
        return peaks

    def _passing(self, filter: Predicate) -> Array:
        charge(_GATHER * self._size, held=self._size // 4)
        base, overlay = self._entries.base, self._entries.overlay
        packed = self._base_masks.get(filter, set(), lambda: np.packbits(filter.matches(base)))
        mask = np.unpackbits(packed, count=len(base)).view(np.bool_)
        if overlay:
            mask = np.concatenate([mask, filter.matches(overlay)])
        return to_bitmap(mask.take(self._entries.rows_of(self._trie.order)))

    def _values(self, attribute: str) -> Floats:
        charge(2 * _GATHER * self._size, held=8 * self._size)
        by_row = self._entries.scan(attribute, lambda each: each.numbers(attribute), np.float64)
        return by_row.take(self._entries.rows_of(self._trie.order))

    def _codes(self, attribute: str) -> Codes:
        charge(4 * _GATHER * self._size, held=12 * self._size)
        codes = self._entries.codes(attribute).take(self._entries.rows_of(self._trie.order))
        if (lengths := codes.lengths).max() > 1:
            return Codes(codes.bounds, codes.values)
        values = np.full(len(lengths), NONE, np.int32)
        values[lengths > 0] = codes.values
        return Codes(np.empty(0, np.int64), values)

    def _census(self, attribute: str, filter: Predicate | None) -> Census:
        codes = self.codes(attribute)
        charge(_GATHER * len(codes.values))
        lengths = np.diff(codes.bounds) if len(codes.bounds) else codes.values != NONE
        values = codes.values[codes.values != NONE]
        if filter:
            passes = to_flags(self.passing(filter), len(lengths))
            lengths, values = lengths[passes], values[passes.repeat(lengths)]
        distinct = np.count_nonzero(np.bincount(values))
        return Census(int(distinct), int(lengths.max(initial=0)), int((lengths == 0).sum()))


def _attributes(source: Predicate | str | None) -> frozenset[str]:
    if isinstance(source, str):
        return frozenset([source])
    return source.attributes if source else frozenset()
