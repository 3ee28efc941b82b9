import json
import re

import numpy as np
import pytest

from hornbeam.app.catalog_files import CatalogFile
from hornbeam.engine.errors import LoadError

CITIES = [{"id": "007", "text": "Paris, Texas"}, {"id": "8", "text": "Zürich"}]


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(CatalogFile(tmp_path / name))

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n007,"Paris, Texas"\n8,Zürich\n'),
        ("A.CSV", '\ufeffID, Text\r\n\r\n007, "Paris, Texas"\r\n,\r\n8,Zürich '),
        ("a.csv", "Our cities;;\n\ntext;note;id\nParis, Texas;;007\nZürich;;8\n"),
        ("a.csv", "id\ttext\r007\tParis, Texas\r8\tZürich\r"),
        ("a.csv", 'Cities, text\nid,text\n007,"Paris, Texas"\n8,Zürich\n'),
        ("a.csv", "Text, cities\n\nid;text\n007;Paris, Texas\n8;Zürich\n"),
        ("a.csv", '\ufeffid,text\n007,"Paris, Texas"\n\ufeffid,text\n8,Zürich\n'),
        ("a.csv", 'id,text,size\n007,"Paris, Texas",\nText;ID\nZürich;8\n'),
        ("a.csv", 'id,text,tokens\n007,"Paris, Texas",3\n8,Zürich,2\n'),
        ("a.tsv", 'Cities, text\nid\ttext\n007\tParis, Texas\n8\t"Zürich"\n'),
        ("a.json", json.dumps(CITIES, indent=1)),
        ("a.json", json.dumps({"entries": CITIES})),
        ("a.json", '\ufeff{"007": "Paris, Texas",\r\n "8": {"text": "Zürich"}}'),
        ("a.jsonl", "".join(f"\ufeff{json.dumps(city)}\n" for city in CITIES)),
        ("a.jsonl", '\ufeff{"id":"007","text":"Paris, Texas"}\r\n\r\n{"id":"8","text":"Zürich"}'),
    ],
)
def test_files_as_people_save_them(read, name, content):
    assert read(name, content) == CITIES


BOOKS = [
    {"id": "1", "text": "Emma", "attributes": {"price": 9.5, "in_stock": True, "tags": ["a", "b"]}},
    {"id": "2", "text": "Kim", "attributes": {"price": 12, "in_stock": False, "zip": "01234"}},
]
FLAT = [{"id": book["id"], "text": book["text"], **book["attributes"]} for book in BOOKS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.csv",
            'id,text,price,in_stock,tags,zip\n1,Emma,9.5,true,"[""a"", ""b""]"\n'
            "2,Kim,12,false,,01234",
        ),
        (
            "a.csv",
            "Books\nID;Text;Price;In stock;Tags;ZIP;\n1;Emma;9.50;TRUE;['a' 'b'];;\n"
            "2;Kim;12;False;;01234;",
        ),
        ("a.json", json.dumps(BOOKS)),
        ("a.json", json.dumps(FLAT)),
        ("a.json", json.dumps({book["id"]: book for book in FLAT})),
        ("a.jsonl", "\n".join(map(json.dumps, [BOOKS[0], FLAT[1]]))),
    ],
)
def test_further_columns_and_keys_are_attributes(read, name, content):
    assert read(name, content) == BOOKS


@pytest.mark.parametrize(
    "odd", ["n/a", "true", "007", "1,5", "1e999", "12345678901234567890", "[x]"]
)
def test_a_column_of_mixed_types_is_text(read, odd, caplog):
    entries = read("a.tsv", f"id\ttext\tsize\n1\ta\t1.50\n2\tb\t{odd}\n")
    assert [entry["attributes"]["size"] for entry in entries] == ["1.50", odd]
    assert "line 3: the column 'size' is read as text" in caplog.text


@pytest.mark.parametrize("cell", ["9,50", "$9.50", "1 200", "15%"])
def test_formatted_numbers_stay_text_and_the_log_says_so(read, cell, caplog):
    assert read("a.csv", f"id;text;price\n1;a;{cell}\n")[0]["attributes"] == {"price": cell}
    assert f"line 2: the column 'price' is read as text; for numbers, write '{cell}'" in caplog.text


def test_a_table_still_loads_if_its_columns_are_past_the_limits(read, caplog):
    names = ["$ref", "twice", "twice", "essay", *(f"c{n}" for n in range(200))]
    cells = ["x", "first", "second", "é" * 20_000, *"1" * 200]
    [entry] = read("a.csv", f"id,text,{','.join(names)}\n1,a,{','.join(cells)}\n")
    assert entry["attributes"] == {"twice": "first"} | {f"c{n}": 1 for n in range(126)}
    assert all(f"'{name}'" in caplog.text for name in ("$ref", "twice", "essay", "c199"))


def test_entries_without_ids(read):
    assert read("a.txt", "\ufeffNew York \r\n\r\n北京\r\n") == ["New York", "北京"]
    assert read("a.csv", 'Token IDs\n5 6\n"[7, 8]"\n') == [[5, 6], [7, 8]]
    assert read("a.txt", "\ufeffParis\n\ufeffLyon\n") == ["Paris", "Lyon"]
    assert read("a.csv", "Tokens\nof today\ntext\nParis\n") == ["Paris"]
    assert read("a.tsv", "text\nParis, Texas\n") == ["Paris, Texas"]


def test_a_published_index_gives_ids_and_tokens(read):
    entries = [{"id": "0", "tokens": ["<a_1>", "<b_2>"]}, {"id": "1", "token_ids": [5, 6]}]
    assert read("index.json", '{"0": ["<a_1>", "<b_2>"], "1": [5, 6]}') == entries


@pytest.mark.parametrize("cell", ["5 17 3", "5, 17, 3", "[5,17,3]", "[ 5 17  3]", "[ 5 17\n  3]"])
def test_token_ids_in_a_cell(read, cell):
    assert read("a.csv", f'token_ids\n"{cell}"\n') == [[5, 17, 3]]


NAMES = ["<a_1>", "<b_2>"]
WORDS = ["[CLS]", "'s", "▁café", ","]


@pytest.mark.parametrize(
    ("names", "write"),
    [
        *((n, w) for n in (NAMES, WORDS) for w in (" ".join, json.dumps, str, np.array)),
        (NAMES, "".join),
        (NAMES, ", ".join),
    ],
)
def test_token_names_in_a_cell(read, names, write):
    assert read("a.tsv", f"id\ttokens\n7\t{write(names)}\n") == [{"id": "7", "tokens": names}]


def test_an_entry_may_be_the_name_of_a_column(read, caplog):
    labels = [{"id": "1", "text": "text"}, {"id": "2", "text": "tokens"}]
    assert read("a.csv", "id,text\n1,text\n2,tokens\n") == labels
    assert not caplog.text
    assert read("a.csv", "Text\nimage\ntext\n") == ["image", "text"]
    assert "line 3: this row may be a header" in caplog.text


def test_the_log_names_columns_that_were_not_read_as_ids(read, caplog):
    [paris] = read("a.csv", "Cities, text\nitem_id,text\n7,Paris\n")
    assert paris == {"text": "Paris", "attributes": {"item_id": 7}}
    [message] = caplog.messages
    assert re.search(r"a\.csv, line 2: .*Not read as ids: 'item_id'$", message)


@pytest.mark.parametrize("dtype", ["int64", "uint8", ">i4"])
@pytest.mark.parametrize("order", "CF")
def test_an_array_has_an_entry_in_each_row(tmp_path, dtype, order):
    rows = [[5, 17, 3], [6, 17, 4]]
    np.save(tmp_path / "a.npy", np.array(rows, dtype, order=order))
    assert list(CatalogFile(tmp_path / "a.npy")) == rows


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.array([5, 6]), r"shape \(2,\)"),
        (np.array([[0.5, 6]]), "float64"),
        (np.array([[5], [6, 7]], object), "Python objects"),
    ],
)
def test_an_array_of_anything_else_is_refused(tmp_path, array, words):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(LoadError, match=words):
        list(CatalogFile(tmp_path / "a.npy"))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "Title\nid,text\n1,Paris, Texas\n", "line 3: more cells"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,"c\n3,d\n', "line 4"),
        ("a.csv", "id,text\n,Paris\n", "line 2: the id is empty"),
        ("a.csv", 'token_ids\n"1,234"\n', "line 2: write token_ids"),
        ("a.csv", "id,name\n1,Paris\n", "no header"),
        ("a.jsonl", '"a"\n\n{"text": \n', "line 3: Not valid JSON"),
        ("a.jsonl", '[\n"a"\n]', "line 1: .*one whole value on each line"),
        ("a.txt", "Zürich".encode("cp1252"), "UTF-8"),
        ("a.txt", "Paris".encode("utf-16-le"), "UTF-8"),
        ("a.csv", "text\nParis\n\ufefftext\nLyon\n", "line 3: the header is repeated"),
        ("a.csv", "text\nParis\ufefftext\nLyon\n", "line 2: another file's header"),
        ("a.csv", "Text\nof cities\nid,text\n1,Paris\n", "line 3: this is a second header"),
        ("a.csv", "token_ids\n[ 5 17 ... 3]\n", "line 2: write token_ids"),
        ("a.tsv", "tokens\n['<a_1>' ... '<b_2>']\n", "line 2: write tokens"),
        ("a.tsv", 'text\n"Heroes" live\n', "line 2: .*in quotes"),
        ("a.json", '{"0": "a", "1": 7}', "key '1': 7 is no entry"),
        ("a.json", '{"0": "a", "0": "b"}', "key '0': it is given more than once"),
        ("a.json", '{"0": {"id": 1, "text": "a"}}', "key '0': .*another id"),
        ("a.json", '{"id": "Q90", "text": "Paris"}', "a list of entries, or a mapping"),
        ("a.json", '{"entries": ["a"], "prefixes": [""]}', "key 'prefixes'"),
        ("a.json", '["a",\n"b"\n"c"]', "line 3"),
        ("a.json", '"a"\n"b"\n', "name the file .jsonl"),
        ("a.npy", "5 17 3\n6 17 4\n", "np.save"),
        ("a.npy", "", "np.save"),
        ("a.parquet", "id,text\n1,a\n", "as Parquet"),
        ("a.jsonl", '{"text": "a", "n": 1, "attributes": {"n": 2}}', "line 1: 'n' stands both"),
        ("a.xlsx", "", ".tsv, .parquet or .npy"),
    ],
)
def test_bad_file_is_refused_with_its_cause(read, name, content, words):
    with pytest.raises(LoadError, match=words):
        read(name, content)
