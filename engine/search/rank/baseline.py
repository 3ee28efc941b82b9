"""What a `baseline` subtracts: each id's mean log-probability after some other prompts."""

from functools import cached_property

import numpy as np

from ...arrays import NONE, Array, Floats, Ints
from ...jit.decorators import compiled
from ...jit.pointers import view
from .state import ALIAS, MASS, STANDING, add_mass, log_add, log_of

_LEAST_LOGPROB = -9999.0  # stands for -inf, which would leave no finite score
_OBJECT_BYTES = 4096


class Baseline:
    """It keeps every entry apart, since a request's filter decides which aliases add up."""

    def __init__(self, prompts: int, entries: int) -> None:
        self.logprobs: Floats = np.empty((prompts, entries), np.float32)
        self.missing = set(range(prompts))

    @property
    def nbytes(self) -> int:
        means = 8 * len(self.logprobs[0])
        return self.logprobs.nbytes + means + _OBJECT_BYTES

    @property
    def is_blank(self) -> bool:
        return len(self.missing) == len(self.logprobs)

    def record(self, prompt: int, entries: Ints, logprobs: Floats) -> None:
        """The entries that are left out are impossible."""
        self.logprobs[prompt] = _LEAST_LOGPROB
        self.logprobs[prompt, entries] = logprobs
        self.missing.remove(prompt)

    @cached_property
    def means(self) -> Floats:
        assert not self.missing
        means: Floats = self.logprobs.mean(0, np.float64)
        return means


@compiled
def apply_baseline(rankings: Array, columns: Ints, logprobs: Floats, means: Floats) -> float:
    """Gives each standing its baseline. Returns the log-sum-exp of their differences from it.

    `columns` has the baseline's number for the entry at each position.
    """
    ranking, mass = rankings[0], np.zeros(1, MASS)[0]
    for standing in view(ranking.standings, STANDING):
        standing.baseline = means[columns[standing.position]]
        aliases = view(ranking.tracked, ALIAS)[standing.first_alias : standing.stop_alias]
        if len(aliases):
            standing.baseline = 0
            for after_prompt in logprobs:
                total, last = -np.inf, NONE
                for alias in aliases:
                    if alias.branch not in (NONE, last):  # An entry listed twice counts once.
                        total = log_add(total, after_prompt[columns[alias.position]])
                        last = alias.branch
                standing.baseline += total / len(logprobs)
        add_mass(mass, standing.logprob - standing.baseline)
    return log_of(mass)
