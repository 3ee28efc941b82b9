"""The rules that `eval` compares with the one that its cases ask for."""

from collections.abc import Mapping, Sequence
from typing import get_args

from ...engine.errors import LoadError, quote
from ...engine.evaluation.cases import Case
from ...engine.results import SoftmaxOver

Rules = Mapping[str, Mapping[str, object]]  # by name: the fields of `RankParams` that it replaces


def read_softmax_rules(values: Sequence[str]) -> list[str]:
    words = [word for value in values for word in value.replace(",", " ").split() or [value]]
    for word in words:
        if word not in get_args(SoftmaxOver):
            known = ", ".join(get_args(SoftmaxOver))
            raise LoadError(f"--softmax-over takes one or more of {known}; {quote(word)} is none.")
    return list(dict.fromkeys(words))


def other_rules(cases: Sequence[Case], softmax_rules: Sequence[str]) -> Rules:
    """Each differs in one field: it has a later `softmax_over`, or drops a baseline or the caps."""
    rules: dict[str, Mapping[str, object]] = {r: {"softmax_over": r} for r in softmax_rules[1:]}
    for field in "baseline", "max_per":
        if any(case.request and getattr(case.request[1], field) for case in cases):
            rules[f"no {field}"] = {field: None}
    return rules
