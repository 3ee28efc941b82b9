import json
import re
from itertools import product

import pytest
from playwright.sync_api import expect

from hornbeam.engine.limits import SEARCHED_ENTRIES
from tests.playground.pages import (
    ask,
    choose,
    fill_other,
    finish,
    press,
    run,
    run_copied,
    shown,
    texts,
    visit,
)

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><i>"
WORDS = [first + second for first, second in product("bdfh", "aeiou")]
TITLES = [" ".join(pair) for pair in product(WORDS, repeat=2)]
BOOKS = [
    {
        "id": f"B{number:09}",
        "text": title,
        "attributes": {
            "price": number % 50,
            "shelf": "abcdef"[number % 6],
            "tags": ["new", "sale"][: 1 + number % 2],
            "in_stock": number % 7 > 0,
        },
    }
    for number, title in enumerate(TITLES)
]


@pytest.fixture(scope="module", autouse=True)
def catalogs(server):
    odd = [
        {"id": MARKUP, "text": MARKUP + "a", "attributes": {MARKUP: MARKUP, "__proto__": "x"}},
        {"id": 2**62 + 1, "text": "b", "attributes": {MARKUP: "plain"}},
    ]
    for name, entries in {"books": BOOKS, "odd": odd}.items():
        server.http.put(f"/catalogs/{name}", json={"entries": entries}).raise_for_status()


def rank_labels(page, labels):
    page.get_by_label("Prompt text").fill("Review:")
    page.get_by_label("Labels").fill(labels)
    run(page)


def pick(page, catalog, *items):
    page.get_by_label("Catalog").select_option(catalog)
    if items:
        choose(page, "History")
        page.get_by_label("Search the items").press_sequentially("\n".join(items) + "\n")
        expect(page.locator("#history li")).to_have_count(len(items))
        expect(page.locator("#history")).not_to_contain_text("searching")


def add_rule(page, kind, attribute, value=None, test=None):
    page.get_by_label("Attribute", exact=True).select_option(attribute)
    press(page, kind)
    if test:
        page.get_by_label(f"Test of {attribute}").last.select_option(label=test)
    if value:
        page.get_by_label(f"{kind} on {attribute}", exact=True).last.fill(value)


def column(page, name):
    return shown(page, f".output .{name}").all_text_contents()


def numbers(page, name):
    cells = (cell.replace("\N{MINUS SIGN}", "-") for cell in column(page, name))
    return [float(cell.strip("≥\xa0%")) for cell in cells]


def search(page, text):
    page.get_by_label("Search the items").fill(text)
    expect(page.locator("#matches")).to_have_attribute("aria-busy", "false")
    return page.locator("#matches .id").all_text_contents()


def test_labels_get_their_shares_however_small_and_the_mark_of_a_proof(page, server, serve_only):
    labels = ["a", "b", "[c]", "<i>d</i>"]
    rank_labels(page, " a \n\nb\n[c]\n<i>d</i>\n")
    results = ask(server, "/rank", prompt="Review:", candidates=labels)["results"]
    shares = [result["probability"] for result in results]
    assert texts(page) == [result["entry"] for result in results]
    assert column(page, "proven") == ["proven"] * 4
    assert min(shares) < 1e-8
    assert numbers(page, "share") == pytest.approx([100 * s for s in shares], rel=5e-3, abs=0)
    assert "≥" not in "".join(column(page, "share"))
    bars = page.locator("meter").evaluate_all("all => all.map(bar => bar.value)")
    assert bars == pytest.approx(shares)
    expect(page.get_by_label("Beam width")).to_be_hidden()
    for language in ("curl", "Python"):
        _, copied = run_copied(page, language, serve_only)
        assert copied == list(zip(map(pytest.approx, shares), texts(page), strict=True))


def test_a_bound_is_shown_as_a_bound_and_only_proven_results_are_marked(page, server):
    pick(page, "books")
    page.get_by_label("Prompt text").fill("Title:")
    fill_other(page, '{"max_rows": 30}')
    run(page)
    body = {"prompt": "Title:", "catalog": "books"}
    proven = ask(server, "/rank", **body, max_rows=30)["proven"]
    assert len(column(page, "proven")) == proven < len(texts(page))

    fill_other(page, "")
    run(page)
    assert all(cell.startswith("≥") for cell in column(page, "share"))
    bounds = numbers(page, "share")
    sent = [100 * result["probability"] for result in ask(server, "/rank", **body)["results"]]
    assert all(0.99 * s <= bound <= s for bound, s in zip(bounds, sent, strict=True))

    page.get_by_label("Results", exact=True).fill("400")
    run(page)
    assert "≥" not in "".join(column(page, "share"))
    assert sum(numbers(page, "share")) == pytest.approx(100, abs=0.5)


def test_a_boosted_score_stands_beside_the_models_own(page):
    pick(page, "books")
    fill_other(page, json.dumps({"boost": [{"attribute": "price", "by": 0.5}]}))
    run(page)
    prices = [int(id[1:]) % 50 for id in column(page, "id")]
    boosts = [a - b for a, b in zip(numbers(page, "score"), numbers(page, "logprob"), strict=True)]
    assert boosts == pytest.approx([price / 2 for price in prices], abs=2e-3)


def test_a_history_filters_and_a_cap_are_built_without_json(page, server, serve_only):
    pick(page, "books", "B000000017", "B000000018", "B000000019")
    press(page, "Remove B000000018")
    assert search(page, "BA be") == [b["id"] for b in BOOKS if {"ba", "be"} == {*b["text"].split()}]
    page.locator("#matches button").last.dblclick()  # It is added once.
    page.get_by_label("Leave these out").check()
    add_rule(page, "Filter", "price", "40", "<")
    add_rule(page, "Filter", "price", "5", "≥")
    add_rule(page, "Filter", "in_stock")
    add_rule(page, "Filter", "tags", "sale", "lacks")
    expect(page.locator("#values option")).to_have_text(["new", "sale"])
    add_rule(page, "Cap", "shelf")
    page.reload()
    run(page)

    history = ["B000000017", "B000000019", "B000000020"]
    everything = ask(server, "/rank", catalog="books", history=history, n=400)["results"]
    expected = []
    for result in everything:
        own = result["attributes"]
        passes = 5 <= own["price"] < 40 and own["in_stock"] and "sale" not in own["tags"]
        has_room = sum(other["attributes"]["shelf"] == own["shelf"] for other in expected) < 2
        if passes and has_room and result["entry"] not in history:
            expected.append(result)
    assert len(expected) == 6
    assert column(page, "id") == [result["entry"] for result in expected]
    assert texts(page) == [TITLES[int(result["entry"][1:])] for result in expected]
    assert column(page, "attribute") == [
        f"{name} {value if name == 'shelf' else 'new' if name == 'tags' else json.dumps(value)}"
        for result in expected
        for name, value in result["attributes"].items()
    ]
    _, copied = run_copied(page, "Python", serve_only)
    assert [entry for _, entry in copied] == column(page, "id")

    with page.expect_request("**/rank") as sent:
        page.get_by_role("button", name="Add to the history").first.click()
    finish(page)
    assert sent.value.post_data_json["history"] == [*history, expected[0]["entry"]]
    assert expected[0]["entry"] not in column(page, "id")


def test_each_catalog_keeps_its_own_history_and_rules(page):
    pick(page, "books", "B000000017")
    add_rule(page, "Cap", "shelf", "1")
    run(page)
    pick(page, "odd", "b")
    page.get_by_role("button", name="Add to the history").first.click()  # That is a book.
    expect(page.get_by_role("alert")).to_contain_text("Choose books")
    expect(page.locator("#history li")).to_have_count(1)
    page.reload()
    run(page)
    pick(page, "books")
    run(page)
    assert page.locator("#history .id").all_text_contents() == ["B000000017"]
    assert len(texts(page)) == 6


def test_enter_prefers_an_exact_title_and_a_miss_stays_in_sight(page, server):
    titles = [*(f"Supper club {number}" for number in range(25)), "Up"]
    films = [{"id": n, "text": f"f{n}", "attributes": {"title": t}} for n, t in enumerate(titles)]
    server.http.put("/catalogs/films", json={"entries": films}).raise_for_status()
    page.reload()
    pick(page, "films", "up", "supper 12", "Upp club 99")
    assert page.locator("#history .id").all_text_contents() == ["25", "12", "Upp club 99"]
    assert search(page, "up")[0] == "25"
    press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("Upp club 99")


def test_a_run_waits_for_an_item_that_is_still_being_looked_up(page):
    pick(page, "books", "B000000017")
    page.route("**/entries?id=*", lambda route: None)  # held until `unroute`
    with page.expect_request("**/entries?id=*"):
        page.get_by_label("Search the items").fill("hu hu")
    with page.expect_request("**/entries?id=*"):
        page.keyboard.press("Enter")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#history")).to_contain_text("searching")
    with page.expect_request("**/rank") as sent:
        page.unroute("**/entries?id=*")
    assert sent.value.post_data_json["history"] == ["B000000017", "B000000399"]


def test_ids_texts_and_attributes_stay_as_they_were_given(page):
    pick(page, "odd", str(2**62 + 1), "<img")
    run(page)
    ids = [str(2**62 + 1), MARKUP]
    assert page.locator("#history .id").all_text_contents() == ids
    assert sorted(column(page, "id")) == ids
    add_rule(page, "Filter", MARKUP, MARKUP)
    add_rule(page, "Filter", "__proto__", "x")
    add_rule(page, "Cap", "__proto__")
    run(page)
    assert (column(page, "id"), texts(page)) == ([MARKUP], [MARKUP + "a"])
    assert f"{MARKUP} {MARKUP}" in column(page, "attribute")
    assert page.locator("main :is(img, i)").count() == 0


def test_a_first_visit_searches_a_recommenders_items_a_page_at_a_time(blank_page, server):
    page, count = blank_page, SEARCHED_ENTRIES + 10
    items = {id: [40 + id % 50, 40 + id // 50 % 50, 40 + id // 2500] for id in range(count)}
    server.http.put("/catalogs/items", json={"entries": items}).raise_for_status()
    try:
        visit(page, server)
        expect(page.get_by_label("Catalog")).to_have_value("items")
        assert page.locator("#presets button").all_text_contents() == ["Recommend"]
        assert page.locator("#history .id").all_text_contents() == ["0", "1", "2"]
        assert search(page, "") == [str(id) for id in range(20)]
        assert search(page, "554")[:2] == ["554", "1554"]
        assert search(page, "5540") == [str(id) for id in range(count) if "5540" in str(id)]
        assert search(page, "none") == []
        expect(page.locator("#matches")).to_have_text("No item matches “none”.")
    finally:
        server.http.delete("/catalogs/items")


def test_a_form_that_lacks_something_says_what(page):
    def refusal():
        press(page, "Run")
        return page.get_by_role("alert")

    page.get_by_label("Labels").fill("")
    expect(refusal()).to_contain_text("one to a line")
    pick(page, "books")
    choose(page, "History")
    expect(refusal()).to_contain_text("add one or more to the history")
    add_rule(page, "Filter", "price")
    expect(refusal()).to_contain_text("Filter on price")


@pytest.mark.parametrize(("width", "text_size"), [(320, 16), (320, 24), (640, 32), (1280, 32)])
def test_a_narrow_screen_or_large_text_cuts_off_no_button_and_breaks_no_id(page, width, text_size):
    browser_settings = page.context.new_cdp_session(page)
    browser_settings.send("Page.setFontSizes", {"fontSizes": {"standard": text_size}})
    page.set_viewport_size({"width": width, "height": 700})
    pick(page, "books", "B000000017")
    add_rule(page, "Cap", "shelf")
    run(page)
    for mode in ("Rank", "Generate"):
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator("#run").evaluate(
            "run => parseFloat(getComputedStyle(run).fontSize)"
        ) > (0.8 * text_size)
        parts = page.locator(":is(.actions button, .id, .tag, .proven, .number):visible")
        faults = parts.evaluate_all(
            """all => all.filter(part => {
                const text = document.createRange();
                text.selectNodeContents(part);
                const isBroken = !/\\s/.test(part.innerText) && text.getClientRects().length > 1;
                return isBroken || part.scrollWidth > part.clientWidth + 1;
            }).map(part => part.textContent)"""
        )
        assert (mode, faults) == (mode, [])
        with page.expect_request(re.compile("/generate$")):
            press(page, "Pick from a catalog")
        finish(page)
