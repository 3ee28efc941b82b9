"""Forward passes padded to a few sizes, over one fixed buffer, and replayed as CUDA graphs."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..arrays import Ints
from ..kernels.interface import Inputs, Kernels, Sight
from ..kernels.transfer import ALIGNMENT, upload_into
from .batch import EMPTY, Batch
from .fused import FusedDecoder

_MOST_TOKENS = 2048  # beyond this, the launches take less time than the work
_BUFFER = 1 << 22  # int32s
_COLUMNS = 9  # all of a batch's arrays but the two lists of slots
_NO_TOKENS = Batch(EMPTY, EMPTY, EMPTY, Sight(*[EMPTY] * 8))
_Buffer = TypeVar("_Buffer", Tensor, Ints)
_Pass = Callable[[], Tensor]


def bucket(tokens: int) -> int:
    """The padded size: a multiple of 16, and from 128 on at most an eighth more."""
    step = 1 << max(4, (tokens - 1).bit_length() - 4)
    return -(-tokens // step) * step


class GraphedDecoder:
    """Prompt chunks, beams and drafts share the graphs, since only a pass's size is fixed.

    Padding tokens belong to no segment. They attend to nothing, write to the cache's spare slot,
    and their rows, which may hold anything, are never read. On a CPU nothing is captured.
    """

    def __init__(
        self, decoder: FusedDecoder, kernels: Kernels, cache: Sequence[Tensor], most_tokens: int
    ) -> None:
        self.head, self.cache_shape = decoder.head, decoder.cache_shape
        self._decoder, self._kernels, self._cache = decoder, kernels, cache
        self._spare_slot = cache[0].shape[2] - 1
        self._buffer = cache[0].new_zeros(_BUFFER, dtype=torch.int32)
        self._host: Ints = np.empty(0, np.int32)  # what the buffer holds
        sizes = {bucket(tokens + 1) for tokens in range(min(most_tokens, _MOST_TOKENS))}
        self._passes: dict[int, _Pass] = {}
        capture = _recorder(self._buffer.device)
        for size in sorted(sizes, reverse=True):  # The smaller ones fit the first one's memory.
            self._load(_NO_TOKENS, size)
            self._passes[size] = capture(partial(self._run, size))

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        size = bucket(max(len(batch.tokens), len(batch.keep), len(batch.sight.token_bounds) - 1))
        length = _COLUMNS * _stride(size) + len(batch.sight.shared) + len(batch.sight.private)
        if size not in self._passes or length > _BUFFER or cache is not self._cache:
            return self._decoder.forward(batch, cache)
        self._load(batch, size)
        # The next replay of any graph may overwrite this one's output.
        return self._passes[size]()[: len(batch.keep)].clone()

    def _load(self, batch: Batch, size: int) -> None:
        *columns, shared, private = batch.arrays()
        table = np.zeros((_COLUMNS, _stride(size)), np.int32)
        for row, column in zip(table, columns, strict=True):
            row[: len(column)] = column
        _, slots, _, _, _, _, private_start, token_bounds, _ = table
        slots[len(batch.slots) :] = self._spare_slot
        token_bounds[len(batch.sight.token_bounds) :] = len(batch.tokens)
        private_start += len(shared)  # The two lists lie end to end, so only what is used is sent.
        self._host = np.concatenate([table.ravel(), shared, private])
        upload_into(self._buffer, self._host)

    def _run(self, size: int) -> Tensor:
        tokens, slots, keep, *rest = _views(self._buffer, size)
        sight = Sight(*rest)
        attend = self._kernels.attention(Sight(*_views(self._host, size)[3:]), sight)
        return self._decoder.run(Inputs(tokens, slots, keep, sight.positions, attend), self._cache)


def _stride(size: int) -> int:
    """Room for `size + 1` bounds."""
    return size + ALIGNMENT // 4


def _views(buffer: _Buffer, size: int) -> list[_Buffer]:
    """In the order of `Batch.arrays`."""
    stride, lengths = _stride(size), [size] * (_COLUMNS - 2) + [size + 1] * 2
    columns = [buffer[row * stride :][:length] for row, length in enumerate(lengths)]
    return columns + [buffer[_COLUMNS * stride :]] * 2


def _recorder(device: torch.device) -> Callable[[_Pass], _Pass]:
    """Its graphs share their working memory, and so must run one at a time."""
    if device.type != "cuda":
        return lambda run: run
    gc.collect()  # Freeing a closed engine's graphs during a capture would spoil it.
    return partial(_capture, torch.cuda.graph_pool_handle(), torch.cuda.Stream())


def _capture(pool: Any, stream: torch.cuda.Stream, run: _Pass) -> _Pass:
    # Compiling a kernel and giving cuBLAS a workspace on this stream cannot be captured.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    graph = torch.cuda.CUDAGraph()
    # Entering waits for the device. Other threads may go on using it meanwhile.
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        output = run()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
