"""The samples of README.md and docs/ run against one server, with what `make serve` installs.

A page's `python` blocks run as one script. A `bash` block that starts with curl must succeed,
unless the next block shows an error: then it must get that error. The line `<!-- not run -->`
before a block leaves it out. `tests/examples` runs the commands of the recommender's guide.
"""

import os
import re
import subprocess
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pytest

from hornbeam.app.settings import DEFAULT_MODEL, Settings
from hornbeam.app.wire.generate import GenerateRequest
from hornbeam.app.wire.rank import RankRequest
from tests.server import serve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"(<!-- not run -->\s*)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ADDRESS = re.compile(r"(?:localhost|127\.0\.0\.1):8000")
ERROR = re.compile(r'"error":\s*\{.*?"code":\s*"(\w+)"', re.DOTALL)


class Block(NamedTuple):
    language: str
    code: str
    line: int
    runs: bool


def blocks(page):
    text = page.read_text()
    for fence in FENCE.finditer(text):
        skipped, language, code = fence.groups()
        is_sample = language == "python" or (language == "bash" and code.startswith("curl"))
        yield Block(language, code, text.count("\n", 0, fence.start(3)), is_sample and not skipped)


@pytest.fixture(scope="module")
def address(serve_only):
    with serve(DEFAULT_MODEL, "--cache-tokens", "16384", env=serve_only) as server:
        yield server.url.removeprefix("http://")


def run_curl(code, shown):
    script = f'set -eo pipefail\ncurl() {{ command curl -sS --fail-with-body "$@"; }}\n{code}'
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    errors = ERROR.findall(done.stdout)
    assert errors == ERROR.findall(shown), f"{code}\n{done.stdout}"
    assert errors or done.returncode == 0, f"{code}\n{done.stderr}"


def run_python(code, env, folder):
    command = ["python", "-c", code]
    return subprocess.run(command, env=os.environ | env, cwd=folder, capture_output=True, text=True)


@pytest.mark.hub
@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(block.runs for block in blocks(p))], ids=lambda p: p.name
)
def test_samples_run(page, address, serve_only, tmp_path):
    script = ""
    for block, following in pairwise([*blocks(page), Block("", "", 0, False)]):
        code = ADDRESS.sub(address, block.code)
        if block.runs and block.language == "python":
            script += "\n" * (block.line - script.count("\n")) + code  # for true line numbers
        elif block.runs:
            assert address in code, f"{page.name}, line {block.line} calls another server."
            run_curl(code, following.code if following.language == "json" else "")
    done = run_python(script, serve_only, tmp_path)
    assert done.returncode == 0, done.stderr


def test_the_samples_cannot_import_what_only_the_tests_install(serve_only, tmp_path):
    for name in ("openai", "pandas", "pytest"):
        assert (
            f"No module named '{name}'" in run_python(f"import {name}", serve_only, tmp_path).stderr
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_reference_names_every_flag_and_field():
    names = [f"--{name.replace('_', '-')}" for name in Settings.model_fields if name != "model"]
    names += [*GenerateRequest.model_fields, *RankRequest.model_fields]
    reference = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("api", "ranking"))
    assert [name for name in names if not re.search(f"`{name}[ `]", reference)] == []
