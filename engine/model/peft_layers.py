"""Reads a module that peft has adapted as the plain model that computes the same.

peft's own merge changes the module, so this one works on its tensors alone.
"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import LoadError
from .state_dict import Edit, StateDict, check_tensor

_ADVICE = "merge it into a copy of the model, with merge_and_unload"


class PeftLayers:
    """Where a module's adapted layers keep their tensors, and what their active adapters do."""

    def __init__(self, module: nn.Module | None) -> None:
        self._keys: set[str] = set()  # of all tensors inside those layers
        self._shapes: dict[str, torch.Size] = {}  # of those that are used
        self._names: dict[str, str] = {}  # by key: the name in a plain model
        self._edits: list[tuple[str, Callable[..., Tensor], list[str]]] = []  # name, edit, keys
        if module is not None and "peft" in sys.modules:
            self._visit(module, "")

    def apply(self, tensors: Mapping[str, Tensor]) -> StateDict:
        """Takes the tensors of such a module, or of a plain one."""
        if self._keys.isdisjoint(tensors):
            return StateDict(self.renamed(tensors))
        for key, shape in self._shapes.items():
            if key not in tensors:
                raise LoadError(f"{key} is missing")
            check_tensor(key, tensors[key], shape)
        edits: dict[str, list[Edit]] = {}
        for name, edit, keys in self._edits:
            edits.setdefault(_uncompiled(name), []).append(
                Edit(edit, [tensors[key] for key in keys])
            )
        return StateDict(self.renamed(tensors), edits)

    def renamed(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Leaves the adapters' own tensors out, and gives the others their plain names."""
        kept = (key for key in tensors if key in self._names or key not in self._keys)
        return {_uncompiled(self._names.get(key, key)): tensors[key] for key in kept}

    def _visit(self, module: nn.Module, prefix: str) -> None:
        for name, child in module.named_children():
            if type(child).__module__.startswith("peft."):
                self._read_layer(child, prefix + name)
            else:
                self._visit(child, f"{prefix}{name}.")

    def _read_layer(self, layer: Any, path: str) -> None:
        from peft.tuners import lora
        from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

        tensors = layer.state_dict(prefix=f"{path}.", keep_vars=True)
        keys = {id(tensor): key for key, tensor in tensors.items()}
        self._keys.update(tensors)

        def edit(name: str, apply: Callable[..., Tensor], *used: Tensor) -> None:
            self._shapes |= {keys[id(tensor)]: tensor.shape for tensor in used}
            self._edits.append((f"{path}.{name}", apply, [keys[id(tensor)] for tensor in used]))

        base: nn.Module
        if isinstance(layer, ModulesToSaveWrapper):
            copies = _active(layer, layer.modules_to_save)
            base = layer.modules_to_save[copies[0]] if copies else layer.original_module
        elif isinstance(layer, TrainableTokensWrapper):
            tokens, base = layer.token_adapter, layer.original_module
            for adapter in _active(tokens, tokens.trainable_tokens_delta):
                rows = tokens.trainable_tokens_delta[adapter]
                edit("weight", partial(_replace_rows, tokens.token_indices[adapter]), rows)
        elif type(layer) in (lora.Linear, lora.Embedding):
            base = layer.base_layer
            _read_lora(layer, path, edit)
        else:
            raise LoadError(f"{path} is a peft {type(layer).__name__}, not plain LoRA; {_ADVICE}")
        inner = next(name for name, part in layer.named_modules() if part is base)
        for name, _ in chain(base.named_parameters(), base.named_buffers()):
            self._names[f"{path}.{inner}.{name}"] = f"{path}.{name}"


def _uncompiled(name: str) -> str:
    """`torch.compile` puts this into the names, if it is applied layer by layer."""
    return name.replace("._orig_mod.", ".")


def _read_lora(layer: Any, path: str, edit: Callable[..., None]) -> None:
    adapters = _active(layer, layer.r)
    for adapter in adapters:
        variant = type(layer.lora_variant.get(adapter)).__name__
        is_dora = variant.startswith("Dora") and len(adapters) == 1
        if adapter in layer.lora_variant and not is_dora:
            raise LoadError(f"{path} uses {variant}, not plain LoRA or one DoRA; {_ADVICE}")
        if is_embedding := adapter in layer.lora_embedding_A:
            used = [layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]]
        else:
            used = [layer.lora_A[adapter].weight, layer.lora_B[adapter].weight]
        used += [layer.lora_magnitude_vector[adapter].weight] if is_dora else []
        scaling = layer.scaling[adapter]
        edit("weight", partial(_add_lora, scaling, is_embedding or layer.fan_in_fan_out), *used)
        if layer.lora_bias[adapter]:
            if layer.base_layer.bias is None:
                raise LoadError(f"{path} has a lora_bias, but no bias to merge that into")
            edit("bias", partial(torch.add, alpha=scaling), layer.lora_B[adapter].bias)


def _active(layer: Any, adapters: Any) -> list[str]:
    """Returns those of a layer's `adapters` that are in use, and not in its weights already."""
    if getattr(layer, "merged_adapters", None):
        if layer.disable_adapters:
            raise LoadError("an adapter is both merged and disabled; call unmerge_adapter first")
        return []
    return [] if layer.disable_adapters else [a for a in layer.active_adapters if a in adapters]


def _add_lora(
    scaling: float,
    is_transposed: bool,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    magnitude: Tensor | None = None,
) -> Tensor:
    """`weight` is [out, in], unless it is transposed. DoRA gives each output its `magnitude`."""
    merged = weight.addmm(*((a.T, b.T) if is_transposed else (b, a)), alpha=scaling)
    if magnitude is not None:
        rows = merged.T if is_transposed else merged
        rows.mul_((magnitude / rows.norm(dim=1))[:, None])
    return merged


def _replace_rows(tokens: list[int], weight: Tensor, rows: Tensor) -> Tensor:
    return weight.index_copy(0, torch.tensor(tokens, device=weight.device), rows)
