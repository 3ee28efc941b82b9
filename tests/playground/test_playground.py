import json
import re
from itertools import combinations

import pytest
from playwright.sync_api import expect

from tests.playground.pages import (
    add_processor,
    ask,
    choose,
    fill,
    finish,
    lit_text,
    press,
    run,
    run_copied,
    shown,
    texts,
    visit,
)
from tests.server import serve

pytestmark = pytest.mark.slow

AWKWARD = """it's "quoted", $HOME `pwd` \\n \\ !! é 🌳\n'; true"""
CITIES = ["Paris", "Parma", "New York", "New York City"]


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
        figure = page.locator("#node b").first.text_content().replace("\N{MINUS SIGN}", "-")
        assert float(figure) == pytest.approx(token["logprob"], abs=1e-3)


def test_a_request_too_large_for_a_trace_runs_without_a_tree_and_says_why(page):
    fill(page, width=512, tokens=100)  # (2 * 512 + 8) * 100 nodes are over the limit.
    add_processor(page, "catalog", entries="\n".join(CITIES))
    run(page)
    assert len(texts(page)) == 4
    expect(page.locator("#canvas")).to_contain_text(re.compile("without a tree.*103200 nodes"))


def test_beams_show_while_the_search_runs_and_stop_frees_the_server(page, server):
    fill(page, tokens=400, other='{"ignore_eos": true}')
    add_processor(page, "slow")
    press(page, "Run")
    expect(page.locator(".output.live")).to_have_count(4)
    press(page, "Stop")
    expect(page.get_by_role("status")).to_have_text("Stopped")
    expect(shown(page, ".verdict")).to_have_text("These beams were left unfinished.")
    expect(page.locator("#canvas")).to_contain_text("Stopped")
    expect(page.get_by_role("button", name="Stop")).to_be_focused()
    assert (len(texts(page)), page.locator(".output.live").count()) == (4, 0)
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
    assert texts(page) == [markup]
    assert lit_text(page) == markup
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

    tab_to("[name=mode]")
    page.keyboard.press("ArrowRight")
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
def test_copied_code_sends_the_same_request(page, server, language, serve_only):
    other = {"renormalize": True, "ignore_eos": False, "seed": None, "stop": []}
    fill(page, prompt=AWKWARD, other=json.dumps(other))
    add_processor(page, "no_repeat_ngram", size="1")
    ngram = {"name": "no_repeat_ngram", "args": {"size": 1}}
    body = {"prompt": AWKWARD, "beam_width": 4, "max_tokens": 5, "logits_processors": [ngram]}
    outputs = ask(server, **body, **other)["outputs"]
    _, got = run_copied(page, language, serve_only)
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
        with page.expect_request(re.compile("/(generate|rank)$")) as sent:
            button.click()
        finish(page)
        drawn = "meter" if sent.value.url.endswith("rank") else ".node.lit"
        assert shown(page, drawn).count() > 1
        expect(shown(page, ".output").first).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_key_opens_a_closed_server_and_stays_out_of_copied_code(blank_page, model, serve_only):
    page, key = blank_page, "open-sesame"
    field, message = page.get_by_label("API key"), page.locator("#server")
    with serve(model, "--api-key", key, "--cache-tokens", "1024", wait=False) as server:
        page.set_viewport_size({"width": 360, "height": 600})
        page.goto(server.url)
        for _ in range(2):  # as the page opens, and after Run
            expect(message).to_have_text("Enter the API key.")
            expect(field).to_be_focused()
            expect(message).to_be_in_viewport(ratio=1)
            press(page, "Run")
        for wrong in ("sesame", "ключ"):
            field.fill(wrong)
            field.press("Enter")
            expect(message).to_have_text("That API key is wrong.")
            field.fill("")
            field.press("Enter")
            expect(message).to_have_text("Enter the API key.")

        # The key is taken when the mouse goes down, and the button must stay under it.
        field.fill(key)
        example = page.get_by_role("button", name="Match a regex")
        place = example.bounding_box()
        page.mouse.move(place["x"] + 9, place["y"] + 9)
        page.mouse.down()
        expect(message).to_have_text(model)  # The page waits for a model that is still loading.
        assert example.bounding_box() == place
        page.mouse.up()
        finish(page)
        for language in ("curl", "Python"):
            code, outputs = run_copied(page, language, serve_only | {"HORNBEAM_API_KEY": key})
            assert key not in code
            assert [text for _, text in outputs] == texts(page)

        page.reload()
        run(page)
        other_tab = page.context.new_page()
        other_tab.goto(server.url)
        expect(other_tab.locator("#server")).to_have_text("Enter the API key.")
        assert key not in json.dumps(page.context.storage_state())


# What was typed is kept


def type_a_request(page):
    fill(page, prompt=AWKWARD, width=3, other='{"half": ')
    add_processor(page, "json_schema", schema='{"type": ')


def typed(page):
    fields = page.locator(
        "#request :is(textarea, select, input:not([type=radio]), :checked):visible"
    )
    return fields.evaluate_all("all => all.map(field => field.value)")


def test_a_reload_keeps_the_request_as_it_was_typed(page):
    type_a_request(page)
    page.get_by_label("Chat").check()
    page.get_by_label("Message", exact=True).fill("Hello")
    before = typed(page)
    assert {'{"half": ', '{"type": ', "chat", "Hello"} < set(before)
    page.reload()
    assert typed(page) == before
    choose(page, "Prompt")
    expect(page.get_by_label("Prompt text")).to_have_value(AWKWARD)
    press(page, "Remove json_schema")
    other_tab = page.context.new_page()
    other_tab.goto(page.url)
    assert typed(other_tab) == typed(page) != before


def test_a_stored_request_that_is_damaged_gives_way_to_the_first_example(page):
    example = typed(page)
    page.evaluate("sessionStorage.setItem('hornbeam.tab', '[{\"form\": 1}]')")
    page.reload()
    assert typed(page) == example


def test_the_drafts_of_release_0_1_0_still_open(page):
    def form(prompt):
        values = {"mode": "generate", "kind": "prompt", "prompt": prompt}
        return {"values": values, "messages": [], "processors": []}

    stored = {"form": form("Last"), "earlier": [form("First"), form("Second")], "isEdited": True}
    page.evaluate("text => localStorage.setItem('hornbeam.drafts', text)", json.dumps(stored))
    page.reload()
    for prompt in ("Last", "Second", "First", "Last"):
        expect(page.get_by_label("Prompt text")).to_have_value(prompt)
        press(page, "Back to your request")


def test_examples_leave_a_way_back(page):
    back = page.get_by_role("button", name="Back to your request")
    press(page, "Match a regex")
    expect(back).to_be_hidden()  # Only an example was replaced.
    type_a_request(page)
    mine = typed(page)
    press(page, "Rank labels")
    press(page, "Pick from a catalog")
    page.reload()
    assert typed(page) != mine
    back.click()
    assert typed(page) == mine
    expect(back).to_be_hidden()


@pytest.mark.parametrize("is_open_first", [True, False])
def test_a_draft_outlives_its_tab_whatever_another_tab_does(page, server, is_open_first):
    typist = page.context.new_page()
    visit(typist, server)
    type_a_request(typist)
    draft = typed(typist)
    if not is_open_first:
        page = page.context.new_page()
        visit(page, server)
        page.get_by_label("Prompt text").fill("Another")
    press(page, "Match a regex")
    typist.close()
    for _ in range(1 if is_open_first else 2):
        press(page, "Back to your request")
    assert typed(page) == draft


def test_each_mode_keeps_its_own_fields_and_answer(page):
    kept = {}
    press(page, "Match a regex")  # It sets `renormalize`, which a ranking refuses.
    finish(page)
    kept["Generate"] = typed(page), texts(page)
    choose(page, "Rank")
    page.get_by_label("Prompt text").fill("Mine")
    run(page)
    kept["Rank"] = typed(page), texts(page)
    for mode, (fields, answer) in kept.items():
        choose(page, mode)
        assert (typed(page), texts(page)) == (fields, answer)
        assert len(answer) == 4
    page.reload()
    for mode, (fields, _) in kept.items():
        choose(page, mode)
        assert typed(page) == fields


def test_an_example_chosen_while_the_model_loads_overwrites_nothing_later(blank_page, server):
    page, loading = blank_page, {"error": {"code": "unavailable", "message": "Loading."}}
    page.route("**/processors", lambda route: route.fulfill(status=503, json=loading))
    page.goto(server.url)
    fill(page, prompt="Before")
    press(page, "Pick from a catalog")
    expect(page.get_by_role("status")).to_contain_text("Waiting for the model")
    page.get_by_label("Prompt text").fill("Meanwhile")
    page.unroute("**/processors")
    finish(page)
    assert len(texts(page)) == 4
    expect(page.get_by_role("group", name="catalog")).to_contain_text("Every output is an entry")
    for prompt in ("Meanwhile", "Before", "Meanwhile"):
        expect(page.get_by_label("Prompt text")).to_have_value(prompt)
        press(page, "Back to your request")


# The controls and the status tell the truth


def test_choosing_an_output_again_lights_its_path_and_scrolls_to_it(page):
    page.set_viewport_size({"width": 1000, "height": 900})
    fill(page, tokens="")
    endings = [f"{city} {'q' * 30}" for city in CITIES]
    add_processor(page, "catalog", entries="\n".join(endings))
    run(page)
    third, end = page.locator(".output").nth(2), page.locator(".node.current")
    third.click()
    page.locator(".node:not(.lit) rect").first.click()
    assert lit_text(page) != texts(page)[2]
    assert page.locator("#canvas").evaluate("canvas => canvas.scrollLeft") == 0
    third.click()
    assert lit_text(page) == texts(page)[2]
    expect(end).to_be_in_viewport(ratio=1)
    assert page.locator("#canvas").evaluate("canvas => canvas.scrollLeft") > 0


def test_the_list_marks_the_output_whose_path_is_lit(page):
    fill(page, width=16)
    run(page)
    choose(page, "With pruned")
    marked = page.locator(".output:has(:checked)")
    page.locator(".output").nth(2).click()
    page.locator(".node.returned:not(.lit) rect").last.click()
    assert marked.locator(".rank").text_content() == page.locator(".node.lit .rank").text_content()
    assert marked.locator(".rank").text_content() != "3"
    expect(marked).to_be_in_viewport(ratio=0.9)
    page.locator(".node.pruned rect").first.click()
    expect(marked).to_have_count(0)


def test_the_chosen_path_stays_in_view_when_the_tree_is_drawn_anew(page):
    fill(page, width=64)
    run(page)
    page.locator(".output").nth(63).click()
    for detail in ("With pruned", "All beams", "Outputs"):
        choose(page, detail)
        expect(page.locator(".node.current .rank")).to_have_text("64")
        expect(page.locator(".node.current")).to_be_in_viewport(ratio=1)


def test_a_double_click_on_the_right_of_run_is_one_run(page):
    fill(page, tokens=20, other='{"ignore_eos": true}')
    add_processor(page, "slow")
    sent, button = [], page.get_by_role("button", name="Run")
    page.on("request", lambda request: sent.append(request.url))
    box = button.bounding_box()
    button.dblclick(position={"x": box["width"] - 5, "y": 10}, delay=30)
    assert button.bounding_box() == box
    finish(page)
    assert [url.rpartition("/")[2] for url in sent] == ["generate"]


def test_answers_that_max_tokens_cut_off_get_a_hint_and_a_way_out(page):
    schema = {"const": {"query": "qqqq"}}
    choose(page, "Generate")
    add_processor(page, "json_schema", schema=json.dumps(schema))
    run(page)
    expect(shown(page, ".verdict")).to_contain_text("cut off at 8 tokens")
    press(page, "Try 64")
    finish(page)
    assert json.loads(texts(page)[0]) == schema["const"]
    expect(page.get_by_role("button", name="Run")).to_be_focused()


@pytest.mark.parametrize(("label", "text"), [("Other fields", "{n"), ("Beam width", "0")])
def test_a_request_that_cannot_be_read_shows_no_old_outputs_and_keeps_the_focus(page, label, text):
    fill(page, other="{}")
    run(page)
    page.get_by_label(label).fill(text)
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text(label)
    expect(page.get_by_role("status")).to_have_text("Not sent")
    expect(page.get_by_label(label)).to_be_focused()
    assert (texts(page), page.locator(".node").count()) == ([], 0)


def test_a_character_of_several_tokens_is_shown_where_it_ends(page):
    fill(page, tokens="")
    add_processor(page, "catalog", entries="长城🌳\n长江")
    run(page)
    assert lit_text(page).replace("…", "") == texts(page)[0]
    assert lit_text(page).startswith(" ……长……")  # The tiny vocabulary has a token for each byte.
    assert "\\x" not in page.locator("#search").text_content()


def test_on_plain_http_the_code_is_selected_for_copying_by_hand(blank_page, server):
    page, origin = blank_page, "http://playground.test"

    def from_the_server(route):
        answer = server.http.get(route.request.url.removeprefix(origin))
        route.fulfill(body=answer.content, content_type=answer.headers["content-type"])

    page.route("**", from_the_server)
    page.goto(origin)
    assert page.evaluate("navigator.clipboard") is None
    press(page, "Copy curl")
    expect(page.get_by_role("dialog")).to_contain_text("Press Ctrl+C")
    selected = page.evaluate("getSelection().toString()")
    assert selected == page.locator("dialog pre").text_content()
    assert selected.startswith(f"curl '{origin}/rank'")
