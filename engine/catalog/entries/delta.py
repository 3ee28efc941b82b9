"""A resolved patch: its ids have been looked up and its entries tokenized."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ...arrays import Ints, offsets
from ...tokenizer.vocabulary import Prefix
from .ragged import Ragged
from .rows import Rows
from .spelling import Skipped


@dataclass(frozen=True)
class SpelledRows:
    """Entries, with their tokens under each prefix. Prefixes that spell alike share an object."""

    rows: Rows
    tokens: dict[Prefix, Ragged]
    skipped: Skipped

    def take(self, rows: Ints) -> "SpelledRows":
        take = cache(lambda tokens: tokens.take(rows))
        tokens = {prefix: take(tokens) for prefix, tokens in self.tokens.items()}
        return replace(self, rows=self.rows.take(rows), tokens=tokens)

    @staticmethod
    def join(parts: Sequence["SpelledRows"]) -> "SpelledRows":
        """Concatenates the parts. The result has the last part's `skipped`."""
        join = cache(Ragged.join)
        tokens = {p: join(tuple(part.tokens[p] for part in parts)) for p in parts[0].tokens}
        return SpelledRows(Rows.join([part.rows for part in parts]), tokens, parts[-1].skipped)


@dataclass(frozen=True)
class Delta:
    """The changes of one patch. Entries are named by serial number, which a merge preserves."""

    deleted: Ints
    serials: Ints  # per row of `written`: the replaced entry's serial, else a new, higher one
    written: SpelledRows

    @staticmethod
    def combine(deltas: Sequence["Delta"]) -> "Delta":
        """Returns one delta with the effect of all. For each entry, the last change wins."""
        if len(deltas) == 1:
            return deltas[0]
        named = [serials for delta in deltas for serials in (delta.deleted, delta.serials)]
        serials = np.concatenate(named)
        is_last = np.zeros(len(serials), np.bool_)
        is_last[len(serials) - 1 - np.unique(serials[::-1], return_index=True)[1]] = True
        counts = np.split(is_last, offsets(list(map(len, named)))[1:-1])
        kept = [part[mask] for part, mask in zip(named, counts, strict=True)]
        written = SpelledRows.join([delta.written for delta in deltas])
        rows = np.flatnonzero(np.concatenate(counts[1::2]))
        return Delta(np.concatenate(kept[::2]), np.concatenate(kept[1::2]), written.take(rows))
