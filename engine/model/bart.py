"""BART and Marian: layer norms after each block, and absolute positions."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..kernels.interface import Kernels, Scoring
from .decoder import weights_of
from .encoder_decoder import Attention, EncoderDecoder, Layer, Stack, Transform


def convert(model: Any, kernels: Kernels) -> EncoderDecoder:
    head = replace(weights_of(model.lm_head), bias=model.final_logits_bias[0])
    return EncoderDecoder(
        _stack(model.model.encoder, kernels),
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


def _layer(layer: Any, kernels: Kernels) -> Layer:
    def attention(module: Any, inputs: list[Any], norm: Any) -> Attention:
        return Attention(
            kernels.projection(weights_of(*inputs)),
            Scoring(module.scaling),
            kernels.projection(weights_of(module.out_proj)),
            norm.to(kernels.activations),
        )

    own = layer.self_attn
    converted = Layer(
        attention(own, [own.q_proj, own.k_proj, own.v_proj], layer.self_attn_layer_norm),
        _feed_forward(layer, kernels),
    )
    if cross := getattr(layer, "encoder_attn", None):
        return replace(
            converted,
            cross=attention(cross, [cross.q_proj], layer.encoder_attn_layer_norm),
            memory=kernels.projection(weights_of(cross.k_proj, cross.v_proj)),
        )
    return converted


def _feed_forward(layer: Any, kernels: Kernels) -> Transform:
    up, down = kernels.projection(weights_of(layer.fc1)), kernels.projection(weights_of(layer.fc2))
    act, norm = layer.activation_fn, layer.final_layer_norm.to(kernels.activations)
    return lambda x: norm(down(act(up(x)), x))
