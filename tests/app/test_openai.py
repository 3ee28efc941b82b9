import asyncio
import json
import re
from collections import Counter

import jsonschema
import openai
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server import events

# The client marks its completions route so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PROMPT = "The capital of France is"
MESSAGES = [{"role": "user", "content": "Hello"}]
SPELLINGS = [
    {"beam_width": 4},
    {"num_beams": 4},
    {"use_beam_search": True, "best_of": 4},
]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Paris", "Rome"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "look_up", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "give_up"}},
]


def regex(pattern):
    return {"logits_processors": [{"name": "regex", "args": {"pattern": pattern}}]}


def texts_of(choices):
    """By index, from whole choices or from those of chunks."""
    texts = {}
    for choice in choices:
        message = getattr(choice, "message", None) or getattr(choice, "delta", None)
        texts[choice.index] = texts.get(choice.index, "") + (
            message.content if message else choice.text
        )
    return [texts[index] for index in range(len(texts))]


@pytest.fixture
def complete(client):
    def complete(prompt=PROMPT, stream=False, **fields):
        return client.completions.create(
            model="tiny", prompt=prompt, stream=stream, extra_body=fields
        )

    return complete


@pytest.fixture
def chat(client):
    def chat(messages=MESSAGES, stream=False, **fields):
        return client.chat.completions.create(
            model="tiny", messages=messages, stream=stream, extra_body=fields
        )

    return chat


@pytest.mark.parametrize("beams", SPELLINGS)
def test_each_spelling_of_beams_equals_generate(complete, chat, generate, beams):
    size = {"n": 2, "max_tokens": 6}
    for create, kind, prompt in (
        (complete, Completion, {"prompt": PROMPT}),
        (chat, ChatCompletion, {"messages": MESSAGES}),
    ):
        expected = generate(**prompt, **size, beam_width=4)["outputs"]
        response = create(**size, **beams)
        kind.model_validate(response.to_dict())
        assert texts_of(response.choices) == [output["text"] for output in expected]
        assert [c.score for c in response.choices] == pytest.approx([o["score"] for o in expected])
        chunks = create(**size, **beams, stream=True)
        assert texts_of(chunk.choices[0] for chunk in chunks) == texts_of(response.choices)


@pytest.mark.parametrize("beams", [*SPELLINGS, {"use_beam_search": True}])
def test_async_client(server, generate, beams):
    async def run(route, **prompt):
        arguments = {"model": "tiny", "n": 4, "max_tokens": 5, "extra_body": beams, **prompt}
        whole = await route.create(**arguments)
        pieces = [chunk.choices[0] async for chunk in await route.create(**arguments, stream=True)]
        expected = generate(**prompt, beam_width=4, max_tokens=5)["outputs"]
        assert texts_of(whole.choices) == texts_of(pieces) == [o["text"] for o in expected]

    async def main():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            await run(client.completions, prompt=PROMPT)
            await run(client.chat.completions, messages=MESSAGES)

    asyncio.run(main())


def test_defaults_are_one_sample_of_16_tokens(complete, generate):
    [choice] = complete(seed=3, ignore_eos=True).choices
    [output] = generate(prompt=PROMPT, seed=3, ignore_eos=True, temperature=1, max_tokens=16)[
        "outputs"
    ]
    assert (choice.text, choice.finish_reason) == (output["text"], "length")


def test_best_of_returns_the_best_samples(complete):
    samples = complete(n=6, seed=1).choices
    best = sorted(samples, key=lambda choice: -choice.score)[:2]
    assert texts_of(complete(n=2, best_of=6, seed=1).choices) == [choice.text for choice in best]


def test_chunks_validate_and_end_with_usage(chat):
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"n": 2, "seed": 1, "max_completion_tokens": 5, "ignore_eos": True}
    *chunks, last = chat(**fields, stream=True, stream_options=options)
    for chunk in (*chunks, last):
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert (last.choices, last.usage.completion_tokens) == ([], 10)
    assert chunks[-1].usage.total_tokens == last.usage.total_tokens
    assert Counter(chunk.choices[0].finish_reason for chunk in chunks)["length"] == 2
    assert Counter(chunk.choices[0].delta.role for chunk in chunks)["assistant"] == 2
    assert texts_of(chunk.choices[0] for chunk in chunks) == texts_of(chat(**fields).choices)


def test_stop_takes_effect_under_beams(complete):
    [choice] = complete(beam_width=3, stop="cd", min_tokens=3, **regex("ab(cdef)?")).choices
    assert (choice.text, choice.finish_reason) == ("ab", "stop")


def test_logit_bias_and_min_tokens_take_effect_under_beams(complete, tokenizer):
    ends_at_once = {"beam_width": 3, "logit_bias": {tokenizer.eos_token_id: 100}}
    assert complete(**ends_at_once).usage.completion_tokens == 1
    assert complete(**ends_at_once, min_tokens=4).usage.completion_tokens == 5


@pytest.mark.parametrize(
    ("penalty", "cost"),
    [
        ({"presence_penalty": 2}, lambda values: 2 * 3),
        ({"frequency_penalty": 2}, lambda values: 2 * (1 + 2 + 3)),
        ({"repetition_penalty": 2}, lambda values: -sum(values[1:])),
    ],
)
def test_each_penalty_takes_effect_under_beams(complete, tokenizer, penalty, cost):
    only = tokenizer.encode("z", add_special_tokens=False)
    fields = {"beam_width": 2, "max_tokens": 4, "allowed_token_ids": only, "logprobs": 0}
    [choice] = complete(**fields, **penalty).choices
    values = choice.logprobs.token_logprobs
    assert choice.score == pytest.approx((sum(values) - cost(values)) / 4, abs=1e-4)


def test_response_format_takes_effect_under_beams(chat):
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
    texts = texts_of(chat(beam_width=8, n=2, response_format=form).choices)
    assert len(set(texts)) == 2
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    [choice] = chat(beam_width=2, max_tokens=3, response_format={"type": "json_object"}).choices
    assert choice.message.content.startswith("{")


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"regex": r"\d{3}"}, "[0-9]{3}"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
        ({"json_object": True}, r"(?s)\{.*"),
    ],
)
def test_structured_outputs(complete, outputs, pattern):
    assert re.fullmatch(pattern, complete(structured_outputs=outputs).choices[0].text)


def test_named_tool_is_called_and_its_answer_can_be_sent_back(chat):
    named = {"type": "function", "function": {"name": "look_up"}}
    response = chat(tools=TOOLS, tool_choice=named)
    ChatCompletion.model_validate(response.to_dict())
    [choice] = response.choices
    [call] = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("look_up", "tool_calls")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    answer = {"role": "tool", "tool_call_id": call.id, "content": "42"}
    assert chat([*MESSAGES, choice.message, answer], max_tokens=1).usage.completion_tokens == 1


def test_required_tool_choice_reaches_every_tool(chat):
    chunks = chat(tools=TOOLS, tool_choice="required", beam_width=16, n=5, stream=True)
    calls = [chunk.choices[0].delta.tool_calls[0].function for chunk in chunks]
    assert Counter(call.name for call in calls) == {"look_up": 4, "give_up": 1}
    for call in calls:
        schema = SCHEMA if call.name == "look_up" else {"const": {}}
        jsonschema.validate(json.loads(call.arguments), schema)


def test_text_parts_and_a_continued_message(chat, tokenizer):
    messages = [*MESSAGES, {"role": "assistant", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(messages, continue_final_message=True, return_dict=False)
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    assert chat(parts, continue_final_message=True, max_tokens=1).usage.prompt_tokens == len(ids)


def test_top_logprobs_under_a_mask_are_strict_json(http):
    body = {"messages": MESSAGES, "logprobs": True, "top_logprobs": 20, **regex("a")}
    response = http.post("/v1/chat/completions", json=body)
    assert not re.search("Infinity|NaN", response.text)
    top = response.json()["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert [type(token["logprob"]) for token in top] == [float] * 20


@pytest.mark.parametrize("width", [1, 3])
def test_emoji_over_several_tokens_streams_whole(chat, width):
    processors = [*regex("a🌳b")["logits_processors"], "slow"]
    chunks = chat(stream=True, logprobs=True, beam_width=width, logits_processors=processors)
    choices = [chunk.choices[0] for chunk in chunks]
    tokens = [token for choice in choices for token in choice.logprobs.content]
    assert len(tokens) > 4
    assert texts_of(choices) == ["a🌳b"]
    assert b"".join(bytes(token.bytes) for token in tokens) == "a🌳b".encode()


def test_echo_scores_the_prompt_the_same_twice(complete, tokenizer, reference):
    prompt = "An echo that the prefix cache could answer. " * 2
    ids = torch.tensor(tokenizer.encode(prompt))
    with torch.no_grad():
        expected = reference(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    complete(prompt, max_tokens=1)
    for _ in range(2):
        [choice] = complete(prompt, echo=True, logprobs=1, max_tokens=0).choices
        assert choice.text == prompt
        assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected[:, 0], abs=1e-4)


def test_streamed_echo_equals_unstreamed(complete):
    fields = {"echo": True, "logprobs": 0, "n": 2, "seed": 1, **regex("[a-z]{5}")}
    pieces = [chunk.choices[0] for chunk in complete(**fields, stream=True)]
    for choice in complete(**fields).choices:
        own = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        offsets = [offset for piece in own for offset in piece.logprobs.text_offset]
        assert offsets == choice.logprobs.text_offset
        assert choice.text[offsets[-2] :] == choice.logprobs.tokens[-2]


@pytest.mark.parametrize("stream", [False, True])
def test_choice_i_belongs_to_prompt_i_over_n(http, tokenizer, stream):
    a, b = (tokenizer.encode(text, add_special_tokens=False)[0] for text in "ab")
    # After the first prompt, which holds "a", only "b" is legal.
    body = {"prompt": [[a], [a + 2]], "n": 2, "beam_width": 2, "max_tokens": 1, "stream": stream}
    body |= {"allowed_token_ids": [a, b]}
    body |= {"logits_processors": [{"name": "no_repeat_ngram", "args": {"size": 1}}]}
    with http.stream("POST", "/v1/completions", json=body) as response:
        parts = list(events(response))[:-1] if stream else [json.loads(response.read())]
    choices = [choice for part in parts for choice in part["choices"]]
    texts = ["".join(c["text"] for c in choices if c["index"] == index) for index in range(4)]
    assert (texts[:2], sorted(texts[2:])) == (["b", ""], ["a", "b"])
    assert [c["index"] for c in choices if c["finish_reason"] and c["score"] is None] == [1]


def test_one_prompt_gets_no_filler_and_a_catalog_sets_the_length(complete):
    entry = "an entry that is far longer than sixteen tokens, in any small vocabulary at all"
    catalog = {"name": "catalog", "args": {"entries": [entry]}}
    [choice] = complete(n=3, beam_width=3, logits_processors=[catalog]).choices
    assert (choice.entry, choice.finish_reason, choice.proven) == (entry, "stop", 1)


def test_prediction_is_counted(chat):
    fields = {"temperature": 0, "max_tokens": 24, **regex("[a-z]{40}")}
    [text] = texts_of(chat(**fields).choices)
    response = chat(**fields, prediction={"type": "content", "content": text})
    assert texts_of(response.choices) == [text]
    assert response.usage.completion_tokens_details.accepted_prediction_tokens > 0


def test_labels_nulls_and_neutral_values_change_nothing(chat):
    extras = {"user": "me", "metadata": {"a": "b"}, "store": False, "stop": None, "audio": None}
    extras |= {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}}
    extras |= {"stop": "", "prompt_cache_retention": "24h"}
    fields = {"seed": 1, "max_tokens": 4}
    assert texts_of(chat(**fields, **extras).choices) == texts_of(chat(**fields).choices)


def test_what_clients_add_to_a_history_changes_nothing(chat):
    hint, answer = {"cache_control": {"type": "ephemeral"}}, {"role": "assistant", "content": "Hi"}
    echoed = {"tool_calls": [], "parsed": {"a": 1}, "reasoning_content": "Hm", "annotations": []}
    question = {"role": "user", "content": [{"type": "text", "text": "Hello", **hint}], **hint}
    fields = {"seed": 1, "max_tokens": 4}
    expected = texts_of(chat([*MESSAGES, answer, *MESSAGES], **fields).choices)
    assert texts_of(chat([question, answer | echoed, question], **fields).choices) == expected


def test_stochastic_beams_are_as_wide_as_n(complete, generate):
    fields = {"stochastic_beams": True, "n": 3, "seed": 1, "max_tokens": 4}
    expected = generate(prompt=PROMPT, beam_width=3, **fields)["outputs"]
    assert texts_of(complete(**fields).choices) == [output["text"] for output in expected]


def test_top_p_0_is_greedy(complete):
    assert texts_of(complete(top_p=0).choices) == texts_of(complete(temperature=0).choices)


def test_prompt_logprobs_have_vllms_shape(complete, chat, tokenizer, reference):
    rendered = tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_dict=False
    )
    fields = {"prompt_logprobs": 2, "max_tokens": 1}
    for ids, (first, *rest) in (
        (tokenizer.encode(PROMPT), complete(**fields).choices[0].prompt_logprobs),
        (rendered, chat(**fields).prompt_logprobs),
    ):
        with torch.no_grad():
            rows = reference(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        assert first is None
        for token, row, found in zip(ids[1:], rows, rest, strict=True):
            best = row.topk(2).indices.tolist()
            assert {int(key): value["rank"] for key, value in found.items()} == (
                {token: None} | {best[0]: 1, best[1]: 2}
            )
            assert found[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-4)


@pytest.mark.parametrize("beams", [{}, {"beam_width": 3}])
def test_return_token_ids(complete, chat, generate, http, beams):
    fields = {"n": 2, "seed": 1, "temperature": 1, "max_tokens": 6, **beams}
    for create, prompt in (complete, {"prompt": PROMPT}), (chat, {"messages": MESSAGES}):
        outputs = sorted(generate(**prompt, **fields)["outputs"], key=lambda o: o.get("index", 0))
        whole = create(**fields, return_token_ids=True)
        chunks = list(create(**fields, return_token_ids=True, stream=True))
        for index, output in enumerate(outputs):
            own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
            streamed = [token for choice in own for token in choice.token_ids]
            assert whole.choices[index].token_ids == streamed == output["token_ids"]
        for part in whole, chunks[0]:
            ids = (part if create is chat else part.choices[0]).prompt_token_ids
            assert ids == http.post("/tokenize", json=prompt).json()["tokens"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0]"),
        ({"tools": TOOLS, "structured_outputs": {"regex": "a"}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"store": True}, "store"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"beam_width": 2, "num_beams": 3}, "num_beams"),
        ({"best_of": 3, "stream": True}, "best_of"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
        ({"structured_outputs": {"grammar": "x"}}, "structured_outputs.grammar"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(chat, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(**fields)
    assert caught.value.param == param


def test_client_raises_the_right_exceptions(client, complete):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError, match="tiny"):
        client.completions.create(model="tinny", prompt=PROMPT)
    with pytest.raises(openai.UnprocessableEntityError, match="json_schema and min_tokens 20"):
        complete(min_tokens=20, max_tokens=30, structured_outputs={"json": {"type": "boolean"}})
    with pytest.raises(openai.InternalServerError, match="fail_at"):
        complete(logits_processors=["fail_at"])
    with pytest.raises(openai.APIError, match="fail_at"):
        list(complete([PROMPT, PROMPT], logits_processors=["fail_at"], stream=True))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("asked", [{"prompt": PROMPT}, {"messages": MESSAGES}])
def test_choices_are_the_ranking_of_their_texts(http, asked, stream):
    topics = ["Paris", "New York", "New York City", "the capital of France", "x"]
    ranking = http.post("/rank", json=asked | {"candidates": topics}).json()["results"]
    path = "/v1/completions" if "prompt" in asked else "/v1/chat/completions"
    body = asked | {"structured_outputs": {"choice": topics}, "n": 5, "temperature": 0}
    response = http.post(path, json=body | {"stream": stream})
    texts, scores = [""] * 5, [None] * 5
    for chunk in list(events(response))[:-1] if stream else [response.json()]:
        for choice in chunk["choices"]:
            said = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
            texts[choice["index"]] += said.get("content") or ""
            scores[choice["index"]] = choice.get("score")
    assert texts == [result["entry"] for result in ranking]
    assert scores == pytest.approx([result["score"] for result in ranking])


def test_the_prompts_of_one_seeded_request_draw_independently(client):
    asked = {"model": "tiny", "prompt": ["a"] * 6, "temperature": 2, "seed": 1, "max_tokens": 8}
    first, again = ([c.text for c in client.completions.create(**asked).choices] for _ in range(2))
    assert (first, len(set(first))) == (again, 6)
