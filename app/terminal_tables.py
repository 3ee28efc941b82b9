"""Results as tables for a terminal. Users' text is never read as markup."""

from collections.abc import Iterable

from rich.table import Column, Table
from rich.text import Text

from ..engine.results import RankResult, Result
from .evaluation.metrics import Evaluation, Quality
from .terminal import counted


def outputs_table(result: Result) -> Table:
    has_entries = result.outputs[0].entries is not None
    texts = _texts(*("text", "entry")[: 1 + has_entries])
    notes = [] if result.proven is None else [f"{result.proven} proven best."]
    table = _table([*_numbers("#", "score", "logprob"), Column("end"), *texts], notes, result)
    for rank, output in enumerate(result.outputs, 1):
        cells = [str(rank), f"{output.score:.4f}", f"{output.cumulative_logprob:.4f}"]
        cells += [output.finish_reason, repr(output.text)]
        cells += [", ".join(map(repr, output.entries or ()))] * has_entries
        table.add_row(*map(Text, cells))
    return table


def ranking_table(result: RankResult) -> Table:
    columns = [*_numbers("#", "probability", "score", "logprob"), *_texts("entry", "text")]
    mass = " to ".join(dict.fromkeys(f"{bound:.3g}" for bound in result.mass))
    notes = [f'{result.proven} proven best. Mass {mass}, with end "{result.end}".']
    table = _table(columns, notes, result)
    for rank, ranked in enumerate(result.results, 1):
        numbers = (f"{value:.4f}" for value in (ranked.probability, ranked.score, ranked.logprob))
        table.add_row(*map(Text, [str(rank), *numbers, repr(ranked.entry), repr(ranked.text)]))
    return table


def evaluation_table(evaluation: Evaluation) -> Table:
    at_k = (f"{name}@{evaluation.k}" for name in ("recall", "ndcg", "mrr"))
    columns = _numbers(
        "search" if evaluation.comparisons else "width",
        *at_k,
        "agreement",
        "proven",
        "rows",
        "seconds",
    )
    caption = f"{counted(evaluation.cases, 'case')}."
    if faulty := len({problem.line for problem in evaluation.problems}):
        caption += f" Problems in {faulty:,}: what could not be found counts as missed."
    table = Table(*columns, caption=Text(caption), caption_justify="left", box=None)
    named = [(str(search.width or "exact"), search) for search in evaluation.searches]
    for name, search in named + [(other.rule, other.search) for other in evaluation.comparisons]:
        shares = search.recall, search.ndcg, search.mrr, search.agreement, search.proven
        cells = [name, *(f"{share:.4f}" for share in shares)]
        table.add_row(*cells, f"{search.rows:.1f}", f"{search.seconds:.2f}")
    return table


def comparison_table(evaluation: Evaluation) -> Table:
    columns = _numbers("rule", "measure", "minus exact", "95% interval")
    caption = "Paired by case. An interval that holds 0 shows no difference."
    table = Table(*columns, caption=caption, caption_justify="left", box=None, padding=(0, 2))
    for comparison in evaluation.comparisons:
        for measure in Quality._fields:
            difference = getattr(comparison, measure)
            interval = " to ".join(f"{bound:+.4f}" for bound in difference.interval or ())
            cells = f"{measure}@{evaluation.k}", f"{difference.mean:+.4f}", interval
            table.add_row(comparison.rule, *cells)
    return table


def _table(columns: Iterable[Column], notes: list[str], result: Result | RankResult) -> Table:
    caption = Text(" ".join([*notes, result.warning or ""]))
    return Table(*columns, caption=caption, caption_justify="left", box=None)


def _numbers(*headers: str) -> list[Column]:
    return [Column(header, justify="right") for header in headers]


def _texts(*headers: str) -> list[Column]:
    return [Column(header, overflow="fold") for header in headers]
