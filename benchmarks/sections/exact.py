"""Exact lists from a trained recommender, beside beams: Hornbeam's own, and those of its peers."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
from transformers import AutoModelForSeq2SeqLM

from hornbeam.engine import Engine, Options, Params, RankParams

from ..method import Load, Run, Timing, in_thread
from ..peers.process import Peer, start
from ..purchases import HISTORY, Purchases
from ..table import Row, Table
from ..truth import true_list
from .constraints import processor

STEPS, _CUSTOMERS, _TOP = 2500, 300, 10
_WIDTH, _PEER_BATCH = 20, 32
_EXACT, _BEAM = "`rank`", f"Width {_WIDTH}"
_SEARCHES = {_EXACT: RankParams(catalog="items", n=_TOP)} | {
    f"Width {width}": Params(beam_width=width, n=_TOP, **processor("catalog", name="items"))
    for width in (_WIDTH, 100)
}

Prompts = list[list[int]]


@dataclass(frozen=True)
class _Answer:
    ids: list[list[int]]  # the tokens of each result
    proven: int


def exact(run: Run) -> Iterator[Table]:
    purchases = Purchases.read(*run.purchases) if run.purchases else Purchases.invent()
    folder = in_thread(partial(purchases.recommender, run.sized(STEPS)))
    count = run.sized(_CUSTOMERS)
    draw = partial(purchases.draw_prompts, count)
    with Engine(str(folder), Options(device="cpu")) as engine, ExitStack() as stack:
        engine.catalogs.put("items", dict(enumerate(purchases.ids)))
        entrants = {name: partial(time_together, engine, p) for name, p in _SEARCHES.items()}
        for name in sorted({"transformers", "ctranslate2"}.intersection(run.peers), reverse=True):
            peer = stack.enter_context(start(name, str(folder), "float32"))
            entrants[peer.label] = partial(_time_peer, peer, folder, len(purchases.ids[0]))
        together = run.race(draw, entrants)
        alone = run.race(draw, {n: partial(time_alone, engine, p) for n, p in _SEARCHES.items()})
        quality = _quality(engine, folder, purchases, draw())

    rows: list[Row] = []
    for name, timing in together.items():
        rows.append(row := {"Search": name, "All at once, ms": 1000 * timing.seconds / count})
        row["Over `rank`"] = timing.seconds / together[_EXACT].seconds
        if name in alone:
            row |= {"One at a time, ms": 1000 * alone[name].seconds / count} | quality[name]
    method = (
        f"A T5 with 64 dimensions and 1 + 2 layers, trained for {run.sized(STEPS):,} steps. "
        f"{count} customers each ask for the best {_TOP} of {len(purchases.ids):,} items, after "
        f"their last {HISTORY}. Times, rows and passes are for one customer. The peers search at "
        f"width {_WIDTH}, {_PEER_BATCH} customers at a time: transformers with a trie, and "
        "CTranslate2, which takes none, without."
    )
    yield Table("Exact lists from a trained recommender", method, rows)
    ratios = {
        f"{kind}: `rank` over width {_WIDTH}": timings[_EXACT].seconds / timings[_BEAM].seconds
        for kind, timings in (("All at once", together), ("One at a time", alone))
    }
    yield Table("The price of the exact list", "The targets are 1.2 and 1.5.", [ratios])


def time_together(engine: Engine, params: Params | RankParams, prompts: Prompts) -> Timing:
    ask = engine.rank_many if isinstance(params, RankParams) else engine.generate_many
    start = time.perf_counter()
    ask(prompts, params)
    return Timing(time.perf_counter() - start)


def time_alone(engine: Engine, params: Params | RankParams, prompts: Prompts) -> Timing:
    start = time.perf_counter()
    for prompt in prompts:
        _ask(engine, params, prompt)
    return Timing(time.perf_counter() - start)


def _time_peer(peer: Peer, folder: Path, levels: int, prompts: Prompts) -> Timing:
    return peer.time(Load(prompts, _WIDTH, levels, _TOP, _PEER_BATCH, str(folder / "ids.json")))


def _ask(engine: Engine, params: Params | RankParams, prompt: list[int]) -> _Answer:
    if isinstance(params, RankParams):
        ranking = engine.rank_sync(prompt, params)
        return _Answer([ranked.token_ids for ranked in ranking.results], ranking.proven)
    result = engine.generate_sync(prompt, params)
    return _Answer([output.token_ids for output in result.outputs], result.proven)


def _quality(
    engine: Engine, folder: Path, purchases: Purchases, prompts: Prompts
) -> dict[str, Row]:
    """Each customer asks alone, so that the engine's passes are that request's."""
    model, ids = AutoModelForSeq2SeqLM.from_pretrained(folder), np.array(purchases.ids)
    rankings = engine.rank_many(prompts, _SEARCHES[_EXACT])
    guesses = [[result.entry for result in ranking.results] for ranking in rankings]
    truths = in_thread(partial(list, map(partial(true_list, model, ids), prompts, guesses)))
    rows: dict[str, Row] = {}
    for name, params in _SEARCHES.items():
        passes: list[int] = []  # the rows of each
        engine.on_step = passes.append
        answers = [_ask(engine, params, prompt) for prompt in prompts]
        engine.on_step = None
        pairs = zip(truths, answers, strict=True)
        rows[name] = {
            "Rows": sum(passes) / len(prompts),
            "Passes": len(passes) / len(prompts),
            "Exact lists, %": 100
            * mean(
                all(purchases.ids[at] in answer.ids for at in truth.items)
                for truth, answer in pairs
            ),
            "Proven lists, %": 100 * mean(answer.proven == _TOP for answer in answers),
        }
    rows[_EXACT]["The least rows"] = mean(truth.least_rows for truth in truths)
    return rows
