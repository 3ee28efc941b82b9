"""Natural text without a download: the prose of the language reference that ships with Python."""

import re
from collections.abc import Iterator
from itertools import cycle, islice
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from .method import Load

_PROSE = re.compile(r"[A-Z][\w\s,.;()'\u2019\"-]{150,}\.")


def paragraphs() -> list[str]:
    blocks = (" ".join(block.split()) for text in topics.values() for block in text.split("\n\n"))
    return list(dict.fromkeys(filter(_PROSE.fullmatch, blocks)))


def sentences() -> Iterator[str]:
    every = re.split(r"(?<=[a-z]\.) (?=[A-Z])", " ".join(paragraphs()))
    return cycle(sentence for sentence in every if 10 <= len(sentence.split()) <= 25)


class Prompts:
    """Each prompt begins where the last one ended, so that no cache has seen it."""

    def __init__(self, model: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        text = "\n".join(paragraphs())
        self._tokens = cycle(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def cut(self, length: int) -> list[int]:
        return list(islice(self._tokens, length))

    def load(self, requests: int, length: int, width: int, tokens: int) -> Load:
        return Load([self.cut(length) for _ in range(requests)], width, tokens)
