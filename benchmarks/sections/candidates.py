"""Ranking candidates after a long prompt, against transformers."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import cycle

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from hornbeam.engine import Engine, Options, RankParams

from ..method import Run, Timing, in_thread
from ..table import Row, Table
from ..text import Prompts, sentences

_PROMPT, _CANDIDATES, _BATCH = 500, 50, 10
_TOLERANCE = 1e-3  # of a log-probability in float32
_OPTIONS = Options(device="cpu", cache_tokens=4096, enable_prefix_cache=False)


def candidates(run: Run) -> Iterator[Table]:
    prompts, count, length = Prompts(run.model), run.sized(_CANDIDATES), run.sized(_PROMPT)
    phrases: dict[str, None] = {}
    for sentence, words in zip(sentences(), cycle((1, 2, 3)), strict=False):
        phrases[" " + " ".join(sentence.split()[-words:]).rstrip(".")] = None
        if len(phrases) == count:
            break
    entries = prompts.tokenizer(list(phrases), add_special_tokens=False)["input_ids"]
    params = RankParams(candidates=dict(enumerate(entries)), end="eos")
    load = partial(AutoModelForCausalLM.from_pretrained, run.model, dtype=torch.float32)
    network = in_thread(load)
    in_thread(partial(_score, network, prompts.cut(8), entries[:2]))  # to warm it up

    with Engine(run.model, _OPTIONS) as engine:

        def ours(prompt: list[int]) -> Timing:
            start = time.perf_counter()
            ranking = engine.rank_sync(prompt, params)
            seconds = time.perf_counter() - start
            found[:] = [r.logprob for r in sorted(ranking.results, key=lambda r: r.entry)]
            return Timing(seconds, ranking.usage.passes)

        def theirs(prompt: list[int]) -> Timing:
            start = time.perf_counter()
            expected = in_thread(partial(_score, network, prompt, entries))
            seconds = time.perf_counter() - start
            np.testing.assert_allclose(found, expected, atol=_TOLERANCE, rtol=0)
            return Timing(seconds, is_final=True)

        found: list[float] = []
        timings = run.race(partial(prompts.cut, length), {"Hornbeam": ours, "transformers": theirs})
    row: Row = {"Passes": timings["Hornbeam"].passes, "At most": 2}
    row |= {f"{who}, s": timing.seconds for who, timing in timings.items()}
    row["Times as fast"] = timings["transformers"].seconds / timings["Hornbeam"].seconds
    method = (
        f"{count} candidates of one to three words, {sum(map(len, entries))} tokens in all, "
        f"after a prompt of {length} tokens, in float32. transformers scores {_BATCH} whole "
        "sequences at a time, computes logits for the candidates alone, and runs once. The two "
        f"must agree to {_TOLERANCE}."
    )
    yield Table("Ranking candidates", method, [row | {"At least": 10}])


@torch.inference_mode()
def _score(network: PreTrainedModel, prompt: list[int], candidates: list[list[int]]) -> list[float]:
    """The log-probability of each candidate and an end token."""
    ends, scores = np.ravel(network.generation_config.eos_token_id).tolist(), []
    for first in range(0, len(candidates), _BATCH):
        batch = candidates[first : first + _BATCH]
        longest = max(map(len, batch))
        ids = torch.tensor([prompt + tokens + [0] * (longest - len(tokens)) for tokens in batch])
        logits = network(ids, logits_to_keep=longest + 1, use_cache=False).logits
        for tokens, rows in zip(batch, logits.log_softmax(-1), strict=True):
            size = len(tokens)
            scores.append(float(rows[range(size), tokens].sum() + rows[size, ends].logsumexp(0)))
    return scores
