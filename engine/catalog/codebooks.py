"""The codebooks that a recommender folder declares: each level's tokens, used by an item or not."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from ..arrays import offsets
from ..errors import InvalidRequest, quote
from ..tokenizer.vocabulary import Vocabulary
from .catalog import Catalog
from .index.levels import Levels
from .index.trie import Trie


class Codebooks:
    """If none is declared, a level's codebook is whatever a catalog has at that depth."""

    def __init__(self, tokens: Sequence[Sequence[int]], vocabulary: Vocabulary) -> None:
        for each in tokens:
            vocabulary.check_ids(each, "codebooks")
        self._tokens = [np.unique(np.array(each, np.int32)) for each in tokens]
        self._vocabulary = vocabulary
        self._levels = WeakKeyDictionary[Trie, Levels]()

    def levels(self, catalog: Catalog, trie: Trie) -> Levels:
        """Returns what `softmax_over: "level"` normalizes over."""
        if not self._tokens:
            return trie.levels
        if (levels := self._levels.get(trie)) is None:
            if misfit := self._misfit(catalog, trie):
                advice = 'For other entries than items, set softmax_over to "vocabulary".'
                raise InvalidRequest(f"{misfit} {advice}", "softmax_over")
            runs = [*self._tokens[: trie.longest], np.empty(0, np.int32)]
            records, bounds = trie.levels.records.copy(), offsets(list(map(len, runs)))
            records["first_token"], records["stop_token"] = bounds[:-1], bounds[1:]
            levels = self._levels.setdefault(trie, Levels(records, np.concatenate(runs)))
        return levels

    def check_items(self, catalog: Catalog, field: str) -> None:
        """Refuses an entry that is not one code of each level. It would spoil every request."""
        if self._tokens:
            trie = catalog.first_trie
            if misfit := self._misfit(catalog, trie, shortest=len(self._tokens)):
                raise InvalidRequest(misfit, field)

    def _misfit(self, catalog: Catalog, trie: Trie, shortest: int = 1) -> str | None:
        def entry(node: int) -> str:
            """An entry that ends at a node comes before those below it."""
            [label] = catalog.labels(trie.order[trie.nodes["first_entry"][[node]]])
            return f"The entry {quote(label)}"

        (records, used), count = trie.levels, len(self._tokens)
        bounds = [*records["first_node"].tolist(), len(trie.nodes) - 1]
        for depth, level in enumerate(records):
            if level["has_end"] and not shortest <= depth <= count:
                ends = trie.nodes["shortest"][bounds[depth] : bounds[depth + 1]] == depth
                whose = entry(bounds[depth] + int(ends.argmax()))
                return f"{whose} has {depth} tokens, and this recommender's items have {count}."
        for depth, (level, codebook) in enumerate(zip(records[:-1], self._tokens, strict=False)):
            if len(odd := np.setdiff1d(used[level["first_token"] : level["stop_token"]], codebook)):
                tokens = trie.nodes["token"][bounds[depth + 1] : bounds[depth + 2]]
                whose = entry(bounds[depth + 1] + int((tokens == odd[0]).argmax()))
                token, first = map(self._vocabulary.name, (odd[0], codebook[0]))
                return (
                    f"{whose} has {token} at level {depth} (from 0), where this recommender's "
                    f"codebook has {len(codebook)} tokens that begin with {first}. An entry holds "
                    "tokens, not code numbers."
                )
        return None
