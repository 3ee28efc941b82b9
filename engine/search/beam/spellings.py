"""Under a grammar, one text has many spellings, and they reach it after different numbers of steps.

A beam that arrives where a likelier one has already been would only find that one's texts again.
So it goes on only if the step has a beam to spare.
"""

import math
from collections import Counter, defaultdict

import numpy as np

from ...arrays import Array, Ints
from ...params import Params


class Spellings:
    def __init__(self, params: Params, min_tokens: int) -> None:
        self._widths = [width // params.beam_groups for width in params.widths]
        self._least = min_tokens
        self._value = "perturbed" if params.stochastic_beams else "sum"
        # The best value of any beam so far: by the length of its text, then its group and hash.
        self._best: dict[int, dict[tuple[int, int], float]] = defaultdict(dict)

    def surplus(self, candidates: Array, texts: Array, step: int) -> Ints:
        """Returns the late arrivals for which there is no room. `candidates` are best first."""
        going = np.flatnonzero(candidates["goes_on"])
        fresh: Counter[int] = Counter()
        late = []
        for at, (size, key, value) in zip(going, self._read(candidates, texts, going), strict=True):
            if size in self._best and self._best[size].get(key, -math.inf) >= value:
                late.append((at, key[0]))
            else:
                fresh[key[0]] += 1
        width, surplus = self._widths[min(step, len(self._widths) - 1)], []
        for at, group in late:
            fresh[group] += 1
            if fresh[group] > width:
                surplus.append(at)
        return np.array(surplus, np.int64)

    def note(self, candidates: Array, texts: Array, kept: Ints, step: int) -> None:
        """Records the texts of the step's new beams."""
        if step + 1 < self._least:  # They may not end yet, so a longer spelling could be needed.
            return
        beams = self._read(candidates, texts, kept)
        for size, key, value in beams:
            self._best[size][key] = max(value, self._best[size].get(key, -math.inf))
        shortest = min(size for size, _, _ in beams)
        for size in [size for size in self._best if size <= shortest]:  # Texts only grow.
            del self._best[size]

    def _read(
        self, candidates: Array, texts: Array, chosen: Ints
    ) -> list[tuple[int, tuple[int, int], float]]:
        groups, hashes, values = (
            candidates[name][chosen].tolist() for name in ("group", "text", self._value)
        )
        keys = zip(groups, hashes, strict=True)
        return list(zip(map(len, texts[chosen]), keys, values, strict=True))
