"""T5, Flan-T5, mT5 and UMT5: RMS norms before each block, and a relative position bias."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import Kernels, Norm, Scoring
from .decoder import weights_of
from .encoder_decoder import EncoderDecoder, Stack
from .fused import rms
from .layers import AttentionBlock, FeedForward, TransformerLayer
from .support import DEEP_T5

# T5's hidden states outgrow float16, so transformers keeps part of each layer in float32. Here
# they are scaled down by a power of two instead, which the norms cancel exactly.
_FLOAT16_SCALE = 2**-6


def convert(model: Any, kernels: Kernels) -> EncoderDecoder:
    scale = 1.0
    if model.dtype == torch.float16:
        _scale_hidden_states(model, scale := _FLOAT16_SCALE)
    config, encoder_norm = model.config, rms(model.encoder.final_layer_norm)
    norm = rms(model.decoder.final_layer_norm)
    if getattr(config, "scale_decoder_outputs", False):  # mT5 never does.
        exact = torch.promote_types(norm.weight.dtype, torch.float32)
        norm = Norm(norm.weight.to(exact) * config.d_model**-0.5, norm.eps)
    crosses = [block.layer[1].EncDecAttention for block in model.decoder.block]
    return EncoderDecoder(
        _stack(model.encoder, kernels, scale),
        [kernels.projection(replace(weights_of(a.k, a.v), norm=encoder_norm)) for a in crosses],
        _stack(model.decoder, kernels, scale),
        kernels.head(replace(weights_of(model.lm_head), norm=norm)),
        kernels,
        model.device,
    )


def _scale_hidden_states(model: Any, scale: float) -> None:
    """Scales the weights that add to the hidden state, and the norms' epsilons to match.

    The embeddings are left alone, since the head may share them.
    """
    adding = ".o", ".wo", f".linears.{getattr(model.config, 'feed_forward_layers', 0) - 1}"
    for name, module in model.named_modules():
        if name.endswith(adding):
            for weight in module.parameters():
                weight.data = (weight.data * scale).half()
        elif name.endswith("layer_norm"):
            module.variance_epsilon *= scale**2


def _stack(stack: Any, kernels: Kernels, scale: float) -> Stack:
    table = stack.embed_tokens.weight.data
    # Beyond this distance every key falls in the last bucket.
    reach = stack.config.relative_attention_max_distance

    def attention(inputs: list[Any], out: Any, norm: Any, scoring: Scoring) -> AttentionBlock:
        project = kernels.projection(replace(weights_of(*inputs), norm=rms(norm)))
        return AttentionBlock(project, scoring, kernels.projection(weights_of(out)))

    convert_feed_forward = _deep if stack.config.model_type == DEEP_T5 else _feed_forward
    layers = []
    for block in stack.block:
        own, norm = block.layer[0].SelfAttention, block.layer[0].layer_norm
        if own.has_relative_attention_bias:  # Only UMT5 has one per layer; others reuse the first.
            bias = own.compute_bias(reach + 1, 2 * reach + 1)[0, :, reach].float().contiguous()
        self_attention = attention([own.q, own.k, own.v], own.o, norm, Scoring(1.0, bias=bias))
        cross_attention = None
        if block.is_decoder:
            cross, norm = block.layer[1].EncDecAttention, block.layer[1].layer_norm
            cross_attention = attention([cross.q], cross.o, norm, Scoring(1.0))
        feed_forward = convert_feed_forward(block.layer[-1], stack.config, kernels)
        layers.append(TransformerLayer(self_attention, feed_forward, cross_attention))

    def embed(tokens: Tensor, _: Tensor) -> Tensor:
        rows: Tensor = table.index_select(0, tokens).to(kernels.activations)
        return rows if scale == 1 else rows.mul_(scale)

    return Stack(embed, layers, stack.config.num_heads, stack.config.d_kv)


def _feed_forward(layer: Any, config: Any, kernels: Kernels) -> FeedForward:
    dense, gated = layer.DenseReluDense, config.is_gated_act
    weights = weights_of(dense.wi_0, dense.wi_1) if gated else weights_of(dense.wi)
    fused = not gated and config.dense_act_fn == "relu"
    up = kernels.projection(
        replace(weights, norm=rms(layer.layer_norm), activation="relu" if fused else None)
    )
    down, act = kernels.projection(weights_of(dense.wo)), dense.act

    def gate(hidden: Tensor) -> Tensor:
        gates, linear = hidden.chunk(2, dim=1)
        return act(gates) * linear  # type: ignore[no-any-return]

    return FeedForward(up, down, gate if gated else None if fused else act)


def _deep(layer: Any, config: Any, kernels: Kernels) -> FeedForward:
    up, *between, down = map(weights_of, layer.DenseReluDense.linears)
    return FeedForward(
        kernels.projection(replace(up, norm=rms(layer.layer_norm), activation="relu")),
        kernels.projection(down),
        between=[kernels.projection(replace(each, activation="relu")) for each in between],
    )
