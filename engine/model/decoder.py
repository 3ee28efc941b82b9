"""Decoder-only models of any architecture, through transformers' own modules."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from ..arrays import Ints
from ..errors import LoadError
from ..kernels.interface import Inputs, Kernels, Projection, Scoring, Weights
from .batch import Batch, to_device
from .runner import CacheShape


class Decoder:
    def __init__(self, model: Any, kernels: Kernels) -> None:
        config = model.config.get_text_config()
        heads = config.num_attention_heads
        self.cache_shape = CacheShape(
            config.num_hidden_layers,
            getattr(config, "num_key_value_heads", None) or heads,
            getattr(config, "head_dim", None) or config.hidden_size // heads,
        )
        self._kernels, self._device = kernels, model.device
        self._windows = sliding_windows(config)
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self._scale = (getattr(config, "logit_scale", None) or 1) / getattr(
            config, "logits_scaling", 1
        )
        self._head = kernels.head(weights_of(model.get_output_embeddings()))
        self._body = model.base_model
        model.set_attn_implementation(_ATTENTION)
        for module in self._body.modules():
            if type(module) in (nn.Linear, Conv1D):
                projection = kernels.projection(weights_of(module))
                module.forward = partial(_project, projection, kernels.activations)
                # The projection holds what it needs; some modules still ask for the dtype.
                module.weight = nn.Parameter(module.weight.new_empty(0), requires_grad=False)

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        (inputs,) = to_device([batch], self._kernels, self._device)
        return self.run(inputs, cache)

    def run(self, inputs: Inputs, cache: Sequence[Tensor]) -> Tensor:
        attention = _TreeAttention(self._kernels, inputs, cache, self._windows)
        hidden: Tensor = self._body(
            input_ids=inputs.tokens[None].long(),
            position_ids=inputs.positions[None].long(),
            use_cache=False,
            tree_attention=attention,
        )[0]
        if attention.layer != len(cache):
            raise LoadError("some of its layers do not use attention")
        return hidden[0, inputs.keep].to(self._kernels.activations)

    def head(self, x: Tensor, out: Tensor, columns: Ints | None = None) -> None:
        self._head(x, out, columns)
        if self._scale != 1:
            out.mul_(self._scale)
        if self._softcap:
            out.div_(self._softcap).tanh_().mul_(self._softcap)


class _TreeAttention:
    """One pass's attention. The model's layers call it in order."""

    def __init__(
        self, kernels: Kernels, inputs: Inputs, cache: Sequence[Tensor], windows: list[int]
    ) -> None:
        self.layer = 0
        self._kernels, self._inputs, self._cache, self._windows = kernels, inputs, cache, windows

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if options.get("s_aux") is not None:
            raise LoadError("attention sinks are not implemented")
        if key.shape != value.shape:
            raise LoadError("keys and values of different sizes are not implemented")
        inputs, cache = self._inputs, self._cache[self.layer]
        scoring = Scoring(
            scale=options.get("scaling") or query.shape[-1] ** -0.5,
            window=options.get("sliding_window", self._windows[self.layer]) or 0,
            softcap=options.get("softcap") or 0.0,
        )
        self.layer += 1
        # 3 x [1, heads, tokens, dim] -> [tokens, all heads, dim]
        qkv = torch.cat([x[0].transpose(0, 1) for x in (query, key, value)], dim=1)
        qkv = qkv.to(self._kernels.activations).contiguous()
        queries = self._kernels.rotate_and_store(qkv, inputs.positions, inputs.slots, cache, None)
        return inputs.attend(queries, cache, scoring).view(1, *queries.shape).to(query.dtype)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    return options["tree_attention"](query, key, value, **options), None


# With no mask function under this name, transformers builds no mask.
_ATTENTION = "hornbeam_tree"
AttentionInterface.register(_ATTENTION, _attend)


def _project(projection: Projection, dtype: torch.dtype, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).to(dtype).contiguous()
    return torch.unflatten(projection(rows), 0, x.shape[:-1]).to(x.dtype)


def weights_of(*linears: Any) -> Weights:
    """One multiply that does the work of all these `Linear` or `Conv1D` modules, side by side."""
    weights = [m.weight.data.T if isinstance(m, Conv1D) else m.weight.data for m in linears]
    bias = None if linears[0].bias is None else torch.cat([m.bias.data for m in linears])
    return Weights(torch.cat(weights) if len(weights) > 1 else weights[0], bias)


def sliding_windows(config: Any) -> list[int]:
    """Each layer's window, or 0."""
    # A checkpoint may carry the field although its architecture has no use for it.
    window = (config.sliding_window or 0) if hasattr(type(config), "sliding_window") else 0
    if kinds := getattr(config, "layer_types", None):
        return [window if kind == "sliding_attention" else 0 for kind in kinds]
    return [window] * int(config.num_hidden_layers)
