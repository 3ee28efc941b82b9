"""What large requests may hold, and what they may not hold up."""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPResponse

import pytest

from hornbeam.app.middleware import connection
from hornbeam.engine.inputs.intake import Intake
from tests.server import events, serve, wait_for

SHORT = {"prompt": "a", "max_tokens": 1}
HEAVY = SHORT | {"prediction": "a" * 100_000}


@contextmanager
def half_sent(http, method, path, sent):
    """A request whose body stops after `sent` bytes. Yields a function that reads its answer."""

    def answer():
        response = HTTPResponse(link)
        response.begin()
        return response.status, json.loads(response.read())["error"]

    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.create_connection((http.base_url.host, http.base_url.port)) as link:
        link.sendall(f"{head}Content-Length: {2 * sent}\r\n\r\n{' ' * sent}".encode())
        yield answer


def test_heavy_preparations_count_as_waiting_and_hold_up_no_light_request(start, monkeypatch):
    opened, prepare = threading.Event(), Intake.prepare

    def held_if_heavy(self, prompts, params, *others):
        assert params.prediction is None or opened.wait(180)
        return prepare(self, prompts, params, *others)

    def send_heavy():
        sent.append(pool.submit(http.post, "/generate", json=HEAVY))
        wait_for(lambda: service.engine.stats().requests_waiting == len(sent))

    monkeypatch.setattr(Intake, "prepare", held_if_heavy)
    (service, http), sent = start(max_queue=8), []
    with ThreadPoolExecutor(8) as pool:
        try:
            for _ in range(7):
                send_heavy()
            assert http.post("/generate", json=SHORT | {"logprobs": 5}).status_code == 200
            send_heavy()
            assert http.post("/generate", json=SHORT).status_code == 429
        finally:
            opened.set()
    assert [future.result().status_code for future in sent] == [200] * 8


def test_latency_includes_preparation(start, monkeypatch):
    prepare, pause = Intake.prepare, lambda: threading.Event().wait(0.2)
    monkeypatch.setattr(Intake, "prepare", lambda *args: pause() or prepare(*args))
    service, http = start()
    http.post("/generate", json=SHORT)
    assert service.metrics.registry.get_sample_value("hornbeam_queue_seconds_sum") >= 0.2


def test_large_body_that_stalls_gives_up_its_place(start, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.1)
    service, http = start()
    with half_sent(http, "POST", "/generate", 33 << 10) as answer:
        status, error = answer()
    assert (status, "stopped arriving" in error["message"]) == (400, True)
    assert service.engine.stats().requests_waiting == 0


@pytest.mark.slow
def test_drain_ends_half_read_bodies_and_uploads_with_503(model):
    upload = {"entries": [f"entry number {number}" for number in range(1_000_000)]}
    with (
        serve(model, "--cache-tokens", "64", "--drain-timeout", "0.1") as server,
        half_sent(server.http, "POST", "/generate", 10) as small,
        half_sent(server.http, "POST", "/generate", 100_000) as large,
        ThreadPoolExecutor(1) as pool,
    ):
        sent = threading.Event()

        def body():
            yield json.dumps(upload).encode()
            sent.set()

        headers = {"Content-Type": "application/json"}
        uploading = pool.submit(server.http.put, "/catalogs/a", content=body(), headers=headers)
        assert sent.wait(180)
        server.process.send_signal(signal.SIGTERM)
        for status, error in small(), large():
            assert (status, error["code"]) == (503, "unavailable")
        assert uploading.result().json()["error"]["code"] == "unavailable"
        assert server.process.wait(180) == 0


def test_an_idle_connection_keeps_nothing_of_its_last_request(start, monkeypatch):
    made, prepare = weakref.WeakSet(), Intake.prepare

    def noting(*args):
        made.update(requests := prepare(*args))
        return requests

    monkeypatch.setattr(Intake, "prepare", noting)
    _, http = start()
    assert http.post("/v1/completions", json=SHORT | {"prompt": ["a"] * 20}).status_code == 200
    wait_for(lambda: gc.collect() >= 0 and len(made) <= 1)  # The engine's thread may hold one.


def test_large_answer_takes_less_memory_than_its_own_size(start):
    _, http = start(cache_tokens=8192)
    body = {"prompt": "a", "beam_width": 40, "max_tokens": 20, "ignore_eos": True, "logprobs": 100}
    whole = http.post("/generate", json=body).json()
    assert {len(t["top"]) for output in whole["outputs"] for t in output["logprobs"]} == {100}
    tracemalloc.start()
    try:
        with http.stream("POST", "/generate", json=body) as response:
            size = sum(map(len, response.iter_raw()))
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()
    with http.stream("POST", "/generate", json=body | {"stream": True}) as response:
        streamed = list(events(response))[-2]
    assert [o["token_ids"] for o in streamed["outputs"]] == [
        o["token_ids"] for o in whole["outputs"]
    ]


def test_docs_page_loads_nothing_from_elsewhere(start):
    _, http = start(load=False, api_key="key")
    page = http.get("/docs").text
    links = [part.split('"')[0] for key in ('src="', 'href="') for part in page.split(key)[1:]]
    assert len(links) == 3
    assert all(link.startswith("/") and http.get(link).status_code == 200 for link in links)


@pytest.mark.skipif(sys.platform != "linux", reason="Nobody can make a folder in /proc.")
def test_install_with_nowhere_to_cache_kernels_runs_and_names_the_variable(tmp_path):
    (tmp_path / "__pycache__").touch()  # Even root cannot write into a file.
    script = "from hornbeam.engine.jit.decorators import compiled\nprint(compiled(lambda: 6 * 7)())"
    (tmp_path / "script.py").write_text(script)
    env = os.environ | {"HOME": "/proc/none", "XDG_CACHE_HOME": "/proc/none", "NUMBA_CACHE_DIR": ""}
    command = [sys.executable, tmp_path / "script.py"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.stdout, "NUMBA_CACHE_DIR" in done.stderr) == ("42\n", True)
