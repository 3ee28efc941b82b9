"""Languages, truncation, `constrain_after` and stochastic beams reach the engine on every route."""

import pytest

CITIES = {"name": "catalog", "args": {"entries": ["Paris", "Rome", "New York"]}}
TEXT = "The capital of France is Paris, and New York City is"
ROUTES = {
    "/generate": {"prompt": TEXT, "max_tokens": 2},
    "/rank": {"prompt": TEXT, "candidates": ["a", "b"]},
    "/v1/completions": {"prompt": TEXT, "max_tokens": 2},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 2},
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_truncates_and_reads_languages(http, route):
    answer = http.post(route, json=ROUTES[route] | {"truncate_prompt_tokens": 3}).json()
    assert answer["usage"]["prompt_tokens"] == 3
    for field in "source_language", "target_language":
        refusal = http.post(route, json=ROUTES[route] | {field: "de"})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, field)
        assert "language codes" in refusal.json()["error"]["message"]


def test_an_echo_is_of_the_tokens_that_were_kept(http, tokenizer):
    body = {"prompt": TEXT, "max_tokens": 0, "echo": True, "logprobs": 0}
    (choice,) = http.post("/v1/completions", json=body | {"truncate_prompt_tokens": 3}).json()[
        "choices"
    ]
    kept = tokenizer.decode(tokenizer.encode(TEXT)[-3:])
    assert choice["text"] == "".join(choice["logprobs"]["tokens"]) == kept


def test_completions_think_and_draw_as_generate_does(http, generate):
    body = {"prompt": TEXT, "beam_width": 3, "n": 3, "stochastic_beams": True, "seed": 4}
    body |= {"constrain_after": "</think>", "max_free_tokens": 2, "logits_processors": [CITIES]}
    expected = generate(**body)
    assert expected["proven"] is None
    assert all(o["text"].endswith(f"</think>{o['entry']}") for o in expected["outputs"])
    choices = http.post("/v1/completions", json=body).json()["choices"]
    assert [c["text"] for c in choices] == [o["text"] for o in expected["outputs"]]
