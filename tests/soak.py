"""`python -m tests.soak [REQUESTS]`: mixed traffic against a real server with a tight cache.

Good requests run among hang-ups, failing plugins, bad bodies, catalog changes, reloads, a vanishing
folder and restarts. Each answer must equal the one that a second server, with room to spare, gives
to that request alone, under the model and the catalog that the answer names.
"""

import json
import random
import signal
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import httpx
import psutil
import pytest
import typer

from tests.releases import point, save_release, vanished
from tests.server import Server, events, serve
from tests.soak_requests import (
    BAD_BODIES,
    CATALOGS,
    Question,
    draw_body,
    draw_ranking,
    draw_recommendation,
)

CLIENTS = 16
ROUNDS = 10
BODIES = 500  # that differ, of each route. Each is run alone once.
RESTARTS = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL)  # in the first rounds
MOST_GROWTH_MIB = 4  # over the second half of the rounds, by when the server's caches are full

CITIES = "/catalogs/cities"
FLAGS = [
    "--dtype",
    "float64",
    "--plugin",
    f"fail_at={Path(__file__).parent}/app/plugins.py:fail_at",
]
TIGHT = ["--cache-tokens", "320", "--max-batch-tokens", "48"]
ROOMY = ["--cache-tokens", "8192", "--no-enable-prefix-cache"]

# It outgrows the tight cache, so its length counts the slots without trusting a gauge.
FILLS_THE_CACHE = {"prompt": [5], "max_tokens": 400, "ignore_eos": True}
KINDS = {"good": 40, "stream": 12, "rank": 25, "hang-up": 5, "failing": 5, "bad": 6}
KINDS |= {"swap": 2, "patch": 5, "reload": 1, "vanish": 1}
NUMBERS = ("score", "cumulative_logprob", "logprob", "probability")


@dataclass
class Case:
    kind: str
    question: Question
    number: int


@dataclass
class Report:
    kinds: Counter
    strain: dict[str, float]  # the server's own counts of what the load was meant to cause
    resident_mib: list[float]  # after each round


class Stopping(Exception):
    """The server has answered 503."""


class Traffic:
    """Sends the cases, and remembers what the server has confirmed."""

    def __init__(self, folder: Path) -> None:
        self.link, self.kept = folder / "current", folder / "kept"
        self.releases = [save_release(folder / str(number), number) for number in range(2)]
        self.model_versions: list[str] = []
        self.serving = 0  # the release that the link names
        self.confirmed: dict[int, int] = {}  # by version of the cities, their index in `CATALOGS`
        self.seen: set[tuple[int, frozenset[int]]] = set()  # versions, and what answers there fit
        self.lost_mounts = 0  # It is odd while the folder is gone.
        self.operator = threading.Lock()  # who does one thing at a time

    @contextmanager
    def serve(self, *flags: str) -> Iterator[Server]:
        point(self.link, self.releases[self.serving])
        items = f"items={self.link}/ids.json"
        with serve(f"{self.link}/model", "--catalog", items, *FLAGS, *flags) as server:
            yield server

    def run_alone(self, questions: list[Question]) -> None:
        with self.serve(*ROOMY) as server:
            mark_items(server.http)
            for release in self.releases:
                point(self.link, release)
                self.model_versions.append(version := ask(server.http, "/reload")["model_version"])
                for entries in CATALOGS:
                    server.http.put(CITIES, json={"entries": entries}).raise_for_status()
                    for question in questions:
                        if version not in question.solos or question.reads_cities:
                            answer = ask(server.http, question.path, question.body)
                            question.solos.setdefault(version, []).append(outputs_of(answer))

    @contextmanager
    def restarted(self) -> Iterator[Server]:
        """A kill may have cut off a reload, which the start then finishes."""

        def notice_stop(response: httpx.Response) -> None:
            if response.status_code == 503:
                raise Stopping

        with self.serve(*TIGHT, "--catalog-dir", str(self.kept), "--reload-at-start") as server:
            if not self.confirmed:
                mark_items(server.http)
                self.change(server.http, "PUT", {"entries": CATALOGS[0]}, 0)
            assert server.http.get(CITIES).json()["version"] >= max(self.confirmed)
            server.http.event_hooks["response"] = [notice_stop]
            yield server

    def send(self, http: httpx.Client, case: Case) -> None:
        index = case.number % len(CATALOGS)
        match case.kind:
            case "good" | "rank" | "short":
                self.check(ask(http, case.question.path, case.question.body), case)
            case "stream":
                self.check(stream(http, case), case)
            case "swap":
                self.change(http, "PUT", {"entries": CATALOGS[index]}, index)
            case "patch":  # From either catalog, it leads to this one.
                upsert = {id: text for id, text in CATALOGS[index].items() if id != "c"}
                others = [id for other in CATALOGS for id in other if id not in CATALOGS[index]]
                self.change(http, "PATCH", {"upsert": upsert, "delete": others}, index)
            case "reload":
                with self.operator:
                    self.serving = 1 - self.serving
                    point(self.link, self.releases[self.serving])
                    version = ask(http, "/reload")["model_version"]
                    assert version == self.model_versions[self.serving]
            case "vanish":
                with self.operator, self.losing_the_mount():
                    assert http.put(CITIES, json={"entries": ["lost"]}).status_code == 507
                    self.check(ask(http, case.question.path, case.question.body), case)
            case _:
                misbehave(http, case)

    @contextmanager
    def losing_the_mount(self) -> Iterator[None]:
        self.lost_mounts += 1
        try:
            with vanished(self.kept):
                yield
        finally:
            self.lost_mounts += 1

    def change(self, http: httpx.Client, method: str, body: dict, index: int) -> None:
        before, response = self.lost_mounts, http.request(method, CITIES, json=body)
        if response.status_code == 507 and (before % 2 or before != self.lost_mounts):
            return
        version = response.raise_for_status().json()["version"]
        assert version not in self.confirmed, f"Two changes were confirmed as version {version}."
        self.confirmed[version] = index

    def check(self, answer: dict, case: Case) -> None:
        def approximately(solo: list[dict]) -> list[dict]:
            return [
                out | {name: pytest.approx(out[name], abs=1e-9) for name in NUMBERS if name in out}
                for out in solo
            ]

        outputs, solos = outputs_of(answer), case.question.solos[answer["model_version"]]
        fitting = {at for at, solo in enumerate(solos) if outputs in (solo, approximately(solo))}
        assert fitting, f"{case} got {json.dumps(answer)}"
        if case.question.reads_cities:
            self.seen.add((answer["catalog_version"], frozenset(fitting)))

    def check_versions(self) -> None:
        """It comes last, since an answer may name a version before that has been confirmed."""
        possible = {version: {index} for version, index in self.confirmed.items()}
        for version, fitting in self.seen:
            possible[version] = possible.get(version, fitting) & fitting
            assert possible[version], f"An answer at version {version} came from other entries."


def soak(
    folder: Path, requests: int, seed: int = 0, restarts: Sequence[int] = RESTARTS, short: float = 0
) -> Report:
    """Raises `AssertionError` on a wrong answer, a leaked slot or a lost change.

    `short` is the share of requests that are a recommender's, which cost far less than the rest.
    """
    rng = random.Random(seed)
    generations = [Question("/generate", draw_body(rng)) for _ in range(BODIES)]
    rankings = [Question("/rank", draw_ranking(rng)) for _ in range(BODIES)]
    recommendations = [draw_recommendation(rng) for _ in range(BODIES)]
    weights = {kind: (1 - short) * weight for kind, weight in KINDS.items()}
    weights |= {"short": 99 * short, "patch": weights["patch"] + short}
    kinds = rng.choices(list(weights), list(weights.values()), k=requests)
    pools = {"rank": rankings, "short": recommendations}
    cases = [
        Case(kind, rng.choice(pools.get(kind, generations)), number)
        for number, kind in enumerate(kinds)
    ]
    traffic, answered = Traffic(folder), ("good", "stream", "vanish", *pools)
    asked = {id(case.question): case.question for case in cases if case.kind in answered}
    traffic.run_alone(list(asked.values()))

    rounds = [cases[start::ROUNDS] for start in range(ROUNDS)]
    with ThreadPoolExecutor(CLIENTS) as clients:
        for stop in restarts:
            with traffic.restarted() as server:
                unanswered = interrupt(traffic, server, clients, rounds.pop(0), stop)
            rounds[0] += unanswered

        with traffic.restarted() as server:
            at_first, resident = fill_the_cache(server.http), []
            for cases in rounds:
                list(clients.map(lambda case: traffic.send(server.http, case), cases))
                check_idle(server)
                resident.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
            strain = {
                "preemptions": server.metric("hornbeam_preemptions_total"),
                "tokens from the prefix cache": server.metric("hornbeam_cached_tokens_total"),
                "hang-ups before a status": server.metric("hornbeam_responses_total", status="499"),
            }
            assert fill_the_cache(server.http) == at_first, "The cache holds less than it did."
            assert server.metric("hornbeam_errors_total", code="internal_error") == 0
    traffic.check_versions()
    return Report(Counter(kinds), strain, resident)


def interrupt(
    traffic: Traffic, server: Server, clients: ThreadPoolExecutor, cases: list[Case], stop: int
) -> list[Case]:
    """Stops the server in mid-traffic. Returns the cases to send again."""
    sent = [clients.submit(traffic.send, server.http, case) for case in cases]
    for future in sent[: -min(100, len(cases) // 2)]:
        future.result()
    server.process.send_signal(stop)
    wait(sent)
    assert server.process.wait(180) == (0 if stop == signal.SIGTERM else -stop)
    unanswered = []
    for case, future in zip(cases, sent, strict=True):
        try:
            future.result()
        except (Stopping, httpx.TransportError):
            unanswered.append(case)
    return unanswered


def stream(http: httpx.Client, case: Case) -> dict:
    with http.stream("POST", "/generate", json=case.question.body | {"stream": True}) as response:
        *progress, last, done = events(response)
    assert done == "[DONE]", (case, done)
    first = last["outputs"][0]
    deltas = [event["delta"] for event in progress if event.get("index") == first.get("index")]
    assert "".join(deltas) == first["text"], (case, deltas)
    return last


def misbehave(http: httpx.Client, case: Case) -> None:
    body, number = case.question.body, case.number
    match case.kind:
        case "hang-up":  # A stream leaves after its first bytes, the others at any moment.
            endless = {"prompt": body["prompt"], "beam_width": 2, "max_tokens": 90}
            endless |= {"ignore_eos": True, "stream": number % 2 == 0}
            timeout = httpx.Timeout(180, read=180 if endless["stream"] else (1 + number % 50) / 500)
            request = http.stream("POST", "/generate", json=endless, timeout=timeout)
            with suppress(httpx.ReadTimeout), request as response:
                next(response.iter_raw())
        case "failing":  # at one of the first steps
            fail = {"name": "fail_at", "args": {"length": 3 + number % 6}}
            failing = {"prompt": [5, 6, 7], "beam_width": 1 + number % 4, "min_tokens": 8}
            response = http.post("/generate", json=failing | {"logits_processors": [fail]})
            assert response.json()["error"]["code"] == "plugin_error", response.text
        case "bad":
            content = BAD_BODIES[number % len(BAD_BODIES)]
            headers = {"Content-Type": "application/json"}
            response = http.post("/generate", content=content, headers=headers)
            assert response.status_code == 400, (content, response.text)


def check_idle(server: Server) -> None:
    gauges = ("requests_waiting", "requests_running", "cache_tokens_used")
    server.wait_for(lambda: not any(server.metric(f"hornbeam_{name}") for name in gauges))


def fill_the_cache(http: httpx.Client) -> int:
    answer = ask(http, "/generate", FILLS_THE_CACHE)
    assert "outgrew the cache" in answer["warning"]
    return answer["usage"]["completion_tokens"]


def ask(http: httpx.Client, path: str, body: dict | None = None) -> dict:
    response = http.post(path, json=body)
    assert response.status_code == 200, (body, response.text)
    return response.json()


def outputs_of(answer: dict) -> list[dict]:
    return answer["results" if "results" in answer else "outputs"]


def mark_items(http: httpx.Client) -> None:
    """Gives every reload a patch to carry over."""
    upsert = [{"id": f"item{at}", "attributes": {"marked": True}} for at in range(0, 24, 3)]
    http.patch("/catalogs/items", json={"upsert": upsert}).raise_for_status()


def main(
    requests: Annotated[int, typer.Argument(min=ROUNDS)] = 5000, seed: int = 0, short: float = 0
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        report = soak(Path(folder), requests, seed, short=short)
    print(", ".join(f"{count} {kind}" for kind, count in report.kinds.most_common()))
    print(", ".join(f"{count:.0f} {what}" for what, count in report.strain.items()))
    print("Every good answer equals its solo run, no slot leaked, and no change was lost.")
    print(
        "Resident MiB after each round since the last restart:",
        *(f"{mib:.1f}" for mib in report.resident_mib),
    )
    growth = report.resident_mib[-1] - report.resident_mib[-1 - ROUNDS // 2]
    if growth > MOST_GROWTH_MIB:
        raise SystemExit(f"Memory grew by {growth:.1f} MiB over the second half.")


if __name__ == "__main__":
    typer.run(main)
