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
        ("{}", "prompt", "either prompt or messages"),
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
