"""What `softmax_over`, `max_per` and `baseline` cost a ranking."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import mean

import numpy as np
from transformers import AutoModelForSeq2SeqLM

from hornbeam.engine import Engine, Options, Params, RankParams

from ..method import Run, in_thread
from ..purchases import QWEN_VOCABULARY, Purchases
from ..table import Row, Table
from ..text import Prompts, sentences
from ..truth import true_list
from .constraints import processor
from .exact import STEPS, time_alone, time_together

_RULES = "vocabulary", "level", "catalog"
_CUSTOMERS, _TOP, _LONG_LIST = 64, 10, 500
_WITH_WORDS = 16  # customers of the model whose whole head takes most of the time
_CAPS = {
    "No cap": {},
    "2 of a category": {"category": 2},
    "2 of a department": {"department": 2},
    "2 of a category and 1 of a brand": {"category": 2, "brand": 1},
}
_DEPARTMENTS, _BRANDS = 8, 30
_LABELS, _TYPICAL, _PROMPT = 77, 32, 40


def rules(run: Run) -> Iterator[Table]:
    purchases = Purchases.read(*run.purchases) if run.purchases else Purchases.invent()
    yield _softmax(run, purchases)
    yield _caps(run, purchases)
    yield _baseline(run)


def _softmax(run: Run, purchases: Purchases) -> Table:
    folder = in_thread(partial(purchases.language_model, run.sized(STEPS)))
    count, width = run.sized(_WITH_WORDS), run.sized(_LONG_LIST)
    rows: dict[str, Row] = {rule: {"`softmax_over`": rule} for rule in _RULES}
    with Engine(str(folder), Options(device="cpu")) as engine:
        engine.catalogs.put("items", dict(enumerate(purchases.ids)))
        searches: dict[tuple[str, str], Params | RankParams] = {}
        for rule in _RULES:
            for n in _TOP, width:
                searches[rule, f"Top {n}"] = RankParams(catalog="items", n=n, softmax_over=rule)
            catalog = processor("catalog", name="items", softmax_over=rule)
            searches[rule, f"Width {width}"] = Params(beam_width=width, **catalog)
        entrants = {key: partial(time_together, engine, p) for key, p in searches.items()}
        timings = run.race(partial(purchases.draw_prompts, count), entrants)
        for (rule, name), timing in timings.items():
            rows[rule][f"{name}, ms"] = 1000 * timing.seconds / count
        prompts = purchases.draw_prompts(count)
        for (rule, name), params in searches.items():
            if isinstance(params, RankParams):
                rankings = engine.rank_many(prompts, params)
                rows[rule][f"{name}, rows"] = mean(ranking.usage.rows for ranking in rankings)
                rows[rule]["Proven, %"] = 100 * mean(r.proven == params.n for r in rankings)
    for rule in _RULES:
        times = (timings[each, f"Top {_TOP}"].seconds for each in ("vocabulary", rule))
        rows[rule][f"Top {_TOP}, times as fast"] = next(times) / next(times)
    method = (
        f"`tiny`, trained for {run.sized(STEPS):,} steps, with {QWEN_VOCABULARY:,} tokens. "
        f"{count} customers at once rank {len(purchases.ids):,} items. Times and rows are for one "
        f"customer, and the share that is proven is of the lists of {width}."
    )
    return Table("Scoring rules", method, list(rows.values()))


def _caps(run: Run, purchases: Purchases) -> Table:
    folder, ids = (
        in_thread(partial(purchases.recommender, run.sized(STEPS))),
        np.array(purchases.ids),
    )
    brands = np.random.default_rng(0).integers(_BRANDS, size=len(ids))
    values = {"category": ids[:, 0], "department": ids[:, 0] % _DEPARTMENTS, "brand": brands}
    entries = [
        {"id": at, "token_ids": tokens, "attributes": {k: int(v[at]) for k, v in values.items()}}
        for at, tokens in enumerate(purchases.ids)
    ]
    model, count = AutoModelForSeq2SeqLM.from_pretrained(folder), run.sized(_CUSTOMERS)
    searches = {name: RankParams(catalog="items", n=_TOP, max_per=c) for name, c in _CAPS.items()}
    with Engine(str(folder), Options(device="cpu")) as engine:
        engine.catalogs.put("items", entries)
        entrants = {name: partial(time_together, engine, p) for name, p in searches.items()}
        timings = run.race(partial(purchases.draw_prompts, 4 * count), entrants)
        prompts = purchases.draw_prompts(count)
        found = {name: engine.rank_many(prompts, params) for name, params in searches.items()}
    rows: list[Row] = []
    for name, rankings in found.items():
        lists = [[result.entry for result in ranking.results] for ranking in rankings]
        caps = [(values[attribute], most) for attribute, most in _CAPS[name].items()]
        truths = in_thread(
            partial(list, map(partial(true_list, model, ids, caps=caps), prompts, lists))
        )
        spent = mean(ranking.usage.rows for ranking in rankings)
        least = mean(truth.least_rows for truth in truths)
        rows.append(
            {
                "`max_per`": name,
                "ms": 1000 * timings[name].seconds / (4 * count),
                "Rows": spent,
                "The least rows": least,
                "Over the least": spent / least,
                "Passes": mean(ranking.usage.passes for ranking in rankings),
                "Exact lists, %": 100 * mean(truth.is_guessed for truth in truths),
            }
        )
    method = (
        f"The T5 of the exact lists gives {count} customers a top {_TOP}. An item's category is "
        f"its first code, a department is an eighth of the categories, and its brand is one of "
        f"{_BRANDS} at random. The target is 1.5 times the least rows."
    )
    return Table("Caps", method, rows)


def _baseline(run: Run) -> Table:
    words = (" ".join(sentence.rstrip(".").split()[-2:]) for sentence in islice(sentences(), 999))
    labels, prompts = list(islice(dict.fromkeys(words), run.sized(_LABELS))), Prompts(run.model)
    typical = [prompts.cut(_PROMPT) for _ in range(run.sized(_TYPICAL))]
    plain = RankParams(candidates=labels, prefix=" ")
    calibrated = replace(plain, baseline=typical)
    with Engine(
        run.model, Options(device="cpu", cache_tokens=8192, enable_prefix_cache=False)
    ) as engine:
        first = time_alone(engine, calibrated, [prompts.cut(_PROMPT)])
        searches = {"All, plain": plain, "All, with a baseline": calibrated}
        searches |= {f"Top {n}, plain": replace(plain, n=n) for n in (_TOP, 1)}
        entrants = {name: partial(time_alone, engine, p) for name, p in searches.items()}
        timings = run.race(lambda: [prompts.cut(_PROMPT)], entrants)
    row: Row = {"First use, s": first.seconds}
    row |= {f"{name}, s": timing.seconds for name, timing in timings.items()}
    row["With over without"] = (
        timings["All, with a baseline"].seconds / timings["All, plain"].seconds
    )
    method = (
        f"{len(labels)} labels of two words after a prompt of {_PROMPT} tokens, and a baseline of "
        f"{len(typical)} such prompts. The target is 1.1."
    )
    return Table("A baseline", method, [row])
