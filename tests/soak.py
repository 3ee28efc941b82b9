"""`python -m tests.soak [REQUESTS]`: mixed traffic against a real server with a tight cache.

Good requests run among hang-ups, failing plugins, bad bodies, catalog changes and restarts. Each
answer must equal the one that a second server, with room to spare, gives to that request alone.
"""

import json
import random
import signal
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import httpx
import psutil
import pytest
import typer

from tests.server import Server, events, serve
from tests.tiny import save_model

CLIENTS = 16
ROUNDS = 10
BODIES = 500  # that differ, of each route. Each is run alone once.
RESTARTS = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL)  # in the first rounds
MOST_GROWTH_MIB = 4  # over the second half of the rounds, by when the server's caches are full

FLAGS = [
    "--dtype",
    "float64",
    "--plugin",
    f"fail_at={Path(__file__).parent}/app/plugins.py:fail_at",
]
TIGHT = ["--cache-tokens", "320", "--max-batch-tokens", "48"]
ROOMY = ["--cache-tokens", "8192", "--no-enable-prefix-cache"]

WORDS = ["the", "old", "oak", "grows", "by", "a", "river", "and", "café", "near", "York", "42"]
CATALOGS = [
    {"a": "New York", "b": "New York City", "c": "Paris", "d": "Oslo", "e": "Lima"},
    {"a": "Newark", "c": "Paris", "f": "Parma", "g": "Osaka", "h": "Lagos", "i": "Lisbon"},
]
FROM_CATALOG = {"name": "catalog", "args": {"name": "cities"}}
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "maxItems": 3}
PROCESSORS = [
    {"name": "no_repeat_ngram", "args": {"size": 2}},
    {"name": "regex", "args": {"pattern": r"[a-f]{2,4}-\d\d"}},
    {"name": "json_schema", "args": {"schema": SCHEMA}},
    {"name": "force_prefix", "args": {"text": " oak"}},
    {"name": "fail_at", "args": {"length": 10_000}},  # a plugin that does not fail
    FROM_CATALOG,
]
BAD_BODIES = [
    b'{"prompt": "a", ',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "\\ud800"}',
    b'{"prompt": ' + b"[" * 5000,
    b'{"prompt": "a", "beam_width": 1000000000}',
    b'{"prompt": "a", "beam_widht": 2}',
    b'{"prompt": [-1]}',
    b'{"prompt": "a", "logits_processors": [{"name": "regex", "args": {"pattern": "("}}]}',
]
# It outgrows the tight cache, so its length counts the slots without trusting a gauge.
FILLS_THE_CACHE = {"prompt": [5], "max_tokens": 400, "ignore_eos": True}
KINDS = {"good": 40, "stream": 12, "rank": 25, "hang-up": 5, "failing": 5, "bad": 6}
KINDS |= {"swap": 2, "patch": 5}
NUMBERS = ("score", "cumulative_logprob", "logprob", "probability")


@dataclass
class Question:
    path: str
    body: dict
    # Its outputs when alone: one list for each catalog that may be in place when it arrives.
    solos: list[list[dict]] = field(default_factory=list)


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


def soak(
    model: str, requests: int, seed: int = 0, restarts: Sequence[int] = RESTARTS, short: float = 0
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
    with serve(model, *FLAGS, *ROOMY) as server:
        asked = (case.question for case in cases if case.kind in ("good", "stream", *pools))
        run_alone(server.http, list({id(question): question for question in asked}.values()))

    rounds, version = [cases[start::ROUNDS] for start in range(ROUNDS)], 0
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(CLIENTS) as clients:
        for stop in restarts:
            with restarted(model, folder, version) as server:
                version, unanswered = interrupt(server, clients, rounds.pop(0), stop)
            rounds[0] += unanswered

        with restarted(model, folder, version) as server:
            at_first, resident = fill_the_cache(server.http), []
            for cases in rounds:
                list(clients.map(lambda case: send(server.http, case), cases))
                check_idle(server)
                resident.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
            strain = {
                "preemptions": server.metric("hornbeam_preemptions_total"),
                "tokens from the prefix cache": server.metric("hornbeam_cached_tokens_total"),
                "hang-ups before a status": server.metric("hornbeam_responses_total", status="499"),
            }
            assert fill_the_cache(server.http) == at_first, "The cache holds less than it did."
            assert server.metric("hornbeam_errors_total", code="internal_error") == 0
    return Report(Counter(kinds), strain, resident)


@contextmanager
def restarted(model: str, folder: str, version: int) -> Iterator[Server]:
    """`version` is that of the last change that the server before this one confirmed."""

    def notice_stop(response: httpx.Response) -> None:
        if response.status_code == 503:
            raise Stopping

    with serve(model, *FLAGS, *TIGHT, "--catalog-dir", folder) as server:
        if not version:
            put_catalog(server.http, CATALOGS[0])
        assert server.http.get("/catalogs/cities").json()["version"] >= version
        server.http.event_hooks["response"] = [notice_stop]
        yield server


def interrupt(
    server: Server, clients: ThreadPoolExecutor, cases: list[Case], stop: int
) -> tuple[int, list[Case]]:
    """Stops the server in mid-traffic. Gives the newest version, and the cases to send again."""
    sent = [clients.submit(send, server.http, case) for case in cases]
    for future in sent[: -min(100, len(cases) // 2)]:
        future.result()
    server.process.send_signal(stop)
    wait(sent)
    assert server.process.wait(180) == (0 if stop == signal.SIGTERM else -stop)
    versions, unanswered = [1], []
    for case, future in zip(cases, sent, strict=True):
        try:
            versions.append(future.result() or 0)
        except (Stopping, httpx.TransportError):
            unanswered.append(case)
    return max(versions), unanswered


def draw_recommendation(rng: random.Random) -> Question:
    prompt = rng.choices(range(5, 12), k=rng.randint(1, 6))
    if rng.random() < 0.9:
        return Question("/rank", {"prompt": prompt, "catalog": "cities", "n": rng.randint(1, 2)})
    body = {"prompt": prompt, "beam_width": 2, "logits_processors": [FROM_CATALOG]}
    return Question("/generate", body)


def draw_ranking(rng: random.Random) -> dict:
    body = {"prompt": " ".join(rng.choices(WORDS, k=rng.randint(1, 12))), "n": rng.randint(1, 6)}
    if rng.random() < 0.6:
        return body | {"catalog": "cities", "exclude": rng.choice([[], ["c"]])}
    candidates = {" ".join(rng.sample(WORDS, 2)) for _ in range(rng.randint(2, 20))}
    return body | {"candidates": sorted(candidates), "end": rng.choice(["eos", "boundary"])}


def draw_body(rng: random.Random) -> dict:
    opening = rng.choice(["", "the old oak grows by the river and ", "near a café in York "])
    prompt = opening + " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
    width, seed = rng.randint(2, 8), rng.randrange(2**32)
    searches = [
        {},
        {"prediction": prompt},
        {"temperature": 1, "top_p": 0.9, "n": rng.randint(1, 4), "seed": seed},
        {"beam_width": width},
        {"beam_width": width, "length_penalty": 0, "repetition_penalty": 1.3},
        {"beam_width": [2, width], "stop": "e"},
        {"beam_width": 4, "beam_groups": 2, "diversity_penalty": 0.5},
    ]
    body = {"prompt": prompt, "max_tokens": rng.randint(8, 20), **rng.choice(searches)}
    if "stop" not in body and rng.random() < 0.6:
        body["logits_processors"] = [rng.choice(PROCESSORS)]
    return body


def run_alone(http: httpx.Client, questions: list[Question]) -> None:
    for entries in CATALOGS:
        put_catalog(http, entries)
        for question in questions:
            if not question.solos or "cities" in str(question.body):
                question.solos.append(ask(http, question))


def send(http: httpx.Client, case: Case) -> int | None:
    """Gives the catalog's new version, if it made one."""
    body, number = case.question.body, case.number
    entries = CATALOGS[number % len(CATALOGS)]
    match case.kind:
        case "good" | "rank" | "short":
            check_outputs(ask(http, case.question), case)
        case "stream":
            with http.stream("POST", "/generate", json=body | {"stream": True}) as response:
                *progress, last, done = events(response)
            assert done == "[DONE]", (case, done)
            check_outputs(last["outputs"], case)
            first = last["outputs"][0]
            deltas = [
                event["delta"] for event in progress if event.get("index") == first.get("index")
            ]
            assert "".join(deltas) == first["text"], (case, deltas)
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
        case "swap":
            return put_catalog(http, entries)
        case "patch":  # From either catalog, it leads to this one.
            others = [id for other in CATALOGS for id in other if id not in entries]
            change = {"upsert": {id: entries[id] for id in entries if id != "c"}, "delete": others}
            return http.patch("/catalogs/cities", json=change).raise_for_status().json()["version"]
    return None


def check_outputs(outputs: list[dict], case: Case) -> None:
    def approximately(solo: list[dict]) -> list[dict]:
        return [
            out | {name: pytest.approx(out[name], abs=1e-9) for name in NUMBERS if name in out}
            for out in solo
        ]

    solos = case.question.solos
    is_right = outputs in solos or outputs in map(approximately, solos)
    assert is_right, f"{case} got {json.dumps(outputs)}"


def check_idle(server: Server) -> None:
    gauges = ("requests_waiting", "requests_running", "cache_tokens_used")
    server.wait_for(lambda: not any(server.metric(f"hornbeam_{name}") for name in gauges))


def fill_the_cache(http: httpx.Client) -> int:
    answer = generate(http, FILLS_THE_CACHE)
    assert "outgrew the cache" in answer["warning"]
    return answer["usage"]["completion_tokens"]


def generate(http: httpx.Client, body: dict, path: str = "/generate") -> dict:
    response = http.post(path, json=body)
    assert response.status_code == 200, (body, response.text)
    return response.json()


def ask(http: httpx.Client, question: Question) -> list[dict]:
    answer = generate(http, question.body, question.path)
    return answer["results" if question.path == "/rank" else "outputs"]


def put_catalog(http: httpx.Client, entries: dict[str, str]) -> int:
    response = http.put("/catalogs/cities", json={"entries": entries})
    return response.raise_for_status().json()["version"]


def main(
    requests: Annotated[int, typer.Argument(min=ROUNDS)] = 5000, seed: int = 0, short: float = 0
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        report = soak(save_model(Path(folder)), requests, seed, short=short)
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
