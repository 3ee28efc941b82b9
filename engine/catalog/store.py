"""The named catalogs."""

import logging
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from .. import limits
from ..arrays import NONE
from ..errors import InvalidRequest, LoadError, ReadOnly, UnknownCatalog, nearest, quote
from ..kernels.host import give_back_memory
from ..options import Options
from ..recommender import ITEMS, ITEMS_FILE
from ..tokenizer.vocabulary import Prefix, Vocabulary
from .build import TOO_LARGE, Builder
from .catalog import Catalog
from .codebooks import Codebooks
from .entries.delta import Delta
from .entries.forms import Entries
from .entries.schema import Kind
from .entries.spelling import Skipped
from .files.catalog_file import FileName, reading
from .patch import Patch, names_of
from .storage.base import Role
from .storage.version_store import VersionStore

log = logging.getLogger(__name__)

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
        self, vocabulary: Vocabulary, max_bytes: int, codebooks: Sequence[Sequence[int]] = ()
    ) -> None:
        self._vocabulary, self._max_bytes = vocabulary, max_bytes
        self.codebooks = Codebooks(codebooks, vocabulary)
        self._builder = Builder(vocabulary, threading.Event())
        self._uploading = threading.Lock()  # One build at a time bounds the memory.
        self.versions = VersionStore(self._builder)
        self._pinned: Mapping[str, Catalog] = {}

    @classmethod
    def open(
        cls, vocabulary: Vocabulary, options: Options, codebooks: Sequence[Sequence[int]] = ()
    ) -> Self:
        """Creates the store and loads the catalogs in `options.catalog_dir`. Raises `LoadError`."""
        catalogs = cls(vocabulary, options.max_catalog_bytes, codebooks)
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
        entries: Entries | FileName,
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
        self, name: str, entries: Entries | FileName, *, skip_unspellable: bool = False
    ) -> CatalogInfo:
        """Adds a catalog that is given again at every start. It is stored only once patched."""
        with self._built(name, entries, None, skip_unspellable) as catalog:
            self.versions.preload(name, catalog)
        return _describe(name, catalog)

    def preload_items(self, folder: str) -> None:
        """Like `preload`, for the catalog of a recommender folder."""
        from .storage.archive import read_file

        packed = read_file(Path(folder, ITEMS_FILE), self._builder)
        if not self.versions.has_stored(ITEMS):
            self._preload(ITEMS, packed)
        elif (stored := self.versions.get(ITEMS)) and not stored.mostly_agrees_with(packed):
            raise LoadError(
                f"--catalog-dir has a catalog {ITEMS} whose tokens are not those of {folder}, so "
                "it belongs to another model. Give each release a --catalog-dir of its own."
            )
        else:
            log.warning("Catalog %s: --catalog-dir has changed it, and wins over %s", ITEMS, folder)

    def preload_attributes(self, name: str, path: Path) -> Skipped:
        """Joins a file to a preloaded catalog by id. Returns the rows whose ids it lacks."""
        from .files.attributes import read_attributes

        old, rows = self.get(name), read_attributes(path)
        try:
            catalog, unknown = old.joined(rows.names, rows.columns)
        except InvalidRequest as error:
            raise LoadError(f"{path}: {error.message}") from error
        skipped = Skipped(0, []).plus([rows.names[row].decode(errors="replace") for row in unknown])
        if skipped.entries == len(rows.names):
            [own] = catalog.labels(catalog.entries.after(NONE, 1))
            raise LoadError(
                f"{path}: no row has an id of the catalog {name}. The file's first is "
                f"{quote(skipped.sample[0])}, and the catalog's is {quote(own)}."
            )
        if len(catalog.entries.schema) > limits.ATTRIBUTES:
            raise LoadError(f"{path}: a catalog may have only {limits.ATTRIBUTES} attributes.")
        self._preload(name, catalog)
        return skipped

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

    @contextmanager
    def _built(
        self,
        name: str,
        entries: Entries | FileName,
        prefixes: Sequence[str] | None,
        skip_unspellable: bool,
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
            with reading(entries) as given:
                catalog = self._builder.build(given, spellings, self._room(name), skip_unspellable)
                if name == ITEMS:
                    self.codebooks.check_items(catalog, "entries")
            del given  # A file's table may be larger than its catalog.
            yield catalog
        give_back_memory()

    def _preload(self, name: str, catalog: Catalog) -> None:
        if catalog.nbytes > self._room(name):
            raise LoadError(TOO_LARGE)
        self.versions.preload(name, catalog)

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
        catalog.longest,
        catalog.nbytes,
        catalog.sample,
        *catalog.skipped,
    )
