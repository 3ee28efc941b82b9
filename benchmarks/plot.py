"""The workloads' table as bars."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .table import Table

_COLORS = {"Hornbeam": "#2e7d32", "Floor": "#424242"}
_PEER_COLOR = "#b0b7bd"


def draw(table: Table, path: Path) -> None:
    """`table` has a row for each entrant: its name, then its seconds on each workload."""
    heading, *workloads = table.rows[0]
    names = [str(row[heading]) for row in table.rows]
    colors = [_COLORS.get(name.split(",")[0], _PEER_COLOR) for name in names]
    figure = Figure(figsize=(10, 0.9 + 0.3 * len(names)), layout="constrained")
    for axes, workload in zip(
        figure.subplots(1, len(workloads), sharey=True), workloads, strict=True
    ):
        bars = axes.barh(names, [float(row[workload]) for row in table.rows], color=colors)
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set(title=workload, xticks=[], ylim=(len(names) - 0.5, -0.5))
        axes.margins(x=0.3)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Seconds; shorter is better", fontsize="medium")
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # Text stays text, and the file small.
        figure.savefig(path)
