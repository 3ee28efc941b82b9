"""The version of a catalog that a server holds under one name, with its log of patches."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..catalog import Catalog
from ..entries.delta import Delta
from .base import NOTHING, LogHead
from .origin import Origin

if TYPE_CHECKING:
    from .encoding import TokenizerFingerprint

# A merge is due when the overlay, or the log that a restart replays, has grown this large.
_LEAST_BACKLOG, _ENTRIES_PER_BACKLOG = 1024, 32
_LEAST_PATCHES, _ENTRIES_PER_PATCH = 64, 8192


@dataclass(frozen=True)
class CatalogVersion:
    catalog: Catalog | None = None  # None if it has been deleted
    head: LogHead = NOTHING  # as it was last read or written
    log: tuple[Delta, ...] = ()  # the patches since the head's snapshot
    # Whether the catalog equals the snapshot plus the log, so that a patch can be appended to the
    # log. False if it was read from a file, or rebuilt for another tokenizer or release.
    is_stored: bool = True
    origin: Origin = field(default_factory=Origin)
    # Set if another tokenizer spelled the catalog, which then cannot serve as it is.
    foreign: "TokenizerFingerprint | None" = None

    @property
    def version(self) -> int:
        return self.catalog.version if self.catalog else self.head.version

    @property
    def needs_storing(self) -> bool:
        """A catalog that is just as its files have it need not be."""
        return not self.is_stored and (self.head != NOTHING or self.version > 1)

    @property
    def needs_merge(self) -> bool:
        if not self.catalog or not self.log:
            return False
        size = self.catalog.size
        is_long = len(self.log) >= max(_LEAST_PATCHES, size // _ENTRIES_PER_PATCH)
        most = max(_LEAST_BACKLOG, size // _ENTRIES_PER_BACKLOG)
        return is_long or self.catalog.entries.backlog >= most
