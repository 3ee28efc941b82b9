"""`evaluate`: the exact search of `hornbeam eval`, on cases that are in memory."""

import logging
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from .. import limits
from ..engine import Engine
from ..errors import InvalidRequest, nearest, quote
from ..frontend.blocking import concurrency_of
from ..frontend.calls import plain_prompt
from ..frontend.progress import showing_progress
from ..params import AnyPrompt, Chat, History, RankParams
from ..plain import integers, is_null, is_table, plain
from .cases import RankCall, read_case
from .metrics import measure
from .searches import Searcher

log = logging.getLogger(__name__)

_PARAMS = {field.name for field in fields(RankParams)}
_PROMPTS = ("prompt", "messages", "history")
_CHAT = ("add_generation_prompt", "continue_final_message", "chat_template_kwargs")
_FIELDS, _RANKED = {*_PARAMS, *_PROMPTS, *_CHAT}, {"catalog", "candidates"}


@dataclass(frozen=True)
class EvalReport:
    """The first four are means over the cases, for each k. docs/evaluation.md defines them."""

    recall: dict[int, float]
    ndcg: dict[int, float]
    mrr: dict[int, float]
    proven: dict[int, float]  # Below 1, some lists may not be the model's best.
    rows: float  # logit rows for one case
    problems: dict[int, str]  # by the case's index


def evaluate(
    engine: Engine,
    cases: Iterable[Mapping[str, Any]],
    k: int | Iterable[int] = 10,
    **defaults: Any,
) -> EvalReport:
    """Measures how often each case's `expected` ids are among the model's best `k`.

    A case's other keys are fields of `/rank`, and `defaults` fill in those that it lacks.
    """
    ks = integers(listed if isinstance(listed := plain(k), list) else [listed])
    if not ks or not all(1 <= each <= limits.RANK_RESULTS for each in ks):
        raise InvalidRequest(f"k takes numbers from 1 to {limits.RANK_RESULTS}.", "k")
    if not isinstance(engine, Engine):
        raise InvalidRequest(f"evaluate takes an Engine, not a {type(engine).__name__}.", "engine")
    has_items = isinstance(cases, Iterable | Sized)  # A torch `Dataset` has no `__iter__`.
    if not has_items or isinstance(cases, str | Mapping) or is_table(cases):
        raise InvalidRequest(f"cases must be a list of dicts, not {quote(cases)}.", "cases")
    translate = _Translator(engine, defaults, max(ks)).translate
    read = [read_case(at, partial(_given, case), translate) for at, case in enumerate(cases)]
    concurrency = concurrency_of(engine.options.max_queue)
    searcher = Searcher(engine, read, concurrency, lambda _, n: showing_progress("Evaluating", n))
    run = searcher.bounded()

    problems = {case.line: " ".join(case.problems) for case in read if case.problems}
    first = next((f"cases[{at}]: {problem}" for at, problem in problems.items()), "There is none.")
    if not any(case.is_scored for case in read):
        raise InvalidRequest(f"No case could be scored. {first}", "cases")
    if problems:
        message = "%d of %d cases have problems, and count as missed. %s"
        log.warning(message, len(problems), len(read), first)
    by_k = {each: measure(run, run, read, each) for each in ks}
    recall, ndcg, mrr, proven = (
        {each: getattr(metrics, name) for each, metrics in by_k.items()}
        for name in ("recall", "ndcg", "mrr", "proven")
    )
    return EvalReport(recall, ndcg, mrr, proven, by_k[ks[0]].rows, problems)


def _given(case: object) -> dict[str, Any]:
    """As in a line of JSON, a null counts as unset."""
    if not isinstance(case, Mapping):
        raise InvalidRequest(f"A case is a dict, not {quote(case)}.")
    return {name: value for name, value in case.items() if not is_null(value)}


class _Translator:
    """Turns a case's fields into a request, as the route `/rank` does those of its body."""

    def __init__(self, engine: Engine, defaults: dict[str, Any], k: int) -> None:
        self._defaults, self._k = _given(defaults), k
        _refuse_unknown(self._defaults, {*_PARAMS, *_CHAT})
        names = list(engine.catalogs.versions.catalogs())
        if len(names) == 1 and _RANKED.isdisjoint(self._defaults):
            self._defaults["catalog"] = names[0]
        self._usual: dict[str, RankParams] = {}  # of cases that have only a prompt, by its field

    def translate(self, given: dict[str, Any]) -> RankCall:
        _refuse_unknown(given, _FIELDS)
        overruled = () if _RANKED.isdisjoint(given) else _RANKED
        known = {name: v for name, v in self._defaults.items() if name not in overruled} | given
        if len(kinds := [name for name in _PROMPTS if name in given]) != 1:
            raise InvalidRequest("Give one of prompt, messages and history.", "prompt")
        [kind], chat = kinds, {name: known.pop(name) for name in _CHAT if name in known}
        if chat and kind != "messages":
            raise InvalidRequest(f"{min(chat)} needs messages, not a {kind}.", min(chat))
        prompt = _prompt(kind, known.pop(kind), chat)
        if len(given) > 1:
            return prompt, self._params(known, kind, chat)
        if kind not in self._usual:
            self._usual[kind] = self._params(known, kind, chat)
        return prompt, self._usual[kind]

    def _params(self, known: dict[str, Any], kind: str, chat: dict[str, Any]) -> RankParams:
        def as_prompt(item: Any) -> Any:
            """A baseline's chat is rendered as the case's is. Beside a history, a list is one."""
            if not isinstance(item := plain(item), list):
                return item
            if item and isinstance(item[0], Mapping):
                return _prompt("messages", item, chat)
            return History(item) if kind == "history" else item

        if isinstance(baseline := plain(known.get("baseline")), list):
            known["baseline"] = list(map(as_prompt, baseline))
        known.setdefault("n", self._k)
        params = RankParams(**known)
        return replace(params, n=self._k) if (params.n or 0) > self._k else params


def _prompt(kind: str, value: Any, chat: dict[str, Any]) -> AnyPrompt:
    if kind == "prompt":
        return plain_prompt(value)
    if kind == "history":
        return value if isinstance(value, History) else History(value)
    names = {"chat_template_kwargs": "template_kwargs"}
    return Chat(value, **{names.get(name, name): setting for name, setting in chat.items()})


def _refuse_unknown(given: Mapping[str, Any], known: set[str]) -> None:
    if unknown := given.keys() - known:
        name = unknown.pop()
        raise InvalidRequest(f"There is no field {quote(name)}. {nearest(str(name), known)}", name)
