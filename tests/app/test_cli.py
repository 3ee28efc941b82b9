import json
import socket
import subprocess
import sys

import pytest

from hornbeam.app import cli
from hornbeam.app.flags import read_settings
from hornbeam.app.settings import Settings
from tests.server import HORNBEAM

ENGINE = ["--dtype", "float64", "--cache-tokens", "1024"]


@pytest.fixture
def run(monkeypatch, capsys):
    """The command's output, or the one line with which it failed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hornbeam", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code or capsys.readouterr().out

    return run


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


def test_generate_equals_the_route(run, model, generate):
    ngram = {"name": "no_repeat_ngram", "args": {"size": 1}}
    flags = ["--beam-width", "[2, 3]", "--max-tokens", "5", "--early-stopping", "never"]
    flags += ["--stop", "1", "--logits-processors", json.dumps(ngram), "--ignore-eos"]
    printed = json.loads(run("generate", model, "Hello", "--json", *flags, *ENGINE))
    body = {"beam_width": [2, 3], "max_tokens": 5, "early_stopping": "never", "stop": "1"}
    expected = generate(prompt="Hello", **body, logits_processors=[ngram], ignore_eos=True)
    assert token_ids(printed) == token_ids(expected)


def test_table_shows_text_as_text(run, model):
    catalog = {"name": "catalog", "args": {"entries": [{"id": 1, "text": "[bold]\x1b[2J"}]}}
    table = run("generate", model, "a", "--logits-processors", json.dumps(catalog), *ENGINE)
    assert r"[bold]\x1b[2J" in table
    assert "\x1b" not in table


def test_batch_answers_in_order_with_error_lines(run, model, generate, tmp_path):
    long, short = (
        {"prompt": "a", "beam_width": 2, "max_tokens": 30},
        {"prompt": "b", "max_tokens": 1},
    )
    lines = [json.dumps(long), "", "{oops", '{"prompt": "a", "stream": true}', json.dumps(short)]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\r\n".join(lines), encoding="utf-8-sig")
    run("batch", model, source, target, "--concurrency", "2", *ENGINE)
    first, broken, streamed, last = map(json.loads, target.read_text().rstrip().split("\n"))
    assert token_ids(first) == token_ids(generate(**long))
    assert token_ids(last) == token_ids(generate(**short))
    assert (broken["line"], streamed["line"], streamed["error"]["param"]) == (3, 4, "stream")


def test_interrupted_batch_keeps_its_finished_lines(model, plugin_flags, gate, tmp_path):
    lines = [
        {"prompt": "a"},
        {"prompt": "b"},
        {"prompt": "c", "logits_processors": [gate.processor]},
    ]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, lines)))
    flags = ["--concurrency", "1", *ENGINE, *plugin_flags]
    with subprocess.Popen([HORNBEAM, "batch", model, source, target, *flags]) as process:
        try:
            gate.wait_until_held()
        finally:
            process.kill()
    assert [len(json.loads(line)["outputs"]) for line in target.read_bytes().splitlines()] == [1, 1]


@pytest.mark.parametrize(("text", "words"), [("a\n{% if %}", "line 2"), ("\n", "is empty")])
def test_bad_chat_template_stops_the_start(run, model, tmp_path, text, words):
    (template := tmp_path / "chat.jinja").write_text(text)
    assert words in run("generate", model, "a", "--chat-template", template, *ENGINE)


def test_batch_loses_no_file(run, model, tmp_path):
    source, link, target = tmp_path / "in.jsonl", tmp_path / "link.jsonl", tmp_path / "out.jsonl"
    source.write_text('{"prompt": "a"}')
    link.symlink_to(source)
    target.write_text("earlier")
    assert "is the input" in run("batch", model, source, link)
    assert "nothing" in run("batch", tmp_path / "nothing", source, target)
    assert (source.read_text(), target.read_text()) == ('{"prompt": "a"}', "earlier")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--plugin", "mine=no_such_module:f"], "no_such_module"),
        (["--plugin", "mine"], "NAME=VALUE"),
        (["--catalog", "mine=missing.txt"], "missing.txt"),
        (["--dtype", "float8"], "--dtype"),
        (["--speculate", "draft"], "--draft-model"),
        (["--top-p", "2"], "top_p"),
    ],
)
def test_what_cannot_load_is_one_line(run, model, flags, words):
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
