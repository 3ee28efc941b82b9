"""Runs every case through the exact search, through beams, or under another rule."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import limits
from ..errors import HornbeamError, NoLegalOutput, Unavailable, quote
from ..frontend.blocking import answer_each
from ..params import AnyPrompt, Params, RankParams
from ..recommender import ITEMS
from ..results import End, Entry, Output, RankResult, Result
from .cases import Case, Key, key_of
from .metrics import EXACT, Found, Run

if TYPE_CHECKING:
    from ..engine import Engine

# For beam search, a field of `RankParams` goes to `Params` if it has one, or else to the catalog.
_RANK_FIELDS = {field.name for field in fields(RankParams)} - {"n", "end", "max_rows"}
_SEARCH_FIELDS = _RANK_FIELDS & {field.name for field in fields(Params)}
_ARGUMENT_NAMES = {"catalog": "name", "candidates": "entries"}

# The bounds of `Searcher.bounded`, in logit rows. docs/training.md explains them.
_FIRST_ROWS, _SPARE_ROWS, _SPARE_ROWS_PER_CASE = 200, 1 << 15, 32

# Given a name and a total, it yields a function to call after each piece of that work.
ShowProgress = Callable[[str, int], AbstractContextManager[Callable[[], object]]]
_Ask = Callable[[Case, RankParams], Params | RankParams]  # from a case's own parameters


class Searcher:
    """Each search blocks, and adds its failures to the cases' problems."""

    def __init__(
        self, engine: "Engine", cases: list[Case], concurrency: int, progress: ShowProgress
    ) -> None:
        self._engine, self._concurrency, self._progress = engine, concurrency, progress
        self._ranked = [case for case in cases if case.request]  # less any that fail to rank
        self._exact: dict[int, Found] = {}

    def exact(self) -> Run:
        """Beams use its `end`, so this must run before them."""
        return self._as_exact(self.ranking(EXACT, {}))

    def bounded(self) -> Run:
        """Like `exact`, but a model that finds all entries alike costs only a few times as much
        as a trained one. Each case gets a few rows, and the unproven ones share some more.
        """
        run = self._run(EXACT, self._ranked, _once_each(self._with_few_rows))
        lists, rows, seconds = run.lists, run.rows, run.seconds
        waiting = [
            case
            for case in self._ranked
            if run.found(case).is_cut_short and case.request and _is_open(case.request[1])
        ]
        most = rows + _SPARE_ROWS + _SPARE_ROWS_PER_CASE * len(self._ranked)
        while waiting and (count := (most - rows) // limits.RANK_ROWS) > 0:
            run = self._run(EXACT, waiting[:count], lambda _, params: params)
            lists, rows, seconds = lists | run.lists, rows + run.rows, seconds + run.seconds
            del waiting[:count]
        return self._as_exact(Run(EXACT, lists, rows, seconds))

    def beams(self, width: int) -> Run:
        def ask(case: Case, params: RankParams) -> Params:
            return _as_beam_search(params, width, self._exact[case.line].end)

        return replace(self._timed(f"width {width}", ask), width=width)

    def ranking(self, name: str, changes: Mapping[str, Any]) -> Run:
        return self._timed(
            name, lambda _, params: replace(params, **changes) if changes else params
        )

    def _with_few_rows(self, params: RankParams) -> RankParams:
        catalog = self._engine.catalogs.versions.get(params.catalog or ITEMS)
        if catalog is None or not _is_open(params):
            return params
        rows = _FIRST_ROWS + (params.n or 1) * (catalog.longest + 1)
        return replace(params, max_rows=min(rows, limits.MAX_ROWS))

    def _timed(self, name: str, ask: _Ask) -> Run:
        """Gives a search its own cache salt, so that prompts cached earlier do not speed it up."""

        def salted(case: Case, params: RankParams) -> Params | RankParams:
            return ask(case, replace(params, cache_salt=f"{name}: {params.cache_salt or ''}"))

        # The first case also runs untimed, since it may compute a baseline.
        self._answer(_requests(self._ranked[:1], salted), lambda *_: None)
        return self._run(name, self._ranked, salted)

    def _run(self, name: str, cases: list[Case], ask: _Ask) -> Run:
        lists: dict[int, Found] = {}

        def receive(at: int, answer: Result | RankResult | HornbeamError) -> None:
            if isinstance(answer, HornbeamError):
                cases[at].problems.append(f"At {name}: " * (name != EXACT) + answer.message)
            else:
                lists[cases[at].line] = self._found(cases[at], answer)
            advance()

        with self._progress(name, len(cases)) as advance, self._counting_rows() as rows:
            began = time.perf_counter()
            self._answer(_requests(cases, ask), receive)
            return Run(name, lists, sum(rows), time.perf_counter() - began)

    def _answer(
        self, requests: Sequence[tuple[AnyPrompt, Any]], receive: Callable[[int, Any], None]
    ) -> None:
        def unless_stopped(at: int, answer: object) -> None:
            if isinstance(answer, Unavailable):
                raise answer
            receive(at, answer)

        answer_each(self._engine.submit_all, requests, unless_stopped, self._concurrency)

    @contextmanager
    def _counting_rows(self) -> Iterator[list[int]]:
        engine, rows = self._engine, list[int]()
        before, engine.on_step = engine.on_step, rows.append
        try:
            yield rows
        finally:
            engine.on_step = before

    def _found(self, case: Case, answer: Result | RankResult) -> Found:
        assert case.request
        n = case.request[1].n or 0
        if isinstance(answer, RankResult):
            entries = {key_of(result.entry): result.entry for result in answer.results}
            is_cut_short = answer.warning is not None and answer.proven < n
            return Found(list(entries.values()), answer.proven, answer.end, is_cut_short)
        ids, proven = _ids(answer.outputs)[:n], _ids(answer.outputs[: answer.proven or 0])
        return Found(ids, min(len(proven), len(ids)), self._exact[case.line].end)

    def _as_exact(self, run: Run) -> Run:
        self._exact = run.lists
        self._ranked = [case for case in self._ranked if case.line in run.lists]
        self._check_expected()
        return run

    def _check_expected(self) -> None:
        """Checks that expected ids exist. The engine is asked once about each that was not found,
        and is no id of a named catalog either.
        """
        from ..catalog.entries.rows import name_of  # Commands start faster without numba.

        faults: dict[tuple[str | int, Key], str | None] = {}  # by catalog and id
        asked: dict[tuple[str | int, Key], tuple[Case, Entry]] = {}
        for case in self._ranked:
            catalog = _catalog_of(case)
            for key, entry in case.expected.items():
                asked[catalog, key] = case, entry
                if key in self._exact[case.line].keys:
                    faults[catalog, key] = None
        for name in {catalog for catalog, _ in asked if isinstance(catalog, str)}:
            ids = [key for catalog, key in asked if catalog == name and isinstance(key, str)]
            known, _ = self._engine.catalogs.get(name).entries.locate(list(map(name_of, ids)))
            faults |= {(name, ids[at]): None for at in known.tolist()}

        def receive(at: int, answer: RankResult | HornbeamError) -> None:
            faults[others[at]] = _fault(asked[others[at]][1], answer)

        others = [place for place in asked if place not in faults]
        self._answer([_for_one(*asked[place]) for place in others], receive)
        for case in self._ranked:
            own = [faults[_catalog_of(case), key] for key in case.expected]
            case.problems += filter(None, own)
            case.is_scored = None in own


def _is_open(params: RankParams) -> bool:
    """Returns whether a case leaves its budget open, and could need all of the usual one."""
    return params.max_rows is None and params.candidates is None and not params.baseline


def _requests(cases: Sequence[Case], ask: _Ask) -> list[tuple[AnyPrompt, Params | RankParams]]:
    return [(case.request[0], ask(case, case.request[1])) for case in cases if case.request]


def _once_each(change: Callable[[RankParams], RankParams]) -> _Ask:
    """Cases that share their parameters go on sharing them, and so are submitted together."""
    changed: dict[int, RankParams] = {}

    def ask(_: Case, params: RankParams) -> RankParams:
        if id(params) not in changed:
            changed[id(params)] = change(params)
        return changed[id(params)]

    return ask


def _for_one(case: Case, entry: Entry) -> tuple[AnyPrompt, RankParams]:
    """Returns the case's ranking of one id alone, without its exclusions and filters."""
    assert case.request
    prompt, params = case.request
    kept = {*_SEARCH_FIELDS, *_ARGUMENT_NAMES, "prefix", "end"} - {"exclude_history"}
    return prompt, RankParams(
        **{name: getattr(params, name) for name in kept}, include=[entry], n=1
    )


def _fault(entry: Entry, answer: RankResult | HornbeamError) -> str | None:
    """Returns why no search can find an id, given the answer to `_for_one`, or else None."""
    if isinstance(answer, NoLegalOutput):  # The entry exists, but the model rules it out.
        return None
    if isinstance(answer, HornbeamError):
        if answer.param != "include":
            raise answer
        return f"expected {quote(entry)} is not in the catalog."
    [result] = answer.results
    if key_of(result.entry) == key_of(entry):
        return None
    return f"expected {quote(entry)} is no id; it spells the entry {quote(result.entry)}."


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
