"""A model that is ready to run: its runner, its cache and what is known about it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..arrays import Ints
from ..tokenizer.languages import Languages
from ..tokenizer.vocabulary import Vocabulary
from .batch import Batch
from .generation_config import SearchDefaults
from .runner import Runner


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
        cache_tokens: int,
        piece_rows: int,
    ) -> None:
        self.info, self.vocabulary, self.runner = info, vocabulary, runner
        self.device = torch.device(info.device)
        self.cache_tokens = cache_tokens
        self.cache = allocate_cache(runner, cache_tokens, info)
        self.piece_rows = piece_rows  # the most logit rows to hold at once
        # Kept between steps: faulting in fresh pages would cost a CPU half as much as the head.
        self._logits = torch.empty(piece_rows, info.vocab_size, device=self.device)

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


def allocate_cache(runner: Runner, slots: int, info: ModelInfo) -> list[Tensor]:
    """Allocates the KV cache, with one extra slot that padding writes to and nothing reads."""
    dtype = getattr(torch, info.dtype)
    return [
        torch.empty(2, layer.kv_heads, slots + 1, layer.head_dim, dtype=dtype, device=info.device)
        for layer in runner.cache_shape.each
    ]
