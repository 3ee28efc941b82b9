"""Results as tables for a terminal. Users' text is never read as markup."""

from collections.abc import Iterable, Iterator

from rich.table import Column, Table
from rich.text import Text

from ..engine.errors import quote
from ..engine.evaluation.metrics import Quality
from ..engine.results import RankResult, Result
from .evaluation.metrics import Against, Comparison, Difference, Evaluation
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


def evaluation_tables(evaluation: Evaluation) -> Iterator[Table]:
    """Yields a table of searches for each k, and then the paired differences."""
    for k in dict.fromkeys(search.k for search in evaluation.searches):
        yield _searches_table(evaluation, k)
    if evaluation.comparisons:
        named = [(each.rule, each) for each in evaluation.comparisons]
        yield _differences_table("rule", "minus exact", named, evaluation.cases)
    if evaluation.against:
        named_models = [(each.model, each) for each in evaluation.against]
        yield _differences_table(
            "against", "MODEL's gain", named_models, evaluation.against[0].cases
        )


def _searches_table(evaluation: Evaluation, k: int) -> Table:
    others = [(other.rule, other.search) for other in evaluation.comparisons]
    others += [(other.model, other.search) for other in evaluation.against]
    at_k = (f"{name}@{k}" for name in Quality._fields)
    columns = _numbers(*at_k, "agreement", "proven", "rows", "seconds")
    caption = f"{counted(evaluation.cases, 'case')}."
    if faulty := len({problem.line for problem in evaluation.problems}):
        caption += f" Problems in {faulty:,}: what could not be found counts as missed."
    rankings = [s for s in evaluation.searches if not s.width] + [search for _, search in others]
    if not faulty and any(search.k == k and search.proven < 1 for search in rankings):
        caption += " A list that is not wholly proven may not be the best: raise --max-rows."
    names = Column("search" if others else "width", justify="right", overflow="fold")
    table = Table(names, *columns, caption=Text(caption), caption_justify="left", box=None)
    named = [(str(search.width or "exact"), search) for search in evaluation.searches]
    for name, search in named + others:
        if search.k == k:
            shares = search.recall, search.ndcg, search.mrr, search.agreement, search.proven
            cells = [f"{share:.4f}" for share in shares]
            table.add_row(Text(name), *cells, f"{search.rows:.1f}", f"{search.seconds:.2f}")
    return table


def _differences_table(
    kind: str, difference: str, named: Iterable[tuple[str, Comparison | Against]], cases: int
) -> Table:
    columns = _numbers(kind, "measure", difference, "95% interval")
    caption = f"Paired over {counted(cases, 'case')}. An interval that holds 0 shows no difference."
    table = Table(*columns, caption=caption, caption_justify="left", box=None, padding=(0, 2))
    for name, paired in named:
        for measure in Quality._fields:
            found: Difference = getattr(paired, measure)
            interval = " to ".join(f"{bound:+.4f}" for bound in found.interval or ())
            table.add_row(
                Text(name), f"{measure}@{paired.search.k}", f"{found.mean:+.4f}", interval
            )
    return table


def _table(columns: Iterable[Column], notes: list[str], result: Result | RankResult) -> Table:
    if result.unknown:
        notes = [*notes, f"Unknown: {quote(result.unknown, 200)}."]
    caption = Text(" ".join([*notes, result.warning or ""]))
    return Table(*columns, caption=caption, caption_justify="left", box=None)


def _numbers(*headers: str) -> list[Column]:
    return [Column(header, justify="right") for header in headers]


def _texts(*headers: str) -> list[Column]:
    return [Column(header, overflow="fold") for header in headers]
