"""Which checkpoints the engine can run, read from their configuration."""

from typing import Any

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
)

from ..errors import LoadError

T5_FAMILY = ("t5", "mt5", "umt5")
_BART_FAMILY = ("bart", "marian", "mbart", "m2m_100", "pegasus")
_RECURRENT_LAYERS = {"linear_attention", "mamba", "hybrid"}


def refuse_unsupported(config: Any) -> None:
    kind = config.model_type
    if getattr(config, "quantization_config", None):
        raise LoadError("quantized checkpoints are not supported; see --quantize")
    if config.is_encoder_decoder:
        if kind not in T5_FAMILY + _BART_FAMILY:
            raise LoadError(
                "of encoder-decoders, only T5, mT5, UMT5, BART, mBART, Marian, M2M100, NLLB and "
                f"Pegasus run, not {kind}"
            )
        return
    text = config.get_text_config()
    is_masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING
    if is_masked or getattr(text, "use_bidirectional_attention", False) in (True, "all"):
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
