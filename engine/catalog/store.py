"""The named catalogs."""

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

from .. import limits
from ..arrays import NONE
from ..errors import InvalidRequest, ReadOnly, UnknownCatalog, nearest, quote
from ..kernels.host import give_back_memory
from ..options import Options
from ..tokenizer.vocabulary import Prefix, Vocabulary
from .build import TOO_LARGE, Builder
from .catalog import Catalog
from .entries.delta import Delta
from .entries.forms import Entries
from .entries.schema import Kind
from .patch import Patch, names_of
from .storage.base import Role
from .storage.version_store import VersionStore

_NAME = re.compile(r"\w[\w.-]{0,127}")
_CURSOR = re.compile(r"[0-9]{1,18}")
_MOST_PREFIXES = 8


@dataclass(frozen=True)
class CatalogInfo:
    name: str
    version: int
    entries: int
    attributes: Mapping[str, Kind]
    prefixes: Sequence[str]
    longest: int  # tokens
    bytes: int
    sample: Mapping[str, list[str]]  # the first entry's token names under each prefix
    skipped: int  # entries that the last change left out, since the vocabulary cannot spell them
    skipped_sample: Sequence[str]  # the first few of those


@dataclass(frozen=True)
class Page:
    entries: list[dict[str, Any]]
    next: str | None  # the cursor of the following page
    version: int


class Catalogs:
    """Safe to use from any thread. Changes block, and a failed one leaves all as it was."""

    def __init__(self, vocabulary: Vocabulary, max_bytes: int) -> None:
        self._vocabulary, self._max_bytes = vocabulary, max_bytes
        self._builder = Builder(vocabulary, threading.Event())
        self._uploading = threading.Lock()  # One build at a time bounds the memory.
        self.versions = VersionStore(self._builder)
        self._pinned: Mapping[str, Catalog] = {}

    @classmethod
    def open(cls, vocabulary: Vocabulary, options: Options) -> Self:
        """Creates the store and loads the catalogs in `options.catalog_dir`. Raises `LoadError`."""
        catalogs = cls(vocabulary, options.max_catalog_bytes)
        if options.catalog_dir is not None:
            role: Role = "follower" if options.catalog_dir_read_only else "owner"
            catalogs.versions.open_folder(options.catalog_dir, role)
        return catalogs

    def close(self) -> None:
        """Ends the builds that are under way, refuses further changes, and frees the folder."""
        self.versions.close()

    # Reading

    def get(self, name: str) -> Catalog:
        if (catalog := self._pinned.get(name) or self.versions.get(name)) is None:
            known = self.versions.catalogs()
            raise UnknownCatalog(f"There is no catalog {quote(name)}. {nearest(name, known)}")
        return catalog

    def pinned(self, name: str, catalog: Catalog) -> Self:
        """Returns a view of the store in which `name` stays this catalog, whatever changes."""
        view = copy(self)
        view._pinned = {name: catalog}
        return view

    def describe(self, name: str) -> CatalogInfo:
        return _describe(name, self.get(name))

    def entries(
        self,
        name: str,
        ids: Sequence[Any] | None = None,
        *,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> Page:
        """Returns the entries with these `ids`, or else a page, as given and in catalog order."""
        catalog, following = self.get(name), None
        table = catalog.entries
        if ids is not None:
            if limit is not None or cursor is not None:
                raise InvalidRequest("Give either ids, or limit and cursor.", "id")
            found = table.find(names_of(ids, catalog, "id"))
        else:
            limit = 100 if limit is None else limit
            if not 1 <= limit <= limits.PAGE_ENTRIES:
                raise InvalidRequest(f"limit must be between 1 and {limits.PAGE_ENTRIES}.", "limit")
            if cursor is not None and not _CURSOR.fullmatch(cursor):
                message = f"cursor is {quote(cursor)}; give the next of an earlier page."
                raise InvalidRequest(message, "cursor")
            found = table.after(NONE if cursor is None else int(cursor), limit + 1)
            if len(found) > limit:
                found, following = found[:limit], str(table.serials[found[limit - 1]])
        return Page(catalog.objects(found), following, catalog.version)

    def build(self, entries: Entries, prefix: Prefix, skip_unspellable: bool) -> Catalog:
        """Builds an unnamed catalog for one request."""
        return self._builder.build(entries, [prefix], self._max_bytes, skip_unspellable)

    # Changing

    def put(
        self,
        name: str,
        entries: Entries,
        prefixes: Sequence[str] | None = None,
        *,
        skip_unspellable: bool = False,
    ) -> CatalogInfo:
        """Creates or replaces a catalog. The old one serves until the new one is built."""
        self._check_writable()
        with self._built(name, entries, prefixes, skip_unspellable) as catalog:
            self.versions.replace(name, catalog)
        return _describe(name, catalog)

    def preload(
        self, name: str, entries: Entries, *, skip_unspellable: bool = False
    ) -> CatalogInfo:
        """Adds a catalog that is given again at every start. It is stored only once patched."""
        with self._built(name, entries, None, skip_unspellable) as catalog:
            self.versions.preload(name, catalog)
        return _describe(name, catalog)

    def patch(
        self,
        name: str,
        upsert: Entries = (),
        delete: Sequence[object] = (),
        *,
        skip_unspellable: bool = False,
    ) -> CatalogInfo:
        """Upserts and deletes entries.

        An upsert replaces every entry with its id. If it has only attributes, it merges them
        instead.
        """
        self._check_writable()
        patch = Patch.read(upsert, delete, skip_unspellable)

        def apply() -> tuple[Catalog, Delta]:
            old, room = self.get(name), self._room(name)
            delta = patch.resolve(old, self._builder, room)
            new = old.patched(delta)
            if new.nbytes > room and len(delta.serials):
                raise InvalidRequest(TOO_LARGE, "upsert")
            return new, delta

        return _describe(name, self.versions.patch(name, apply))

    def delete(self, name: str) -> None:
        self._check_writable()
        self.versions.delete(name, check=lambda: self.get(name))

    @contextmanager
    def _built(
        self, name: str, entries: Entries, prefixes: Sequence[str] | None, skip_unspellable: bool
    ) -> Iterator[Catalog]:
        if not _NAME.fullmatch(name):
            message = f"{quote(name)} is no catalog name: use up to 128 letters, digits and _.-"
            raise InvalidRequest(message, "name")
        prefixes = ("", " ") if prefixes is None else prefixes
        if not 1 <= len(prefixes) <= _MOST_PREFIXES:
            raise InvalidRequest(f"prefixes takes 1 to {_MOST_PREFIXES} strings.", "prefixes")
        spellings = [Prefix(text) for text in dict.fromkeys(prefixes)]
        if " " in prefixes and not self._vocabulary.has_encoder:  # the default after a word
            spellings.append(Prefix(" ", before_all=False))
        with self._uploading:
            yield self._builder.build(entries, spellings, self._room(name), skip_unspellable)
        give_back_memory()

    def _room(self, name: str) -> int:
        others = (catalog for key, catalog in self.versions.catalogs().items() if key != name)
        return self._max_bytes - sum(catalog.nbytes for catalog in others)

    def _check_writable(self) -> None:
        if self.versions.is_read_only:
            raise ReadOnly(
                "This server only follows its catalogs (--catalog-dir-read-only). Send the change "
                "to the one that writes the folder."
            )

    def list(self) -> list[CatalogInfo]:
        return [_describe(*item) for item in sorted(self.versions.catalogs().items())]


def _describe(name: str, catalog: Catalog) -> CatalogInfo:
    return CatalogInfo(
        name,
        catalog.version,
        catalog.size,
        {key: attribute.kind for key, attribute in sorted(catalog.entries.schema.items())},
        catalog.prefixes,
        max(trie.longest for trie in catalog.tries.values()),
        catalog.nbytes,
        catalog.sample,
        *catalog.skipped,
    )
