"""A T5 from its tensors alone, whatever wraps them.

GRID and its relatives are T5s in disguise. Their heads, one for each level, are stacked into one,
and their start vector and separator become two more tokens.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import T5Config, T5ForConditionalGeneration

from ...engine.arrays import offsets
from ...engine.errors import LoadError, quote
from ...engine.model.deep_t5 import DeepT5, DeepT5Config
from .network import Network
from .torch_files import read_torch_file

_IN_STACK = re.compile(r"(.*\.)(block\.\d+\.layer\.\d+\..+|final_layer_norm\.weight)")
_IN_MLP = re.compile(r"mlp\.model\.(\d+)")
_BUCKETS = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
# How the name of a tensor outside the stacks ends, and the place that it gets.
_OUTSIDE = {
    r"(?:shared|embed_tokens)\.weight": "shared.weight",
    r"lm_head\.weight": "lm_head.weight",
    r"item_sid_embedding_table(?:_encoder)?\.weight": "codes",
    r"decoder_mlp\.(\d+)\.weight": r"head.\1",
    "bos_token": "start",
    "sep_token": "separator",
}
_ITEM_CODES = re.compile(r"(.*\.)?codebooks")  # a copy of the ids, which --ids gives


def read_state_dict(path: Path) -> Network:
    placed = _Placed(_find_tensors(path))
    has_heads = "head.0" in placed.tensors
    notes, heads, after_item = [], list[range](), list[int]()
    if has_heads:
        heads, start, after_item = _stack_heads(placed)
        notes.append(f"A head for each of {len(heads)} levels. Token {start} is the start vector.")
        notes += [
            f"Token {token} is the separator, which follows every item." for token in after_item
        ]
    else:
        start = 0
        notes.append("Token 0 starts the decoder, and there is no end token.")
    table = placed.get("shared.weight")
    is_tied = torch.equal(placed.tensors.setdefault("lm_head.weight", table), table)
    config = _config(placed, is_tied, start, pad=None if has_heads else 0)
    if is_tied:
        notes.append("The head equals the embeddings, so the decoder's output is scaled.")
    else:
        notes.append("The head has weights of its own, so the decoder's output is not scaled.")
    return Network(
        _module(placed, config, is_tied), None, heads, after_item, _describe(config) + notes
    )


def _find_tensors(path: Path) -> Mapping[str, object]:
    """Returns the one state dict of a T5 in the file, at its top or under some keys."""

    def search(value: object, keys: str, depth: int) -> Iterator[tuple[str, Mapping[str, object]]]:
        if isinstance(value, dict) and depth:
            if any(isinstance(name, str) and name.endswith(_BUCKETS) for name in value):
                yield keys, {str(name): tensor for name, tensor in value.items()}
            else:
                for name, inner in value.items():
                    yield from search(inner, f"{keys}[{quote(name)}]", depth - 1)

    saved = load_file(path) if path.suffix.lower() == ".safetensors" else read_torch_file(path)
    if not (found := dict(search(saved, "", 3))):
        raise LoadError(
            "it holds no state dict of a T5. Save a T5's state_dict(), not the module itself. "
            "For another model, give the folder that save_pretrained writes."
        )
    if len(found) > 1:
        raise LoadError(f"it holds a T5 under each of {', '.join(found)}. Save only one.")
    return next(iter(found.values()))


class _Placed:
    """A file's tensors, under the names that transformers gives them."""

    def __init__(self, saved: Mapping[str, object]) -> None:
        self.tensors, self._origins = dict[str, Tensor](), dict[str, str]()
        in_stack = [match for name in saved if (match := _IN_STACK.fullmatch(name))]
        self._sides = {match[1]: "encoder" for match in in_stack if match[2] == _BUCKETS}
        self._sides |= {match[1]: "decoder" for match in in_stack if "EncDecAttention" in match[2]}
        # An MLP's linear layers are numbered together with its activations and dropouts.
        self.linears = sorted({int(number) for name in saved for number in _IN_MLP.findall(name)})
        has_codes = any(self._place(name) == "codes" for name in saved)
        for name, tensor in saved.items():
            place = self._place(name)
            if has_codes and (place == "shared.weight" or _ITEM_CODES.fullmatch(name)):
                continue  # Such a model never reads the embeddings of its stacks.
            if place is None or not isinstance(tensor, Tensor) or not tensor.is_floating_point():
                raise self._no_place(name)
            if not tensor.isfinite().all():
                raise LoadError(f"its tensor {quote(name, 200)} holds NaN or infinity.")
            if not torch.equal(self.tensors.setdefault(place, tensor), tensor):
                pair = f"{quote(self._origins[place], 200)} and {quote(name, 200)}"
                raise LoadError(f"its tensors {pair} have the same place in a T5, but differ.")
            self._origins.setdefault(place, name)

    def get(self, place: str) -> Tensor:
        """Returns a matrix."""
        if place not in self.tensors:
            raise LoadError(f"it lacks a tensor for {place}.")
        matrix: Tensor = torch.atleast_2d(self.tensors[place])
        return matrix

    def check(self, wanted: Mapping[str, Tensor]) -> None:
        for place in self.tensors:
            if place not in wanted:
                raise self._no_place(self._origins[place])
        for place, like in wanted.items():
            self.get(place)
            self.check_shape(place, like.shape)

    def check_shape(self, place: str, shape: tuple[int, ...]) -> None:
        if (found := self.tensors[place].shape) != shape:
            name = quote(self._origins.get(place, place), 200)
            problem = f"its tensor {name} has the shape {list(found)}"
            raise LoadError(f"{problem}, where the others call for {list(shape)}.")

    def _place(self, name: str) -> str | None:
        if (match := _IN_STACK.fullmatch(name)) and match[1] in self._sides:
            inner = _IN_MLP.sub(
                lambda mlp: f"DenseReluDense.linears.{self.linears.index(int(mlp[1]))}", match[2]
            )
            return f"{self._sides[match[1]]}.{inner}"
        matches = ((re.fullmatch(rf"(?:.*\.)?{end}", name), to) for end, to in _OUTSIDE.items())
        return next((match.expand(place) for match, place in matches if match), None)

    def _no_place(self, name: str) -> LoadError:
        cause = ", since a request names no user" * ("user_embedding" in name)
        return LoadError(
            f"its tensor {quote(name, 200)} has no place in a T5{cause}. If the model's answers "
            "do not depend on it, save the state dict without it."
        )


def _stack_heads(placed: _Placed) -> tuple[list[range], int, list[int]]:
    """Returns each level's tokens, the start token, and the separator if there is one."""
    levels = next(level for level in count() if f"head.{level}" not in placed.tensors)
    heads = [f"head.{level}" for level in range(levels)]
    bounds = offsets([len(placed.get(head)) for head in heads]).tolist()
    vectors = ["start", *["separator"] * ("separator" in placed.tensors)]
    width = placed.get("codes").shape[-1]
    for place, rows in {"codes": bounds[-1], **dict.fromkeys(vectors, 1)}.items():
        placed.tensors[place] = placed.get(place).flatten(0, -2)
        placed.check_shape(place, (rows, width))
    for place in heads:
        placed.check_shape(place, (len(placed.get(place)), width))
    if "lm_head.weight" in placed.tensors:
        raise LoadError("it has both an lm_head and a head for each level.")
    table = torch.cat([placed.tensors.pop(place) for place in ["codes", *vectors]])
    head = torch.cat([*map(placed.tensors.pop, heads), table.new_zeros(len(vectors), width)])
    placed.tensors |= {"shared.weight": table, "lm_head.weight": head}
    start, *separator = range(bounds[-1], len(table))
    return [range(*pair) for pair in pairwise(bounds)], start, separator


def _config(placed: _Placed, is_tied: bool, start: int, pad: int | None) -> Any:
    def layers(side: str) -> int:
        norms = (f"{side}.block.{number}.layer.0.layer_norm.weight" for number in count())
        return next(number for number, norm in enumerate(norms) if norm not in placed.tensors)

    for side in "encoder", "decoder":
        placed.get(f"{side}.{_BUCKETS}")
    dense = "encoder.block.0.layer.1.DenseReluDense"
    is_gated = f"{dense}.wi_0.weight" in placed.tensors
    first = "linears.0" if placed.linears else "wi_0" if is_gated else "wi"
    buckets, heads = placed.get(f"encoder.{_BUCKETS}").shape[:2]
    fields: dict[str, Any] = {
        "vocab_size": len(placed.get("shared.weight")),
        "d_model": placed.get("shared.weight").shape[1],
        "d_kv": len(placed.get("encoder.block.0.layer.0.SelfAttention.q.weight")) // heads,
        "d_ff": len(placed.get(f"{dense}.{first}.weight")),
        "num_heads": heads,
        "num_layers": layers("encoder"),
        "num_decoder_layers": layers("decoder"),
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu" if is_gated else "relu",
        "tie_word_embeddings": is_tied,  # This is how T5 is told whether to scale.
        "decoder_start_token_id": start,
        "pad_token_id": pad,
        "eos_token_id": None,
    }
    if placed.linears:
        fields["feed_forward_layers"] = max(2, len(placed.linears))
    return (DeepT5Config if placed.linears else T5Config)(**fields)


def _module(placed: _Placed, config: Any, is_tied: bool) -> Any:
    is_deep = isinstance(config, DeepT5Config)
    with torch.device("meta"):
        module: Any = (DeepT5 if is_deep else T5ForConditionalGeneration)(config)
    wanted = {
        name: like for name, like in module.state_dict().items() if "embed_tokens" not in name
    }
    placed.check(wanted)
    for name, tensor in placed.tensors.items():
        weight = torch.nn.Parameter(tensor.clone(memory_format=torch.contiguous_format))
        owner, _, kind = name.rpartition(".")
        setattr(module.get_submodule(owner), kind, weight)
    for table in module.encoder.embed_tokens, module.decoder.embed_tokens:
        table.weight = module.shared.weight
    if is_tied and not is_deep:
        module.lm_head.weight = module.shared.weight
    return module


def _describe(config: Any) -> list[str]:
    depth = getattr(config, "feed_forward_layers", 2)
    return [
        f"A T5 with {config.num_layers} encoder and {config.num_decoder_layers} decoder layers, "
        f"{config.d_model} dimensions, {config.num_heads} heads of {config.d_kv} and "
        f"{config.relative_attention_num_buckets} position buckets.",
        f"Its feed-forward blocks have {depth} layers, and are {config.d_ff} wide.",
        f"Tensors do not show the rest, so T5's defaults apply: {config.feed_forward_proj}, "
        f"positions up to {config.relative_attention_max_distance} apart, and an epsilon of "
        f"{config.layer_norm_epsilon:g}.",
    ]
