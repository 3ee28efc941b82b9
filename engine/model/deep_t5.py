"""A T5 whose feed-forward blocks have biases and any number of layers, and whose head is its own.

`hornbeam pack` writes such checkpoints. Importing this module lets transformers load them.
"""

from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSeq2SeqLM, T5Config, T5ForConditionalGeneration

from .support import DEEP_T5


class DeepT5Config(T5Config):
    model_type = DEEP_T5
    feed_forward_layers: int = 3


class DeepFeedForward(nn.Module):
    """Linear layers with ReLU between them."""

    def __init__(self, config: DeepT5Config) -> None:
        super().__init__()
        sizes = [config.d_model, *[config.d_ff] * (config.feed_forward_layers - 1), config.d_model]
        self.linears = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))

    def forward(self, x: Tensor) -> Tensor:
        for number, linear in enumerate(self.linears):
            x = linear(x.relu() if number else x)
        return x


class DeepT5(T5ForConditionalGeneration):
    config: DeepT5Config
    _tied_weights_keys = dict.fromkeys(
        ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"], "shared.weight"
    )

    def __init__(self, config: DeepT5Config) -> None:
        super().__init__(config)
        blocks: list[Any] = [*self.encoder.block, *self.decoder.block]
        for block in blocks:
            block.layer[-1].DenseReluDense = DeepFeedForward(config)


AutoConfig.register(DEEP_T5, DeepT5Config)
AutoModelForSeq2SeqLM.register(DeepT5Config, DeepT5)
