"""Builds a catalog from the entries that a caller gives."""

import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress, islice
from typing import TYPE_CHECKING

import numpy as np

from .. import limits
from ..errors import InvalidEntry, InvalidRequest, Unavailable, quote
from ..tokenizer.vocabulary import Prefix, Vocabulary
from .catalog import Catalog
from .entries.delta import SpelledRows
from .entries.forms import TOKEN_IDS, Chunk, Entries, Flat, read_entries
from .entries.ragged import Ragged
from .entries.rows import NO_ID, Rows, encode_ids, to_bytes
from .entries.schema import Kind, mixed_kinds, one_too_many
from .entries.spelling import Spelling
from .entries.table import EntryTable
from .index.trie import Trie

if TYPE_CHECKING:
    from .entries.attributes import Columns

_NAME = re.compile(r"\w[\w.-]{0,127}")
_MOST_PREFIXES = 8
_BYTES_PER_TOKEN = 20  # At worst, each token has a trie node of its own.
TOO_LARGE = "The catalogs would outgrow --max-catalog-bytes: delete one, or raise it."


@dataclass(frozen=True)
class Builder:
    vocabulary: Vocabulary
    stopped: threading.Event  # ends the builds that are under way

    def prefixes(self, texts: Sequence[str] | None) -> list[Prefix]:
        """Returns the prefixes that a named catalog is spelled for."""
        texts = ("", " ") if texts is None else texts
        if not 1 <= len(texts) <= _MOST_PREFIXES:
            raise InvalidRequest(f"prefixes takes 1 to {_MOST_PREFIXES} strings.", "prefixes")
        prefixes = [Prefix(text) for text in dict.fromkeys(texts)]
        if " " in texts and not self.vocabulary.has_encoder:  # the default after a word
            prefixes.append(Prefix(" ", before_all=False))
        return prefixes

    def build(
        self, entries: Entries, prefixes: Sequence[Prefix], room: float, skip_unspellable: bool
    ) -> Catalog:
        """Builds a catalog. Refuses one whose estimated size is over `room` bytes."""
        if max(len(p.text) for p in prefixes) > (most := limits.CATALOG_PREFIX_CHARACTERS):
            raise InvalidRequest(f"A prefix takes at most {most} characters.", "prefixes")
        spelling = Spelling(prefixes, self.vocabulary)
        try:
            spelled = self.spell(entries, spelling, room)
            if spelling.skipped.entries and not (skip_unspellable and spelled.rows):
                raise spelling.refusal(offer_to_skip=bool(spelled.rows))
        except InvalidEntry as error:
            if not isinstance(entries, Mapping):
                raise
            name = next(islice(entries, error.index, None))
            raise InvalidEntry(error.index, error.reason, quote(name)) from None
        if not spelled.rows:
            raise InvalidRequest("A catalog needs at least one entry.", "entries")
        build = cache(lambda tokens: Trie.build(tokens, self.check_running))
        tries = {prefix: build(tokens) for prefix, tokens in spelled.tokens.items()}
        return Catalog(self.vocabulary, EntryTable.of(spelled.rows), tries, spelled.skipped)

    def spell(self, entries: Entries, spelling: Spelling, room: float) -> SpelledRows:
        """Reads and tokenizes entries. Unspellable ones are left out and noted in `spelling`."""
        parts: list[SpelledRows] = []
        kinds: dict[str, Kind] = {}
        try:
            for chunk in read_entries(entries, self.vocabulary):
                self.check_running()
                check_attributes(chunk.attributes, kinds, chunk.first)
                parts.append(part := _spell(chunk, spelling))
                room -= _estimate_bytes(part)
                if room < 0:
                    raise InvalidRequest(TOO_LARGE, "entries")
        except UnicodeEncodeError as error:
            message = f"An entry holds {quote(error.object)}, which has a lone surrogate."
            raise InvalidRequest(message, "entries") from error
        spelled = SpelledRows.join(parts or [_spell(Chunk(0, [], [], Flat([], [])), spelling)])
        return replace(spelled, skipped=spelling.skipped)

    def check_running(self) -> None:
        if self.stopped.is_set():
            raise Unavailable("The engine has been shut down.")


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        message = f"{quote(name)} is no catalog name: use up to 128 letters, digits and _.-"
        raise InvalidRequest(message, "name")


def check_attributes(columns: "Columns | None", kinds: dict[str, Kind], first: int) -> None:
    """Refuses attributes that conflict with other entries' `kinds`, and adds new ones to it."""
    if columns is None:
        return
    for name, (kind, _) in columns.schema().items():
        if kinds.setdefault(name, kind) != kind:
            reason = mixed_kinds(name, kind, kinds[name])
            raise InvalidEntry(first + columns.first_with(name), reason)
        if len(kinds) > limits.ATTRIBUTES:
            raise InvalidEntry(first + columns.first_with(name), one_too_many(name))


def _spell(chunk: Chunk, spelling: Spelling) -> SpelledRows:
    tokens, kept = spelling.spell(chunk)
    ids, forms, attributes = chunk.ids, np.array(chunk.forms, np.uint8), chunk.attributes
    if kept is not None:
        ids, forms = list(compress(ids, kept)), forms[kept]
        attributes = attributes and attributes.take(np.flatnonzero(kept))
    if isinstance(chunk.contents, Flat):
        contents = next(iter(tokens.values())).view(np.uint8)
    else:
        given = chunk.contents if kept is None else compress(chunk.contents, kept)
        contents = Ragged.of_bytes(list(map(to_bytes, given)))
    return SpelledRows(
        Rows(*encode_ids(ids), forms, contents, attributes), tokens, spelling.skipped
    )


def _estimate_bytes(part: SpelledRows) -> int:
    """Estimates a part's size, so that a far too large upload stops before it takes the memory."""
    rows, tokens = part.rows, sum(len(each.values) for each in set(part.tokens.values()))
    unnamed = int(rows.contents.lengths[(rows.id_kinds == NO_ID) & (rows.forms < TOKEN_IDS)].sum())
    attributes = rows.attributes.nbytes if rows.attributes else 0
    return tokens * _BYTES_PER_TOKEN + len(rows.ids.values) + unnamed + attributes
