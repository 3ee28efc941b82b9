"""Added tokens, and checkpoints with no tokenizer, over HTTP."""

import json

from tests.tiny import save_model
from tests.vocabularies import save_recommender

INDEX = {"7": ["<a_1>", "<b_2>"], "8": ["<item_1>", "<item_2>"]}


def asking(name, /, **args):
    return {"logits_processors": [{"name": name, "args": args}]}


def test_an_index_is_uploaded_described_and_answered_with_its_special_tokens(start, tmp_path):
    _, http = start(model=save_recommender(tmp_path, "sentencepiece", "t5"))
    upload = {"entries": INDEX | {"9": "日本"}}
    refusal = http.put("/catalogs/items", json=upload)
    assert (refusal.status_code, "entries['9']" in refusal.text) == (400, True)
    info = http.put("/catalogs/items", json=upload | {"skip_unspellable": True}).json()
    assert (info["entries"], info["skipped"], info["skipped_sample"]) == (2, 1, ["日本"])
    assert info["sample"] == {"": INDEX["7"], " ": INDEX["7"]}

    body = {"prompt": "Next item:", "beam_width": 2}
    for args in {"name": "items"}, {"entries": INDEX}:
        outputs = http.post("/generate", json=body | asking("catalog", **args)).json()["outputs"]
        assert {o["entry"]: o["text"] for o in outputs} == {i: "".join(t) for i, t in INDEX.items()}

    body = {"prompt": "Next", "max_tokens": 2} | asking(
        "force_prefix", tokens=["<item_1>", "<a_1>"]
    )
    for skip, text in (True, "<a_1>"), (False, "<item_1><a_1>"):
        body["skip_special_tokens"] = skip
        assert http.post("/generate", json=body).json()["outputs"][0]["text"] == text
        events = http.post("/v1/completions", json=body | {"stream": True}).text.split("data: ")
        assert "".join(json.loads(e)["choices"][0]["text"] for e in events[1:-1]) == text


def test_a_checkpoint_without_a_tokenizer_refuses_text_by_name(start, tmp_path):
    save_model(tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    _, http = start(model=str(tmp_path))
    ids = {"prompt": [5, 6], "max_tokens": 2}
    for path, body, name in [
        ("/generate", {"prompt": "a"}, "prompt"),
        ("/generate", ids | {"stop": "a"}, "stop"),
        ("/generate", ids | {"prediction": "a"}, "prediction"),
        ("/generate", ids | asking("catalog", entries=[[5], "a"]), "entries[1]"),
        ("/generate", ids | asking("catalog", entries=[["a"]]), "entries[0]"),
        ("/generate", ids | asking("force_prefix", text="a"), "force_prefix"),
        ("/generate", ids | asking("force_prefix", tokens=["a"]), "force_prefix"),
        ("/generate", ids | asking("require", phrases=["a"]), "require"),
        ("/generate", ids | asking("bad_words", words=["a"]), "bad_words"),
        ("/generate", ids | asking("regex", pattern="a"), "regex"),
        ("/v1/completions", ids | {"echo": True}, "echo"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "messages"),
        ("/tokenize", {"prompt": "a"}, "prompt"),
        ("/detokenize", {"tokens": [5]}, "/detokenize"),
    ]:
        response = http.post(path, json=body)
        message = response.json()["error"]["message"]
        assert (response.status_code, name in message, "no tokenizer" in message) == (
            400,
            True,
            True,
        )
    assert http.get("/tokenizer_info").status_code == 400

    catalog = asking("catalog", entries={"a": [7, 8], "b": [9, 10]}, end="none", exclude=["b", "c"])
    [output] = http.post("/generate", json=ids | catalog | {"logprobs": 1}).json()["outputs"]
    assert (output["entry"], output["text"], output["logprobs"][0]["token"]) == ("a", "", "<id 7>")
