"""A section's results."""

from dataclasses import dataclass

Cell = str | int | float
Row = dict[str, Cell]


@dataclass(frozen=True)
class Table:
    title: str
    method: str
    rows: list[Row]  # A row may leave columns out.

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        cells = [[_format(row.get(column, "")) for column in columns] for row in self.rows]
        lines = [f"| {' | '.join(line)} |" for line in (columns, ["---"] * len(columns), *cells)]
        return "\n".join(["", f"### {self.title}", "", self.method, "", *lines])


def _format(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"
