"""What a user does on the playground, and reads from it."""

import ast
import json
import os
import re
import subprocess

from playwright.sync_api import expect


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def visit(page, server):
    page.goto(server.url)
    expect(page.locator("#server")).to_have_text(
        server.http.get("/v1/models").json()["data"][0]["id"]
    )


def choose(page, name):
    page.get_by_role("radio", name=name, exact=True).check()


def shown(page, selector):
    """Leaves out what belongs to the other mode's answer."""
    return page.locator(".panel:visible").locator(selector)


def fill(page, prompt="Once", width=4, tokens=5, other=""):
    choose(page, "Generate")
    page.get_by_label("Prompt text").fill(prompt)
    page.get_by_label("Beam width").fill(str(width))
    page.get_by_label("Max tokens").fill(str(tokens))
    if other:
        fill_other(page, other)


def fill_other(page, text):
    if not page.get_by_label("Other fields").is_visible():
        page.get_by_text("Other fields", exact=True).click()
    page.get_by_label("Other fields").fill(text)


def add_processor(page, name, **args):
    page.get_by_label("Processor to add").select_option(name)
    press(page, "Add")
    card = page.get_by_role("group", name=name)
    for argument, text in args.items():
        card.get_by_label(re.compile(f"^{argument}")).fill(text)


def finish(page):
    expect(page.get_by_role("status")).to_have_text(re.compile("tokens in|Failed"))
    assert shown(page, ".error").text_content() == ""


def run(page):
    press(page, "Run")
    finish(page)


def texts(page):
    return shown(page, ".output .text").all_text_contents()


def lit_text(page):
    tokens = page.locator(".node.lit:not(.root, .end) .token").all_text_contents()
    return "".join(tokens).replace("·", " ")


def ask(server, route="/generate", **body):
    return server.http.post(route, json=body).raise_for_status().json()


def run_copied(page, language, env):
    press(page, f"Copy {language}")
    expect(page.get_by_role("dialog")).to_contain_text("Copied")
    code = page.evaluate("navigator.clipboard.readText()")
    press(page, "Close")
    command = ["sh" if language == "curl" else "python", "-c", code]
    printed = subprocess.check_output(command, text=True, env=os.environ | env)
    if language == "curl":
        answer = json.loads(printed)
        if "results" in answer:
            return code, [(result["probability"], result["entry"]) for result in answer["results"]]
        return code, [(output["score"], output["text"]) for output in answer["outputs"]]
    lines = (line.split(" ", 1) for line in printed.splitlines())
    return code, [(float(score), ast.literal_eval(text)) for score, text in lines]
