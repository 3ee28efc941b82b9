"""`python -m tests.soak [REQUESTS]`: mixed traffic against a real server with a tight cache.

Good requests run among hang-ups, failing plugins, bad bodies and catalog swaps. Each answer must
equal the one that a second server, with room to spare, gives to that request alone.
"""

import json
import random
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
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
    ["New York", "New York City", "Paris", "Oslo", "Lima"],
    ["Newark", "Paris", "Parma", "Osaka", "Lagos", "Lisbon"],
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
KINDS = {"good": 55, "stream": 20, "hang-up": 10, "failing": 6, "bad": 6, "swap": 3}


@dataclass
class Case:
    kind: str
    body: dict
    number: int
    # Its outputs when alone: one list for each catalog that may be in place when it arrives.
    solos: list[list[dict]] = field(default_factory=list)


@dataclass
class Report:
    kinds: Counter
    strain: dict[str, float]  # the server's own counts of what the load was meant to cause
    resident_mib: list[float]  # after each round


def soak(model: str, requests: int, seed: int = 0) -> Report:
    """Raises `AssertionError` on a wrong answer or a leaked slot."""
    rng = random.Random(seed)
    kinds = rng.choices(list(KINDS), list(KINDS.values()), k=requests)
    cases = [Case(kind, draw_body(rng), number) for number, kind in enumerate(kinds)]
    with serve(model, *FLAGS, *ROOMY) as server:
        run_alone(server.http, [case for case in cases if case.kind in ("good", "stream")])

    with serve(model, *FLAGS, *TIGHT) as server, ThreadPoolExecutor(CLIENTS) as clients:
        put_catalog(server.http, CATALOGS[0])
        at_first, resident = fill_the_cache(server.http), []
        for start in range(ROUNDS):
            list(clients.map(lambda case: send(server.http, case), cases[start::ROUNDS]))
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


def run_alone(http: httpx.Client, cases: list[Case]) -> None:
    for entries in CATALOGS:
        put_catalog(http, entries)
        for case in cases:
            if not case.solos or FROM_CATALOG in case.body.get("logits_processors", ()):
                case.solos.append(generate(http, case.body)["outputs"])


def send(http: httpx.Client, case: Case) -> None:
    body, number = case.body, case.number
    match case.kind:
        case "good":
            check_outputs(generate(http, body)["outputs"], case)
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
            put_catalog(http, CATALOGS[number % len(CATALOGS)])


def check_outputs(outputs: list[dict], case: Case) -> None:
    def approximately(solo: list[dict]) -> list[dict]:
        sums = ("score", "cumulative_logprob")
        return [out | {name: pytest.approx(out[name], abs=1e-9) for name in sums} for out in solo]

    assert outputs in map(approximately, case.solos), f"{case} got {json.dumps(outputs)}"


def check_idle(server: Server) -> None:
    gauges = ("requests_waiting", "requests_running", "cache_tokens_used")
    server.wait_for(lambda: not any(server.metric(f"hornbeam_{name}") for name in gauges))


def fill_the_cache(http: httpx.Client) -> int:
    answer = generate(http, FILLS_THE_CACHE)
    assert "outgrew the cache" in answer["warning"]
    return answer["usage"]["completion_tokens"]


def generate(http: httpx.Client, body: dict) -> dict:
    response = http.post("/generate", json=body)
    assert response.status_code == 200, (body, response.text)
    return response.json()


def put_catalog(http: httpx.Client, entries: list[str]) -> None:
    http.put("/catalogs/cities", json={"entries": entries}).raise_for_status()


def main(requests: Annotated[int, typer.Argument(min=ROUNDS)] = 5000, seed: int = 0) -> None:
    with tempfile.TemporaryDirectory() as folder:
        report = soak(save_model(Path(folder)), requests, seed)
    print(", ".join(f"{count} {kind}" for kind, count in report.kinds.most_common()))
    print(", ".join(f"{count:.0f} {what}" for what, count in report.strain.items()))
    print("Every good answer equals its solo run, and no slot leaked.")
    print("Resident MiB after each round:", *(f"{mib:.1f}" for mib in report.resident_mib))
    growth = report.resident_mib[-1] - report.resident_mib[ROUNDS // 2 - 1]
    if growth > MOST_GROWTH_MIB:
        raise SystemExit(f"Memory grew by {growth:.1f} MiB over the second half.")


if __name__ == "__main__":
    typer.run(main)
