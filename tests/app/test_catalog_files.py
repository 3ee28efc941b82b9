import pytest

from hornbeam.app.catalog_files import CatalogFile
from hornbeam.app.loading import load_engine
from hornbeam.app.settings import EngineSettings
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
        ("a.csv", "Our cities;;\n\ntext;note;id\nParis, Texas;small;007\nZürich;;8\n"),
        ("a.csv", "id\ttext\r007\tParis, Texas\r8\tZürich\r"),
        ("a.jsonl", '\ufeff{"id":"007","text":"Paris, Texas"}\r\n\r\n{"id":"8","text":"Zürich"}'),
    ],
)
def test_files_as_people_save_them(read, name, content):
    assert read(name, content) == CITIES


def test_entries_without_ids(read):
    assert read("a.txt", "\ufeffNew York \r\n\r\n北京\r\n") == ["New York", "北京"]
    assert read("a.csv", 'Token IDs\n5 6\n"[7, 8]"\n') == [[5, 6], [7, 8]]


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
        ("a.xlsx", "", ".txt, .jsonl or .csv"),
    ],
)
def test_bad_file_is_refused_with_its_cause(read, name, content, words):
    with pytest.raises(LoadError, match=words):
        read(name, content)


def test_entry_that_the_engine_refuses_is_named_by_line(model, tmp_path):
    path = tmp_path / "items.jsonl"
    path.write_text("[5, 6]\n\n[5, 99999999]\n[7]\n")
    with pytest.raises(LoadError, match=r"items\.jsonl, line 3: .*99999999"):
        load_engine(EngineSettings(model=model, cache_tokens=64, catalog=[f"items={path}"]))
