"""Tokens that become candidates whatever their rank.

The token that begins a required phrase, or that carries on one of a grammar's few texts, is seldom
among the likeliest, so the selection kernel would not return it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..arrays import Array, Ints, expand
from ..kernels.transfer import upload
from .candidates import CANDIDATE
from .table import RowTable

_BEST = -1  # in place of a token: whichever is the row's best


@dataclass(frozen=True)
class Offers:
    """Pairs of a table's row and a token, sorted by row. The rows must be edited ones."""

    rows: Ints
    tokens: Ints

    @classmethod
    def of(cls, table: RowTable, at: int, beams: Ints, tokens: Ints) -> Self:
        """Offers each (beam, token) pair of the table's request `at`, and each row's best token."""
        first, stop = table.row_bounds[at : at + 2]
        own = table.rows["beam"][first:stop]
        pairs, rows = expand(own.searchsorted(beams, "left"), own.searchsorted(beams, "right"))
        rows = np.concatenate([rows, np.arange(len(own))])
        order = rows.argsort(kind="stable")
        return cls(first + rows[order], np.append(tokens[pairs], np.full(len(own), _BEST))[order])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        rows, tokens = [part.rows for part in parts], [part.tokens for part in parts]
        return cls(np.concatenate(rows), np.concatenate(tokens))

    def locate(self, values: Tensor, first_row: int) -> tuple[Tensor, Tensor]:
        """Returns the rows and tokens of the offers within `values`, on the device.

        `values` [rows, vocab] are the table's rows from `first_row` on.
        """
        here = slice(*self.rows.searchsorted([first_row, first_row + len(values)]))
        arrays = [self.rows[here] - first_row, self.tokens[here].astype(np.int64)]
        rows, tokens = upload(arrays, values.device)
        return rows, torch.where(tokens == _BEST, values.argmax(1)[rows], tokens)

    def add_to(self, candidates: Array, table: RowTable, tokens: Ints, values: Array) -> Array:
        """Returns the candidates and the legal offers, best first in each group, and writes each
        group's new range into the table.

        `values` [offers, 3] holds what each adds to its sum, its `logprob` and its `drawn`.
        """
        rows, groups = table.rows, table.groups
        added = np.empty(len(self.rows), CANDIDATE)
        added["row"], added["token"] = self.rows, tokens
        added["sum"] = values[:, 0] + rows["sum"][self.rows]
        added["logprob"], added["drawn"] = values[:, 1], values[:, 2]
        both = np.concatenate([candidates, added[added["sum"] > -np.inf]])
        pairs = both["row"].astype(np.int64) << 32 | both["token"]
        both = both[np.unique(pairs, return_index=True)[1]]
        owners = rows["group"][both["row"]]
        order = np.lexsort((-both["sum"], owners))
        bounds = owners[order].searchsorted(np.arange(len(groups) + 1))
        groups["first_candidate"], groups["stop_candidate"] = bounds[:-1], bounds[1:]
        return both[order]
