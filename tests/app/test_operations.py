import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.app.commands import hornbeam
from tests.server import events, serve, wait_for

SHORT = {"prompt": "a", "max_tokens": 2}
LONG = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "logits_processors": ["slow"]}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture
def later():
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "prompt"), [("/generate", "a"), ("/v1/completions", ["a", "b"])])
def test_work_stops_when_the_client_hangs_up(server, path, prompt, stream):
    body = json.dumps(LONG | {"prompt": prompt, "stream": stream})
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    passes = server.metric("hornbeam_forward_passes_total")
    url = server.http.base_url
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_for(lambda: server.metric("hornbeam_requests_running"))
    wait_for(lambda: not server.metric("hornbeam_requests_running"))
    assert server.metric("hornbeam_forward_passes_total") - passes < LONG["max_tokens"]
    assert server.metric("hornbeam_cache_tokens_used") == 0
    assert not [log for log in server.logs() if log["logger"].startswith(("asyncio", "uvicorn"))]


def test_request_is_logged_by_id_without_its_prompt(server):
    body = {"prompt": "a secret", "a secret field": 1}
    response = server.http.post("/generate", json=body, headers={"X-Request-ID": "mine-1"})
    assert response.headers["x-request-id"] == "mine-1"
    [log] = wait_for(lambda: [log for log in server.logs() if log.get("request_id") == "mine-1"])
    assert (log["path"], log["status"], log["code"]) == ("/generate", 400, "invalid_request")
    assert "secret" not in server.log_file.read_text()
    replaced = server.http.get("/health", headers={"X-Request-ID": "<script>"})
    assert replaced.headers["x-request-id"].isalnum()


def test_every_log_line_is_json(server):
    server.http.post("/generate", json=SHORT | {"logits_processors": ["fail_at"]})
    assert all(json.loads(line)["level"] for line in server.log_file.read_text().splitlines())


def test_metrics_count_requests_and_errors(server, generate):
    def read():
        return (
            server.metric("hornbeam_beam_width_sum"),
            server.metric("hornbeam_request_seconds_count"),
            server.metric("hornbeam_batch_rows_sum"),
            server.metric("hornbeam_errors_total", code="plugin_error"),
        )

    before = read()
    generate(prompt="a", beam_width=3, max_tokens=2, ignore_eos=True)
    assert [new - old for new, old in zip(read(), before, strict=True)] == [3, 1, 1 + 3, 0]
    server.http.post("/generate", json=SHORT | {"logits_processors": ["fail_at"]})
    assert read()[3] == before[3] + 1


def test_api_key_closes_all_but_probes_and_static_pages(start):
    _, http = start(api_key="key")
    for path, operations in http.get("/openapi.json").json()["paths"].items():
        for method in operations:
            expected = 200 if path in ("/health", "/ready") else 401
            assert http.request(method, path, headers=bearer("kez")).status_code == expected
    assert http.get("/a-route-of-the-future").status_code == 401
    for path in ("/", "/docs", "/static/index.html"):
        assert http.get(path).headers["content-type"].startswith("text/html")
    assert http.post("/generate", json=SHORT, headers=bearer("key")).status_code == 200


@pytest.mark.parametrize(
    ("settings", "key", "status"),
    [
        ({"api_key": "key"}, "key", 200),
        ({"api_key": "key", "admin_key": "admin"}, "key", 403),
        ({"api_key": "key", "admin_key": "admin"}, "admin", 200),
        ({"api_key": "key", "host": "0.0.0.0"}, "key", 403),
        ({"admin_key": "admin", "host": "0.0.0.0"}, "admin", 200),
    ],
)
def test_who_may_change_catalogs(start, settings, key, status):
    _, http = start(**settings)  # It listens on loopback whatever `host` says.
    http.headers.update(bearer(key))
    assert http.put("/catalogs/a", json={"entries": ["a"]}).status_code == status
    assert http.delete("/catalogs/a").status_code == status
    assert http.get("/catalogs").status_code == 200


def test_requests_share_cached_prompts_only_with_those_of_their_key(start):
    _, http = start(api_key=["ann", "bob"], admin_key="admin")
    asked = {"prompt": list(range(100, 140)), "cache_salt": "same"}

    def cached(key, path, **fields):
        usage = http.post(path, json=asked | fields, headers=bearer(key)).json()["usage"]
        return usage.get("prompt_tokens_details", usage)["cached_tokens"]

    assert cached("ann", "/generate", max_tokens=1) == 0
    assert cached("bob", "/rank", candidates=["a"]) == 0
    assert cached("admin", "/v1/completions", max_tokens=1) == 0
    assert [cached(key, "/rank", candidates=["a"]) for key in ("ann", "bob", "admin")] == [39] * 3


@pytest.mark.parametrize("flags", [[], ["--admin-key", "admin"]])
def test_a_public_address_without_a_key_stops_start_up(model, flags):
    done = hornbeam("serve", model, "--host", "0.0.0.0", *flags)
    assert done.status == 1
    assert "HORNBEAM_API_KEY" in done.err
    assert "--allow-anonymous" in done.err


@pytest.mark.parametrize("host", ["localhost:8000", "127.0.0.2", "[::1]:80", "App.Localhost."])
def test_a_keyless_server_answers_under_a_local_host(http, host):
    assert http.get("/catalogs", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "shop.test"},
        {"Host": "localhost.shop.test:8000"},
        {"Host": "10.0.0.7"},
        {"X-Forwarded-Host": "shop.test"},
    ],
)
def test_a_keyless_server_refuses_a_foreign_host(http, headers):
    refused = http.post("/generate", json=SHORT, headers=headers)
    assert (refused.status_code, "--allow-anonymous" in refused.text) == (403, True)
    assert http.delete("/catalogs/cities", headers=headers).status_code == 403
    assert http.get("/ready", headers=headers).status_code == 200


@pytest.mark.parametrize("settings", [{"allow_anonymous": True}, {"api_key": "key"}])
def test_a_foreign_host_that_is_let_in_changes_no_catalog_without_the_admin_key(start, settings):
    _, http = start(**settings)
    http.headers.update(bearer("key") | {"Host": "shop.test"})
    assert http.post("/generate", json=SHORT).status_code == 200
    assert http.put("/catalogs/a", json={"entries": ["a"]}).status_code == 403


def test_only_listed_origins_get_cross_origin_access(start, http):
    page = {"Origin": "https://page.test"}
    assert "access-control-allow-origin" not in http.get("/health", headers=page).headers
    _, listed = start(load=False, allow_origin=["https://page.test"])
    assert (
        listed.get("/ready", headers=page).headers["access-control-allow-origin"] == page["Origin"]
    )


def test_health_answers_while_the_model_loads(start):
    service, http = start(load=False)
    assert http.get("/health").status_code == http.head("/health").status_code == 200
    assert http.get("/ready").status_code == http.post("/generate", json=SHORT).status_code == 503
    service.load()
    assert http.get("/ready").status_code == http.post("/generate", json=SHORT).status_code == 200


def test_full_queue_gets_429_and_health_answers_during_a_step(start, gate, later):
    service, http = start(max_queue=1)
    held = later(http.post, "/generate", json=SHORT | {"logits_processors": [gate.processor]})
    gate.wait_until_held()
    waiting = later(http.post, "/generate", json=SHORT)
    wait_for(lambda: service.engine.stats().requests_waiting)
    refused = http.post("/generate", json=SHORT)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert http.get("/health").status_code == 200
    gate.open()
    assert held.result().status_code == waiting.result().status_code == 200


def test_timeout_gets_504_and_frees_the_work(start):
    service, http = start(request_timeout=0.3)
    assert http.post("/generate", json=LONG).status_code == 504
    with http.stream("POST", "/generate", json=LONG | {"stream": True}) as response:
        assert list(events(response))[-1]["error"]["code"] == "timeout"
    wait_for(lambda: not service.engine.stats().requests_running)
    assert service.engine.stats().forward_passes < LONG["max_tokens"]


def test_hung_step_fails_its_requests_and_health(start, gate):
    _, http = start(step_timeout=0.1)
    response = http.post("/generate", json=SHORT | {"logits_processors": [gate.processor]})
    assert (response.status_code, "hangs" in response.text) == (503, True)
    assert http.get("/health").status_code == http.get("/ready").status_code == 503


def test_dead_engine_fails_its_requests_and_health(start):
    service, http = start()
    service.engine.on_step = lambda rows: rows / 0
    response = http.post("/generate", json=SHORT)
    assert (response.status_code, "died" in response.text) == (503, True)
    assert http.get("/health").status_code == http.get("/ready").status_code == 503


@pytest.mark.slow
def test_sigterm_drains_and_a_second_one_ends_the_rest(model, plugin_flags, gate, later):
    def read_stream(body):
        with server.http.stream("POST", "/generate", json=body | {"stream": True}) as response:
            return list(events(response))

    endless = LONG | {"max_tokens": 500, "logits_processors": ["slow"] * 10}
    with serve(model, "--cache-tokens", "1024", "--drain-timeout", "180", *plugin_flags) as server:
        held = later(read_stream, SHORT | {"logits_processors": [gate.processor]})
        gate.wait_until_held()
        streamed = later(read_stream, endless)
        whole = later(server.http.post, "/generate", json=endless)
        wait_for(lambda: server.metric("hornbeam_requests_waiting") == 2)

        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: server.http.get("/ready").status_code == 503)
        assert server.http.post("/generate", json=SHORT).status_code == 503
        assert server.http.get("/health").status_code == 200
        gate.open()
        assert held.result()[-1] == "[DONE]"

        server.process.send_signal(signal.SIGTERM)
        assert streamed.result()[-1]["error"]["code"] == "unavailable"
        assert whole.result().status_code == 503
        assert server.process.wait(180) == 0
