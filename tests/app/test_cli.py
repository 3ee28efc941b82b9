import json
import socket
import subprocess
import sys

import pytest

from hornbeam.app.flags import read_settings
from hornbeam.app.settings import Settings
from hornbeam.app.terminal import showing_log
from hornbeam.engine.jit import progress
from tests.app.commands import ENGINE, hornbeam
from tests.server import HORNBEAM


def run(*arguments):
    """The command's output, or the one line with which it failed."""
    done = hornbeam(*arguments)
    return done.err[done.err.index("hornbeam: ") :] if done.status else done.out


def token_ids(response):
    return [output["token_ids"] for output in response["outputs"]]


def test_flag_wins_over_variable(monkeypatch):
    monkeypatch.setenv("HORNBEAM_MAX_BEAM_WIDTH", "7")
    monkeypatch.setenv("HORNBEAM_MAX_QUEUE", "8")
    monkeypatch.setenv("HORNBEAM_PLUGIN", "a=m:x, b=m:y")
    monkeypatch.setenv("HORNBEAM_ENABLE_PREFIX_CACHE", "false")
    options = read_settings(Settings, max_queue="9", max_beam_width=None).options()
    assert (options.max_beam_width, options.max_queue, options.enable_prefix_cache) == (7, 9, False)
    assert options.plugins == {"a": "m:x", "b": "m:y"}


def test_help_does_not_import_torch():
    code = "import sys, hornbeam.app.cli, hornbeam.app.process; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_first_start_says_once_that_it_compiles(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_begun", set())
    with showing_log(progress.log):
        for function in min, max:
            progress.report_compiling(function)
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("Compiling for this CPU")


def test_generate_equals_the_route(model, generate):
    ngram = {"name": "no_repeat_ngram", "args": {"size": 1}}
    flags = ["--beam-width", "[2, 3]", "--max-tokens", "5", "--early-stopping", "never"]
    flags += ["--stop", "1", "--logits-processors", json.dumps(ngram), "--ignore-eos"]
    printed = json.loads(run("generate", model, "Hello", "--json", *flags, *ENGINE))
    body = {"beam_width": [2, 3], "max_tokens": 5, "early_stopping": "never", "stop": "1"}
    expected = generate(prompt="Hello", **body, logits_processors=[ngram], ignore_eos=True)
    assert token_ids(printed) == token_ids(expected)


def test_table_shows_text_as_text(model):
    catalog = {"name": "catalog", "args": {"entries": [{"id": 1, "text": "[bold]\x1b[2J"}]}}
    table = run("generate", model, "a", "--logits-processors", json.dumps(catalog), *ENGINE)
    assert r"[bold]\x1b[2J" in table
    assert "\x1b" not in table


@pytest.mark.parametrize(("text", "words"), [("a\n{% if %}", "line 2"), ("\n", "is empty")])
def test_bad_chat_template_stops_the_start(model, tmp_path, text, words):
    (template := tmp_path / "chat.jinja").write_text(text)
    assert words in run("generate", model, "a", "--chat-template", template, *ENGINE)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--plugin", "mine=no_such_module:f"], "no_such_module"),
        (["--plugin", "mine"], "NAME=VALUE"),
        (["--catalog", "mine=missing.txt"], "missing.txt"),
        (["--dtype", "float8"], "--dtype"),
        (["--speculate", "draft"], "--draft-model"),
        (["--threads", "100000"], "--threads must be at most"),
        (["--top-p", "2"], "top_p"),
    ],
)
def test_what_cannot_load_is_one_line(model, flags, words):
    message = run("generate", model, "a", *flags)
    assert message.startswith("hornbeam: ")
    assert words in message
    assert "\n" not in message


def test_server_that_cannot_start_exits_with_one_line(model):
    def last_line(*flags):
        done = subprocess.run([HORNBEAM, "serve", model, *flags], capture_output=True, text=True)
        assert (done.returncode, "Traceback" in done.stderr) == (1, False)
        return done.stderr.splitlines()[-1]

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Cannot listen on 127.0.0.1 port {port}" in last_line("--port", str(port))
    assert "missing.txt" in last_line("--port", "0", "--catalog", "a=missing.txt")


def test_the_help_says_which_requests_speculate():
    words = " ".join(run("serve", "--help").replace("│", " ").split())
    assert "Only requests with beam_width 1 and n 1 use them." in words


def test_an_adapter_is_not_merged_into_a_model_that_nobody_chose(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "team/base"}')
    refusal = run("serve", "--adapter", tmp_path, "--port", "0")
    assert "was trained on team/base, and the default MODEL is" in refusal
