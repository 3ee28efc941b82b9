import json
import math
import sys

import pytest
import torch

from hornbeam.app import cli
from hornbeam.app.wire.generate import GenerateRequest
from hornbeam.app.wire.rank import RankRequest
from tests.server import wait_for
from tests.tiny import EOS

PROMPT = [5, 260, 31]
ENTRIES = {"a": [7, 8], "b": [7, 9], "c": [40, 8], "d": [41, 41]}
MANY = [[first, second, 9] for first in range(10, 40) for second in range(10, 20)]


@pytest.fixture
def rank(http):
    def rank(**body):
        response = http.post("/rank", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    return rank


@torch.no_grad()
def logprob(reference, tokens):
    rows = reference(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    return float(rows.log_softmax(1)[range(len(tokens)), tokens].sum())


@pytest.mark.parametrize(("end", "ending"), [("auto", []), ("eos", [EOS])])
def test_candidates_get_the_models_own_probabilities(rank, reference, end, ending):
    response = rank(prompt=PROMPT, candidates=ENTRIES, end=end)
    expected = {name: logprob(reference, tokens + ending) for name, tokens in ENTRIES.items()}
    names, mass = sorted(expected, key=expected.get)[::-1], sum(map(math.exp, expected.values()))
    results = response["results"]
    assert [(r["entry"], r["token_ids"]) for r in results] == [
        (name, ENTRIES[name] + ending) for name in names
    ]
    assert [r["logprob"] for r in results] == pytest.approx([expected[n] for n in names], abs=1e-4)
    shares = [math.exp(expected[name]) / mass for name in names]
    assert [r["probability"] for r in results] == pytest.approx(shares, rel=1e-3)
    assert response["mass"] == pytest.approx([mass, mass], rel=1e-3)
    assert (response["proven"], response["end"]) == (4, "eos" if ending else "none")
    assert (response["usage"]["passes"], "warning" in response) == (1, False)


def test_ids_that_share_their_tokens_are_results_of_their_own(rank):
    results = rank(prompt="In", catalog="cities", exclude=["Q60"])["results"]
    assert [result["entry"] for result in results] == ["Q90", "Q830149"]
    assert results[0]["logprob"] == results[1]["logprob"]


def test_the_end_follows_the_prompt(rank):
    words = {"candidates": ["yes", "no"]}
    assert rank(prompt="Say", **words)["end"] == "boundary"
    assert rank(messages=[{"role": "user", "content": "Say"}], **words)["end"] == "eos"


def test_a_spent_budget_warns_and_is_counted(start):
    _, http = start()
    body = {"prompt": PROMPT, "candidates": MANY, "n": 5}
    short = http.post("/rank", json=body | {"max_rows": 12}).json()
    whole = http.post("/rank", json=body).json()
    assert short["usage"]["rows"] <= 12
    assert (short["proven"] < 5, "max_rows (12)" in short["warning"]) == (True, True)
    assert (whole["proven"], "warning" in whole) == (5, False)
    metrics = http.get("/metrics").text
    assert "hornbeam_rank_unproven_total 1.0" in metrics
    rows = short["usage"]["rows"] + whole["usage"]["rows"]
    assert f"hornbeam_rank_rows_sum {rows}.0" in metrics


@pytest.mark.parametrize(
    ("body", "status", "param", "words"),
    [
        ({}, 400, "catalog", "either catalog"),
        ({"catalog": "cities", "candidates": ["a"]}, 400, "catalog", "either catalog"),
        ({"catalog": ["a"]}, 400, "catalog", "as candidates"),
        ({"catalog": "citys"}, 404, None, "cities"),
        ({"candidates": []}, 400, "candidates", "at least one"),
        ({"candidates": ["a", ""]}, 400, "candidates", "candidates[1]"),
        ({"candidates": ["a"], "beam_width": 4}, 400, "beam_width", "set n"),
        ({"candidates": ["a"], "n": 0}, 400, "n", "between 1"),
        ({"candidates": ["a"], "end": "stop"}, 400, "end", "boundary"),
        ({"candidates": ["a"], "exclude": ["a"]}, 422, "exclude", "No entry"),
    ],
)
def test_a_bad_request_says_what_to_send(http, body, status, param, words):
    response = http.post("/rank", json={"prompt": "In"} | body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (status, param)
    assert words in error["message"]


def test_every_other_field_of_generate_is_refused_by_name(http):
    for name in GenerateRequest.model_fields.keys() - RankRequest.model_fields.keys():
        response = http.post("/rank", json={"prompt": "In", "candidates": ["a"], name: True})
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_a_ranking_that_times_out_is_withdrawn(start, gate):
    service, http = start(request_timeout=0.3)
    held = http.post("/generate", json={"prompt": "a", "logits_processors": [gate.processor]})
    gate.wait_until_held()
    ranked = http.post("/rank", json={"prompt": PROMPT, "candidates": ENTRIES})
    assert (held.status_code, ranked.status_code) == (504, 504)
    gate.open()
    stats = service.engine.stats
    wait_for(lambda: stats().requests_waiting == stats().requests_running == 0)
    assert stats().cache_tokens_used == 0


def test_the_command_equals_the_route(rank, model, tmp_path, monkeypatch, capsys):
    def run(*flags):
        engine = ["--dtype", "float64", "--cache-tokens", "1024"]
        monkeypatch.setattr(sys, "argv", ["hornbeam", "rank", str(model), "In", *flags, *engine])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code or capsys.readouterr().out

    labels = ["007", "true", "[bold]\x1b[2J"]
    (path := tmp_path / "labels.txt").write_text("\n".join(labels))
    printed = json.loads(run("--catalog", f"labels={path}", "--exclude", "true", "--json"))
    expected = rank(prompt="In", candidates=labels, exclude=["true"])["results"]
    assert [r["entry"] for r in printed["results"]] == [r["entry"] for r in expected]
    table = run(*(word for label in labels for word in ("--candidates", label)))
    assert ("'007'" in table, "\x1b" in table, "3 proven" in table) == (True, False, True)
    assert "either --catalog" in run()
