import re

import pytest

from hornbeam.engine import Chat
from hornbeam.engine.tokenizer.tools import CallForm
from hornbeam.engine.tokenizer.vocabulary import Vocabulary
from tests import templates
from tests.tiny import make_tokenizer

TOKENIZER = make_tokenizer()
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Today's weather.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
QUESTION = {"role": "user", "content": "Is it warm?"}
IDS = {"Köln": "call_" + "a" * 24, "Rome": "call_" + "b" * 24}
CALLS = [
    {"id": id, "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
    for city, id in IDS.items()
]
HISTORY = [
    QUESTION,
    {"role": "assistant", "content": "I will look.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": IDS["Köln"], "content": "5 C"},
    {"role": "tool", "tool_call_id": IDS["Rome"], "content": "20 C"},
    {"role": "user", "content": "Well?"},
]
LISTED = """You can call these tools:
<tools>{"name":"weather","description":"Today's weather.",\
"parameters":{"type":"object","properties":{"city":{"type":"string"}}}}</tools>
To call one, reply in this format:
<tool_call>{"name": "NAME", "arguments": {...}}</tool_call>"""
CALLED = """I will look.

<tool_call>{"name": "weather", "arguments": {"city": "Köln"}}</tool_call>

<tool_call>{"name": "weather", "arguments": {"city": "Rome"}}</tool_call>"""
ANSWERED = "<tool_response>5 C</tool_response>\n\n<tool_response>20 C</tool_response>\n\nWell?"


def vocabulary(template):
    return Vocabulary(TOKENIZER, len(TOKENIZER), has_encoder=False, chat_template=template)


def by_transformers(template, messages, tools=None):
    return TOKENIZER.apply_chat_template(
        messages, tools=tools, chat_template=template, add_generation_prompt=True, tokenize=False
    )


@pytest.mark.parametrize(
    ("template", "form"),
    [
        (templates.TAGGED, CallForm('<call>\n{"name": "', '", "arguments": ', "}\n</call>")),
        (templates.BARE_JSON, CallForm('{"name": "', '", "parameters": ', "}")),
        (templates.MARKERS, CallForm("<item_1>", "<item_2>", "")),
        (templates.SHORT_IDS, CallForm('[CALLS] [{"name": "', '", "arguments": ', "}]")),
        (templates.NOT_JSON, None),
        (templates.IGNORES_CALLS, None),
        (templates.IGNORES_TOOLS, None),
    ],
)
def test_the_form_of_a_call_is_found_from_the_template(template, form):
    assert vocabulary(template).tool_support.form == form


@pytest.mark.parametrize("template", [templates.TAGGED, templates.NOT_JSON])
def test_a_template_that_shows_everything_gets_the_chat_as_it_is(template):
    expected = by_transformers(template, HISTORY, TOOLS)
    assert vocabulary(template).render(Chat(HISTORY, TOOLS)) == expected


def test_a_template_that_ignores_tools_gets_them_as_text():
    render = vocabulary(templates.IGNORES_TOOLS).render
    assert render(Chat(HISTORY, TOOLS)) == (
        f"<s>user: {LISTED}\n\nIs it warm?\nassistant: {CALLED}\nuser: {ANSWERED}\nassistant:"
    )
    system = {"role": "system", "content": "Be brief."}
    assert render(Chat([system, QUESTION], TOOLS)) == (
        f"<s>system: Be brief.\n\n{LISTED}\nuser: Is it warm?\nassistant:"
    )


def test_a_template_that_ignores_calls_still_lists_the_tools_itself():
    turns = [{"role": "assistant", "content": CALLED}, {"role": "user", "content": ANSWERED}]
    expected = by_transformers(templates.IGNORES_CALLS, [QUESTION, *turns], TOOLS)
    assert vocabulary(templates.IGNORES_CALLS).render(Chat(HISTORY, TOOLS)) == expected


def test_ids_are_shortened_for_a_template_that_refuses_long_ones():
    prompt = vocabulary(templates.SHORT_IDS).render(Chat(HISTORY, TOOLS))
    called = re.findall(r'"id": "([A-Za-z0-9]{9})"', prompt)
    assert len(set(called)) == 2
    assert re.findall(r"\((\w+)\) tool", prompt) == called
