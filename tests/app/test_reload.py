"""A new release in a running server. Expected scores come from transformers."""

import gc
import json
import shutil
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hornbeam.app import loading
from hornbeam.engine.catalog.storage.sources import CatalogSource
from hornbeam.engine.errors import LoadError
from tests.app.commands import hornbeam
from tests.releases import PROMPT, codes, logprobs, point, save_release
from tests.server import events, serve, wait_for

RANKING = {"prompt": PROMPT, "catalog": "items", "n": 3}


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return [save_release(tmp_path_factory.mktemp("release"), number) for number in range(2)]


@pytest.fixture(scope="module")
def truths(releases):
    """For each release, its items with their log-probabilities, best first."""

    def truth(number):
        scores = logprobs(releases[number], number)
        pairs = sorted(((scores[a][b], id) for id, (a, b) in codes(number).items()), reverse=True)
        return [(id, pytest.approx(score, abs=1e-4)) for score, id in pairs]

    return [truth(0), truth(1)]


@pytest.fixture
def link(releases, tmp_path):
    point(tmp_path / "current", releases[0])
    return tmp_path / "current"


@pytest.fixture
def flags(link, tmp_path):
    catalog, folder = [f"items={link}/ids.json"], str(tmp_path / "kept")
    return {"model": f"{link}/model", "catalog": catalog, "catalog_dir": folder}


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def rank(http, **fields):
    answer = ok(http.post("/rank", json=RANKING | fields))
    return answer["model_version"], [(it["entry"], it["logprob"]) for it in answer["results"]]


def mark(http, id):
    patch = {"upsert": [{"id": id, "attributes": {"marked": True}}]}
    return ok(http.patch("/catalogs/items", json=patch))


def test_a_reload_swaps_model_and_ids_and_keeps_the_attributes(
    start, flags, link, releases, truths
):
    service, http = start(**flags)
    first, found = rank(http)
    assert found == truths[0][:3]
    mark(http, truths[1][5][0])
    passes = service.releases.stats().forward_passes
    point(link, releases[1])
    assert rank(http)[0] == first

    answer = ok(http.post("/reload"))
    assert (second := answer["model_version"]) != first
    assert [(it["name"], it["version"]) for it in answer["catalogs"]] == [("items", 3)]
    assert rank(http) == (second, truths[1][:3])
    assert rank(http, filter={"marked": True}) == (second, [truths[1][5]])
    assert ok(http.post("/generate", json={"prompt": PROMPT}))["model_version"] == second
    assert service.releases.stats().forward_passes > passes + service.engine.stats().forward_passes
    assert f'hornbeam_release_info{{model_version="{second}"}} 1' in http.get("/metrics").text

    service.close()
    assert rank(start(**flags)[1], filter={"marked": True}) == (second, [truths[1][5]])


def test_the_version_depends_on_what_the_files_hold_and_not_on_their_place(
    start, releases, tmp_path
):
    def version(release):
        service, _ = start(model=f"{release}/model", catalog=[f"items={release}/ids.json"])
        return service.release.version

    copy = shutil.copytree(releases[0], tmp_path / "copy", copy_function=shutil.copy)
    (copy / "model/README.md").write_text("Notes")
    versions = [version(releases[0]), version(copy)]
    for file in "ids.json", "model/model.safetensors":
        shutil.copy(releases[1] / file, copy / file)
        versions.append(version(copy))
    assert versions[0] == versions[1] and len(set(versions)) == 3


def test_running_requests_end_on_the_old_release_which_is_then_freed(
    start, flags, link, releases, gate
):
    service, http = start(**flags)
    old, vocabulary = service.release.version, weakref.ref(service.engine.vocabulary)
    regex = {"name": "regex", "args": {"pattern": "[a-f]{3}"}}
    body = {"prompt": PROMPT, "beam_width": 2, "logits_processors": [regex]}
    before = [output["text"] for output in ok(http.post("/generate", json=body))["outputs"]]

    def stream():
        held = body | {"stream": True, "logits_processors": [regex, gate.processor]}
        with http.stream("POST", "/generate", json=held) as response:
            return list(events(response))[-2]

    with ThreadPoolExecutor() as pool:
        running = pool.submit(stream)
        gate.wait_until_held()
        point(link, releases[1])
        new = ok(http.post("/reload"))["model_version"]
        assert rank(http)[0] == new != old
        gate.open()
        answer = running.result()
    assert (answer["model_version"], [it["text"] for it in answer["outputs"]]) == (old, before)
    wait_for(lambda: (gc.collect(), vocabulary() is None)[1], seconds=20)


def test_under_load_no_request_fails_no_pair_is_mixed_and_no_patch_is_lost(
    start, flags, link, releases, truths
):
    service, http = start(**flags)
    expected, answers, is_over = {service.release.version: truths[0][:3]}, [], threading.Event()

    def ask():
        while not is_over.is_set():
            answers.append(rank(http))

    def patch():
        count = 0
        while not is_over.is_set():
            upsert = [{"id": f"item{count % 24}", "attributes": {"last": count}}]
            ok(http.patch("/catalogs/items", json={"upsert": upsert}))
            entries = ok(http.get("/catalogs/items/entries"))["entries"]
            lasts = {it["attributes"]["last"] for it in entries if "attributes" in it}
            assert lasts == set(range(max(0, count - 23), count + 1))
            count += 1

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(work) for work in (ask, ask, patch)]
        try:
            for number in 1, 0, 1:
                point(link, releases[number])
                expected[ok(http.post("/reload"))["model_version"]] = truths[number][:3]
        finally:
            is_over.set()
        for client in clients:
            client.result()
    assert all(found == expected[version] for version, found in answers)
    assert {version for version, _ in answers} == set(expected) and len(expected) == 2


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("model/model.safetensors", "cut off", "Cannot load the model"),
        ("ids.json", '{"a": [1], "b": [9999]}', "ids.json, key 'b'"),
        ("ids.json", None, "no such file"),
    ],
)
def test_a_broken_release_leaves_the_old_one_serving(
    start, flags, link, releases, truths, tmp_path, file, content, words
):
    service, http = start(**flags)
    mark(http, "item1")
    point(link, broken := shutil.copytree(releases[1], tmp_path / "broken"))
    (broken / file).write_text(content) if content else (broken / file).unlink()
    refusal, version = http.post("/reload"), service.release.version
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (409, "reload_failed")
    assert words in refusal.text and f"{version} still serves" in refusal.text
    assert rank(http) == (version, truths[0][:3])
    assert mark(http, "item2")["version"] == 3
    assert "hornbeam_failed_reloads_total 1" in http.get("/metrics").text


def test_a_release_that_would_not_fit_is_not_loaded(start, flags, monkeypatch):
    _, http = start(**flags)
    monkeypatch.setattr(loading, "free_memory", lambda: 1 << 20)
    monkeypatch.setattr(loading, "import_engine", lambda: pytest.fail)
    assert "MiB of memory, and 1 are free" in http.post("/reload").text


def test_a_link_that_moves_during_a_load_stops_it(start, flags, link, releases, monkeypatch):
    read = CatalogSource.read

    def moving_first(*arguments):
        point(link, releases[1])
        return read(*arguments)

    monkeypatch.setattr(CatalogSource, "read", moving_first)
    with pytest.raises(LoadError, match="changed while it was read"):
        start(**flags)


def test_a_link_that_leads_nowhere_is_named_as_the_cause(tmp_path):
    (link := tmp_path / "current").symlink_to("tuesday")
    assert (
        "link to tuesday, which does not exist"
        in hornbeam("rank", link, "a", "--candidates", "b").err
    )


@pytest.mark.parametrize("options", [{}, {"enable_model_kernels": False}])
def test_files_that_are_overwritten_in_place_change_nothing_before_the_reload(
    start, releases, truths, tmp_path, options
):
    own = shutil.copytree(releases[0], tmp_path / "own")
    _, http = start(model=f"{own}/model", catalog=[f"items={own}/ids.json"], **options)
    for file in "ids.json", "model/model.safetensors":
        with (own / file).open("r+b") as old:
            old.write((releases[1] / file).read_bytes())
            old.truncate()
    assert rank(http)[1] == truths[0][:3]
    ok(http.post("/reload"))
    assert rank(http)[1] == truths[1][:3]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_default_dtype_that_loading_sets_does_not_reach_the_old_release(
    start, flags, truths, dtype
):
    _, http = start(**flags)
    body = {"prompt": PROMPT, "n": 3, "temperature": 1, "top_p": 0.9, "seed": 1, "logprobs": 1}
    before = ok(http.post("/generate", json=body | {"max_tokens": 3}))["outputs"]
    torch.set_default_dtype(dtype)  # as transformers does, for all threads
    try:
        assert rank(http)[1] == truths[0][:3]
        assert ok(http.post("/generate", json=body | {"max_tokens": 3}))["outputs"] == before
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_reload_takes_the_admin_key_and_no_body(start):
    _, keyed = start(api_key="key", admin_key="admin")
    assert keyed.post("/reload", headers={"Authorization": "Bearer key"}).status_code == 403
    keyed.headers["Authorization"] = "Bearer admin"
    assert keyed.post("/reload", json={"model": "other"}).status_code == 400
    ok(keyed.post("/reload"))
    _, keyless = start(load=False)
    assert keyless.post("/reload", headers={"Origin": "https://page.test"}).status_code == 403
    assert keyless.post("/reload").status_code == 503


@pytest.mark.slow
def test_sighup_reloads_and_a_lost_engine_ends_the_process(
    link, releases, truths, plugin_flags, gate
):
    flags = ["--catalog", f"items={link}/ids.json", "--cache-tokens", "512", "--step-timeout", "3"]
    with serve(f"{link}/model", *flags, *plugin_flags) as server:
        old, _ = rank(server.http)
        point(link, link.with_name("nowhere"))
        server.process.send_signal(signal.SIGHUP)
        server.wait_for(lambda: f"{old} still serves" in json.dumps(server.logs()))
        point(link, releases[1])
        server.process.send_signal(signal.SIGHUP)
        server.wait_for(lambda: rank(server.http)[0] != old)
        assert rank(server.http)[1] == truths[1][:3]

        hanging = {"prompt": PROMPT, "logits_processors": [gate.processor]}
        assert server.http.post("/generate", json=hanging).status_code == 503
        assert server.process.wait(60) == 1
