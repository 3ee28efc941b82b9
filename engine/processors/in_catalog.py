"""The `catalog` constraint."""

from typing import Any, Literal

import numpy as np

from .. import limits
from ..arrays import Array, Bools, Ints
from ..catalog.catalog import Catalog
from ..errors import InvalidEntry, InvalidRequest, quote
from ..model.place import Place
from ..model.vocabulary import Prefix
from ..results import Entry
from .base import Constraint, Setting
from .mask import Mask

Item = str | int | list[int] | list[str] | dict[str, Any]


class InCatalog(Constraint):
    """Every output is an entry of the catalog called `name`, or one of `entries`."""

    closed = True

    def __init__(
        self,
        setting: Setting,
        name: str | None = None,
        entries: list[str | list[int] | list[str] | dict[str, Any]] | dict[str, Any] | None = None,
        prefix: str | None = None,
        end: Literal["eos", "none"] = "eos",
        include: list[Item] | None = None,
        exclude: list[Item] | None = None,
        skip_unspellable: bool = False,
    ) -> None:
        if (name is None) == (entries is None):
            raise InvalidRequest("give either name or entries.")
        if skip_unspellable and name is not None:
            raise InvalidRequest(
                "skip_unspellable goes with entries, or with the catalog's upload."
            )
        if max(len(items or ()) for items in (entries, include, exclude)) > limits.INLINE_ENTRIES:
            most = limits.INLINE_ENTRIES
            raise InvalidRequest(f"a request may list {most} entries; upload a larger catalog.")
        self._scores_end, self._end_tokens = end == "eos", setting.end_tokens
        if self._scores_end:
            setting.require_end_token()
        self.shows = setting.vocabulary.special_markers
        catalogs, place = setting.catalogs, setting.place
        self._prefix = place.prefix if prefix is None else Prefix(prefix)
        self._catalog = (
            catalogs.build(entries or (), self._prefix, skip_unspellable)
            if name is None
            else catalogs.get(name)
        )
        self.fits_place = prefix is None and _fits(self._catalog, place)
        if prefix is None and not self.fits_place:
            self._prefix = place.as_given.prefix
            if name is None and not self._catalog.serves(self._prefix):
                self._catalog = catalogs.build(entries or (), self._prefix, skip_unspellable)
        if name is None and (count := self._catalog.skipped):
            shown = ", ".join(map(quote, self._catalog.skipped_sample))
            self.warning = f"The catalog left out {count} that cannot be spelled, such as {shown}."
        self._trie = self._catalog.trie(self._prefix)
        self.longest = self._trie.longest + self._scores_end
        self.ends_without_token = not self._scores_end
        self.needs_beams = self._trie.is_nested and not self._scores_end

        # With `include`, the listed entries and nodes are the open ones; else the closed ones.
        self._lists_open = include is not None
        self._listed_entries = self._look_up(exclude or [], "exclude")
        if include is not None:
            self._listed_entries = np.setdiff1d(
                self._look_up(include, "include"), self._listed_entries
            )
        nodes, counts = np.unique(self._trie.paths(self._listed_entries), return_counts=True)
        self._listed_nodes = (
            nodes if self._lists_open else nodes[counts == self._trie.weights[nodes]]
        )

    def advance(self, states: Array, tokens: Ints) -> Array:
        return self._trie.step(states, tokens)

    def restrict(self, states: Array, mask: Mask) -> None:
        rows, children = self._children(states)
        legal = mask.empty()
        legal.allow(rows, self._trie.tokens(children))
        if self._scores_end:
            legal.set_ends(self._end_tokens, self._is_entry(states))
        mask.keep(legal)

    def ends(self, states: Array, tokens: Ints) -> tuple[Bools, Bools]:
        nodes = self._trie.step(states, tokens)
        return self._is_entry(nodes), self._trie.has_children(nodes)

    def runs(self, states: Array, limit: int) -> Ints:
        runs = np.full((len(states), limit), -1)
        rows, nodes = np.arange(len(states)), states
        for length in range(limit):
            owners, children = self._children(nodes)
            may_end = self._scores_end and self._is_entry(nodes[owners]).any()
            if may_end or not len(owners) or (np.diff(owners) == 0).any():
                return runs[:, :length]
            going = self._trie.has_children(children) | self._scores_end
            rows, nodes = rows[owners][going], children[going]
            runs[rows, length] = self._trie.tokens(nodes)
        return runs

    def lengths(self, states: Array) -> Ints:
        """[2, beams]: the fewest and the most tokens of the entries that each can still become."""
        return self._trie.spans[:, states] + self._scores_end

    def entries_of(self, outputs: list[list[int]]) -> list[list[Entry]]:
        """For complete outputs, from the first token that this constraint chose."""
        sequences = [tokens[:-1] if self._scores_end else tokens for tokens in outputs]
        found: list[dict[str, Entry]] = [{} for _ in outputs]
        for owner, entry in zip(*self._entries(self._trie.find(sequences)), strict=True):
            name = self._catalog.name(entry, sequences[owner])
            found[owner][repr(name)] = name  # An entry that is listed twice is reported once.
        return [list(names.values()) for names in found]

    def _children(self, nodes: Ints) -> tuple[Ints, Ints]:
        return self._open(*self._trie.children(nodes), self._listed_nodes)

    def _entries(self, nodes: Ints) -> tuple[Ints, Ints]:
        return self._open(*self._trie.entries(nodes), self._listed_entries)

    def _is_entry(self, nodes: Ints) -> Bools:
        return np.bincount(self._entries(nodes)[0], minlength=len(nodes)) > 0

    def _open(self, owners: Ints, items: Ints, listed: Ints) -> tuple[Ints, Ints]:
        if not len(listed) and not self._lists_open:
            return owners, items
        is_open = np.isin(items, listed, invert=not self._lists_open)
        return owners[is_open], items[is_open]

    def _look_up(self, items: list[Item], argument: str) -> Ints:
        if not items:
            return np.empty(0, np.int64)
        try:
            owners, entries = self._catalog.look_up(items, self._prefix)
        except InvalidEntry as error:
            raise InvalidRequest(f"{argument}[{error.index}] {error.reason}.") from error
        # What is not in the catalog is excluded already, but cannot be included.
        missing = np.setdiff1d(np.arange(len(items)), owners)
        if argument == "include" and len(missing):
            raise InvalidRequest(f"include names {quote(items[missing[0]])}, which is no entry.")
        return np.unique(entries)


def _fits(catalog: Catalog, place: Place) -> bool:
    """Only words take over a prompt's last space. Tokens and markers follow it as it stands."""
    takes_space = catalog.has_words and not catalog.has_tokens
    return (
        catalog.has_text and catalog.serves(place.prefix) and (takes_space or place.prompt is None)
    )
