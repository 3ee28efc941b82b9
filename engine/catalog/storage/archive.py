"""Saves catalogs to a `Storage` and loads them. Imported only when there is one to read."""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays import NONE
from ...errors import InvalidEntry, InvalidRequest, LoadError, quote
from ...tokenizer.vocabulary import Vocabulary
from ..build import Builder
from ..catalog import Catalog
from ..entries.delta import Delta
from .base import Damaged, LogHead, OtherRelease, Outdated, Storage, unreadable
from .encoding import (
    TokenizerFingerprint,
    decode_patch,
    encode_patch,
    read_snapshot,
    write_snapshot,
)
from .origin import Origin
from .version import CatalogVersion

log = logging.getLogger(__name__)

_BATCH = 8192  # entries that are read back at once


class Archive:
    def __init__(self, storage: Storage, vocabulary: Vocabulary) -> None:
        self.storage, self._vocabulary = storage, vocabulary
        self._tokenizer = TokenizerFingerprint.of(vocabulary)
        # By name: a snapshot that is not worth reading again, and the message that says why.
        self.refused: dict[str, tuple[str | None, str]] = {}

    def write(self, name: str, snapshot: str, catalog: Catalog, origin: Origin) -> None:
        write = partial(write_snapshot, catalog, self._tokenizer, origin)
        self.storage.write_snapshot(name, snapshot, write)

    def commit(self, name: str, old: LogHead, new: LogHead, delta: Delta | None) -> None:
        self.storage.commit(name, old, new, encode_patch(delta) if delta else None)
        if old.snapshot not in (None, new.snapshot):
            self.storage.discard(name, old.snapshot)

    def read(self, name: str, known: CatalogVersion) -> CatalogVersion:
        """Returns `known` brought up to date with what is stored. Raises `LoadError`."""
        while True:
            try:
                with suppress(Outdated):
                    return self._read(name, known)
            except (Damaged, OSError) as error:
                raise unreadable(name, self.storage.where(name), error) from error

    def _read(self, name: str, known: CatalogVersion) -> CatalogVersion:
        head, patches = self.storage.read_log(name, known.head)
        if head == known.head:
            return known
        if name in self.refused and head.snapshot == self.refused[name][0]:
            raise OtherRelease(self.refused[name][1])
        if head.version < known.head.version:
            raise LoadError(
                f"The catalog {quote(name)} was at version {known.head.version}, and "
                f"{self.storage.where(name)} has lost that. Put the folder back, or restart to "
                "take it as it is."
            )
        if head.snapshot is None:
            return CatalogVersion(None, head)
        if head.continues(known.head) and not known.is_stored:
            return self._read(name, CatalogVersion())

        if not (head.continues(known.head) and known.catalog):
            snapshot = read_snapshot(self.storage.read_snapshot(name, head.snapshot))
            catalog = Catalog(self._vocabulary, snapshot.entries, snapshot.tries, snapshot.skipped)
            foreign = None if snapshot.tokenizer == self._tokenizer else snapshot.tokenizer
            known = CatalogVersion(catalog, origin=snapshot.origin, foreign=foreign)
        assert known.catalog
        deltas = tuple(map(decode_patch, patches))
        catalog = known.catalog.patched(Delta.combine(deltas)) if deltas else known.catalog
        catalog.version = head.version
        return replace(known, catalog=catalog, head=head, log=known.log + deltas)


def write_file(catalog: Catalog, vocabulary: Vocabulary, path: Path) -> None:
    """Saves a snapshot by itself, as a recommender folder holds one."""
    with path.open("wb") as file:
        write_snapshot(catalog, TokenizerFingerprint.of(vocabulary), Origin(), file)


def read_file(path: Path, builder: Builder) -> Catalog:
    try:
        snapshot = read_snapshot(np.fromfile(path, np.uint8).data)
        catalog = Catalog(builder.vocabulary, snapshot.entries, snapshot.tries, snapshot.skipped)
        if snapshot.tokenizer != TokenizerFingerprint.of(builder.vocabulary):
            return build_again(str(path), catalog, snapshot.tokenizer, builder)
    except (Damaged, OSError) as error:
        cause = str(getattr(error, "strerror", error)).removesuffix(".")
        raise LoadError(f"Cannot read {path}: {cause}. Pack the model again.") from error
    return catalog


def build_again(
    name: str, catalog: Catalog, tokenizer: TokenizerFingerprint, builder: Builder
) -> Catalog:
    """Builds a catalog that `tokenizer` has spelled anew, from the entries as they were given."""
    log.warning("Catalog %s was spelled by another tokenizer or release, and is built again", name)
    table, token_name = catalog.entries, tokenizer.token_name
    entries = np.flatnonzero(table.rows != NONE)

    def objects() -> Iterator[dict[str, Any]]:
        for start in range(0, len(entries), _BATCH):
            yield from table.objects(entries[start : start + _BATCH], token_name)

    try:
        return builder.build(objects(), list(catalog.tries), math.inf, False)
    except InvalidEntry as error:
        [label] = table.labels(entries[[error.index]], token_name)
        reason = error.reason.removesuffix(". skip_unspellable loads the rest")
        cause = f"it was stored with another tokenizer, and its entry {quote(label)} {reason}"
        raise Damaged(cause) from error
    except InvalidRequest as error:
        raise Damaged(f"it was stored with another tokenizer. {error.message}") from error
