"""A shop's purchases, and a small T5 recommender that is trained on them."""

import json
import zlib
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, T5Config, T5ForConditionalGeneration

from .models import CODES, make_tokenizer, random_ids
from .peers.process import ROOT

HISTORY = 5  # the items in a prompt
_END, _FIRST_CODE = 1, 4
_ITEMS, _LEVELS, _CUSTOMERS, _PURCHASES = 10_000, 4, 25_000, 8
_BATCH = 128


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

    def recommender(self, steps: int) -> Path:
        """Returns the folder of a model that has seen all but each customer's last item. It is
        trained once, and kept under build/.
        """
        checksum = zlib.crc32(json.dumps([self.ids, self.histories]).encode())
        folder = ROOT / f"build/models/t5-{checksum:08x}-{steps}"
        if not (folder / "ids.json").exists():
            model = self._train(steps)
            model.save_pretrained(folder)
            make_tokenizer(model.config.vocab_size).save_pretrained(folder)
            (folder / "ids.json").write_text(json.dumps(self.ids))
        return folder

    def _train(self, steps: int) -> PreTrainedModel:
        torch.manual_seed(0)
        sizes = {"d_model": 64, "d_kv": 16, "num_heads": 4, "d_ff": 256, "dropout_rate": 0.0}
        config = T5Config(
            vocab_size=max(map(max, self.ids)) + 1,
            num_layers=1,
            num_decoder_layers=2,
            decoder_start_token_id=0,
            **sizes,
        )
        model = T5ForConditionalGeneration(config)
        examples = [(items, at) for items in self.histories for at in range(1, len(items) - 1)]
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
        for numbers in torch.randint(len(examples), (steps, _BATCH)).tolist():
            batch = [examples[number] for number in numbers]
            prompts = [torch.tensor(self.prompt(items[:at])) for items, at in batch]
            labels = torch.tensor([self.ids[items[at]] for items, at in batch])
            padded = pad_sequence(prompts, batch_first=True)
            model(padded, attention_mask=padded > 0, labels=labels).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return model.eval()
