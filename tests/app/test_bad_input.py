import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings

JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ('{"prompt": "a", "beam_widht": 2}', "beam_widht", "Did you mean beam_width"),
        ('{"prompt": "a", "beam_width": "2"}', "beam_width", "must be an integer"),
        ('{"prompt": "a", "beam_width": 1000000000}', "beam_width", "4096"),
        ('{"prompt": "a", "max_tokens": true}', "max_tokens", "integer"),
        ('{"prompt": "a", "top_p": 2}', "top_p", "between 0 and 1"),
        ('{"prompt": "a", "temperature": 1e999}', "temperature", "finite"),
        ('{"prompt": "a", "logit_bias": {"a": 1}}', "logit_bias", "token ids"),
        ('{"prompt": "a", "logits_processors": ["regx"]}', "logits_processors", "regex"),
        ('{"prompt": "a", "continue_final_message": true}', "continue_final_message", "messages"),
        ('{"prompt": ["1"]}', "prompt", "token ids"),
        ('{"prompt": [99999999]}', "prompt", "99999999"),
        ('{"messages": [{"role": "user", "contnet": "a"}]}', "messages[0].contnet", "content"),
        ('{"prompt": "a", "max_tokens": 1.5}', "max_tokens", "integer"),
        ('{"prompt": "a", "max_tokens": 512}', "max_tokens", "context"),
        ('{"prompt": ""}', "prompt", "empty"),
        ("{}", "prompt", "one of prompt, messages and history"),
        ("[]", None, "JSON object"),
        ('{"prompt": ', None, "Not valid JSON"),
        ('{"prompt": "a", "temperature": NaN}', None, "NaN"),
        ('{"prompt": "\\ud800"}', None, "surrogate"),
        pytest.param("[" * 5000 + "]" * 5000, None, "nests", id="nested"),
    ],
)
def test_bad_body_gets_a_400_that_names_the_cause(http, body, param, words):
    response = http.post("/generate", content=body, headers=JSON)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "invalid_request")
    assert words in error["message"]
    assert (error["param"] or "").startswith(param or "")


def processor(name, /, **args):
    return {"prompt": "a", "logits_processors": [{"name": name, "args": args}]}


HUGE = "the quick brown fox " * 200_000
REFERENCES = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(6000)} | {"d6000": {}}
PATTERNS = [{"pattern": f"a.{{{i}}}b"} for i in range(1, 40)]
OVERSIZED = {
    "text": ({"prompt": HUGE}, "longer than the limit of 512 tokens"),
    "chat": ({"messages": [{"role": "user", "content": HUGE}]}, "longer than the limit"),
    "parts": ({"messages": [{"role": "user", "content": [{}] * 10_000}]}, "at most 10000"),
    "widths": ({"prompt": "a", "beam_width": [2] * 4097}, "at most 4096"),
    "forced": (processor("force_prefix", text=HUGE), "16384 bytes"),
    "entry": (processor("catalog", entries=[HUGE]), "entries[0] is longer"),
    "prefix": (processor("catalog", entries=["a"], prefix=HUGE), "at most 64"),
    "regex size": (processor("regex", pattern=HUGE), "larger than"),
    "regex run": (processor("regex", pattern="a{17000}"), "forces more than"),
    # Unrehearsed, the first overflows llguidance's stack and the second compiles for minutes.
    "schema depth": (
        processor("json_schema", schema={"$defs": REFERENCES, "$ref": "#/$defs/d0"}),
        "nests too deeply",
    ),
    "schema time": (
        processor("json_schema", schema={"type": "string", "allOf": PATTERNS, "maxLength": 50}),
        "to compile",
    ),
    "endless grammar": (processor("grammar", lark='start: "a" start'), "cannot be followed"),
}


@pytest.mark.parametrize("case", OVERSIZED)
def test_oversized_request_is_refused_and_the_next_succeeds(http, generate, case):
    body, words = OVERSIZED[case]
    response = http.post("/generate", json=body)
    assert (response.status_code, words in response.text) == (400, True), response.text
    number = str(len(case))  # mostly a new grammar, which needs a living compiler
    assert generate(**processor("regex", pattern=number))["outputs"][0]["text"] == number


def test_tokenizer_routes_are_bounded_but_reach_past_the_context(http):
    assert http.post("/tokenize", json={"prompt": HUGE}).status_code == 400
    assert http.post("/detokenize", json={"tokens": [5] * 200_000}).status_code == 400
    assert http.post("/tokenize", json={"prompt": "z" * 100_000}).json()["count"] == 100_000


def test_prompt_that_can_never_fit_the_cache_is_refused(start):
    _, http = start(cache_tokens=64)
    response = http.post("/generate", json={"prompt": [5] * 64, "max_tokens": 1})
    assert (response.status_code, "--cache-tokens" in response.text) == (400, True)


def test_body_that_a_foreign_page_could_post_is_refused(http):
    response = http.post(
        "/generate", content='{"prompt": "a"}', headers={"Content-Type": "text/plain"}
    )
    assert (response.status_code, "Content-Type" in response.text) == (400, True)


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": ["a"] * 257},
        {"prompt": ["a"] * 17, "beam_width": 4096},
        {"prompt": "a" * 100, "echo": True, "logprobs": 100, "n": 1000},
    ],
)
def test_prompts_together_are_bounded(http, body):
    response = http.post("/v1/completions", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")


def test_body_size_is_enforced_while_reading(start):
    _, http = start(max_body_bytes=100, max_upload_bytes=1000)
    assert http.post("/generate", json={"prompt": "a" * 100}).status_code == 413
    chunked = http.post("/generate", content=iter([b" " * 60] * 2), headers=JSON)
    assert (chunked.status_code, "--max-body-bytes" in chunked.text) == (413, True)
    assert http.put("/catalogs/a", json={"entries": ["a" * 100]}).status_code == 200
    assert http.put("/catalogs/a", json={"entries": ["a" * 1000]}).status_code == 413


def test_unknown_route_and_method_have_the_usual_shape(http):
    assert http.get("/nothing").json()["error"]["code"] == "route_not_found"
    assert http.get("/static/nothing").status_code == 404
    assert http.get("/generate").json()["error"]["code"] == "method_not_allowed"


def test_generated_requests_never_get_a_5xx(start):
    _, http = start(plugin=[], max_beam_width=8)
    url = str(http.base_url)
    schema = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
    statuses = set()
    for result in schema.get_all_operations():

        @seed(1)
        @settings(
            max_examples=15,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(result.ok().as_strategy())
        def call(case):
            response = case.call(base_url=url, timeout=180)
            assert response.status_code < 500, response.text
            statuses.add(response.status_code)

        call()
    assert {200, 400, 404} <= statuses
