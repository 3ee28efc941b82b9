"""Whether a catalog belongs to this release, and what becomes of one that does not.

Ids mean nothing to another model than their own. So a catalog that was stored, or that the last
release served, is adopted only if it grew from the same file, or if a reload asks for it.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from ...errors import InvalidRequest, LoadError, quote
from ...tokenizer.vocabulary import Vocabulary
from ..build import Builder
from ..catalog import Catalog
from .base import NOTHING, Damaged, OtherRelease, unreadable
from .origin import Origin
from .sources import CatalogSource
from .version import CatalogVersion

if TYPE_CHECKING:
    from .encoding import TokenizerFingerprint

log = logging.getLogger(__name__)


class ReleaseFiles(Protocol):
    model_digest: str | None
    sources: list[CatalogSource]

    def check_unchanged(self) -> None: ...


@dataclass(frozen=True)
class Policy:
    where: Callable[[str], str] = lambda _: "memory"  # names a catalog's place in the storage
    may_write: bool = True
    may_move: bool = False  # A reload was asked for.
    is_loading: bool = True  # Only then may files be read. Later they may be the next release's.


@dataclass
class _Loading:
    """What a start or a reload remembers, since it may adopt a catalog several times."""

    foreign: "TokenizerFingerprint | None" = None  # the last release's, if that is another
    deleted: set[tuple[str, int]] = field(default_factory=set)  # A reload brings these back.
    nbytes: dict[str, int] = field(default_factory=dict)
    filed: dict[str, Catalog] = field(default_factory=dict)
    rebuilt: dict[tuple[str, int], Catalog] = field(default_factory=dict)  # by name and version
    # The last version that was moved to this release, and the result.
    moved: dict[str, tuple[CatalogVersion, CatalogVersion]] = field(default_factory=dict)


class Adoption:
    def __init__(
        self,
        builder: Builder,
        release: ReleaseFiles | None,
        read: Callable[[CatalogSource, int], Catalog],
    ) -> None:
        """`read` builds a source's catalog. It is also told the bytes that the others take."""
        self._builder, self._release, self._read = builder, release, read
        self._model = release.model_digest if release else None
        self.sources = {source.name: source for source in release.sources} if release else {}
        self._loading = _Loading()

    def follow(self, vocabulary: Vocabulary, began: Mapping[str, CatalogVersion]) -> None:
        """Begins a reload. `began` is what the last release held then."""
        from .encoding import TokenizerFingerprint

        old, own = map(TokenizerFingerprint.of, (vocabulary, self._builder.vocabulary))
        self._loading.foreign = None if old == own else old
        self._loading.deleted = {(n, each.version) for n, each in began.items() if not each.catalog}

    def inherit(self, version: CatalogVersion) -> CatalogVersion:
        """Returns a version of the last release without its ties to that one's tokenizer."""
        if not (old := version.catalog):
            return version
        catalog = Catalog(self._builder.vocabulary, old.entries, old.tries, old.skipped)
        catalog.version = old.version
        return replace(version, catalog=catalog, foreign=self._loading.foreign)

    def check_files(self) -> None:
        """Raises `LoadError` if the release's files have changed since they were first seen."""
        if self._release:
            self._release.check_unchanged()

    def finish(self) -> None:
        self._loading = _Loading()

    def origin(self, name: str) -> Origin:
        source = self.sources.get(name)
        return Origin(self._model, *(source.digests if source else ()))

    def adopt(
        self, name: str, found: CatalogVersion, policy: Policy, serving: Catalog | None = None
    ) -> CatalogVersion:
        """Returns what this release serves in place of `found`. Raises `LoadError`."""
        if not found.catalog:
            is_due = policy.may_write and (name, found.version) in self._loading.deleted
            is_due = (is_due or found.head == NOTHING) and policy.is_loading
            return self._from_files(name, found) if is_due and name in self.sources else found
        if name in self.sources and found.head == NOTHING:  # No other process can have it.
            return self._move(name, found)
        if problem := self._problem(name, found, policy, serving):
            if not (policy.may_move and policy.may_write):
                raise OtherRelease(_refusal(name, problem, policy))
            if name in self.sources:
                return self._move(name, found)
        return self._keep(name, found, policy)

    def _from_files(self, name: str, found: CatalogVersion) -> CatalogVersion:
        loading = self._loading
        if (catalog := loading.filed.get(name)) is None:
            others = sum(size for other, size in loading.nbytes.items() if other != name)
            catalog = loading.filed[name] = self._read(self.sources[name], others)
            loading.nbytes[name] = catalog.nbytes
        catalog.version = found.head.version + 1
        origin = replace(self.origin(name), rows=catalog.entries.base)
        return CatalogVersion(catalog, found.head, is_stored=False, origin=origin)

    def _problem(
        self, name: str, found: CatalogVersion, policy: Policy, serving: Catalog | None
    ) -> str | None:
        assert found.catalog
        own, theirs, source = self.origin(name), found.origin, self.sources.get(name)
        if not source:
            is_other = own.model and theirs.model and own.model != theirs.model
            is_bound = is_other and found.catalog.holds_only_ids
            return "holds ids that were stored under another model" if is_bound else None
        if theirs == Origin():  # It was stored before catalogs knew their origin.
            from ..carry_over import could_come_from

            own_catalog = self._from_files(name, found).catalog if policy.is_loading else serving
            rows = found.catalog.entries.live_rows()
            if own_catalog and could_come_from(rows, own_catalog.entries.live_rows()):
                return None
            return f"has other entries than {source.entries}"
        if theirs.entries != own.entries:
            return f"was stored before {source.entries} changed"
        # Other attributes do no harm, so they concern only a writer that is loading them.
        is_taken_up = policy.is_loading and policy.may_write
        if is_taken_up and own.attributes not in (None, theirs.attributes):
            return f"was stored before {source.attributes} changed"
        return None

    def _keep(self, name: str, found: CatalogVersion, policy: Policy) -> CatalogVersion:
        assert found.catalog
        self._loading.nbytes[name] = found.catalog.nbytes
        if found.foreign:
            from .archive import build_again

            rebuilt, key = self._loading.rebuilt if policy.is_loading else {}, (name, found.version)
            try:
                if (catalog := rebuilt.get(key)) is None:
                    catalog = build_again(name, found.catalog, found.foreign, self._builder)
                    rebuilt[key] = catalog
            except Damaged as error:
                raise unreadable(name, policy.where(name), error) from error
            catalog.version = found.version
            found = CatalogVersion(catalog, found.head, is_stored=False, origin=found.origin)
        if not (policy.is_loading and policy.may_write):
            return found
        origin = replace(found.origin, model=self._model or found.origin.model)
        if found.origin == Origin() and name in self.sources:
            origin = self._from_files(name, found).origin
        return found if origin == found.origin else replace(found, is_stored=False, origin=origin)

    def _move(self, name: str, found: CatalogVersion) -> CatalogVersion:
        """Carries the changes in `found` over to the catalog of this release's files.

        If an earlier version has been moved already, only what has changed since is carried.
        """
        from ..carry_over import Changes, carry_over

        assert found.catalog
        earlier, new = self._loading.moved.get(name) or (None, self._from_files(name, found))
        assert new.catalog
        catalog, live = new.catalog, found.catalog.entries
        if not (earlier and earlier.version == found.version):
            rows = live.live_rows()
            base = earlier.catalog.entries.live_rows() if earlier and earlier.catalog else None
            namer = found.foreign.token_name if found.foreign else self._builder.vocabulary.name
            changes = Changes(base or found.origin.rows or rows, rows, namer, bool(earlier))
            try:
                catalog = carry_over(changes, catalog, self._builder)
            except InvalidRequest as error:
                what = f"The changes to the catalog {quote(name)} cannot be carried over."
                raise LoadError(f"{what} {error.message}") from error
            if catalog.skipped != new.catalog.skipped and catalog.skipped.entries:
                message = "Catalog %s: this release leaves out %d patched entries, such as %s."
                log.warning(message, name, *catalog.skipped)
        is_as_filed = catalog.entries.base is new.origin.rows and found.head == NOTHING
        catalog.version = 1 if is_as_filed else found.version + 1
        new = replace(new, catalog=catalog, head=found.head)
        self._loading.moved[name] = found, new
        return new


def _refusal(name: str, problem: str, policy: Policy) -> str:
    what = f"The stored catalog {quote(name)} {problem}, so it belongs to another release."
    if not policy.is_loading:
        return f"{what} Reload this server with the release that wrote it."
    if not policy.may_write:
        return f"{what} Reload or restart the writer first, and give this server the same files."
    return (
        f"{what} It is left as it is. Either add --reload-at-start, which carries its patches over "
        "to this release; or start the release that it belongs to; or give this one another "
        f"--catalog-dir, or move {policy.where(name)} away, to start without the patches."
    )
