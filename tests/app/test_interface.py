"""Outside programs are written against these names. Add to them; never take one away."""

from dataclasses import fields

import pytest
import typer.main

import hornbeam.engine
from hornbeam.app.cli import cli
from hornbeam.app.evaluation.metrics import Evaluation
from hornbeam.app.settings import Settings
from hornbeam.app.wire.generate import GenerateRequest
from hornbeam.app.wire.rank import RankRequest
from hornbeam.engine import Options, Params, RankParams
from hornbeam.engine.evaluation.metrics import SearchMetrics

ROUTES = """post:/generate get:/processors get:/catalogs get:/catalogs/{name} put:/catalogs/{name}
delete:/catalogs/{name} post:/v1/completions post:/v1/chat/completions get:/v1/models
get:/v1/models/{name} post:/tokenize post:/detokenize get:/tokenizer_info get:/health get:/ready
get:/metrics post:/rank patch:/catalogs/{name} get:/catalogs/{name}/entries post:/reload"""
PROMPT = "truncate_prompt_tokens source_language target_language"
SEARCH = f"""model beam_width n max_tokens min_tokens length_penalty early_stopping renormalize
beam_groups diversity_penalty temperature top_k top_p min_p seed stop stop_token_ids ignore_eos
logprobs logits_processors repetition_penalty presence_penalty frequency_penalty logit_bias
allowed_token_ids prediction cache_salt trace stream skip_special_tokens constrain_after
max_free_tokens stochastic_beams {PROMPT}"""
CHAT = "messages add_generation_prompt continue_final_message chat_template_kwargs"
HISTORY = "history skip_unknown exclude_history"
OPENAI = """num_beams use_beam_search best_of response_format structured_outputs stream_options user
metadata"""
FIELDS = {
    "GenerateRequest": f"{SEARCH} {CHAT} prompt prompt_logprobs {HISTORY}",
    "CompletionRequest": f"{SEARCH} {OPENAI} prompt echo",
    "ChatRequest": f"{SEARCH} {OPENAI} {CHAT} max_completion_tokens top_logprobs tools tool_choice",
    "TokenizeRequest": f"{CHAT} model prompt tools add_special_tokens return_token_strs",
    "CatalogUpload": "entries prefixes skip_unspellable",
    "CatalogPatch": "upsert delete skip_unknown",
    "RankRequest": f"""{CHAT} {PROMPT} model prompt cache_salt catalog candidates n prefix include
    exclude filter end length_penalty boost max_rows {HISTORY}""",
    "RankResponse": "id model results proven mass end usage catalog_version model_version warning",
    "RankedEntry": "entry text token_ids logprob score probability attributes",
    "RankUsage": "prompt_tokens cached_tokens rows passes",
    "GenerateResponse": "id model model_version outputs proven usage prompt_logprobs warning trace",
    "GenerateOutput": """text token_ids score cumulative_logprob finish_reason index logprobs entry
    entries attributes""",
    "Usage": "prompt_tokens completion_tokens cached_tokens drafted_tokens accepted_tokens",
}
ENGINE_FLAGS = """device dtype quantize cache-tokens max-batch-tokens max-beam-width
max-catalog-bytes max-logits-bytes plugin catalog chat-template speculate draft-model draft-tokens
enable-beam-search-kernel no-enable-beam-search-kernel enable-model-kernels enable-cuda-graphs
enable-prefix-cache adapter max-context skip-unspellable catalog-dir catalog-dir-read-only
reload-at-start"""
FLAGS = {
    "serve": f"""{ENGINE_FLAGS} host port served-model-name api-key admin-key allow-origin max-queue
    max-body-bytes max-upload-bytes request-timeout step-timeout drain-timeout log-level
    stream-interval""",
    "generate": f"{ENGINE_FLAGS} json chat beam-width n max-tokens logits-processors",
    "rank": f"{ENGINE_FLAGS} json chat candidates n end filter boost",
    "batch": f"{ENGINE_FLAGS} concurrency template beam-width candidates chat rank resume strict",
    "eval": f"{ENGINE_FLAGS} widths k json plot strict rank against out attributes",
    "pack": """ids history-items template separator softmax-over level-tokens first-code-token
    codebook-size first-id""",
}
METRICS = """requests_running requests_waiting cache_tokens cache_tokens_used forward_passes_total
preemptions_total cached_tokens_total drafted_tokens_total accepted_tokens_total errors_total
queue_seconds_bucket first_token_seconds_bucket request_seconds_bucket batch_rows_bucket
beam_width_bucket release_info catalog_stale_seconds failed_reloads_total"""
EXPORTS = """Chat Engine HornbeamError Options Output Params Progress RankParams RankResult Result
to_dataframe History evaluate to_tensors"""
CALLS = "generate stream rank generate_sync rank_sync generate_many rank_many update_weights asleep"
ARGUMENTS = {
    "catalog": "name entries prefix end include exclude filter skip_unspellable",
    "force_prefix": "text token_ids tokens",
}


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
    assert not missing(CALLS, dir(hornbeam.engine.Engine))


def test_processors_arguments(http):
    described = {p["name"]: p["arguments"] for p in http.get("/processors").json()["processors"]}
    for name, names in ARGUMENTS.items():
        assert not missing(names, described[name]["properties"]), name
    assert not missing("eos none boundary", described["catalog"]["properties"]["end"]["enum"])


def test_a_catalogs_description_and_entries(http):
    description = "name entries prefixes longest bytes sample version"
    assert not missing(description, http.get("/catalogs/cities").json())
    assert not missing("entries next", http.get("/catalogs/cities/entries").json())
    route = http.get("/openapi.json").json()["paths"]["/catalogs/{name}/entries"]["get"]
    assert not missing("id limit cursor search", (each["name"] for each in route["parameters"]))


def test_an_evaluations_columns():
    columns = "width recall ndcg mrr agreement proven rows seconds"
    assert not missing(columns, (field.name for field in fields(SearchMetrics)))
    assert not missing("searches k cases problems", (field.name for field in fields(Evaluation)))


def test_every_option_is_a_flag_and_every_parameter_a_field():
    assert {field.name for field in fields(Options)} - set(Settings.model_fields) == {"plugins"}
    unreachable = {field.name for field in fields(Params)} - set(GenerateRequest.model_fields)
    assert unreachable == {"default_max_tokens"}
    assert {field.name for field in fields(RankParams)} <= set(RankRequest.model_fields)
