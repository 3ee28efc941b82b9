import json

import numpy as np
import pandas as pd
import pytest

from hornbeam.engine.catalog.entries.forms import as_objects
from hornbeam.engine.catalog.files.catalog_file import CatalogFile
from hornbeam.engine.errors import InvalidRequest, LoadError

CITIES = [{"id": "007", "text": "Paris, Texas"}, {"id": "8", "text": "Zürich"}]


def entries_of(path):
    """As the engine takes them, in their shortest form."""

    def shortest(entry):
        if isinstance(entry, dict):
            entry = {key: value for key, value in entry.items() if value not in (None, {})}
        return next(iter(entry.values())) if isinstance(entry, dict) and len(entry) == 1 else entry

    file = CatalogFile(path)
    try:
        return list(map(shortest, as_objects(file.entries())))
    except InvalidRequest as error:
        raise file.explain(error) from error


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        if isinstance(content, pd.DataFrame):
            content = content.to_parquet()
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return entries_of(tmp_path / name)

    return read


@pytest.fixture
def column(read):
    """What these cells become, in a file that the separator says is of tabs or of semicolons."""

    def column(cells, separator="\t"):
        rows = [("id", "text", "a"), *((str(n), "x", cell) for n, cell in enumerate(cells))]
        entries = read("a.csv", "\n".join(map(separator.join, rows)))
        return [entry.get("attributes", {}).get("a") for entry in entries]

    return column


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
        ("a.csv", 'id,text,size\n007,"Paris, Texas",\nText,ID\nZürich,8\n'),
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


@pytest.mark.parametrize("gap", ["", "N/A", "n/a", "NaN", "NULL", "#DIV/0!", "#N/A", "\\N", "-"])
def test_the_mark_of_a_missing_value_is_missing_except_among_words(column, gap):
    assert column(["9.5", gap]) == [9.5, None]
    assert column([gap, "TRUE"]) == [None, True]
    assert column(["2024-01-31", gap]) == ["2024-01-31", None]
    assert column(["['a']", gap]) == [["a"], None]
    assert column(["DE", gap]) == ["DE", gap or None]


@pytest.mark.parametrize(
    ("cells", "separator", "numbers"),
    [
        (["9,50", "12", "-0,5"], ";", [9.5, 12, -0.5]),
        (["1,200", "9.50"], "\t", [1200, 9.5]),
        (["1,200", "9,5"], "\t", [1.2, 9.5]),
        (["1.200", "9,5"], ";", [1200, 9.5]),
        (["1.200", "9.5"], ";", [1.2, 9.5]),
        (["1.200", ".5", "1e3"], ",", [1.2, 0.5, 1000]),
        (["1,234,567"], "\t", [1234567]),
        (["1 200", "1\u202f200,5"], ";", [1200, 1200.5]),
        (["1'200.50"], ";", [1200.5]),
        (["$9.50", "$1,200", "-$3", "$-4", "($5.00)", "6"], "\t", [9.5, 1200, -3, -4, -5, 6]),
        (["$1,200"], "\t", [1200]),
        (["9,50 €", "1.200,00\u00a0€", "\u22123 €"], ";", [9.5, 1200, -3]),
    ],
)
def test_numbers_as_spreadsheets_show_them(column, cells, separator, numbers):
    assert column(cells, separator) == numbers


@pytest.mark.parametrize(("cell", "separator"), [("1,200", "\t"), ("1.200", ";"), ("€1,200", ";")])
def test_a_number_with_two_readings_is_refused_with_its_line(column, cell, separator):
    with pytest.raises(LoadError, match=r"line 3: .* column 'a' may be 1(\.2|200) or 1(\.2|200);"):
        column(["7", cell], separator)


@pytest.mark.parametrize(
    ("cells", "dates"),
    [
        (["31/01/2024", "1/2/2024"], ["2024-01-31", "2024-02-01"]),
        (["1/31/2024 9:05", "1/2/2024 10:00"], ["2024-01-31 09:05", "2024-01-02 10:00"]),
        (["01.02.2024"], ["2024-02-01"]),
        (["2024/1/2", "2024/01/31"], ["2024-01-02", "2024-01-31"]),
        (["2024-01-01 12:00:00.5+01:00"], ["2024-01-01 12:00:00.5+01:00"]),
    ],
)
def test_dates_with_one_reading_become_iso_dates(column, cells, dates):
    assert column(cells) == dates


@pytest.mark.parametrize(
    ("first", "odd"),
    [
        *(("1.50", odd) for odd in ["ask", "007", "+33", "1,5", "15%", "1e999", "9" * 20, "[x]"]),
        ("$9.50", "€9.50"),
        ("01/01/2024", "01/02/2024"),
        ("31/01/2024", "30/02/2024"),
        ("['a']", "['\\ud83d']"),
    ],
)
def test_a_column_that_is_not_all_of_one_kind_is_text(column, first, odd, caplog):
    assert column([first, odd]) == [first, odd]
    assert f"line 3: {odd!r} in the column 'a'" in caplog.text


@pytest.mark.parametrize(
    ("cells", "ids"),
    [(["1.0", "20.0"], ["1", "20"]), (["1.0", "1.10"], ["1.0", "1.10"]), (["NA", "007.a"],) * 2],
)
def test_ids_that_pandas_made_floats_are_whole_again(read, cells, ids):
    entries = read("a.csv", "id,text\n" + "".join(f"{cell},x\n" for cell in cells))
    assert [entry["id"] for entry in entries] == ids


def test_a_table_still_loads_if_its_columns_are_past_the_limits(read, caplog):
    names = ["$ref", "essay", *(f"c{n}" for n in range(200))]
    cells = ["x", "é" * 20_000, *"1" * 200]
    [entry] = read("a.csv", f"id,text,{','.join(names)}\n1,a,{','.join(cells)}\n")
    assert entry["attributes"] == {f"c{n}": 1 for n in range(127)}
    assert all(f"'{name}'" in caplog.text for name in ("$ref", "essay", "c199"))


def test_entries_without_ids(read):
    assert read("a.txt", "\ufeffNew York \r\n\r\n北京\r\n") == ["New York", "北京"]
    assert read("a.csv", 'Token IDs\n5 6\n"[7, 8]"\n') == [[5, 6], [7, 8]]
    assert read("a.txt", "\ufeffParis\n\ufeffLyon\n") == ["Paris", "Lyon"]
    assert read("a.csv", "Cities\nof today\ntext\nParis\n") == ["Paris"]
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


def test_an_entry_may_be_the_name_of_a_column(read):
    labels = [{"id": "1", "text": "text"}, {"id": "2", "text": "tokens"}]
    assert read("a.csv", "id,text\n1,text\n2,tokens\n") == labels
    assert read("a.csv", "Text\nimage\ntext\n") == ["image", "text"]
    assert read("a.csv", "id,label\n1,text\n2,tokens\n") == labels


@pytest.mark.parametrize("odd", ["text,media", "Boise,ID", "Fake ID,film"])
def test_a_row_that_holds_a_name_is_no_header(read, odd):
    for rows in [odd, "a,b"], ["a,b", odd]:
        entries = read("a.csv", "\n".join(["Our labels", "label,kind", *rows]))
        assert [f"{entry['text']},{entry['attributes']['kind']}" for entry in entries] == rows


def test_a_key_that_repeats_late_in_a_file_is_not_taken_for_the_id(read):
    lines = (json.dumps({"text": "a", "parent_id": n % 9000}) for n in range(9001))
    with pytest.raises(LoadError, match="line 9001: 'parent_id' is missing or repeats"):
        read("a.jsonl", "\n".join(lines))


def saved(name, frame):
    if name.endswith(".parquet"):
        return frame
    is_csv = name.endswith(".csv")
    return frame.to_csv() if is_csv else frame.to_json(orient="records", lines="jsonl" in name)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.json", "a.jsonl"])
class TestColumnsOfOtherNames:
    @pytest.mark.parametrize(
        "names", [("item_id", "text"), ("Product ID", "Title"), ("movieId", "name"), ("ID", "Text")]
    )
    def test_are_read_where_one_reading_fits(self, read, name, names):
        frame = pd.DataFrame({names[0]: [7, 8], names[1]: ["a", "b"], "brand_id": [3, 3]})
        frame = frame.astype({"brand_id": "category"}).assign(parent_id=None)
        found = [
            (str(e["id"]), e["text"], e["attributes"]["brand_id"])
            for e in read(name, saved(name, frame))
        ]
        assert found == [("7", "a", 3), ("8", "b", 3)]

    def test_a_label_alone_is_the_entry(self, read, name):
        assert read(name, saved(name, pd.DataFrame({"label": ["a", "b"]}))) == ["a", "b"]

    @pytest.mark.parametrize(
        ("names", "words"),
        [
            (["item_id", "sku", "text"], "'item_id' and 'sku' could each be the id"),
            (["id", "title", "category"], "'title' and 'category' could each be the text"),
            (["id", "city", "size"], r"has the columns \['id', 'city', 'size'\]"),
        ],
    )
    def test_are_named_where_two_or_none_fit(self, read, name, names, words):
        with pytest.raises(LoadError, match=words):
            read(name, saved(name, pd.DataFrame(dict.fromkeys(names, ("a", "b")))))


@pytest.mark.parametrize("dtype", ["int64", "uint8", ">i4"])
@pytest.mark.parametrize("order", "CF")
def test_an_array_has_an_entry_in_each_row(tmp_path, dtype, order):
    rows = [[5, 17, 3], [6, 17, 4]]
    np.save(tmp_path / "a.npy", np.array(rows, dtype, order=order))
    assert entries_of(tmp_path / "a.npy") == rows


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.array([5, 6]), r"shape \(2,\)"),
        (np.ones((4, 500), int), "4 entries of 500 tokens, or 500 of 4"),
        (np.array([[0.5, 6]]), "float64"),
        (np.array([[5], [6, 7]], object), "Python objects"),
    ],
)
def test_an_array_of_anything_else_is_refused(tmp_path, array, words):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(LoadError, match=words):
        entries_of(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "Title\nid,text\n1,Paris, Texas\n", "line 3: more cells"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,"c\n3,d\n', "line 4"),
        ("a.csv", "id,text\n1.23457E+11,Paris\n", "line 2: .* was rounded"),
        ("a.csv", "id,text,n,N\n1,Paris,2,3\n", "line 1: there are two columns 'n'"),
        ("a.txt", "<a_1><b_2>\tA title\t0\n", r"line 1: tabs .*'<a_1><b_2>', 'A title', '0'"),
        ("a.csv", "Paris\nLyon\n", r"has the columns \['Paris'\]"),
        ("a.csv", "label\nimage\ntext\naudio\n", "line 3: 'text' may be a header or a row"),
        ("a.csv", "Text\nLyon\nid,text\n1,Paris\n", "line 3: this is a second header"),
        ("a.csv", "\n\n", "no header"),
        ("a.csv", 'token_ids\n"1,234"\n', "line 2: .* is no list such as 5 17 3"),
        ("a.jsonl", '"a"\n\n{"text": \n', "line 3: Not valid JSON"),
        ("a.jsonl", '[\n"a"\n]', "line 1: .*one whole value on each line"),
        ("a.txt", "Zürich".encode("cp1252"), "UTF-8"),
        ("a.txt", "Paris".encode("utf-16-le"), "UTF-8"),
        ("a.csv", "text\nParis\n\ufefftext\nLyon\n", "line 3: 'text' may be a header or a row"),
        ("a.csv", "text\nParis\ufefftext\nLyon\n", "line 2: another file's header"),
        ("a.csv", "text,n\nLyon,2\nid,text\n1,Paris\n", "line 3: this is a second header"),
        ("a.csv", "token_ids\n[ 5 17 ... 3]\n", "line 2: .* is no list such as 5 17 3"),
        ("a.tsv", "tokens\n['<a_1>' ... '<b_2>']\n", "line 2: .* is no list such as <a_1>"),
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
        ("a.xlsx", "", ".csv, .tsv or .parquet"),
    ],
)
def test_bad_file_is_refused_with_its_cause(read, name, content, words):
    with pytest.raises(LoadError, match=words):
        read(name, content)
