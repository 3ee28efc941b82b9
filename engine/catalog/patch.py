"""Validates a patch as a caller writes it, and resolves it into a `Delta`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from ..arrays import Ints
from ..errors import InvalidEntry, InvalidRequest, quote
from ..plain import is_null
from .build import Builder, check_attributes
from .catalog import Catalog
from .entries.delta import Delta, SpelledRows
from .entries.forms import Entries, as_objects, read_attributes, read_id
from .entries.rows import name_of
from .entries.spelling import Spelling


@dataclass(frozen=True)
class Patch:
    upsert: list[Any]
    delete: Sequence[Any]
    skip_unspellable: bool
    skip_unknown: bool
    keys: list[Any] | None  # the keys of `upsert`, if it came as a mapping

    @staticmethod
    def read(
        upsert: Entries, delete: Sequence[Any], skip_unspellable: bool, skip_unknown: bool
    ) -> "Patch":
        keys = list(upsert) if isinstance(upsert, Mapping) else None
        try:
            return Patch(as_objects(upsert), delete, skip_unspellable, skip_unknown, keys)
        except InvalidRequest as error:
            raise _about_upsert(error, keys) from None

    def resolve(self, catalog: Catalog, builder: Builder, room: float) -> Delta:
        """Resolves the patch against `catalog`. Its new entries may take up to `room` bytes."""
        deleted = names_of(self.delete, catalog, "delete")
        try:
            return _Resolver(self, catalog, builder).resolve(deleted, room)
        except InvalidRequest as error:
            raise (_about_upsert(error, self.keys) if error.param == "entries" else error) from None


class _Resolver:
    def __init__(self, patch: Patch, catalog: Catalog, builder: Builder) -> None:
        self._patch, self._catalog, self._builder = patch, catalog, builder
        self._table = catalog.entries
        self._objects: list[Any] = []  # whole entries, to be written
        self._origins: list[int] = []  # each object's index in `upsert`

    def resolve(self, deleted: dict[bytes, int], room: float) -> Delta:
        merged = self._gather()
        unknown = [at for at, entries in merged.values() if not entries]
        if unknown and not self._patch.skip_unknown:
            id = quote(self._patch.upsert[unknown[0]]["id"])
            reason = f"has only attributes, and no entry has its id {id}; give its text or tokens"
            raise InvalidEntry(unknown[0], f"{reason}, or send skip_unknown")
        spelling = Spelling(list(self._catalog.tries), self._builder.vocabulary)
        try:
            written = self._builder.spell(self._objects, spelling, room)
            if written.skipped.entries and not self._patch.skip_unspellable:
                raise spelling.refusal(offer_to_skip=True)
        except InvalidEntry as error:
            raise InvalidEntry(self._origins[error.index], error.reason) from None
        left_out = set(spelling.left_out)
        self._origins = [at for row, at in enumerate(self._origins) if row not in left_out]

        names = written.rows.names(np.arange(len(written.rows)))
        if both := deleted.keys() & names:
            at = min(deleted[name] for name in both)
            item = quote(list(self._patch.delete)[at])
            raise InvalidRequest(f"delete[{at}] names {item}, which upsert has too.", "delete")
        for name in names[: len(names) - sum(entries for _, entries in merged.values())]:
            if name in merged:
                reason = "merges attributes into an id that this patch also replaces"
                raise InvalidEntry(merged[name][0], reason)

        removed = self._table.find({*deleted, *names})
        if len(removed) == self._table.size and not names:
            message = "This would leave no entry, and a catalog needs one. Delete the catalog."
            raise InvalidRequest(message, "delete")
        self._check_kinds(written, removed)
        skipped = written.skipped.plus([str(self._patch.upsert[at]["id"]) for at in unknown])
        return self._assign(removed, names, replace(written, skipped=skipped))

    def _gather(self) -> dict[bytes, tuple[int, int]]:
        """Fills `_objects`. Attribute-only upserts (merges) become whole entries, and go last.

        Returns, for each merged name, the index of its last merge and the number of its entries.
        """
        merges: dict[bytes, tuple[int, dict[Any, Any]]] = {}
        for at, item in enumerate(self._patch.upsert):
            if _only_merges(item):
                name = name_of(read_id(item["id"], at))
                earlier = merges[name][1] if name in merges else {}
                merges[name] = at, earlier | read_attributes(item["attributes"], at)
            else:
                self._objects.append(item)
                self._origins.append(at)

        entries, counts = self._table.find(merges), dict.fromkeys(merges, 0)
        found = zip(self._table.names(entries), self._catalog.objects(entries), strict=True)
        for name, entry in found:
            at, attributes = merges[name]
            merged = entry.get("attributes", {}) | attributes
            kept = {key: value for key, value in merged.items() if value is not None}
            self._objects.append(entry | {"attributes": kept})
            self._origins.append(at)
            counts[name] += 1
        return {name: (merges[name][0], counts[name]) for name in merges}

    def _check_kinds(self, written: SpelledRows, removed: Ints) -> None:
        """Refuses to change an attribute's kind, unless no value of the old kind remains."""
        kinds = {name: kind for name, (kind, _) in self._table.without(removed)[1].items()}
        try:
            check_attributes(written.rows.attributes, kinds, 0)
        except InvalidEntry as error:
            raise InvalidEntry(self._origins[error.index], error.reason) from None

    def _assign(self, removed: Ints, names: list[bytes], written: SpelledRows) -> Delta:
        """Assigns serial numbers. An id's new entries reuse its old serials while any remain."""
        serials = self._table.serials
        free: defaultdict[bytes, list[int]] = defaultdict(list)
        backwards = removed[::-1]
        for name, old in zip(
            self._table.names(backwards), serials[backwards].tolist(), strict=True
        ):
            free[name].append(old)
        new = count(int(serials[-1]) + 1)
        given = [free[name].pop() if free.get(name) else next(new) for name in names]
        unused = [serial for left in free.values() for serial in left]
        return Delta(np.array(unused, np.int64), np.array(given, np.int64), written)


def _only_merges(item: Any) -> bool:
    if type(item) is not dict or "id" not in item or "attributes" not in item:
        return False
    return all(is_null(value) for key, value in item.items() if key not in ("id", "attributes"))


def names_of(items: Sequence[Any], catalog: Catalog, field: str) -> dict[bytes, int]:
    """Maps each item's name to its index in `items`. An item is an id, or an entry without one."""
    if isinstance(items, str | bytes):
        raise InvalidRequest(f"{field} must be a list, not a string.", field)

    def name(item: Any, number: int) -> bytes:
        if type(item) in (str, int):
            return name_of(item)
        parsed = catalog.read_item(item, number)
        return name_of(parsed.content if parsed.id is None else parsed.id)

    try:
        return {name(item, number): number for number, item in enumerate(items)}
    except InvalidEntry as error:
        raise InvalidRequest(f"{field}[{error.index}] {error.reason}.", field) from None


def _about_upsert(error: InvalidRequest, keys: list[Any] | None) -> InvalidRequest:
    if not isinstance(error, InvalidEntry):
        return InvalidRequest(error.message.replace("entries is", "upsert is", 1), "upsert")
    key = None if keys is None else quote(keys[error.index])
    return InvalidEntry(error.index, f"{error.reason}.", key, "upsert")
