"""From a Hub name or a folder to transformers' model and tokenizer, with any adapter merged."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.utils.hub import cached_file

from ..errors import LoadError
from .lora import merge_adapter, require_peft
from .support import refuse_unknown, refuse_unsupported

_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_TOKENIZER = (
    *("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "spiece.model"),
    *("source.spm", "vocab.json", "vocab.txt", "merges.txt"),
)


def read_checkpoint(name: str, adapter: str | None, dtype: torch.dtype) -> tuple[Any, Any | None]:
    """The model, and its tokenizer if it has one."""
    base, adapter = _base_and_adapter(name, adapter)
    refuse_unknown(PreTrainedConfig.get_config_dict(base)[0])
    config = AutoConfig.from_pretrained(base, trust_remote_code=False)
    refuse_unsupported(config)
    tokenizer = _read_tokenizer(base, config)
    network = _read_weights(base, config, dtype)
    if adapter is None:
        return network, tokenizer

    network = merge_adapter(network, base, adapter)
    if _find(adapter, "generation_config.json"):
        network.generation_config = GenerationConfig.from_pretrained(adapter)
    if adapter != base and _find(adapter, *_TOKENIZER):
        # Some base models' own tokenizers have more tokens than there are embeddings.
        known = max(len(network.get_input_embeddings().weight), len(tokenizer or ()))
        tokenizer = _read_tokenizer(adapter, config)
        if tokenizer is not None and len(tokenizer) > known:
            raise LoadError(
                f"the adapter {adapter} adds tokens, such as "
                f"{tokenizer.convert_ids_to_tokens(known)!r}, but holds no embeddings for them; "
                "save it with save_embedding_layers=True"
            )
    return network, tokenizer


def _base_and_adapter(name: str, flag: str | None) -> tuple[str, str | None]:
    """Where the base weights are, and the adapter, whether `name` holds it or --adapter."""
    if flag is not None and not _is_adapter(flag):
        raise LoadError(f"--adapter {flag} is no folder or Hub repository with {_ADAPTER_CONFIG}")
    base, adapter = name, flag
    if _is_adapter(name):
        if flag is not None and Path(flag).resolve() != Path(name).resolve():
            raise LoadError(f"it holds an adapter of its own, so --adapter {flag} is one too many")
        adapter = name
        if not _find(name, *_WEIGHTS):
            base = _named_base(name)
    if adapter is not None:
        require_peft(adapter)
    return base, adapter


def _named_base(adapter: str) -> str:
    path = _find(adapter, _ADAPTER_CONFIG)
    assert path
    base: str | None = json.loads(path.read_bytes()).get("base_model_name_or_path")
    advice = f"give the base model as MODEL, with --adapter {adapter}"
    if not base or not _find(base, "config.json"):
        raise LoadError(f"it is an adapter, and its base model {base!r} was not found; {advice}")
    if _is_adapter(base):
        raise LoadError(f"it is an adapter for {base}, which holds another adapter; {advice}")
    return base


def _is_adapter(source: str) -> bool:
    has_config = _find(source, _ADAPTER_CONFIG) is not None
    if has_config and not _find(source, *_ADAPTER_WEIGHTS):
        raise LoadError(f"the adapter {source} lacks {_ADAPTER_WEIGHTS[0]}")
    if not has_config and any(Path(source, file).is_file() for file in _ADAPTER_WEIGHTS):
        raise LoadError(f"the adapter {source} lacks {_ADAPTER_CONFIG}")
    return has_config


def _read_tokenizer(source: str, config: Any) -> Any | None:
    """Without files, transformers raises for some architectures, and for others makes a tokenizer
    of special tokens alone. With files, either means that they are broken.
    """
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            source, config=config, trust_remote_code=False
        )
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("it has no vocabulary")
    except Exception as error:
        if _find(source, *_TOKENIZER):
            raise LoadError(f"the tokenizer of {source} cannot be read: {error}") from error
        return None
    return tokenizer


def _read_weights(source: str, config: Any, dtype: torch.dtype) -> Any:
    auto: Any = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    # transformers would attach an adapter that lies beside the weights, without merging it or
    # making room for its tokens. It finds none if it is sent to look in another folder.
    elsewhere = {"subfolder": "no-adapter"} if _find(source, _ADAPTER_CONFIG) else None
    network, report = auto.from_pretrained(
        source,
        dtype=dtype,
        attn_implementation="eager",  # The reference for the check: the others ignore soft-capping.
        output_loading_info=True,
        adapter_kwargs=elsewhere,
    )
    if missing := sorted(set(report["missing_keys"]) - {"final_logits_bias"}):
        raise LoadError(f"the checkpoint lacks weights, such as {missing[0]}")
    return network


def _find(source: str, *files: str) -> Path | None:
    """The first of these files that a folder or a Hub repository has, downloaded if need be."""
    for file in files:
        with suppress(OSError):
            if path := cached_file(source, file):
                return Path(path)
    return None
