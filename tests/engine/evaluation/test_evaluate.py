import io
import json
import math
import sys
from statistics import fmean

import numpy as np
import pytest
import torch

from hornbeam.engine import Engine, HornbeamError, Params, RankParams, evaluate, limits
from hornbeam.engine.evaluation import searches
from tests.app.commands import ENGINE, hornbeam
from tests.engine.model.modules import load, options
from tests.engine.search.rank.brute_force import true_ranking
from tests.tiny import make_tokenizer

TOKENS = [[a, b, c] for a in range(10, 16) for b in range(20, 24) for c in (30, 31)]
ENTRIES = [{"id": number, "token_ids": tokens} for number, tokens in enumerate(TOKENS)]
PROMPTS = np.random.default_rng(0).integers(3, 300, (6, 5))
CASES = [{"prompt": prompt, "expected": 0} for prompt in PROMPTS]


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(load(tiny()), options(cache_tokens=4096), tokenizer=make_tokenizer()) as engine:
        engine.catalogs.put("items", ENTRIES)
        yield engine


def test_the_measures_equal_arithmetic_on_brute_force(engine, tiny):
    places = [1, 2, 5, 6, 10, 11]
    orders = [true_ranking(tiny(), prompt.tolist(), ENTRIES, "none")[0] for prompt in PROMPTS]
    cases = (
        {"prompt": torch.tensor(prompt), "expected": np.int64(order[place - 1].entry), "n": None}
        for prompt, order, place in zip(PROMPTS, orders, places, strict=True)
    )
    report = evaluate(engine, cases, k=[5, 10])
    assert report.recall == pytest.approx({5: 3 / 6, 10: 5 / 6})
    for k in 5, 10:
        assert report.mrr[k] == pytest.approx(fmean((p <= k) / p for p in places))
        assert report.ndcg[k] == pytest.approx(fmean((p <= k) / math.log2(p + 1) for p in places))
    assert (report.proven, report.rows, report.problems) == ({5: 1, 10: 1}, 1 + 6 + 24, {})


def test_it_reads_and_scores_the_lines_of_the_command_alike(engine, tiny, tmp_path):
    chat, labels = [{"role": "user", "content": "Where?"}], ["Paris", "New York", "the thing"]
    cases = [
        {"history": [3, 4], "expected": [1, "2", 30], "exclude_history": True, "id": "a"},
        {"history": [3, 99], "skip_unknown": True, "expected": 7, "baseline": [[1], [2, 3]]},
        {"prompt": "It is", "expected": [5, 9, 12], "n": 20, "softmax_over": "catalog"},
        {"prompt": "It is", "candidates": labels, "expected": "Paris"},
        {"messages": chat, "candidates": labels, "expected": "New York", "baseline": [chat * 2]},
        {"messages": chat, "continue_final_message": True, "expected": list(range(0, 48, 2))},
        {"prompt": [5], "expected": "gone"},
        {"prompt": [5], "expected": 1, "beam_width": 3},
        {"prompt": [5], "history": [1], "expected": 1},
        {"prompt": [5], "add_generation_prompt": True, "expected": 1},
        {"prompt": [5]},
    ]
    (catalog := tmp_path / "items.json").write_text(json.dumps(ENTRIES))
    (lines := tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    flags = "--catalog", f"items={catalog}", "--k", "2,30", "--softmax-over", "level", "--json"
    printed = json.loads(hornbeam("eval", tiny(), lines, *flags, *ENGINE).out)
    report = evaluate(engine, cases, [2, 30], softmax_over="level")
    for search in printed["searches"]:
        for name in "recall", "ndcg", "mrr", "proven":
            assert getattr(report, name)[search["k"]] == pytest.approx(search[name])
    assert [at + 1 for at in report.problems] == [p["line"] for p in printed["problems"]]
    assert list(report.problems) == [6, 7, 8, 9, 10]


def test_cases_may_be_a_torch_dataset(engine):
    assert evaluate(engine, torch.utils.data.Subset(CASES, [0, 1]), 48).recall == {48: 1}
    with pytest.raises(HornbeamError, match="takes an Engine, not a Linear"):
        evaluate(torch.nn.Linear(1, 1), CASES)


def test_faulty_cases_are_named_and_count_as_missed(engine, caplog):
    best = engine.rank_sync([5], RankParams(catalog="items", n=1)).results[0].entry
    cases = [{"prompt": [5], "expected": best}] * 2 + [{"prompt": [9999], "expected": best}, "oops"]
    report = evaluate(engine, cases, 1)
    assert report.recall == {1: 0.5}
    assert "token id 9999" in report.problems[2]
    assert "2 of 4 cases have problems, and count as missed. cases[2]" in caplog.text


@pytest.mark.parametrize(
    ("cases", "fields", "words"),
    [
        ([], {}, "No case could be scored"),
        ([{"prompt": [5], "expected": "gone"}], {}, r"cases\[0\]: expected 'gone' is not in"),
        ([{"promt": [5], "expected": 1}], {}, "Did you mean prompt"),
        (CASES[0], {}, "cases must be a list of dicts"),
        (CASES, {"k": 0}, "k takes numbers"),
        (CASES, {"k": "10"}, "k takes numbers"),
        (CASES, {"widths": [10]}, "no field 'widths'"),
        (CASES, {"max_rows": 0}, "max_rows must be"),
        (CASES, {"catalog": "other"}, "no catalog 'other'"),
    ],
)
def test_what_cannot_be_scored_is_refused(engine, cases, fields, words):
    with pytest.raises(HornbeamError, match=words):
        evaluate(engine, cases, **fields)


def test_a_flat_model_gets_a_bounded_number_of_rows(tiny, monkeypatch):
    model, first, whole = load(tiny()), 200 + 10 * (3 + 1), 1 + 20 + 20 * 20
    model.lm_head.weight.data *= 0.01
    grid = [[a, b, c] for a in range(10, 30) for b in range(30, 50) for c in (50, 51)]
    monkeypatch.setattr(searches, "_SPARE_ROWS", limits.RANK_ROWS + whole)
    with Engine(model, options(cache_tokens=4096)) as engine:
        engine.catalogs.put("items", dict(enumerate(grid)))
        report = evaluate(engine, CASES)
        # The spare rows are enough to begin two of the six cases again.
        assert (report.rows, report.proven[10]) == pytest.approx((first + whole / 3, 1 / 3))
        report = evaluate(engine, CASES, max_rows=1000)
        assert (report.rows, report.proven[10]) == (whole, 1)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_shows_progress(engine, monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    stream.isatty = lambda: is_terminal
    evaluate(engine, CASES)
    engine.rank_many(PROMPTS[:5], RankParams(catalog="items"))
    engine.generate_many(PROMPTS[:4], Params(max_tokens=1))
    shown = [total in stream.getvalue() for total in ("0/6", "0/5", "0/4")]
    assert shown == [is_terminal] * 3
    assert "\n" not in stream.getvalue()
