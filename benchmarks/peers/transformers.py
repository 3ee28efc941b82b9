"""One batched call of transformers' `generate`."""

from collections.abc import Callable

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
    def search(load: Load) -> list[list[int]]:
        prompts = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(prompt) for prompt in load.prompts],
            batch_first=True,
            padding_value=-1,
            padding_side="right" if has_encoder else "left",
        )
        sequences = network.generate(
            prompts.clamp(min=0),
            attention_mask=(prompts >= 0).long(),
            do_sample=False,
            num_beams=load.width,
            num_return_sequences=load.width,
            min_new_tokens=load.tokens,
            max_new_tokens=load.tokens,
        )
        return sequences[:, 1 if has_encoder else prompts.shape[1] :].tolist()

    return search
