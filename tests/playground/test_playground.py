import ast
import json
import os
import re
import subprocess
import sys
from itertools import combinations

import pytest
from playwright.sync_api import expect

from tests.server import serve

AWKWARD = """it's "quoted", $HOME `pwd` \\n \\ !! é 🌳\n'; true"""
CITIES = ["Paris", "Parma", "New York", "New York City"]


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def fill(page, prompt="Once", width=4, tokens=5, other=""):
    page.get_by_label("Prompt text").fill(prompt)
    page.get_by_label("Beam width").fill(str(width))
    page.get_by_label("Max tokens").fill(str(tokens))
    if other:
        page.get_by_text("Other fields", exact=True).click()
        page.get_by_label("Other fields").fill(other)


def add_processor(page, name, **args):
    page.get_by_label("Processor to add").select_option(name)
    press(page, "Add")
    for argument, text in args.items():
        page.get_by_role("group", name=name).get_by_label(argument).fill(text)


def finish(page):
    expect(page.get_by_role("status")).to_have_text(re.compile("tokens in|Failed"))
    assert page.locator("#error").text_content() == ""


def run(page):
    press(page, "Run")
    finish(page)


def texts(page):
    return page.locator(".output .text").all_text_contents()


def lit_text(page):
    tokens = page.locator(".node.lit:not(.root, .end) .token").all_text_contents()
    return "".join(tokens).replace("·", " ")


def ask(server, **body):
    return server.http.post("/generate", json=body).raise_for_status().json()


def run_copied(page, language, env=None):
    press(page, f"Copy {language}")
    expect(page.get_by_role("dialog")).to_contain_text("Copied")
    code = page.evaluate("navigator.clipboard.readText()")
    press(page, "Close")
    command = ["sh" if language == "curl" else sys.executable, "-c", code]
    printed = subprocess.check_output(command, text=True, env=os.environ | (env or {}))
    if language == "curl":
        return code, [(out["score"], out["text"]) for out in json.loads(printed)["outputs"]]
    lines = (line.split(" ", 1) for line in printed.splitlines())
    return code, [(float(score), ast.literal_eval(text)) for score, text in lines]


def test_a_constrained_request_is_ranked_and_each_output_lights_its_path(page, server):
    fill(page, tokens="")
    add_processor(page, "catalog", entries="\n".join(CITIES))
    run(page)
    catalog = {"name": "catalog", "args": {"entries": CITIES}}
    answer = ask(server, prompt="Once", beam_width=4, logits_processors=[catalog])
    assert texts(page) == [output["text"] for output in answer["outputs"]]
    assert sorted(texts(page)) == sorted(f" {city}" for city in CITIES)
    assert page.locator(".proven").count() == 4  # The beam is as wide as the catalog.
    for row, text in zip(page.locator(".output").all(), texts(page), strict=True):
        row.click()
        assert lit_text(page) == text


def test_only_the_proven_outputs_are_marked(page, server):
    fill(page, width=8, tokens=2, other='{"temperature": 0.6}')
    run(page)
    proven = ask(server, prompt="Once", beam_width=8, max_tokens=2, temperature=0.6)["proven"]
    assert 0 < proven < 8
    marks = [row.locator(".proven").count() for row in page.locator(".output").all()]
    assert marks == [1] * proven + [0] * (8 - proven)


@pytest.mark.parametrize(
    "other",
    [{"beam_width": 4}, {"beam_width": 64}, {"beam_width": 1, "n": 3, "temperature": 1, "seed": 1}],
    ids=["narrow", "wide", "samples"],
)
def test_the_tree_draws_every_node_of_the_trace_clear_of_the_others(page, server, other):
    fill(page, width="", other=json.dumps(other))
    run(page)
    page.get_by_label("With pruned").check()
    answer = ask(server, prompt="Once", max_tokens=5, trace=True, **other)
    for kind in ("kept", "finished", "pruned"):
        count = sum(len(step[kind]) for step in answer["trace"])
        assert page.locator(f".node.{kind}").count() == count
    assert page.locator(".node .rank").count() == len(answer["outputs"])
    boxes = page.locator(".node rect").evaluate_all(
        "all => all.map(rect => rect.getBoundingClientRect().toJSON())"
    )
    for a, b in combinations(boxes, 2):
        assert a["right"] < b["x"] or b["right"] < a["x"] or abs(a["y"] - b["y"]) > a["height"]


def test_a_node_shows_its_log_probability(page, server):
    fill(page)
    run(page)
    best = ask(server, prompt="Once", beam_width=4, max_tokens=5, logprobs=0)["outputs"][0]
    nodes = page.locator(".node.lit:not(.root) rect").all()
    for node, token in zip(nodes, best["logprobs"], strict=True):
        node.hover()
        shown = page.locator("#node b").first.text_content().replace("\N{MINUS SIGN}", "-")
        assert float(shown) == pytest.approx(token["logprob"], abs=1e-3)


def test_a_request_too_large_for_a_trace_runs_without_a_tree_and_says_why(page):
    fill(page, width=512, tokens=100)  # (2 * 512 + 8) * 100 nodes are over the limit.
    add_processor(page, "catalog", entries="\n".join(CITIES))
    run(page)
    assert len(texts(page)) == 4
    expect(page.locator("#node")).to_contain_text(re.compile("without a tree.*103200 nodes"))


def test_beams_show_while_the_search_runs_and_stop_frees_the_server(page, server):
    fill(page, tokens=400, other='{"ignore_eos": true}')
    add_processor(page, "slow")
    press(page, "Run")
    expect(page.locator(".output.live")).to_have_count(4)
    press(page, "Stop")
    expect(page.get_by_role("status")).to_have_text("Stopped")
    server.wait_for(lambda: server.metric("hornbeam_requests_running") == 0)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ('{"n": 9}', "n must not exceed the beam_width of 4"),
        ('{"logits_processors": [{"name": "fail_at", "args": {"length": 6}}]}', "failing as asked"),
        ("{n: 2}", "Other fields cannot be read as JSON"),
        ("[2]", "Other fields must be a JSON object"),
        ('{"seed": 12345678901234567890}', "would round"),
        ('{"beam_width": 2}', "sets beam_width already"),
    ],
)
def test_an_error_appears_in_the_page_until_the_next_request(page, other, message):
    fill(page, tokens=8, other=other)
    press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text(message)
    page.get_by_label("Other fields").fill("")
    run(page)
    assert len(texts(page)) == 4


def test_markup_in_a_prompt_an_output_or_an_error_stays_text(page):
    markup = "<script>alert(1)</script><img src=x onerror=alert(1)><i>"
    fill(page, prompt=markup + "<script>", tokens="")
    add_processor(page, "catalog", entries=markup)
    run(page)
    assert texts(page) == [f" {markup}"]
    assert lit_text(page) == f" {markup}"
    assert page.locator(".root .token").text_content().endswith("<i><script>")
    assert page.locator("body :is(script, i), main img").count() == 0
    fill(page, other='{"<i>x</i>": 1}')
    press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("<i>x</i>")


def test_the_keyboard_alone_runs_a_request_and_walks_its_results(page):
    def tab_to(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"Tab never reaches {selector}.")

    tab_to("#other summary")
    page.keyboard.press("Enter")
    tab_to("[name=other]")
    regex = {"name": "regex", "args": {"pattern": "[a-d]{3}"}}
    page.keyboard.insert_text(json.dumps({"logits_processors": [regex]}))
    page.keyboard.press("Control+Enter")
    finish(page)
    tab_to("[name=output]")
    page.keyboard.press("ArrowDown")
    assert lit_text(page) == texts(page)[1]

    tab_to("[role=tree]")
    page.keyboard.press("Home")
    spelled = ""
    while len(spelled) < 3:
        page.keyboard.press("ArrowRight")
        spelled += page.locator("#node code").text_content()
    assert spelled == texts(page)[1]
    page.keyboard.press("End")
    page.keyboard.press("ArrowUp")
    assert lit_text(page) != texts(page)[1]


@pytest.mark.parametrize("language", ["curl", "Python"])
def test_copied_code_sends_the_same_request(page, server, language):
    other = {"renormalize": True, "ignore_eos": False, "seed": None, "stop": []}
    fill(page, prompt=AWKWARD, other=json.dumps(other))
    add_processor(page, "no_repeat_ngram", size="1")
    ngram = {"name": "no_repeat_ngram", "args": {"size": 1}}
    body = {"prompt": AWKWARD, "beam_width": 4, "max_tokens": 5, "logits_processors": [ngram]}
    outputs = ask(server, **body, **other)["outputs"]
    _, got = run_copied(page, language)
    assert got == [(pytest.approx(output["score"]), output["text"]) for output in outputs]


def test_a_chat_is_sent_as_its_messages(page, server):
    fill(page)
    page.get_by_label("Chat").check()
    messages = [("system", "Be brief."), ("user", "Hello")]
    press(page, "Add a message")
    for index, (role, content) in enumerate(messages):
        page.get_by_label("Role").nth(index).select_option(role)
        page.get_by_label("Message", exact=True).nth(index).fill(content)
    run(page)
    chat = [{"role": role, "content": content} for role, content in messages]
    answer = ask(server, messages=chat, beam_width=4, max_tokens=5)
    assert texts(page) == [output["text"] for output in answer["outputs"]]


def test_every_example_runs_and_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    buttons = page.locator("#presets button").all()
    assert buttons
    for button in buttons:
        with page.expect_request("**/generate"):
            button.click()
        finish(page)
        assert page.locator(".node.lit").count() > 1
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_key_field_opens_a_closed_server_and_stays_out_of_copied_code(blank_page, model):
    page, key = blank_page, "open-sesame"
    with serve(model, "--api-key", key, "--cache-tokens", "1024", wait=False) as server:
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type(key + "\n")
        # The page waits by itself for a model that is still loading.
        expect(page.get_by_role("button", name="Add", exact=True)).to_be_enabled()
        run(page)
        for language in ("curl", "Python"):
            code, outputs = run_copied(page, language, {"HORNBEAM_API_KEY": key})
            assert key not in code
            assert [text for _, text in outputs] == texts(page)
