"""The BART family: absolute positions, and layer norms.

BART and Marian have a norm after each block. mBART, Pegasus, M2M100 and NLLB have one before each
block, and one at the end of each stack.

The kernels fuse only RMS norms into a multiply. A layer norm is an RMS norm of an input whose mean
is 0, and then a shift. In pre-norm models only the norms read the hidden state. So the weights that
add to it are centred at load, and each norm's shift is folded into the next projection's bias.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..kernels.interface import Kernels, Norm, Scoring, Weights
from .decoder import weights_of
from .encoder_decoder import EncoderDecoder, Stack
from .layers import AttentionBlock, FeedForward, TransformerLayer

Embed = Callable[[Tensor, Tensor], Tensor]  # (tokens, positions) -> embeddings


def convert(model: Any, kernels: Kernels) -> EncoderDecoder:
    encoder, decoder = model.model.encoder, model.model.decoder
    head = weights_of(model.lm_head)
    if hasattr(model, "final_logits_bias"):
        head = replace(head, bias=model.final_logits_bias[0].to(head.weight.dtype))
    crosses = [layer.encoder_attn for layer in decoder.layers]
    return EncoderDecoder(
        _stack(encoder, kernels),
        [
            kernels.projection(_after(_last_norm(encoder), weights_of(cross.k_proj, cross.v_proj)))
            for cross in crosses
        ],
        _stack(decoder, kernels),
        kernels.head(_after(_last_norm(decoder), head)),
        kernels,
        model.device,
    )


def _last_norm(stack: Any) -> nn.LayerNorm | None:
    """Returns the stack's final layer norm. Only pre-norm stacks have one."""
    return getattr(stack, "layer_norm", None)


def _stack(stack: Any, kernels: Kernels) -> Stack:
    dtype, norms_first = kernels.activations, _last_norm(stack) is not None
    # Some models scale inside the embedding module. Only BART and mBART norm their embeddings.
    words, places, scale = stack.embed_tokens, _positions(stack), getattr(stack, "embed_scale", 1.0)
    norm = getattr(stack, "layernorm_embedding", nn.Identity()).to(dtype)

    def embed(tokens: Tensor, positions: Tensor) -> Tensor:
        x: Tensor = norm(words(tokens).to(dtype) * scale + places(tokens, positions))
        return x - x.mean(1, keepdim=True) if norms_first else x

    first = stack.layers[0].self_attn
    layers = [_layer(layer, kernels, norms_first) for layer in stack.layers]
    return Stack(embed, layers, first.num_heads, first.head_dim)


def _positions(stack: Any) -> Embed:
    module = stack.embed_positions
    if stack.config.model_type != "m2m_100":
        table: Tensor = module.weight.data[getattr(module, "offset", 0) :]
        return lambda _, positions: table[positions]

    # M2M100 counts from the id of its padding token, which itself gets a row of zeros.
    pad, is_encoder = module.padding_idx, not hasattr(stack.layers[0], "encoder_attn")
    module.make_weights(pad + 1 + module.num_positions, module.embedding_dim, pad)
    table = module.weights

    def embed(tokens: Tensor, positions: Tensor) -> Tensor:
        is_pad = tokens == pad
        if is_encoder:  # The encoder's count skips padding. The token-by-token decoder's does not.
            pads = is_pad.cumsum(0) - is_pad.long()
            starts = torch.arange(len(tokens), device=tokens.device) - positions
            positions = positions - (pads - pads[starts])
        rows: Tensor = table[pad + (positions + 1) * ~is_pad]
        return rows

    return embed


def _layer(layer: Any, kernels: Kernels, norms_first: bool) -> TransformerLayer:
    def reading(norm: Any, *linears: Any) -> Weights:
        return _after(norm if norms_first else None, weights_of(*linears))

    def adding(linear: Any) -> Weights:
        return _centred(weights_of(linear)) if norms_first else weights_of(linear)

    def post_norm(norm: Any) -> Any:
        return None if norms_first else norm.to(kernels.activations)

    def attention(module: Any, inputs: list[Any], norm: Any) -> AttentionBlock:
        return AttentionBlock(
            kernels.projection(reading(norm, *inputs)),
            Scoring(module.scaling),
            kernels.projection(adding(module.out_proj)),
            post_norm=post_norm(norm),
        )

    own, cross_attention = layer.self_attn, None
    self_attention = attention(
        own, [own.q_proj, own.k_proj, own.v_proj], layer.self_attn_layer_norm
    )
    if cross := getattr(layer, "encoder_attn", None):
        cross_attention = attention(cross, [cross.q_proj], layer.encoder_attn_layer_norm)
    norm, is_relu = layer.final_layer_norm, type(layer.activation_fn) is nn.ReLU
    feed_forward = FeedForward(
        kernels.projection(
            replace(reading(norm, layer.fc1), activation="relu" if is_relu else None)
        ),
        kernels.projection(adding(layer.fc2)),
        None if is_relu else layer.activation_fn,
        post_norm(norm),
    )
    return TransformerLayer(self_attention, feed_forward, cross_attention)


def _after(norm: nn.LayerNorm | None, weights: Weights) -> Weights:
    """Returns `weights` with the layer norm folded in before it. The input's mean must be 0."""
    if norm is None:
        return weights
    bias = functional.linear(norm.bias.data, weights.weight, weights.bias)
    return Weights(weights.weight, bias, Norm(norm.weight.data, norm.eps))


def _centred(weights: Weights) -> Weights:
    """Returns `weights` adjusted so that each output row has a mean of 0."""
    assert weights.bias is not None
    return Weights(weights.weight - weights.weight.mean(0), weights.bias - weights.bias.mean())
