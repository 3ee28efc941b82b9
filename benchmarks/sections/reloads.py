"""What a reload costs the requests and patches beside it, and whether memory stays flat."""

import json
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..method import Run
from ..models import random_ids, save_random_model
from ..server import Json, Server, serve
from ..table import Row, Table
from .recommenders import MODELS

_SIZES, _LEVELS, _FIRST_CODE = (10_000, 1_000_000), 4, 4
_RELOADS, _PAUSE = 40, 1.0  # The pause is in seconds, and lets the old release be freed.
_RANKING = {"prompt": [5] * 20, "catalog": "items", "filter": {"in_stock": True}, "max_rows": 64}
_PATCH = {"upsert": [{"id": 0, "attributes": {"in_stock": False}}]}


def reloads(run: Run) -> Iterator[Table]:
    model, rows = save_random_model("tiny", MODELS["tiny"]), []
    for size in map(run.sized, _SIZES):
        with tempfile.TemporaryDirectory() as folder:
            _write_ids(ids := Path(folder, "ids.parquet"), size, release=0)
            flags = f"--catalog=items={ids}", f"--catalog-dir={folder}/kept", "--cache-tokens=4096"
            with serve(model, *flags) as server:
                rows.append({"Entries": size} | _reload(server, ids, size, run.sized(_RELOADS)))
    method = (
        "The model is `tiny`, and each release gives every id other tokens. One client ranks "
        "without a pause, and another patches ten times a second."
    )
    yield Table("Reloads", method, rows)


def _write_ids(path: Path, size: int, release: int) -> None:
    tokens = np.roll(random_ids(size, _LEVELS, _FIRST_CODE), release, axis=0)
    lists = pa.FixedSizeListArray.from_arrays(tokens.ravel(), _LEVELS)
    ids = np.arange(size)
    pq.write_table(pa.table({"id": ids, "token_ids": lists, "in_stock": ids % 3 > 0}), path)


def _reload(server: Server, ids: Path, size: int, count: int) -> Row:
    is_reloading, is_over = threading.Event(), threading.Event()

    def repeat(method: str, path: str, body: Json, pause: float) -> dict[bool, list[float]]:
        """Returns the seconds that each took, by whether it met a reload."""
        seconds: dict[bool, list[float]] = {False: [], True: []}
        while not is_over.wait(pause):
            met_one = is_reloading.is_set()
            taken, _ = server.send(method, path, [json.dumps(body).encode()])
            seconds[met_one or is_reloading.is_set()].append(taken)
        return seconds

    with ThreadPoolExecutor() as pool:
        ranking = pool.submit(repeat, "POST", "/rank", _RANKING, 0)
        patching = pool.submit(repeat, "PATCH", "/catalogs/items", _PATCH, 0.1)
        try:
            time.sleep(3 * _PAUSE)
            seconds, resident = [], [server.megabytes()]
            server.forget_peak()
            for release in range(1, count + 1):
                _write_ids(ids, size, release)
                is_reloading.set()
                seconds.append(server.send("POST", "/reload", [b""])[0])
                is_reloading.clear()
                time.sleep(_PAUSE)
                resident.append(server.megabytes())
        finally:
            is_over.set()
    row: Row = {"Reload, s": median(seconds), "Slowest patch, s": max(patching.result()[True])}
    for name, met_one in ("Between", False), ("During", True):
        middle, high = 1000 * np.percentile(ranking.result()[met_one], [50, 99])
        row |= {f"{name}, median ms": middle, f"{name}, p99 ms": high}
    row |= {f"MB after {at}": resident[at] for at in (0, count // 4, count // 2, count)}
    return row | {"MB at most": server.megabytes(peak=True)}
