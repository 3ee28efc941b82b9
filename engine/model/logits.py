"""One pass's logits, computed only when and where they are asked for."""

import numpy as np
from torch import Tensor

from ..arrays import Ints
from ..kernels.transfer import upload
from .loaded import Model


class Logits:
    def __init__(self, model: Model, hidden: Tensor, with_drafts: bool = False) -> None:
        self._model, self._hidden, self.piece_rows = model, hidden, model.piece_rows
        # Drafts are read a few rows at a time, and the head's weights should be read once.
        fits = with_drafts and len(hidden) <= model.piece_rows
        self._all = model.project(hidden) if fits else None

    def __len__(self) -> int:
        return len(self._hidden)

    def take(self, rows: Ints, columns: Ints | None = None) -> tuple[Tensor, Ints]:
        """Float32 logits, valid until the next call, and where each of `rows` is in them.

        Given `columns`, the others may hold anything.
        """
        if self._all is not None:
            return self._all, rows
        hidden = self._hidden
        if not np.array_equal(rows, np.arange(len(hidden))):
            hidden = hidden.index_select(0, upload([rows], hidden.device)[0])
        return self._model.project(hidden, columns), np.arange(len(rows))


def gather(logits: Tensor, rows: Ints) -> Tensor:
    """A view where the rows are one run, as they are without drafts; else a copy."""
    if (np.diff(rows) == 1).all():
        return logits[int(rows[0]) : int(rows[-1]) + 1]
    return logits.index_select(0, upload([rows], logits.device)[0])
