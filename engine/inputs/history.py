"""From item ids to the prompt that a recommender was trained on."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ..catalog.catalog import Catalog
from ..catalog.entries.forms import Content
from ..catalog.entries.rows import name_of
from ..catalog.store import Catalogs
from ..core.request import SentIds
from ..errors import InvalidRequest, quote
from ..params import History, Params, Prompt, RankParams
from ..processors.specs import Arguments, arguments_of, catalog_spec
from ..recommender import ITEMS, Recommender
from .builder import Resources
from .defaults import first_catalog
from .prompt_format import PromptFormat
from .prompts import PromptReader

_FEW_IDS = 256
_USUAL_ITEMS = 32  # A history of up to so many that fits is measured only once.


@dataclass(frozen=True)
class ReadHistory:
    prompt: Prompt
    params: Params | RankParams  # with the history among its exclusions, if it asks for that
    catalogs: Catalogs  # in which the history's catalog stays at the version that was read
    ids: SentIds


def refuse_history_fields(params: Params | RankParams) -> None:
    for field in "skip_unknown", "exclude_history":
        if getattr(params, field):
            raise InvalidRequest(f"{field} needs history, not a prompt.", field)


class HistoryReader:
    def __init__(
        self, resources: Resources, recommender: Recommender, prompts: PromptReader
    ) -> None:
        self._info, self._registry = resources.model.info, resources.registry
        self._format = PromptFormat(recommender, resources.model.vocabulary)
        self._most_items, self._prompts = recommender.history_items, prompts

    def is_quick(self, history: History, params: Params | RankParams, catalogs: Catalogs) -> bool:
        """Returns whether reading it takes less time than a hop to another thread."""
        name = _catalog_arguments(params).get("name")
        catalog = catalogs.versions.get(name) if isinstance(name, str) else None
        has_no_text = catalog is not None and not catalog.has_text
        return has_no_text and self._format.skips_tokenizer and len(history.ids) <= _FEW_IDS

    def read(
        self, history: History, params: Params | RankParams, catalogs: Catalogs
    ) -> ReadHistory:
        if isinstance(params, Params):  # Its arguments are read below.
            specs = list(map(self._registry.check, params.logits_processors))
            params = replace(params, logits_processors=specs)
        args = _catalog_arguments(params)
        named = args.get("name")
        name = ITEMS if named is None else named  # Candidates are ranked after a history of items.
        if named is None and not (args and catalogs.versions.get(ITEMS)):
            raise InvalidRequest(
                "history needs a named catalog to look its ids up in, or a recommender folder as "
                "the model.",
                "history",
            )
        catalog = catalogs.get(name)
        _refuse_ids_as_candidates(args.get("entries"), catalog)
        distinct = list(dict.fromkeys(history.ids))
        known = _first_entries(distinct, catalog)
        unknown = [id for id in distinct if id not in known]
        if unknown and not (params.skip_unknown and known):
            advice = "Nor is any other." if params.skip_unknown else "skip_unknown leaves it out."
            message = f"history has {quote(unknown[0])}, which is no id of the catalog {name}."
            raise InvalidRequest(f"{message} {advice}", "history")

        entries = [known[id] for id in history.ids if id in known]
        prompt = self._newest_that_fit(entries, catalog, params, args.get("end", "auto"))
        if params.exclude_history:  # A candidate may have no id, and go by its text or tokens.
            contents = [] if named else catalog.contents(np.array(list(known.values())))
            params = _excluding(params, [*known, *contents])
        types = set(map(type, history.ids))
        id_type = types.pop() if named and len(types) == 1 else None
        sent = SentIds(id_type, unknown if params.skip_unknown else None)
        return ReadHistory(prompt, params, catalogs.pinned(name, catalog), sent)

    def _newest_that_fit(
        self, entries: list[int], catalog: Catalog, params: Params | RankParams, end: str
    ) -> Prompt:
        room = self._room(params, catalog, end)
        newest = catalog.contents(np.array(entries[-min(room, self._most_items or room) :]))

        @cache
        def prompt(count: int) -> Prompt:
            return self._format.prompt(newest[-count:], params.add_special_tokens is not False)

        return prompt(_most(lambda n: self._prompts.fits(prompt(n), params, room), len(newest)))

    def _room(self, params: Params | RankParams, catalog: Catalog, end: str) -> int:
        """Returns the most tokens of a prompt. A decoder's context must also hold the next item."""
        room = self._info.context
        if not self._info.is_encoder_decoder:
            trie = max(catalog.tries.values(), key=lambda trie: trie.longest)
            has_end = catalog.needs_end(trie) if end == "auto" else end != "none"
            room -= max(trie.longest + has_end, getattr(params, "max_tokens", None) or 0)
        kept = params.truncate_prompt_tokens or -1
        return max(1, room if kept == -1 else min(room, kept))


def _catalog_arguments(params: Params | RankParams) -> Arguments:
    if isinstance(params, RankParams):
        return arguments_of(catalog_spec(params))
    at = first_catalog(params)
    return {} if at is None else arguments_of(params.logits_processors[at])


def _first_entries(ids: Sequence[int | str], catalog: Catalog) -> dict[int | str, int]:
    """Maps each id that the catalog has to its entry. Of aliases, that is the first."""
    owners, entries = catalog.entries.locate(list(map(name_of, ids)))
    pairs = sorted(zip(entries.tolist(), owners.tolist(), strict=True), reverse=True)
    return {ids[owner]: entry for entry, owner in pairs}


def _refuse_ids_as_candidates(candidates: object, catalog: Catalog) -> None:
    """The model would score their digits as text."""
    if isinstance(candidates, list) and not catalog.has_words:
        bare = [item for item in candidates[:_FEW_IDS] if type(item) in (int, str)]
        if ids := list(_first_entries(list(dict.fromkeys(bare)), catalog)):
            advice = "To rank some items by id, send them as include."
            raise InvalidRequest(f"{quote(ids[0])} is an item's id. {advice}", "candidates")


def _most(fits: Callable[[int], bool], count: int) -> int:
    """Returns the greatest number up to `count` that fits, or else 1. It tries none far above."""
    low, high = 0, min(count, _USUAL_ITEMS)
    while fits(high):
        if high == count:
            return count
        low, high = high, min(count, 2 * high)
    return max(1, low + bisect_left(range(low + 1, high), True, key=lambda n: not fits(n)))


def _excluding(params: Params | RankParams, items: list[int | Content]) -> Params | RankParams:
    if isinstance(params, RankParams):
        return replace(params, exclude=[*params.exclude, *items])
    specs, at = list(params.logits_processors), first_catalog(params)
    assert at is not None
    args = dict(arguments_of(specs[at]))
    args["exclude"] = [*(args.get("exclude") or ()), *items]
    specs[at] = {"name": "catalog", "args": args}
    return replace(params, logits_processors=specs)
