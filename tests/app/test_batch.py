import asyncio
import json
import subprocess

import pandas as pd
import pytest

from hornbeam.app.batch import BatchRun
from hornbeam.engine import Engine, Options
from hornbeam.engine.catalog.storage import watcher
from tests.app.commands import ENGINE, hornbeam
from tests.server import HORNBEAM, wait_for


@pytest.fixture
def batch(model, tmp_path):
    """Writes IN as Windows would, and returns how the command ended and the lines of OUT."""

    def batch(lines, *flags, source="in.jsonl", target="out.jsonl", model=model):
        rows = (line if isinstance(line, str) else json.dumps(line) for line in lines)
        (tmp_path / source).write_text("\r\n".join(rows), encoding="utf-8-sig")
        done = hornbeam("batch", model, tmp_path / source, tmp_path / target, *flags, *ENGINE)
        path = tmp_path / target
        written = path.read_bytes().decode().split("\n")[:-1] if path.exists() else []
        return done, written if target.endswith(".txt") else list(map(json.loads, written))

    return batch


def token_ids(response):
    return [output["token_ids"] for output in response["outputs"]]


def one_line(response):
    return " ".join(filter(None, response["outputs"][0]["text"].strip().splitlines()))


def test_answers_come_in_order_with_their_ids_and_errors(batch, generate, tmp_path):
    long = {"prompt": "a", "beam_width": 2, "max_tokens": 30}
    short = {"prompt": "b", "max_tokens": 1}
    lines = [long | {"id": 0}, "", "{oops", {"id": "x", "prompt": "a", "stream": True}, short]
    done, (first, broken, streamed, last) = batch(lines, "--concurrency", "2", source="in.txt")
    expected = generate(**long), generate(**short)
    assert [token_ids(first), token_ids(last)] == list(map(token_ids, expected))
    assert (broken["line"], streamed["line"], streamed["error"]["param"]) == (3, 4, "stream")
    assert (first["id"], streamed["id"], last["id"][:4]) == (0, "x", "gen-")
    cut = sum(out["finish_reason"] == "length" for each in expected for out in each["outputs"])
    assert cut > 1
    assert f"2 answered, 2 failed. {cut} outputs cut off" in done.err
    assert done.status == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.txt", "out.jsonl"]


def test_flags_are_defaults_and_entries_make_a_ranking(batch, generate, http, tmp_path):
    (cities := tmp_path / "cities.txt").write_text("Paris\nLyon\nNice")
    lines = [
        {"prompt": "a", "max_tokens": None},
        {"prompt": "a", "beam_width": 2},
        {"prompt": "a", "catalog": "cities"},
        {"prompt": "a", "candidates": ["x", "y", "z"], "end": "eos"},
    ]
    flags = ["--beam-width", "3", "--max-tokens", "4", "--n", "2", "--end", "none"]
    _, answers = batch(lines, *flags, "--catalog", f"cities={cities}", "--template", "<{}>")
    for answer, width in zip(answers[:2], (3, 2), strict=True):
        expected = generate(prompt="<a>", beam_width=width, max_tokens=4, n=2)
        assert token_ids(answer) == token_ids(expected)
    entries = {"none": ["Paris", "Lyon", "Nice"], "eos": ["x", "y", "z"]}
    for answer, (end, candidates) in zip(answers[2:], entries.items(), strict=True):
        body = {"prompt": "<a>", "candidates": candidates, "n": 2, "end": end}
        results = http.post("/rank", json=body).json()["results"]
        assert answer["end"] == end
        assert [r["entry"] for r in answer["results"]] == [r["entry"] for r in results]


def test_text_is_answered_line_for_line_and_past_64_tokens(batch, generate):
    lines = ["{one}", "", "  ", "two é", "q" * 600]
    ended = {"name": "regex", "args": {"pattern": "[qz]{70}\n\nz"}}
    flags = ["--template", "Say {}:", "--beam-width", "2", "--logits-processors", json.dumps(ended)]
    done, written = batch(lines, *flags, source="in.en", target="out.txt")
    body = {"beam_width": 2, "max_tokens": 200, "logits_processors": [ended]}
    one, two = (one_line(generate(prompt=f"Say {text}:", **body)) for text in ("{one}", "two é"))
    assert written == [one, "", "", two, ""]
    assert len(one) == 72
    assert "in.en, line 5: " in done.err
    assert done.err.endswith("2 answered, 1 failed. Line breaks became spaces in 2 outputs.\n")


def test_text_gets_its_best_label_or_whole_responses(batch, http, tmp_path):
    (labels := tmp_path / "labels.csv").write_text("id,text\n007,a\ntrue,b")
    body = {"candidates": {"007": "a", "true": "b"}}
    chats = [[{"role": "user", "content": text}] for text in "xy"]
    rankings = [http.post("/rank", json=body | {"messages": chat}).json() for chat in chats]
    x, y = ([result["entry"] for result in ranking["results"]] for ranking in rankings)
    arguments = ["x", "", "y"], "--chat", "--catalog", f"labels={labels}"
    assert batch(*arguments, source="in.txt", target="out.txt")[1] == [x[0], "", y[0]]
    _, answers = batch(*arguments, source="in.txt")
    assert [(a["id"], [r["entry"] for r in a["results"]]) for a in answers] == [(1, x), (3, y)]


GOOD = {"prompt": "a", "max_tokens": 1}


@pytest.mark.parametrize(
    ("lines", "flags", "status"),
    [(["prose", {}], [], 1), ([GOOD, {}], ["--strict"], 1), ([GOOD], ["--strict"], 0), ([], [], 0)],
)
def test_status_is_1_if_every_line_fails_or_any_under_strict(batch, lines, flags, status):
    done, answers = batch(lines, *flags)
    assert (done.status, len(answers)) == (status, len(lines))
    assert ("--template '{}'" in done.err) == ("prose" in lines)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--template", "no place"], "needs {}"),
        (["--beam-width", "wide"], "beam_width must be"),
        (["--top-p", "2"], "top_p"),
        (["--end", "none"], "--end is a field of /rank"),
        (["--candidates", "a", "--beam-width", "2"], "--beam-width is a field of /generate"),
        (["--beam-width", "2", "--n", "2"], "--n needs an OUT that ends in .jsonl"),
        (["--catalog", "a=a.txt", "--catalog", "b=b.txt"], "--rank NAME"),
    ],
)
def test_flags_that_cannot_take_effect_are_refused_before_the_model_loads(batch, flags, words):
    done, _ = batch(["a"], *flags, source="in.txt", target="out.txt", model="missing")
    assert done.status == 1
    assert words in done.err


def test_no_file_is_lost(model, tmp_path):
    source, link, target = tmp_path / "in.jsonl", tmp_path / "link.jsonl", tmp_path / "out.jsonl"
    source.write_text('{"prompt": "a"}')
    link.symlink_to(source)
    target.write_text("earlier")
    assert "is the input" in hornbeam("batch", model, source, link).err
    assert "nothing" in hornbeam("batch", tmp_path / "nothing", source, target).err
    assert (source.read_text(), target.read_text()) == ('{"prompt": "a"}', "earlier")


@pytest.mark.slow
def test_a_killed_batch_keeps_even_the_lines_that_finished_out_of_turn(
    batch, model, plugin_flags, tmp_path
):
    slow = {"prompt": "b", "max_tokens": 500, "ignore_eos": True, "logits_processors": ["slow"]}
    lines = [GOOD, slow, GOOD]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, lines)))
    journal = tmp_path / "out.jsonl.hornbeam-journal"

    def two_have_finished():
        return journal.exists() and journal.read_bytes().count(b"\n") >= 2 and target.stat().st_size

    command = [HORNBEAM, "batch", model, source, target, *ENGINE, *plugin_flags]
    with subprocess.Popen(command) as process:
        try:
            wait_for(two_have_finished)
        finally:
            process.kill()
    before = journal.read_text()
    assert target.read_text().count("\n") == 1
    for path in target, journal:
        path.write_text(path.read_text() + '{"half a li')

    done, _ = batch([GOOD | {"prompt": "other"}, *lines[1:]], "--resume")
    assert "line 1: it answers another input" in done.err
    (quick := tmp_path / "quick.py").write_text("def same(input_ids, scores): return scores")
    done, answers = batch(lines, "--resume", "--plugin", f"slow={quick}:same")
    assert [answer["id"] in before for answer in answers] == [True, False, True]
    assert list(map(len, (token_ids(answer)[0] for answer in answers))) == [1, 500, 1]
    assert "3 answered, 0 failed. 3 outputs cut off" in done.err
    assert not journal.exists()


def test_resume_goes_on_from_out_alone(batch, generate, tmp_path):
    (tmp_path / "out.txt").write_text("kept\n\n\ntorn")
    lines, flags = ["a", "", "failed", "d"], ["--resume", "--strict", "--max-tokens", "3"]
    done, written = batch(lines, *flags, source="in.txt", target="out.txt")
    assert written == ["kept", "", "", one_line(generate(prompt="d", max_tokens=3))]
    assert (done.status, "2 answered, 1 failed" in done.err) == (1, True)


@pytest.mark.parametrize(
    "earlier", [[{"id": 2, "outputs": []}], [{"id": 1}], [{"id": 1, "outputs": []}] * 2]
)
def test_resume_leaves_the_answers_to_another_file_as_they_are(batch, tmp_path, earlier):
    (tmp_path / "out.jsonl").write_text("".join(json.dumps(line) + "\n" for line in earlier))
    done, answers = batch([GOOD | {"id": 1}], "--resume")
    assert (done.status, answers) == (1, earlier)
    assert f"out.jsonl, line {len(earlier)}: " in done.err


def test_a_run_keeps_to_one_version_of_a_live_catalog(batch, model, tmp_path, monkeypatch):
    rank, folder = BatchRun._rank, tmp_path / "kept"

    async def rank_after_a_patch(run, engine, fields):
        writer.catalogs.patch("cities", [fields["prompt"]])
        await asyncio.sleep(0.05)  # A follower would look many times.
        return await rank(run, engine, fields)

    def versions(*flags):
        lines = [{"prompt": prompt, "catalog": "cities"} for prompt in "abc"]
        follow = "--catalog-dir", folder, "--catalog-dir-read-only", "--concurrency", "1"
        done, answers = batch(lines, *follow, *flags)
        return done.status, [answer["catalog_version"] for answer in answers]

    monkeypatch.setattr(watcher, "_SECONDS", 0.002)
    monkeypatch.setattr(BatchRun, "_rank", rank_after_a_patch)
    with Engine(model, Options(cache_tokens=64, catalog_dir=folder)) as writer:
        writer.catalogs.put("cities", ["Oslo"])
        assert versions() == (0, [1, 1, 1])
        (out := tmp_path / "out.jsonl").write_text(out.read_text().splitlines(keepends=True)[0])
        assert versions("--resume") == (1, [1])


def test_one_seed_gives_each_line_its_own_draw_every_time(batch):
    lines, flags = [{"prompt": "a"}] * 6, ["--temperature", "2", "--max-tokens", "4", "--seed", "7"]
    first, again = (list(map(token_ids, batch(lines, *flags)[1])) for _ in range(2))
    assert first == again
    assert len(set(map(str, first))) == 6
    _, own = batch([{"prompt": "a", "seed": 7}] * 2, *flags)
    assert list(map(token_ids, own)) == first[:1] * 2


REVIEWS = pd.DataFrame(
    {"review_id": [7, 8], "Text": ["007, {x}", "N/A"], "category": ["a", "b"], "stars": [1, None]}
)
SAVE = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-8-sig"),
    "parquet": pd.DataFrame.to_parquet,
}
LOAD = {"csv": pd.read_csv, "tsv": pd.read_table, "parquet": pd.read_parquet}


@pytest.fixture
def tables(model, tmp_path):
    def tables(frame, *flags, source="csv", target="parquet"):
        SAVE[source](frame, tmp_path / f"in.{source}")
        paths = tmp_path / f"in.{source}", tmp_path / f"out.{target}"
        done = hornbeam("batch", model, *paths, *flags, *ENGINE)
        return done, LOAD[target](paths[1]) if paths[1].exists() else None

    return tables


@pytest.mark.parametrize(
    ("source", "target"), [("csv", "parquet"), ("tsv", "csv"), ("parquet", "tsv")]
)
@pytest.mark.parametrize("template", ['{"a": {}', '{"a": {text}'])
def test_a_table_gives_a_table_of_results(tables, http, tmp_path, source, target, template):
    flags = ["--template", template, "--candidates", "x", "--candidates", "y"]
    _, found = tables(REVIEWS, *flags, source=source, target=target)
    bodies = [{"prompt": '{"a": ' + text, "candidates": ["x", "y"]} for text in REVIEWS["Text"]]
    expected = [r for body in bodies for r in http.post("/rank", json=body).json()["results"]]
    assert list(map(int, found["id"])) == [7, 7, 8, 8]
    assert (list(found["rank"]), list(found["proven"])) == ([1, 2, 1, 2], [True] * 4)
    assert list(found["entry"]) == [result["entry"] for result in expected]
    assert list(found["score"]) == pytest.approx([result["score"] for result in expected])
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("source", ["csv", "parquet"])
def test_columns_set_fields_and_a_row_that_fails_has_its_error(tables, source):
    columns = {"prompt": ["a", "a", None], "n": [1, None, 1], "exclude": [[1.0, 2.0], [3.0], None]}
    candidates = json.dumps({"1": "x", "2": "y", "3": "z"})
    done, found = tables(pd.DataFrame(columns), "--candidates", candidates, source=source)
    assert (found["entry"][0], set(found["entry"][1:3])) == ("3", {"1", "2"})
    assert list(found["error"].notna()) == [False, False, False, True]
    assert "2 answered, 1 failed" in done.err


def test_a_spreadsheet_shows_outputs_as_text(tables):
    flags = ["--candidates", "=1+1", "--prefix", ""]
    assert list(tables(REVIEWS, *flags, target="csv")[1]["text"]) == ["'=1+1"] * 2
    assert list(tables(REVIEWS, *flags)[1]["text"]) == ["=1+1"] * 2


@pytest.mark.parametrize(
    ("frame", "template", "words"),
    [
        (REVIEWS, "{text} {catgory}", "'category', 'stars'], and none is 'catgory'"),
        (REVIEWS.drop(columns="Text"), "{}", "none is prompt or text"),
        (REVIEWS, "no place", "needs {} or {column}"),
    ],
)
def test_a_template_that_does_not_fit_the_table_is_refused(tables, frame, template, words):
    done, found = tables(frame, "--template", template)
    assert (done.status, found) == (1, None)
    assert words in done.err


def test_a_table_is_written_from_the_responses_that_were_kept(tables, tmp_path):
    kept = {"id": "7", "outputs": [{"text": "kept"}], "proven": None}
    (tmp_path / "out.parquet.hornbeam-responses").write_text(json.dumps(kept) + "\n")
    _, found = tables(REVIEWS, "--resume", "--max-tokens", "2", "--logprobs", "1")
    assert (found["text"][0], len(found["logprobs"][1])) == ("kept", 2)


@pytest.mark.parametrize("source", ["csv", "parquet"])
def test_each_row_keeps_its_own_filter(tables, source):
    filters = [{"colour": "red"}, {"sale": True}]
    frame = pd.DataFrame(
        {"prompt": "a", "filter": map(json.dumps if source == "csv" else dict, filters)}
    )
    apple = [{"text": "apple", "attributes": {"colour": "red", "sale": True}}]
    _, found = tables(frame, "--candidates", json.dumps(apple), source=source)
    assert list(found["entry"]) == ["apple", "apple"]


def test_a_list_in_a_cell_keeps_its_decimals(tables):
    _, found = tables(pd.DataFrame({"prompt": ["Rating:"], "candidates": ["[1.5, 2.05, 3.0]"]}))
    assert sorted(found["entry"]) == ["1.5", "2.05", "3"]
