"""A draw under a catalog needs only each row's legal tokens, a small part of the vocabulary."""

import numpy as np
import torch
from torch import Tensor

from ..kernels.interface import SelectionTable
from ..kernels.transfer import upload


class Listed:
    """Moves values between whole rows and a matrix of just their lists: [rows, longest list].

    A shorter list is padded with its last token, and `legal` is false there.
    """

    def __init__(self, table: SelectionTable, values: Tensor) -> None:
        """Every row of `table` has a list, and the row of `values` with its own number."""
        counts = table.list_stops - table.list_starts
        padded = np.append(table.lists[: table.list_stops.max()], 0)  # An empty list reads one too.
        arrays = [array.astype(np.int64) for array in (table.list_starts, counts, padded)]
        starts, lengths, lists = upload(arrays, values.device)
        columns = torch.arange(max(1, counts.max()), device=values.device)
        self._values, self.legal = values, columns < lengths[:, None]
        self._columns = torch.minimum(columns, (lengths[:, None] - 1).clamp_(min=0))
        self.tokens = lists.take(starts[:, None] + self._columns)

    def gather(self) -> Tensor:
        return self._values.gather(1, self.tokens)

    def scatter(self, matrix: Tensor) -> Tensor:
        """Writes a matrix over its tokens' values, and returns the whole rows."""
        return self._values.scatter_(1, self.tokens, matrix.gather(1, self._columns))
