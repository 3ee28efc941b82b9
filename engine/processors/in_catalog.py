"""The `catalog` constraint."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ..arrays import Array, Bools, Ints
from ..catalog.query.scope import Item, Query, Scope
from ..catalog.query.walk import TrieView
from ..errors import InvalidRequest
from ..params import Params
from ..results import End, Entry, SoftmaxOver
from .base import Constraint, Naming, Setting
from .mask import Mask
from .specs import Arguments

_FEW_IDS = 256


class InCatalog(Constraint):
    """Every output is an entry of the catalog called `name`, or one of `entries`."""

    closed = True
    opens_output = True
    longest: int
    trie: TrieView

    @classmethod
    def is_quick(cls, args: Arguments) -> bool:
        """Inline entries have to be spelled. A filter or the levels may take a pass over all."""
        scans = args.get("filter") is not None or args.get("softmax_over") == "level"
        if scans or args.get("entries") is not None:
            return False
        return _are_few_ids(args.get("include")) and _are_few_ids(args.get("exclude"))

    @classmethod
    def check_together(cls, each: Sequence[Arguments]) -> None:
        if any(args.get("softmax_over", "vocabulary") != "vocabulary" for args in each[1:]):
            message = "catalog: only the first catalog of a request may set softmax_over."
            raise InvalidRequest(message, "logits_processors")

    def __init__(
        self,
        setting: Setting,
        name: str | None = None,
        entries: list[str | list[int] | list[str] | dict[str, Any]] | dict[str, Any] | None = None,
        prefix: str | None = None,
        end: Literal["auto", "eos", "none", "boundary"] = "auto",
        include: list[Item] | None = None,
        exclude: list[Item] | None = None,
        skip_unspellable: bool = False,
        filter: dict[str, Any] | None = None,
        softmax_over: SoftmaxOver = "vocabulary",
    ) -> None:
        if (name is None) == (entries is None):
            raise InvalidRequest("give either name or entries.")
        if skip_unspellable and name is not None:
            raise InvalidRequest(
                "skip_unspellable goes with entries, or with the catalog's upload."
            )
        self.shows = setting.vocabulary.special_markers
        query = Query(
            name=name,
            entries=entries,
            prefix=prefix,
            include=include,
            exclude=exclude,
            filter=filter,
            skip_unspellable=skip_unspellable,
        )
        self.scope = scope = Scope(query, setting.catalogs, setting.output_start)
        self.end = scope.end(end, setting.output_start)
        self._end_tokens = setting.end_tokens
        self._check_end(self.end, setting)
        if self.end == "boundary":
            self.closers = setting.vocabulary.closers(setting.output_start.closers)
        self.trie = scope.view(self.end != "none", softmax_over)
        self.fits_start, self.warning = scope.fits_start, scope.warning
        self.beginnings = scope.beginnings(setting.output_start)
        self.longest = scope.trie.longest + self.trie.scores_end
        self.most_entries = scope.trie.most_shared
        self.entry_bytes = scope.catalog.entries.most_bytes
        self.ends_without_token = not self.trie.scores_end

    def _check_end(self, end: End, setting: Setting) -> None:
        if end != "none":
            setting.require_end_token()
        if end == "boundary":
            setting.vocabulary.require_tokenizer('end "boundary"')

    def check(self, params: Params) -> None:
        if self.trie.has_support and params.renormalize:
            raise InvalidRequest(
                "catalog: softmax_over and renormalize both say what a token's probability is a "
                "share of. Leave one out.",
                "renormalize",
            )
        if self.scope.trie.is_nested and not self.trie.scores_end and params.stochastic_beams:
            raise InvalidRequest(
                'catalog: some entries begin others, so under end "none" their probabilities '
                'overlap, and stochastic_beams cannot draw from them. Use end "eos".',
                "logits_processors",
            )
        if self.scope.trie.is_nested and not (self.trie.scores_end or params.uses_beams):
            raise InvalidRequest(
                'catalog: some entries begin others, which end "none" cannot choose between '
                'at width 1. Use end "eos", or a beam_width above 1.',
                "logits_processors",
            )

    def entries_of(self, outputs: list[list[int]]) -> Naming:
        sequences = [tokens[:-1] for tokens in outputs] if self.trie.scores_end else outputs
        owners, entries = self.trie.entries(self.scope.trie.find(sequences))
        catalog, version = self.scope.catalog, self.scope.catalog.version or None
        names, rows = catalog.labels(entries), owners.tolist()
        if rows == list(range(len(outputs))):
            return Naming([[name] for name in names], catalog.attributes(entries), version)
        found: list[dict[str, Entry]] = [{} for _ in outputs]
        for row, name in zip(rows, names, strict=True):
            found[row][repr(name)] = name  # An entry that is listed twice is reported once.
        named, firsts = np.unique(owners, return_index=True)
        attributes = dict(
            zip(named.tolist(), catalog.attributes(entries[firsts]) or (), strict=False)
        )
        by_output = list(map(attributes.get, range(len(outputs))))
        return Naming([list(each.values()) for each in found], by_output, version)

    # The step walks `trie` itself. These three are for a catalog beside a plugin or another one.

    def advance(self, states: Array, tokens: Ints) -> Array:
        places = np.arange(len(tokens))
        return self.scope.trie.follow(states, tokens, places, places + 1)

    def restrict(self, states: Array, mask: Mask) -> None:
        rows, children = self.trie.children(states)
        legal = mask.empty()
        legal.allow(rows, self.scope.trie.nodes["token"][children])
        if self.trie.scores_end:
            legal.set_ends(self._end_tokens, self.trie.is_entry(states))
        mask.keep(legal)

    def ends(self, states: Array, tokens: Ints) -> tuple[Bools, Bools]:
        nodes = self.advance(states, tokens)
        return self.trie.is_entry(nodes), self.scope.trie.has_children(nodes)


def _are_few_ids(items: object) -> bool:
    """A string that turns out to be no id is tokenized, so only short ones count."""
    if not isinstance(items, list | tuple) or len(items) > _FEW_IDS:
        return items is None
    return all(type(item) is int or (type(item) is str and len(item) <= 32) for item in items)
