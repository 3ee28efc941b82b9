"""One batched call of CTranslate2, on all cores."""

import os
from collections.abc import Callable

import ctranslate2
from transformers import AutoConfig, AutoTokenizer

from ..method import Load
from .converted import converted

LABEL = f"CTranslate2 {ctranslate2.__version__}"


def load(model: str, dtype: str) -> Callable[[Load], list[list[object]]]:
    arguments = ["--model", model, "--quantization", "float32", "--force", "--output_dir"]
    folder = converted(model, "ct2-transformers-converter", *arguments)
    names = {token: name for name, token in AutoTokenizer.from_pretrained(model).vocab.items()}
    has_encoder = AutoConfig.from_pretrained(model).is_encoder_decoder
    kind = ctranslate2.Translator if has_encoder else ctranslate2.Generator
    network = kind(folder, compute_type=dtype, intra_threads=len(os.sched_getaffinity(0)))

    def search(load: Load) -> list[list[object]]:
        prompts = [[names[token] for token in prompt] for prompt in load.prompts]
        beams = {"beam_size": load.width, "num_hypotheses": load.outputs or load.width}
        beams["max_batch_size"] = load.batch_size or 0
        if has_encoder:
            results = network.translate_batch(
                prompts, min_decoding_length=load.tokens, max_decoding_length=load.tokens, **beams
            )
            return [beam for result in results for beam in result.hypotheses]
        results = network.generate_batch(
            prompts,
            min_length=load.tokens,
            max_length=load.tokens,
            include_prompt_in_result=False,  # so that the prompt takes one pass
            **beams,
        )
        return [beam for result in results for beam in result.sequences_ids]

    return search
