"""Loads a `Model` from a Hub name, a folder or a module, and checks it against transformers."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..errors import LoadError
from ..kernels.check import check_kernels
from ..kernels.devices import choose_device, choose_dtype, model_kernels, runs_triton
from ..kernels.host import give_back_memory
from ..kernels.interface import Kernels
from ..options import Options
from ..recommender import is_recommender_folder
from ..tokenizer.languages import Languages
from ..tokenizer.vocabulary import Vocabulary
from . import bart, check, t5
from .checkpoint import Checkpoint
from .context import context_length
from .decoder import Decoder
from .encoder_decoder import EncoderDecoder
from .fused import FusedDecoder, can_fuse
from .generation_config import NO_DEFAULTS, SearchDefaults
from .graphs import Graphed
from .in_memory import InMemory
from .loaded import Model, ModelInfo, allocate_cache
from .memory import default_cache_tokens, most_tokens, piece_rows
from .runner import Runner
from .spans import Span, batch_of
from .support import T5_FAMILY, drop_towers, layer_configs
from .weight_source import Origin, WeightSource
from .weight_store import WeightStore

log = logging.getLogger(__name__)

_LOADING_BYTES = 128 << 20  # for the tokenizer, the checks and the first passes


def load_model(given: str | nn.Module, options: Options, tokenizer: Any | None = None) -> Model:
    """`tokenizer` takes the place of a checkpoint's own. Neither it nor a module is changed."""
    if isinstance(given, nn.Module):
        model = _load_module(given, options, deepcopy(tokenizer))
    else:
        model = _load_checkpoint(given, options, deepcopy(tokenizer))
    gc.collect()
    give_back_memory()
    return model


def bytes_to_load(name: str, options: Options) -> int:
    """Returns about the most memory of the host that loading a checkpoint takes."""
    with naming_model(name):
        checkpoint = Checkpoint.find(name, options.adapter)
        stored = checkpoint.stored_dtype()
        wide = torch.promote_types(stored, torch.float32)
        dtype: torch.dtype = wide if options.dtype == "auto" else getattr(torch, options.dtype)
        # It holds the weights as transformers has read them, and as the kernels have packed them.
        own = checkpoint.parameters * (dtype.itemsize + stored.itemsize) + _LOADING_BYTES
    draft = replace(options, adapter=None, draft_model=None, speculate=None)
    return own + (bytes_to_load(options.draft_model, draft) if options.draft_model else 0)


@contextmanager
def naming_model(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Loaders raise all kinds; the user needs one line.
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        raise LoadError(f"Cannot load the model {name}: {reason}") from error


@torch.no_grad()
def _load_checkpoint(name: str, options: Options, tokenizer: Any | None) -> Model:
    device = choose_device(options.device)
    with naming_model(name):
        checkpoint = Checkpoint.find(name, options.adapter)
        dtype = choose_dtype(options.dtype, device, checkpoint.stored_dtype())
        network, own = checkpoint.read(dtype)
        tokenizer = own if tokenizer is None else tokenizer
        if tokenizer is None and not is_recommender_folder(name):
            log.warning("%s has no tokenizer: prompts and entries must be token ids", name)
        drop_towers(network)
        place = Path(name).resolve() if Path(name).is_dir() else str(name)
        origin = Origin(partial(_read_again, place, options.adapter, dtype))
        model = _prepare(name, _unmapped(network.to(device)), tokenizer, options, origin)
        model.files = checkpoint.files()
        return model


def _read_again(place: Path | str, adapter: str | None, dtype: torch.dtype) -> Any:
    with naming_model(str(place)):
        if isinstance(place, Path) and not place.is_dir():
            raise LoadError("the folder is gone")
        return Checkpoint.find(str(place), adapter).read_network(dtype)


@torch.no_grad()
def _load_module(module: nn.Module, options: Options, tokenizer: Any | None) -> Model:
    with naming_model(name := type(module).__name__):
        if options.adapter is not None:
            raise LoadError("adapter goes with a checkpoint; pass a peft module instead")
        found = InMemory(module)
        device = choose_device(found.device if options.device == "auto" else options.device)
        found.saved.wait()
        network = found.read(choose_dtype(options.dtype, device, found.stored_dtype()), device)
        origin = Origin(lambda: module, module, found.unused)
        if tokenizer is not None and len(tokenizer) > len(network.get_input_embeddings().weight):
            log.warning(
                "The tokenizer has tokens that the model lacks. Call resize_token_embeddings"
            )
        return _prepare(name, network, tokenizer, options, origin)


def _unmapped(network: Any) -> Any:
    """Copies the weights out of the mapped checkpoint, which the next release may overwrite."""
    for tensor in *network.parameters(), *network.buffers():
        if not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()
    return network


def _prepare(
    name: str, network: Any, tokenizer: Any | None, options: Options, origin: Origin
) -> Model:
    """Builds and checks a `Model` from a transformers model with eager attention.

    `network` is taken apart in the process.
    """
    if tokenizer is None and options.chat_template:
        raise LoadError("it has no tokenizer, which --chat-template needs")
    network.eval().requires_grad_(False)
    context = context_length(network.config, options.max_context)
    plain = check.Check(network, tokenizer, context)
    info = describe(name, network, tokenizer, plain.vocab_size, context, options)
    device, dtype = network.device, network.dtype
    kernels = model_kernels(device, dtype, options)
    store = WeightStore(network, kernels)
    with _naming_failure(network):
        runner = _runner(network, store, options, context)
    if triton := runs_triton(device, dtype, options):
        heads = layer_configs(network.config)[0].num_attention_heads
        for shape in dict.fromkeys(runner.cache_shape.each):
            check_kernels(kernels, device, heads, shape.kv_heads, shape.head_dim)

    with _naming_failure(network):
        error = plain.error(runner, allocate_cache(runner, check.SLOTS, info))
    if not error < check.tolerance(1 if options.quantize else dtype.itemsize):
        advice = "; try --no-enable-model-kernels" if options.enable_model_kernels else ""
        raise LoadError(f"a packed run differs from its plain forward pass by {error:.1%}{advice}")

    vocabulary = vocabulary_of(tokenizer, info, options.chat_template)
    rows, has_trainer = piece_rows(info, options), origin.module is not None
    cache_tokens = options.cache_tokens or default_cache_tokens(runner, info, options, has_trainer)
    log.info(
        "Loaded %s on %s in %s: context %d, cache %d tokens",
        *(name, info.device, info.dtype, context, cache_tokens),
    )
    source = WeightSource(origin, store.expected, may_round=options.dtype != "auto")
    model = Model(info, vocabulary, runner, store, source, cache_tokens, rows)
    if triton:
        _compile_sparse_head(model)
        if options.enable_cuda_graphs:
            _add_graphs(model, kernels, options)
    return model


def vocabulary_of(
    tokenizer: Any | None, info: ModelInfo, template: str | None = None
) -> Vocabulary:
    return Vocabulary(
        tokenizer, info.vocab_size, info.is_encoder_decoder, template, info.end_tokens
    )


@contextmanager
def _naming_failure(network: Any) -> Iterator[None]:
    """Reports a failure as Hornbeam's own: transformers has just run the same checkpoint."""
    try:
        yield
    except (LoadError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise LoadError(
            f"{network.config.model_type} runs in transformers, but fails in "
            f"Hornbeam's packed forward pass ({type(error).__name__}: {error})"
        ) from error


def _compile_sparse_head(model: Model) -> None:
    one = np.zeros(1, np.int32)
    source = one[: model.info.is_encoder_decoder]
    span = Span(one, one, rows=1, source_slots=source + 1, source_tokens=source)
    model.project(model.forward(batch_of([span])), columns=one)


def _add_graphs(model: Model, kernels: Kernels, options: Options) -> None:
    # transformers' own modules may wait for the device, which no graph can hold.
    if not isinstance(model.runner, FusedDecoder | EncoderDecoder):
        log.info("No CUDA graphs: they cover Llama, Mistral, Qwen and the encoder-decoders")
        return
    tokens = most_tokens(model.info, options)
    model.add_graphs(partial(Graphed, model.runner, kernels, most_tokens=tokens))


def _runner(network: Any, store: WeightStore, options: Options, context: int) -> Runner:
    log.info("Forward pass: %s", store.kernels.description)
    if network.config.model_type in T5_FAMILY:
        return t5.convert(network, store)
    if network.config.is_encoder_decoder:
        return bart.convert(network, store)
    if options.enable_model_kernels and can_fuse(network.config):
        return FusedDecoder(network, store, context)
    return Decoder(network, store)


def describe(
    name: str, network: Any, tokenizer: Any | None, vocab_size: int, context: int, options: Options
) -> ModelInfo:
    config = network.generation_config

    def ids(field: str, owner: Any = config) -> tuple[int, ...]:
        value = getattr(owner, field, None)
        values = value if isinstance(value, list) else [value]
        return tuple(token for token in values if token is not None and 0 <= token < vocab_size)

    search = NO_DEFAULTS
    if options.enable_generation_config:
        search = SearchDefaults.read(config, vocab_size, has_tokenizer=tokenizer is not None)
    starts = ids("decoder_start_token_id") + ids("bos_token_id")
    has_encoder = network.config.is_encoder_decoder
    if has_encoder and not starts:
        raise LoadError("it names no decoder_start_token_id")
    return ModelInfo(
        name=name,
        device=str(network.device),
        dtype=str(network.dtype).removeprefix("torch."),
        vocab_size=vocab_size,
        context=context,
        # Fine-tuning teaches the tokenizer's end token, and often leaves the config as it was.
        end_tokens=tuple(dict.fromkeys(ids("eos_token_id") + ids("eos_token_id", tokenizer))),
        pad_tokens=frozenset(ids("pad_token_id") + ids("pad_token_id", tokenizer)),
        start_tokens=frozenset(ids("bos_token_id") + ids("bos_token_id", tokenizer)),
        decoder_start=starts[0] if has_encoder else None,
        forced_first=next(iter(ids("forced_bos_token_id")), None) if has_encoder else None,
        forced_last=next(iter(ids("forced_eos_token_id")), None),
        languages=Languages(tokenizer if has_encoder else None, vocab_size),
        search=search,
    )
