import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.app.test_tools import CITY, Verdict, steer
from tests.server import events

EVENT = TypeAdapter(ResponseStreamEvent)
LOOK = {"type": "function", "name": "look", "parameters": CITY, "strict": True}
HI = {"role": "user", "content": "Hi"}


@pytest.fixture
def respond(http):
    """A response, whose stream must be well formed and end with the same."""

    def respond(**fields):
        body = {"input": "Hi"} | fields
        whole = http.post("/v1/responses", json=body)
        assert whole.status_code == 200, whole.text
        stream = http.post("/v1/responses", json=body | {"stream": True})
        typed = [EVENT.validate_python(data) for data in events(stream)]
        names = [line[7:] for line in stream.iter_lines() if line.startswith("event: ")]
        assert names == [event.type for event in typed]
        assert [event.sequence_number for event in typed] == list(range(len(typed)))

        response, last = Response.model_validate(whole.json()), typed[-1]
        deltas = [event for event in typed if event.type == "response.output_text.delta"]
        assert "".join(event.delta for event in deltas) == response.output_text
        assert last.type == f"response.{response.status}"
        assert gist(last.response) == gist(response)
        done = [event.item for event in typed if event.type == "response.output_item.done"]
        assert done == last.response.output
        return response, typed

    return respond


def gist(response):
    items = [(i.type, i.status, getattr(i, "arguments", None)) for i in response.output]
    return response.output_text, items, response.usage.output_tokens


def test_a_response_is_the_best_output_of_the_same_chat(respond, generate):
    messages = [{"role": "system", "content": "Be brief."}, HI]
    expected = generate(messages=messages, beam_width=4, n=1, max_tokens=6)
    response, _ = respond(instructions="Be brief.", beam_width=4, max_output_tokens=6)
    [best] = expected["outputs"]
    assert (response.output_text, response.score) == (best["text"], pytest.approx(best["score"]))
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert response.usage.input_tokens == expected["usage"]["prompt_tokens"]
    assert response.usage.output_tokens == 6
    assert response.store is False


def test_a_catalog_is_an_extra(respond):
    catalog = {"name": "catalog", "args": {"name": "cities"}}
    response, _ = respond(beam_width=4, logits_processors=[catalog])
    assert response.entry == {"Paris": "Q90", "New York": "Q60"}[response.output_text.strip()]
    assert (response.status, response.proven) == ("completed", 1)


def test_best_of_returns_the_best_sample(http, generate):
    fields = {"seed": 1, "max_tokens": 4, "temperature": 1}
    scores = [output["score"] for output in generate(messages=[HI], n=5, **fields)["outputs"]]
    response = http.post("/v1/responses", json={"input": "Hi", "best_of": 5, **fields}).json()
    assert response["score"] == pytest.approx(max(scores))


def test_text_and_then_a_call_are_two_items(respond):
    response, typed = respond(tools=[LOOK], beam_width=8, **steer("So[.] <tool_call>.*Rome.*"))
    message, call = response.output
    assert (message.content[0].text, call.name) == ("So.", "look")
    assert json.loads(call.arguments) == {"city": "Rome"}
    kinds = [event.type.removeprefix("response.") for event in typed]
    assert [kind for kind in kinds if kind != "output_text.delta"] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.done", "content_part.done", "output_item.done", "output_item.added"),
        *("function_call_arguments.delta", "function_call_arguments.done", "output_item.done"),
        "completed",
    ]


def test_reasoning_is_an_item_of_its_own(respond, generate):
    fields = {"constrain_after": "</think>", "max_free_tokens": 4, "temperature": 0, **steer("No")}
    [expected] = generate(messages=[HI], logprobs=0, **fields)["outputs"]
    response, _ = respond(**fields)
    reasoning, message = response.output
    assert f"{reasoning.content[0].text}</think>{message.content[0].text}" == expected["text"]
    count = response.usage.output_tokens_details.reasoning_tokens
    assert "".join(token["token"] for token in expected["logprobs"][count:-1]) == "No"

    response, _ = respond(constrain_after="</think>", max_output_tokens=6, temperature=0)
    assert [(item.type, item.status) for item in response.output] == [("reasoning", "incomplete")]
    assert response.usage.output_tokens_details.reasoning_tokens == 6


def test_a_named_function_that_is_cut_off_is_incomplete(respond):
    named = {"type": "function", "name": "look"}
    response, _ = respond(tools=[LOOK], tool_choice=named, max_output_tokens=3, temperature=0)
    assert [(item.type, item.status) for item in response.output] == [
        ("function_call", "incomplete")
    ]


def test_logprobs_cover_every_token_once(respond, generate):
    fields = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
    expected = generate(messages=[HI], logprobs=0, **fields)["outputs"][0]["logprobs"]
    response, typed = respond(top_logprobs=20, **fields)  # enough to be written in pieces
    deltas = [e for e in typed if e.type == "response.output_text.delta"]
    for tokens in response.output[0].content[0].logprobs, [t for e in deltas for t in e.logprobs]:
        assert [t.logprob for t in tokens] == pytest.approx([t["logprob"] for t in expected])
        assert {len(token.top_logprobs) for token in tokens} == {20}


def test_items_make_the_same_prompt_as_their_chat(http):
    arguments = '{"city": "Rome"}'
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {
            "role": "assistant",
            "content": [{"type": "output_text", "text": "So", "annotations": []}],
        },
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": arguments},
        {"type": "function_call_output", "call_id": "1", "output": "Warm"},
    ]
    call = {"id": "1", "function": {"name": "look", "arguments": arguments}}
    messages = [
        HI,
        {"role": "assistant", "content": "So", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Warm"},
    ]
    fields = {"temperature": 0, "max_tokens": 4}
    response = http.post("/v1/responses", json={"input": items, **fields}).json()
    chat = http.post("/v1/chat/completions", json={"messages": messages, **fields}).json()
    assert response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]
    assert response["score"] == pytest.approx(chat["choices"][0]["score"])


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdk_holds_a_conversation_with_a_call_and_a_parsed_answer(client, stream):
    def turn(items, pattern):
        fields = {"model": "tiny", "input": items, "tools": [LOOK], "text_format": Verdict}
        fields["extra_body"] = {"beam_width": 2, **steer(pattern)}
        if not stream:
            response = client.responses.parse(**fields)
        else:
            with client.responses.stream(**fields) as pieces:
                for event in pieces:
                    EVENT.validate_python(event.to_dict(warnings=False))
                response = pieces.get_final_response()
        Response.model_validate(response.to_dict(warnings=False))
        return response

    [call] = turn([HI], "<.*").output
    assert call.parsed_arguments["city"] in ("Paris", "Rome")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Warm"}
    answer = turn([HI, call, result], r"\{.*")
    assert isinstance(answer.output_parsed, Verdict)
    dumped = [item.model_dump(warnings=False, by_alias=True) for item in (call, *answer.output)]
    assert client.responses.create(
        model="tiny", input=[HI, *dumped, HI], max_output_tokens=1
    ).output


def test_a_failure_in_a_stream_is_a_typed_event_at_which_the_sdk_raises(http, client):
    failing = {"logits_processors": ["fail_at"]}
    stream = http.post("/v1/responses", json={"input": "Hi", "stream": True, **failing})
    *earlier, last = map(EVENT.validate_python, events(stream))
    assert (last.type, last.code, last.sequence_number) == ("error", "plugin_error", len(earlier))
    with pytest.raises(openai.APIError, match="fail_at"):
        list(client.responses.create(model="tiny", input="Hi", stream=True, extra_body=failing))


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "Nothing is stored"),
        ({"background": True}, "background", "not supported"),
        ({"store": True}, "store", "not supported"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort", "not supported"),
        ({"tools": [LOOK, {"type": "web_search", "filters": {}}]}, "tools[1]", "web_search"),
        ({"tools": [LOOK | {"parameters": {"not": {}}}]}, "tools[0].parameters", "not cannot"),
        ({"tool_choice": {"type": "function", "name": "look"}}, "tool_choice", "not in tools"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "takes a schema"),
        ({"input": [HI, {"type": "item_reference", "id": "1"}]}, "input[1]", "stored"),
        ({"input": [HI | {"content": [{"type": "input_image"}]}]}, "input[0].content", "only text"),
        (
            {"input": [{"type": "function_call_output", "output": ""}]},
            "input[0].call_id",
            "required",
        ),
        ({"input": []}, "input", "at least 1"),
        ({"input": "x" * 600}, "input", "prompt is too long"),
        ({"max_output_tokens": 600}, "max_output_tokens", "prompt is too long"),
        ({"n": 2}, "n", "best output"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, fields, param, words):
    response = http.post("/v1/responses", json={"input": "Hi"} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, "invalid_request", param)
    assert words in error["message"]
