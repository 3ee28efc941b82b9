"""The named catalogs."""

import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from ..errors import InvalidRequest, LoadError, Unavailable, UnknownCatalog, nearest, quote
from ..kernels.host import give_back_memory
from ..model.vocabulary import Prefix, Vocabulary
from ..options import Options
from .catalog import Catalog
from .entries import Entries

_NAME = re.compile(r"\w[\w.-]{0,127}")
_MOST_PREFIXES = 8


@dataclass(frozen=True)
class CatalogInfo:
    name: str
    entries: int
    prefixes: Sequence[str]
    longest: int  # tokens
    bytes: int
    sample: Mapping[str, list[str]]  # the first entry's token names under each prefix
    skipped: int  # entries that were left out, since the vocabulary cannot spell them
    skipped_sample: Sequence[str]  # the first few of those


class Catalogs:
    """Safe to use from any thread. Changes replace the whole mapping, so readers need no lock."""

    def __init__(self, vocabulary: Vocabulary, max_bytes: int) -> None:
        self._vocabulary, self._max_bytes = vocabulary, max_bytes
        self._catalogs: dict[str, Catalog] = {}
        self._changing = threading.Lock()
        self._is_closed = False

    @classmethod
    def open(cls, vocabulary: Vocabulary, options: Options) -> Self:
        if options.catalog_dir is not None:
            raise LoadError("--catalog-dir is not available yet.")
        return cls(vocabulary, options.max_catalog_bytes)

    def close(self) -> None:
        """Refuses further changes."""
        self._is_closed = True

    def put(
        self,
        name: str,
        entries: Entries,
        prefixes: Sequence[str] | None = None,
        *,
        skip_unspellable: bool = False,
    ) -> CatalogInfo:
        """Builds, which blocks, then swaps. A failure leaves the old catalog in place."""
        if not _NAME.fullmatch(name):
            message = f"{quote(name)} is no catalog name: use up to 128 letters, digits and _.-"
            raise InvalidRequest(message, "name")
        prefixes = ("", " ") if prefixes is None else prefixes
        if not 1 <= len(prefixes) <= _MOST_PREFIXES:
            raise InvalidRequest(f"prefixes takes 1 to {_MOST_PREFIXES} strings.", "prefixes")
        spellings = [Prefix(text) for text in prefixes]
        if " " in prefixes and not self._vocabulary.has_encoder:  # the default after a word
            spellings.append(Prefix(" ", before_markers=False))
        with self._changing:
            if self._is_closed:
                raise Unavailable("The engine has been shut down.")
            others = sum(old.nbytes for key, old in self._catalogs.items() if key != name)
            room = self._max_bytes - others
            catalog = Catalog(entries, spellings, self._vocabulary, room, skip_unspellable)
            self._catalogs = {**self._catalogs, name: catalog}
        give_back_memory()
        return _describe(name, catalog)

    def patch(
        self,
        name: str,
        upsert: Entries = (),
        delete: Sequence[object] = (),
        *,
        skip_unspellable: bool = False,
    ) -> CatalogInfo:
        raise InvalidRequest("Patches are not available yet.")

    def build(self, entries: Entries, prefix: Prefix, skip_unspellable: bool) -> Catalog:
        """A catalog for one request."""
        return Catalog(entries, [prefix], self._vocabulary, self._max_bytes, skip_unspellable)

    def get(self, name: str) -> Catalog:
        catalogs = self._catalogs
        if name not in catalogs:
            raise UnknownCatalog(f"There is no catalog {quote(name)}. {nearest(name, catalogs)}")
        return catalogs[name]

    def describe(self, name: str) -> CatalogInfo:
        return _describe(name, self.get(name))

    def delete(self, name: str) -> None:
        with self._changing:
            self.get(name)
            self._catalogs = {key: old for key, old in self._catalogs.items() if key != name}

    def list(self) -> list[CatalogInfo]:
        return [_describe(name, catalog) for name, catalog in sorted(self._catalogs.items())]


def _describe(name: str, catalog: Catalog) -> CatalogInfo:
    return CatalogInfo(
        name,
        catalog.size,
        catalog.prefixes,
        catalog.longest,
        catalog.nbytes,
        catalog.sample,
        catalog.skipped,
        catalog.skipped_sample,
    )
