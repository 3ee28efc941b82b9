"""Entries as they were given, by column, and the index that finds them by name."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from ... import limits
from ...arrays import Array, Bools, Ints, offsets
from ...jit.decorators import compiled_without_gil, jit_helper
from ...jit.sorting import count_below
from ...results import Attributes, Entry
from .forms import TOKEN_IDS, TOKEN_NAMES, Content, Id
from .ragged import Ragged, hash_of
from .schema import Kind

if TYPE_CHECKING:
    from .attributes import Columns

NO_ID, INTEGER, STRING = range(3)
_ID_KINDS = {type(None): NO_ID, int: INTEGER, str: STRING}

# A *name* is what a request calls an entry, in bytes: its id, or else its text or its tokens.
# 7 and "7" are the same name, since a CSV file cannot tell them apart.
_TOKENS_BYTE = 0xFF  # starts a name made of tokens; no UTF-8 text has it
_TOKENS = bytes([_TOKENS_BYTE])
_ROW_BITS = 31
_LABEL_BYTES = 56  # of a Python string, beside its characters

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

    @cached_property
    def heaviest(self) -> Ints:
        """Item `n` is about the most memory that the labels and attributes of `n` rows take in a
        result. Past its end, each further row takes no more than the last.
        """
        has_no_id = self.id_kinds == NO_ID
        sizes = _LABEL_BYTES + self.ids.lengths + has_no_id * self.contents.lengths
        if self.attributes:
            sizes += self.attributes.result_bytes()
        return offsets(np.sort(sizes)[: -limits.RANK_RESULTS - 1 : -1])

    def scan(self, name: str, kind: Kind, read: Callable[["Columns"], Array], dtype: type) -> Array:
        """Returns what `read` makes of an attribute, or zeros if no row has one of this kind."""
        has_it = self.attributes and self.attributes.has(name, kind)
        return read(self.attributes) if self.attributes and has_it else np.zeros(len(self), dtype)

    def take(self, rows: Ints) -> "Rows":
        attributes = self.attributes and self.attributes.take(rows)
        ids, contents = self.ids.take(rows), self.contents.take(rows)
        return Rows(self.id_kinds[rows], ids, self.forms[rows], contents, attributes)

    # Reading

    def labels(self, rows: Ints, token_name: TokenNamer) -> list[Entry]:
        """Returns what outputs call these entries: the id, or else the content as it was given."""
        kinds = set(self.id_kinds[rows].tolist())
        if kinds == {STRING}:
            return list(map(bytes.decode, self.ids.read(rows)))
        if kinds == {INTEGER}:
            return list(map(int, self.ids.read(rows)))
        if kinds == {NO_ID} and (self.forms[rows] == TOKEN_IDS).all():
            return [*self.contents.take(rows).view(np.int32).lists()]
        pairs = zip(self._read_ids(rows), self.read_contents(rows, token_name), strict=True)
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
                self.read_contents(rows, token_name),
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

    def read_contents(self, rows: Ints, token_name: TokenNamer | None = None) -> list[Any]:
        """Without `token_name`, tokens that were given by name are ids too."""

        def decode(form: int, content: bytes) -> Any:
            if form < TOKEN_IDS:
                return content.decode()
            tokens = memoryview(content).cast("i").tolist()
            return list(map(token_name, tokens)) if token_name and form == TOKEN_NAMES else tokens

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

    def find(self, names: Ragged) -> Ints:
        """Returns [2, n]: an index into `names` and a row, for each row that has one of them."""
        ids, contents = self.ids, self.contents
        runs = ids.bounds, ids.values, contents.bounds, contents.values
        return _find(names.bounds, names.values, self.index, self.id_kinds, self.forms, *runs)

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


@compiled_without_gil
def _find(
    bounds: Ints,
    names: Array,
    index: Ints,
    id_kinds: Array,
    forms: Array,
    id_bounds: Ints,
    ids: Array,
    content_bounds: Ints,
    contents: Array,
) -> Ints:
    found = np.empty((2, 0), np.int64)
    for writes in False, True:  # The first round only counts.
        count = 0
        for number in range(len(bounds) - 1):
            name = names[bounds[number] : bounds[number + 1]]
            is_tokens = len(name) > 0 and name[0] == _TOKENS_BYTE
            name = name[int(is_tokens) :]
            hashed = hash_of(name)
            for key in index[count_below(index, hashed << _ROW_BITS) :]:
                if key >> _ROW_BITS != hashed:
                    break
                row = key & (1 << _ROW_BITS) - 1
                own, has_tokens = ids[id_bounds[row] : id_bounds[row + 1]], False
                if id_kinds[row] == NO_ID:
                    own = contents[content_bounds[row] : content_bounds[row + 1]]
                    has_tokens = forms[row] >= TOKEN_IDS
                if has_tokens == is_tokens and _are_equal(own, name):
                    if writes:
                        found[0, count], found[1, count] = number, row
                    count += 1
        found = found if writes else np.empty((2, count), np.int64)
    return found


@jit_helper
def _are_equal(first: Array, second: Array) -> bool:
    at = 0
    while at < min(len(first), len(second)) and first[at] == second[at]:
        at += 1
    return at == len(first) == len(second)
