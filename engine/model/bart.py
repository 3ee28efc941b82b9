"""BART and Marian: layer norms after each block, and absolute positions."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..kernels.interface import Kernels, Scoring
from .decoder import weights_of
from .encoder_decoder import EncoderDecoder, Stack
from .layers import AttentionBlock, FeedForward, TransformerLayer


def convert(model: Any, kernels: Kernels) -> EncoderDecoder:
    head = replace(weights_of(model.lm_head), bias=model.final_logits_bias[0])
    crosses = [layer.encoder_attn for layer in model.model.decoder.layers]
    return EncoderDecoder(
        _stack(model.model.encoder, kernels),
        [kernels.projection(weights_of(cross.k_proj, cross.v_proj)) for cross in crosses],
        _stack(model.model.decoder, kernels),
        kernels.head(head),
        kernels,
        model.device,
    )


def _stack(stack: Any, kernels: Kernels) -> Stack:
    dtype = kernels.activations
    words, places = stack.embed_tokens, stack.embed_positions
    # BART scales inside its embedding, skips two positions and has a norm; Marian does not.
    scale, offset = getattr(stack, "embed_scale", 1.0), getattr(places, "offset", 0)
    norm = getattr(stack, "layernorm_embedding", nn.Identity()).to(dtype)

    def embed(tokens: Tensor, positions: Tensor) -> Tensor:
        x: Tensor = norm(words(tokens).to(dtype) * scale + places.weight[positions + offset])
        return x

    first = stack.layers[0].self_attn
    layers = [_layer(layer, kernels) for layer in stack.layers]
    return Stack(embed, layers, first.num_heads, first.head_dim)


def _layer(layer: Any, kernels: Kernels) -> TransformerLayer:
    def attention(module: Any, inputs: list[Any], norm: Any) -> AttentionBlock:
        return AttentionBlock(
            kernels.projection(weights_of(*inputs)),
            Scoring(module.scaling),
            kernels.projection(weights_of(module.out_proj)),
            post_norm=norm.to(kernels.activations),
        )

    own, cross_attention = layer.self_attn, None
    self_attention = attention(
        own, [own.q_proj, own.k_proj, own.v_proj], layer.self_attn_layer_norm
    )
    if cross := getattr(layer, "encoder_attn", None):
        cross_attention = attention(cross, [cross.q_proj], layer.encoder_attn_layer_norm)
    feed_forward = FeedForward(
        kernels.projection(weights_of(layer.fc1)),
        kernels.projection(weights_of(layer.fc2)),
        layer.activation_fn,
        layer.final_layer_norm.to(kernels.activations),
    )
    return TransformerLayer(self_attention, feed_forward, cross_attention)
