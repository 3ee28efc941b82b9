"""A recommender's true list by transformers, and the fewest rows that can prove it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

_TOLERANCE = 1e-4  # of a log-probability in float32


class Truth(NamedTuple):
    items: list[int]
    least_rows: int
    is_guessed: bool  # The guess is that list, but for items that tie within rounding.


@torch.inference_mode()
def true_list(
    model: PreTrainedModel,
    ids: np.ndarray,
    prompt: list[int],
    guess: Sequence[int],
    caps: Sequence[tuple[np.ndarray, int]] = (),
) -> Truth:
    """Returns as many items as `guess` has, whose last bounds the search. Each cap is every item's
    value, and how many may share one.

    An exact search needs a row for the prompt, and one for each prefix that scores above the last
    item and has an item that the better ones of the list have not capped.
    """
    encoded = model.encoder(torch.tensor([prompt])).last_hidden_state

    def sums(sequences: np.ndarray) -> np.ndarray:
        labels = torch.tensor(sequences)
        # Siblings share a row of logits, so only the first of them is run.
        _, firsts, parents = np.unique(sequences[:, :-1], True, True, axis=0)
        source = [encoded.expand(len(firsts), -1, -1)]
        logits = model(encoder_outputs=source, labels=labels[firsts], use_cache=False).logits
        steps = range(labels.shape[1])
        return logits.log_softmax(-1)[parents[:, None], steps, labels].sum(1).numpy()

    least, open_items = sums(ids[guess]).min() - _TOLERANCE, np.arange(len(ids))
    scores = np.full(ids.shape, -np.inf)  # of each item's prefixes
    for depth in range(ids.shape[1]):
        prefixes, owners = np.unique(ids[open_items, : depth + 1], axis=0, return_inverse=True)
        scores[open_items, depth] = sums(prefixes)[owners]
        open_items = open_items[scores[open_items, depth] > least]

    best, capped_at = _walk(scores[:, -1], len(guess), caps)
    needed = scores > np.maximum(capped_at, scores[best[-1], -1])[:, None]
    inner = (ids[needed[:, depth], : depth + 1] for depth in range(ids.shape[1] - 1))
    rows = 1 + sum(len(np.unique(prefixes, axis=0)) for prefixes in inner)
    return Truth(best, rows, np.allclose(scores[best, -1], scores[guess, -1], 0, _TOLERANCE))


def _walk(
    scores: np.ndarray, count: int, caps: Sequence[tuple[np.ndarray, int]]
) -> tuple[list[int], np.ndarray]:
    """Returns the list, and for each item the score from which on it is capped."""
    best, capped_at, counts = [], np.full(len(scores), -np.inf), Counter()
    for item in np.argsort(-scores, kind="stable").tolist():
        if len(best) < count and capped_at[item] == -np.inf:
            best.append(item)
            for number, (values, most) in enumerate(caps):
                counts[number, values[item]] += 1
                if counts[number, values[item]] == most:
                    np.maximum(capped_at, scores[item], capped_at, where=values == values[item])
    return best, capped_at
