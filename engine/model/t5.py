"""T5 and Flan-T5: RMS norms before each block, and a relative position bias."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import Kernels, Norm, Scoring
from .decoder import weights_of
from .encoder_decoder import Attention, EncoderDecoder, Layer, Stack, Transform
from .fused import rms


def convert(model: Any, kernels: Kernels) -> EncoderDecoder:
    config, memory_norm = model.config, rms(model.encoder.final_layer_norm)
    norm = rms(model.decoder.final_layer_norm)
    if config.scale_decoder_outputs:
        exact = torch.promote_types(norm.weight.dtype, torch.float32)
        norm = Norm(norm.weight.to(exact) * config.d_model**-0.5, norm.eps)
    return EncoderDecoder(
        _stack(model.encoder, kernels, None),
        _stack(model.decoder, kernels, memory_norm),
        kernels.head(replace(weights_of(model.lm_head), norm=norm)),
        kernels,
        model.device,
    )


def _stack(stack: Any, kernels: Kernels, memory_norm: Norm | None) -> Stack:
    table = stack.embed_tokens.weight.data
    # Beyond this distance every key falls in the last bucket.
    reach = stack.config.relative_attention_max_distance
    first = stack.block[0].layer[0].SelfAttention
    bias = first.compute_bias(reach + 1, 2 * reach + 1)[0, :, reach].float().contiguous()

    def attention(inputs: list[Any], out: Any, norm: Any, scoring: Scoring) -> Attention:
        project = kernels.projection(replace(weights_of(*inputs), norm=rms(norm)))
        return Attention(project, scoring, kernels.projection(weights_of(out)), lambda x: x)

    layers = []
    for block in stack.block:
        own, own_norm = block.layer[0].SelfAttention, block.layer[0].layer_norm
        layer = Layer(
            attention([own.q, own.k, own.v], own.o, own_norm, Scoring(1.0, bias=bias)),
            _feed_forward(block.layer[-1], stack.config, kernels),
        )
        if memory_norm:
            cross, cross_norm = block.layer[1].EncDecAttention, block.layer[1].layer_norm
            layer = replace(
                layer,
                cross=attention([cross.q], cross.o, cross_norm, Scoring(1.0)),
                memory=kernels.projection(replace(weights_of(cross.k, cross.v), norm=memory_norm)),
            )
        layers.append(layer)

    def embed(tokens: Tensor, _: Tensor) -> Tensor:
        return table.index_select(0, tokens).to(kernels.activations)  # type: ignore[no-any-return]

    return Stack(embed, layers, stack.config.num_heads, stack.config.d_kv)


def _feed_forward(layer: Any, config: Any, kernels: Kernels) -> Transform:
    dense, gated = layer.DenseReluDense, config.is_gated_act
    weights = weights_of(dense.wi_0, dense.wi_1) if gated else weights_of(dense.wi)
    fused = not gated and config.dense_act_fn == "relu"
    up = kernels.projection(
        replace(weights, norm=rms(layer.layer_norm), activation="relu" if fused else None)
    )
    down, act = kernels.projection(weights_of(dense.wo)), dense.act

    def feed_forward(x: Tensor) -> Tensor:
        hidden = up(x)
        if gated:
            gate, linear = hidden.chunk(2, dim=1)
            return down(act(gate) * linear, x)
        return down(hidden if fused else act(hidden), x)

    return feed_forward
