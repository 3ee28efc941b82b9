"""A tiny Llama that reads a history's tokens and predicts the next item's."""

from pathlib import Path

import numpy as np
import torch
from shop import CODES, LEVELS, Shop
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

HISTORY = 6  # items


def train(shop: Shop, steps: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=CODES * LEVELS,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(steps):
        batch = torch.from_numpy(shop.tokens[shop.histories(64, HISTORY + 1)]).flatten(1)
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.eval()


def save(model: LlamaForCausalLM, folder: Path) -> None:
    """Requests hold token ids, so the tokenizer only gives the codes names to be shown by."""
    names = [f"{level}{code}" for level in "dsp" for code in range(CODES)]
    words = models.WordLevel({name: token for token, name in enumerate(names)}, unk_token="d0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
    model.save_pretrained(folder)


@torch.no_grad()
def score_every_prefix(model: LlamaForCausalLM, shop: Shop, seen: np.ndarray) -> np.ndarray:
    """[items, levels] log-probabilities of an item's tokens so far, by transformers alone.

    One sequence for each department holds the history, the department, and then all its shelves
    side by side: at one position, and hidden from each other.
    """
    tokens, codes = torch.from_numpy(shop.tokens), torch.arange(CODES)
    history = tokens[seen].flatten()
    ids = torch.stack([torch.cat([history, code[None], CODES + codes]) for code in codes])
    positions = torch.arange(ids.shape[1]).clamp(max=len(history) + 1)
    visible = (positions[:, None] > positions) | torch.eye(len(positions), dtype=torch.bool)
    logits = model(ids, attention_mask=visible[None, None], position_ids=positions[None]).logits
    logprobs = logits[:, len(history) - 1 :].log_softmax(-1)  # [departments, 2 + shelves, vocab]

    department, shelf, place = tokens.T
    steps = [
        logprobs[0, 0, department],
        logprobs[department, 1, shelf],
        logprobs[department, 2 + shelf - CODES, place],
    ]
    return torch.stack(steps, dim=1).cumsum(1).numpy()
