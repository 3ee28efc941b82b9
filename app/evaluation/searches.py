"""Runs every case through the exact search, then through beams of each width and other rules."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ...engine.errors import HornbeamError, NoLegalOutput, Unavailable, quote
from ...engine.frontend.blocking import for_each
from ...engine.params import AnyPrompt, Params, RankParams
from ...engine.recommender import ITEMS
from ...engine.results import End, Entry, Output
from ..terminal import showing_progress
from .cases import Case, Key, key_of
from .rules import Rules
from .runs import EXACT, Found, Run, Runs

if TYPE_CHECKING:
    from ...engine.engine import Engine

# For beam search, a field of `RankParams` goes to `Params` if it has one, or else to the catalog.
_RANK_FIELDS = {field.name for field in fields(RankParams)} - {"n", "end", "max_rows"}
_SEARCH_FIELDS = _RANK_FIELDS & {field.name for field in fields(Params)}
_ARGUMENT_NAMES = {"catalog": "name", "candidates": "entries"}


Lists = dict[int, Found]  # by line; a case that failed has none
Find = Callable[[int, AnyPrompt, RankParams], Awaitable[Found]]


async def run_searches(
    engine: "Engine", cases: list[Case], widths: Sequence[int], rules: Rules, concurrency: int
) -> Runs:
    """Runs the exact search, each beam width and each other rule. Failures are added to the
    cases' problems.
    """
    searcher = _Searcher(engine, cases, concurrency)
    exact = await searcher.exact()
    beams = [await searcher.beams(width) for width in widths]
    return Runs(exact, beams, [await searcher.ranking(*rule) for rule in rules.items()])


async def run_against(engine: "Engine", name: str, cases: list[Case], concurrency: int) -> Run:
    return await _Searcher(engine, cases, concurrency).ranking(name, {})


class _Searcher:
    def __init__(self, engine: "Engine", cases: list[Case], concurrency: int) -> None:
        self._engine, self._concurrency = engine, concurrency
        self._ranked = [case for case in cases if case.request]  # less any that fail to rank
        self._exact: Lists = {}

    async def exact(self) -> Run:
        """Beams use its `end`, so this must run before them."""
        run = await self.ranking(EXACT, {})
        self._exact = run.lists
        self._ranked = [case for case in self._ranked if case.line in run.lists]
        await self._check_expected()
        return run

    async def beams(self, width: int) -> Run:
        run = await self._run(f"width {width}", partial(self._beam_search, width))
        return replace(run, width=width)

    async def ranking(self, name: str, changes: Mapping[str, Any]) -> Run:
        return await self._run(name, partial(self._rank, changes))

    async def _run(self, name: str, find: Find) -> Run:
        lists: Lists = {}
        rows: list[int] = []

        async def run(case: Case) -> None:
            try:
                lists[case.line] = await _find_alone(find, case, name)
            except Unavailable:
                raise
            except HornbeamError as error:
                case.problems.append(f"At {name}: " * (name != EXACT) + error.message)
            advance()

        with showing_progress(name, len(self._ranked)) as advance:
            for case in self._ranked[:1]:  # untimed, since it may compute a baseline
                with suppress(HornbeamError):
                    await _find_alone(find, case, name)
            self._engine.on_step, began = rows.append, time.perf_counter()
            await for_each(self._ranked, run, self._concurrency)
            self._engine.on_step, seconds = None, time.perf_counter() - began
        return Run(name, lists, sum(rows), seconds)

    async def _rank(
        self, changes: Mapping[str, Any], line: int, prompt: AnyPrompt, params: RankParams
    ) -> Found:
        ranking = await self._engine.rank(prompt, replace(params, **changes) if changes else params)
        entries = {key_of(result.entry): result.entry for result in ranking.results}
        return Found(list(entries.values()), ranking.proven, ranking.end)

    async def _beam_search(
        self, width: int, line: int, prompt: AnyPrompt, params: RankParams
    ) -> Found:
        end = self._exact[line].end
        result = await self._engine.generate(prompt, _as_beam_search(params, width, end))
        ids, proven = _ids(result.outputs)[: params.n], _ids(result.outputs[: result.proven or 0])
        return Found(ids, min(len(proven), len(ids)), end)

    async def _check_expected(self) -> None:
        """Checks that expected ids exist, asking the engine once about each that is in no list."""
        faults: dict[tuple[str | int, Key], str | None] = {}  # by catalog and id
        asked: dict[tuple[str | int, Key], tuple[Case, Entry]] = {}
        for case in self._ranked:
            catalog = _catalog_of(case)
            faults |= {(catalog, key): None for key in self._exact[case.line].keys}
            asked |= {(catalog, key): (case, entry) for key, entry in case.expected.items()}

        async def ask(place: tuple[str | int, Key]) -> None:
            faults[place] = await self._fault(*asked[place])

        await for_each([place for place in asked if place not in faults], ask, self._concurrency)
        for case in self._ranked:
            own = [faults[_catalog_of(case), key] for key in case.expected]
            case.problems += filter(None, own)
            case.is_scored = None in own

    async def _fault(self, case: Case, entry: Entry) -> str | None:
        """Returns why no search can find this id, or None. Exclusions and filters are ignored."""
        assert case.request
        prompt, params = case.request
        kept = {*_SEARCH_FIELDS, *_ARGUMENT_NAMES, "prefix", "end"} - {"exclude_history"}
        alone = RankParams(**{name: getattr(params, name) for name in kept}, include=[entry], n=1)
        try:
            [result] = (await self._engine.rank(prompt, alone)).results
        except NoLegalOutput:  # The entry exists, but the model rules it out.
            return None
        except HornbeamError as error:
            if error.param != "include":
                raise
            return f"expected {quote(entry)} is not in the catalog."
        if key_of(result.entry) == key_of(entry):
            return None
        return f"expected {quote(entry)} is no id; it spells the entry {quote(result.entry)}."


async def _find_alone(find: Find, case: Case, search: str) -> Found:
    """Runs a search with its own cache salt, so prompts cached earlier do not speed it up."""
    assert case.request
    prompt, params = case.request
    salted = replace(params, cache_salt=f"{search}: {params.cache_salt or ''}")
    return await find(case.line, prompt, salted)


def _ids(outputs: Sequence[Output]) -> list[Entry]:
    """Returns the outputs' ids, best first. As in ranking, aliases' probabilities add up."""
    aliases: dict[Key, list[Output]] = defaultdict(list)
    for output in outputs:
        for key in dict.fromkeys(map(key_of, output.entries or ())):  # Ids may share their tokens.
            aliases[key].append(output)

    def score(key: Key) -> float:
        likeliest = max(aliases[key], key=lambda output: output.cumulative_logprob)
        total = float(np.logaddexp.reduce([output.cumulative_logprob for output in aliases[key]]))
        # The total gets the length penalty of the likeliest alias.
        return likeliest.score and likeliest.score * (total / likeliest.cumulative_logprob)

    entries = {key_of(entry): entry for output in outputs for entry in output.entries or ()}
    return [entries[key] for key in sorted(aliases, key=score, reverse=True)]


def _catalog_of(case: Case) -> str | int:
    """Identifies the case's catalog: by name, or by line number if the case has candidates."""
    assert case.request
    params = case.request[1]
    return (params.catalog or ITEMS) if params.candidates is None else case.line


def _as_beam_search(params: RankParams, width: int, end: End) -> Params:
    values: dict[str, Any] = {name: getattr(params, name) for name in _RANK_FIELDS}
    own = {name: values.pop(name) for name in _SEARCH_FIELDS}
    args = {_ARGUMENT_NAMES.get(name, name): value for name, value in values.items()}
    args = {name: value for name, value in args.items() if value not in (None, [], (), {})}
    catalog = {"name": "catalog", "args": args | {"end": end}}
    return Params(beam_width=width, logits_processors=[catalog], **own)
