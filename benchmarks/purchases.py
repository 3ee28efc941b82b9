"""A shop's purchases, and small recommenders that are trained on them."""

import json
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedModel,
    T5Config,
    T5ForConditionalGeneration,
)

from .models import CODES, TINY, make_tokenizer, random_ids
from .peers.process import ROOT

HISTORY = 5  # the items in a prompt
_END, _FIRST_CODE = 1, 4
_ITEMS, _LEVELS, _CUSTOMERS, _PURCHASES = 10_000, 4, 25_000, 8
_BATCH = 128
QWEN_VOCABULARY = 151_936

_random = np.random.default_rng(0)


@dataclass(frozen=True)
class Purchases:
    ids: list[list[int]]  # each item's tokens, all equally many
    histories: list[list[int]]  # each customer's items, oldest first

    @staticmethod
    def invent() -> "Purchases":
        """An id's first code is its department. A customer buys in a few related departments or
        anywhere, and some items sell far better than others.
        """
        random, ids = np.random.default_rng(0), random_ids(_ITEMS, _LEVELS, _FIRST_CODE)
        ids = ids[ids[:, 0].argsort()]
        departments, appeal = ids[:, 0] - _FIRST_CODE, random.lognormal(sigma=1.9, size=_ITEMS)
        # This rises by exactly 1 across each department.
        cumulative = np.cumsum(appeal / np.bincount(departments, appeal)[departments])
        related, shape = random.integers(CODES, size=(CODES, 6)), (_CUSTOMERS, _PURCHASES)
        usual = related[
            random.integers(CODES, size=(_CUSTOMERS, 1)), random.integers(6, size=shape)
        ]
        anywhere = random.choice(departments, shape, p=appeal / appeal.sum())
        chosen = np.where(random.random(shape) < 0.7, usual, anywhere)
        items = cumulative.searchsorted(chosen + random.random(shape)).clip(max=_ITEMS - 1)
        return Purchases(ids.tolist(), items.tolist())

    @staticmethod
    def read(index: Path, interactions: Path) -> "Purchases":
        """Reads two JSON objects: from item to token names, and from customer to items."""
        names, histories = (json.loads(path.read_bytes()) for path in (index, interactions))
        codes = sorted(set(chain.from_iterable(names.values())))
        tokens = {name: token for token, name in enumerate(codes, _FIRST_CODE)}
        numbers = {item: number for number, item in enumerate(names)}
        return Purchases(
            [[tokens[name] for name in item] for item in names.values()],
            [[numbers[str(item)] for item in items] for items in histories.values()],
        )

    def prompt(self, items: list[int]) -> list[int]:
        return [token for item in items[-HISTORY:] for token in self.ids[item]] + [_END]

    def draw_prompts(self, count: int) -> list[list[int]]:
        """Returns the prompts of other customers each time, before their last item."""
        return [case["prompt"] for case in self.draw_cases(count)]

    def draw_cases(self, count: int) -> list[dict]:
        """Like `draw_prompts`, with each customer's last item as the expected one."""
        customers = _random.choice(len(self.histories), count, replace=False)
        histories = (self.histories[at] for at in customers)
        return [{"prompt": self.prompt(items[:-1]), "expected": items[-1]} for items in histories]

    def recommender(self, steps: int) -> Path:
        """Returns the folder of a T5 that has seen all but each customer's last item."""
        return self._kept("t5", steps, self._train_t5)

    def language_model(self, steps: int) -> Path:
        """Like `recommender`, but a `tiny` decoder whose codes are part of Qwen's vocabulary."""
        return self._kept("llama", steps, self._train_llama)

    def _kept(self, name: str, steps: int, train: Callable[[int, int], PreTrainedModel]) -> Path:
        """A model is trained once, and kept under build/."""
        checksum = zlib.crc32(json.dumps([self.ids, self.histories]).encode())
        folder = ROOT / f"build/models/{name}-{checksum:08x}-{steps}"
        if not (folder / "ids.json").exists():
            torch.manual_seed(0)
            model = train(max(map(max, self.ids)) + 1, steps)
            model.save_pretrained(folder)
            make_tokenizer(model.config.vocab_size).save_pretrained(folder)
            (folder / "ids.json").write_text(json.dumps(self.ids))
        return folder

    def _train_t5(self, vocab: int, steps: int) -> PreTrainedModel:
        sizes = {"d_model": 64, "d_kv": 16, "num_heads": 4, "d_ff": 256, "dropout_rate": 0.0}
        config = T5Config(
            vocab_size=vocab, num_layers=1, num_decoder_layers=2, decoder_start_token_id=0, **sizes
        )
        model = T5ForConditionalGeneration(config)

        def loss(prompts: list[Tensor], labels: Tensor) -> Tensor:
            padded = pad_sequence(prompts, batch_first=True)
            return model(padded, attention_mask=padded > 0, labels=labels).loss

        self._fit(model, loss, steps, rate=1e-2)
        return model

    def _train_llama(self, vocab: int, steps: int) -> PreTrainedModel:
        """All the words have token 0's weights. So in training, its logit stands for them all."""
        model = LlamaForCausalLM(LlamaConfig(vocab_size=vocab, eos_token_id=0, **TINY))
        copies = torch.zeros(vocab)
        copies[0] = math.log(QWEN_VOCABULARY - vocab + 1)

        def loss(prompts: list[Tensor], labels: Tensor) -> Tensor:
            texts = [torch.cat(pair) for pair in zip(prompts, labels[:, :-1], strict=True)]
            padded = pad_sequence(texts, batch_first=True, padding_side="left")
            logits = model(padded, attention_mask=padded > 0, logits_to_keep=labels.shape[1]).logits
            return cross_entropy((logits + copies).flatten(0, 1), labels.flatten())

        self._fit(model, loss, steps, rate=3e-3)
        model.resize_token_embeddings(QWEN_VOCABULARY, mean_resizing=False)
        model.lm_head.weight.data[vocab:] = model.lm_head.weight.data[0]
        return model

    def _fit(
        self,
        model: PreTrainedModel,
        loss: Callable[[list[Tensor], Tensor], Tensor],
        steps: int,
        rate: float,
    ) -> None:
        examples = [(items, at) for items in self.histories for at in range(1, len(items) - 1)]
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
        for numbers in torch.randint(len(examples), (steps, _BATCH)).tolist():
            batch = [examples[number] for number in numbers]
            prompts = [torch.tensor(self.prompt(items[:at])) for items, at in batch]
            loss(prompts, torch.tensor([self.ids[items[at]] for items, at in batch])).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
