"""Two replicas on a local Ray cluster, started from deploy/ray/serve.yaml. `make test-ray`."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.local_ray import local_ray
from tests.releases import PROMPT, codes, logprobs, point, save_release
from tests.server import events, serve, wait_for

ray_serve = pytest.importorskip("hornbeam.app.ray_serve", exc_type=ModuleNotFoundError)

ROOT = Path(__file__).parents[2]
ADMIN = {"Authorization": "Bearer admin"}
BEAMS = {"prompt": "The old oak", "beam_width": 4, "max_tokens": 8}
SLOW = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "logits_processors": ["slow"]}


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return [save_release(tmp_path_factory.mktemp("release"), number) for number in range(2)]


@pytest.fixture(scope="module", params=["ledger", "folder"])
def storage(request):
    return request.param


@pytest.fixture(scope="module")
def link(releases, storage, tmp_path_factory):
    point(link := tmp_path_factory.mktemp(storage) / "current", releases[0])
    return link


@pytest.fixture(scope="module")
def cluster(link, storage, tmp_path_factory):
    """The `serve run` process, and a client that has the API key."""
    home = tmp_path_factory.mktemp("ray")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = yaml.safe_load((ROOT / "deploy/ray/serve.yaml").read_text())
    config["http_options"]["port"] = port
    config["applications"][0]["args"] |= {
        "model": f"{link}/model",
        "catalog": [f"items={link}/ids.json"],
        "dtype": "float64",
        "cache_tokens": 8192,
        "plugin": [f"slow={ROOT}/tests/app/plugins.py:slow"],
    }
    if storage == "folder":
        config["applications"][0]["args"]["catalog_dir"] = str(home / "catalogs")
    (home / "serve.yaml").write_text(yaml.safe_dump(config))
    env = local_ray(home) | {
        "HORNBEAM_API_KEY": "key",
        "HORNBEAM_ADMIN_KEY": "admin",
    }
    command = [Path(sys.executable).with_name("serve"), "run", "serve.yaml"]
    process = psutil.Popen(command, cwd=home, env=os.environ | env, stdin=subprocess.DEVNULL)
    url, key = f"http://127.0.0.1:{port}", {"Authorization": "Bearer key"}
    try:
        with httpx.Client(base_url=url, headers=key, timeout=180) as http:
            wait_for(lambda: process.poll() is not None or len(served(http)) == 2, seconds=400)
            assert process.poll() is None
            yield process, http
    finally:
        stop(process)


@pytest.fixture(scope="module")
def http(cluster):
    return cluster[1]


def stop(process):
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        process.send_signal(signal.SIGINT)
        for survivor in psutil.wait_procs(family, timeout=30)[1]:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()


def by_replica(http, metric):
    """Empty until Ray's proxy has a route."""
    with suppress(httpx.ConnectError, httpx.HTTPStatusError):
        families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
        samples = (sample for family in families for sample in family.samples)
        return {s.labels["replica"]: s.value for s in samples if s.name == metric}
    return {}


def served(http):
    return by_replica(http, "hornbeam_request_seconds_count")


def total(http, metric):
    return sum(by_replica(http, f"hornbeam_{metric}").values())


def on_every_replica(http, body):
    """Each response to `body`, which is sent until both replicas have answered it."""

    def answered():
        responses.append(http.post("/generate", json=body))
        return sum(count > before.get(name, 0) for name, count in served(http).items()) == 2

    before, responses = served(http), []
    wait_for(answered)
    assert [response.text for response in responses if response.is_error] == []
    return [response.json()["outputs"] for response in responses]


def entries_everywhere(http, name):
    catalog = {"name": "catalog", "args": {"name": name}}
    body = {"prompt": "a", "beam_width": 8, "logits_processors": [catalog]}
    return {frozenset(out["entry"] for out in outputs) for outputs in on_every_replica(http, body)}


def put(http, name, *entries):
    http.put(f"/catalogs/{name}", json={"entries": entries}, headers=ADMIN).raise_for_status()


def kill(cluster, deployment):
    title = f"ray::ServeReplica:hornbeam:{deployment}"
    for child in cluster[0].children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "".join(child.cmdline()).startswith(title):
                child.kill()
                return
    raise AssertionError(f"No process is called {title}.")


def test_both_replicas_give_the_beams_of_a_plain_server(http, link):
    with serve(f"{link}/model", "--dtype", "float64", "--cache-tokens", "512") as plain:
        expected = plain.http.post("/generate", json=BEAMS).json()["outputs"]
    for outputs in on_every_replica(http, BEAMS):
        assert [out["token_ids"] for out in outputs] == [out["token_ids"] for out in expected]
        assert [out["score"] for out in outputs] == pytest.approx([o["score"] for o in expected])


def test_stream_ends_with_the_unstreamed_answer(http):
    with http.stream("POST", "/generate", json=BEAMS | {"stream": True}) as response:
        *progress, last, done = events(response)
    text = http.post("/generate", json=BEAMS).json()["outputs"][0]["text"]
    assert "".join(event["delta"] for event in progress) == last["outputs"][0]["text"] == text
    assert done == "[DONE]"


def test_stream_arrives_as_it_is_made_and_a_hang_up_stops_it(http):
    passes = total(http, "forward_passes_total")
    with http.stream("POST", "/generate", json=SLOW | {"stream": True}) as response:
        assert "delta" in next(events(response))
    wait_for(lambda: not total(http, "requests_running"))
    assert total(http, "forward_passes_total") - passes < SLOW["max_tokens"]


def test_replicas_run_more_requests_at_once_than_ray_would_let_in(http):
    body = SLOW | {"max_tokens": 500, "stream": True}
    with ExitStack() as streams:
        for _ in range(12):  # Ray's default is 5 for each replica.
            streams.enter_context(http.stream("POST", "/generate", json=body))
        wait_for(lambda: total(http, "requests_running") == 12)
    wait_for(lambda: not total(http, "requests_running"))
    assert total(http, "cache_tokens_used") == 0


def test_replica_compiles_a_grammar(http):
    regex = {"name": "regex", "args": {"pattern": "oak|elm"}}
    response = http.post("/generate", json=BEAMS | {"logits_processors": [regex]})
    assert {output["text"] for output in response.json()["outputs"]} == {"oak", "elm"}


def test_keys_apply(http):
    stranger = {"Authorization": "Bearer guess"}
    assert http.post("/generate", json=BEAMS, headers=stranger).status_code == 401
    assert http.get("/metrics", headers=stranger).status_code == 401
    assert http.get("/ready", headers=stranger).status_code == 200
    assert http.put("/catalogs/cities", json={"entries": ["Oslo"]}).status_code == 403


def test_response_has_one_request_id(http):
    response = http.get("/health", headers={"X-Request-ID": "mine-1"})
    assert response.headers.get_list("x-request-id") == ["mine-1"]


def test_every_replica_has_a_catalog_change_once_it_is_answered(http):
    put(http, "cities", "Oslo", "Lima")
    assert entries_everywhere(http, "cities") == {frozenset({"Oslo", "Lima"})}
    upload = {"entries": {"Paris": ["P", "a"]}, "skip_unspellable": True}
    http.put("/catalogs/cities", json=upload, headers=ADMIN).raise_for_status()
    assert http.put("/catalogs/cities", json={"entries": []}, headers=ADMIN).status_code == 400
    assert entries_everywhere(http, "cities") == {frozenset({"Paris"})}
    http.delete("/catalogs/cities", headers=ADMIN).raise_for_status()
    assert {http.get("/catalogs/cities").status_code for _ in range(30)} == {404}


def test_patches_that_race_on_different_replicas_all_reach_every_one(http):
    def patch(word):
        answer = http.patch("/catalogs/words", json={"upsert": [word]}, headers=ADMIN)
        return answer.raise_for_status().json()["version"]

    put(http, "words", "a")
    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(patch, "bcdefg")) == list(range(2, 8))
    assert entries_everywhere(http, "words") == {frozenset("abcdefg")}


def test_a_reload_moves_all_replicas_under_load_and_loses_no_patch(http, link, releases):
    def rank():
        body = {"prompt": PROMPT, "catalog": "items", "n": 24}
        answer = http.post("/rank", json=body).raise_for_status().json()
        return answer["model_version"], {it["entry"]: it["logprob"] for it in answer["results"]}

    def truth(number):
        scores = logprobs(releases[number], number)
        return pytest.approx({id: scores[a][b] for id, (a, b) in codes(number).items()}, abs=1e-4)

    def ask():
        while not is_over.is_set():
            answers.append(rank())

    def patch():
        count = 0
        while not is_over.is_set():
            body = {"upsert": [{"id": f"item{count % 24}", "attributes": {"last": count}}]}
            http.patch("/catalogs/items", json=body, headers=ADMIN).raise_for_status()
            entries = http.get("/catalogs/items/entries").json()["entries"]
            lasts = {it["attributes"]["last"] for it in entries if "attributes" in it}
            assert lasts == set(range(max(0, count - 23), count + 1))
            count += 1

    old, answers, is_over = rank()[0], [], threading.Event()
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(work) for work in (ask, ask, patch)]
        try:
            point(link, link.with_name("nowhere"))
            assert f"{old} still serves" in http.post("/reload", headers=ADMIN).text
            point(link, releases[1])
            new = http.post("/reload", headers=ADMIN).raise_for_status().json()["model_version"]
            assert {rank()[0] for _ in range(20)} == {new}
        finally:
            is_over.set()
        for client in clients:
            client.result()
    expected = {old: truth(0), new: truth(1)}
    assert len(expected) == 2 and all(found == expected[version] for version, found in answers)


def test_service_outlives_the_ledger_and_a_replica_and_the_new_one_has_the_catalogs(
    cluster, storage, http
):
    put(http, "trees", "oak", "ash")
    patch = {"upsert": ["elm"], "delete": ["ash"]}
    http.patch("/catalogs/trees", json=patch, headers=ADMIN).raise_for_status()
    if storage == "ledger":
        kill(cluster, "Ledger")
    change = {"json": {"entries": ["Nile"]}, "headers": ADMIN}
    wait_for(lambda: http.put("/catalogs/rivers", **change).is_success)

    old = set(served(http))
    kill(cluster, "Replica")
    wait_for(lambda: len(served(http)) == 1)
    assert {http.post("/generate", json=BEAMS).status_code for _ in range(10)} == {200}
    put(http, "rivers", "Rhine")

    wait_for(lambda: set(served(http)) - old)
    assert entries_everywhere(http, "trees") == {frozenset({"oak", "elm"})}
    assert entries_everywhere(http, "rivers") == {frozenset({"Rhine"})}
    assert len(set(re.findall(r'model_version="(\w+)"', http.get("/metrics").text))) == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"max_queu": 3}, "Did you mean max_queue"),
        ({"port": 1}, "http_options"),
        ({"dtype": "float8"}, "--dtype"),
        ({"speculate": "draft"}, "--draft-model"),
    ],
)
def test_bad_argument_is_refused_by_name(args, message):
    with pytest.raises(ray_serve.LoadError, match=message):
        ray_serve.build(args)
