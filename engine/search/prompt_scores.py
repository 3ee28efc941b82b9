"""The log-probability of each prompt token after the first."""

import numpy as np

from ..arrays import Array, Ints
from ..kernels.transfer import download, upload
from ..model.logits import Logits
from .selection import Top


class PromptScores:
    def __init__(self, prompt: Ints, top: int) -> None:
        self.tokens, self._top = prompt[1:].astype(np.int64), top
        self._pieces: list[list[Array]] = []

    def read(self, logits: Logits, rows: Ints) -> None:
        """Takes the rows of the prompt's next chunk."""
        for start in range(0, len(rows), logits.piece_rows):
            logprobs = logits.rows(rows[start : start + logits.piece_rows]).log_softmax(1)
            done = sum(len(piece[0]) for piece in self._pieces)
            (tokens,) = upload([self.tokens[done : done + len(logprobs), None]], logprobs.device)
            top = logprobs.topk(min(self._top, logprobs.shape[1]))
            self._pieces.append(
                download([logprobs.gather(1, tokens)[:, 0], top.indices, top.values])
            )

    def clear(self) -> None:
        self._pieces = []

    def values(self) -> tuple[Array, Top]:
        if not self._pieces:
            return np.empty(0), Top(np.empty((0, 0), np.int64), np.empty((0, 0)))
        logprobs, top_tokens, top_logprobs = map(np.concatenate, zip(*self._pieces, strict=True))
        return logprobs, Top(top_tokens, top_logprobs)
