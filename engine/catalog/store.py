"""The named catalogs."""

import re
import threading
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from .. import limits
from ..arrays import NONE, Ints
from ..errors import InvalidRequest, ReadOnly, UnknownCatalog, nearest, quote
from ..kernels.host import give_back_memory
from ..options import Options
from ..recommender import ITEMS
from ..tokenizer.vocabulary import Prefix, Vocabulary
from .build import TOO_LARGE, Builder, check_name
from .catalog import Catalog
from .codebooks import Codebooks
from .entries.delta import Delta
from .entries.forms import Entries
from .entries.schema import Kind
from .entries.table import EntryTable
from .files.catalog_file import FileName, reading
from .patch import Patch, names_of
from .storage.adoption import Adoption, ReleaseFiles
from .storage.base import Role
from .storage.sources import CatalogSource
from .storage.version_store import VersionStore

_CURSOR = re.compile(r"[0-9]{1,18}")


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
    skipped: int  # entries that the last change left out, as unspellable or unknown
    skipped_sample: Sequence[str]  # the first few of those


@dataclass(frozen=True)
class Page:
    entries: list[dict[str, Any]]
    next: str | None  # the cursor of the following page
    version: int


class Catalogs:
    """Safe to use from any thread. Changes block, and a failed one leaves all as it was."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        max_bytes: int,
        codebooks: Sequence[Sequence[int]] = (),
        release: ReleaseFiles | None = None,
    ) -> None:
        """The release's files are read by `open`, unless the storage has what grew from them."""
        self._max_bytes = max_bytes
        levels = self.codebooks = Codebooks(codebooks, vocabulary)
        builder = self._builder = Builder(vocabulary, threading.Event())
        self._uploading = threading.Lock()  # One build at a time bounds the memory.

        # With `self` in here, a closed store would keep its memory until a garbage collection.
        def read(source: CatalogSource, taken: int) -> Catalog:
            return source.read(builder, levels, max_bytes - taken)

        self.versions = VersionStore(builder, Adoption(builder, release, read))
        self._pinned: Mapping[str, Catalog] = {}

    def open(self, options: Options, role: Role = "owner") -> None:
        """Loads the catalogs of `options.catalog_dir`, and of the sources. Raises `LoadError`."""
        folder, role = None, "follower" if options.catalog_dir_read_only else role
        if options.catalog_dir is not None:
            from .storage.folder import Folder

            folder = Folder(options.catalog_dir, role)
        self.versions.open(folder, role, may_move=options.reload_at_start)
        give_back_memory()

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
        search: str | None = None,
    ) -> Page:
        """Returns the entries with these `ids`, or else a page, as given and in catalog order.

        `search` keeps the entries that hold all its words. Its pages may be short, or empty.
        """
        catalog = self.get(name)
        table = catalog.entries
        if ids is None:
            found, following = _page(table, 100 if limit is None else limit, cursor, search)
        elif (limit, cursor, search) == (None, None, None):
            found, following = table.find(names_of(ids, catalog, "id")), None
        else:
            raise InvalidRequest("Give either ids, or limit, cursor and search.", "id")
        return Page(catalog.objects(found), following, catalog.version)

    def build(self, entries: Entries, prefix: Prefix, skip_unspellable: bool) -> Catalog:
        """Builds an unnamed catalog for one request."""
        return self._builder.build(entries, [prefix], self._max_bytes, skip_unspellable)

    # Changing

    def put(
        self,
        name: str,
        entries: Entries | FileName,
        prefixes: Sequence[str] | None = None,
        *,
        skip_unspellable: bool = False,
    ) -> CatalogInfo:
        """Creates or replaces a catalog. The old one serves until the new one is built.

        New ids that come without any attributes keep those that their items had.
        """
        self._check_writable()
        check_name(name)
        spellings = self._builder.prefixes(prefixes)
        with self._uploading:
            with reading(entries) as given:
                catalog = self._builder.build(given, spellings, self._room(name), skip_unspellable)
                if name == ITEMS:
                    self.codebooks.check_items(catalog, "entries")
            del given  # A file's table may be larger than its catalog.
            old = self.versions.get(name)
            if old and old.entries.schema and catalog.holds_only_ids and not catalog.entries.schema:
                catalog = self.versions.patch(name, partial(self._keep_attributes, name, catalog))
            else:
                self.versions.replace(name, catalog)
        give_back_memory()
        return _describe(name, catalog)

    def patch(
        self,
        name: str,
        upsert: Entries | FileName = (),
        delete: Sequence[object] = (),
        *,
        skip_unspellable: bool = False,
        skip_unknown: bool = False,
    ) -> CatalogInfo:
        """Upserts and deletes entries.

        An upsert replaces every entry with its id. If it has only attributes, it merges them
        instead.
        """
        self._check_writable()

        def apply() -> tuple[Catalog, Delta]:
            old, room = self.get(name), self._room(name)
            delta = patch.resolve(old, self._builder, room)
            new = old.patched(delta)
            if new.nbytes > room and len(delta.serials):
                raise InvalidRequest(TOO_LARGE, "upsert")
            if name == ITEMS and new.tries != old.tries:
                self.codebooks.check_items(new, "upsert")
            return new, delta

        with reading(upsert, needs_content=False) as entries:
            patch = Patch.read(entries, delete, skip_unspellable, skip_unknown)
            return _describe(name, self.versions.patch(name, apply))

    def delete(self, name: str) -> None:
        self._check_writable()
        self.versions.delete(name, check=lambda: self.get(name))

    def _keep_attributes(self, name: str, new: Catalog) -> tuple[Catalog, None]:
        from .carry_over import with_attributes_of

        if old := self.versions.get(name):
            new = with_attributes_of(old.entries.live_rows(), new)
        if new.nbytes > self._room(name):
            raise InvalidRequest(TOO_LARGE, "entries")
        return new, None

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


def _page(
    table: EntryTable, limit: int, cursor: str | None, search: str | None
) -> tuple[Ints, str | None]:
    """Returns a page's entries, and the cursor of the following page."""
    if not 1 <= limit <= limits.PAGE_ENTRIES:
        raise InvalidRequest(f"limit must be between 1 and {limits.PAGE_ENTRIES}.", "limit")
    if cursor is not None and not _CURSOR.fullmatch(cursor):
        message = f"cursor is {quote(cursor)}; give the next of an earlier page."
        raise InvalidRequest(message, "cursor")
    words = _words(search or "")
    span = limits.SEARCHED_ENTRIES if words else limit
    ahead = table.after(NONE if cursor is None else int(cursor), span + 1)
    found = ahead[:span]
    if words:
        from .entries.matching import with_words

        found = with_words(table, found, words, limit + 1)
    if len(found) > limit:
        return found[:limit], str(table.serials[found[limit - 1]])
    return found, str(table.serials[ahead[span - 1]]) if len(ahead) > span else None


def _words(search: str) -> list[str]:
    most_words, most_characters = limits.SEARCH_WORDS, limits.SEARCH_CHARACTERS
    if len(search) > most_characters or len(words := search.split()) > most_words:
        message = f"search takes up to {most_words} words, of {most_characters} characters in all."
        raise InvalidRequest(message, "search")
    return words


def _describe(name: str, catalog: Catalog) -> CatalogInfo:
    return CatalogInfo(
        name,
        catalog.version,
        catalog.size,
        catalog.attribute_kinds,
        catalog.prefixes,
        catalog.longest,
        catalog.nbytes,
        catalog.sample,
        *catalog.skipped,
    )
