import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.server import events

PROMPT = "The capital of France is"


def stream(http, **body):
    with http.stream("POST", "/generate", json=body | {"stream": True}) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        return list(events(response))


def test_beams_equal_transformers(generate, tokenizer, reference):
    ids = tokenizer(PROMPT).input_ids
    expected = reference.generate(
        torch.tensor([ids]),
        num_beams=4,
        num_return_sequences=4,
        max_new_tokens=6,
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
    )
    response = generate(prompt=PROMPT, beam_width=4, max_tokens=6)
    outputs = response["outputs"]
    for output, sequence in zip(outputs, expected.sequences[:, len(ids) :].tolist(), strict=True):
        assert output["token_ids"] == sequence[: len(output["token_ids"])]
    scores = [output["score"] for output in outputs]
    assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=1e-4)
    assert response["usage"]["prompt_tokens"] == len(ids)
    assert response["usage"]["completion_tokens"] == sum(len(o["token_ids"]) for o in outputs)


def test_concurrent_requests_equal_their_solo_runs(generate):
    def tokens(body):
        outputs = generate(**{"prompt": PROMPT, "max_tokens": 8} | body)["outputs"]
        return [output["token_ids"] for output in outputs]

    def banning(token):
        ban = {"name": "ban_tokens", "args": {"ids": [token]}}
        return {"beam_width": 3, "logits_processors": [ban, "slow"]}

    best = tokens({"beam_width": 3})[0]
    samples = {"n": 4, "temperature": 1, "seed": 7}
    bodies = [banning(best[0]), banning(best[1]), {}, {"prompt": PROMPT * 20}, samples]
    solo = list(map(tokens, bodies))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(tokens, [*bodies, {"n": 2, "temperature": 1}]))[:-1] == solo
    assert best not in (solo[0][0], solo[1][0])
    assert len(set(map(tuple, solo[-1]))) == 4


def test_only_legal_outputs_come_back(http, generate):
    body = {"prompt": PROMPT, "beam_width": 8.0, "max_tokens": 1, "allowed_token_ids": [5, 6]}
    assert sorted(output["token_ids"] for output in generate(**body)["outputs"]) == [[5], [6]]
    ban = {"name": "ban_tokens", "args": {"ids": [5, 6]}}
    response = http.post("/generate", json=body | {"logits_processors": [ban]})
    assert (response.status_code, response.json()["error"]["code"]) == (422, "no_legal_output")


def test_keys_that_do_not_apply_are_left_out(generate):
    response = generate(prompt=PROMPT, beam_width=2, max_tokens=2)
    assert set(response) == {"id", "model", "model_version", "outputs", "proven", "usage"}
    assert response["model"] == "tiny"
    assert set(response["outputs"][0]) == {
        *("text", "token_ids", "score", "cumulative_logprob", "finish_reason")
    }


def test_logprobs_sum_to_the_cumulative_value(generate):
    [output] = generate(prompt=PROMPT, beam_width=3, n=1, max_tokens=5, logprobs=2)["outputs"]
    assert [token["id"] for token in output["logprobs"]] == output["token_ids"]
    total = sum(token["logprob"] for token in output["logprobs"])
    assert total == pytest.approx(output["cumulative_logprob"], abs=1e-4)
    assert {len(token["top"]) for token in output["logprobs"]} == {2}


def test_messages_are_rendered_by_the_template(generate, tokenizer):
    messages = [{"role": "user", "content": "Hello"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    chat = generate(messages=messages, max_tokens=4)
    assert chat["usage"]["prompt_tokens"] == len(ids)
    assert chat["outputs"][0]["text"] == generate(prompt=ids, max_tokens=4)["outputs"][0]["text"]


def test_trace_holds_the_best_path(generate):
    response = generate(prompt=PROMPT, beam_width=3, max_tokens=4, ignore_eos=True, trace=True)
    *steps, last = response["trace"]
    node = max(last["finished"], key=lambda node: node["score"])
    path = [node["id"]]
    for step in reversed(steps):
        node = step["kept"][node["parent"]]
        path.insert(0, node["id"])
    assert path == response["outputs"][0]["token_ids"]


def test_cache_salt_keeps_tenants_apart(generate):
    def cached(salt):
        return generate(prompt=PROMPT * 4, max_tokens=1, cache_salt=salt)["usage"]["cached_tokens"]

    assert cached("one") == 0
    assert cached("one") > 0
    assert cached("two") == 0


def test_prediction_is_counted_and_changes_nothing(generate):
    body = {"prompt": PROMPT, "max_tokens": 24, "allowed_token_ids": None}
    body["logits_processors"] = [{"name": "regex", "args": {"pattern": "[a-z]{40}"}}]
    [plain] = generate(**body)["outputs"]
    drafted = generate(**body, prediction=plain["text"])
    assert drafted["outputs"][0]["token_ids"] == plain["token_ids"]
    assert 0 < drafted["usage"]["accepted_tokens"] <= drafted["usage"]["drafted_tokens"]


@pytest.mark.parametrize("search", [{"beam_width": 4}, {"n": 3, "temperature": 1, "seed": 5}])
def test_streamed_equals_unstreamed(http, generate, search):
    body = {"prompt": PROMPT, "max_tokens": 12, "logits_processors": ["slow"], **search}
    *progress, last, done = stream(http, **body)
    expected = generate(**body)["outputs"]
    assert done == "[DONE]"
    assert [o["token_ids"] for o in last["outputs"]] == [o["token_ids"] for o in expected]
    for index, output in enumerate(expected if "n" in search else expected[:1]):
        deltas = [event["delta"] for event in progress if event.get("index", 0) == index]
        assert "".join(deltas) == output["text"]
    assert all(("index" in event) == ("n" in search) for event in progress)


def test_steps_within_the_interval_share_an_event_and_the_end_does_not_wait(start):
    _, http = start(stream_interval=3600)
    body = {"prompt": PROMPT, "max_tokens": 8, "ignore_eos": True, "logits_processors": ["slow"]}
    *progress, last, _ = stream(http, **body)
    assert len(progress) <= 2
    assert "".join(event["delta"] for event in progress) == last["outputs"][0]["text"]


def test_failure_in_mid_stream_ends_with_an_error_event(http):
    failing = {"name": "fail_at", "args": {"length": 6}}
    body = {"prompt": [5, 6, 7], "ignore_eos": True, "logits_processors": ["slow", failing]}
    assert stream(http, **body)[-1]["error"]["code"] == "plugin_error"


def test_processors_are_listed_with_their_arguments(http):
    listed = {info["name"]: info for info in http.get("/processors").json()["processors"]}
    assert {"no_repeat_ngram", "ban_tokens", "regex", "catalog", "slow"} <= set(listed)
    assert "size" in listed["no_repeat_ngram"]["arguments"]["properties"]


def test_catalog_is_put_used_replaced_and_deleted(http, generate):
    def entries():
        catalog = {"name": "catalog", "args": {"name": "pets"}}
        response = generate(prompt=PROMPT, beam_width=8, logits_processors=[catalog])
        return {output["entry"] for output in response["outputs"]}

    assert http.put("/catalogs/pets", json={"entries": ["cat", "dog"]}).json()["entries"] == 2
    assert entries() == {"cat", "dog"}
    refused = http.put("/catalogs/pets", json={"entries": ["eel", ""]})
    assert (refused.status_code, "entries[1]" in refused.text) == (400, True)
    assert entries() == {"cat", "dog"}
    http.put("/catalogs/pets", json={"entries": [{"id": 7, "text": "eel"}]})
    assert entries() == {7}
    assert "pets" in [info["name"] for info in http.get("/catalogs").json()["catalogs"]]
    assert http.delete("/catalogs/pets").status_code == 200
    assert http.get("/catalogs/pets").json()["error"]["code"] == "catalog_not_found"


def test_ids_that_share_tokens_are_all_reported(generate):
    catalog = {"name": "catalog", "args": {"name": "cities"}}
    response = generate(prompt=PROMPT, beam_width=4, logits_processors=[catalog])
    assert sorted(o["entries"] for o in response["outputs"]) == [["Q60"], ["Q90", "Q830149"]]
    assert response["proven"] == 2


def test_tokenizer_routes_agree_with_transformers(http, tokenizer):
    text = "naïve 🌳"
    assert http.post("/tokenize", json={"prompt": text}).json()["tokens"] == tokenizer.encode(text)
    body = {"prompt": text, "add_special_tokens": False, "return_token_strs": True}
    bare = http.post("/tokenize", json=body).json()
    assert bare["token_strs"] == tokenizer.tokenize(text)
    assert http.post("/detokenize", json={"tokens": bare["tokens"]}).json() == {"prompt": text}
    assert http.get("/tokenizer_info").json()["eos_token"] == tokenizer.eos_token


def test_template_that_writes_bos_gives_one_bos(start, tokenizer, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ bos_token }}{{ greeting }}{{ messages[0].content }}")
    _, http = start(chat_template=template)
    chat = {
        "messages": [{"role": "user", "content": "b"}],
        "chat_template_kwargs": {"greeting": "a"},
    }
    expected = [tokenizer.bos_token_id, *tokenizer.encode("ab", add_special_tokens=False)]
    assert http.post("/tokenize", json=chat).json()["tokens"] == expected
    usage = http.post("/v1/chat/completions", json=chat | {"max_tokens": 1}).json()["usage"]
    assert usage["prompt_tokens"] == len(expected)


def test_slow_work_runs_off_the_event_loop(start, monkeypatch):
    service, http = start()
    vocabulary, on_loop = service.engine.vocabulary, []

    def watched(method):
        def call(*args, **kwargs):
            on_loop.append(asyncio._get_running_loop() is not None)
            return method(*args, **kwargs)

        return call

    for name in ("encode_prompt", "spell_all"):  # Catalogs and grammars go through the second.
        monkeypatch.setattr(vocabulary, name, watched(getattr(vocabulary, name)))
    options = {"stream": True, "stream_options": {"continuous_usage_stats": True}, "echo": True}
    for method, path, body in (
        ("PUT", "/catalogs/a", {"entries": ["a"]}),
        ("POST", "/tokenize", {"prompt": "a"}),
        ("POST", "/v1/completions", {"prompt": "a", "structured_outputs": {"regex": "ab"}}),
        ("POST", "/v1/completions", {"prompt": "a", **options}),
    ):
        on_loop.clear()
        assert http.request(method, path, json=body).status_code == 200
        assert set(on_loop) == {False}
