"""A catalog at one version: its entries, and their trie for each prefix."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import limits
from ..arrays import NONE, Bools, Ints
from ..errors import InvalidEntry, InvalidRequest, quote
from ..jit.records import Struct
from ..meter import charge
from ..plain import plain, whole
from ..results import Attributes, Entry
from ..tokenizer.vocabulary import Prefix, Vocabulary
from .entries.delta import Delta
from .entries.forms import TEXT, TOKEN_IDS, Content, Parsed, read_entry
from .entries.ragged import Ragged
from .entries.rows import name_of
from .entries.schema import Kind
from .entries.spelling import Skipped, spell_contents
from .entries.table import EntryTable
from .index.aliases import find_aliases
from .index.scans import Scans
from .index.splice import splice
from .index.trie import Trie

if TYPE_CHECKING:
    from .entries.attributes import Columns

_MOST_COMPARED = 10_000  # entries of a patch. A larger one counts as changing every attribute.
_ALIAS_WORK = 64  # For each entry, finding aliases takes as long as reading so many bytes.
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Catalog:
    """Immutable, so a running request can keep one that has been patched or replaced."""

    version = 0  # until it gets a name

    def __init__(
        self,
        vocabulary: Vocabulary,
        entries: EntryTable,
        tries: dict[Prefix, Trie],
        skipped: Skipped,
    ) -> None:
        """Prefixes that spell every entry alike may share a trie."""
        self._vocabulary, self.entries, self.tries = vocabulary, entries, tries
        self.skipped = skipped  # by the change that made this version
        self._aliases: dict[Trie, Struct | None] = {}
        self._scans: dict[Trie, Scans] = {}
        self.size, counts = entries.size, entries.form_counts.tolist()
        self.has_text = sum(counts[:TOKEN_IDS]) > 0
        self.has_tokens = sum(counts[TOKEN_IDS:]) > 0  # given as ids or names
        self.has_words = counts[TEXT] > 0  # a text that no marker begins

    @property
    def first_trie(self) -> Trie:
        return next(iter(self.tries.values()))

    @property
    def prefixes(self) -> list[str]:
        return list(dict.fromkeys(prefix.text for prefix in self.tries))

    @property
    def attribute_kinds(self) -> dict[str, Kind]:
        return {name: each.kind for name, each in sorted(self.entries.schema.items())}

    @cached_property
    def nbytes(self) -> int:
        return self.entries.nbytes + sum(trie.nbytes for trie in set(self.tries.values()))

    @cached_property
    def sample(self) -> dict[str, list[str]]:
        """Returns the first entry's token names under each prefix."""
        first, name = self.entries.after(NONE, 1), self._vocabulary.name
        return {
            prefix.text: list(map(name, trie.sequences(trie.positions[first])[0]))
            for prefix, trie in self.tries.items()
            if prefix.before_all
        }

    @cached_property
    def healable_texts(self) -> list[str]:
        """Lists all entries, if they are text and few enough to be spelled anew for a request."""
        if self.has_tokens or not self.has_words or self.size > limits.HEALED_ENTRIES:
            return []
        return [entry["text"] for entry in self.objects(self.entries.after(NONE, self.size))]

    def prepare(self) -> None:
        """Fills the caches that a request on the event loop may read."""
        self.entries.find({b""})
        _ = self.holds_only_ids, self.entries.most_bytes(1)

    # Searching

    @cached_property
    def holds_only_ids(self) -> bool:
        """True if every entry is token ids, token names or added tokens, and none is prose."""
        if not self.has_text or (self.has_tokens and not self.has_words):
            return True
        vocabulary, tokens = self._vocabulary, self.first_trie.nodes["token"][1:-1]
        return all(
            vocabulary.pieces[token].isspace()
            for some in (tokens[:256], tokens)  # A few are enough to show prose.
            for token in set(np.flatnonzero(np.bincount(some)).tolist()) - vocabulary.added
        )

    def needs_end(self, trie: Trie) -> bool:
        """Whether `end: "auto"` scores an end. An id that begins no other is whole without one."""
        return trie.is_nested or not self.holds_only_ids

    @property
    def is_ready_to_rank(self) -> bool:
        """True once `aliases` has nothing left to work out."""
        return len(self._aliases) > 0

    def prepare_to_rank(self) -> None:
        """Finds the aliases. This waits for the first ranking, since nothing else needs them."""
        if not self._aliases:
            charge(_ALIAS_WORK * self.size)
            names = self.entries.shared_names()
            self._aliases = {
                trie: None if names is None else find_aliases(trie, names)
                for trie in set(self.tries.values())
            }

    def aliases(self, trie: Trie) -> Struct | None:
        """Returns an `Aliases` record, or None if no id has several entries."""
        self.prepare_to_rank()
        return self._aliases[trie]

    def scans(self, trie: Trie) -> Scans:
        return self._scans.get(trie) or self._scans.setdefault(trie, Scans(self.entries, trie))

    def serves(self, prefix: Prefix) -> bool:
        return self._find_trie(prefix) is not None

    def trie(self, prefix: Prefix) -> Trie:
        if (trie := self._find_trie(prefix)) is None:
            raise InvalidRequest(
                f"this catalog was tokenized for the prefixes {self.prefixes}, not for "
                f"{quote(prefix.text)}: pass one of those as prefix, or upload it with this one."
            )
        return trie

    # Reading

    @property
    def longest(self) -> int:
        """The most tokens that an entry has, under any prefix."""
        return max(trie.longest for trie in self.tries.values())

    def labels(self, entries: Ints) -> list[Entry]:
        """Returns what outputs call these entries."""
        return self.entries.labels(entries, self._vocabulary.name)

    def attributes(self, entries: Ints) -> list[Attributes] | None:
        """Returns None if no entry of the catalog has attributes."""
        return self.entries.attributes(entries) if self.entries.schema else None

    def contents(self, entries: Ints) -> list[Content]:
        """Returns each entry's text, or else its token ids."""
        return self.entries.contents(entries)

    def objects(self, entries: Ints) -> list[dict[str, Any]]:
        """Returns these entries as an upload would give them."""
        return self.entries.objects(entries, self._vocabulary.name)

    def read_item(self, item: Any, number: int) -> Parsed:
        """Reads an item of a list such as `exclude`, which is an id or else an entry."""
        item = item if type(item) is str else whole(item)
        if type(item) is int or (type(item) is str and item and self._vocabulary.tokenizer is None):
            return Parsed(item, TOKEN_IDS, [])
        parsed = read_entry(item, number, self._vocabulary)
        if type(parsed.content) is str and _SURROGATE.search(parsed.content):
            return parsed._replace(content=[])  # No entry has one, and no tokenizer takes it.
        if type(parsed.content) is not list:
            return parsed
        tokens = list(map(plain, parsed.content))
        if bad := [token for token in tokens if type(token) is not int]:
            raise InvalidEntry(number, f"holds {quote(bad[0])}, which is no token id")
        are_known = 0 <= min(tokens) <= max(tokens) < self._vocabulary.size
        return parsed._replace(content=tokens if are_known else [])  # No entry has the others.

    def look_up(self, items: Sequence[Any], prefix: Prefix) -> tuple[Bools, Ints]:
        """Returns which of `items` stand for some entry, and those entries, which may repeat.

        An item is an id; failing that, an entry's text or tokens.
        """
        # Most items are bare ids. Those need parsing only if no entry has that name.
        parsed = [None if _is_bare(it) else self.read_item(it, at) for at, it in enumerate(items)]
        names = [_name(p) if p else name_of(item) for item, p in zip(items, parsed, strict=True)]
        distinct = [name for name in dict.fromkeys(names) if name is not None]
        owners, entries = self.entries.locate(distinct)
        known = set(map(distinct.__getitem__, owners.tolist()))
        is_found = np.fromiter(map(known.__contains__, names), np.bool_, len(names))
        if is_found.all():
            return is_found, entries

        others, trie = np.flatnonzero(~is_found), self.trie(prefix)
        # Tokens are in the trie as they were given, with no prefix.
        spelt_as = prefix if self.has_text else Prefix("")
        contents = [(parsed[at] or self.read_item(items[at], at)).content for at in others.tolist()]
        spelled = spell_contents(contents, spelt_as, self._vocabulary)
        nodes, places = np.unique(trie.find([t or [] for t in spelled]), return_inverse=True)
        owners, more = trie.entries(nodes)
        is_found[others] = np.bincount(owners, minlength=len(nodes))[places] > 0
        return is_found, np.concatenate([entries, more])

    # Changing

    def patched(self, delta: Delta) -> "Catalog":
        entries, removed, added = self.entries.patched(delta)

        @cache
        def change(trie: Trie, tokens: Ragged) -> Trie:
            return splice(trie, removed, added, tokens, len(entries.rows))

        tries = {p: change(trie, delta.written.tokens[p]) for p, trie in self.tries.items()}
        catalog = Catalog(self._vocabulary, entries, tries, delta.written.skipped)
        changed = None
        if tries == self.tries:  # Only attributes have changed.
            catalog._aliases = self._aliases
            if self._scans and len(added) <= _MOST_COMPARED:
                changed = _changed_attributes(self.entries, entries, added)
        catalog._inherit_scans(self, changed)
        return catalog

    def joined(self, names: Sequence[bytes], columns: "Columns") -> tuple["Catalog", Ints]:
        """Gives the entries of each name that row of `columns`. Also returns the rows left over."""
        from .entries.attributes import Columns

        assert not self.entries.backlog, "Entries must be the rows of the base."
        base, (owners, entries) = self.entries.base, self.entries.locate(names)
        rows = np.full(len(base), NONE)
        rows[entries] = owners
        attributes = (base.attributes or Columns({})).overwritten(columns, rows)
        return self.with_attributes(attributes), np.setdiff1d(np.arange(len(names)), owners)

    def with_attributes(self, columns: "Columns") -> "Catalog":
        """Returns the same entries with other attributes. It must have no overlay."""
        rows = replace(self.entries.base, attributes=columns)
        table = EntryTable.of(rows, self.entries.serials)
        return Catalog(self._vocabulary, table, self.tries, self.skipped)

    def merged(self) -> "Catalog":
        """Returns the same catalog with no overlay and no deleted entries."""
        if not self.entries.backlog:
            return self
        entries, is_kept = self.entries.merged()
        numbers = is_kept.cumsum(dtype=np.int32) - np.int32(1)

        @cache
        def renumber(trie: Trie) -> Trie:
            return replace(trie, order=numbers[trie.order], positions=trie.positions[is_kept])

        tries = {prefix: renumber(trie) for prefix, trie in self.tries.items()}
        catalog = Catalog(self._vocabulary, entries, tries, self.skipped)
        catalog._aliases = {renumber(trie): aliases for trie, aliases in self._aliases.items()}
        catalog._inherit_scans(self, changed=set())
        return catalog

    def _inherit_scans(self, old: "Catalog", changed: set[str] | None) -> None:
        for prefix, trie in self.tries.items():
            if trie not in self._scans and (scans := old._scans.get(old.tries[prefix])):
                self._scans[trie] = scans.successor(self.entries, trie, changed)

    def _find_trie(self, prefix: Prefix) -> Trie | None:
        if not self.has_text:
            return self.first_trie
        if prefix not in self.tries and not (self.has_words or prefix.before_all):
            prefix = Prefix("")
        return self.tries.get(prefix)


def _changed_attributes(old: EntryTable, new: EntryTable, entries: Ints) -> set[str]:
    def cells(attributes: Attributes) -> set[tuple[str, str]]:
        return {(name, repr(value)) for name, value in attributes.items()}

    pairs = zip(old.attributes(entries), new.attributes(entries), strict=True)
    return {name for before, after in pairs for name, _ in cells(before) ^ cells(after)}


def _is_bare(item: Any) -> bool:
    return type(item) is int or (type(item) is str and item != "")


def _name(item: Parsed) -> bytes | None:
    """Tokens get no name. They also stand for entries with ids, and are found in the trie."""
    if item.id is not None:
        return name_of(item.id)
    return name_of(item.content) if item.form < TOKEN_IDS else None
