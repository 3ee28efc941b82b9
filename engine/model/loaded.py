"""A model that is ready to run: its runner, its cache and what is known about it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..arrays import Ints
from ..tokenizer.languages import Languages
from ..tokenizer.vocabulary import Vocabulary
from .batch import Batch
from .generation_config import SearchDefaults
from .runner import Runner
from .state_dict import StateDict
from .weight_source import WeightSource
from .weight_store import WeightStore


@dataclass(frozen=True)
class ModelInfo:
    name: str
    device: str
    dtype: str
    vocab_size: int
    context: int  # for an encoder-decoder, the limit of each side
    end_tokens: tuple[int, ...]
    pad_tokens: frozenset[int]
    start_tokens: frozenset[int]
    decoder_start: int | None
    forced_first: int | None
    forced_last: int | None
    languages: Languages
    search: SearchDefaults

    @property
    def is_encoder_decoder(self) -> bool:
        return self.decoder_start is not None


class Model:
    def __init__(
        self,
        info: ModelInfo,
        vocabulary: Vocabulary,
        runner: Runner,
        weights: WeightStore,
        source: WeightSource,
        cache_tokens: int,
        piece_rows: int,
    ) -> None:
        self.info, self.vocabulary = info, vocabulary
        self.weights, self.source = weights, source
        self.device = torch.device(info.device)
        self.files: Sequence[Path] = ()  # of its checkpoint
        self.cache_tokens = cache_tokens
        self.piece_rows = piece_rows  # the most logit rows to hold at once
        self.runner: Runner
        self.cache: list[Tensor]
        self._eager = runner
        self._capture: Callable[[list[Tensor]], Runner] = lambda _: runner
        self._allocate()

    def add_graphs(self, capture: Callable[[list[Tensor]], Runner]) -> None:
        """`capture(cache)` returns a runner of CUDA graphs. They hold the addresses of the weights
        and the cache, so they outlast an update, but not a `release`.
        """
        self._capture, self.runner = capture, capture(self.cache)

    def load(self, weights: StateDict) -> None:
        """Overwrites the weights. When it returns, their source is free to change."""
        weights.wait()
        self.weights.load(weights)
        if not self.cache:
            self._allocate()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def release(self) -> None:
        """Frees nearly all of its memory, until the next `load`."""
        self.runner, self.cache, self._logits = self._eager, [], torch.empty(0)
        self.weights.release()

    def forward(self, batch: Batch) -> Tensor:
        return self.runner.forward(batch, self.cache)

    def project(self, hidden: Tensor, columns: Ints | None = None) -> Tensor:
        """Applies the LM head to `hidden`. The logits are valid until the next call."""
        if len(hidden) <= self.piece_rows:
            out = self._logits[: len(hidden)]
        else:
            out = self._logits.new_empty(len(hidden), self.info.vocab_size)
        self.runner.head(hidden, out, columns)
        return out

    def _allocate(self) -> None:
        cache = allocate_cache(self._eager, self.cache_tokens, self.info)
        # Kept between steps: faulting in fresh pages would cost a CPU half as much as the head.
        shape = self.piece_rows, self.info.vocab_size
        self._logits = torch.empty(shape, dtype=torch.float32, device=self.device)
        self.runner, self.cache = self._capture(cache), cache


def allocate_cache(runner: Runner, slots: int, info: ModelInfo) -> list[Tensor]:
    """Allocates the KV cache, with one extra slot that padding writes to and nothing reads."""
    dtype = getattr(torch, info.dtype)
    return [
        torch.empty(2, layer.kv_heads, slots + 1, layer.head_dim, dtype=dtype, device=info.device)
        for layer in runner.cache_shape.each
    ]
