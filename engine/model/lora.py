"""Merges a LoRA adapter into its base model's weights, so that serving it costs nothing extra."""

import logging
import warnings
from collections import Counter
from collections.abc import Mapping
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from ..errors import LoadError
from .source import Source

log = logging.getLogger(__name__)

_PEFT_PREFIX = "base_model.model."


def require_peft(adapter: str) -> None:
    if find_spec("peft") is None:
        raise LoadError(f"the adapter {adapter} needs peft: pip install 'hornbeam[lora]'")


def merge_adapter(network: Any, base: Source, adapter: Source) -> Any:
    """Returns `network` with the adapter merged into its weights."""
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):  # peft draws weights.
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # `_merge` handles tying.
            warnings.filterwarnings("ignore", ".*already merged")
            network = _merge(network, base, adapter)
    except Exception as error:  # peft raises all kinds.
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise LoadError(f"the adapter {adapter} cannot be merged into it: {reason}") from error
    log.info("Merged the adapter %s into %s", adapter, base)
    return network


def _merge(network: Any, base: Source, adapter: Source) -> Any:
    import peft  # an optional dependency

    config: Any = peft.PeftConfig.from_pretrained(adapter.name)
    if config.peft_type != peft.PeftType.LORA:
        raise LoadError(f"it is of type {peft.PeftType(config.peft_type).value}, not LORA")
    if adapter != base:
        _compare_bases(config.base_model_name_or_path, base, network.config)
    renamed = getattr(network, "_checkpoint_conversion_mapping", None)
    weights = peft.load_peft_weights(adapter.name, device="cpu", key_mapping=renamed)
    if size := _new_vocabulary_size(network, weights, config):
        _resize_vocabulary(network, size)

    adapted = peft.PeftModel(network, config)
    report: Any = peft.set_peft_model_state_dict(adapted, weights)
    # peft ignores unexpected and missing keys, and would half apply another model's adapter.
    # Keys with `modules_to_save` are second copies that it writes of a resized table.
    if extra := [key for key in report.unexpected_keys if ".modules_to_save." not in key]:
        raise LoadError(f"the model has no place for its {extra[0].removeprefix(_PEFT_PREFIX)}")
    if missing := [key for key in report.missing_keys if ".lora_" in key]:
        raise LoadError(f"it lacks {missing[0].removeprefix(_PEFT_PREFIX)}")

    _untie_adapted_layers(adapted)
    if network.dtype.itemsize == 2:
        for layer in adapted.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                _merge_into_16_bits(layer)
    merged = adapted.merge_and_unload()
    for name, weight in merged.named_parameters():
        if not weight.isfinite().all():
            raise LoadError(f"it leaves part of {name} unset or not finite")
    return merged


def round_stochastically(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds a merged weight to 16 bits, the same way every time.

    A briefly trained adapter moves a weight by less than the step to the next 16-bit value, so
    rounding to the nearest would undo the training. This keeps each change on average.
    """
    nearest = exact.to(dtype)
    error = exact - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    generator = torch.Generator(exact.device).manual_seed(0)
    draws = torch.rand(exact.shape, generator=generator, device=exact.device)
    return torch.where(draws < error / (other.float() - nearest), other, nearest)


def _merge_into_16_bits(layer: Any) -> None:
    base = layer.get_base_layer()
    dtype = next(base.parameters()).dtype
    base.float()
    layer.merge()
    for weight in base.parameters():
        weight.data = round_stochastically(weight.data, dtype)


def _compare_bases(trained_on: str | None, base: Source, config: Any) -> None:
    """Warns if the adapter names another base model, and raises if its model type differs.

    MODEL may be a copy of the adapter's base under another name, so a name alone is no error.
    """
    if not trained_on or base.is_named(trained_on):
        return
    if Path(trained_on, "config.json").is_file():
        kind = AutoConfig.from_pretrained(trained_on, trust_remote_code=False).model_type
        if kind != config.model_type:
            raise LoadError(f"it was trained on {trained_on}, a {kind} model")
    log.warning("The adapter was trained on %s. Check that %s is the same model", trained_on, base)


def _new_vocabulary_size(network: Any, weights: Mapping[str, Tensor], config: Any) -> int | None:
    """Returns the vocabulary size that the adapter needs, or None if it is unchanged.

    An adapter that adds tokens holds whole embedding tables, or just those tokens' rows.
    """
    tables = (network.get_input_embeddings(), network.get_output_embeddings())
    for name, module in network.named_modules(remove_duplicate=False):
        if module in tables or (isinstance(module, torch.nn.Embedding) and "embed_tokens" in name):
            for key, saved in weights.items():
                is_table = key.startswith(f"{_PEFT_PREFIX}{name}.") and key.endswith(".weight")
                if is_table and ".lora_" not in key and len(saved) != len(module.weight):
                    return len(saved)
    rows = config.trainable_token_indices or [0]
    last: int = max(map(max, rows.values())) if isinstance(rows, dict) else max(rows)
    return last + 1 if last >= len(tables[0].weight) else None


def _resize_vocabulary(network: Any, size: int) -> None:
    """Resizes the embeddings and the head. New rows are NaN, so unfilled ones are noticed."""
    table, head = network.get_input_embeddings().weight, network.get_output_embeddings().weight
    was_tied, old_head = head.data_ptr() == table.data_ptr(), head.data[:size]
    network.resize_token_embeddings(size, mean_resizing=False)
    if not was_tied:  # Resizing ties the head of Flan-T5, which has weights of its own.
        own = old_head.new_empty(size, old_head.shape[1])
        own[: len(old_head)] = old_head
        network.get_output_embeddings().weight = torch.nn.Parameter(own)
    for module in (network.get_input_embeddings(), network.get_output_embeddings()):
        module.weight.data[len(old_head) :] = torch.nan


def _untie_adapted_layers(adapted: Any) -> None:
    """Gives each adapted layer that has tied weights a copy of its own.

    LoRA on a head changed the head alone in training, even if the embeddings share its weights.
    Merging into the shared weights would change both.
    """
    uses = Counter(p.data_ptr() for _, p in adapted.named_parameters(remove_duplicate=False))
    for layer in list(adapted.modules()):
        weight = getattr(getattr(layer, "base_layer", None), "weight", None)
        if weight is not None and uses[weight.data_ptr()] > 1:
            layer.base_layer = deepcopy(layer.base_layer)
