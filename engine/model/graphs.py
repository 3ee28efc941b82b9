"""Forward passes padded to a few sizes, over one fixed buffer, and replayed as CUDA graphs."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..arrays import Ints
from ..kernels.interface import AttentionMetadata, Inputs, Kernels
from ..kernels.transfer import ALIGNMENT, upload_into
from .batch import Batch, to_device
from .runner import Stage, StagedRunner
from .spans import Span, batch_of

_MOST_TOKENS = 2048  # Larger passes need no graph: their work outweighs the kernel launches.
_BUFFER = 1 << 22  # int32s
_COLUMNS = 9  # all of a batch's arrays but the two lists of slots
_Buffer = TypeVar("_Buffer", Tensor, Ints)
_Pass = Callable[[], Tensor]


def bucket(tokens: int) -> int:
    """Returns the padded size: a multiple of 16, which from 128 on adds at most an eighth."""
    step = 1 << max(4, (tokens - 1).bit_length() - 4)
    return -(-tokens // step) * step


class Graphed:
    """Wraps a runner, and replays its stages as CUDA graphs.

    Prompt chunks, beams and drafts share the graphs, since only a stage's size is fixed.

    Padding tokens belong to no segment. They attend to nothing, write to the cache's spare slot,
    and their rows, which may hold anything, are never read. On a CPU nothing is captured.
    """

    def __init__(
        self, runner: StagedRunner, kernels: Kernels, cache: Sequence[Tensor], most_tokens: int
    ) -> None:
        self.head, self.cache_shape = runner.head, runner.cache_shape
        self._runner, self._kernels, self._cache = runner, kernels, cache
        self._spare_slot = cache[0].shape[2] - 1
        self._buffer = cache[0].new_zeros(_BUFFER, dtype=torch.int32)
        self._host: Ints = np.empty(0, np.int32)  # what the buffer holds
        self._graphs: dict[tuple[Callable[..., Tensor], int], _Pass] = {}

        token, slot = np.zeros(1, np.int32), np.full(1, self._spare_slot)
        sample = batch_of([Span(slot, token, rows=1, source_slots=slot, source_tokens=token)])
        sizes = {bucket(tokens + 1) for tokens in range(min(most_tokens, _MOST_TOKENS))}
        capture = _recorder(self._buffer.device)
        for size in sorted(sizes, reverse=True):  # The smaller ones fit the first one's memory.
            for stage in runner.stages(sample):
                self._load(stage.batches, size)
                run = partial(self._run, stage.run, len(stage.batches), size)
                self._graphs[stage.run, size] = capture(run)

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        if cache is not self._cache:
            return self._runner.forward(batch, cache)
        for stage in self._runner.stages(batch):
            hidden = self._replay(stage)
        return hidden[: len(batch.keep)]

    def _replay(self, stage: Stage) -> Tensor:
        """Runs a stage through its graph, or eagerly and unpadded if no graph can hold it."""
        batches = stage.batches
        size = bucket(max(len(batches[0].tokens), len(batches[0].metadata.token_bounds) - 1))
        slots = sum(len(batch.metadata.shared) + len(batch.metadata.private) for batch in batches)
        graph = self._graphs.get((stage.run, size))
        if graph is None or len(batches) * _COLUMNS * _stride(size) + slots > _BUFFER:
            return stage.run(self._cache, *to_device(batches, self._kernels, self._buffer.device))
        self._load(batches, size)
        return graph()

    def _load(self, batches: Sequence[Batch], size: int) -> None:
        """Uploads the batches, padded to `size`, into the graphs' input buffer.

        Each batch gets a table of columns. The lists of slots follow unpadded, so that only what
        is used is sent.
        """
        tables, start = np.zeros((len(batches), _COLUMNS, _stride(size)), np.int32), 0
        lists: list[Ints] = []
        for table, batch in zip(tables, batches, strict=True):
            *columns, shared, private = batch.arrays()
            for row, column in zip(table, columns, strict=True):
                row[: len(column)] = column
            _, slots, _, _, _, _, private_start, token_bounds, shared_bounds = table
            slots[len(batch.slots) :] = self._spare_slot
            token_bounds[len(batch.metadata.token_bounds) :] = len(batch.metadata.positions)
            shared_bounds += start
            private_start += start + len(shared)
            lists += [shared, private]
            start += len(shared) + len(private)
        self._host = np.concatenate([tables.ravel(), *lists])
        upload_into(self._buffer, self._host)

    def _run(self, run: Callable[..., Tensor], batches: int, size: int) -> Tensor:
        inputs = []
        for number in range(batches):
            tokens, slots, keep, *rest = _views(self._buffer, number, batches, size)
            host, metadata = (
                AttentionMetadata(*_views(self._host, number, batches, size)[3:]),
                AttentionMetadata(*rest),
            )
            attend = self._kernels.attention(host, metadata)
            inputs.append(Inputs(tokens, slots, keep, metadata.positions, attend))
        return run(self._cache, *inputs)


def _stride(size: int) -> int:
    """Returns the length of a column in the buffer: aligned, with room for `size + 1` bounds."""
    return size + ALIGNMENT // 4


def _views(buffer: _Buffer, number: int, batches: int, size: int) -> list[_Buffer]:
    """Returns views of one batch's arrays in the buffer, in the order of `Batch.arrays`."""
    stride, lengths = _stride(size), [size] * (_COLUMNS - 2) + [size + 1] * 2
    rows = enumerate(lengths, number * _COLUMNS)
    columns = [buffer[row * stride :][:length] for row, length in rows]
    return columns + [buffer[batches * _COLUMNS * stride :]] * 2


def _recorder(device: torch.device) -> Callable[[_Pass], _Pass]:
    """Returns a function that captures graphs. They share memory, so must run one at a time."""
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
