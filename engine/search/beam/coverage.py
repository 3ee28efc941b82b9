"""A grammar that allows only a few texts: each gets a beam that spells it in its usual tokens.

Left alone, the beams fill up with the beginnings of one likely text, such as " b", " bl" and
" blue", and the other texts are lost. Here the candidates that carry a text on are chosen before
all others. There is at most one for each text, so if the texts fit the width, all are finished.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from ...arrays import NONE, Array, Ints
from ...tokenizer.pieces import Pieces
from .state import GOES_ON


@dataclass
class _Text:
    data: bytes
    usual: dict[int, int]  # its usual tokens, by the byte at which each begins
    written: int = 0  # bytes
    beam: int = 0  # that has written them
    candidate: int = NONE  # that carries it on, from `review` until `advance`


class Coverage:
    def __init__(self, outputs: list[list[int]], pieces: Pieces, end_tokens: Ints) -> None:
        self._pieces, self._end_tokens = pieces, end_tokens.tolist()
        self._texts = []  # those that still have a beam
        for tokens in outputs:
            starts = accumulate((len(pieces[token]) for token in tokens), initial=0)
            self._texts.append(_Text(pieces.join(tokens), dict(zip(starts, tokens, strict=False))))

    def offers(self) -> tuple[Ints, Ints]:
        """Returns (beam, token) for the tokens that must be candidates, however unlikely."""
        pairs = {(text.beam, token) for text in self._texts for token in self._next_tokens(text)}
        beams, tokens = np.array(sorted(pairs), np.int64).reshape(-1, 2).T
        return beams, tokens

    def review(self, candidates: Array) -> None:
        """Gives each text's candidate a `distance` of its own, below all others and best first."""
        open_to: dict[int, dict[int, int]] = defaultdict(dict)  # beam, then token, to candidate
        is_open = (candidates["goes_on"] | candidates["is_merged"]) & (
            candidates["ending"] == GOES_ON
        )
        for at in np.flatnonzero(is_open).tolist():
            open_to[int(candidates["beam"][at])][int(candidates["token"][at])] = at
        for text in self._texts:
            text.candidate = self._carrier(text, open_to[text.beam])
        self._texts = [text for text in self._texts if text.candidate != NONE]
        carriers = np.array([text.candidate for text in self._texts], np.int64)
        candidates["goes_on"][carriers], candidates["is_merged"][carriers] = True, False
        candidates["distance"][carriers] = carriers - len(candidates)

    def advance(self, candidates: Array) -> None:
        beams, tokens = candidates["beam_after"].tolist(), candidates["token"].tolist()
        for text in self._texts:
            text.beam = beams[text.candidate]
            text.written += len(self._pieces[tokens[text.candidate]])
        self._texts = [text for text in self._texts if text.beam != NONE]

    def _next_tokens(self, text: _Text) -> list[int]:
        if text.written == len(text.data):
            return self._end_tokens  # type: ignore[no-any-return]
        if text.written in text.usual:
            return [text.usual[text.written]]
        return [
            t for t in self._pieces.continuations(text.data[text.written :]) if self._fits(text, t)
        ]

    def _carrier(self, text: _Text, candidates: dict[int, int]) -> int:
        """The usual token may be illegal: a grammar tokenizes what it forces by itself, and other
        processors may ban it. Then the best one that fits does.
        """
        if (usual := text.usual.get(text.written)) in candidates:
            return candidates[usual]
        return next((at for token, at in candidates.items() if self._fits(text, token)), NONE)

    def _fits(self, text: _Text, token: int) -> bool:
        piece = self._pieces[token]
        return bool(piece) and text.data.startswith(piece, text.written)
