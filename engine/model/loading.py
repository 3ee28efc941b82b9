"""From a Hub name or a folder to a checked `Model`."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..errors import LoadError
from ..kernels.check import check_kernels
from ..kernels.devices import choose_device, choose_dtype, model_kernels, runs_triton
from ..kernels.host import give_back_memory
from ..kernels.interface import Kernels
from ..options import Options
from . import bart, check, t5
from .checkpoint import read_checkpoint
from .context import context_length
from .decoder import Decoder
from .encoder_decoder import EncoderDecoder
from .fused import FusedDecoder, can_fuse
from .graphs import Graphed
from .languages import Languages
from .loaded import Model, ModelInfo, allocate_cache
from .memory import default_cache_tokens, most_tokens, piece_rows
from .runner import Runner
from .spans import Span, batch_of
from .support import T5_FAMILY, layer_configs
from .vocabulary import Vocabulary

log = logging.getLogger(__name__)


def load_model(name: str, options: Options) -> Model:
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device)
    try:
        with torch.no_grad():
            model = _load(name, options, device, dtype)
    except Exception as error:  # Loaders raise all kinds; the user needs one line.
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        raise LoadError(f"Cannot load the model {name}: {reason}") from error
    gc.collect()
    give_back_memory()
    return model


def _load(name: str, options: Options, device: torch.device, dtype: torch.dtype) -> Model:
    network, tokenizer = read_checkpoint(name, options.adapter, dtype)
    if tokenizer is None:
        if options.chat_template:
            raise LoadError("it has no tokenizer, which --chat-template needs")
        log.warning("%s has no tokenizer: prompts and entries must be token ids", name)
    _drop_towers(network)
    _copy_what_stays(network)
    return prepare_model(name, network.to(device), tokenizer, options)


def _drop_towers(network: Any) -> None:
    """Only text is served, so a checkpoint's image and audio encoders need no memory."""
    for name in "vision_tower", "audio_tower":
        if hasattr(network.base_model, name):
            setattr(network.base_model, name, None)


def _copy_what_stays(network: Any) -> None:
    """Else a norm's few bytes would keep the checkpoint mapped, beside its repacked weights."""
    for module in network.modules():
        for weight in module.parameters(recurse=False):
            if weight.ndim < 2 or isinstance(module, torch.nn.Embedding):
                weight.data = weight.data.clone()


def prepare_model(name: str, network: Any, tokenizer: Any | None, options: Options) -> Model:
    """Takes a transformers model with eager attention apart, and checks what it builds."""
    network.eval().requires_grad_(False)
    context = context_length(network.config, options.max_context)
    plain = check.Check(network, tokenizer, context)
    info = _describe(name, network, tokenizer, plain.vocab_size, context)
    device, dtype = network.device, network.dtype
    kernels = model_kernels(device, dtype, options)
    with _naming_failure(network):
        runner = _runner(network, kernels, options, context)
    if triton := runs_triton(device, dtype, options):
        heads = layer_configs(network.config)[0].num_attention_heads
        for shape in dict.fromkeys(runner.cache_shape.each):
            check_kernels(kernels, device, heads, shape.kv_heads, shape.head_dim)

    with _naming_failure(network):
        error = plain.error(runner, allocate_cache(runner, check.SLOTS, info))
    exact = network.dtype.itemsize >= 4 and not options.quantize
    if not error < (2e-3 if exact else 0.3 if options.quantize else 0.2):
        advice = "; try --no-enable-model-kernels" if options.enable_model_kernels else ""
        raise LoadError(f"a packed run differs from its plain forward pass by {error:.1%}{advice}")

    vocabulary = Vocabulary(
        tokenizer, info.vocab_size, info.is_encoder_decoder, options.chat_template, info.end_tokens
    )
    if tokenizer is not None:
        _warn_of_other_end_token(tokenizer, info)
    rows = piece_rows(info, options)
    cache_tokens = options.cache_tokens or default_cache_tokens(runner, info, options)
    log.info(
        "Loaded %s on %s in %s: context %d, cache %d tokens",
        *(name, info.device, info.dtype, context, cache_tokens),
    )
    model = Model(info, vocabulary, runner, cache_tokens, rows)
    if triton:
        _compile_sparse_head(model)
        if options.enable_cuda_graphs:
            _add_graphs(model, kernels, options)
    return model


@contextmanager
def _naming_failure(network: Any) -> Iterator[None]:
    """transformers has just run this model, so the checkpoint is not what is at fault."""
    try:
        yield
    except (LoadError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise LoadError(
            f"{network.config.model_type} runs in transformers, but fails in "
            f"Hornbeam's packed forward pass ({type(error).__name__}: {error})"
        ) from error


def _warn_of_other_end_token(tokenizer: Any, info: ModelInfo) -> None:
    """A model that was tuned to end on its tokenizer's end token would write on past it."""
    if tokenizer.eos_token_id is None or tokenizer.eos_token_id in info.end_tokens:
        return

    def label(token: int) -> str:
        return f"{tokenizer.convert_ids_to_tokens(token)!r} (id {token})"

    known = [label(token) if token < len(tokenizer) else f"id {token}" for token in info.end_tokens]
    log.warning(
        "The tokenizer of %s ends a text with %s, but its generation config with %s. Outputs end "
        "only as the generation config says: add the id to its eos_token_id, or send it in "
        "stop_token_ids",
        *(info.name, label(tokenizer.eos_token_id), " or ".join(known) or "no token"),
    )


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
    model.runner = Graphed(model.runner, kernels, model.cache, most_tokens(model.info, options))


def _runner(network: Any, kernels: Kernels, options: Options, context: int) -> Runner:
    log.info("Forward pass: %s", kernels.description)
    if network.config.model_type in T5_FAMILY:
        return t5.convert(network, kernels)
    if network.config.is_encoder_decoder:
        return bart.convert(network, kernels)
    if options.enable_model_kernels and can_fuse(network.config):
        return FusedDecoder(network, kernels, context)
    return Decoder(network, kernels)


def _describe(
    name: str, network: Any, tokenizer: Any | None, vocab_size: int, context: int
) -> ModelInfo:
    """Of the generation config, only token ids count: its search settings never apply."""

    def ids(field: str) -> tuple[int, ...]:
        value = getattr(network.generation_config, field, None)
        values = value if isinstance(value, list) else [value]
        return tuple(token for token in values if token is not None and token < vocab_size)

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
        end_tokens=ids("eos_token_id"),
        decoder_start=starts[0] if has_encoder else None,
        forced_first=next(iter(ids("forced_bos_token_id")), None) if has_encoder else None,
        forced_last=next(iter(ids("forced_eos_token_id")), None),
        languages=Languages(tokenizer if has_encoder else None, vocab_size),
    )
