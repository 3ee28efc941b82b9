"""What it costs to change, filter, merge and load a large catalog, against building it."""

import asyncio
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count
from statistics import median
from typing import Any

import numpy as np

from hornbeam.engine import Engine, Options, Params, RankParams
from hornbeam.engine.catalog.store import CatalogInfo, Catalogs

from ..method import Run
from ..models import random_ids, save_random_model
from ..table import Row, Table
from .constraints import processor
from .recommenders import MODELS

CASES = {"1M": 1_000_000, "10M": 10_000_000}

_LEVELS, _FIRST_CODE, _PROMPT = 4, 4, 80
_PATCH, _LOGGED = 100, 100  # entries in a patch, and patches in the log at the restart
_WIDTH, _ROWS, _PAIRS, _ALONE = 20, 256, 40, 200
_CATEGORIES = [f"category {number}" for number in range(50)]

Json = dict[str, Any]

_random = np.random.default_rng(0)


class _Shop:
    """Entries that are made as they are read, since ten million would not fit the memory."""

    def __init__(self, size: int, spare: int) -> None:
        self.size, self._tokens = size, random_ids(size + spare, _LEVELS, _FIRST_CODE)
        self._new, self._old = count(size, _PATCH), count(0, _PATCH)
        self.seconds = 0.0  # spent on making them

    def __iter__(self) -> Iterator[Json]:
        for start in range(0, self.size, 8192):
            began = time.perf_counter()
            entries = self._entries(start, min(start + 8192, self.size))
            self.seconds += time.perf_counter() - began
            yield from entries

    def new_entries(self) -> Json:
        return {"upsert": self._entries(start := next(self._new), start + _PATCH)}

    def deletions(self) -> Json:
        return {"delete": list(range(start := next(self._old), start + _PATCH))}

    def new_prices(self) -> Json:
        ids = _random.integers(self.size // 2, self.size, _PATCH).tolist()
        return {"upsert": [{"id": id, "attributes": {"price": _random.random()}} for id in ids]}

    def _entries(self, start: int, stop: int) -> list[Json]:
        draws = _random.random((stop - start, 3)).tolist()
        return [
            {
                "id": id,
                "token_ids": tokens,
                "attributes": {
                    "category": _CATEGORIES[int(a * len(_CATEGORIES))],
                    "price": 100 * b,
                    "in_stock": c < 0.8,
                },
            }
            for id, tokens, (a, b, c) in zip(count(start), self._tokens[start:stop].tolist(), draws)
        ]


def live(run: Run) -> Iterator[Table]:
    sys.setswitchinterval(0.0002)  # as the server does
    model = save_random_model("tiny", MODELS["tiny"])
    costs: list[Row] = []
    repeats: list[Row] = []
    paces: list[Row] = []
    for case in run.chosen(CASES):
        shop = _Shop(max(run.sized(CASES[case]), 100 * _PATCH), spare=100 * _PATCH)
        with tempfile.TemporaryDirectory() as folder:
            options = Options(device="cpu", dtype="float32", cache_tokens=4096, catalog_dir=folder)
            with Engine(model, options) as engine:
                seconds = _time_changes(engine, shop, run.rounds)
                seconds |= _time_first_requests(engine, run.rounds)
                seconds |= _time_searches(engine.catalogs, run.rounds)
                repeats += [{"Entries": shop.size} | row for row in _repeated_filter(engine)]
                paces += [{"Entries": shop.size} | row for row in _limits(engine, shop)]
                seconds |= _time_restarts(engine, shop, run.rounds)
        costs += [_cost(shop.size, name, seconds[name], seconds["Build"]) for name in seconds]

    method = (
        f"Random ids of {_LEVELS} tokens, with a string, a number and a boolean each, and the "
        "model `tiny`. All goes through the Python interface, so a build includes no JSON. A "
        "change is timed until it is on disk, and a restart with the files in the page cache."
    )
    yield Table("A live catalog", method, costs)
    method = f"Medians of {_PAIRS} pairs on the same prompt. The filter leaves two entries in five."
    yield Table("A repeated filter", method, repeats)
    yield Table("Requests during a merge", f"One after another, at width {_WIDTH}.", paces)


def _cost(size: int, name: str, seconds: float, build: float) -> Row:
    most = {"Build": "", "Search": "", "Restart": 1 / 10}.get(name.partition(",")[0], 1 / 20)
    row: Row = {"Entries": size, "Work": name, "ms": 1000 * seconds}
    return row | {"Of a build": seconds / build, "At most": most}


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _time_changes(engine: Engine, shop: _Shop, rounds: int) -> dict[str, float]:
    catalogs = engine.catalogs
    catalogs.put("items", shop.new_entries()["upsert"])  # This and the next compile what they use.
    catalogs.patch("items", **shop.new_entries())
    builds = []
    for _ in range(min(rounds, 3) if shop.size < CASES["10M"] else 1):
        shop.seconds = 0
        builds.append(_timed(lambda: catalogs.put("items", shop)) - shop.seconds)
    _search(engine, "Ranking", _prompt())  # From here on, a patch readies its version for ranking.
    patches = {
        f"Patch, {_PATCH} new entries": shop.new_entries,
        f"Patch, {_PATCH} deletions": shop.deletions,
        f"Patch, {_PATCH} new prices": shop.new_prices,
    }
    return {"Build": median(builds)} | {
        name: median(_timed(partial(catalogs.patch, "items", **draw())) for _ in range(rounds))
        for name, draw in patches.items()
    }


def _time_first_requests(engine: Engine, rounds: int) -> dict[str, float]:
    def new_filter() -> Json:
        wanted = _random.choice(_CATEGORIES, 5).tolist()
        price = {"$lt": _random.uniform(20, 80)}
        return {"filter": {"category": {"$in": wanted}, "price": price, "in_stock": True}}

    def new_boost() -> Json:
        return {"boost": [{"attribute": "price", "by": _random.random() / 100}]}

    requests = {
        "A new filter, in beams": ("Beams", new_filter),
        "A new filter, in a ranking": ("Ranking", new_filter),
        "A new boost, in a ranking": ("Ranking", new_boost),
    }
    return {
        name: median(_search(engine, kind, _prompt(), **draw())[0] for _ in range(rounds))
        for name, (kind, draw) in requests.items()
    }


def _time_searches(catalogs: Catalogs, rounds: int) -> dict[str, float]:
    """Each search goes on page by page, until it has 20 entries."""

    def search(words: str) -> None:
        found, cursor = 0, None
        while found < 20:
            page = catalogs.entries("items", search=words, limit=20, cursor=cursor)
            found += len(page.entries)
            if not (cursor := page.next):
                return

    searches = {"Search, a common word": "category", "Search, with no match": "nothing"}
    return {
        name: median(_timed(partial(search, words)) for _ in range(rounds))
        for name, words in searches.items()
    }


def _repeated_filter(engine: Engine) -> Iterator[Row]:
    filter = {"price": {"$lt": 50}, "in_stock": True}
    for kind in "Beams", "Ranking":
        _search(engine, kind, _prompt(), filter=filter)
        prompts = [_prompt() for _ in range(_PAIRS)]
        pairs = [
            (_search(engine, kind, prompt), _search(engine, kind, prompt, filter=filter))
            for prompt in prompts
        ]
        (plain, plain_rows), (filtered, rows) = np.median(pairs, axis=0).tolist()
        yield {
            "Search": kind,
            "Rows": plain_rows,
            "ms": 1000 * plain,
            "Rows, filtered": rows,
            "ms, filtered": 1000 * filtered,
            "Ratio": filtered / plain,
            "At most": 1.2,
        }


def _limits(engine: Engine, shop: _Shop) -> Iterator[Row]:
    def request() -> float:
        return _search(engine, "Beams", _prompt())[0]

    def row(name: str, seconds: list[float]) -> Row:
        middle, high = 1000 * np.percentile(seconds, [50, 99])
        return {"Requests": name, "Count": len(seconds), "Median, ms": middle, "p99, ms": high}

    merge = partial(_timed, partial(engine.catalogs.versions.merge, "items"))
    engine.catalogs.patch("items", **shop.new_entries())
    yield {"Requests": "None", "Merge, s": merge()}
    engine.catalogs.patch("items", **shop.new_entries())
    alone, during = [request() for _ in range(_ALONE)], [request()]
    with ThreadPoolExecutor(1) as pool:
        merging = pool.submit(merge)
        while not merging.done():
            during.append(request())
    yield row("Before and after a merge", alone + [request() for _ in range(_ALONE)])
    yield row("During it", during) | {"Merge, s": merging.result()}


def _time_restarts(engine: Engine, shop: _Shop, rounds: int) -> dict[str, float]:
    """Of the catalogs alone. The engine gives up its folder for good."""

    def load() -> Catalogs:
        catalogs = Catalogs(engine.vocabulary, engine.options.max_catalog_bytes)
        catalogs.open(engine.options)
        return catalogs

    def restart(expected: CatalogInfo) -> float:
        start = time.perf_counter()
        with closing(load()) as catalogs:
            seconds, found = time.perf_counter() - start, catalogs.describe("items")
        if (found.version, found.entries) != (expected.version, expected.entries):
            raise RuntimeError(f"Stored {expected}, and loaded {found}.")
        return seconds

    engine.catalogs.close()
    info = engine.catalogs.describe("items")
    seconds = {"Restart": median(restart(info) for _ in range(rounds))}
    with closing(load()) as catalogs:
        for number in range(_LOGGED):
            info = catalogs.patch(
                "items", **(shop.new_prices if number % 10 else shop.new_entries)()
            )
    seconds[f"Restart, with {_LOGGED} patches"] = median(restart(info) for _ in range(rounds))
    return seconds


def _prompt() -> list[int]:
    return _random.integers(_FIRST_CODE, 1024, _PROMPT).tolist()


def _search(engine: Engine, kind: str, prompt: list[int], **args: Any) -> tuple[float, int]:
    """Its seconds and its logit rows. A salt of its own keeps the prefix cache from helping."""
    rows: list[int] = []
    engine.on_step, salt = rows.append, str(_random.random())
    if kind == "Beams":
        catalog = processor("catalog", name="items", end="none", **args)
        request = engine.generate(prompt, Params(beam_width=_WIDTH, cache_salt=salt, **catalog))
    else:  # A model with random weights finds all entries alike, and so spends every row.
        params = RankParams(catalog="items", max_rows=_ROWS, cache_salt=salt, **args)
        request = engine.rank(prompt, params)

    async def timed() -> float:
        start = time.perf_counter()
        await request
        return time.perf_counter() - start

    return asyncio.run(timed()), sum(rows)
