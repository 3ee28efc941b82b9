"""transformers' `generate`, a batch at a time."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from ..method import Load

LABEL = f"transformers {transformers.__version__}"


def load(model: str, dtype: str) -> Callable[[Load], list[list[int]]]:
    has_encoder = AutoConfig.from_pretrained(model).is_encoder_decoder
    auto = AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM
    network = auto.from_pretrained(model, dtype=dtype)

    @torch.inference_mode()
    def generate(batch: list[list[int]], load: Load) -> list[list[int]]:
        prompts = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(prompt) for prompt in batch],
            batch_first=True,
            padding_value=-1,
            padding_side="right" if has_encoder else "left",
        )
        start, allowed = 1 if has_encoder else prompts.shape[1], None
        if load.catalog:
            trie = _trie(load.catalog)

            def allowed(_: int, tokens: torch.Tensor) -> list[int]:
                return trie[tuple(tokens[start:].tolist())]

        # Its own cache would have as many layers as the encoder, which may be too few.
        caches = transformers.DynamicCache(), transformers.DynamicCache()
        sequences = network.generate(
            prompts.clamp(min=0),
            attention_mask=(prompts >= 0).long(),
            **({"do_sample": True, "top_k": 0} if load.samples else {"do_sample": False}),
            num_beams=1 if load.samples else load.width,
            num_return_sequences=load.outputs or load.width,
            min_new_tokens=load.tokens,
            max_new_tokens=load.tokens,
            prefix_allowed_tokens_fn=allowed,
            cache=transformers.EncoderDecoderCache(*caches) if has_encoder else None,
        )
        return sequences[:, start:].tolist()

    return lambda load: [beam for batch in load.batches() for beam in generate(batch, load)]


@cache
def _trie(path: str) -> dict[tuple[int, ...], list[int]]:
    following = defaultdict(set)
    for tokens in json.loads(Path(path).read_bytes()):
        for depth, token in enumerate(tokens):
            following[tuple(tokens[:depth])].add(token)
    return {prefix: list(tokens) for prefix, tokens in following.items()}
