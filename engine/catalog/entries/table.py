"""A catalog's entries at one version: the rows of its last build or merge, and an overlay.

An entry's *number* is its place in the catalog's order. A patch leaves the base as it is: it
appends rows to the overlay, and points the entries that it writes at them. A deleted entry keeps
its number until the next merge.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ...arrays import NONE, Array, Bools, Ints
from ...results import Attributes, Entry
from .delta import Delta
from .forms import TOKEN_NAMES, Content
from .ragged import Ragged
from .rows import Rows, TokenNamer
from .schema import Attribute, Schema

if TYPE_CHECKING:
    from .attributes import Columns

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class EntryTable:
    base: Rows  # An entry's row here is its number.
    overlay: Rows | None  # Its row numbers continue after the base's.
    owners: Ints  # by row of the overlay: the entry that it was written for
    rows: Ints  # by entry: its row, or NONE if it is deleted
    serials: Ints  # by entry, ascending; unlike an entry's number, its serial survives a merge
    form_counts: Ints  # entries per form; this and `schema` leave out deleted entries
    schema: Schema

    @staticmethod
    def of(rows: Rows, serials: Ints | None = None) -> "EntryTable":
        numbers = np.arange(len(rows), dtype=np.int32)
        serials = numbers.astype(np.int64) if serials is None else serials
        return EntryTable(rows, None, numbers[:0], numbers, serials, _forms(rows), _schema(rows))

    @property
    def size(self) -> int:
        return int(self.form_counts.sum())

    @property
    def nbytes(self) -> int:
        arrays = self.owners.nbytes + self.rows.nbytes + self.serials.nbytes
        return arrays + sum(part.nbytes for _, part in self._parts())

    @property
    def backlog(self) -> int:
        """The overlay's rows and the deleted entries: what a merge would clear up."""
        return len(self.owners) + len(self.rows) - self.size

    def most_bytes(self, count: int) -> int:
        """Returns about the most memory that so many different entries take in a result."""
        total = 0
        for _, part in self._parts():
            sums, wanted = part.heaviest, min(count, len(part))
            listed = min(wanted, len(sums) - 1)
            total += sums.item(listed) + (wanted - listed) * (sums.item(-1) - sums.item(-2))
        return total

    # Reading

    def read(self, entries: Ints, read: Callable[[Rows, Ints], list[T]]) -> list[T]:
        """Calls `read` with the base's rows and the overlay's, and returns a value per entry."""
        if not self.overlay:
            return read(self.base, entries)
        rows = self.rows[entries]
        is_overlaid = rows >= len(self.base)
        base = iter(read(self.base, rows[~is_overlaid]))
        overlay = iter(read(self.overlay, rows[is_overlaid] - len(self.base)))
        return [next(overlay if flag else base) for flag in is_overlaid.tolist()]

    def labels(self, entries: Ints, token_name: TokenNamer) -> list[Entry]:
        return self.read(entries, partial(Rows.labels, token_name=token_name))

    def objects(self, entries: Ints, token_name: TokenNamer) -> list[dict[str, Any]]:
        return self.read(entries, partial(Rows.objects, token_name=token_name))

    def attributes(self, entries: Ints) -> list[Attributes]:
        return self.read(entries, Rows.read_attributes)

    def contents(self, entries: Ints) -> list[Content]:
        return self.read(entries, Rows.read_contents)

    def names(self, entries: Ints) -> list[bytes]:
        return self.read(entries, Rows.names)

    def after(self, serial: int, count: int) -> Ints:
        """Returns the first `count` entries whose serial numbers are above `serial`."""
        start = int(self.serials.searchsorted(serial, "right"))
        stop = start + count + len(self.rows) - self.size  # enough, even with every deleted one
        entries: Ints = start + np.flatnonzero(self.rows[start:stop] != NONE)[:count]
        return entries

    def find(self, names: Collection[bytes]) -> Ints:
        """Returns the entries that have one of these names, in order."""
        return np.sort(self.locate(list(names))[1])

    def locate(self, names: Sequence[bytes]) -> tuple[Ints, Ints]:
        """Returns (index into `names`, entry) for each entry that has one of these names."""
        joined = Ragged.of_bytes(names)
        owners, rows = self.base.find(joined)
        if self.overlay is None:  # No patch has moved or deleted an entry.
            return owners, rows
        more = self.overlay.find(joined)
        entries = self._entries(np.concatenate([rows, len(self.base) + more[1]]))
        return np.concatenate([owners, more[0]])[entries != NONE], entries[entries != NONE]

    def shared_names(self) -> Ints | None:
        """Returns, by entry, a number that identifies its name, or None if all names are unique."""
        entries, groups = [], []
        for first, part in self._parts():  # A patch rewrites all of a name's entries together.
            rows, numbers = part.namesakes
            found = self._entries(first + rows)
            entries.append(found[found != NONE])
            groups.append(first + numbers[found != NONE])
        group = np.concatenate(groups)
        if len(np.unique(group)) == len(group):
            return None
        by_entry: Ints = np.arange(len(self.rows)) + group.max() + 1
        by_entry[np.concatenate(entries)] = group
        return by_entry

    def scan(self, attribute: str, read: Callable[["Columns"], Array], dtype: type) -> Array:
        """Applies `read` to the base's and the overlay's columns, and returns a value per row.

        A part that lacks the attribute gives zeros.
        """
        kind = self.schema[attribute].kind
        parts = [part.scan(attribute, kind, read, dtype) for _, part in self._parts()]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def codes(self, attribute: str) -> Ragged:
        """Returns `Columns.codes` for the base's rows and then the overlay's."""
        from .attributes import Columns

        kind, parts = self.schema[attribute].kind, [part for _, part in self._parts()]
        columns = [
            Columns({attribute: part.attributes.arrays[attribute]})
            if part.attributes and part.attributes.has(attribute, kind)
            else None
            for part in parts
        ]
        return Columns.join(columns, list(map(len, parts))).codes(attribute)

    @cached_property
    def content_digest(self) -> bytes:
        """Is equal for tables with the same texts and tokens in the same order, whatever their ids
        and attributes.
        """
        rows, parts = self.rows[self.rows != NONE], [part for _, part in self._parts()]
        forms = np.concatenate([part.forms for part in parts])[rows]
        contents = Ragged.join([part.contents for part in parts]).take(rows)
        arrays = np.array([len(rows)]), forms, contents.bounds, contents.values
        return sha256(b"".join(map(np.ndarray.tobytes, arrays))).digest()

    def rows_of(self, entries: Ints) -> Ints:
        return self.rows[entries] if self.overlay else entries

    # Changing

    def without(self, entries: Ints) -> tuple[Ints, Schema]:
        """Returns what `form_counts` and `schema` would be without these entries."""
        rows, forms, schema = self.rows[entries], self.form_counts, dict(self.schema)
        for first, part in self._parts():
            gone = part.take(rows[(rows >= first) & (rows < first + len(part))] - first)
            forms = forms - _forms(gone)
            for name, (kind, count) in _schema(gone).items():
                schema[name] = Attribute(kind, schema[name].entries - count)
        return forms, {name: attribute for name, attribute in schema.items() if attribute.entries}

    def patched(self, delta: Delta) -> tuple["EntryTable", Ints, Ints]:
        """Returns the new table, the entries deleted or replaced, and each written row's entry."""
        named, added = np.concatenate([delta.deleted, delta.serials]), delta.written.rows
        serials = self.serials
        if len(new := np.sort(named[named > serials[-1]])):
            serials = np.concatenate([serials, new])
        entries = serials.searchsorted(named).astype(np.int32)
        written = entries[len(delta.deleted) :]
        rows = np.concatenate([self.rows, np.full(len(new), NONE, np.int32)])
        removed = entries[rows[entries] != NONE]
        rows[removed] = NONE
        rows[written] = len(self.base) + len(self.owners) + np.arange(len(added))

        forms, remaining = self.without(removed)
        schema = dict(remaining)
        for name, (kind, count) in _schema(added).items():
            schema[name] = Attribute(kind, count + (schema[name].entries if name in schema else 0))
        overlay = Rows.join([self.overlay, added]) if self.overlay else added
        owners = np.concatenate([self.owners, written])
        table = EntryTable(self.base, overlay, owners, rows, serials, forms + _forms(added), schema)
        return table, removed, written

    def merged(self) -> tuple["EntryTable", Bools]:
        """Returns the same entries with no overlay, and a mask of the old entry numbers kept."""
        is_kept = self.rows != NONE
        return EntryTable.of(self.live_rows(), self.serials[is_kept]), is_kept

    def live_rows(self) -> Rows:
        """Returns a row for each entry that is not deleted, in the catalog's order."""
        if not self.backlog:
            return self.base
        return Rows.join([part for _, part in self._parts()]).take(self.rows[self.rows != NONE])

    def _parts(self) -> Iterator[tuple[int, Rows]]:
        """Yields the base and any overlay, each as (number of its first row, rows)."""
        yield 0, self.base
        if self.overlay:
            yield len(self.base), self.overlay

    def _entries(self, rows: Ints) -> Ints:
        """Returns the entry of each row, or NONE for a row that has been replaced or deleted."""
        entries, is_overlaid = rows.copy(), rows >= len(self.base)
        entries[is_overlaid] = self.owners[rows[is_overlaid] - len(self.base)]
        return np.where(self.rows[entries] == rows, entries, NONE)


def _forms(rows: Rows) -> Ints:
    return np.array([np.count_nonzero(rows.forms == form) for form in range(TOKEN_NAMES + 1)])


def _schema(rows: Rows) -> Schema:
    return rows.attributes.schema() if rows.attributes else {}
