"""Kills a server with SIGKILL at random moments during changes and reloads, and starts it again.

It must then hold every change that it answered, and the one that was under way whole or not at
all. It must never serve a model with another release's ids. `python -m tests.kills` runs 100 kills.
Each server is forked from this process, which has imported everything already.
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
from contextlib import suppress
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
import pytest

from hornbeam.app.loading import load_release
from hornbeam.app.process import serve
from hornbeam.app.settings import Settings
from hornbeam.engine.catalog.storage import version as catalog_version
from tests.engine.catalog.model import patched
from tests.releases import PROMPT, codes, first_tokens, logprobs, point, save_release, vanished
from tests.server import wait_for

ROUTE = "/catalogs/items"
RELEASES = 2


class State(NamedTuple):
    release: int
    version: int
    entries: list[dict]  # none if there is no catalog
    deleted: frozenset[str] = frozenset()  # the file's ids that stay out of the next release
    is_uploaded: bool = False  # It has not grown from the file.


class Change(NamedTuple):
    method: str
    path: str
    body: dict | None
    state: State  # that it leads to


def filed(release):
    return [{"id": id, "token_ids": tokens} for id, tokens in codes(release).items()]


def reloaded(state):
    """Every id gets new tokens, so the next release has its own ids with the old attributes."""
    release, old = (state.release + 1) % RELEASES, {entry["id"]: entry for entry in state.entries}
    entries = [old.get(new["id"], {}) | new for new in filed(release)]
    kept = [entry for entry in entries if entry["id"] not in state.deleted]
    return State(release, state.version + 1, kept, state.deleted)


def draw_change(chance, state):
    def entries(count):
        return [
            {
                "id": f"item{number}",
                "token_ids": [
                    chance.choice(first_tokens(state.release)),
                    chance.randrange(100, 200),
                ],
                "attributes": {"price": chance.random(), "note": "x" * chance.randrange(2000)},
            }
            for number in chance.sample(range(100), count)
        ]

    version, luck = state.version + 1, chance.random()
    if luck < 0.04 and state.version > 1:
        return Change("POST", "/reload", None, reloaded(state))
    if luck < 0.1 or len(state.entries) < 20 or state.version == 1:
        body = {"entries": entries(60)}
        uploaded = State(state.release, version, body["entries"], is_uploaded=True)
        return Change("PUT", ROUTE, body, uploaded)
    if luck < 0.14:
        return Change("DELETE", ROUTE, None, State(state.release, version, []))
    upsert = entries(10)
    written = {entry["id"] for entry in upsert}
    *delete, repriced = chance.sample(sorted({it["id"] for it in state.entries} - written), 4)
    upsert.append({"id": repriced, "attributes": {"price": version}})
    deleted = frozenset() if state.is_uploaded else state.deleted.union(delete) - written
    after = patched(state.entries, upsert, delete)
    following = state._replace(version=version, entries=after, deleted=deleted)
    return Change("PATCH", ROUTE, {"upsert": upsert, "delete": delete}, following)


class Trial:
    def __init__(self, folder, seed):
        self.chance, self.counts = random.Random(seed), Counter()
        self.link, self.catalogs, self.log = folder / "current", folder / "kept", folder / "log"
        self.releases = [save_release(folder / str(number), number) for number in range(RELEASES)]
        self.logprobs = [logprobs(path, number) for number, path in enumerate(self.releases)]
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        files = {"model": f"{self.link}/model", "catalog": [f"items={self.link}/ids.json"]}
        self.settings = Settings(**files, cache_tokens=256, port=port, log_level="error")
        self.model_versions = [self.warm_up(release) for release in self.releases]
        self.settings.catalog_dir = str(self.catalogs)
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60)
        catalog_version._LEAST_PATCHES = 3  # so that merges get killed too

    def warm_up(self, release):
        """Loads the compiled code once for all servers. Returns the release's `model_version`."""
        point(self.link, release)
        own = self.settings.model_copy(update={"catalog_dir": f"{release}/kept"})
        with load_release(own) as loaded:
            loaded.engine.catalogs.patch("items", [{"token_ids": [40], "attributes": {"a": 1}}])
            return loaded.version

    def run(self, kills):
        answered = asked = State(0, 1, filed(0))
        for kills_left in range(kills, -1, -1):
            pid, state = self.restart(answered, asked)
            killer = threading.Timer(self.chance.uniform(0, 0.8), os.kill, [pid, signal.SIGKILL])
            try:
                self.check_entries(state)
                self.check_ranking(state)
                snapshots = list(self.catalogs.rglob("*.arrows"))
                assert len(snapshots) == bool(state.entries and state.version > 1)
                if kills_left:
                    killer.start()
                    answered, asked = self.change_until_killed(state)
                    killer.join()
            finally:
                killer.cancel()
                os.kill(pid, signal.SIGKILL)  # It has not been reaped, so the id is still its own.
                os.waitpid(pid, 0)
            self.counts["kills in a reload"] += asked.release != answered.release
            self.counts["kills in a transaction"] += any(self.catalogs.rglob("*-journal"))
            snapshots = list(self.catalogs.rglob("*.arrows"))
            self.counts["kills with a second snapshot"] += len(snapshots) > 1
        return self.counts

    def restart(self, answered, asked):
        """Returns the server, and the state that it claims to have."""
        release = asked.release
        if not (pid := self.start(release)):
            assert release != answered.release, self.log.read_text()
            assert "belongs to another release" in self.log.read_text()
            self.counts["starts refused with the new model on the old ids"] += 1
            pid = self.start(answered.release)
            assert pid, self.log.read_text()
            return pid, answered
        if (version := self.http.get(ROUTE).json().get("version")) is None:
            return pid, (asked if answered.entries else answered)._replace(release=release)
        is_ahead = asked is not answered and version == asked.version
        self.counts["kills after a commit and before its answer"] += is_ahead
        return pid, (asked if is_ahead else answered)._replace(release=release)

    def start(self, release):
        """Returns the process id of a server that is ready, or None if it has exited."""

        def has_exited():
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE

        def is_ready():
            with suppress(httpx.TransportError):
                return self.http.get("/ready").is_success

        point(self.link, self.releases[release])
        if not (pid := os.fork()):
            try:
                os.dup2(os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
                serve(self.settings)
            except BaseException:
                logging.exception("The server did not start")
            finally:
                os._exit(1)
        wait_for(lambda: has_exited() or is_ready())
        return None if has_exited() and os.waitpid(pid, 0) else pid

    def change_until_killed(self, state):
        """Returns the state that was last answered, and the one that was asked for after it."""
        asked = state
        with suppress(httpx.TransportError):
            while True:
                method, path, body, following = draw_change(self.chance, state)
                if path == ROUTE and self.chance.random() < 0.05:
                    with vanished(self.catalogs):
                        assert self.http.request(method, path, json=body).status_code == 507
                        self.check_ranking(state)
                    self.counts["changes refused while the folder was gone"] += 1
                point(self.link, self.releases[(asked := following).release])
                self.http.request(method, path, json=body).raise_for_status()
                state = asked
                self.counts["answered changes" if path == ROUTE else "answered reloads"] += 1
                self.check_ranking(state)
        return state, asked

    def check_entries(self, state):
        response = self.http.get(f"{ROUTE}/entries", params={"limit": 10_000})
        page = {"entries": state.entries, "next": None, "version": state.version}
        assert response.json() == page if state.entries else response.status_code == 404

    def check_ranking(self, state):
        """Every entry must have the score that transformers gives it under the named model."""
        response = self.http.post("/rank", json={"prompt": PROMPT, "catalog": "items", "n": 100})
        if not state.entries:
            assert response.status_code == 404
            return
        answer, scores = response.json(), self.logprobs[state.release]
        versions = self.model_versions[state.release], state.version
        assert (answer["model_version"], answer["catalog_version"]) == versions
        expected = {
            it["id"]: scores[it["token_ids"][0]][it["token_ids"][1]] for it in state.entries
        }
        found = {it["entry"]: it["logprob"] for it in answer["results"]}
        assert found == pytest.approx(expected, abs=1e-4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        found = Trial(Path(scratch), given.seed).run(given.kills)
    print(
        f"{given.kills} kills lost nothing:",
        *(f"{n} {what}" for what, n in found.items()),
        sep="\n",
    )
