"""Entries as they were given, by column, and the index that finds them by name."""

from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, count
from typing import TYPE_CHECKING, Any

import numpy as np

from ...arrays import Array, Bools, Ints, expand
from ...results import Attributes, Entry
from .forms import TOKEN_IDS, TOKEN_NAMES, Content, Id
from .ragged import Ragged

if TYPE_CHECKING:
    from .attributes import Columns

NO_ID, INTEGER, STRING = range(3)
_ID_KINDS = {type(None): NO_ID, int: INTEGER, str: STRING}

# A *name* is what a request calls an entry, in bytes: its id, or else its text or its tokens.
# 7 and "7" are the same name, since a CSV file cannot tell them apart.
_TOKENS = b"\xff"  # starts a name made of tokens; no UTF-8 text has this byte
_ROW_BITS = 31

TokenNamer = Callable[[int], str]


def name_of(value: Id | Content) -> bytes:
    if isinstance(value, list):
        return _TOKENS + to_bytes(value)
    return str(value).encode(errors="surrogatepass")  # A lone surrogate matches no entry.


def to_bytes(content: Content) -> bytes:
    return content.encode() if isinstance(content, str) else array("i", content).tobytes()


def encode_ids(ids: Sequence[Id | None]) -> tuple[Array, Ragged]:
    """Returns the `id_kinds` and `ids` columns of `Rows` for these ids."""
    kinds = np.fromiter(map(_ID_KINDS.__getitem__, map(type, ids)), np.uint8, len(ids))
    if not kinds.any():
        return kinds, Ragged(np.zeros(len(ids) + 1, np.int64), np.empty(0, np.uint8))
    given = ids if kinds.all() else ["" if name is None else name for name in ids]
    return kinds, Ragged.of_bytes(list(map(str.encode, map(str, given))))


@dataclass(frozen=True, eq=False)
class Rows:
    id_kinds: Array  # uint8: NO_ID, INTEGER or STRING
    ids: Ragged  # in UTF-8
    forms: Array  # uint8: TEXT and so on
    contents: Ragged  # text in UTF-8, or the bytes of int32 token ids
    attributes: "Columns | None"

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        attributes = None
        if any(part.attributes for part in parts):
            from .attributes import Columns

            attributes = Columns.join([part.attributes for part in parts], list(map(len, parts)))
        return Rows(
            np.concatenate([part.id_kinds for part in parts]),
            Ragged.join([part.ids for part in parts]),
            np.concatenate([part.forms for part in parts]),
            Ragged.join([part.contents for part in parts]),
            attributes,
        )

    def __len__(self) -> int:
        return len(self.forms)

    @cached_property
    def nbytes(self) -> int:
        """The size in bytes, including the name index."""
        attributes = self.attributes.nbytes if self.attributes else 0
        return 10 * len(self) + self.ids.nbytes + self.contents.nbytes + attributes

    def take(self, rows: Ints) -> "Rows":
        attributes = self.attributes and self.attributes.take(rows)
        ids, contents = self.ids.take(rows), self.contents.take(rows)
        return Rows(self.id_kinds[rows], ids, self.forms[rows], contents, attributes)

    # Reading

    def labels(self, rows: Ints, token_name: TokenNamer) -> list[Entry]:
        """Returns what outputs call these entries: the id, or else the content as it was given."""
        kinds = self.id_kinds[rows]
        if (kinds == STRING).all():
            return list(map(bytes.decode, self.ids.read(rows)))
        if (kinds == INTEGER).all():
            return list(map(int, self.ids.read(rows)))
        pairs = zip(self._read_ids(rows), self._read_contents(rows, token_name), strict=True)
        return [content if name is None else name for name, content in pairs]

    def read_attributes(self, rows: Ints) -> list[Attributes]:
        return self.attributes.read(rows) if self.attributes else [{} for _ in range(len(rows))]

    def objects(self, rows: Ints, token_name: TokenNamer) -> list[dict[str, Any]]:
        """Returns these entries as dicts, in the format of an upload."""
        fields = {TOKEN_IDS: "token_ids", TOKEN_NAMES: "tokens"}
        return [
            ({} if name is None else {"id": name})
            | {fields.get(form, "text"): content}
            | ({"attributes": attributes} if attributes else {})
            for name, form, content, attributes in zip(
                self._read_ids(rows),
                self.forms[rows].tolist(),
                self._read_contents(rows, token_name),
                self.read_attributes(rows),
                strict=True,
            )
        ]

    def names(self, rows: Ints) -> list[bytes]:
        names, kinds = self.ids.read(rows), self.id_kinds[rows]
        if not kinds.all():
            places = np.flatnonzero(kinds == NO_ID)
            are_tokens = (self.forms[rows[places]] >= TOKEN_IDS).tolist()
            contents = self.contents.read(rows[places])
            for at, is_tokens, content in zip(places.tolist(), are_tokens, contents, strict=True):
                names[at] = _TOKENS * is_tokens + content
        return names

    def _read_ids(self, rows: Ints) -> list[Id | None]:
        pairs = zip(self.id_kinds[rows].tolist(), self.ids.read(rows), strict=True)
        return [None if k == NO_ID else int(v) if k == INTEGER else v.decode() for k, v in pairs]

    def _read_contents(self, rows: Ints, token_name: TokenNamer) -> list[Any]:
        def decode(form: int, content: bytes) -> Any:
            if form < TOKEN_IDS:
                return content.decode()
            tokens = memoryview(content).cast("i").tolist()
            return tokens if form == TOKEN_IDS else list(map(token_name, tokens))

        return list(map(decode, self.forms[rows].tolist(), self.contents.read(rows)))

    # Finding

    @cached_property
    def index(self) -> Ints:
        """Sorted keys, one per row: the name's hash in the high bits, the row number below."""
        keys = self.ids.hashes()
        if not self.id_kinds.all():
            keys = np.where(self.id_kinds == NO_ID, self.contents.hashes(), keys)
        keys <<= _ROW_BITS
        keys |= np.arange(len(self))
        keys.sort()
        return keys

    def find(self, names: Collection[bytes]) -> Ints:
        """Returns the rows that have one of these names, each row once."""
        hashes = np.unique(Ragged.of_bytes([n.removeprefix(_TOKENS) for n in names]).hashes())
        lowest, mask = hashes << _ROW_BITS, (1 << _ROW_BITS) - 1
        bounds = self.index.searchsorted(lowest), self.index.searchsorted(lowest | mask, "right")
        rows = self.index[expand(*bounds)[1]] & mask
        found = compress(count(), map(names.__contains__, self.names(rows)))
        return rows[np.fromiter(found, np.int64)]

    @cached_property
    def namesakes(self) -> tuple[Ints, Ints]:
        """The rows whose name hash is not unique, and a number that identifies each one's name."""
        hashes = self.index >> _ROW_BITS
        is_repeat: Bools = np.zeros(len(self) + 1, np.bool_)
        is_repeat[1:-1] = hashes[1:] == hashes[:-1]
        rows = self.index[is_repeat[:-1] | is_repeat[1:]] & ((1 << _ROW_BITS) - 1)
        numbers: dict[bytes, int] = {}
        groups = np.empty(len(rows), np.int64)
        for start in range(0, len(rows), 4096):  # Other threads get the GIL in between.
            names = self.names(rows[start : start + 4096])
            groups[start : start + 4096] = list(map(numbers.setdefault, names, count(start)))
        return rows, groups
