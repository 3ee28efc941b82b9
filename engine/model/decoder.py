"""Decoder-only models of any architecture, through transformers' own modules."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from ..arrays import Ints
from ..errors import LoadError
from ..kernels.interface import Inputs, Kernels, Projection, Scoring
from .batch import Batch, to_device
from .runner import CacheShape, LayerShape
from .support import layer_configs
from .weight_store import WeightStore


class Decoder:
    def __init__(self, model: Any, store: WeightStore) -> None:
        config = model.config.get_text_config()
        self._kernels, self._device = store.kernels, model.device
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self._scale = (getattr(config, "logit_scale", None) or 1) / getattr(
            config, "logits_scaling", 1
        )
        self._head = store.projection(model.get_output_embeddings()).head
        self._body = model.base_model
        model.set_attn_implementation(_ATTENTION)
        survey = _Survey(sliding_windows(config))
        token = torch.zeros(1, dtype=torch.int32, device=model.device)
        self._call_body(token, token, survey)
        if len(survey.layers) < config.num_hidden_layers:
            raise LoadError("some of its layers do not use attention")
        self._layers, self.cache_shape = survey.layers, CacheShape(tuple(survey.shapes))
        for module in self._body.modules():
            if type(module) in (nn.Linear, Conv1D):
                projection = store.projection(module)
                module.forward = partial(_project, projection, store.kernels.activations)

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        (inputs,) = to_device([batch], self._kernels, self._device)
        return self.run(inputs, cache)

    def run(self, inputs: Inputs, cache: Sequence[Tensor]) -> Tensor:
        attention = _TreeAttention(self._kernels, inputs, cache, self._layers)
        hidden = self._call_body(inputs.tokens, inputs.positions, attention)
        return hidden[0, inputs.keep].to(self._kernels.activations)

    def head(self, x: Tensor, out: Tensor, columns: Ints | None = None) -> None:
        self._head(x, out, columns)
        if self._scale != 1:
            out.mul_(self._scale)
        if self._softcap:
            out.div_(self._softcap).tanh_().mul_(self._softcap)

    def with_windows(self, size: int, below: int) -> Self:
        """Returns a copy, for the load check, with each window smaller than `below` set to `size`.

        The copy shares the weights.
        """
        other = copy(self)
        other._layers = [
            replace(layer, scoring=replace(layer.scoring, window=size))
            if 0 < layer.scoring.window < below
            else layer
            for layer in self._layers
        ]
        return other

    def _call_body(
        self, tokens: Tensor, positions: Tensor, attention: Callable[..., Tensor]
    ) -> Tensor:
        hidden: Tensor = self._body(
            input_ids=tokens[None].long(),
            position_ids=positions[None].long(),
            use_cache=False,
            tree_attention=attention,
        )[0]
        return hidden


@dataclass(frozen=True)
class _Layer:
    scoring: Scoring
    cache_layer: int
    stores: bool  # If not, it reads the keys and values of an earlier layer.


class _Survey:
    """Stands in for attention in one pass at load, and notes what each layer asks of it.

    Configs have no standard fields for this. Gemma 4's layers differ in the size and number of
    their heads, and its last ones have no keys and values of their own.
    """

    def __init__(self, windows: list[int]) -> None:
        self.layers: list[_Layer] = []
        self.shapes: list[LayerShape] = []
        self._windows = iter(windows)
        self._stored: list[tuple[Tensor, Tensor]] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if options.get("s_aux") is not None:
            raise LoadError("attention sinks are not implemented")
        if key.shape != value.shape:
            raise LoadError("keys and values of different sizes are not implemented")
        if (window := next(self._windows, None)) is None:
            raise LoadError("some of its layers use attention more than once")
        scoring = Scoring(
            scale=options.get("scaling") or query.shape[-1] ** -0.5,
            window=options.get("sliding_window", window) or 0,
            softcap=options.get("softcap") or 0.0,
        )
        same = (n for n, (k, v) in enumerate(self._stored) if k is key and v is value)
        number = next(same, len(self._stored))
        self.layers.append(_Layer(scoring, number, stores=number == len(self._stored)))
        if self.layers[-1].stores:
            self._stored.append((key, value))
            self.shapes.append(LayerShape(key.shape[1], key.shape[3]))
        return query.transpose(1, 2)


class _TreeAttention:
    """One pass's attention. The model's layers call it in order."""

    def __init__(
        self, kernels: Kernels, inputs: Inputs, cache: Sequence[Tensor], layers: list[_Layer]
    ) -> None:
        self._kernels, self._inputs, self._cache = kernels, inputs, cache
        self._layers = iter(layers)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
        inputs, layer = self._inputs, next(self._layers)
        cache, parts = (
            self._cache[layer.cache_layer],
            (query, key, value) if layer.stores else (query,),
        )
        # each [1, heads, tokens, dim] -> [tokens, all heads, dim]
        x = torch.cat([part[0].transpose(0, 1) for part in parts], dim=1)
        x = x.to(self._kernels.activations).contiguous()
        if layer.stores:
            x = self._kernels.rotate_and_store(x, inputs.positions, inputs.slots, cache, None)
        return inputs.attend(x, cache, layer.scoring).view(1, *x.shape).to(query.dtype)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    if "tree_attention" not in options:
        raise LoadError("its layers in transformers do not pass their arguments on to attention")
    return options["tree_attention"](query, key, value, **options), None


# No mask function is registered under this name, so transformers builds no attention mask.
_ATTENTION = "hornbeam_tree"
AttentionInterface.register(_ATTENTION, _attend)


def _project(projection: Projection, dtype: torch.dtype, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).to(dtype).contiguous()
    return torch.unflatten(projection(rows), 0, x.shape[:-1]).to(x.dtype)


def sliding_windows(config: Any) -> list[int]:
    """Returns each layer's sliding window, or 0 for full attention."""
    layers = layer_configs(config)
    layers *= config.num_hidden_layers // len(layers)
    # A checkpoint may carry the field although its architecture has no use for it.
    has_window = hasattr(type(config), "sliding_window")
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(layers)
    return [
        (layer.sliding_window or 0) if has_window and kind == "sliding_attention" else 0
        for layer, kind in zip(layers, kinds, strict=False)
    ]
