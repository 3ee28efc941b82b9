"""A trainer's side: modules in memory, and what transformers says they compute."""

import torch
from transformers import AutoConfig

from hornbeam.engine import Options, RankParams
from hornbeam.engine.model.checkpoint import auto_class

PROMPT = list(range(30, 50))  # longer than a block of the prefix cache
ENTRIES = [[10, 20, 30], [10, 21, 31], [11, 20, 32], [12, 22, 30]]
RANK = RankParams(candidates=ENTRIES, end="none")


def options(**fields):
    return Options(**{"device": "cpu", "cache_tokens": 256} | fields)


def load(folder, dtype=torch.float32):
    auto = auto_class(AutoConfig.from_pretrained(folder))
    return auto.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


@torch.no_grad()
def train(model, seed=0):
    """Moves every trainable weight, as an optimizer would."""
    generator = torch.Generator().manual_seed(seed)
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight += 0.1 * torch.randn(weight.shape, generator=generator)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias[0, ::2] += 1
    return model


@torch.no_grad()
def true_logprobs(model, prompt=PROMPT):
    """Each entry's log-probability, by the module's own forward pass."""
    prompts, entries = torch.tensor([prompt] * len(ENTRIES)), torch.tensor(ENTRIES)
    if model.config.is_encoder_decoder:
        config = model.generation_config
        start = [config.decoder_start_token_id, *filter(None, [config.forced_bos_token_id])]
        target = torch.cat([torch.tensor([start] * len(ENTRIES)), entries], 1)
        logits = model(input_ids=prompts, decoder_input_ids=target, use_cache=False).logits
    else:
        logits = model(input_ids=torch.cat([prompts, entries], 1), use_cache=False).logits
    return (
        logits[:, -4:-1].float().log_softmax(2).gather(2, entries[..., None]).sum((1, 2)).tolist()
    )


def logprobs(engine, prompt=PROMPT):
    found = {tuple(each.entry): each.logprob for each in engine.rank_sync(prompt, RANK).results}
    return [found[tuple(entry)] for entry in ENTRIES]
