"""From a request to its report."""

from typing import Any

from ..core.request import Request
from ..search.rank.ranking import Ranking
from ..tokenizer.vocabulary import Vocabulary
from .base import Report
from .generation import GenerationReport
from .lazy import LazyReport
from .ranking import BaselineReport, RankReport


def report_on(request: Request, vocabulary: Vocabulary, lazy: bool = False) -> Report[Any]:
    """With `lazy`, log-probabilities are sequences that build their items as they are read."""
    if isinstance(request.search, Ranking):
        if request.search.rules.keeps_aliases_apart:
            return BaselineReport(request, request.search, vocabulary)
        return RankReport(request, vocabulary)
    return (LazyReport if lazy else GenerationReport)(request, vocabulary)
