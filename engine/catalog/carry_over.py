"""Carries what patches have changed from one release of a catalog to the next, by id.

It is a three-way merge, as in version control. `base` is what the old files held, `live` is what
patches have made of that, and `new` is the catalog of the new files.
"""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from .. import limits
from ..arrays import NONE, Bools, Ints
from ..errors import InvalidRequest
from .build import Builder
from .catalog import Catalog
from .entries.attributes import Columns, are_equal
from .entries.ragged import Ragged
from .entries.rows import NO_ID, Rows, TokenNamer
from .patch import Patch

_NO_COLUMNS = Columns({})
_MOST_REWRITTEN = 0.1  # the share of its ids that patches may plausibly have given other tokens


@dataclass(frozen=True)
class Changes:
    base: Rows
    live: Rows
    token_name: TokenNamer  # by the tokenizer of those two
    are_later: bool = False  # They are newer than the new files, and so win a conflict.


class _Ids:
    """Some rows, grouped by name. An id with aliases has several, and the first stands for all."""

    def __init__(self, rows: Rows) -> None:
        self.rows, numbers = rows, np.arange(len(rows))
        self._names = rows.ids if rows.id_kinds.all() else Ragged.of_bytes(rows.names(numbers))
        self._firsts, (namesakes, first_of) = numbers.copy(), rows.namesakes
        self._firsts[namesakes] = namesakes[first_of]
        self.is_first: Bools = self._firsts == numbers
        # By row, a hash of the texts or tokens of all its id's rows. It ends with a spare.
        self._contents = np.zeros(len(rows) + 1, np.int64)
        np.add.at(self._contents, self._firsts, 1 + rows.contents.hashes())

    def find_in(self, other: "_Ids") -> Ints:
        """Returns, by row, the first row of `other` with the same name, or NONE."""
        if self._names.equals(other._names):
            return other._firsts.copy()
        own, theirs = other.rows.find(self._names)
        found = np.full(len(self.rows), NONE)
        found[own[::-1]] = theirs[::-1]
        return found

    def contents_in(self, other: "_Ids") -> Ints:
        """Returns, by row, a hash of what its id stands for in `other`, or 0 if it is not there."""
        return other._contents[self.find_in(other)]


def carry_over(changes: Changes, new: Catalog, builder: Builder) -> Catalog:
    """Returns `new` itself if nothing is to be carried. Otherwise the result's `skipped` has the
    entries that had to stay behind.
    """
    base, live, own = _Ids(changes.base), _Ids(changes.live), _Ids(new.entries.base)
    # Tokens that a patch gave still mean the same if they are prose, or if no id was coded anew.
    before, after = base.contents_in(base), base.contents_in(own)
    is_shared = (after != 0) & (base.rows.id_kinds != NO_ID)
    tokens_hold = not new.holds_only_ids or (
        np.array_equal(before, after) or (is_shared.any() and (before == after)[is_shared].all())
    )
    in_live, in_base = own.find_in(live), own.find_in(base)
    if not tokens_hold:  # Without an id, an entry is named by tokens that now mean another item.
        in_live[own.rows.id_kinds == NO_ID] = in_base[own.rows.id_kinds == NO_ID] = NONE

    catalog = _with_attributes(changes, new, in_base, in_live)
    deleted = np.flatnonzero((in_base != NONE) & (in_live == NONE) & own.is_first)
    was, now, will_be = map(live.contents_in, (base, live, own))
    is_written = (now != was) & (now != will_be)
    if tokens_hold:
        written = np.flatnonzero(is_written & ((will_be == was) | changes.are_later))
        return _patched(catalog, changes, written, deleted, [], builder)
    dropped = np.flatnonzero(is_written & (will_be == 0) & live.is_first)
    labels = list(map(str, live.rows.labels(dropped, changes.token_name)))
    return _patched(catalog, changes, dropped[:0], deleted, labels, builder)


def with_attributes_of(old: Rows, new: Catalog) -> Catalog:
    """Gives a catalog that has no attributes those of the same ids in `old`."""
    own = new.entries.base
    in_old = np.where(own.id_kinds == NO_ID, NONE, _Ids(own).find_in(_Ids(old)))
    return _with_attributes(Changes(old, old, str), new, in_old, in_old)


def _with_attributes(changes: Changes, new: Catalog, in_base: Ints, in_live: Ints) -> Catalog:
    """A patched cell keeps its value, unless the files have changed that cell too. An attribute
    that the new files lack keeps all its values.
    """
    base, live = changes.base.attributes or _NO_COLUMNS, changes.live.attributes or _NO_COLUMNS
    own = new.entries.base.attributes or _NO_COLUMNS
    carried = {}
    for name, array in (live.arrays | own.arrays).items():
        was, now = base.cells(name, in_base, array.type), live.cells(name, in_live, array.type)
        if name not in own.arrays:
            if now.null_count < len(now):
                carried[name] = now
            continue
        keeps = (in_live != NONE) & ~are_equal(now, was) & ~are_equal(now, array)
        if (keeps := keeps if changes.are_later else keeps & are_equal(array, was)).any():
            carried[name] = pc.if_else(keeps, now, array)
    if len(own.arrays | carried) > limits.ATTRIBUTES:
        raise InvalidRequest(f"It would have more than {limits.ATTRIBUTES} attributes.")
    return new.with_attributes(Columns(own.arrays | carried)) if carried else new


def _patched(
    catalog: Catalog,
    changes: Changes,
    written: Ints,
    deleted: Ints,
    dropped: list[str],
    builder: Builder,
) -> Catalog:
    if not (len(written) or len(deleted) or dropped):
        return catalog
    upsert = changes.live.objects(written, changes.token_name)
    patch = Patch.read(upsert, catalog.objects(deleted), skip_unspellable=True, skip_unknown=False)
    patched = catalog.patched(patch.resolve(catalog, builder, math.inf)).merged()
    patched.skipped = patched.skipped.plus(dropped)
    return patched


def could_come_from(live: Rows, source: Rows) -> bool:
    """Judges by their entries whether patches may have made one catalog out of another."""
    own, other = _Ids(live), _Ids(source)
    now, was = own.contents_in(own)[own.is_first], own.contents_in(other)[own.is_first]
    alike, unlike = int((now == was).sum()), int(((now != was) & (was != 0)).sum())
    fewer = min(len(now), int(other.is_first.sum()))
    return 2 * alike >= fewer and unlike <= max(alike > 2, _MOST_REWRITTEN * alike)
