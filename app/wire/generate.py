"""The request, response and events of `/generate`."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, NotRequired
from uuid import uuid4

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from ...engine.params import AnyPrompt, Params
from ...engine.results import (
    Attributes,
    Entry,
    FinishReason,
    Output,
    Progress,
    Result,
    TokenLogprob,
    TraceStep,
    Usage,
)
from .body import Json
from .history import PromptOrHistory
from .search import Integer, SearchFields


class GenerateRequest(PromptOrHistory, SearchFields):
    misplaced: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(["boost", "max_per", "baseline"], "Leave it out, or use /rank."),
        "softmax_over": "Send it among the arguments of the catalog processor.",
    }

    logprobs: Integer | None = None
    """Return each token's log-probability, with this many alternatives."""
    prompt_logprobs: Integer | None = None
    """The same for the prompt, from its second token on."""

    def translate(self) -> tuple[AnyPrompt, Params]:
        return self.any_prompt(), self._params()


class Candidate(TypedDict):
    id: int
    token: str
    logprob: float


class Logprob(Candidate):
    top: list[Candidate]


class GenerateOutput(TypedDict):
    text: str
    token_ids: list[int]
    score: float
    cumulative_logprob: float
    finish_reason: FinishReason
    index: NotRequired[int]
    logprobs: NotRequired[Iterable[Logprob]]
    entry: NotRequired[Entry | None]
    entries: NotRequired[list[Entry]]
    attributes: NotRequired[Attributes]


class GenerateResponse(TypedDict):
    id: str
    model: str
    model_version: str
    outputs: Iterable[GenerateOutput]
    proven: int | None
    usage: Usage
    catalog_version: NotRequired[int]
    unknown: NotRequired[list[int | str]]
    prompt_logprobs: NotRequired[Iterable[Logprob]]
    warning: NotRequired[str]
    trace: NotRequired[Iterable[TraceStep]]


def response_json(model: str, version: str, params: Params, result: Result) -> GenerateResponse:
    """Builds the response. Long lists are generators, so it can be serialized only once, lazily."""
    numbered = not params.uses_beams
    response: GenerateResponse = {
        "id": f"gen-{uuid4().hex}",
        "model": model,
        "model_version": version,
        "outputs": (_output(output, numbered) for output in result.outputs),
        "proven": result.proven,
        "usage": result.usage,
    }
    if result.catalog_version is not None:
        response["catalog_version"] = result.catalog_version
    if result.prompt_logprobs is not None:
        response["prompt_logprobs"] = _logprobs(result.prompt_logprobs)
    if result.unknown is not None:
        response["unknown"] = result.unknown
    if result.warning is not None:
        response["warning"] = result.warning
    if result.trace is not None:
        response["trace"] = (step for step in result.trace)
    return response


def response_size(params: Params, results: Iterable[Result]) -> int:
    """Estimates how many JSON values the response holds, beside its ids and attributes."""
    size = 0
    for result in results:
        size += len(result.prompt_logprobs or ()) * _values_per_token(params.prompt_logprobs)
        size += result.usage.completion_tokens * _values_per_token(params.logprobs)
        size += sum(6 * (len(s.kept) + len(s.finished) + len(s.pruned)) for s in result.trace or ())
        size += 5 * len(result.outputs)
    return size


def progress_size(params: Params, batch: Iterable[Progress]) -> int:
    values = _values_per_token(params.logprobs)
    return sum(8 + 2 * len(each.beams) + values * len(each.logprobs or ()) for each in batch)


def progress_json(params: Params, progress: Progress) -> Json:
    data: Json = {"delta": progress.delta, "beams": progress.beams}
    if not params.uses_beams:
        data["index"] = progress.index
    if progress.logprobs is not None:
        data["logprobs"] = _logprobs(progress.logprobs)
    return data


def _output(output: Output, numbered: bool) -> GenerateOutput:
    data: GenerateOutput = {
        "text": output.text,
        "token_ids": output.token_ids,
        "score": output.score,
        "cumulative_logprob": output.cumulative_logprob,
        "finish_reason": output.finish_reason,
    }
    if numbered:
        data["index"] = output.index
    if output.logprobs is not None:
        data["logprobs"] = _logprobs(output.logprobs)
    if output.entries is not None:
        data["entry"], data["entries"] = output.entry, output.entries
    if output.attributes is not None:
        data["attributes"] = output.attributes
    return data


def _values_per_token(logprobs: int | None) -> int:
    return 1 if logprobs is None else 4 + 3 * logprobs


def _logprobs(tokens: Iterable[TokenLogprob]) -> Iterable[Logprob]:
    return (
        {
            "id": token.id,
            "token": token.token,
            "logprob": token.logprob,
            "top": [
                {"id": top.id, "token": top.token, "logprob": top.logprob} for top in token.top
            ],
        }
        for token in tokens
    )
