"""Kills a server with SIGKILL at random moments while its catalog changes, and starts it again.

It must then hold every change that it answered, and the one that was under way whole or not at
all. `python -m tests.kills` runs 100 kills. Each server is forked from this process, which has
imported everything already.
"""

import argparse
import logging
import os
import random
import signal
import socket
import tempfile
import threading
from collections import Counter
from pathlib import Path
from typing import NamedTuple

# A forked process has none of its parent's threads, so nothing may start a pool of them.
os.environ.update(
    OMP_NUM_THREADS="1",
    HF_DEACTIVATE_ASYNC_LOAD="1",
    TOKENIZERS_PARALLELISM="false",
    NUMBA_NUM_THREADS="1",
    NUMBA_THREADING_LAYER="workqueue",
)

import httpx
import psutil

from hornbeam.app.loading import load_engine
from hornbeam.app.process import serve
from hornbeam.app.settings import Settings
from hornbeam.engine.catalog.storage import version as catalog_version
from tests.engine.catalog.model import patched
from tests.server import wait_for
from tests.tiny import save_model

ROUTE = "/catalogs/items"


class State(NamedTuple):
    version: int
    entries: list[dict]  # none if there is no catalog


def draw_change(chance, state):
    """A method, its body, and the state that they lead to."""

    def entries(count):
        return [
            {
                "id": id,
                "token_ids": chance.choices(range(40, 60), k=3),
                "attributes": {"price": chance.random(), "note": "x" * chance.randrange(200)},
            }
            for id in chance.sample(range(1000), count)
        ]

    version, luck = state.version + 1, chance.random()
    if luck < 0.15 or not state.entries:
        body = {"entries": entries(300)}
        return "PUT", body, State(version, body["entries"])
    if luck < 0.2:
        return "DELETE", None, State(version, [])
    upsert = entries(40)
    others = sorted({entry["id"] for entry in state.entries} - {entry["id"] for entry in upsert})
    *delete, repriced = chance.sample(others, 21)
    upsert.append({"id": repriced, "attributes": {"price": version}})
    body = {"upsert": upsert, "delete": delete}
    return "PATCH", body, State(version, patched(state.entries, upsert, delete))


def start(settings):
    if pid := os.fork():
        return pid
    try:
        serve(settings)
    except BaseException:
        logging.exception("The server did not start")
    finally:
        os._exit(1)


def wait_until_ready(http, pid):
    def is_ready():
        assert psutil.Process(pid).status() != psutil.STATUS_ZOMBIE, "The server exited."
        try:
            return http.get("/ready").is_success
        except httpx.TransportError:
            return False

    wait_for(is_ready)


def find_state(http, candidates):
    response = http.get(f"{ROUTE}/entries", params={"limit": 10_000})
    for state in candidates:
        if not state.entries and response.status_code == 404:
            return state
        if response.json() == {"entries": state.entries, "next": None, "version": state.version}:
            return state
    raise AssertionError(f"It holds neither version of {[s.version for s in candidates]}.")


def change_until_killed(http, state, chance, counts):
    """The state that was last answered, and the one that was asked for after it."""
    while True:
        method, body, following = draw_change(chance, state)
        try:
            answer = http.request(method, ROUTE, json=body).raise_for_status().json()
        except httpx.TransportError:
            return [state, following]
        assert method == "DELETE" or answer["version"] == following.version
        state = following
        counts["answered changes"] += 1


def trial(folder, kills, seed):
    chance, counts = random.Random(seed), Counter()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = Settings(
        model=save_model(folder / "model"), cache_tokens=64, port=port, log_level="error"
    )
    catalog_version._LEAST_PATCHES = 3  # so that merges get killed too
    with load_engine(settings.model_copy(update={"catalog_dir": f"{folder}/warm"})) as engine:
        engine.catalogs.put("items", [{"token_ids": [40], "attributes": {"a": 1}}])
        engine.catalogs.patch("items", [[41]])
    settings.catalog_dir = str(catalogs := folder / "catalogs")

    candidates = [State(0, [])]
    for kills_left in range(kills, -1, -1):
        pid = start(settings)
        killer = threading.Timer(chance.uniform(0, 0.25), os.kill, [pid, signal.SIGKILL])
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http:
                wait_until_ready(http, pid)
                state = find_state(http, candidates)
                counts["kills after a commit and before its answer"] += state is not candidates[0]
                assert len(list(catalogs.rglob("*.arrows"))) == bool(state.entries)
                if kills_left:
                    killer.start()
                    candidates = change_until_killed(http, state, chance, counts)
                    killer.join()
        finally:
            killer.cancel()
            os.kill(
                pid, signal.SIGKILL
            )  # It is not reaped before this, so the id is still its own.
            os.waitpid(pid, 0)
        counts["kills in a transaction"] += any(catalogs.rglob("*-journal"))
        counts["kills with a second snapshot"] += len(list(catalogs.rglob("*.arrows"))) > 1
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        found = trial(Path(scratch), given.kills, given.seed)
    print(
        f"{given.kills} kills lost nothing:",
        *(f"{n} {what}" for what, n in found.items()),
        sep="\n",
    )
