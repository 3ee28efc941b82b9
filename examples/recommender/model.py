"""A tiny Llama that reads a history's tokens and predicts the next item's."""

from pathlib import Path

import torch
from shop import TOKEN_NAMES, Shop
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

HISTORY = 6  # items


def untrained() -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(TOKEN_NAMES),
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=None,
        eos_token_id=None,
    )
    return LlamaForCausalLM(config)


def train(shop: Shop, steps: int) -> LlamaForCausalLM:
    model = untrained()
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
    """The tokenizer knows no words. Its tokens are the codes, added as a real one's would be."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    tokenizer.add_tokens(TOKEN_NAMES)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
