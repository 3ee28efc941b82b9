"""Runs every case through the exact search, then through beams of each width and other rules."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.progress import Progress

from ...engine.errors import HornbeamError, LoadError, NoLegalOutput, Unavailable, quote
from ...engine.frontend.blocking import for_each
from ...engine.params import Params, Prompt, RankParams
from ...engine.results import End, Entry, Output
from ..terminal import progress_bar
from .cases import Case, Key, key_of
from .metrics import Comparison, Evaluation, Problem, SearchMetrics, paired_difference, quality
from .rules import Rules

if TYPE_CHECKING:
    from ...engine.engine import Engine

# For beam search, a field of `RankParams` goes to `Params` if it has one, or else to the catalog.
_RANK_FIELDS = {field.name for field in fields(RankParams)} - {"n", "end", "max_rows"}
_SEARCH_FIELDS = _RANK_FIELDS & {field.name for field in fields(Params)}
_ARGUMENT_NAMES = {"catalog": "name", "candidates": "entries"}


@dataclass(frozen=True)
class Found:
    """The ranked list that one search found for one case."""

    keys: list[Key]
    proven: int
    end: End


Lists = dict[int, Found]  # by line; a case that failed has none
Find = Callable[[int, Prompt, RankParams], Awaitable[Found]]
_EXACT, _NOTHING = "exact", Found([], 0, "none")


@dataclass(frozen=True)
class _Run:
    """One search over all the cases."""

    lists: Lists
    qualities: list[Sequence[float]]  # every case's recall, then every one's NDCG, and then MRR
    rows: int
    seconds: float


def read_widths(values: Sequence[str], most: int) -> list[int]:
    words = [word for value in values for word in value.strip("[]").replace(",", " ").split()]
    for word in words:
        if not (word.isdecimal() and len(word) < 20 and 1 <= int(word) <= most):
            raise LoadError(
                f"--widths takes numbers from 1 to the --max-beam-width of {most}, as in 10,20,50; "
                f"{quote(word)} is none."
            )
    return sorted(set(map(int, words)))


async def evaluate(
    engine: "Engine",
    cases: list[Case],
    widths: Sequence[int],
    rules: Rules,
    k: int,
    concurrency: int,
) -> Evaluation:
    """Measures the exact search, each beam width and each other rule. Failures are added to the
    cases' problems.
    """
    with progress_bar() as bar:
        evaluator = _Evaluator(engine, cases, k, concurrency, bar)
        searches = [await evaluator.exact(), *[await evaluator.beams(width) for width in widths]]
        comparisons = [await evaluator.compare(*rule) for rule in rules.items()]
    problems = [Problem(case.line, message) for case in cases for message in case.problems]
    return Evaluation(searches, comparisons, k, len(cases), problems)


class _Evaluator:
    def __init__(
        self, engine: "Engine", cases: list[Case], k: int, concurrency: int, bar: Progress
    ) -> None:
        self._engine, self._cases, self._k = engine, cases, k
        self._concurrency, self._bar = concurrency, bar
        self._ranked = [case for case in cases if case.request]  # less any that fail to rank
        self._exact = _Run({}, [], 0, 0.0)

    async def exact(self) -> SearchMetrics:
        """This must run first: the others are compared with it, and beams use its `end`."""
        run = self._exact = await self._run(_EXACT, partial(self._rank, {}))
        self._ranked = [case for case in self._ranked if case.line in run.lists]
        await self._check_expected()
        return self._means(None, run)

    async def beams(self, width: int) -> SearchMetrics:
        run = await self._run(f"width {width}", partial(self._beam_search, width))
        return self._means(width, run)

    async def compare(self, rule: str, changes: Mapping[str, Any]) -> Comparison:
        run = await self._run(rule, partial(self._rank, changes))
        gains = map(paired_difference, run.qualities, self._exact.qualities)
        return Comparison(rule, self._means(None, run), *gains)

    async def _run(self, name: str, find: Find) -> _Run:
        lists: Lists = {}
        rows: list[int] = []

        async def run(case: Case) -> None:
            try:
                lists[case.line] = await _find_alone(find, case, name)
            except Unavailable:
                raise
            except HornbeamError as error:
                case.problems.append(f"At {name}: " * (name != _EXACT) + error.message)
            self._bar.advance(task)

        task = self._bar.add_task(name, total=len(self._ranked))
        for case in self._ranked[:1]:  # untimed, since it may compute a baseline
            with suppress(HornbeamError):
                await _find_alone(find, case, name)
        self._engine.on_step, began = rows.append, time.perf_counter()
        await for_each(self._ranked, run, self._concurrency)
        self._engine.on_step, seconds = None, time.perf_counter() - began
        each = (quality(lists.get(c.line, _NOTHING).keys, c.expected, self._k) for c in self._cases)
        return _Run(lists, list(zip(*each, strict=True)), sum(rows), seconds)

    async def _rank(
        self, changes: Mapping[str, Any], line: int, prompt: Prompt, params: RankParams
    ) -> Found:
        ranking = await self._engine.rank(prompt, replace(params, **changes) if changes else params)
        keys = [key_of(result.entry) for result in ranking.results]
        return Found(list(dict.fromkeys(keys)), ranking.proven, ranking.end)

    async def _beam_search(
        self, width: int, line: int, prompt: Prompt, params: RankParams
    ) -> Found:
        end = self._exact.lists[line].end
        result = await self._engine.generate(prompt, _as_beam_search(params, width, end))
        keys, proven = _ids(result.outputs)[: params.n], _ids(result.outputs[: result.proven or 0])
        return Found(keys, min(len(proven), len(keys)), end)

    async def _check_expected(self) -> None:
        """Checks that expected ids exist, asking the engine once about each that is in no list."""
        faults: dict[tuple[str | int, Key], str | None] = {}  # by catalog and id
        asked: dict[tuple[str | int, Key], tuple[Case, Entry]] = {}
        for case in self._ranked:
            catalog = _catalog_of(case)
            faults |= {(catalog, key): None for key in self._exact.lists[case.line].keys}
            asked |= {(catalog, key): (case, entry) for key, entry in case.expected.items()}

        async def ask(place: tuple[str | int, Key]) -> None:
            faults[place] = await self._fault(*asked[place])
            self._bar.advance(task)

        unseen = [place for place in asked if place not in faults]
        task = self._bar.add_task("expected ids", total=len(unseen))
        await for_each(unseen, ask, self._concurrency)
        self._bar.remove_task(task)
        for case in self._ranked:
            own = [faults[_catalog_of(case), key] for key in case.expected]
            case.problems += filter(None, own)
            case.is_scored = None in own

    async def _fault(self, case: Case, entry: Entry) -> str | None:
        """Returns why no search can find this id, or None. Exclusions and filters are ignored."""
        assert case.request
        prompt, params = case.request
        kept = (*_SEARCH_FIELDS, *_ARGUMENT_NAMES, "prefix", "end")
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

    def _means(self, width: int | None, run: _Run) -> SearchMetrics:
        """Averages quality over all cases, and the rest over the cases that have an exact list."""
        recall, ndcg, mrr = map(fmean, run.qualities)
        agreement = proven = 0.0
        for line, exact in self._exact.lists.items():
            found, size = run.lists.get(line, _NOTHING), max(1, len(exact.keys))
            agreement += len(set(found.keys).intersection(exact.keys)) / size
            proven += min(1, found.proven / size)
        count = max(1, len(self._exact.lists))
        return SearchMetrics(
            width,
            recall,
            ndcg,
            mrr,
            agreement / count,
            proven / count,
            run.rows / count,
            run.seconds,
        )


async def _find_alone(find: Find, case: Case, search: str) -> Found:
    """Runs a search with its own cache salt, so prompts cached earlier do not speed it up."""
    assert case.request
    prompt, params = case.request
    salted = replace(params, cache_salt=f"{search}: {params.cache_salt or ''}")
    return await find(case.line, prompt, salted)


def _ids(outputs: Sequence[Output]) -> list[Key]:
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

    return sorted(aliases, key=score, reverse=True)


def _catalog_of(case: Case) -> str | int:
    """Identifies the case's catalog: by name, or by line number if the case has candidates."""
    assert case.request
    return case.request[1].catalog or case.line


def _as_beam_search(params: RankParams, width: int, end: End) -> Params:
    values: dict[str, Any] = {name: getattr(params, name) for name in _RANK_FIELDS}
    own = {name: values.pop(name) for name in _SEARCH_FIELDS}
    args = {_ARGUMENT_NAMES.get(name, name): value for name, value in values.items()}
    args = {name: value for name, value in args.items() if value not in (None, [], (), {})}
    catalog = {"name": "catalog", "args": args | {"end": end}}
    return Params(beam_width=width, logits_processors=[catalog], **own)
