"""One pass's logits, computed only when and where they are asked for."""

import numpy as np
from torch import Tensor

from ..arrays import Ints
from ..kernels.transfer import upload
from .loaded import Model


class Logits:
    """Computes a pass's logits on demand. Results are float32, and valid until the next call."""

    def __init__(self, model: Model, hidden: Tensor, with_drafts: bool = False) -> None:
        self._model, self.piece_rows, self._count = model, model.piece_rows, hidden.shape[0]
        # The rows of drafts may be read after another pass has overwritten `hidden`.
        self._hidden = hidden.clone() if with_drafts else hidden
        # Drafts are read a few rows at a time, and the whole head should be read only once.
        self._keeps_all = with_drafts and self._count <= model.piece_rows
        self._all: Tensor | None = None

    def __len__(self) -> int:
        return self._count

    def evict(self) -> None:
        """Gives up the model's logits buffer to another pass. Rows are then computed on demand."""
        self._keeps_all, self._all = False, None

    def take(
        self,
        rows: Ints,
        columns: Ints | None = None,
        distinct: bool = False,
        are_consecutive: bool = False,
    ) -> tuple[Tensor, Ints]:
        """Returns logits, and the index in them of each of `rows`.

        Given `columns`, the other columns may hold anything.

        With `distinct`, the logits are exactly `rows` in order, even if a row is asked for twice,
        and the caller may modify them.
        """
        if self._keeps_all and self._all is None and columns is None:
            self._all = self._model.project(self._hidden)
        if self._all is None and are_consecutive:  # the usual case, which needs no search or copy
            first, count = int(rows[0]), len(rows)
            hidden = self._hidden if count == self._count else self._hidden[first : first + count]
            return self._model.project(hidden, columns), np.arange(count)
        if self._all is not None:
            values, places = self._all, rows
        else:
            is_new = np.ones(len(rows), np.bool_)
            np.not_equal(rows[1:], rows[:-1], out=is_new[1:])
            values = self._model.project(self.gather(self._hidden, rows[is_new]), columns)
            places = is_new.cumsum() - 1
        if distinct and (values is self._all or len(values) < len(rows)):
            return values.index_select(0, upload([places], values.device)[0]), np.arange(len(rows))
        return values, places

    def rows(self, rows: Ints) -> Tensor:
        return self.gather(*self.take(rows))

    @staticmethod
    def gather(values: Tensor, rows: Ints) -> Tensor:
        """Returns `values[rows]`: a view if the rows are consecutive, as is usual, else a copy."""
        if (rows[1:] - rows[:-1] == 1).all():
            return values[int(rows[0]) : int(rows[-1]) + 1]
        return values.index_select(0, upload([rows], values.device)[0])
