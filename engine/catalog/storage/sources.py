"""The files that a release's catalog is read from, at every start and reload."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ... import limits
from ...arrays import NONE
from ...digests import digest_of_file
from ...errors import HornbeamError, InvalidRequest, LoadError, quote
from ...recommender import ITEMS
from ..build import TOO_LARGE, Builder
from ..catalog import Catalog
from ..codebooks import Codebooks
from ..entries.spelling import Skipped
from ..files.catalog_file import reading

log = logging.getLogger(__name__)

_GROWTH = {".arrows": 6, ".parquet": 48}  # bytes of memory for one of a file; 16 for the others


@dataclass(frozen=True)
class CatalogSource:
    name: str
    entries: Path
    attributes: Path | None = None
    is_packed: bool = False  # `entries` is a recommender folder's snapshot.
    skip_unspellable: bool = False

    @cached_property
    def digests(self) -> tuple[str, str | None]:
        """Of the entries and of the attributes."""
        attributes = digest_of_file(self.attributes) if self.attributes else None
        return digest_of_file(self.entries), attributes

    @property
    def bytes_to_read(self) -> int:
        """About the most memory that it takes to read the files and carry patches over to them."""
        paths = filter(None, [self.entries, self.attributes])
        return sum(path.stat().st_size * _GROWTH.get(path.suffix.lower(), 16) for path in paths)

    def read(self, builder: Builder, codebooks: Codebooks, room: int) -> Catalog:
        """Builds a catalog of up to `room` bytes. Raises `LoadError`."""
        try:
            catalog = self._read_entries(builder, codebooks, room)
        except HornbeamError as error:
            flagged = error.message.replace(". skip_unspellable ", ". --skip-unspellable ")
            raise LoadError(flagged) from error
        self._log_entries(catalog)
        if self.attributes:
            catalog = self._join(catalog, self.attributes)
        if catalog.nbytes > room:
            raise LoadError(TOO_LARGE)
        if kinds := catalog.attribute_kinds:
            log.info("Catalog %s has the attributes %s", self.name, kinds)
        return catalog

    def _read_entries(self, builder: Builder, codebooks: Codebooks, room: int) -> Catalog:
        if self.is_packed:
            from .archive import read_file

            return read_file(self.entries, builder)
        with reading(self.entries) as given:
            catalog = builder.build(given, builder.prefixes(None), room, self.skip_unspellable)
            if self.name == ITEMS:
                codebooks.check_items(catalog, "entries")
        return catalog

    def _log_entries(self, catalog: Catalog) -> None:
        """Shows sample tokens, to check against the spelling in training."""
        sample = "; ".join(f"{names} after {prefix!r}" for prefix, names in catalog.sample.items())
        if len({tuple(names) for names in catalog.sample.values()}) == 1:
            sample = str(next(iter(catalog.sample.values())))
        log.info(
            "Catalog %s: %d entries from %s. The first has the tokens %s",
            *(self.name, catalog.size, self.entries, sample),
        )
        if (skipped := catalog.skipped).entries and not self.is_packed:
            log.warning(
                "Catalog %s: skipped %d of the entries in %s as unspellable, such as %s",
                *(self.name, skipped.entries, self.entries, ", ".join(map(quote, skipped.sample))),
            )

    def _join(self, bare: Catalog, path: Path) -> Catalog:
        from ..files.attributes import read_attributes

        rows = read_attributes(path)
        try:
            catalog, unknown = bare.joined(rows.names, rows.columns)
        except InvalidRequest as error:
            raise LoadError(f"{path}: {error.message}") from error
        skipped = Skipped(0, []).plus([rows.names[row].decode(errors="replace") for row in unknown])
        if skipped.entries == len(rows.names):
            [own] = catalog.labels(catalog.entries.after(NONE, 1))
            raise LoadError(
                f"{path}: no row has an id of the catalog {self.name}. The file's first is "
                f"{quote(skipped.sample[0])}, and the catalog's is {quote(own)}."
            )
        if len(catalog.entries.schema) > limits.ATTRIBUTES:
            raise LoadError(f"{path}: a catalog may have only {limits.ATTRIBUTES} attributes.")
        if skipped.entries:
            log.warning(
                "Catalog %s: %d rows of %s have unknown ids and were passed over, such as %s",
                *(self.name, skipped.entries, path, ", ".join(map(quote, skipped.sample))),
            )
        return catalog
