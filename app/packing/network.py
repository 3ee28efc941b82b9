"""A checkpoint, read and ready to be saved by transformers."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Network:
    module: Any
    tokenizer: Any | None = None
    heads: list[range] = field(default_factory=list)  # the tokens of each level's own head
    after_item: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was inferred
