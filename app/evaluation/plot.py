"""Plots each search's quality against its cost. matplotlib is optional."""

from importlib.util import find_spec
from pathlib import Path

from ...engine.errors import LoadError
from .command import check_output
from .metrics import Evaluation

_SUFFIXES = (".png", ".svg", ".pdf")
_EXACT_COLOR, _BEAM_COLOR = "#1d7049", "#626b64"


def check_plot(path: Path, cases: Path) -> None:
    check_output(path, "--plot", _SUFFIXES, cases)
    if not find_spec("matplotlib"):
        raise LoadError("--plot needs matplotlib: pip install matplotlib")


def draw(evaluation: Evaluation, path: Path) -> None:
    from matplotlib.figure import Figure

    exact, *beams = searches = [each for each in evaluation.searches if each.k == evaluation.k]
    titles = {
        "recall": f"Recall@{evaluation.k}",
        "ndcg": f"NDCG@{evaluation.k}",
        "mrr": f"MRR@{evaluation.k}",
        "agreement": "Share of the exact list",
    }
    figure = Figure(figsize=(9, 6), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(2, 2).flat, titles.items(), strict=True):
        values = [getattr(search, name) for search in beams]
        axes.axhline(getattr(exact, name), color=_EXACT_COLOR, linewidth=0.8, linestyle=":")
        axes.plot([search.rows for search in beams], values, "o-", color=_BEAM_COLOR)
        axes.plot(exact.rows, getattr(exact, name), "*", color=_EXACT_COLOR, markersize=13)
        for search in searches:
            label = "exact" if search is exact else f"width {search.width}"
            point, offset = (search.rows, getattr(search, name)), (7, 6 if search is exact else -12)
            axes.annotate(label, point, offset, textcoords="offset points")
        axes.set_title(title)
        axes.margins(0.2)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Logit rows a case, over {evaluation.cases:,} cases", fontsize="medium")
    try:
        figure.savefig(path)
    except OSError as error:
        raise LoadError(f"Cannot write {path}: {error.strerror}.") from error
