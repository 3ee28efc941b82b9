"""Models with random weights, and catalogs of random ids for them."""

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    PretrainedConfig,
    PreTrainedTokenizerFast,
)

from .method import in_thread
from .peers.process import ROOT

CODES = 256  # in each level's codebook
TINY = {  # the body of a Llama
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 384,
}
_SHARPNESS = 8  # the standard deviation of a sharp code's logit


def make_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Token 0 is the end token, and stands in for every other special token."""
    names = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    names += [f"t{token}" for token in range(len(names), size)]
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = dict.fromkeys(["eos_token", "pad_token", "unk_token"], "</s>")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def save_random_model(name: str, config: PretrainedConfig, first_sharp: int | None = None) -> str:
    """Writes a checkpoint under build/, the same one every time, and returns its folder.

    The codebook that begins at `first_sharp` gets nearly all the probability, and a few of its
    codes most of that, as after training.
    """
    folder = ROOT / "build/models" / name

    @torch.no_grad()
    def save() -> None:
        torch.manual_seed(0)
        auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        model = auto.from_config(config)
        if first_sharp is not None:
            head = model.get_output_embeddings().weight
            head[first_sharp:][:CODES].normal_(0, _SHARPNESS / head.shape[1] ** 0.5)
        model.save_pretrained(folder)
        make_tokenizer(config.vocab_size).save_pretrained(folder)

    in_thread(save)
    return str(folder)


def random_ids(count: int, levels: int, first_token: int) -> np.ndarray:
    """[count, levels] tokens, no two rows alike. Each level has a codebook of its own."""
    numbers = np.random.default_rng(0).choice(CODES**levels, count, replace=False)
    codes = np.stack(np.unravel_index(numbers, [CODES] * levels), axis=1)
    return codes + first_token + CODES * np.arange(levels)
