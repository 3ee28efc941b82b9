import json
import math
import random
from statistics import fmean

import pandas as pd
import pytest
import torch

from tests.app.commands import ENGINE, hornbeam
from tests.engine.search.rank.brute_force import true_ranking
from tests.tiny import make_tokenizer

K = 4
RANDOM = random.Random(0)
TOKENS = [[a, b, c] for a in range(10, 16) for b in range(20, 24) for c in (30, 31)]
ENTRIES = [{"id": str(number), "token_ids": tokens} for number, tokens in enumerate(TOKENS)]
PROMPTS = [[RANDOM.randrange(3, 300) for _ in range(5)] for _ in range(8)]


@pytest.fixture
def evaluate(model, tmp_path):
    def evaluate(cases, *flags, model=model, entries=ENTRIES):
        (catalog := tmp_path / "items.json").write_text(json.dumps(entries))
        rows = (case if isinstance(case, str) else json.dumps(case) for case in cases)
        (source := tmp_path / "cases.jsonl").write_text("\r\n".join(rows), encoding="utf-8-sig")
        return hornbeam("eval", model, source, "--catalog", f"items={catalog}", *flags, *ENGINE)

    return evaluate


def true_order(model, prompt):
    return [truth.entry for truth in true_ranking(model, prompt, ENTRIES, "none")[0]]


def library_beams(reference, prompt, width):
    def allowed(_, row):
        begun = row[len(prompt) :].tolist()
        return sorted({tokens[len(begun)] for tokens in TOKENS if tokens[: len(begun)] == begun})

    rows = reference.generate(
        torch.tensor([prompt]),
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=3,
        prefix_allowed_tokens_fn=allowed,
    )
    return [str(TOKENS.index(row[len(prompt) :])) for row in rows.tolist()]


def plain_means(lists, expected, exact):
    recall, ndcg, mrr, agreement = [], [], [], []
    for found, wanted, best in zip(lists, expected, exact, strict=True):
        hits = [entry in wanted for entry in found[:K]]
        gains = [1 / math.log2(place + 2) for place in range(K)]
        recall.append(sum(hits) / len(wanted))
        gain = sum(hit * gain for hit, gain in zip(hits, gains, strict=False))
        ndcg.append(gain / sum(gains[: len(wanted)]))
        mrr.append(1 / (hits.index(True) + 1) if any(hits) else 0)
        agreement.append(len({*found[:K]} & {*best[:K]}) / K)
    return list(map(fmean, (recall, ndcg, mrr, agreement)))


def test_metrics_equal_a_plain_calculation_from_brute_force(evaluate, model, reference, tmp_path):
    exact = [true_order(model, prompt) for prompt in PROMPTS]
    places = [[0], [1], [3], [4], [1, 2], [2, 9], [0, 1, 2, 3, 5], [40]]
    expected = [[order[at] for at in ats] for order, ats in zip(exact, places, strict=True)]
    cases = [
        {"prompt": prompt, "expected": ids if len(ids) > 1 else int(ids[0])}
        for prompt, ids in zip(PROMPTS, expected, strict=True)
    ]
    plot = tmp_path / "plot.svg"
    done = evaluate(cases, "--widths", "2,4,48", "--k", K, "--json", "--plot", plot, "--strict")
    printed = json.loads(done.out)
    assert (done.status, printed["cases"], printed["problems"]) == (0, 8, [])
    searches = {search["width"]: search for search in printed["searches"]}
    lists = {None: exact, 48: exact}
    lists |= {w: [library_beams(reference, prompt, w) for prompt in PROMPTS] for w in (2, 4)}
    for width, search in searches.items():
        measured = [search[name] for name in ("recall", "ndcg", "mrr", "agreement")]
        assert measured == pytest.approx(plain_means(lists[width], expected, exact)), width
        assert search["proven"] <= search["agreement"]
    assert list(searches) == [None, 2, 4, 48]
    assert searches[4]["agreement"] < searches[48]["proven"] == searches[None]["proven"] == 1
    assert (searches[2]["rows"], searches[48]["rows"]) == (1 + 2 + 2, 1 + 6 + 24)
    assert "width 48" in plot.read_text()


def test_faulty_cases_are_reported_by_line_and_count_as_missed(evaluate, model):
    prompt = PROMPTS[0]
    best, second, *_, last = true_order(model, prompt)
    cases = [
        {"prompt": prompt, "expected": float(best), "id": "first"},
        "",
        {"prompt": prompt},
        {"prompt": prompt, "expected": [best, "gone"]},
        "{oops",
        {"prompt": [9999], "expected": best},
        {"prompt": prompt, "expected": [TOKENS[0]]},
        {"prompt": prompt, "expected": True},
        # These three have no fault.
        {"prompt": prompt, "expected": last},
        {"prompt": prompt, "expected": best, "exclude": [best]},
        {"prompt": prompt, "expected": second, "exclude": [best]},
    ]
    done = evaluate(cases, "--widths", "48", "--k", "1", "--json")
    printed = json.loads(done.out)
    words = {
        3: "no expected",
        4: "'gone' is not in the catalog",
        5: "Not valid JSON",
        6: "token id 9999",
        7: "spells the entry '0'",
        8: "expected holds True",
    }
    for problem, (line, text) in zip(printed["problems"], words.items(), strict=True):
        assert (problem["line"], text in problem["message"]) == (line, True)
        assert f"cases.jsonl, line {line}: " in done.err
    assert [search["recall"] for search in printed["searches"]] == [(1 + 0.5 + 1) / 10] * 2
    assert (done.status, printed["cases"]) == (0, 10)

    done = evaluate(cases, "--k", "1", "--strict")
    assert done.status == 1
    assert "recall@1" in done.out
    assert "exact 0.2500" in " ".join(done.out.split())
    assert "10 cases. Problems in 6" in done.out


def test_ids_that_share_tokens_and_cases_with_their_own_labels(evaluate):
    twins = [{"id": name, "text": "same"} for name in ("first", "second")]
    cases = [
        {"prompt": "a", "expected": "second"},
        {"prompt": "a", "candidates": ["only"], "expected": "only"},
    ]
    printed = json.loads(evaluate(cases, "--widths", "1,2", "--json", entries=twins).out)
    assert [(s["mrr"], s["agreement"]) for s in printed["searches"]] == [(0.75, 1)] * 3


def test_a_filter_holds_for_every_search_and_a_boost_for_the_exact_one(evaluate, model):
    entries = [entry | {"attributes": {"number": int(entry["id"])}} for entry in ENTRIES]
    order = true_order(model, PROMPTS[0])
    cases = [{"prompt": PROMPTS[0], "expected": order[at]} for at in (0, -1)]
    only_last = json.dumps({"number": int(order[-1])})
    done = evaluate(cases, "--filter", only_last, "--widths", "2", "--json", entries=entries)
    printed = json.loads(done.out)
    assert [(s["mrr"], s["agreement"]) for s in printed["searches"]] == [(0.5, 1)] * 2
    assert printed["problems"] == []
    boost = json.dumps({"entries": [order[-1]], "by": 100})
    done = evaluate(cases, "--boost", boost, "--rank", "items", "--json")
    [exact] = json.loads(done.out)["searches"]
    assert exact["mrr"] == (1 / 2 + 1) / 2


def test_status_is_1_if_no_case_could_be_scored(evaluate):
    done = evaluate([{"prompt": [5], "expected": "gone"}])
    assert (done.status, "line 1: expected 'gone'" in done.err) == (1, True)


@pytest.mark.parametrize(
    ("cases", "flags", "words"),
    [
        ([""], [], "holds no case"),
        ([{"prompt": "a"}], [], "line 1: The case has no expected"),
        (["[", {"prompt": "a"}, "]"], [], "one whole value on each line"),
        ([{"prompt": "a", "expected": 1}], ["--widths", "10,x"], "'x' is none"),
        ([{"prompt": "a", "expected": 1}], ["--widths", "0"], "'0' is none"),
        ([{"prompt": "a", "expected": 1, "boost": [{}]}], ["--widths", "2"], "takes no boost"),
        ([{"prompt": "a", "expected": 1}], ["--plot", "a.gif"], ".png"),
        ([{"prompt": "a", "expected": 1}], ["--plot", "no/folder.png"], "Cannot write"),
    ],
)
def test_what_cannot_work_is_refused_before_the_model_loads(evaluate, cases, flags, words):
    done = evaluate(cases, *flags, model="missing")
    assert (done.status, words in done.err) == (1, True)


def test_wide_beams_agree_with_the_ranking_where_ids_have_aliases(evaluate):
    entries = [entry | {"id": str(number % 12)} for number, entry in enumerate(ENTRIES)]
    cases = [{"prompt": prompt, "expected": "0"} for prompt in PROMPTS]
    done = evaluate(cases, "--widths", "48", "--k", "6", "--json", entries=entries)
    exact, wide = json.loads(done.out)["searches"]
    assert (wide["agreement"], wide["mrr"]) == (1, exact["mrr"])


@pytest.mark.parametrize("save", ["to_csv", "to_parquet"])
@pytest.mark.parametrize("listed", [False, True])
def test_cases_may_be_a_table(model, tmp_path, save, listed):
    """pandas writes the ids as floats, since one is missing."""
    (catalog := tmp_path / "items.json").write_text(json.dumps(ENTRIES))
    order = list(map(float, true_order(model, make_tokenizer().encode("a b"))))
    expected = [[order[at]] if listed else order[at] for at in (0, 1)]
    source = tmp_path / f"cases.{save.removeprefix('to_')}"
    getattr(pd.DataFrame({"text": "b", "Expected": [*expected, None]}), save)(source)
    flags = ["--catalog", f"items={catalog}", "--template", "a {text}", "--json", *ENGINE]
    printed = json.loads(hornbeam("eval", model, source, *flags).out)
    assert printed["searches"][0]["mrr"] == pytest.approx((1 + 1 / 2 + 0) / 3)
    assert [problem["line"] for problem in printed["problems"]] == [4 if save == "to_csv" else 3]
