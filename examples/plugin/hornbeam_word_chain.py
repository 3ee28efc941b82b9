"""A processor of the native shape: the engine carries each beam's state through its forks."""

import re
from functools import cache
from typing import Any

import torch


class WordChain:
    """Each word starts with the last letter of the one before, and is at least `shortest` long."""

    only_lowers_scores = True  # It only masks, so results can still be proven.

    def __init__(self, tokenizer: Any, shortest: int = 3) -> None:
        if shortest < 1:
            raise ValueError("shortest must be at least 1")  # The caller gets this as a 400.
        self._words = _words_of(tokenizer)
        self._starting: dict[str, list[int]] = {}
        for token, word in self._words.items():
            if len(word) >= shortest:
                for start in ("", word[0]):
                    self._starting.setdefault(start, []).append(token)

    def initial(self) -> str:
        """A state is what the next word must start with."""
        return ""

    def advance(self, state: str, token: int) -> str:
        return self._words[token][-1]

    def apply(self, states: list[str], scores: torch.Tensor) -> torch.Tensor:
        masked = torch.full_like(scores, -torch.inf)  # [beams, vocab]
        for row, state in enumerate(states):
            legal = self._starting.get(state, [])
            masked[row, legal] = scores[row, legal]
        return masked


@cache  # A `WordChain` is built for each request; the vocabulary is read once.
def _words_of(tokenizer: Any) -> dict[int, str]:
    """The tokens that are a space and letters. Vocabularies write that space as Ġ or ▁."""
    names = tokenizer.get_vocab().items()
    return {token: name[1:] for name, token in names if re.fullmatch("[Ġ▁][a-z]+", name)}
