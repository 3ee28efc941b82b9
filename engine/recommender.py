"""What a recommender folder holds beside its checkpoint. docs/formats.md describes the format."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self, get_args

from .errors import LoadError, quote
from .plain import convert_fields
from .results import SoftmaxOver
from .tables.files import read_json

FORMAT = 1
ITEMS = "items"  # the name of a folder's catalog
DESCRIPTION_FILE, ITEMS_FILE = "recommender.json", "items.arrows"


@dataclass(frozen=True, kw_only=True)
class Recommender:
    """How a model reads a history and scores an item. The defaults are a plain checkpoint's."""

    history_items: int | None = None  # None keeps all that fit
    template: str = "{}"
    separator: str = ""
    after_item: Sequence[int] = ()  # tokens that follow every item of a history, the last too
    softmax_over: SoftmaxOver = "vocabulary"
    codebooks: Sequence[Sequence[int]] = ()  # each level's tokens, if they are known

    def __post_init__(self) -> None:
        convert_fields(self, error=LoadError)
        if self.template.count("{}") != 1:
            raise LoadError("--template needs one {} where the history goes.")
        if any("\ud800" <= char <= "\udfff" for char in self.template + self.separator):
            raise LoadError("--template and --separator must be UTF-8 text.")
        if self.history_items is not None and self.history_items < 1:
            raise LoadError("--history-items must be at least 1.")
        if self.softmax_over not in (rules := get_args(SoftmaxOver)):
            raise LoadError(f"--softmax-over takes one of {', '.join(rules)}.")

    @classmethod
    def read(cls, model: str) -> Self | None:
        """Returns None unless `model` is a recommender folder."""
        if not is_recommender_folder(model):
            return None
        fields = read_json(path := Path(model, DESCRIPTION_FILE))
        if (found := fields.pop("format", None) if isinstance(fields, dict) else None) != FORMAT:
            raise LoadError(
                f"{path} has the format {quote(found)}, and this release reads format {FORMAT}. "
                "Upgrade Hornbeam, or pack the model again."
            )
        try:
            return cls(**fields)
        except (TypeError, LoadError) as error:
            raise LoadError(f"{path} is damaged: {error}") from error

    def write(self, folder: Path) -> None:
        fields = {"format": FORMAT, **asdict(self)}
        lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
        (folder / DESCRIPTION_FILE).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def is_recommender_folder(model: str) -> bool:
    """Either file is enough. A folder that has lost the other is no plain checkpoint."""
    return any(os.path.isfile(Path(model, name)) for name in (DESCRIPTION_FILE, ITEMS_FILE))  # noqa: PTH113
