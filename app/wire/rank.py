"""The request and response of `/rank`. `RankParams` checks the ranges."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, NotRequired, cast
from uuid import uuid4

from pydantic import BeforeValidator, Field
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from ...engine import limits
from ...engine.outputs.columns import fields_of
from ...engine.params import AnyPrompt, History, RankParams
from ...engine.results import Attributes, End, Entry, Ranked, RankResult, RankUsage, SoftmaxOver
from .body import Items, Json, Neutral, expects
from .generate import GenerateRequest
from .history import PromptOrHistory
from .messages import Message, Messages, count_items
from .search import Int64, Integer, PromptFields

_PARAMS = {field.name for field in fields(RankParams)}
_BaselinePrompt = Annotated[
    str | Items[Int64 | str] | Messages, expects("text, a list of token ids or a list of messages")
]


def _count_prompts(baseline: object) -> object:
    """Refuses too many prompts or messages before validation, which takes far longer."""
    if isinstance(baseline, list):
        if len(baseline) > limits.BASELINE_PROMPTS:
            raise ValueError(f"takes 1 to {limits.BASELINE_PROMPTS} prompts")
        chats = (item for item in baseline if item and type(item) is list and type(item[0]) is dict)
        count_items([message for chat in chats for message in chat])
    return baseline


class RankRequest(PromptOrHistory, PromptFields):
    neutral: ClassVar[Neutral] = {"stream": (False,)}
    misplaced: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(GenerateRequest.model_fields, "Leave it out, or use /generate."),
        "beam_width": "The search is exact. Leave it out, and set n for the number of results.",
        "max_tokens": "Entries are always scored whole. Leave it out; max_rows bounds the work.",
        "renormalize": "Leave it out: each result's probability is its share among the entries.",
        "logits_processors": "Send catalog or candidates, with the other arguments beside it.",
        "constrain_after": "Generate the thought first, and send it as the end of the prompt.",
        "entries": "Send the entries as candidates.",
        "name": "Send the catalog's name as catalog.",
    }

    model: str | None = None
    """If given, a name that the model is served under."""
    catalog: Annotated[str, expects("a catalog's name; send entries as candidates")] | None = None
    """The name of the catalog to rank. By default, a recommender folder's items."""
    candidates: (
        Annotated[list[Any] | Json, expects("a list of entries, or a mapping from id to entry")]
        | None
    ) = None
    """Entries for this request alone, in place of a catalog."""
    n: Integer | None = None
    """Results returned, best first: by default 10 of a catalog, or all of the candidates."""
    prefix: str | None = None
    """Put before each text entry. By default, what the end of the prompt calls for."""
    include: list[Any] | None = None
    """Only these ids or entries."""
    exclude: list[Any] = Field(default=[])
    """Not these ids or entries."""
    filter: Annotated[Json, expects('an object such as {"price": {"$lt": 20}}')] | None = None
    """Only entries whose attributes match, such as {"category": "books", "price": {"$lt": 20}}."""
    boost: list[Any] = Field(default=[])
    """Added to scores. Each has "by", and one of "entries", "filter" and "attribute"."""
    end: Literal["auto", "eos", "boundary", "none"] = RankParams.end
    """What is scored after an entry: an end token, any closing token, or nothing."""
    length_penalty: float = RankParams.length_penalty
    """score = logprob / length ** length_penalty."""
    max_rows: Integer | None = None
    """The most logit rows to spend. Past it come the best results found, and a warning."""
    softmax_over: SoftmaxOver | None = None
    """What a token's probability is a share of: all tokens, its level's, or its siblings."""
    max_per: Annotated[dict[str, Integer], expects('an object such as {"brand": 2}')] | None = None
    """The most results that may share a value of an attribute, such as {"brand": 2}."""
    baseline: Annotated[Items[_BaselinePrompt], BeforeValidator(_count_prompts)] | None = None
    """Typical prompts. Each entry's mean logprob after them is subtracted from its score."""
    cache_salt: str | None = None
    """Only requests with the same salt share cached prompts."""

    def translate(self) -> tuple[AnyPrompt, RankParams]:
        given = {name: value for name, value in self if name in _PARAMS}
        given["baseline"] = self.baseline and list(map(self._as_prompt, self.baseline))
        return self.any_prompt(), RankParams(**given)

    def _as_prompt(self, item: Any) -> AnyPrompt:
        """A chat of the baseline is rendered as the request's own is. Beside a history, a list is
        one too.
        """
        if item and isinstance(item[0], Message):
            return self.chat_of(item)
        return History(item) if self.history is not None and isinstance(item, list) else item


class RankedEntry(TypedDict):
    entry: Entry
    text: str
    token_ids: list[int]
    logprob: float
    score: float
    probability: float
    attributes: NotRequired[Attributes]


class RankResponse(TypedDict):
    id: str
    model: str
    model_version: str
    results: list[RankedEntry]
    proven: int
    mass: tuple[float, float]
    end: End
    usage: RankUsage
    catalog_version: NotRequired[int]
    unknown: NotRequired[list[int | str]]
    warning: NotRequired[str]


def ranking_json(model: str, version: str, result: RankResult) -> RankResponse:
    response: RankResponse = {
        "id": f"rank-{uuid4().hex}",
        "model": model,
        "model_version": version,
        "results": list(map(_ranked_json, result.results)),
        "proven": result.proven,
        "mass": result.mass,
        "end": result.end,
        "usage": result.usage,
    }
    if result.catalog_version is not None:
        response["catalog_version"] = result.catalog_version
    if result.unknown is not None:
        response["unknown"] = result.unknown
    if result.warning is not None:
        response["warning"] = result.warning
    return response


def ranking_size(result: RankResult) -> int:
    """Estimates how many JSON values the response holds, beside its ids and attributes."""
    return sum(5 + len(ranked.token_ids) for ranked in result.results)


def _ranked_json(ranked: Ranked) -> RankedEntry:
    data = cast(RankedEntry, fields_of(ranked))
    if ranked.attributes is None:
        del data["attributes"]
    return data
