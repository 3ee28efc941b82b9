"""The floor: the model's matrix multiplies and nothing else, by oneDNN on prepacked weights.

Each prompt token goes through the layers once, and each beam once a step. The output head runs
only on rows that need logits. In an encoder-decoder, the prompt's layers are the encoder and
cross-attention's keys and values, and the decoder starts from one token. Of Hornbeam's code, it has
only the module that lets transformers load a deeper T5.
"""

import re
from collections.abc import Callable
from functools import lru_cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import hornbeam.engine.model.deep_t5  # noqa: F401

from ..method import Load

LABEL = "Floor"

_READS_SOURCE = re.compile(r"^encoder\.|EncDecAttention\.[kv]$|encoder_attn\.[kv]_proj$")


def load(model: str, dtype: str) -> Callable[[Load], None]:
    has_encoder = AutoConfig.from_pretrained(model).is_encoder_decoder
    auto = AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM
    network = auto.from_pretrained(model, dtype=dtype).requires_grad_(False)
    output = network.get_output_embeddings()
    linears = {
        name: module.weight
        for name, module in network.base_model.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not output
    }
    if not linears:
        raise ValueError(f"The floor needs a model made of Linear layers, and {model} is not.")
    encoder = _multiplier([w for name, w in linears.items() if _READS_SOURCE.search(name)])
    decoder = _multiplier([w for name, w in linears.items() if not _READS_SOURCE.search(name)])
    head = _multiplier([output.weight])

    def search(load: Load) -> None:
        for prompts in load.batches():
            encoder(sum(map(len, prompts)))
            decoder(len(prompts) if has_encoder else sum(map(len, prompts)))
            head(len(prompts))
            for _ in range(load.tokens - 1):  # The prompt's pass gave the first token.
                decoder(len(prompts) * load.width)
                head(len(prompts) * load.width)

    return search


def _multiplier(weights: list[torch.Tensor]) -> Callable[[int], None]:
    @lru_cache(maxsize=2)  # a load's two row counts, packed while it warms up
    def operands(rows: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        inputs = {w.shape[1]: torch.randn(rows, w.shape[1], dtype=w.dtype) for w in weights}
        pack = torch.ops.mkldnn._reorder_linear_weight
        return [(inputs[weight.shape[1]], pack(weight, rows)) for weight in weights]

    def multiply(rows: int) -> None:
        linear = torch.ops.mkldnn._linear_pointwise.default
        for values, weight in operands(rows):
            linear(values, weight, None, "none", [], "")

    return multiply
