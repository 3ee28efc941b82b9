"""How much memory the cache and the logits get."""

import torch

from ..kernels.host import free_memory
from ..options import Options
from .loaded import ModelInfo
from .runner import Runner

_MOST_CACHE_TOKENS = 1 << 20
_CPU_SHARE = 0.25  # of free memory; the rest is for catalogs, logits and other programs
_CUDA_SHARE = 0.8
_PIECE_BYTES = {"cpu": 128 << 20, "cuda": 1 << 30}


def piece_rows(info: ModelInfo, options: Options) -> int:
    most = min(_PIECE_BYTES[torch.device(info.device).type], options.max_logits_bytes)
    return max(1, min(most // (4 * info.vocab_size), 4096))


def default_cache_tokens(runner: Runner, info: ModelInfo, options: Options) -> int:
    shape = runner.cache_shape
    slot = 2 * shape.layers * shape.kv_heads * shape.head_dim * getattr(torch, info.dtype).itemsize
    if info.device == "cpu":
        room = free_memory() * _CPU_SHARE
    else:
        room = torch.cuda.mem_get_info(info.device)[0] * _CUDA_SHARE - options.max_logits_bytes
    return max(1, min(int(room // slot), _MOST_CACHE_TOKENS))
