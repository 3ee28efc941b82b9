"""Two replicas on a local Ray cluster, started from deploy/ray/serve.yaml. `make test-ray`."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.local_ray import local_ray
from tests.server import events, serve, wait_for
from tests.tiny import save_model

ray_serve = pytest.importorskip("hornbeam.app.ray_serve", exc_type=ModuleNotFoundError)

ROOT = Path(__file__).parents[2]
ADMIN = {"Authorization": "Bearer admin"}
BEAMS = {"prompt": "The old oak", "beam_width": 4, "max_tokens": 8}
SLOW = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "logits_processors": ["slow"]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=["ledger", "folder"])
def storage(request):
    return request.param


@pytest.fixture(scope="module")
def cluster(model, storage, tmp_path_factory):
    """The `serve run` process, and a client that has the API key."""
    home = tmp_path_factory.mktemp("ray")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = yaml.safe_load((ROOT / "deploy/ray/serve.yaml").read_text())
    config["http_options"]["port"] = port
    config["applications"][0]["args"] |= {
        "model": model,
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


def test_both_replicas_give_the_beams_of_a_plain_server(http, model):
    with serve(model, "--dtype", "float64", "--cache-tokens", "512") as plain:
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
