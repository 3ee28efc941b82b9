"""Each row of docs/limits.md, at the value that the page gives and just past it."""

import json
import math
import re
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest
from fastapi.testclient import TestClient

from hornbeam.app.server import create_app
from hornbeam.app.service import Service
from hornbeam.app.settings import Settings
from hornbeam.engine.errors import InvalidRequest
from hornbeam.engine.inputs.intake import Intake
from tests.tiny import make_tokenizer, save_model

PAGE = (
    (Path(__file__).parents[2] / "docs/limits.md")
    .read_text()
    .replace("\N{MULTIPLICATION SIGN}", "*")
)
ACCEPTED = "The engine would have run this."


def table(header):
    bodies = re.findall(rf"(?m)^{re.escape(header)}\n.*\n((?:\|.*\n)+)", PAGE)
    rows = [line.strip("| ").split(" | ") for body in bodies for line in body.splitlines()]
    return {label: cells for label, *cells in rows}


MOST = {
    label: int(re.match(r"[\d,]+", cell)[0].replace(",", ""))
    for label, [cell] in table("| Limit | Most |").items()
}
RANGES = {
    label.split("`")[1]: [float(cell.replace(",", "")) for cell in cells]
    for label, cells in table("| Field | From | To |").items()
}


def generate(**fields):
    return "POST", "/generate", {"prompt": [5], "max_tokens": 1} | fields


def complete(**fields):
    return "POST", "/v1/completions", {"prompt": [5], "max_tokens": 1} | fields


def chat(**fields):
    messages = [{"role": "user", "content": "a"}]
    return "POST", "/v1/chat/completions", {"messages": messages, "max_tokens": 1} | fields


def rank(**fields):
    source = {} if "candidates" in fields else {"catalog": "shop"}
    return "POST", "/rank", {"prompt": [5]} | source | fields


def upload(name="a", **fields):
    return "PUT", f"/catalogs/{name}", {"entries": ["a"]} | fields


def processor(name, /, **args):
    return generate(logits_processors=[{"name": name, "args": args}])


def with_attributes(attributes):
    return upload(entries=[{"text": "a", "attributes": attributes}])


def nested(levels, wrap, value):
    return nested(levels - 1, wrap, wrap(value)) if levels else value


def parts(total, most):
    return [min(most, total - start) for start in range(0, total, most)]


def factors(total, most):
    """Two whose product is `total`, or else the least above it. The first is at most `most`."""
    first = min(range(most // 2, most + 1), key=lambda first: -total % first)
    return first, -(-total // first)


def requiring(size):
    phrases = [{"phrases": ["a" * part]} for part in parts(size, 1024)]
    specs = [{"name": "require", "args": args} for args in phrases]
    return generate(logits_processors=specs, max_tokens=9000)


def several_prompts(choices):
    prompts, samples = factors(choices, 256)
    return complete(prompt=[[5]] * prompts, n=samples)


def search_of(values):
    steps, rest = divmod(values, 4000)
    return generate(n=4000, temperature=1, max_tokens=steps, prompt_logprobs=rest)


def response_of(values):
    samples, steps = factors(-(-values // 2), 2000)
    return complete(prompt=[[5], [6]], n=samples, max_tokens=steps)


def naming(entries):
    samples, shared = factors(entries, 4000)
    method, path, body = processor("catalog", entries=dict.fromkeys(map(str, range(shared)), "a"))
    return method, path, body | {"n": samples, "temperature": 1, "max_tokens": 2}


def results_of(tokens):
    path, count = factors(tokens, 1000)
    short = [[5 + number % 100, 5 + number // 100] for number in range(count - 1)]
    return rank(candidates=[[4] * (path - 1), *short], end="eos", max_rows=1)


def capping(count):
    ones = dict.fromkeys(map(str, range(count)), 1)
    return rank(candidates=[{"text": "a", "attributes": ones}], max_per=ones)


def candidates(count):
    """1,875 groups of one beam, with 256 stop tokens and the model's own, stay 2,500 below the
    limit. No nearer product can be had.
    """
    width, ends = 1875 + (count > 4_000_000), list(range(3, 259))
    return generate(beam_width=width, beam_groups=width, diversity_penalty=1, stop_token_ids=ends)


def padded_schema(size):
    empty = len(json.dumps({"title": ""}, separators=(",", ":")))
    return processor("json_schema", schema={"title": "é" * (size - empty)})


# For each row, functions from a size to a request of that size. "é" is two bytes.
CASES = {
    "Levels of JSON": [lambda n: complete(metadata=nested(n - 1, lambda v: {"a": v}, 1))],
    "Prompts": [lambda n: complete(prompt=[[5]] * n)],
    "Several prompts * beams or samples": [several_prompts],
    "Messages, content parts and tool calls together": [
        lambda n: chat(
            messages=[{"role": "user", "content": [{"type": "text", "text": ""}] * (n - 1)}]
        )
    ],
    "Tools": [
        lambda n: chat(
            tools=[{"type": "function", "function": {"name": f"t{i}"}} for i in range(n)],
            tool_choice="none",
        )
    ],
    "Samples (`n` at width 1)": [lambda n: generate(n=n, temperature=1)],
    "Steps in a list of widths": [lambda n: generate(beam_width=[2] * n)],
    "`logprobs`, `top_logprobs`, `prompt_logprobs`": [
        lambda n: generate(logprobs=n),
        lambda n: chat(logprobs=True, top_logprobs=n),
        lambda n: generate(prompt_logprobs=n),
    ],
    "Strings in `stop`": [lambda n: generate(stop=["z"] * n)],
    "Bytes of a stop string": [lambda n: generate(stop="é" + "z" * (n - 2))],
    "`stop_token_ids`": [lambda n: generate(stop_token_ids=[7] * n)],
    "Bytes of `constrain_after`": [
        lambda n: generate(constrain_after="é" + "z" * (n - 2), max_tokens=999)
    ],
    "`logits_processors`": [
        lambda n: generate(logits_processors=[{"name": "no_repeat_ngram", "args": {"size": 2}}] * n)
    ],
    "Values in a search": [search_of],
    "Values in the response to several prompts, or with `echo`": [response_of],
    "Entries that a response could name": [naming],
    "Nodes in a `trace`": [lambda n: generate(trace=True, max_tokens=-(-n // 10))],
    "Candidates in a step": [candidates],
    "Tokens for `/detokenize`": [lambda n: ("POST", "/detokenize", {"tokens": [5] * n})],
    "Results (`n`)": [lambda n: rank(n=n)],
    "`max_rows`": [lambda n: rank(max_rows=n)],
    "Tokens in the results: `n` * (longest entry + 1)": [results_of],
    "Items in `boost`": [lambda n: rank(boost=[{"by": 1, "entries": ["a"]}] * n)],
    "A boost's `by`, of either sign": [
        lambda n: rank(boost=[{"by": n, "entries": ["a"]}]),
        lambda n: rank(boost=[{"by": -n, "entries": ["a"]}]),
    ],
    "Entries that all boosts list together": [
        lambda n: rank(boost=[{"by": 1, "entries": ["a"] * part} for part in parts(n, 60_000)])
    ],
    "Ids in `history`": [lambda n: rank(prompt=None, history=["a"] * n)],
    "Attributes in `max_per`": [capping],
    "Prompts in `baseline`": [lambda n: rank(baseline=["a"] * n)],
    "Entries under a `baseline`, those that are filtered out included": [
        lambda n: rank(candidates=dict.fromkeys(map(str, range(n)), "a"), baseline=["a"])
    ],
    "`no_repeat_ngram` size": [lambda n: processor("no_repeat_ngram", size=n)],
    "Words in `bad_words`": [lambda n: processor("bad_words", words=["z"] * n)],
    "Characters of a bad word": [lambda n: processor("bad_words", words=["é" * n])],
    "Phrases in `require`": [
        lambda n: generate(
            logits_processors=[{"name": "require", "args": {"phrases": ["a"] * n}}], max_tokens=99
        )
    ],
    "Bytes of the phrases of one `require`": [
        lambda n: generate(
            logits_processors=[{"name": "require", "args": {"phrases": ["é", "a" * (n - 2)]}}],
            max_tokens=9000,
        )
    ],
    "Bytes of the phrases of all of a request's": [requiring],
    "Bytes of `force_prefix`'s `text`": [
        lambda n: processor("force_prefix", text="é" + "a" * (n - 2))
    ],
    "`force_prefix`'s `token_ids` or `tokens`": [
        lambda n: processor("force_prefix", token_ids=[5] * n),
        lambda n: processor("force_prefix", tokens=["a"] * n),
    ],
    "Bytes that a grammar dictates in a row": [lambda n: processor("regex", pattern=f"a{{{n}}}")],
    "Characters of a regex, a grammar, or a schema as compact JSON": [
        lambda n: processor("regex", pattern="(?x)a" + " " * (n - 5)),
        lambda n: processor("grammar", lark='start: "a" //' + "é" * (n - 13)),
        padded_schema,
    ],
    "Inline `entries` or `candidates`": [
        lambda n: processor("catalog", entries=[[5]] * n),
        lambda n: rank(candidates=[[5]] * n, n=1),
    ],
    "Items in `include`, and in `exclude`": [
        lambda n: rank(include=["a"] * n),
        lambda n: rank(exclude=["a"] * n),
    ],
    "Tokens of an entry": [lambda n: upload(entries=[[5] * n])],
    "Characters of an entry": [lambda n: upload(entries=["-" * n], prefixes=[""])],
    "A catalog's prefixes": [lambda n: upload(prefixes=["z" * i for i in range(n)])],
    "Characters of a prefix": [lambda n: upload(prefixes=["é" * n])],
    "Characters of a catalog's name": [lambda n: upload("_.-" + "a" * (n - 3))],
    "A catalog's attributes": [lambda n: with_attributes({f"a{i}": 1 for i in range(n)})],
    "Characters of an attribute's name": [lambda n: with_attributes({"é" * n: 1})],
    "Bytes of an entry's attributes": [lambda n: with_attributes({"a": ["é"], "b": "z" * (n - 3)})],
    "Levels of `$and` and `$or`": [
        lambda n: rank(filter=nested(n, lambda inner: {"$or": [inner]}, {"tag": "x"}))
    ],
    "Conditions in a request's filters": [lambda n: rank(filter={"$or": [{"tag": "x"}] * n})],
    "Values in a request's filters": [lambda n: rank(filter={"tag": {"$in": ["x"] * n}})],
    "Characters of those values": [lambda n: rank(filter={"tag": {"$ne": "é" * n}})],
    "Entries in a page": [lambda n: ("GET", f"/catalogs/shop/entries?limit={n}", None)],
    "Words in `search`": [lambda n: ("GET", f"/catalogs/shop/entries?search={'a+' * n}", None)],
    "Characters of `search`": [lambda n: ("GET", f"/catalogs/shop/entries?search={'é' * n}", None)],
}


@pytest.fixture(scope="module")
def refusal(tmp_path_factory):
    """The message with which a request is refused, or None. Nothing is generated: some of these
    would take minutes.
    """

    def prepare_only(*args):
        prepare(*args)
        raise InvalidRequest(ACCEPTED)

    def refusal(method, path, body):
        with patch.object(Intake, "prepare", prepare_only):
            response = http.request(method, path, json=body)
        assert response.status_code in (200, 400), response.text
        message = response.json().get("error", {}).get("message")
        return None if message == ACCEPTED else message

    tokenizer, prepare = make_tokenizer(), Intake.prepare
    tokenizer.add_tokens(["-" * 32])  # so that the longest text is not too many tokens
    folder = tmp_path_factory.mktemp("long")
    model = save_model(folder, tokenizer=tokenizer, max_position_embeddings=16_384)
    service = Service(Settings(model=model, cache_tokens=16_384))
    service.load()
    with closing(service), TestClient(create_app(service), "http://localhost") as http:
        entries = [{"id": id, "text": id, "attributes": {"tag": "x"}} for id in "ab"]
        assert refusal(*upload("shop", entries=entries)) is None
        yield refusal


def test_every_row_has_a_case():
    assert list(CASES) == list(MOST)


@pytest.mark.parametrize("row", CASES)
def test_a_limit_may_be_reached_but_not_passed(refusal, row):
    for request_of in CASES[row]:
        assert refusal(*request_of(MOST[row])) is None
        assert str(MOST[row]) in (refusal(*request_of(MOST[row] + 1)) or "").replace(",", "")


@pytest.mark.parametrize("field", RANGES)
def test_a_range_includes_its_ends_and_no_more(refusal, field):
    def request_of(value):
        groups = (
            {"beam_width": 2, "beam_groups": 2} if field == "diversity_penalty" and value else {}
        )
        return generate(**groups, **{field: {"5": value} if field == "logit_bias" else value})

    for end, outward in zip(RANGES[field], (-math.inf, math.inf), strict=True):
        inside = math.nextafter(0, 1) if (field, end) == ("top_p", 0) else end
        assert refusal(*request_of(inside)) is None
        assert field in (refusal(*request_of(math.nextafter(end, outward))) or "")


@pytest.mark.parametrize("name", ["-a", ".a", "a b"])
def test_a_catalogs_name_follows_the_rule_on_the_page(refusal, name):
    assert "name" in (refusal(*upload(name)) or "")


def test_the_servers_defaults_are_those_on_the_page():
    units = {"MiB": 2**20, "GiB": 2**30, "": 1}
    for default, flag in table("| Limit | Default | Flag |").values():
        number, _, unit = default.replace(",", "").partition(" ")
        expected = int(number) * units[unit] if number.isdigit() else None
        assert Settings.model_fields[flag.strip("`-").replace("-", "_")].default == expected


def test_the_servers_own_limits_may_be_reached_but_not_passed(start):
    _, http = start(max_body_bytes=40_000, max_upload_bytes=50_000, max_beam_width=3, max_queue=2)

    def status(method, path, body, size=0):
        headers = {"Content-Type": "application/json"}
        content = json.dumps(body).ljust(size)
        return http.request(method, path, content=content, headers=headers).status_code

    for past in 0, 1:
        assert status(*generate(), size=40_000 + past) == (413 if past else 200)
        assert status(*upload(), size=50_000 + past) == (413 if past else 200)
        assert status(*generate(beam_width=3 + past)) == (400 if past else 200)
        assert status(*complete(prompt=["a"] * (2 + past))) == (400 if past else 200)
