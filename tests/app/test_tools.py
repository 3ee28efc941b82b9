"""Tool calls on the chat route. A random model is steered by a second processor."""

import json
import re
from typing import Literal

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from hornbeam.app.wire.answer import AnswerReader
from hornbeam.app.wire.calls import Calls
from hornbeam.engine.tokenizer.tools import PLAIN
from tests import templates
from tests.server import events
from tests.vocabularies import save_recommender

MESSAGES = [{"role": "user", "content": "Hi"}]
CITY = {"properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "look", "parameters": CITY}},
    {"type": "function", "function": {"name": "look_around"}},
]
CALLS = {("look", '{"city": "Paris"}'), ("look", '{"city": "Rome"}'), ("look_around", "{}")}
WIDE = {"beam_width": 48, "n": 48}  # more than there are outputs, so that all are found


class Look(BaseModel):
    city: Literal["Paris", "Rome"]


class Verdict(BaseModel):
    warm: bool


def steer(pattern):
    return {"logits_processors": [{"name": "regex", "args": {"pattern": pattern}}]}


def post(http, **fields):
    return http.post("/v1/chat/completions", json={"messages": MESSAGES, "tools": TOOLS} | fields)


def answers(http, **fields):
    """Each choice's text and call. The stream must say the same."""
    response = post(http, **fields)
    assert response.status_code == 200, response.text
    choices = ChatCompletion.model_validate(response.json()).choices
    whole = [(c.message.content or "", call_of(c.message), c.finish_reason) for c in choices]
    streamed = {}
    for data in list(events(post(http, **fields, stream=True)))[:-1]:
        [choice] = ChatCompletionChunk.model_validate(data).choices
        text = streamed.get(choice.index, [""])[0] + (choice.delta.content or "")
        streamed[choice.index] = text, call_of(choice.delta), choice.finish_reason
    assert list(streamed.values()) == whole
    for _, call, reason in whole:
        assert reason in ("length", "tool_calls" if call else "stop")
    return [(text, call) for text, call, _ in whole]


def call_of(message):
    [call] = message.tool_calls or [None]
    return call and (call.function.name, call.function.arguments)


def test_auto_offers_text_and_every_valid_call_to_beams(http):
    found = answers(http, **WIDE, **steer("No|(So[.] )?<tool_call>.*"))
    calls = [(text, call) for text in ("", "So.") for call in CALLS]
    assert sorted(found, key=str) == sorted([("No", None), *calls], key=str)


@pytest.mark.parametrize("text", ["a <tool_c", "<tool> b ", '{"name": "look"}', ""])
def test_text_that_only_resembles_a_call_stays_text(http, text):
    processors = [*steer(re.escape(text))["logits_processors"], "slow"]
    assert answers(http, logits_processors=processors) == [(text, None)]


def test_auto_with_a_response_format_offers_that_or_a_call(http):
    form = {"type": "json_schema", "json_schema": {"schema": {"enum": ["<tool_call>"]}}}
    expected = {('"<tool_call>"', None)} | {("", call) for call in CALLS}
    assert set(answers(http, **WIDE, response_format=form)) == expected


def test_allowed_tools_narrow_the_choice(http):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "look_around"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    found = answers(http, tool_choice=choice, **WIDE, **steer("No|<tool_call>.*"))
    assert set(found) == {("No", None), ("", ("look_around", "{}"))}


def test_a_forced_call_holds_only_declared_properties(http):
    found = answers(http, tools=TOOLS[:1], tool_choice="required", **WIDE)
    assert sorted(call for _, call in found) == sorted(c for c in CALLS if c[0] == "look")


def test_the_model_sees_tools_unless_it_may_call_none(http):
    def prompt(**fields):
        ids = post(http, max_tokens=1, return_token_ids=True, **fields).json()["prompt_token_ids"]
        return http.post("/detokenize", json={"tokens": ids}).json()["prompt"], ids

    text, ids = prompt(tool_choice="required")
    assert '"enum":["Paris","Rome"]' in text
    assert (
        http.post("/tokenize", json={"messages": MESSAGES, "tools": TOOLS}).json()["tokens"] == ids
    )
    assert prompt(tool_choice="none") == prompt(tools=[])


@pytest.fixture(scope="module")
def with_markers(tmp_path_factory):
    return save_recommender(tmp_path_factory.mktemp("markers"), "byte_fallback", "llama")


@pytest.mark.parametrize(
    ("template", "opening"),
    [
        (templates.TAGGED, "<call>"),
        (templates.BARE_JSON, r'\{"name": "'),
        (templates.MARKERS, "<item_1>"),  # a special token
        (templates.SHORT_IDS, r"\[CALLS\]"),
        (templates.NOT_JSON, "<tool_call>"),
    ],
    ids=["tagged", "bare JSON", "markers", "short ids", "not JSON"],
)
def test_a_call_has_the_templates_own_form(start, with_markers, tmp_path, template, opening):
    (path := tmp_path / "template.jinja").write_text(template)
    _, http = start(model=with_markers, chat_template=path, dtype="float64", cache_tokens=8192)
    calls = {("", call) for call in CALLS}
    # A special token is legal in free text only where a pattern names it.
    pattern = f"No|{opening}(?s:.|<item_2>)*"
    assert set(answers(http, **WIDE, **steer(pattern))) == calls | {("No", None)}
    assert set(answers(http, **WIDE, tool_choice="required")) == calls

    message = post(http, tool_choice="required").json()["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Warm"}
    second = {"messages": [*MESSAGES, message, result], "tools": TOOLS[1:]}
    assert answers(http, **second, **steer("No")) == [("No", None)]


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdk_holds_a_conversation_with_a_call_and_a_parsed_answer(client, stream):
    tool = openai.pydantic_function_tool(Look, name="look")
    tool["function"]["parameters"] = CITY | {"additionalProperties": False}  # short enough to fit

    def turn(messages, pattern):
        fields = {
            "model": "tiny",
            "messages": messages,
            "tools": [tool],
            "response_format": Verdict,
        }
        fields["extra_body"] = {"beam_width": 2, **steer(pattern)}
        if not stream:
            completion = client.chat.completions.parse(**fields)
        else:
            with client.chat.completions.stream(**fields) as pieces:
                for chunk in (piece.chunk for piece in pieces if piece.type == "chunk"):
                    ChatCompletionChunk.model_validate(chunk.to_dict())
                completion = pieces.get_final_completion()
        ChatCompletion.model_validate(completion.to_dict(warnings=False))
        return completion.choices[0].message

    message = turn(MESSAGES, "<.*")
    [call] = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Look)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Warm"}
    answer = turn([*MESSAGES, message, result], r"\{.*")
    assert isinstance(answer.parsed, Verdict)
    for earlier in message, answer:
        history = [*MESSAGES, earlier.model_dump(warnings=False), *MESSAGES]
        assert client.chat.completions.create(model="tiny", messages=history, max_tokens=1).choices


def test_a_call_that_was_cut_off_can_be_sent_back(http):
    [choice] = post(http, tools=TOOLS[:1], tool_choice="required", max_tokens=7).json()["choices"]
    assert choice["finish_reason"] == "length"
    with pytest.raises(json.JSONDecodeError):
        json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])
    response = post(http, messages=[*MESSAGES, choice["message"], *MESSAGES], max_tokens=1)
    assert response.status_code == 200


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"name": "string"}}, "properties.name must be a schema"),
        (
            {"properties": {"name": {"pattern": "(?!a)"}}},
            "properties.name.pattern cannot be enforced: look-around",
        ),
    ],
)
def test_a_schemas_error_names_its_field_and_the_property(http, schema, message):
    bad = {"type": "function", "function": {"name": "bad", "parameters": schema}}
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    for param, fields in (
        ("tools[1].function.parameters", {"tools": [TOOLS[1], bad]}),
        ("response_format", {"response_format": form}),
        ("response_format", {"response_format": form, "tools": []}),
    ):
        error = post(http, **fields).json()["error"]
        assert error["param"] == param
        assert error["message"].startswith(f"{param}: {message}")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_is_read_only_after_the_reasoning(http, choice):
    thought = {"name": "force_prefix", "args": {"text": "<think>A <tool_call>?</think>"}}
    fields = {"constrain_after": "</think>", "tool_choice": choice, "beam_width": 2}
    fields["logits_processors"] = [thought, *steer("<tool_call>.*")["logits_processors"]]
    [(text, call)] = answers(http, **fields)
    assert (text, call in CALLS) == ("", True)
    whole = post(http, **fields).json()["choices"][0]["message"]
    *chunks, _ = events(post(http, **fields, stream=True))
    streamed = "".join(c["choices"][0]["delta"].get("reasoning_content", "") for c in chunks)
    assert whole["reasoning_content"] == streamed == "A <tool_call>?"


PARTS = ["a", " ", "\n", "<", "<tool", "_call>", "<think>", "</think>", PLAIN.write("f", "{}")]


@given(
    st.lists(st.sampled_from(PARTS)),
    st.integers(1, 20),
    st.booleans(),
    st.sampled_from([None, "</think>", "\n</think>\n"]),
    st.booleans(),
)
def test_an_output_reads_the_same_in_pieces_of_any_size(
    parts, size, may_follow_text, marker, is_bare
):
    text, calls = "".join(parts), Calls(PLAIN, False, may_follow_text)
    at_once, reader = (AnswerReader(calls, marker, is_bare) for _ in range(2))
    whole = at_once.read(text, "length")
    said = [reader.read(text[at : at + size]) for at in range(0, len(text), size)]
    said.append(reader.read("", "length"))
    assert "".join(piece.reasoning for piece in said) == whole.reasoning
    assert ("".join(piece.text for piece in said), said[-1].call) == (whole.text, whole.call)
