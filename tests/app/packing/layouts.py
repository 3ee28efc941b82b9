"""Small recommenders, saved as each code base saves them, and a plain forward pass of each."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
import pandas as pd
import peft
import torch
from safetensors.torch import save_file
from tokenizers import processors
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, T5Config
from transformers.models.t5.modeling_t5 import T5ForConditionalGeneration, T5Stack

from tests.tiny import EOS, make_tokenizer, save_model

FORMAT_1 = Path(__file__).with_name("format_1")  # "GRID" below, packed for three items
LEVELS, SIZE, COUNT = 3, 8, 40
# The last level has only half its codebook in use.
CODES = np.stack(
    np.unravel_index(np.random.default_rng(0).choice(256, COUNT, False), (8, 8, 4)), axis=1
)
TEMPLATE, SEPARATOR = "The customer bought {}. Next: ", ", "
_T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_heads": 3, "num_layers": 2, "dropout_rate": 0}


@dataclass(frozen=True)
class Saved:
    checkpoint: Path
    flags: list  # for `hornbeam pack`
    ids: list  # of each row of CODES
    score: Callable  # from some rows of CODES, as a history, to the logprob of every row

    def ranking(self, rows):
        with torch.no_grad():
            return dict(zip(self.ids, self.score(rows).tolist(), strict=True))


def names(rows=slice(None), stem=""):
    return [
        [f"<{stem}{level}_{n}>" for level, n in zip("abc", row, strict=True)] for row in CODES[rows]
    ]


def coded_tokenizer(stem=""):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([f"<{stem}{level}_{n}>" for level in "cab" for n in range(SIZE)])
    return tokenizer


def seq2seq_scores(model, prompt, targets):
    targets = torch.as_tensor(targets)
    logits = model(torch.tensor([prompt] * len(targets)), labels=targets).logits
    return logits.log_softmax(-1).gather(2, targets[..., None]).sum((1, 2))


def causal_scores(model, tokenizer, stem, rows):
    text = TEMPLATE.format(SEPARATOR.join(map("".join, names(rows, stem))))
    ids = torch.tensor([tokenizer.encode(text + "".join(item)) for item in names(stem=stem)])
    logprobs = model(ids).logits[:, -LEVELS - 1 : -1].log_softmax(-1)
    return logprobs.gather(2, ids[:, -LEVELS:, None]).sum((1, 2))


def shaken(module):
    """Norms start as ones, which would hide a mistake in placing them."""
    for weight in module.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return module.eval()


def letter(folder):
    tokenizer = coded_tokenizer()
    closing = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", EOS)])
    tokenizer.backend_tokenizer.post_processor = closing
    model = AutoModelForSeq2SeqLM.from_pretrained(save_model(folder / "model", "t5", 0, tokenizer))
    (folder / "index.json").write_text(json.dumps(dict(enumerate(names()))))
    targets = list(map(tokenizer.convert_tokens_to_ids, names()))

    def score(rows):
        return seq2seq_scores(
            model, [token for row in rows for token in targets[row]] + [EOS], targets
        )

    return Saved(folder / "model", ["--ids", folder / "index.json"], list(range(COUNT)), score)


def mini_one_rec(folder):
    tokenizer = coded_tokenizer()
    model = AutoModelForCausalLM.from_pretrained(
        save_model(folder / "model", "llama", 0, tokenizer)
    )
    lines = (f"{''.join(item)}\tTitle {row}\t{row}\n" for row, item in enumerate(names()))
    (folder / "info.txt").write_text("".join(lines))
    flags = ["--ids", folder / "info.txt", "--template", TEMPLATE, "--separator", SEPARATOR]
    return Saved(
        folder / "model", flags, list(range(COUNT)), partial(causal_scores, model, tokenizer, "")
    )


def open_one_rec(folder):
    tokenizer, ids = coded_tokenizer("s_"), list(range(9000, 9000 + COUNT))
    model = AutoModelForCausalLM.from_pretrained(
        save_model(folder / "model", "qwen3", 0, tokenizer)
    )
    pd.DataFrame({"pid": ids, "sid": CODES.tolist()}).to_parquet(folder / "sid.parquet")
    flags = ["--ids", folder / "sid.parquet", "--template", TEMPLATE, "--separator", SEPARATOR]
    return Saved(folder / "model", flags, ids, partial(causal_scores, model, tokenizer, "s_"))


def adapter(folder):
    """It adds the codes' tokens to its base, and trains a head that the base ties."""
    base = save_model(folder / "base", "llama", tie_word_embeddings=True)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), coded_tokenizer()
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"]
    )
    model = peft.get_peft_model(model, config).eval()
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    ids = [f"B{row:03}" for row in range(COUNT)]
    pd.DataFrame(CODES, columns=["c0", "c1", "c2"]).assign(sku=ids).to_csv(
        folder / "ids.csv", index=False
    )
    flags = ["--ids", folder / "ids.csv", "--template", TEMPLATE, "--separator", SEPARATOR]
    return Saved(folder / "model", flags, ids, partial(causal_scores, model, tokenizer, ""))


def tiger(
    folder,
    wrap=lambda tensors: {f"model.{n}": t for n, t in tensors.items()},
    name="best.pth",
    **config,
):
    config = T5Config(vocab_size=1 + LEVELS * SIZE, decoder_start_token_id=0, **_T5 | config)
    model = T5ForConditionalGeneration(config)
    if not config.scale_decoder_outputs:
        model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight) / 4)
    save = save_file if name.endswith(".safetensors") else torch.save
    save(wrap(shaken(model).state_dict()), folder / name)
    np.save(folder / "codes.npy", CODES)
    tokens = 1 + SIZE * np.arange(LEVELS) + CODES
    flags = ["--ids", folder / "codes.npy", "--first-id", 1]

    def score(rows):
        return seq2seq_scores(model, tokens[rows].ravel().tolist(), tokens)

    return Saved(folder / name, flags, list(range(1, COUNT + 1)), score)


class DeepBlock(nn.Module):
    def __init__(self, norm, width, inner):
        super().__init__()
        self.layer_norm, self.mlp = norm, nn.Module()
        self.mlp.model = nn.Sequential(
            *(nn.Linear(width, inner), nn.ReLU(), nn.Linear(inner, inner), nn.ReLU(), nn.Dropout()),
            nn.Linear(inner, width),
        )

    def forward(self, x):
        return x + self.mlp.model(self.layer_norm(x))


class LevelHeads(nn.Module):
    """Stacks without embeddings, a start vector, maybe a separator, and a head for each level."""

    def __init__(self, is_deep, has_separator, levels=LEVELS, size=SIZE, **sizes):
        super().__init__()
        sizes = _T5 | sizes
        width, self.size = sizes["d_model"], size
        self.encoder = T5Stack(T5Config(vocab_size=2, use_cache=False, **sizes))
        self.decoder = T5Stack(T5Config(vocab_size=2, is_decoder=True, **sizes))
        for block in [*self.encoder.block, *self.decoder.block] * is_deep:
            block.layer[-1] = DeepBlock(block.layer[-1].layer_norm, width, sizes["d_ff"])
        self.table = nn.Embedding(levels * size, width)
        self.heads = nn.ModuleList(nn.Linear(width, size, bias=False) for _ in range(levels))
        self.start = nn.Parameter(torch.randn(1, width))
        self.separator = nn.Parameter(torch.randn(1, width)) if has_separator else None

    def forward(self, rows):
        codes = torch.from_numpy(CODES)
        items = self.table(codes + self.size * torch.arange(LEVELS))
        history = items[list(rows)]
        if self.separator is not None:
            history = torch.cat([history, self.separator.expand(len(history), 1, -1)], dim=1)
        memory = self.encoder(inputs_embeds=history.flatten(0, 1)[None]).last_hidden_state
        targets = torch.cat([self.start.expand(COUNT, 1, -1), items[:, :-1]], dim=1)
        hidden = self.decoder(
            inputs_embeds=targets,
            encoder_hidden_states=memory.expand(COUNT, -1, -1),
            use_cache=False,
        ).last_hidden_state
        return sum(
            head(hidden[:, level]).log_softmax(-1)[range(COUNT), codes[:, level]]
            for level, head in enumerate(self.heads)
        )

    def named_as(self, renaming):
        pairs = ((name.partition("."), tensor) for name, tensor in self.state_dict().items())
        return {renaming[first] + dot + rest: tensor for (first, dot, rest), tensor in pairs}


def save_with_training_objects(tensors, path):
    """As Lightning does. The objects' module is gone by the time that the file is read."""
    module = ModuleType("training_code")
    for name, base in ("Settings", dict), ("Stages", list), ("Callback", object):
        setattr(module, name, type(name, (base,), {"__module__": module.__name__}))
    callback = module.Callback()
    callback.best, callback.seen = torch.zeros(2), {1, 2}
    optimizer = partial(torch.optim.Adam, lr=0.1)
    settings = module.Settings(
        stages=module.Stages([callback]), optimizer=optimizer, net=nn.Linear(2, 2)
    )
    with patch.dict(sys.modules, training_code=module):
        torch.save({"epoch": 3, "state_dict": tensors, "hyper_parameters": settings}, path)


def grid(folder, is_deep=True, has_separator=True, change=lambda tensors: None):
    model = shaken(LevelHeads(is_deep, has_separator))
    tensors = model.named_as(
        {
            "encoder": "encoder.encoder.encoder",
            "decoder": "decoder.decoder",
            "table": "item_sid_embedding_table_encoder",
            "heads": "decoder.decoder_mlp",
            "start": "decoder.bos_token",
            "separator": "sep_token",
        }
    )
    tensors = {name: tensor for name, tensor in tensors.items() if "embed_tokens" not in name}
    twice = "encoder.encoder."
    tensors |= {n.replace(twice, "model.", 1): t for n, t in tensors.items() if twice in n}
    change(tensors)
    save_with_training_objects(tensors, folder / "last.ckpt")
    torch.save(torch.from_numpy(CODES).T, folder / "codes.pt")
    return Saved(folder / "last.ckpt", ["--ids", folder / "codes.pt"], list(range(COUNT)), model)


def rq_vae_recommender(folder):
    model = shaken(LevelHeads(is_deep=False, has_separator=True))
    tensors = model.named_as(
        {
            "encoder": "encoder.encoder",
            "decoder": "t5_decoder",
            "table": "item_sid_embedding_table",
            "heads": "decoder_mlp",
            "start": "bos_token",
            "separator": "sep_token",
        }
    )
    tensors["codebooks"] = codes = torch.from_numpy(CODES)
    torch.save({"iter": 9, "model": tensors, "optimizer": {"state": {}}}, folder / "checkpoint.pt")
    torch.save(codes, folder / "codes.pt")
    return Saved(
        folder / "checkpoint.pt", ["--ids", folder / "codes.pt"], list(range(COUNT)), model
    )


LAYOUTS = {
    "LETTER": letter,
    "MiniOneRec": mini_one_rec,
    "OpenOneRec": open_one_rec,
    "adapter": adapter,
    "TIGER": tiger,
    "bare, gated, untied": partial(
        tiger,
        wrap=lambda tensors: {name: tensor.clone() for name, tensor in tensors.items()},
        name="t5.safetensors",
        feed_forward_proj="gated-gelu",
        tie_word_embeddings=False,
        num_decoder_layers=1,
    ),
    "GRID": grid,
    "GRID, plain": partial(grid, is_deep=False, has_separator=False),
    "RQ-VAE-Recommender": rq_vae_recommender,
}


def save(layout, folder, **changes):
    folder.mkdir(exist_ok=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return LAYOUTS[layout](folder, **changes)
