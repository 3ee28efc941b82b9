"""Whole rows of logits, edited for all the requests that ask for it at once.

docs/scores.md has the order. Each stage is a few torch calls over the rows that use it.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..arrays import Array, Bools, Ints
from ..cache.nodes import read_paths
from ..jit.pointers import join_arrays
from ..kernels.interface import SelectionTable
from ..kernels.reference import legal_tokens
from ..kernels.transfer import upload
from ..state import Forest
from .blocks import blocks
from .narrowing import cutoffs
from .noise import add_noise, condition_on_parents

_MOST_PAIRS = 1 << 20  # of a row and a token, that are listed at once

# Runs the plugins of the request at this index, on the scores of these beams.
RunPlugins = Callable[[int, Tensor, slice], Tensor]


class Edits:
    """`rows` are the table's, and `scores` [rows, vocab] their logits, which change in place."""

    def __init__(self, forest: Forest, rows: Array, scores: Tensor) -> None:
        self._forest, self._rows, self._scores = forest, rows, scores
        self._requests = forest.requests.take(rows["request_index"])
        self._sampling = self._requests["sampling"]

    def process(self, table: SelectionTable, run_plugins: RunPlugins) -> None:
        """Applies all that comes before `narrow`. `table` gives the rows' legal tokens."""
        sampling, scores = self._sampling, self._scores
        is_beam = ~(sampling["is_sampling"] | sampling["draws"])
        for some in self._listing("bias_tokens"):
            some._add_bias()
        self._divide_by_temperature(is_beam)
        self._log_softmax(is_beam & ~sampling["renormalize"])
        for some in self._listing("prompt_tokens"):
            some._penalize_repetition()
        self._penalize_occurrence()
        if self._rows["is_forced"].any():
            scores.index_fill_(0, self._index(self._rows["is_forced"]), 0)
        self._run_plugins(run_plugins)
        if max(table.mask_rows.max(), table.list_starts.max()) >= 0:
            self._mask(table)
        self._divide_by_temperature(sampling["draws"])
        self._log_softmax(sampling["draws"] | (is_beam & sampling["renormalize"]))

    def narrow(self) -> Tensor:
        """Applies top_k, top_p and min_p. Returns the best value that each row lost to them."""
        sampling, scores = self._sampling, self._scores
        if not sampling["narrows"].any():
            return scores.new_full((len(scores),), -math.inf)
        least = cutoffs(scores, sampling["top_k"], sampling["top_p"], sampling["log_min_p"])
        lost = scores.new_empty(len(scores))
        for rows in blocks(len(scores), scores):
            outside = scores[rows] < least[rows]
            torch.amax(scores[rows].where(outside, -math.inf), 1, out=lost[rows])
            scores[rows].masked_fill_(outside, -math.inf)
        return lost

    def draw(self, samples: Ints) -> Tensor | None:
        """Adds noise, so that a sampled row's best token is a draw. `samples` numbers the rows.

        If there are stochastic beams, returns the log-probabilities that the rows had before.
        """
        sampling, scores, drawn = self._sampling, self._scores, None
        if len(beams := np.flatnonzero(sampling["is_stochastic"])):
            self._log_softmax(sampling["is_stochastic"] & sampling["narrows"])
            drawn = scores.clone()
            samples = np.where(sampling["is_stochastic"], self._rows["beam"], samples)
        if len(rows := np.flatnonzero(sampling["draws"])):
            seeds, positions = sampling["seed"][rows], self._requests["length"][rows]
            add_noise(scores, rows, seeds, positions, samples[rows])
        if len(beams):
            nodes = self._forest.nodes[self._rows["node"][beams]]
            condition_on_parents(scores, beams, nodes["perturbed"] - nodes["drawn"])
        return drawn

    def _listing(self, field: str) -> list["Edits"]:
        """Splits the rows into runs for which the tokens of this field make a short list."""
        size = max(1, _MOST_PAIRS // max(1, int(self._sampling[field][:, 1].max())))
        if size >= len(self._rows):
            return [self]
        runs = (slice(start, start + size) for start in range(0, len(self._rows), size))
        return [Edits(self._forest, self._rows[run], self._scores[run]) for run in runs]

    def _add_bias(self) -> None:
        rows, tokens = join_arrays(self._sampling["bias_tokens"])
        if len(rows):
            self._add(rows, tokens, join_arrays(self._sampling["bias_values"])[1].view(np.float32))

    def _mask(self, table: SelectionTable) -> None:
        for block in blocks(len(self._rows), self._scores):
            starts, stops = table.list_starts[block], table.list_stops[block]
            own = replace(
                table, mask_rows=table.mask_rows[block], list_starts=starts, list_stops=stops
            )
            legal = legal_tokens(own, self._scores.shape[1], self._scores.device)
            self._scores[block].masked_fill_(~legal, -math.inf)

    def _divide_by_temperature(self, where: Bools) -> None:
        temperatures = np.where(where, self._sampling["temperature"], np.float32(1))
        if (temperatures != 1).any():
            self._scores.div_(upload([temperatures], self._scores.device)[0][:, None])

    def _log_softmax(self, where: Bools) -> None:
        for block in blocks(len(where), self._scores):
            if where[block].any():
                scores = self._scores[block]
                rows = slice(None) if where[block].all() else self._index(where[block])
                values = scores[rows].log_softmax(1)
                # NaN comes from rows that are all -inf.
                scores[rows] = values.nan_to_num_(nan=-math.inf, neginf=-math.inf)

    def _penalize_repetition(self) -> None:
        """Penalizes each distinct token once, the prompt's included, as transformers does."""
        penalties = self._sampling["repetition_penalty"]
        if (penalties == 1).all():
            return
        seen = join_arrays(self._sampling["prompt_tokens"]), self._generated(penalties != 1)
        rows, tokens = map(np.concatenate, zip(*seen, strict=True))
        flat = self._scores.view(-1)
        places, factors = upload([self._places(rows, tokens), penalties[rows]], flat.device)
        values = flat[places]
        flat[places] = torch.where(values < 0, values * factors, values / factors)

    def _penalize_occurrence(self) -> None:
        """Applies OpenAI's presence and frequency penalties, which count generated tokens only."""
        presence, frequency = (
            self._sampling["presence_penalty"],
            self._sampling["frequency_penalty"],
        )
        if not (where := (presence != 0) | (frequency != 0)).any():
            return
        places, counts = np.unique(self._places(*self._generated(where)), return_counts=True)
        rows, tokens = np.divmod(places, self._scores.shape[1])
        self._add(rows, tokens, -(presence[rows] + frequency[rows] * counts).astype(np.float32))

    def _run_plugins(self, run_plugins: RunPlugins) -> None:
        request_indices, beams = self._rows["request_index"], self._rows["beam"]
        for request_index in np.unique(
            request_indices[self._requests["hooks"]["has_plugins"]]
        ).tolist():
            first, last = np.flatnonzero(request_indices == request_index)[[0, -1]]
            own = self._scores[first : last + 1]
            # At the first step all the rows are the prompt's, which a plugin sees once.
            shown = own[:1].clone() if beams[first] == beams[last] else own
            own[:] = run_plugins(
                request_index, shown, slice(int(beams[first]), int(beams[last]) + 1)
            )

    def _generated(self, where: Bools) -> tuple[Ints, Ints]:
        """Returns (row, token) for every token that these rows' beams have generated."""
        rows = np.flatnonzero(where)
        tokens = read_paths(self._forest.nodes, self._rows["node"][rows]).tokens
        owners, steps = np.nonzero(tokens >= 0)
        return rows[owners], tokens[owners, steps]

    def _add(self, rows: Ints, tokens: Ints, amounts: Array) -> None:
        """Adds `amounts` to the scores. No (row, token) may come twice."""
        places, values = upload([self._places(rows, tokens), amounts], self._scores.device)
        self._scores.view(-1)[places] += values

    def _places(self, rows: Ints, tokens: Ints) -> Ints:
        return rows * self._scores.shape[1] + tokens

    def _index(self, where: Bools) -> Tensor:
        return upload([np.flatnonzero(where)], self._scores.device)[0]
