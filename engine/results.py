"""What a caller gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

FinishReason = Literal["stop", "length"]
End = Literal["eos", "boundary", "none"]
SoftmaxOver = Literal["vocabulary", "level", "catalog"]
Entry = str | int | list[int] | list[str]
Attributes = dict[str, str | int | float | bool | list[str]]


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the model, before any logits processor. Always finite."""

    id: int
    token: str  # for display: a special token's name, and \xNN for part of a character
    bytes: bytes  # what the token adds to the text
    logprob: float
    top: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True, slots=True)
class Output:
    text: str
    token_ids: list[int]
    score: float
    cumulative_logprob: float
    finish_reason: FinishReason
    index: int  # the rank in a beam search; otherwise the sample's number, as in `Progress`
    logprobs: Sequence[TokenLogprob] | None = None
    # Under a catalog, every entry with these tokens; empty if the output was cut off.
    entries: list[Entry] | None = None
    attributes: Attributes | None = None  # of `entry`, if the catalog has any

    @property
    def entry(self) -> Entry | None:
        return self.entries[0] if self.entries else None


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    drafted_tokens: int
    accepted_tokens: int


@dataclass(frozen=True)
class Timing:
    """Seconds from submission."""

    queued: float
    first_token: float
    total: float


@dataclass(frozen=True)
class TraceNode:
    parent: int  # index into the previous step's `kept`; 0 at the first step
    id: int
    token: str
    logprob: float  # what this token added to the sum
    cumulative_logprob: float
    # finished: end_token, stop_string, entry or length.
    # pruned: outscored, merged (same text as a better beam), illegal (stopped in a constraint)
    # or search_stopped.
    reason: str | None = None
    score: float | None = None  # of a finished hypothesis


@dataclass(frozen=True)
class TraceEnd:
    """A beam of the previous step's `kept` that no kept candidate continues."""

    beam: int
    reason: Literal["finished", "outscored", "no_legal_token", "search_stopped"]


@dataclass(frozen=True)
class TraceStep:
    kept: list[TraceNode]
    finished: list[TraceNode]
    pruned: list[TraceNode]  # the best few
    ended: list[TraceEnd]


@dataclass(frozen=True)
class Result:
    outputs: list[Output]
    proven: int | None
    usage: Usage
    timing: Timing
    prompt_token_ids: list[int]
    prompt_logprobs: Sequence[TokenLogprob] | None = None  # from the second prompt token on
    warning: str | None = None
    trace: list[TraceStep] | None = None
    catalog_version: int | None = None  # of the named catalog that the request ran on
    unknown: list[int | str] | None = None  # under `skip_unknown`, the ids that were left out
    # For `to_tensors`: an array [outputs, steps], if the search knew the model's own values.
    _token_logprobs: ClassVar[Any] = None


@dataclass(frozen=True, slots=True)
class Ranked:
    """One ranked catalog id. `text` and `token_ids` are those of its likeliest entry."""

    entry: Entry
    text: str
    token_ids: list[int]
    logprob: float  # the model's logprob of all the id's entries together, including their ends
    score: float
    # Among the legal entries, and after any baseline. A lower bound unless all of them were scored.
    probability: float
    attributes: Attributes | None = None  # of its likeliest entry, if the catalog has any


@dataclass(frozen=True)
class RankUsage:
    prompt_tokens: int
    cached_tokens: int
    rows: int  # logit rows that were computed
    passes: int  # forward passes that the request took part in


@dataclass(frozen=True)
class RankResult:
    results: list[Ranked]
    proven: int
    mass: tuple[float, float]  # bounds on the probability that the model gives any legal entry
    end: End
    usage: RankUsage
    timing: Timing
    warning: str | None = None
    catalog_version: int | None = None  # of the named catalog that the request ran on
    unknown: list[int | str] | None = None  # under `skip_unknown`, the ids that were left out


@dataclass(frozen=True)
class LiveBeam:
    text: str  # what follows the settled text
    cumulative_logprob: float


@dataclass(frozen=True)
class Progress:
    """Newly settled text. The deltas of one `index` join to that output's whole text.

    In a beam search only index 0, the eventual best output, makes progress.
    """

    index: int
    delta: str
    beams: list[LiveBeam]  # the leading ones, best first
    logprobs: Sequence[TokenLogprob] | None = None  # Like deltas, these join to the output's.
    prompt_logprobs: Sequence[TokenLogprob] | None = None  # on a request's first event only


@dataclass
class Stats:
    """The engine's gauges and counters."""

    requests_running: int = 0
    requests_waiting: int = 0
    cache_tokens: int = 0
    cache_tokens_used: int = 0  # held by live requests
    cache_tokens_peak: int = 0
    baseline_bytes: int = 0
    catalog_stale_seconds: float = 0.0
    forward_passes: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
