"""Saves catalogs to a `Storage` and loads them. Imported only when there is one to read."""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress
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
from .base import NOTHING, Damaged, LogHead, Outdated, Storage, unreadable
from .encoding import (
    Snapshot,
    TokenizerFingerprint,
    decode_patch,
    encode_patch,
    read_snapshot,
    write_snapshot,
)
from .version import CatalogVersion

log = logging.getLogger(__name__)

_BATCH = 8192  # entries that are read back at once


class Archive:
    def __init__(self, storage: Storage, builder: Builder) -> None:
        self.storage, self._builder = storage, builder
        self._tokenizer = TokenizerFingerprint.of(builder.vocabulary)

    def write(self, name: str, snapshot: str, catalog: Catalog) -> None:
        write = partial(write_snapshot, catalog, self._tokenizer)
        self.storage.write_snapshot(name, snapshot, write)

    def commit(self, name: str, old: LogHead, new: LogHead, delta: Delta | None) -> None:
        self.storage.commit(name, old, new, encode_patch(delta) if delta else None)
        if old.snapshot not in (None, new.snapshot):
            self.storage.discard(name, old.snapshot)

    def catch_up(self, name: str, current: CatalogVersion) -> CatalogVersion:
        """Returns `current` brought up to date with what is stored. Raises `LoadError`."""
        while True:
            try:
                with suppress(Outdated):
                    return self._read(name, current)
            except (Damaged, OSError) as error:
                raise unreadable(name, self.storage.where(name), error) from error

    def _read(self, name: str, current: CatalogVersion) -> CatalogVersion:
        head, patches = self.storage.read_log(name, current.head)
        if head == current.head:
            return current
        if head.snapshot is None:
            return CatalogVersion(None, head)
        if head.continues(current.head) and not current.is_stored:
            return self._read(name, CatalogVersion(current.catalog, NOTHING))

        deltas = tuple(map(decode_patch, patches))
        if head.continues(current.head) and current.catalog:
            catalog, earlier = current.catalog, current.log
        else:
            snapshot = read_snapshot(self.storage.read_snapshot(name, head.snapshot))
            if snapshot.tokenizer.digest != self._tokenizer.digest:
                catalog = _build_again(name, snapshot, deltas, self._builder)
                catalog.version = head.version
                return CatalogVersion(catalog, head, is_stored=False)
            parts = snapshot.entries, snapshot.tries, snapshot.skipped
            catalog, earlier = Catalog(self._builder.vocabulary, *parts), ()
        if deltas:
            catalog = catalog.patched(Delta.combine(deltas))
        catalog.version = head.version
        return CatalogVersion(catalog, head, earlier + deltas)


def write_file(catalog: Catalog, vocabulary: Vocabulary, path: Path) -> None:
    """Saves a snapshot by itself, as a recommender folder holds one."""
    with path.open("wb") as file:
        write_snapshot(catalog, TokenizerFingerprint.of(vocabulary), file)


def read_file(path: Path, builder: Builder) -> Catalog:
    try:
        snapshot = read_snapshot(np.fromfile(path, np.uint8).data)
        if snapshot.tokenizer.digest != TokenizerFingerprint.of(builder.vocabulary).digest:
            return _build_again(str(path), snapshot, (), builder)
    except (Damaged, OSError) as error:
        cause = str(getattr(error, "strerror", error)).removesuffix(".")
        raise LoadError(f"Cannot read {path}: {cause}. Pack the model again.") from error
    return Catalog(builder.vocabulary, snapshot.entries, snapshot.tries, snapshot.skipped)


def _build_again(
    name: str, snapshot: Snapshot, deltas: tuple[Delta, ...], builder: Builder
) -> Catalog:
    """Rebuilds a catalog with the current tokenizer, from the entries as they were given."""
    log.warning("Catalog %s was spelled by another tokenizer or release, and is built again", name)
    table = snapshot.entries.patched(Delta.combine(deltas))[0] if deltas else snapshot.entries
    entries, token_names = np.flatnonzero(table.rows != NONE), snapshot.tokenizer.names
    token_name = token_names.to_pylist().__getitem__

    def objects() -> Iterator[dict[str, Any]]:
        for start in range(0, len(entries), _BATCH):
            yield from table.objects(entries[start : start + _BATCH], token_name)

    try:
        return builder.build(objects(), list(snapshot.tries), math.inf, False)
    except InvalidEntry as error:
        [label] = table.labels(entries[[error.index]], token_name)
        reason = error.reason.removesuffix(". skip_unspellable loads the rest")
        cause = f"it was stored with another tokenizer, and its entry {quote(label)} {reason}"
        raise Damaged(cause) from error
    except InvalidRequest as error:
        raise Damaged(f"it was stored with another tokenizer. {error.message}") from error
