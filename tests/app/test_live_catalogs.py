"""Attributes, filters, boosts, patches and storage, over HTTP."""

import errno

import pandas as pd
import pytest

from hornbeam.engine.errors import LoadError
from tests.server import events, wait_for

BOOKS = [
    {"id": "a", "text": "Paris", "attributes": {"price": 9.5, "tags": ["old"]}},
    {"id": "b", "text": "New York", "attributes": {"price": 30}},
    {"id": 3, "text": "the thing", "attributes": {"price": 12, "tags": ["new", "old"]}},
]
CHEAP = {"price": {"$lt": 20}}


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def refusal(response):
    error = response.json()["error"]
    return response.status_code, error["code"], error["param"]


def entries(http, **query):
    return ok(http.get("/catalogs/books/entries", params=query))


@pytest.fixture
def books(http):
    yield ok(http.put("/catalogs/books", json={"entries": BOOKS}))["version"]
    ok(http.delete("/catalogs/books"))


def test_every_route_filters_and_names_the_attributes_and_the_version(http, books):
    catalog = {"name": "catalog", "args": {"name": "books", "filter": CHEAP}}
    beams = {"beam_width": 2, "n": 2, "logits_processors": [catalog]}
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    ranked = ok(http.post("/rank", json={"prompt": "It is", "catalog": "books", "filter": CHEAP}))
    generated = ok(http.post("/generate", json=beams | {"prompt": "It is"}))
    with http.stream("POST", "/generate", json=beams | {"prompt": "a", "stream": True}) as stream:
        *_, streamed, _ = events(stream)
    completed = ok(http.post("/v1/completions", json=beams | {"prompt": "It is"}))["choices"]
    chatted = ok(http.post("/v1/chat/completions", json=beams | chat))["choices"]
    for found, carrier in (
        (ranked["results"], ranked),
        (generated["outputs"], generated),
        (streamed["outputs"], streamed),
        (completed, completed[0]),
        (chatted, chatted[0]),
    ):
        expected = {book["id"]: book["attributes"] for book in BOOKS[::2]}
        assert {each["entry"]: each["attributes"] for each in found} == expected
        assert carrier["catalog_version"] == books


def test_a_boost_is_added_to_the_score(http, books):
    boost = [{"attribute": "price", "by": 100}, {"entries": ["a"], "by": -1}]
    body = {"prompt": "It is", "catalog": "books", "boost": boost}
    results = ok(http.post("/rank", json=body))["results"]
    assert [result["entry"] for result in results] == ["b", 3, "a"]
    assert [r["score"] - r["logprob"] for r in results] == pytest.approx([3000, 1200, 949])


def test_a_patch_shows_in_the_pages(http, books):
    upsert = [{"id": "3", "attributes": {"tags": None}}, {"id": "d", "token_ids": [40]}]
    info = ok(http.patch("/catalogs/books", json={"upsert": upsert, "delete": ["a"]}))
    assert (info["version"], info["attributes"]) == (books + 1, {"price": "number"})
    first, third = entries(http, limit=2), BOOKS[2] | {"attributes": {"price": 12}}
    assert first["entries"] == [BOOKS[1], third]
    last = entries(http, cursor=first["next"])
    assert last == {"entries": upsert[1:], "next": None, "version": books + 1}
    assert entries(http, id=[3, "a"])["entries"] == [third]


@pytest.mark.parametrize(
    ("method", "path", "body", "param"),
    [
        ("PATCH", "/catalogs/books", {"upsert": ["Lyon", 7], "delete": ["a"]}, "upsert"),
        (
            "PATCH",
            "/catalogs/books",
            {"upsert": [{"id": 3, "attributes": {"price": ""}}]},
            "upsert",
        ),
        ("PATCH", "/catalogs/books", {"entries": ["Lyon"]}, "entries"),
        ("PATCH", "/catalogs/books", {"delete": "a"}, "delete"),
        ("GET", "/catalogs/books/entries?limit=0", None, "limit"),
        ("GET", "/catalogs/books/entries?limit=ten", None, "limit"),
        ("GET", "/catalogs/books/entries?cursor=x", None, "cursor"),
        ("GET", "/catalogs/books/entries?id=1&search=a", None, "id"),
        ("GET", "/catalogs/books/entries?id=a&limit=1", None, "id"),
        ("GET", "/catalogs/books/entries?offset=1", None, "offset"),
        ("POST", "/rank", {"prompt": "a", "catalog": "books", "filter": {"cost": 1}}, "filter"),
        ("POST", "/rank", {"prompt": "a", "catalog": "books", "filter": "cheap"}, "filter"),
        ("POST", "/rank", {"prompt": "a", "catalog": "books", "boost": [3]}, "boost"),
    ],
)
def test_a_bad_request_names_its_field_and_changes_nothing(http, books, method, path, body, param):
    assert refusal(http.request(method, path, json=body)) == (400, "invalid_request", param)
    assert entries(http) == {"entries": BOOKS, "next": None, "version": books}


def test_a_filter_that_leaves_nothing_gets_422(http, books):
    body = {"prompt": "a", "catalog": "books", "filter": {"price": 0}}
    assert refusal(http.post("/rank", json=body)) == (422, "no_legal_output", "filter")
    catalog = {"name": "catalog", "args": {"name": "books", "filter": {"price": 0}}}
    response = http.post("/generate", json={"prompt": "a", "logits_processors": [catalog]})
    assert response.status_code == 422


def test_a_folder_is_written_by_one_followed_by_others_and_wins_over_a_file(
    start, tmp_path, monkeypatch
):
    table = pd.DataFrame(
        [{"id": str(b["id"]), "text": b["text"], **b["attributes"]} for b in BOOKS]
    )
    table.to_parquet(tmp_path / "books.parquet")
    flags = {"catalog_dir": f"{tmp_path}/kept", "catalog": [f"books={tmp_path}/books.parquet"]}
    service, writer = start(admin_key="admin", **flags)
    _, follower = start(catalog_dir_read_only=True, **flags)
    with pytest.raises(LoadError, match="Another server writes"):
        start(**flags)
    assert entries(writer)["entries"] == [book | {"id": str(book["id"])} for book in BOOKS]

    patch = {"json": {"delete": ["a", "b"]}}
    assert refusal(writer.patch("/catalogs/books", **patch))[:2] == (403, "forbidden")
    assert refusal(follower.patch("/catalogs/books", **patch))[:2] == (403, "read_only")
    patch["headers"] = {"Authorization": "Bearer admin"}

    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk:
        disk.setattr("os.fsync", fail)
        response = writer.patch("/catalogs/books", **patch)
    assert refusal(response)[:2] == (507, "storage_error") and "No space left" in response.text
    assert ok(writer.patch("/catalogs/books", **patch))["version"] == 2
    wait_for(lambda: entries(follower) == entries(writer))

    service.close()
    _, restarted = start(**flags)
    assert [entry["id"] for entry in entries(restarted)["entries"]] == ["3"]
