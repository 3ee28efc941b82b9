"""The floor: the model's matrix multiplies and nothing else, by oneDNN on prepacked weights.

Each prompt token goes through the layers once, and each beam once a step. The output head runs
only on rows that need logits. It shares no code with Hornbeam.
"""

from collections.abc import Callable
from functools import lru_cache

import torch
from transformers import AutoModelForCausalLM

from ..method import Load

LABEL = "Floor"


def load(model: str, dtype: str) -> Callable[[Load], None]:
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).requires_grad_(False)
    linears = [m for m in network.base_model.modules() if isinstance(m, torch.nn.Linear)]
    if not linears:
        raise ValueError(f"The floor needs a model made of Linear layers, and {model} is not.")
    layers = _multiplier([linear.weight for linear in linears])
    head = _multiplier([network.get_output_embeddings().weight])

    def search(load: Load) -> None:
        layers(sum(map(len, load.prompts)))
        head(len(load.prompts))
        for _ in range(load.tokens - 1):  # The prompt's pass gave the first token.
            layers(len(load.prompts) * load.width)
            head(len(load.prompts) * load.width)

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
