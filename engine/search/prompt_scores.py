"""The log-probability of each prompt token after the first."""

import numpy as np
from torch import Tensor

from ..arrays import Array, Ints
from ..kernels.transfer import download, upload
from ..model.logits import Logits
from .blocks import blocks
from .selection import Top


class PromptScores:
    def __init__(self, prompt: Ints, top: int) -> None:
        self.tokens, self._top = prompt[1:].astype(np.int64), top
        self._pieces: list[list[Array]] = []
        self._count = 0  # of the rows in those

    def read(self, logits: Logits, rows: Ints) -> None:
        """Takes the rows of the prompt's next chunk."""
        for start in range(0, len(rows), logits.piece_rows):
            scores = logits.rows(rows[start : start + logits.piece_rows])
            for block in blocks(len(scores), scores):
                self._add(scores[block].log_softmax(1))

    def clear(self) -> None:
        self._pieces, self._count = [], 0

    def _add(self, logprobs: Tensor) -> None:
        own = self.tokens[self._count : self._count + len(logprobs), None]
        (tokens,) = upload([own], logprobs.device)
        top = logprobs.topk(min(self._top, logprobs.shape[1]))
        self._pieces.append(download([logprobs.gather(1, tokens)[:, 0], top.indices, top.values]))
        self._count += len(logprobs)

    def values(self) -> tuple[Array, Top]:
        if not self._pieces:
            return np.empty(0), Top(np.empty((0, 0), np.int64), np.empty((0, 0)))
        logprobs, top_tokens, top_logprobs = map(np.concatenate, zip(*self._pieces, strict=True))
        return logprobs, Top(top_tokens, top_logprobs)
