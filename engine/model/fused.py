"""The Llama family's forward pass, as a program of Hornbeam's own kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import Inputs, Rotary, Scoring
from .batch import Batch, to_device
from .decoder import sliding_windows
from .layers import AttentionBlock, FeedForward, TransformerLayer, decoder_ops
from .runner import CacheShape, Stage
from .weight_store import WeightStore


def can_fuse(config: Any) -> bool:
    return (
        config.model_type in ("llama", "mistral", "qwen2", "qwen3") and config.hidden_act == "silu"
    )


class FusedDecoder:
    def __init__(self, model: Any, store: WeightStore, context: int) -> None:
        body, config = model.model, model.config
        head_dim = body.layers[0].self_attn.head_dim
        self.cache_shape = CacheShape.uniform(
            len(body.layers), config.num_key_value_heads, head_dim
        )
        self._kernels, self._device = store.kernels, model.device
        self._embedding: Tensor = body.embed_tokens.weight.data
        self.head = store.projection(model.lm_head, norm=store.norm(body.norm)).head

        positions = torch.arange(context, device=model.device)[None]
        cos, sin = body.rotary_emb(positions.float(), positions)
        table = torch.cat([cos[0, :, : head_dim // 2], sin[0, :, : head_dim // 2]], dim=1)
        pairs = zip(body.layers, sliding_windows(config), strict=True)
        layers = [_convert(layer, store, table, window) for layer, window in pairs]
        self._program = store.kernels.program(decoder_ops(layers))

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        (inputs,) = to_device([batch], self._kernels, self._device)
        return self._run(cache, inputs)

    def stages(self, batch: Batch) -> list[Stage]:
        return [Stage(self._run, [batch])]

    def _run(self, cache: Sequence[Tensor], inputs: Inputs) -> Tensor:
        x = self._embedding.index_select(0, inputs.tokens).to(self._kernels.activations)
        return self._program(x, cache, inputs)


def _convert(layer: Any, store: WeightStore, table: Tensor, window: int) -> TransformerLayer:
    attention, mlp = layer.self_attn, layer.mlp
    qkv = attention.q_proj, attention.k_proj, attention.v_proj
    head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
    norm = store.norm(layer.post_attention_layernorm)
    return TransformerLayer(
        AttentionBlock(
            store.projection(*qkv, norm=store.norm(layer.input_layernorm)),
            Scoring(attention.scaling, window),
            store.projection(attention.o_proj),
            Rotary(table, *map(store.norm, head_norms)),
        ),
        FeedForward(
            store.projection(mlp.gate_proj, mlp.up_proj, norm=norm, activation="swiglu"),
            store.projection(mlp.down_proj),
        ),
    )
