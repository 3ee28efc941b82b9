"""The BART family: absolute positions, and layer norms.

BART and Marian have a norm after each block. mBART, Pegasus, M2M100 and NLLB have one before each
block, and one at the end of each stack.

The kernels fuse only RMS norms into a multiply. A layer norm is an RMS norm of an input whose mean
is 0, and then a shift. In pre-norm models only the norms read the hidden state. So the weights that
add to it are centred at load, and each norm's shift is folded into the next projection's bias.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..kernels.interface import Activation, Projection, Scoring
from .encoder_decoder import EncoderDecoder, Stack
from .layers import AttentionBlock, FeedForward, TransformerLayer
from .weight_store import WeightStore

Embed = Callable[[Tensor, Tensor], Tensor]  # (tokens, positions) -> embeddings


def convert(model: Any, store: WeightStore) -> EncoderDecoder:
    encoder, decoder = model.model.encoder, model.model.decoder
    if hasattr(model, "final_logits_bias"):
        dtype = model.dtype
        del model.lm_head.bias  # It was a parameter that is None.
        model.lm_head.bias = store.derived(lambda: model.final_logits_bias[0].to(dtype, copy=True))
    crosses = [layer.encoder_attn for layer in decoder.layers]
    return EncoderDecoder(
        _stack(encoder, store),
        [_after(_last_norm(encoder), store, cross.k_proj, cross.v_proj) for cross in crosses],
        _stack(decoder, store),
        _after(_last_norm(decoder), store, model.lm_head).head,
        store.kernels,
        model.device,
    )


def _last_norm(stack: Any) -> nn.LayerNorm | None:
    """Returns the stack's final layer norm. Only pre-norm stacks have one."""
    return getattr(stack, "layer_norm", None)


def _stack(stack: Any, store: WeightStore) -> Stack:
    dtype, norms_first = store.kernels.activations, _last_norm(stack) is not None
    # Some models scale inside the embedding module. Only BART and mBART norm their embeddings.
    words, places, scale = stack.embed_tokens, _positions(stack), getattr(stack, "embed_scale", 1.0)
    norm = getattr(stack, "layernorm_embedding", nn.Identity()).to(dtype)

    def embed(tokens: Tensor, positions: Tensor) -> Tensor:
        x: Tensor = norm(words(tokens).to(dtype) * scale + places(tokens, positions))
        return x - x.mean(1, keepdim=True) if norms_first else x

    first = stack.layers[0].self_attn
    layers = [_layer(layer, store, norms_first) for layer in stack.layers]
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


def _layer(layer: Any, store: WeightStore, norms_first: bool) -> TransformerLayer:
    def pre_norm(norm: Any) -> Any:
        return norm if norms_first else None

    def post_norm(norm: Any) -> Any:
        return None if norms_first else norm.to(store.kernels.activations)

    def adding(linear: Any) -> Projection:
        return store.projection(linear, adjust=_centred if norms_first else None)

    def attention(module: Any, inputs: list[Any], norm: Any) -> AttentionBlock:
        return AttentionBlock(
            _after(pre_norm(norm), store, *inputs),
            Scoring(module.scaling),
            adding(module.out_proj),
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
        _after(pre_norm(norm), store, layer.fc1, activation="relu" if is_relu else None),
        adding(layer.fc2),
        None if is_relu else layer.activation_fn,
        post_norm(norm),
    )
    return TransformerLayer(self_attention, feed_forward, cross_attention)


def _after(
    norm: nn.LayerNorm | None,
    store: WeightStore,
    *linears: Any,
    activation: Activation | None = None,
) -> Projection:
    """Returns a projection with the layer norm folded in before it. The input's mean must be 0."""
    if norm is None:
        return store.projection(*linears, activation=activation)

    def shifted(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return weight, functional.linear(norm.bias.to(weight.dtype), weight, bias)

    return store.projection(*linears, norm=store.norm(norm), activation=activation, adjust=shifted)


def _centred(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Adjusts a layer so that each row of its output has a mean of 0."""
    assert bias is not None
    return weight - weight.mean(0), bias - bias.mean()
