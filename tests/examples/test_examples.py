"""Each example runs as its command would, but in this process, which spares importing torch."""

import asyncio
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import jsonschema
import pandas as pd
import pytest

from hornbeam.engine import Engine, HornbeamError, Options, Params
from tests.app.commands import hornbeam
from tests.server import serve

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        names = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return names, capsys.readouterr().out

    return run


def ranked(printed):
    """The text after the score, on each line that starts with one."""
    return re.findall(r"^ +-\d+\.\d+  (.*?) ?(?:\(proven\))?$", printed, re.MULTILINE)


def best(printed):
    """The first entry under each heading."""
    return re.findall(r"^\S.*\n +[\d.]+%  (.*)$", printed, re.MULTILINE)


def test_the_guides_commands_lead_from_the_recommender_to_lists(
    run, tmp_path, monkeypatch, serve_only
):
    def commands_of(page):
        lines = re.findall(r"(?m)^hornbeam (\w+)(.*)", page.replace("\\\n", ""))
        return {name: shlex.split(rest) for name, rest in lines}

    monkeypatch.chdir(tmp_path)
    run("recommender", "--steps", "300", "--customers", "200")
    readme, guide = (
        (EXAMPLES.parent / n).read_text() for n in ("README.md", "docs/recommender.md")
    )
    commands = commands_of(guide)
    assert commands == commands_of(readme)
    assert hornbeam("pack", *commands["pack"]).status == 0
    report = json.loads(hornbeam("eval", *commands["eval"], "--json").out)
    assert report["searches"][-1]["recall"] > 0.02  # Chance is 0.0001.
    assert "200 answered" in hornbeam("batch", *commands["batch"]).err

    curls = re.findall(
        r"curl (?:-X (\w+) )?localhost:8001(\S+) .*? -d '(.*?)'", readme + guide, re.S
    )
    with serve(*commands["serve"], "--port", "0", env=serve_only) as server:
        answers = [
            server.http.request(method or "POST", path, json=json.loads(body)).raise_for_status()
            for method, path, body in curls
        ]
    two, ten, patched = (answer.json() for answer in answers)
    assert (len(two["results"]), len(ten["results"]), patched["version"]) == (2, 10, 2)
    results = two["results"] + ten["results"]
    stock, top = pd.read_csv("shop/stock.csv"), pd.read_parquet("shop/top.parquet")
    assert len(top) == 2000
    assert stock["in_stock"][top["entry"]].all()
    assert stock["in_stock"][[result["entry"] for result in results]].all()


@pytest.fixture
def run_in_shop(run, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "recommender")

    def run_in_shop(name):
        names, printed = run(f"recommender/{name}")
        names["engine"].close()
        return printed

    return run_in_shop


def test_validation_shows_recall_and_proofs_rising_from_nothing(run_in_shop):
    found = re.findall(r"recall@10 ([\d.]+), (\d+)% proven", run_in_shop("validate.py"))
    (first_recall, first_proven), *_, (recall, proven) = (map(float, each) for each in found)
    assert first_recall < 0.01 < recall  # Chance is 0.0001.
    assert first_proven < 10 < 90 < proven


def test_policy_gradients_raise_the_reward(run_in_shop):
    first, *_, last = map(float, re.findall(r"mean reward ([\d.]+)", run_in_shop("reinforce.py")))
    assert last > 2 * first


@pytest.mark.hub
def test_entity_linking_tells_namesakes_apart(run):
    links = best(run("entity_linking.py")[1])
    assert links[:4] == ["mercury/planet", "mercury/singer", "java/island", "java/language"]


@pytest.mark.hub
def test_classification_sorts_headlines(run):
    assert best(run("classification.py")[1])[:4] == ["sport", "business", "science", "politics"]


@pytest.mark.hub
def test_only_the_constrained_translations_hold_the_terms(run):
    _, printed = run("translation.py")
    holds = [bool(re.search("Firma.*(Wagen|Fahrzeuge)", text)) for text in ranked(printed)]
    assert holds == [False] * 3 + [True] * 3


@pytest.mark.hub
def test_extraction_ranks_distinct_valid_readings(run):
    names, printed = run("extraction.py")
    readings = [json.loads(text) for text in ranked(printed)]
    for reading in readings:
        jsonschema.validate(reading, names["SCHEMA"])
    assert len(set(map(repr, readings))) == 3
    assert readings[0] == {"name": "Maria", "guests": 4, "day": "Friday"}


@pytest.mark.hub
def test_the_installed_plugin_is_found_by_its_entry_point(tmp_path, monkeypatch):
    source = shutil.copytree(EXAMPLES / "plugin", tmp_path / "source")  # A build litters it.
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")

    def chains(shortest):
        processor = {"name": "word_chain", "args": {"shortest": shortest}}
        params = Params(beam_width=4, max_tokens=5, logits_processors=[processor])
        result = asyncio.run(engine.generate("In the forest we saw", params))
        return [output.text.split() for output in result.outputs]

    with Engine("distilbert/distilgpt2", Options(cache_tokens=1024)) as engine:
        with pytest.raises(HornbeamError, match="at least 1"):
            chains(0)
        found = chains(4)
    assert [len(words) for words in found] == [5] * 4
    for words in found:
        assert min(map(len, words)) >= 4
        assert all(word[-1] == following[0] for word, following in pairwise(words))
