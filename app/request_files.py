"""The requests in a file, for `batch` and `eval`."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..engine.errors import LoadError
from ..engine.tables.files import TABLE_SUFFIXES, read_lines
from .defaults import Defaults


class Line(NamedTuple):
    number: int
    text: str


def read_requests(path: Path, defaults: Defaults, own: str) -> tuple[list[Line], Defaults]:
    """Returns the file's lines, and the defaults that still apply to them.

    A table's rows become JSON with the template already applied. `own` is the command's own field:
    "id" for batch, "expected" for eval.
    """
    if path.suffix.lower() not in TABLE_SUFFIXES:
        if defaults.template is not None and "{}" not in defaults.template:
            raise LoadError("--template needs {} where each line's text goes.")
        lines = [Line(number, text.strip()) for number, text in enumerate(read_lines(path), 1)]
        return lines, defaults
    from .request_tables import PLACEHOLDER, read_rows  # Commands start faster without pyarrow.

    rows = read_rows(path, defaults.template, own)
    template = defaults.template and PLACEHOLDER.sub("{}", defaults.template)
    return list(map(Line._make, rows)), replace(defaults, template=template, is_filled=True)
