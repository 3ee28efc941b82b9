"""Snapshots and patches as bytes, in format 1. docs/formats.md describes it.

Each is an Arrow stream of one row, whose every column is a list, and then a checksum. So arrays of
different lengths fit in one file, and are used in place without a copy.
"""

import hashlib
import io
import json
import zlib
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from ...arrays import Array
from ...tokenizer.vocabulary import Prefix, Vocabulary
from ..catalog import Catalog
from ..entries.attributes import Columns
from ..entries.delta import Delta, SpelledRows
from ..entries.ragged import Ragged
from ..entries.rows import Rows, TokenNamer
from ..entries.spelling import Skipped
from ..entries.table import EntryTable
from ..index.trie import TRIE_NODE, Trie
from .base import Damaged
from .origin import Origin

_SPELLING_RULES = 2  # Bump when texts tokenize differently, so that stored catalogs are rebuilt.
_ATTRIBUTE, _SOURCE = "attribute.", "source."


@dataclass(frozen=True)
class TokenizerFingerprint:
    """What a snapshot knows of the tokenizer that it was built with."""

    digest: str
    names: Any = field(compare=False)  # an Arrow array: by token, its name

    @staticmethod
    def of(vocabulary: Vocabulary) -> "TokenizerFingerprint":
        names = list(map(vocabulary.name, range(vocabulary.size)))
        special = [sorted(vocabulary.special), sorted(vocabulary.special_markers)]
        rules = [_SPELLING_RULES, vocabulary.has_encoder, _rules(vocabulary.tokenizer)]
        digest = hashlib.sha256(json.dumps([names, special, rules]).encode()).hexdigest()
        return TokenizerFingerprint(digest, pa.array(names, pa.large_string()))

    @property
    def token_name(self) -> TokenNamer:
        names: list[str] = self.names.to_pylist()
        return names.__getitem__


@dataclass(frozen=True)
class Snapshot:
    tokenizer: TokenizerFingerprint
    entries: EntryTable
    tries: dict[Prefix, Trie]
    skipped: Skipped
    origin: Origin


def write_snapshot(
    catalog: Catalog, tokenizer: TokenizerFingerprint, origin: Origin, file: BinaryIO
) -> None:
    """Writes a snapshot of `catalog`, which must have no overlay."""
    entries, tries = catalog.entries, list(dict.fromkeys(catalog.tries.values()))
    arrays = {"serials": entries.serials, **_row_arrays(entries.base)}
    arrays["token_names"] = tokenizer.names
    if origin.rows:
        arrays |= {_SOURCE + name: array for name, array in _row_arrays(origin.rows).items()}
    for at, trie in enumerate(tries):
        arrays[f"trie.{at}.nodes"] = trie.nodes.view(np.uint8)
        arrays[f"trie.{at}.order"], arrays[f"trie.{at}.positions"] = trie.order, trie.positions
    facts = _facts(catalog.tries, tries, catalog.skipped)
    facts["tokenizer"] = tokenizer.digest
    facts["tries"] = [{"nested": t.nested, "most_shared": t.most_shared} for t in tries]
    if origin != Origin():
        facts["origin"] = {key: getattr(origin, key) for key in ("model", "entries", "attributes")}
    _write(arrays, facts, file)


def read_snapshot(data: memoryview) -> Snapshot:
    found = _Reader(data)
    tries = [
        Trie(
            found.numbers(f"trie.{at}.nodes", TRIE_NODE),
            found.numbers(f"trie.{at}.order", np.int32),
            found.numbers(f"trie.{at}.positions", np.int32),
            **counts,
        )
        for at, counts in enumerate(found.facts["tries"])
    ]
    source = found.rows(_SOURCE) if f"{_SOURCE}forms" in found.arrays else None
    return Snapshot(
        TokenizerFingerprint(found.facts["tokenizer"], found.arrays["token_names"]),
        EntryTable.of(found.rows(), found.numbers("serials", np.int64)),
        {prefix: tries[at] for prefix, at in found.prefixes().items()},
        Skipped(*found.facts["skipped"]),
        Origin(**found.facts.get("origin", {}), rows=source),
    )


def encode_patch(delta: Delta) -> bytes:
    written, file = delta.written, io.BytesIO()
    spellings = list(dict.fromkeys(written.tokens.values()))
    arrays = {"serials": delta.serials, **_row_arrays(written.rows), "deleted": delta.deleted}
    for at, tokens in enumerate(spellings):
        arrays |= _ragged_arrays(f"tokens.{at}", tokens)
    _write(arrays, _facts(written.tokens, spellings, written.skipped), file)
    return file.getvalue()


def decode_patch(data: bytes) -> Delta:
    found = _Reader(memoryview(bytearray(data)))
    prefixes = found.prefixes()
    spellings = {at: found.ragged(f"tokens.{at}", np.int32) for at in set(prefixes.values())}
    tokens = {prefix: spellings[at] for prefix, at in prefixes.items()}
    written = SpelledRows(found.rows(), tokens, Skipped(*found.facts["skipped"]))
    return Delta(found.numbers("deleted", np.int64), found.numbers("serials", np.int64), written)


def _rules(tokenizer: Any) -> Any:
    """Returns everything that decides how a tokenizer splits text, apart from its token names."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        return backend.to_str()
    model = getattr(tokenizer, "spm_target", None) or getattr(tokenizer, "sp_model", None)
    return [type(tokenizer).__name__, model.serialized_model_proto().hex() if model else None]


def _facts(by_prefix: dict[Prefix, Any], distinct: list[Any], skipped: Skipped) -> dict[str, Any]:
    prefixes = [[p.text, p.before_all, distinct.index(own)] for p, own in by_prefix.items()]
    return {"prefixes": prefixes, "skipped": skipped}


def _row_arrays(rows: Rows) -> dict[str, Any]:
    attributes = rows.attributes.arrays if rows.attributes else {}
    return (
        {"id_kinds": rows.id_kinds, "forms": rows.forms}
        | _ragged_arrays("ids", rows.ids)
        | _ragged_arrays("contents", rows.contents)
        | {_ATTRIBUTE + name: array for name, array in attributes.items()}
    )


def _ragged_arrays(name: str, ragged: Ragged) -> dict[str, Any]:
    return {f"{name}.bounds": ragged.bounds, f"{name}.values": ragged.values}


def _write(arrays: dict[str, Any], facts: dict[str, Any], file: BinaryIO) -> None:
    lists = [pa.LargeListArray.from_arrays([0, len(a)], pa.array(a)) for a in arrays.values()]
    batch = pa.record_batch(lists, list(arrays), metadata={"hornbeam": json.dumps(facts)})
    checked = _Checksummed(file)
    with pa.ipc.new_stream(checked, batch.schema) as stream:
        stream.write_batch(batch)
    file.write(checked.crc.to_bytes(4, "little"))


@dataclass
class _Checksummed:
    """A file wrapper that keeps a CRC of what is written. It has only what Arrow's writer needs."""

    file: BinaryIO
    crc: int = 0
    closed: bool = False

    def write(self, data: bytes) -> int:
        self.crc = zlib.crc32(data, self.crc)
        return self.file.write(data)


class _Reader:
    def __init__(self, data: memoryview) -> None:
        if len(data) <= 4 or zlib.crc32(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise Damaged("its data does not match its checksum")
        self._data, self._buffer = data, pa.py_buffer(data)
        batch = pa.ipc.open_stream(self._buffer).read_next_batch()
        self.facts = json.loads(batch.schema.metadata[b"hornbeam"])
        pairs = zip(batch.schema.names, batch.columns, strict=True)
        self.arrays = {name: column.values for name, column in pairs}

    def numbers(self, name: str, dtype: Any) -> Array:
        """Returns a column as a writable numpy view of the data. Arrow's own view is read-only."""
        array = self.arrays[name]
        if not len(array):
            return np.empty(0, dtype)
        start = array.buffers()[1].address - self._buffer.address
        return np.frombuffer(self._data[start : start + len(array) * array.type.byte_width], dtype)

    def ragged(self, name: str, dtype: Any) -> Ragged:
        bounds = self.numbers(f"{name}.bounds", np.int64)
        return Ragged(bounds, self.numbers(f"{name}.values", dtype))

    def rows(self, prefix: str = "") -> Rows:
        attributes = {
            name.removeprefix(prefix + _ATTRIBUTE): array
            for name, array in self.arrays.items()
            if name.startswith(prefix + _ATTRIBUTE)
        }
        return Rows(
            self.numbers(f"{prefix}id_kinds", np.uint8),
            self.ragged(f"{prefix}ids", np.uint8),
            self.numbers(f"{prefix}forms", np.uint8),
            self.ragged(f"{prefix}contents", np.uint8),
            Columns(attributes) if attributes else None,
        )

    def prefixes(self) -> dict[Prefix, int]:
        """Maps each prefix to the index of its trie (in a snapshot) or its tokens (in a patch)."""
        return {Prefix(text, before): at for text, before, at in self.facts["prefixes"]}
