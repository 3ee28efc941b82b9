"""Which checkpoints the engine can run, read from their configuration."""

from typing import Any

from transformers import CONFIG_MAPPING, __version__
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
)

from ..errors import LoadError

DEEP_T5 = "hornbeam_deep_t5"
T5_FAMILY = ("t5", "mt5", "umt5", DEEP_T5)
TOWERS = ("vision_tower", "audio_tower")
_BART_FAMILY = ("bart", "marian", "mbart", "m2m_100", "pegasus")
_RECURRENT_LAYERS = {"linear_attention", "mamba", "hybrid"}
_RECURRENT_MODELS = {"mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm"}


def refuse_unknown(fields: dict[str, Any]) -> None:
    """Raises unless transformers knows the model type in `fields`, the contents of config.json.

    transformers' own messages would advise arguments that Hornbeam does not have.
    """
    if (kind := fields.get("model_type")) in CONFIG_MAPPING:
        return
    if "auto_map" in fields:
        raise LoadError("it needs code of its own, and Hornbeam runs none from a checkpoint")
    if not fields:
        raise LoadError("it has no config.json, so it is no transformers checkpoint")
    if kind is None:
        raise LoadError("its config.json names no model_type")
    raise LoadError(f"transformers {__version__} does not know its model_type, {kind}")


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
    text = layer_configs(config)[0]
    is_masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING
    if is_masked and getattr(config, "is_decoder", False):
        raise LoadError(f"{kind} is not supported as a decoder by itself")
    # Gemma 4's third value, "vision", leaves text causal.
    if is_masked or getattr(text, "use_bidirectional_attention", False) in (True, "all"):
        raise LoadError(f"{kind} is an encoder-only model, which cannot generate")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LoadError(f"{kind} is not a causal language model")
    if kind.endswith("_assistant"):
        raise LoadError(f"{kind} only drafts from the keys and values of another model")
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    others = set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if others & _RECURRENT_LAYERS or kind in _RECURRENT_MODELS:
        raise LoadError(f"{kind} is recurrent, and its state cannot be shared between beams")
    if others:
        raise LoadError(f"{kind} has layers of an unsupported type: {', '.join(sorted(others))}")
    if not hasattr(text, "num_attention_heads"):
        raise LoadError(f"{kind} is not a single stack of attention layers")
    if not getattr(model_class, "_supports_attention_backend", False):
        raise LoadError(f"transformers' {kind} does not let its attention be replaced")


def drop_towers(network: Any) -> None:
    """Only text is served, so a checkpoint's image and audio encoders need no memory."""
    for name in TOWERS:
        if hasattr(network.base_model, name):
            setattr(network.base_model, name, None)


def layer_configs(config: Any) -> list[Any]:
    """Returns the text config alone, or one config per layer if the layers differ.

    When they differ, transformers refuses to give one value for all layers.
    """
    text = config.get_text_config()
    return list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text]
