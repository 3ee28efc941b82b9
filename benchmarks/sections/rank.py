"""Exact ranking: of a catalog against fixed widths, and of candidates against transformers."""

import asyncio
import sys
import time
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from statistics import mean
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from hornbeam.engine import Engine, Options, Params, RankParams

from ..method import Run, Timing
from ..peers.process import ROOT
from ..table import Row, Table
from ..text import Prompts, sentences

T = TypeVar("T")

_STEPS, _CUSTOMERS, _TOP = 1000, 200, 10
_WIDTHS = (10, 20, 40, 100)
_PROMPT, _CANDIDATES, _BATCH = 500, 50, 10
_TOLERANCE = 1e-3  # of a log-probability in float32
# Every entrant gets the same prompts, so none may find them in the cache.
_OPTIONS = Options(device="cpu", dtype="float32", enable_prefix_cache=False)


@dataclass(frozen=True)
class _Customer:
    prompt: list[int]
    seen: list[int]
    best: set[int]  # by scoring every item in transformers
    least_rows: int


@dataclass(frozen=True)
class _Answer:
    items: set[int]
    is_proven: bool


def rank(run: Run) -> Iterator[Table]:
    yield _catalog(run)
    yield _candidates(run)


def _catalog(run: Run) -> Table:
    folder, tokens, customers = _in_thread(partial(_open_shop, run))
    with Engine(folder, _OPTIONS) as engine:
        engine.catalogs.put("items", dict(enumerate(tokens.tolist())))

        def proves_all(width: int) -> bool:
            return all(answer.is_proven for answer in _ask(engine, width, customers)[1])

        enough = next(filter(proves_all, (2**power for power in range(4, 13))))
        narrowest = _TOP + bisect_left(range(_TOP, enough), True, key=proves_all)
        searches: dict[str, int | None] = {"Exact": None}
        searches |= {f"Width {width}": width for width in sorted({*_WIDTHS, narrowest})}
        entrants = {
            name: lambda given, width=width: Timing(_ask(engine, width, given)[0])
            for name, width in searches.items()
        }
        timings = run.race(lambda: customers, entrants)
        rows = [
            {"Search": name}
            | _count(engine, width, customers)
            | {"All at once, ms": 1000 * timings[name].seconds}
            for name, width in searches.items()
        ]
    method = (
        f"The example's model, trained for {run.sized(_STEPS):,} steps, and {len(customers)} new "
        f"customers. Each asks for the best {_TOP} unseen items of {len(tokens):,}. Rows and "
        f"passes are means for one request. The least possible rows are "
        f"{mean(c.least_rows for c in customers):.1f}, and the exact search may use twice that. "
        f"The narrowest width that proves every list is {narrowest}."
    )
    return Table("Ranking a catalog", method, rows)


def _open_shop(run: Run) -> tuple[str, np.ndarray, list[_Customer]]:
    """The example's model, which is trained once and kept under build/; its items; customers."""
    sys.path.append(str(ROOT / "examples/recommender"))
    from model import HISTORY, save, score_every_prefix, train
    from shop import Shop

    shop, steps = Shop(), run.sized(_STEPS)
    histories = shop.histories(run.sized(_CUSTOMERS), HISTORY)
    folder = ROOT / f"build/models/shop-{steps}"
    if not (folder / "model.safetensors").exists():
        save(train(shop, steps), folder)
    model, customers = AutoModelForCausalLM.from_pretrained(folder), []
    for seen in histories:
        sums = score_every_prefix(model, shop, seen)
        sums[seen] = -np.inf
        best = np.argsort(-sums[:, -1])[:_TOP]
        # An exact search must continue the root, and each prefix whose sum is above the last
        # result's, since that prefix might have led to a better one.
        least_rows = 1 + sum(
            len(np.unique(shop.tokens[sums[:, level] > sums[best[-1], -1], : level + 1], axis=0))
            for level in range(sums.shape[1] - 1)
        )
        prompt = shop.tokens[seen].ravel().tolist()
        customers.append(_Customer(prompt, seen.tolist(), set(best.tolist()), least_rows))
    return str(folder), shop.tokens, customers


def _ask(
    engine: Engine, width: int | None, customers: Sequence[_Customer]
) -> tuple[float, list[_Answer]]:
    """Seconds, and the answers. Without a width, the search is exact."""

    async def one(customer: _Customer) -> _Answer:
        if width is None:
            exact = RankParams(catalog="items", n=_TOP, exclude=customer.seen)
            ranking = await engine.rank(customer.prompt, exact)
            return _Answer({ranked.entry for ranked in ranking.results}, ranking.proven == _TOP)
        catalog = {"name": "items", "end": "none", "exclude": customer.seen}
        processors = [{"name": "catalog", "args": catalog}]
        beams = Params(beam_width=width, n=_TOP, logits_processors=processors)
        result = await engine.generate(customer.prompt, beams)
        return _Answer({output.entry for output in result.outputs}, result.proven == _TOP)

    return _timed(lambda: asyncio.gather(*map(one, customers)))


def _count(engine: Engine, width: int | None, customers: Sequence[_Customer]) -> Row:
    """Each customer asks alone, so that the engine's passes are that request's."""
    passes: list[int] = []  # the rows of each
    engine.on_step = passes.append
    alone = [_ask(engine, width, [customer]) for customer in customers]
    engine.on_step = None
    answers = [answer for _, [answer] in alone]
    exact = mean(a.items == c.best for a, c in zip(answers, customers, strict=True))
    return {
        "Rows": sum(passes) / len(customers),
        "Over the least": sum(passes) / sum(customer.least_rows for customer in customers),
        "Passes": len(passes) / len(customers),
        "Exact lists, %": 100 * exact,
        "Proven lists, %": 100 * mean(answer.is_proven for answer in answers),
        "Alone, ms": 1000 * float(np.median([seconds for seconds, _ in alone])),
    }


def _candidates(run: Run) -> Table:
    prompts, count, length = Prompts(run.model), run.sized(_CANDIDATES), run.sized(_PROMPT)
    phrases: dict[str, None] = {}
    for sentence, words in zip(sentences(), cycle((1, 2, 3)), strict=False):
        phrases[" " + " ".join(sentence.split()[-words:]).rstrip(".")] = None
        if len(phrases) == count:
            break
    candidates = prompts.tokenizer(list(phrases), add_special_tokens=False)["input_ids"]
    params = RankParams(candidates=dict(enumerate(candidates)), end="eos")
    load = partial(AutoModelForCausalLM.from_pretrained, run.model, dtype=torch.float32)
    network = _in_thread(load)
    _in_thread(partial(_score, network, prompts.cut(8), candidates[:2]))  # to warm it up

    with Engine(run.model, replace(_OPTIONS, cache_tokens=4096)) as engine:

        def ours(prompt: list[int]) -> Timing:
            seconds, ranking = _timed(partial(engine.rank, prompt, params))
            found[:] = [r.logprob for r in sorted(ranking.results, key=lambda r: r.entry)]
            return Timing(seconds, ranking.usage.passes)

        def theirs(prompt: list[int]) -> Timing:
            start = time.perf_counter()
            expected = _in_thread(partial(_score, network, prompt, candidates))
            seconds = time.perf_counter() - start
            np.testing.assert_allclose(found, expected, atol=_TOLERANCE, rtol=0)
            return Timing(seconds, is_final=True)

        found: list[float] = []
        timings = run.race(partial(prompts.cut, length), {"Hornbeam": ours, "transformers": theirs})
    row: Row = {"Passes": timings["Hornbeam"].passes, "At most": 2}
    row |= {f"{who}, s": timing.seconds for who, timing in timings.items()}
    row["Times as fast"] = timings["transformers"].seconds / timings["Hornbeam"].seconds
    method = (
        f"{count} candidates of one to three words, {sum(map(len, candidates))} tokens in all, "
        f"after a prompt of {length} tokens, in float32. transformers scores {_BATCH} whole "
        "sequences at a time, computes logits for the candidates alone, and runs once. The two "
        f"must agree to {_TOLERANCE}."
    )
    return Table("Ranking candidates", method, [row | {"At least": 10}])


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


def _timed(call: Callable[[], Awaitable[T]]) -> tuple[float, T]:
    outcome: list[Any] = []

    async def main() -> None:  # `asyncio.run` would spend time on the `repr` of a result.
        start = time.perf_counter()
        result = await call()
        outcome.extend([time.perf_counter() - start, result])

    asyncio.run(main())
    return outcome[0], outcome[1]


def _in_thread(work: Callable[[], T]) -> T:
    """OpenMP's workers end with their thread. Left alive, they would slow the engine's."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
