"""Which entries one request may return: of which catalog, in which spelling, less which."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ... import limits
from ...arrays import NONE, Ints
from ...errors import InvalidEntry, InvalidRequest, quote
from ...results import End, SoftmaxOver
from ...tokenizer.output_start import OutputStart
from ...tokenizer.vocabulary import Prefix
from ..catalog import Catalog
from ..entries.forms import Entries
from ..index.bitmap import NO_BITMAP
from ..store import Catalogs
from .filters import FilterReader
from .walk import TrieView

Item = str | int | list[int] | list[str] | dict[str, Any]  # an id, or else an entry


@dataclass(frozen=True, kw_only=True)
class Query:
    """A catalog by its `name`, or else `entries` for this request alone."""

    name: str | None = None
    entries: Entries | None = None
    prefix: str | None = None
    include: Sequence[Item] | None = None
    exclude: Sequence[Item] | None = None
    filter: Mapping[str, Any] | None = None
    skip_unspellable: bool = False


class Scope:
    """The entries that a `Query` selects. It keeps its catalog, whatever becomes of that name."""

    def __init__(self, query: Query, catalogs: Catalogs, start: OutputStart) -> None:
        for field in "entries", "include", "exclude":
            items, most = getattr(query, field), limits.INLINE_ENTRIES
            if items is not None and len(items) > most:
                message = f"a request may list {most} entries; upload a larger catalog."
                raise InvalidRequest(message, field)
        self.prefix = start.prefix if query.prefix is None else Prefix(query.prefix)
        if start.is_healed:
            self.prefix = Prefix(start.lead + self.prefix.text)
        # A named catalog is spelled anew if it lacks the prefix of a healed prompt.
        self.catalog = self.as_stored = _find(query, catalogs, self.prefix)
        if start.is_healed and not self.catalog.serves(self.prefix):
            self.catalog = _respelled(self.catalog, catalogs, self.prefix)
        # True if the entries are spelled for `start`, and False if for `start.as_given`.
        self.fits_start = start.is_healed or (query.prefix is None and _fits(self.catalog, start))
        if query.prefix is None and not self.fits_start:
            self.prefix = start.as_given.prefix
            if query.name is None and not self.catalog.serves(self.prefix):
                self.catalog = self.as_stored = _find(query, catalogs, self.prefix)
        self.trie, self._codebooks = self.catalog.trie(self.prefix), catalogs.codebooks

        self.warning: str | None = None
        if query.name is None and (count := self.catalog.skipped.entries):
            shown = ", ".join(map(quote, self.catalog.skipped.sample))
            self.warning = f"The catalog left out {count} that cannot be spelled, such as {shown}."
        self.filters = FilterReader(self.catalog.entries)
        self.filter = None if query.filter is None else self.filters.read(query.filter)
        # The field to blame if no entry is left.
        self.narrowed_by = "filter" if self.filter else "exclude" if query.exclude else "include"
        self._lists_open = query.include is not None
        listed = self.positions(query.exclude or [], "exclude")
        if query.include is not None:
            listed = np.setdiff1d(self.positions(query.include, "include"), listed)
        self._passing = NO_BITMAP
        if self.filter:
            self._passing = self.catalog.scans(self.trie).passing(self.filter)
            filtered = TrieView(self.trie, self._passing, listed[:0], False, False)
            listed = listed[filtered.count_open(listed, listed + 1) > 0]
        self._listed = listed

    def beginnings(self, start: OutputStart) -> list[str]:
        """Returns the entries' texts, for token healing. There are none if only some take a space,
        or if the request has asked for the prompt's white space to stay where it is.
        """
        if (start.after_space and not self.fits_start) or not self.prefix.before_all:
            return []
        prefix = "" if self.fits_start else self.prefix.text  # A place's own is its lead.
        return [prefix + text for text in self.catalog.healable_texts]

    def entry_numbers(self) -> Ints:
        """Returns each position's place in the catalog's order, without the deleted entries."""
        places: Ints = (self.catalog.entries.rows != NONE).cumsum() - 1
        return places[self.trie.order]

    def end(self, asked: End | Literal["auto"], start: OutputStart) -> End:
        """Returns what is scored after an entry."""
        if asked != "auto":
            return asked
        if not self.catalog.needs_end(self.trie):
            return "none"
        return "eos" if start.ends_in_token else "boundary"

    def view(self, scores_end: bool, softmax_over: SoftmaxOver) -> TrieView:
        open_entries = self._passing, self._listed, self._lists_open
        levels = (
            self._codebooks.levels(self.catalog, self.trie) if softmax_over == "level" else None
        )
        return TrieView(self.trie, *open_entries, scores_end, softmax_over, levels)

    def positions(self, items: Sequence[Item], path: str) -> Ints:
        """Returns the sorted positions of the entries of `items`. Errors call that list `path`."""
        if not len(items):
            return np.empty(0, np.int32)
        try:
            is_found, entries = self.catalog.look_up(items, self.prefix)
        except InvalidEntry as error:
            message = f"{path}[{error.index}] {error.reason}."
            raise InvalidRequest(message, path.partition("[")[0]) from error
        # What is not in the catalog is excluded already, but cannot be included.
        if path == "include" and not is_found.all():
            message = f"include names {quote(items[int(is_found.argmin())])}, which is no entry."
            raise InvalidRequest(message, path)
        return np.unique(self.trie.positions[entries])


def _find(query: Query, catalogs: Catalogs, prefix: Prefix) -> Catalog:
    if query.entries is not None:
        return catalogs.build(query.entries, prefix, query.skip_unspellable)
    assert query.name is not None
    return catalogs.get(query.name)


def _respelled(named: Catalog, catalogs: Catalogs, prefix: Prefix) -> Catalog:
    respelled = catalogs.build(named.objects(named.entries.after(NONE, named.size)), prefix, False)
    respelled.version = named.version
    return respelled


def _fits(catalog: Catalog, start: OutputStart) -> bool:
    """Only words change a prompt's last tokens. Tokens and markers follow it as it stands."""
    takes_space = catalog.has_words and not catalog.has_tokens
    return (
        catalog.has_text
        and catalog.serves(start.prefix)
        and (takes_space or not start.changes_prompt)
    )
