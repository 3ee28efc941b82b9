"""Releases of a tiny recommender, a link that names the current one, and a lost mount."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from tests.tiny import save_model

ITEMS = 24
PROMPT = [5, 6, 7]


def first_tokens(number: int) -> range:
    """Each release's ids begin with tokens that no other release's have."""
    return range(10 * (number + 1), 10 * (number + 1) + 4)


def codes(number: int) -> dict[str, list[int]]:
    firsts, seconds = first_tokens(number), random.Random(number).sample(range(100, 200), ITEMS)
    return {f"item{at}": [firsts[at % 4], seconds[at]] for at in range(ITEMS)}


def save_release(folder: Path, number: int) -> Path:
    save_model(folder / "model", seed=number)
    (folder / "ids.json").write_text(json.dumps(codes(number)))
    return folder


@torch.no_grad()
def logprobs(release: Path, number: int) -> dict[int, list[float]]:
    """By an id's first and second token, its log-probability after `PROMPT` in transformers."""
    model, firsts = AutoModelForCausalLM.from_pretrained(release / "model"), first_tokens(number)
    rows = model(torch.tensor([[*PROMPT, first] for first in firsts])).logits.log_softmax(-1)
    return {
        first: (row[-2, first] + row[-1]).tolist() for first, row in zip(firsts, rows, strict=True)
    }


@contextmanager
def vanished(folder: Path) -> Iterator[None]:
    """Puts an empty folder in its place, as a lost mount does. That one must stay empty."""
    away = folder.rename(folder.with_suffix(".away"))
    folder.mkdir()
    try:
        yield
    finally:
        away.replace(folder)


def point(link: Path, release: Path) -> None:
    """Moves the link at one stroke."""
    (draft := link.with_suffix(".new")).symlink_to(release)
    draft.replace(link)
