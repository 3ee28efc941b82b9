"""Catalog files on their way into an engine, and what the user is told of them."""

import logging

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hornbeam.app.loading import load_release
from hornbeam.app.settings import EngineSettings
from hornbeam.engine.errors import LoadError
from tests.tiny import save_model

NAMES = ["<pad>", "<s>", "</s>", "<unk>", "Paris", "Lyon", "Nice", "Rome", "a"]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Starts a model that knows only a few words, with one catalog file."""
    words = Tokenizer(models.WordLevel({name: n for n, name in enumerate(NAMES)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict(zip(["pad_token", "bos_token", "eos_token", "unk_token"], NAMES, strict=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, **special)
    tokenizer.add_tokens(["<a_1>", "<b_2>"])
    model = save_model(tmp_path_factory.mktemp("words"), tokenizer=tokenizer)

    def load(path, **flags):
        settings = EngineSettings(model=model, cache_tokens=64, catalog=[f"items={path}"], **flags)
        with load_release(settings) as loaded:
            return loaded.engine.catalogs.describe("items")

    return load


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", "[5, 6]\n\n[5, 99999999]\n[7]\n", "line 3: .*99999999"),
        ("a.json", '{"x": ["<a_1>"], "y": ["<a_1>", "<b_9>"]}', "key 'y': .*<b_9>"),
        ("a.json", '["Paris", 7]', r"item 1 \(from 0\): the entry is 7"),
        ("a.tsv", "Items\ntokens\n<a_1>\n<b_9>\n", "line 4: .*<b_9>"),
    ],
)
def test_an_entry_that_the_engine_refuses_is_named_by_place(load, tmp_path, name, content, words):
    (tmp_path / name).write_text(content)
    with pytest.raises(LoadError, match=f"{name}, {words}"):
        load(tmp_path / name)


def test_a_padded_row_of_an_array_is_named(load, tmp_path):
    np.save(tmp_path / "a.npy", [[5, 6], [7, -100]])
    with pytest.raises(LoadError, match=r"row 1 \(from 0\): .*-100"):
        load(tmp_path / "a.npy")


def test_the_nulls_that_pandas_writes_are_passed_over(load, tmp_path):
    rows = '{"id":1,"text":"Paris","token_ids":null}\n{"id":2,"text":null,"token_ids":[5,6]}\n'
    (tmp_path / "a.jsonl").write_text(rows)
    assert load(tmp_path / "a.jsonl").entries == 2


def test_the_log_shows_a_catalogs_size_and_first_tokens(load, tmp_path, caplog):
    (path := tmp_path / "index.json").write_text('{"0": ["<a_1>", "<b_2>"], "1": ["<b_2>"]}')
    with caplog.at_level(logging.INFO, "hornbeam"):
        load(path)
    assert f"2 entries from {path}. The first has the tokens ['<a_1>', '<b_2>']" in caplog.text


def test_unspellable_entries_are_skipped_only_on_request(load, tmp_path, caplog):
    (path := tmp_path / "a.txt").write_text("Paris\n\nOslo\nLyon\nBern\n")
    with pytest.raises(LoadError, match=r"line 3: .*Oslo.*2 entries.*--skip-unspellable"):
        load(path)
    assert load(path, skip_unspellable=True).entries == 2
    assert f"skipped 2 of the entries in {path} as unspellable, such as 'Oslo'" in caplog.text
