"""Loads transformers' model and tokenizer from a Hub name or folder, and merges any adapter."""

import json
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, Self

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.modeling_utils import load_state_dict

from ..errors import LoadError
from .lora import merge_adapter, require_peft
from .source import Source
from .support import DEEP_T5, refuse_unknown, refuse_unsupported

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
# A tokenizer loads without any of these, and then has other tokens or no chat template.
_TOKENIZER_OPTIONAL = (*_TOKENIZER[:2], "special_tokens_map.json", "added_tokens.json")
_SMALL_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *dict.fromkeys(_TOKENIZER + _TOKENIZER_OPTIONAL),
)


@dataclass(frozen=True)
class Checkpoint:
    base: Source
    adapter: Source | None
    config: Any

    @classmethod
    def find(cls, name: str, adapter_flag: str | None) -> Self:
        """Locates the base model and any adapter, which comes from `name` itself or --adapter."""
        base, adapter = Source(name), None if adapter_flag is None else Source(adapter_flag)
        if adapter and not _is_adapter(adapter):
            problem = f"is no folder or Hub repository with {_ADAPTER_CONFIG}"
            raise LoadError(f"--adapter {adapter} {problem}")
        if _is_adapter(base):
            if adapter and not adapter.is_named(name):
                problem = f"so --adapter {adapter} is one too many"
                raise LoadError(f"it holds an adapter of its own, {problem}")
            adapter = base
            if not base.find(*_WEIGHTS):
                base = _require_base(adapter)
        elif adapter and (named := named_base(adapter)) and named.is_named(name):
            base = named
        if adapter:
            require_peft(adapter.name)
        fields, _ = PreTrainedConfig.get_config_dict(base.name, revision=base.revision)
        if fields.get("model_type") == DEEP_T5:
            from . import deep_t5  # noqa: F401 (Other models start faster without T5's code.)
        refuse_unknown(fields)
        config = AutoConfig.from_pretrained(
            base.name, revision=base.revision, trust_remote_code=False
        )
        refuse_unsupported(config)
        return cls(base, adapter, config)

    def stored_dtype(self) -> torch.dtype:
        """Returns the narrowest dtype that holds every weight.

        The config's dtype is often stale, so this reads the weight files' headers.
        """
        types = {torch.float32} if self.adapter else set()  # A merged weight needs more bits.
        # Buffers, such as rotary frequencies, may be wider, and are computed afresh.
        types |= {tensor.dtype for name, tensor in self._headers.items() if name.endswith("weight")}
        return reduce(torch.promote_types, types or [torch.float32])

    @property
    def parameters(self) -> int:
        return sum(tensor.numel() for tensor in self._headers.values())

    def files(self) -> list[Path]:
        """Returns all the files that decide the model's answers."""
        files = self._weight_files()
        for source in dict.fromkeys(filter(None, [self.base, self.adapter])):
            files += filter(None, map(source.at_hand, _SMALL_FILES))
        if self.adapter:
            files += filter(None, map(self.adapter.find, (_ADAPTER_CONFIG, *_ADAPTER_WEIGHTS)))
        return files

    def _weight_files(self) -> list[Path]:
        path = self.base.find(*_WEIGHTS)
        if path and path.suffix == ".json":
            shards = set(json.loads(path.read_bytes())["weight_map"].values())
            return list(filter(None, map(self.base.find, shards)))
        return [path] if path else []

    @cached_property
    def _headers(self) -> dict[str, Any]:
        files = (load_state_dict(str(file), map_location="meta") for file in self._weight_files())
        return {name: tensor for tensors in files for name, tensor in tensors.items()}

    def read(self, dtype: torch.dtype, allow_unused: bool = True) -> tuple[Any, Any | None]:
        """Loads the model, and its tokenizer if it has one.

        Without `allow_unused`, a tensor that the architecture has no place for is refused.
        """
        base, adapter, config = self.base, self.adapter, self.config
        tokenizer = _read_tokenizer(base, config)
        generation = (adapter and _read_generation_config(adapter)) or _read_generation_config(base)
        network = self.read_network(dtype, allow_unused)
        if generation:
            network.generation_config = generation
        if adapter and adapter != base and adapter.find(*_TOKENIZER):
            # Some base models' own tokenizers have more tokens than there are embeddings.
            known = max(len(network.get_input_embeddings().weight), len(tokenizer or ()))
            tokenizer = _read_tokenizer(adapter, config)
            if tokenizer is not None and len(tokenizer) > known:
                raise LoadError(
                    f"the adapter {adapter} adds tokens, such as "
                    f"{tokenizer.convert_ids_to_tokens(known)!r}, but holds no embeddings for "
                    "them; save it with save_embedding_layers=True"
                )
        return network, tokenizer

    def read_network(self, dtype: torch.dtype, allow_unused: bool = True) -> Any:
        network = _read_weights(self.base, self.config, dtype, allow_unused)
        return merge_adapter(network, self.base, self.adapter) if self.adapter else network


def auto_class(config: Any) -> Any:
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def named_base(adapter: Source) -> Source | None:
    """Returns the base model that an adapter's config names, if any."""
    path = adapter.find(_ADAPTER_CONFIG)
    try:
        config = json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise LoadError(f"{_ADAPTER_CONFIG} of {adapter} cannot be read: {error}") from error
    name = config.get("base_model_name_or_path")
    return Source(name, config.get("revision")) if name else None


def _require_base(adapter: Source) -> Source:
    base, advice = named_base(adapter), f"give the base model as MODEL, with --adapter {adapter}"
    if not base or not base.find("config.json"):
        raise LoadError(f"it is an adapter, and its base model {base} was not found; {advice}")
    if _is_adapter(base):
        raise LoadError(f"it is an adapter for {base}, which holds another adapter; {advice}")
    return base


def _is_adapter(source: Source) -> bool:
    has_config = source.find(_ADAPTER_CONFIG) is not None
    if has_config and not source.find(*_ADAPTER_WEIGHTS):
        raise LoadError(f"the adapter {source} lacks {_ADAPTER_WEIGHTS[0]}")
    if not has_config and source.is_folder and source.find(*_ADAPTER_WEIGHTS):
        raise LoadError(f"the adapter {source} lacks {_ADAPTER_CONFIG}")
    return has_config


def _read_generation_config(source: Source) -> GenerationConfig | None:
    """Reads generation_config.json, if there is one, and raises if it is broken.

    transformers would ignore a broken file, and take the end tokens from elsewhere.
    """
    if not (path := source.find("generation_config.json")):
        return None
    try:
        config: GenerationConfig = GenerationConfig.from_dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise LoadError(f"{path.name} of {source} cannot be read: {error}") from error
    return config


def _read_tokenizer(source: Source, config: Any) -> Any | None:
    """Loads the tokenizer, or returns None if the checkpoint has no tokenizer files.

    Without files, transformers raises for some architectures, and for others makes a tokenizer of
    special tokens alone. If there are files, either outcome means that they are broken.
    """
    source.fetch_all(*_TOKENIZER_OPTIONAL, "chat_template.jinja")
    if source.find("chat_template.jinja"):
        source.find("additional_chat_templates/tool_use.jinja")
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            source.name, revision=source.revision, config=config, trust_remote_code=False
        )
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("it has no vocabulary")
    except Exception as error:
        if list(filter(None, map(source.find, _TOKENIZER))):  # Try all: any may be unreachable.
            raise LoadError(f"the tokenizer of {source} cannot be read: {error}") from error
        return None
    return tokenizer


def _read_weights(source: Source, config: Any, dtype: torch.dtype, allow_unused: bool) -> Any:
    # transformers would attach an adapter that lies beside the weights, without merging it or
    # making room for its tokens. It finds none if it is sent to look in another folder.
    elsewhere = {"subfolder": "no-adapter"} if source.find(_ADAPTER_CONFIG) else None
    network, report = auto_class(config).from_pretrained(
        source.name,
        revision=source.revision,
        dtype=dtype,
        attn_implementation="eager",  # The reference for the check: the others ignore soft-capping.
        output_loading_info=True,
        adapter_kwargs=elsewhere,
    )
    if missing := sorted(set(report["missing_keys"]) - {"final_logits_bias"}):
        raise LoadError(f"the checkpoint lacks weights, such as {missing[0]}")
    if not allow_unused and (unused := sorted(report["unexpected_keys"])):
        raise LoadError(
            f"its tensor {unused[0]} has no place in a {config.model_type}. If the model's "
            "answers do not depend on it, save the model without it."
        )
    return network
