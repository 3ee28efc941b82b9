import json
import logging
import pickle
import re
import shutil
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

from hornbeam.engine import Engine, History, HornbeamError, Options, Params, RankParams
from tests.app.commands import hornbeam
from tests.app.packing.layouts import CODES, COUNT, FORMAT_1, LAYOUTS, LEVELS, SIZE, names, save

ROWS = [17, 4, 23, 4]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "releases" / "out"


def pack(saved, out, *flags):
    done = hornbeam("pack", saved.checkpoint, out, *saved.flags, *flags)
    assert done.status == 0, done.err
    return done.out


def refusal(saved, out, *flags):
    done = hornbeam("pack", saved.checkpoint, out, *saved.flags, *flags)
    assert done.status == 1
    assert not out.parent.exists() or not list(out.parent.iterdir())
    return done.err


def ranked(folder, ids, dtype="auto", **params):
    with Engine(str(folder), Options(cache_tokens=1024, dtype=dtype)) as engine:
        result = engine.rank_sync(History(ids), RankParams(n=COUNT, **params))
    return {found.entry: found.logprob for found in result.results}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_scores_as_a_plain_forward_pass_of_its_layout(layout, tmp_path, out, caplog):
    saved = save(layout, tmp_path / "in")
    pack(saved, out)
    shutil.rmtree(tmp_path / "in")
    found = ranked(out, [saved.ids[row] for row in ROWS])
    assert found == pytest.approx(saved.ranking(ROWS), abs=2e-4)
    assert [
        r.message
        for r in caplog.records
        if r.name.startswith("hornbeam") and r.levelno > logging.INFO
    ] == []


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 2e-5), ("float16", 0.1)])
def test_a_deep_model_runs_in_other_types(dtype, tolerance, tmp_path, out):
    pack(saved := save("GRID", tmp_path), out)
    assert ranked(out, ROWS, dtype) == pytest.approx(saved.ranking(ROWS), abs=tolerance)


def test_beams_follow_the_folders_catalog_and_rule(tmp_path, out):
    pack(saved := save("GRID", tmp_path), out, "--history-items", 2)
    with Engine(str(out), Options(cache_tokens=1024)) as engine:
        result = engine.generate_sync(History(ROWS), Params(beam_width=COUNT))
        from_tokens = engine.generate_sync(result.prompt_token_ids, Params(beam_width=COUNT))
    assert from_tokens.outputs == result.outputs
    found = {output.entry: output.cumulative_logprob for output in result.outputs}
    assert found == pytest.approx(saved.ranking(ROWS[-2:]), abs=2e-4)


def test_the_kept_folder_of_format_1_gives_the_scores_that_it_always_did():
    """The scores are those of the plain forward pass of the checkpoint that it was packed from."""
    expected = json.loads((FORMAT_1 / "scores.json").read_text())
    found = ranked(FORMAT_1 / "folder", expected["history"])
    assert found == pytest.approx(dict(enumerate(expected["logprobs"])), abs=2e-4)


def test_it_prints_what_it_inferred_and_a_prompt(tmp_path, out):
    printed = pack(save("GRID", tmp_path), out)
    first, second = (CODES[:2] + SIZE * np.arange(LEVELS)).tolist()
    assert f"The history [0, 1] gives the tokens {[*first, 25, *second, 25]}" in printed
    for fact in "2 encoder", "3 heads of 4", "3 layers", "not scaled", "40 items", '"level"':
        assert fact in printed
    printed = pack(save("OpenOneRec", tmp_path / "other"), out.with_name("other"))
    assert "<s_a_{}> <s_b_{}> <s_c_{}>" in printed
    assert str(names([0], "s_")[0])[1:-1] in printed


def test_a_level_is_the_tokenizers_whole_codebook(tmp_path, out):
    pack(save("LETTER", tmp_path), out, "--softmax-over", "level")
    with Engine(str(out), Options(cache_tokens=1024)) as engine:
        every = [[f"<a_{a}>", f"<b_{b}>", f"<c_{c}>"] for a, b, c in np.ndindex(SIZE, SIZE, SIZE)]
        whole = engine.rank_sync(History(ROWS), RankParams(candidates=every))
        items = engine.rank_sync(History(ROWS), RankParams(n=COUNT))
        with pytest.raises(HornbeamError, match=r"'Paris' has .* set softmax_over"):
            engine.rank_sync(History(ROWS), RankParams(candidates=["Paris"]))
    assert whole.mass[0] == pytest.approx(1, abs=1e-4)
    logprobs = {found.text: found.logprob for found in whole.results}
    assert [f.logprob for f in items.results] == pytest.approx(
        [logprobs[f.text] for f in items.results], abs=1e-4
    )


@pytest.mark.parametrize(
    ("tokens", "words"),
    [
        ([1, 2, 3], "'new' has <id 2> at level 1"),
        ([1, 9], "'new' has 2 tokens"),
        ([1, 9, 17, 2], "4 tokens"),
    ],
)
def test_an_item_that_is_not_made_of_the_models_codes_is_refused(tokens, words):
    with Engine(str(FORMAT_1 / "folder"), Options(cache_tokens=1024)) as engine:
        for change in engine.catalogs.patch, engine.catalogs.put:
            with pytest.raises(HornbeamError, match=words):
                change("items", [{"id": "new", "token_ids": tokens}])
        assert engine.catalogs.patch("items", {"new": [1, 9, 23]}).entries == COUNT + 1


def write_table(frame, path, **options):
    frame.to_parquet(path) if path.suffix == ".parquet" else frame.to_csv(
        path, index=False, **options
    )


IDS = np.arange(1, COUNT + 1)
TOKENS = 1 + SIZE * np.arange(LEVELS) + CODES
BY_LEVEL = pd.DataFrame(
    {"Level 3": CODES[:, 2], "Item": IDS, "Level 1": CODES[:, 0], "Level 2": CODES[:, 1]}
)
ID_FILES = {
    "transposed.npy": lambda path: np.save(path, CODES.T.astype(np.uint8)),
    "tokens.npy": lambda path: np.save(path, TOKENS),
    "floats.pt": lambda path: torch.save(torch.from_numpy(CODES).float(), path),
    "lists.json": lambda path: path.write_text(json.dumps(CODES.tolist())),
    "mapping.json": lambda path: path.write_text(
        "\ufeff" + json.dumps(dict(enumerate(CODES.tolist(), 1)))
    ),
    "levels.parquet": lambda path: write_table(BY_LEVEL, path),
    "levels.csv": lambda path: write_table(BY_LEVEL, path, sep=";", encoding="utf-8-sig"),
    "lists.csv": lambda path: write_table(
        pd.DataFrame({"id": IDS, "title": "a", "semantic_id": CODES.tolist()}), path
    ),
    "floats.parquet": lambda path: write_table(BY_LEVEL.astype({"Level 3": float}), path),
    "beside_others.parquet": lambda path: write_table(
        pd.DataFrame({"item": IDS, "maker_id": -IDS, "text": "a", "sid": CODES.tolist()}), path
    ),
    "catalog.csv": lambda path: write_table(
        pd.DataFrame({"id": IDS, "token_ids": TOKENS.tolist()}), path
    ),
}


@pytest.mark.parametrize("name", ID_FILES)
def test_codes_in_any_form_are_the_same_items(name, tmp_path, out):
    saved = save("TIGER", tmp_path)
    ID_FILES[name](tmp_path / name)
    first = ["--first-id", 1] * name.endswith((".npy", ".pt", "lists.json"))
    saved.flags[:] = ["--ids", tmp_path / name, *first]
    pack(saved, out)
    assert ranked(out, IDS[ROWS]) == pytest.approx(saved.ranking(ROWS), abs=2e-4)


@pytest.mark.parametrize("repeats", [False, True])
def test_level_tokens_settle_the_order_of_the_levels(repeats, tmp_path, out):
    saved = save("LETTER", tmp_path)
    np.save(tmp_path / "codes.npy", CODES[:, ::-1])
    saved.flags[:] = ["--ids", tmp_path / "codes.npy"]
    flags = [
        word
        for level in "cba"
        for word in ["--level-tokens"] * (repeats or level == "c") + [f"<{level}_{{}}>"]
    ]
    assert str(names([0])[0][::-1])[1:-1] in pack(saved, out, *flags)


@pytest.mark.parametrize(
    ("layout", "codes", "flags", "words"),
    [
        ("TIGER", CODES + 5, [], "has the code .* run from 0 to 7"),
        ("TIGER", CODES - 1, [], "has the code -1"),
        ("TIGER", CODES // 4, [], "leaves open .* Give --first-code-token and --codebook-size"),
        ("TIGER", CODES[:, :2], [], "2 levels .* Give --first-code-token"),
        ("TIGER", CODES, ["--first-code-token", 2, "--codebook-size", 8], "need 26 tokens"),
        ("TIGER", np.array([[7, 0, 1], [2, 0, 1], [2, 3, 1]]), [], "several readings"),
        ("TIGER", TOKENS - 1, [], "has the code"),
        ("LETTER", TOKENS + 2, [], "has the code"),
        ("TIGER", CODES / 2, [], "whole numbers"),
        ("TIGER", CODES, ["--template", "Items: {}"], "need a tokenizer"),
        ("TIGER", CODES, ["--template", "Items:"], "needs one {}"),
        ("TIGER", CODES, ["--level-tokens", "<a_{}>"] * 3, "no token such as <a_{}>"),
        ("GRID", CODES[:, :2], [], "2 levels, and the model 3 heads"),
        ("GRID", CODES, ["--first-code-token", 1, "--codebook-size", 8], "codebook has 8 tokens"),
        ("LETTER", CODES[:, :2], [], "Give --level-tokens"),
        ("LETTER", CODES + 1, [], "has the code 8"),
        ("LETTER", np.array([["<a_1>", "<b_99>"]]), [], "row 0 .*<b_99>"),
        ("LETTER", CODES, ["--template", "<a_99>{}"], "<a_99>"),
    ],
)
def test_ids_that_do_not_fit_stop_it_with_the_cause(layout, codes, flags, words, tmp_path, out):
    saved = save(layout, tmp_path)
    np.save(tmp_path / "other.npy", codes)
    saved.flags[:] = ["--ids", tmp_path / "other.npy"]
    assert re.search(words, refusal(saved, out, *flags))


def test_rows_are_numbered_only_where_no_column_could_be_the_ids(tmp_path, out):
    saved = save("TIGER", tmp_path)
    write_table(BY_LEVEL.rename(columns={"Item": "video"}), tmp_path / "a.csv")
    saved.flags[:] = ["--ids", tmp_path / "a.csv"]
    assert "has no ids" in refusal(saved, out)
    write_table(BY_LEVEL, tmp_path / "a.csv")
    assert "has its own" in refusal(saved, out, "--first-id", 1)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("id,c0,c1,c2,size\n1,2,3,4,1 1 1\n", r"could be in \['size'] or \['c0', 'c1', 'c2']"),
        ("id,c0,c1,c2\n1,NaN,3,4\n2,1,1,1\n", "line 2: .* is no list of codes"),
        ("id,c0,c1,c2\n1,2,3,4\n2,1,1,\n", "line 3: the column 'c2' is empty"),
        ("id,codes\n1,2 3 4\n2,1 1\n", "line 3: it has 2 codes"),
        ("id,c0,c1,c2\n", "no rows"),
    ],
)
def test_a_table_with_a_fault_or_two_readings_stops_it(content, words, tmp_path, out):
    (tmp_path / "a.csv").write_text(content)
    assert re.search(words, refusal(save("TIGER", tmp_path), out, "--ids", tmp_path / "a.csv"))


def test_a_catalog_dir_of_another_release_stops_the_start(tmp_path, out):
    options = Options(cache_tokens=1024, catalog_dir=tmp_path / "kept")
    with Engine(str(FORMAT_1 / "folder"), options) as engine:
        engine.catalogs.patch("items", {3: [1, 9, 23]})
    Engine(str(FORMAT_1 / "folder"), options).close()
    np.save(tmp_path / "new.npy", CODES[::-1])
    pack(save("GRID", tmp_path), out, "--ids", tmp_path / "new.npy")
    with pytest.raises(HornbeamError, match="belongs to another release"):
        Engine(str(out), options)


HEAD, BLOCK = "decoder.decoder_mlp.1.weight", "decoder.decoder.block.1.layer.2.mlp.model.2.bias"
NORM = "model.encoder.final_layer_norm.weight"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda t: t.update({"user_embedding.weight": torch.ones(5, 16)}),
            "'user_embedding.weight' has no place",
        ),
        (
            lambda t: t.update({BLOCK.replace("mlp", "adapter"): torch.ones(2)}),
            "adapter.* has no place",
        ),
        (
            lambda t: t.update({"decoder.decoder_mlp.4.weight": t[HEAD]}),
            "decoder_mlp.4.* has no place",
        ),
        (lambda t: t.update({HEAD: t[HEAD][:5]}), r"has the shape \[24, 16]"),
        (lambda t: t.update({BLOCK: t[BLOCK][:5]}), r"model.2.bias' has the shape \[5]"),
        (lambda t: t.update({BLOCK: t[BLOCK] * torch.nan}), "NaN"),
        (lambda t: t.update({NORM: t[NORM] + 1}), "same place in a T5, but differ"),
        (lambda t: t.pop(BLOCK), "lacks a tensor for decoder.block.1"),
        (lambda t: t.pop("decoder.bos_token"), "lacks a tensor for start"),
        (lambda t: t.clear(), "no state dict of a T5"),
    ],
)
def test_a_tensor_that_cannot_be_placed_stops_it(change, words, tmp_path, out):
    assert re.search(words, refusal(save("GRID", tmp_path, change=change), out))


def test_so_does_one_in_a_folder_of_transformers(tmp_path, out):
    saved = save("LETTER", tmp_path)
    path = saved.checkpoint / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"level_head.weight": torch.ones(2)}, path, {"format": "pt"})
    assert "level_head.weight has no place" in refusal(saved, out)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return exec, (f"open({str(self.path)!r}, 'w').close()",)


def test_no_pickled_code_runs(tmp_path, out):
    touch = Touch(mark := tmp_path / "ran")
    saved = save("TIGER", tmp_path, wrap=lambda tensors: {"state_dict": tensors, "hook": touch})
    pack(saved, out.with_name("packed"))
    shutil.rmtree(out.parent)
    torch.save(touch, tmp_path / "ids.pt")
    np.save(tmp_path / "ids.npy", np.array([touch]))
    for ids in "ids.pt", "ids.npy":
        assert ids in refusal(saved, out, "--ids", tmp_path / ids)
    saved.checkpoint.write_bytes(pickle.dumps(touch))
    assert "torch.save" in refusal(saved, out)
    assert not mark.exists()
    pickle.loads(pickle.dumps(touch))
    assert mark.exists()


def test_a_failed_write_leaves_nothing_and_nothing_is_written_over(tmp_path, out):
    saved = save("TIGER", tmp_path)
    with patch("hornbeam.app.packing.folder.write_file", side_effect=OSError("No space left")):
        assert "No space left" in refusal(saved, out)
    pack(saved, out)
    before = {file: file.read_bytes() for file in out.iterdir()}
    assert "exists" in hornbeam("pack", saved.checkpoint, out, *saved.flags).err
    assert {file: file.read_bytes() for file in out.iterdir()} == before
    assert len({file.stat().st_mode for file in before}) == 1


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("recommender.json", lambda text: text.replace(b'"format": 1', b'"format": 2'), "format 2"),
        ("recommender.json", lambda text: text.replace(b'"level"', b'"leve"'), "damaged"),
        ("recommender.json", None, "recommender.json: No such file"),
        ("items.arrows", lambda data: data[:-9], "checksum"),
        ("items.arrows", None, "items.arrows: No such file"),
    ],
)
def test_a_damaged_or_newer_folder_does_not_start(name, change, words, tmp_path):
    file = shutil.copytree(FORMAT_1 / "folder", tmp_path / "folder") / name
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(HornbeamError, match=words):
        Engine(str(file.parent), Options(cache_tokens=1024))
