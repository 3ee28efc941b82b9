"""Releases of a tiny recommender, and a link that says which of them is the current one."""

import json
import random
from pathlib import Path

from tests.tiny import save_model

ITEMS = 24


def codes(number: int) -> dict[str, list[int]]:
    """Each release's ids have tokens that no other release's have."""
    chance = random.Random(number)
    seconds = chance.sample(range(100, 200), ITEMS)
    return {f"item{at}": [10 * (number + 1) + at % 4, seconds[at]] for at in range(ITEMS)}


def save_release(folder: Path, number: int) -> Path:
    save_model(folder / "model", seed=number)
    (folder / "ids.json").write_text(json.dumps(codes(number)))
    return folder


def point(link: Path, release: Path) -> None:
    """Moves the link at one stroke."""
    (draft := link.with_suffix(".new")).symlink_to(release)
    draft.replace(link)
