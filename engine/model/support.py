"""Which checkpoints the engine can run, read from their configuration."""

import logging
from typing import Any

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
)

from ..errors import LoadError

log = logging.getLogger(__name__)

_UNBOUNDED_CONTEXT = 4096
_RECURRENT_LAYERS = {"linear_attention", "mamba", "hybrid"}


def refuse_unsupported(config: Any) -> None:
    kind = config.model_type
    if getattr(config, "quantization_config", None):
        raise LoadError("quantized checkpoints are not supported; see --quantize")
    if config.is_encoder_decoder:
        if kind not in ("t5", "bart", "marian"):
            raise LoadError(f"of encoder-decoders, only T5, BART and Marian run, not {kind}")
        return
    text = config.get_text_config()
    is_masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING
    if is_masked or getattr(text, "use_bidirectional_attention", False):
        raise LoadError(f"{kind} is an encoder-only model, which cannot generate")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LoadError(f"{kind} is not a causal language model")
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    others = set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if others & _RECURRENT_LAYERS or not hasattr(text, "num_attention_heads"):
        raise LoadError(f"{kind} is recurrent, and its state cannot be shared between beams")
    if others:
        raise LoadError(f"{kind} has layers of an unsupported type: {', '.join(sorted(others))}")
    if not getattr(model_class, "_supports_attention_backend", False):
        raise LoadError(f"transformers' {kind} does not let its attention be replaced")


def context_length(config: Any) -> int:
    config = config.get_text_config()
    # T5's relative positions have no end of their own; most checkpoints state `n_positions`.
    context: int = (
        getattr(config, "max_position_embeddings", None)
        or getattr(config, "n_positions", None)
        or _UNBOUNDED_CONTEXT
    )
    rope = getattr(config, "rope_parameters", None) or {}
    for scaling in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        # These switch frequencies on a batch's largest position, so one request could change
        # another's result. `dynamic` switches where the stated context ends.
        if (kind := scaling.get("rope_type")) in ("dynamic", "longrope"):
            if kind == "longrope":
                context = min(context, scaling["original_max_position_embeddings"])
            log.warning(
                "The context is capped at %d tokens, where %s rotary scaling starts", context, kind
            )
    return context
