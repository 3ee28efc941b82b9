"""Outside programs are written against these names. Add to them; never take one away."""

from dataclasses import fields

import pytest
import typer.main

import hornbeam.engine
from hornbeam.app.cli import cli
from hornbeam.app.settings import Settings
from hornbeam.app.wire.generate import GenerateRequest
from hornbeam.engine import Options, Params

ROUTES = """post:/generate get:/processors get:/catalogs get:/catalogs/{name} put:/catalogs/{name}
delete:/catalogs/{name} post:/v1/completions post:/v1/chat/completions get:/v1/models
get:/v1/models/{name} post:/tokenize post:/detokenize get:/tokenizer_info get:/health get:/ready
get:/metrics"""
SEARCH = """model beam_width n max_tokens min_tokens length_penalty early_stopping renormalize
beam_groups diversity_penalty temperature top_k top_p min_p seed stop stop_token_ids ignore_eos
logprobs logits_processors repetition_penalty presence_penalty frequency_penalty logit_bias
allowed_token_ids prediction cache_salt trace stream"""
CHAT = "messages add_generation_prompt continue_final_message chat_template_kwargs"
OPENAI = """num_beams use_beam_search best_of response_format structured_outputs stream_options user
metadata"""
FIELDS = {
    "GenerateRequest": f"{SEARCH} {CHAT} prompt prompt_logprobs",
    "CompletionRequest": f"{SEARCH} {OPENAI} prompt echo",
    "ChatRequest": f"{SEARCH} {OPENAI} {CHAT} max_completion_tokens top_logprobs tools tool_choice",
    "TokenizeRequest": f"{CHAT} model prompt tools add_special_tokens return_token_strs",
    "CatalogUpload": "entries prefixes",
    "GenerateResponse": "id model outputs proven usage prompt_logprobs warning trace",
    "GenerateOutput": """text token_ids score cumulative_logprob finish_reason index logprobs entry
    entries""",
    "Usage": "prompt_tokens completion_tokens cached_tokens drafted_tokens accepted_tokens",
}
ENGINE_FLAGS = """device dtype quantize cache-tokens max-batch-tokens max-beam-width
max-catalog-bytes max-logits-bytes plugin catalog chat-template speculate draft-model draft-tokens
enable-beam-search-kernel no-enable-beam-search-kernel enable-model-kernels enable-cuda-graphs
enable-prefix-cache"""
FLAGS = {
    "serve": f"""{ENGINE_FLAGS} host port served-model-name api-key admin-key allow-origin max-queue
    max-body-bytes max-upload-bytes request-timeout step-timeout drain-timeout log-level
    stream-interval""",
    "generate": f"{ENGINE_FLAGS} json chat beam-width n max-tokens logits-processors",
    "batch": f"{ENGINE_FLAGS} concurrency",
}
METRICS = """requests_running requests_waiting cache_tokens cache_tokens_used forward_passes_total
preemptions_total cached_tokens_total drafted_tokens_total accepted_tokens_total errors_total
queue_seconds_bucket first_token_seconds_bucket request_seconds_bucket batch_rows_bucket
beam_width_bucket"""
EXPORTS = "Chat Engine HornbeamError Options Output Params Progress Result"


def missing(names, present):
    return set(names.split()) - set(present)


def test_routes_and_fields(http):
    document = http.get("/openapi.json").json()
    paths = document["paths"]
    assert not missing(ROUTES, (f"{method}:{path}" for path in paths for method in paths[path]))
    for name, names in FIELDS.items():
        assert not missing(names, document["components"]["schemas"][name]["properties"]), name


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    params = typer.main.get_command(cli).commands[command].params
    flags = (flag for param in params for flag in (*param.opts, *param.secondary_opts))
    assert not missing(FLAGS[command], (flag.removeprefix("--") for flag in flags))


def test_metrics(http):
    series = (line.replace("{", " ").split()[0] for line in http.get("/metrics").text.splitlines())
    assert not missing(METRICS, (name.removeprefix("hornbeam_") for name in series))


def test_exports():
    exported = (name for name in hornbeam.engine.__all__ if getattr(hornbeam.engine, name))
    assert not missing(EXPORTS, exported)


def test_every_option_is_a_flag_and_every_parameter_a_field():
    assert {field.name for field in fields(Options)} - set(Settings.model_fields) == {"plugins"}
    unreachable = {field.name for field in fields(Params)} - set(GenerateRequest.model_fields)
    assert unreachable == {"default_max_tokens"}
