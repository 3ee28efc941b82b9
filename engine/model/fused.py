"""The Llama family's forward pass, as a program of Hornbeam's own kernels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import Inputs, Kernels, Norm, Rotary, Scoring
from .batch import Batch, to_device
from .decoder import sliding_windows, weights_of
from .layers import AttentionBlock, FeedForward, TransformerLayer, decoder_ops
from .runner import CacheShape, Stage


def can_fuse(config: Any) -> bool:
    return (
        config.model_type in ("llama", "mistral", "qwen2", "qwen3") and config.hidden_act == "silu"
    )


class FusedDecoder:
    def __init__(self, model: Any, kernels: Kernels, context: int) -> None:
        body, config = model.model, model.config
        head_dim = body.layers[0].self_attn.head_dim
        self.cache_shape = CacheShape.uniform(
            len(body.layers), config.num_key_value_heads, head_dim
        )
        self._kernels, self._device = kernels, model.device
        self._embedding: Tensor = body.embed_tokens.weight.data
        self.head = kernels.head(replace(weights_of(model.lm_head), norm=rms(body.norm)))

        positions = torch.arange(context, device=model.device)[None]
        cos, sin = body.rotary_emb(positions.float(), positions)
        table = torch.cat([cos[0, :, : head_dim // 2], sin[0, :, : head_dim // 2]], dim=1)
        # Each layer is freed once it is converted, so the weights are never all held twice.
        layers = [
            _convert(body.layers.pop(0), kernels, table, window)
            for window in sliding_windows(config)
        ]
        self._program = kernels.program(decoder_ops(layers))

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        (inputs,) = to_device([batch], self._kernels, self._device)
        return self._run(cache, inputs)

    def stages(self, batch: Batch) -> list[Stage]:
        return [Stage(self._run, [batch])]

    def _run(self, cache: Sequence[Tensor], inputs: Inputs) -> Tensor:
        x = self._embedding.index_select(0, inputs.tokens).to(self._kernels.activations)
        return self._program(x, cache, inputs)


def _convert(layer: Any, kernels: Kernels, table: Tensor, window: int) -> TransformerLayer:
    attention, mlp = layer.self_attn, layer.mlp
    qkv = weights_of(attention.q_proj, attention.k_proj, attention.v_proj)
    gate_up = replace(weights_of(mlp.gate_proj, mlp.up_proj), activation="swiglu")
    head_norms = (
        [rms(attention.q_norm), rms(attention.k_norm)] if hasattr(attention, "q_norm") else []
    )
    return TransformerLayer(
        AttentionBlock(
            kernels.projection(replace(qkv, norm=rms(layer.input_layernorm))),
            Scoring(attention.scaling, window),
            kernels.projection(weights_of(attention.o_proj)),
            Rotary(table, *head_norms),
        ),
        FeedForward(
            kernels.projection(replace(gate_up, norm=rms(layer.post_attention_layernorm))),
            kernels.projection(weights_of(mlp.down_proj)),
        ),
    )


def rms(module: Any) -> Norm:
    return Norm(module.weight.data, module.variance_epsilon)
