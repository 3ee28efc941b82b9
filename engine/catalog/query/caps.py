"""The `max_per` of a ranking: how many of a list's entries may share a value of an attribute."""

from collections.abc import Mapping

import numpy as np

from ...arrays import NONE, Array
from ...jit.decorators import jit_helper
from ...jit.pointers import reference_to, view
from ...jit.records import F64, I32, I64, Record, Ref, Struct
from .scope import Scope

_FEW_VALUES = 4  # of one entry. With more, a search hardly ever scores `sure_length` ids.


class Cap(Record):
    most: I32
    bounds: Ref  # these two as in `Codes`
    codes: Ref


class Tally(Record):
    """How many of the list's entries have one value of one attribute."""

    key: I64  # 0 in a free slot
    count: I32
    last: I32  # the position that was counted last
    filled_at: F64  # the score of the entry that reached the cap, or -inf


class Caps(Record):
    """All are empty in a request without caps."""

    each: Ref  # of `Cap`
    tallies: Ref  # a hash table of `Tally`, since an attribute may have millions of values
    # A list of so many entries gives a threshold, as `search/rank/capping.py` explains. 0 if none
    # is sought.
    sure_length: I32


CAP, TALLY = Cap.dtype, Tally.dtype


class CapRules:
    """What the rankings of one call share."""

    def __init__(self, max_per: Mapping[str, int], scope: Scope) -> None:
        for attribute in max_per:
            scope.filters.kind_of(attribute, "max_per")
        scans = scope.catalog.scans(scope.trie)
        self._columns = list(map(scans.codes, max_per))
        self._each = np.zeros(len(max_per), CAP)
        for cap, most, column in zip(self._each, max_per.values(), self._columns, strict=True):
            cap["most"] = min(most, scope.catalog.size)
            cap["bounds"] = reference_to(column.bounds)
            cap["codes"] = reference_to(column.values)
        counts = {name: scans.census(name, scope.filter) for name in max_per}
        self.longest_list = min(
            max_per[name] * c.distinct + c.missing for name, c in counts.items()
        )
        self._most_values = max(1, sum(census.longest for census in counts.values()))
        self._distinct = sum(census.distinct for census in counts.values())

    def start(self, count: int) -> Struct:
        """Returns a `Caps` record for one list of `count` entries."""
        sure_length = count * self._most_values if self._most_values <= _FEW_VALUES else 0
        values = min(max(count, sure_length) * self._most_values, self._distinct)
        tallies = np.empty(2 << values.bit_length(), TALLY)
        caps = Struct(Caps, each=self._each, tallies=tallies, sure_length=sure_length)
        caps.keep_alive(self._columns)
        return caps


@jit_helper
def has_caps(caps: Caps) -> bool:
    return len(view(caps.each, CAP)) > 0


@jit_helper
def start_list(caps: Caps) -> None:
    for tally in view(caps.tallies, TALLY):
        tally.key = 0


@jit_helper
def skip_capped(caps: Caps, position: int, stop: int, score: float) -> int:
    """Returns `position` if the list's entries above `score` have filled none of its caps.

    Otherwise returns a later one, up to `stop`, before which all are capped.
    """
    tallies = view(caps.tallies, TALLY)
    for number, cap in enumerate(view(caps.each, CAP)):
        codes = view(cap.codes, np.int32)
        for code in codes[_codes_of(cap, position)]:
            tally = tallies[_slot(tallies, _key(number, code))]
            if tally.key and tally.filled_at > score:
                if len(view(cap.bounds, np.int64)):
                    return position + 1
                while position < stop and codes[position] == code:  # Ids often sort by category.
                    position += 1
                return position
    return position


@jit_helper
def is_capped(caps: Caps, position: int, score: float) -> bool:
    return skip_capped(caps, position, position + 1, score) > position


@jit_helper
def add_to_list(caps: Caps, position: int, score: float) -> bool:
    """Returns False if the entry would exceed a cap. Entries must come best first."""
    if is_capped(caps, position, -np.inf):  # Every entry of the list is above that.
        return False
    tallies = view(caps.tallies, TALLY)
    for number, cap in enumerate(view(caps.each, CAP)):
        for code in view(cap.codes, np.int32)[_codes_of(cap, position)]:
            key = _key(number, code)
            tally = tallies[_slot(tallies, key)]
            if not tally.key:
                tally.key, tally.count = key, 1
            elif tally.last != position:  # An item that its list repeats counts once.
                tally.count += 1
            tally.last = position
            tally.filled_at = score if tally.count == cap.most else -np.inf
    return True


@jit_helper
def _codes_of(cap: Cap, position: int) -> slice:
    bounds = view(cap.bounds, np.int64)
    if len(bounds):
        return slice(bounds[position], bounds[position + 1])
    return slice(position, position + (view(cap.codes, np.int32)[position] != NONE))


@jit_helper
def _key(cap: int, code: int) -> int:
    return (cap + 1) << 32 | code


@jit_helper
def _slot(tallies: Array, key: int) -> int:
    """Returns the slot that holds a key, or else the free one where it belongs."""
    slot = (key * 0x9E3779B1 >> 24) & (len(tallies) - 1)
    while tallies[slot].key and tallies[slot].key != key:
        slot = (slot + 1) & (len(tallies) - 1)
    return slot
