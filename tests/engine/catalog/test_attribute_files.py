"""Files as the source of a catalog, a patch or attributes."""

import json

import pandas as pd
import pytest

from hornbeam.engine.catalog.storage.sources import CatalogSource
from hornbeam.engine.catalog.store import Catalogs
from hornbeam.engine.errors import HornbeamError, LoadError
from hornbeam.engine.tokenizer.vocabulary import Vocabulary
from tests.engine.catalog.model import open_release

ENTRIES = [
    {"id": 1, "token_ids": [1], "attributes": {"price": 1, "brand": "a"}},
    {"id": "2", "token_ids": [2], "attributes": {"price": 2}},
    {"id": "2", "token_ids": [3]},
    {"id": 3, "token_ids": [4], "attributes": {"price": 3}},
]
ROWS = [
    {"id": 2, "title": "Kim", "price": 9.5, "text": "new"},
    {"id": 8, "title": "Gone", "price": 4, "text": "old"},
    {"id": 1, "title": "Emma", "price": None, "text": None},
]
KIM = {"price": 9.5, "title": "Kim", "text": "new"}


@pytest.fixture
def catalogs():
    catalogs = Catalogs(Vocabulary(None, 9, False), 1 << 20)
    catalogs.put("a", ENTRIES)
    return catalogs


@pytest.fixture
def join(file):
    def join(path):
        source = CatalogSource("a", file("entries.json", json.dumps(ENTRIES)), path)
        return open_release([source])

    return join


@pytest.fixture
def file(tmp_path):
    def file(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return file


def attributes(catalogs):
    return [entry.get("attributes") for entry in catalogs.entries("a").entries]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,title,price,text\n2,Kim,9.5,new\n8,Gone,4,old\n1,Emma,,\n"),
        (
            "a.csv",
            "\ufeffStock\r\n\r\nTitle;Item;Price;Text\r\nKim;2.0;9,50;new\r\nGone;8.0;4;old\r\nEmma;1.0;N/A;\r\n",
        ),
        ("a.parquet", pd.DataFrame(ROWS).rename(columns={"id": "pid"}).to_parquet()),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS))),
        (
            "item.json",
            '{"2": {"title": "Kim", "price": 9.5, "text": "new", "rank": {"Books": 3}},'
            ' "8": {"title": "Gone", "price": NaN},'
            ' "1": {"title": "Emma", "price": "", "text": ""}}',
        ),
    ],
)
def test_attributes_are_joined_by_id(join, file, name, content, caplog):
    catalogs = join(path := file(name, content))
    assert f"1 rows of {path} have unknown ids and were passed over, such as '8'" in caplog.text
    assert attributes(catalogs) == [{"brand": "a", "title": "Emma"}, KIM, KIM, {"price": 3}]
    assert catalogs.describe("a").version == 1


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "id,n\n1,2\n2,3\n1,4\n", "line 4: it has the id '1', as line 2 does"),
        ("a.csv", "id,n\n1,2\n,3\n", "line 3: it has no id"),
        ("a.csv", "name,n\na,2\n", "it needs id"),
        ("a.csv", "id,n\nB1,2\n", "no row has an id .* 'B1', and the catalog's is 1"),
        ("a.csv", "id,price\n1,cheap\n", "a string as its attribute 'price'"),
        ("a.csv", "id,n\n1,\n", "no attribute"),
        ("a.json", '{"1": [5]}', "key '1': it is no object"),
        ("a.jsonl", '{"id": 1, "n": 1}\n{"n": 2}', "line 2: it has no id"),
    ],
)
def test_a_bad_file_of_attributes_is_refused_with_its_cause(join, file, name, content, words):
    with pytest.raises(LoadError, match=words):
        join(file(name, content))


def test_put_takes_a_path(catalogs, file):
    catalogs.put("a", str(file("a.json", '{"5": [1, 2]}')))
    assert catalogs.entries("a").entries == [{"id": "5", "token_ids": [1, 2]}]
    with pytest.raises(HornbeamError, match=r"a.csv, line 3: the entry holds 99"):
        catalogs.put("a", file("a.csv", "token_ids\n1\n99\n"))


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.csv", "Item ID,Title\n3,Kim\n8,Gone\n", "line 3"),
        ("a.csv", "sku,Title\n3,Kim\n8,Gone\n", "line 3"),
        ("a.json", '{"3": {"title": "Kim"}, "8": {"title": "Gone"}}', "key '8'"),
        ("a.jsonl", '{"item_id": 3, "title": "Kim"}\n{"item_id": 8, "title": "Gone"}', "line 2"),
    ],
)
def test_a_patch_passes_over_unknown_ids_only_on_request(catalogs, file, name, content, place):
    with pytest.raises(HornbeamError, match=f"{name}, {place}: .* or send skip_unknown"):
        catalogs.patch("a", upsert=file(name, content))
    info = catalogs.patch("a", upsert=file(name, content), skip_unknown=True)
    assert (info.version, info.entries, info.skipped, info.skipped_sample) == (2, 4, 1, ["8"])
    assert attributes(catalogs)[-1] == {"price": 3, "title": "Kim"}
