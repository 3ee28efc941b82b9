"""How much memory the cache and the logits get."""

from dataclasses import replace

import numpy as np
import torch

from ..errors import LoadError
from ..kernels.devices import choose_batch_limits
from ..kernels.host import free_memory
from ..options import Options
from .loaded import ModelInfo, allocate_cache
from .runner import Runner
from .spans import Span, batch_of

_MOST_CACHE_TOKENS = 1 << 20
_CPU_SHARE = 0.25  # of free memory; the rest is for catalogs, logits and other programs
_CUDA_SHARE = 0.9  # of what a step leaves; the rest is for fragmentation and kernels' code
# A trainer may not have allocated its gradients, optimizer states and activations yet.
_SHARE_BESIDE_TRAINER, _MOST_TOKENS_BESIDE_TRAINER = 0.05, 1 << 17
_CPU_PIECE_BYTES = 128 << 20
_CUDA_PIECE_SHARE = 1 / 64  # of the GPU's total memory
# The logits, and what processors and a sampler's sort make of them, take up to 8 times their size.
# Selection keeps an int64 for each logit, and as much again while it narrows them.
_LOGIT_COPIES = 8 + 4


def piece_rows(info: ModelInfo, options: Options) -> int:
    most = _CPU_PIECE_BYTES
    if info.device != "cpu":
        most = int(torch.cuda.mem_get_info(info.device)[1] * _CUDA_PIECE_SHARE)
    return max(1, min(min(most, options.max_logits_bytes) // (4 * info.vocab_size), 4096))


def most_tokens(info: ModelInfo, options: Options) -> int:
    """Returns the most tokens in one pass. A request's beams are never split across passes."""
    batch_limits = choose_batch_limits(torch.device(info.device), options)
    return max(batch_limits.batch_tokens, options.max_beam_width)


def default_cache_tokens(
    runner: Runner, info: ModelInfo, options: Options, has_trainer: bool
) -> int:
    slot = runner.cache_shape.values_per_slot * getattr(torch, info.dtype).itemsize
    if has_trainer:
        free = free_memory() if info.device == "cpu" else torch.cuda.mem_get_info(info.device)[0]
        room = min(free * _SHARE_BESIDE_TRAINER, slot * _MOST_TOKENS_BESIDE_TRAINER)
    elif info.device == "cpu":
        room = free_memory() * _CPU_SHARE
    else:
        room = _cuda_room(runner, info, options) * _CUDA_SHARE
    return max(1, min(int(room // slot), _MOST_CACHE_TOKENS))


def _cuda_room(runner: Runner, info: ModelInfo, options: Options) -> int:
    """Returns the bytes of GPU memory that stay free during the largest step."""
    # CUDA graphs keep working memory of their own, beside that of the passes too large for them.
    step = 2 * _largest_pass(runner, info, options)
    step += _LOGIT_COPIES * piece_rows(info, options) * info.vocab_size * 4
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    if free <= step:
        raise LoadError(
            f"a step needs {step >> 20} MiB of the GPU's memory, and the weights leave "
            f"{free >> 20}; lower --max-batch-tokens, --max-beam-width or --max-logits-bytes"
        )
    return free - step


def _largest_pass(runner: Runner, info: ModelInfo, options: Options) -> int:
    """Runs as many tokens as a step may hold, all of them scored; returns the bytes it took."""
    tokens = most_tokens(info, options)
    spans = []
    for slots in np.split(np.arange(tokens), range(info.context, tokens, info.context)):
        prompt, source = np.zeros_like(slots), slice(None if info.is_encoder_decoder else 0)
        span = Span(slots, prompt, rows=len(prompt))
        spans.append(
            replace(span, source_slots=tokens + slots[source], source_tokens=prompt[source])
        )
    cache = allocate_cache(runner, 2 * tokens if info.is_encoder_decoder else tokens, info)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    runner.forward(batch_of(spans), cache)
    return torch.cuda.max_memory_allocated() - before
