"""T5, Flan-T5, mT5 and UMT5: RMS norms before each block, and a relative position bias."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import BIAS_MARGIN, Norm, Projection, Scoring
from .encoder_decoder import EncoderDecoder, Stack
from .layers import AttentionBlock, FeedForward, TransformerLayer
from .support import DEEP_T5
from .weight_store import WeightStore

# T5's hidden states outgrow float16, so transformers keeps part of each layer in float32. Here
# they are scaled down by a power of two instead, which the norms cancel exactly.
_FLOAT16_SCALE = 2**-6


def convert(model: Any, store: WeightStore) -> EncoderDecoder:
    converter = _Converter(model, store)
    encoder_norm = converter.norm(model.encoder.final_layer_norm)
    norm = converter.norm(model.decoder.final_layer_norm)
    if getattr(model.config, "scale_decoder_outputs", False):  # mT5 never does.
        weight, factor = norm.weight, model.config.d_model**-0.5
        exact = torch.promote_types(weight.dtype, torch.float32)
        norm = Norm(store.derived(lambda: weight.to(exact) * factor), norm.eps)
    crosses = [block.layer[1].EncDecAttention for block in model.decoder.block]
    return EncoderDecoder(
        converter.stack(model.encoder),
        [store.projection(cross.k, cross.v, norm=encoder_norm) for cross in crosses],
        converter.stack(model.decoder),
        store.projection(model.lm_head, norm=norm).head,
        store.kernels,
        model.device,
    )


class _Converter:
    def __init__(self, model: Any, store: WeightStore) -> None:
        self._store, self._config = store, model.config
        self._scale = _FLOAT16_SCALE if model.dtype == torch.float16 else 1

    def norm(self, module: Any) -> Norm:
        norm = self._store.norm(module)
        return Norm(norm.weight, norm.eps * self._scale**2)

    def stack(self, stack: Any) -> Stack:
        config, layers = self._config, []
        feed_forward = self._deep if config.model_type == DEEP_T5 else self._feed_forward
        for block in stack.block:
            own, norm = block.layer[0].SelfAttention, block.layer[0].layer_norm
            if own.has_relative_attention_bias:  # Only UMT5 has one per layer.
                scoring = Scoring(1.0, bias=self._position_bias(own))
            self_attention = self._attention([own.q, own.k, own.v], own.o, norm, scoring)
            cross_attention = None
            if block.is_decoder:
                cross, norm = block.layer[1].EncDecAttention, block.layer[1].layer_norm
                cross_attention = self._attention([cross.q], cross.o, norm, Scoring(1.0))
            layers.append(
                TransformerLayer(self_attention, feed_forward(block.layer[-1]), cross_attention)
            )

        table, scale = stack.embed_tokens.weight.data, self._scale
        dtype = self._store.kernels.activations

        def embed(tokens: Tensor, _: Tensor) -> Tensor:
            """The table itself is not scaled, since the head may share it."""
            rows: Tensor = table.index_select(0, tokens).to(dtype)
            return rows if scale == 1 else rows.mul_(scale)

        return Stack(embed, layers, config.num_heads, config.d_kv)

    def _position_bias(self, attention: Any) -> Tensor:
        # Beyond the greatest distance, every key falls in the last bucket.
        reach = self._config.relative_attention_max_distance + BIAS_MARGIN
        table, looked_up = attention.relative_attention_bias, list[Tensor]()
        with table.register_forward_pre_hook(lambda _, inputs: looked_up.extend(inputs)):
            attention.compute_bias(reach + 1, 2 * reach + 1)
        buckets = looked_up[0][reach].clone()  # of the keys around the last query
        return self._store.derived(lambda: table.weight.T.index_select(1, buckets).float())

    def _attention(
        self, inputs: list[Any], out: Any, norm: Any, scoring: Scoring
    ) -> AttentionBlock:
        project = self._store.projection(*inputs, norm=self.norm(norm))
        return AttentionBlock(project, scoring, self._adding(out))

    def _feed_forward(self, layer: Any) -> FeedForward:
        dense, gated = layer.DenseReluDense, self._config.is_gated_act
        inputs = (dense.wi_0, dense.wi_1) if gated else (dense.wi,)
        fused, act = not gated and self._config.dense_act_fn == "relu", dense.act
        norm = self.norm(layer.layer_norm)
        up = self._store.projection(*inputs, norm=norm, activation="relu" if fused else None)

        def gate(hidden: Tensor) -> Tensor:
            gates, linear = hidden.chunk(2, dim=1)
            return act(gates) * linear  # type: ignore[no-any-return]

        return FeedForward(up, self._adding(dense.wo), gate if gated else None if fused else act)

    def _deep(self, layer: Any) -> FeedForward:
        (up, *between, down), store = layer.DenseReluDense.linears, self._store
        return FeedForward(
            store.projection(up, norm=self.norm(layer.layer_norm), activation="relu"),
            self._adding(down),
            between=[store.projection(each, activation="relu") for each in between],
        )

    def _adding(self, linear: Any) -> Projection:
        """Returns the projection of a layer whose result is added to the hidden state."""
        return self._store.projection(linear, adjust=None if self._scale == 1 else _scaled)


def _scaled(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return (weight * _FLOAT16_SCALE).half(), None if bias is None else bias * _FLOAT16_SCALE
