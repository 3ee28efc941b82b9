"""What a caller asks for. Every wire format is translated into these."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal, get_args

from . import limits
from .errors import InvalidRequest, quote
from .plain import convert_fields, is_table, plain, whole
from .results import SoftmaxOver

_SEED_STRIDE = 0x2545F4914F6CDD1D  # odd and large, so seeds 1 and 2 derive no seed in common


@dataclass(frozen=True)
class Chat:
    """A conversation, to be rendered by the model's chat template."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = True  # unless the final message is continued
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        convert_fields(self, skip=["tools"])  # transformers also takes functions as tools.


@dataclass(frozen=True)
class History:
    """A customer's items, oldest first, by their ids in the request's catalog."""

    ids: Sequence[int | str]

    def __post_init__(self) -> None:
        ids = plain(self.ids) if not isinstance(self.ids, Set) else self.ids
        if not isinstance(ids, list):
            raise InvalidRequest(f"history must be a list of ids, not {quote(ids)}.", "history")
        _require(bool(ids), "history", "is empty: a recommender needs an item to go on from")
        _require(len(ids) <= limits.HISTORY, "history", f"takes at most {limits.HISTORY} ids")
        vars(self)["ids"] = ids = list(
            ids if set(map(type, ids)) <= {int, str} else map(whole, ids)
        )
        if odd := [id for id in ids if type(id) not in (int, str)]:
            raise InvalidRequest(
                f"history holds {quote(odd[0])}; an id is a string or an integer.", "history"
            )


Prompt = str | Sequence[int] | Chat
AnyPrompt = Prompt | History  # The intake turns a history into one of the others.


@dataclass(frozen=True, kw_only=True)
class PromptParams:
    """How a prompt is read, whatever is then done with it."""

    source_language: str | None = None
    target_language: str | None = None
    truncate_prompt_tokens: int | None = None  # -1 is as many as fit
    add_special_tokens: bool | None = None  # None is true for text, and false for a chat
    cache_salt: str | None = None
    skip_unknown: bool = False  # This and the next need a `History`.
    exclude_history: bool = False

    def __post_init__(self) -> None:
        kept = self.truncate_prompt_tokens
        rule = "must be at least 1, or -1 for as many as fit"
        _require(kept is None or kept >= 1 or kept == -1, "truncate_prompt_tokens", rule)
        is_bare = self.source_language is not None and self.add_special_tokens is False
        _require(not is_bare, "source_language", "is a special token: drop add_special_tokens")


@dataclass(frozen=True, kw_only=True)
class Params(PromptParams):
    """The fields of `POST /generate`; docs/api.md gives their meanings.

    None leaves a search setting to the checkpoint, or to the catalog.
    """

    beam_width: int | Sequence[int] | None = None
    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    renormalize: bool | None = None
    beam_groups: int = 1
    diversity_penalty: float = 0.0
    stochastic_beams: bool = False
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    # Names, or {"name": ..., "args": {...}}.
    logits_processors: Sequence[str | Mapping[str, Any]] = ()
    constrain_after: str | None = None
    max_free_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    prediction: str | None = None
    trace: bool = False
    # Stands in for a decoder's `max_tokens` when no catalog or generation config sets one.
    # None is as many as the context has room for.
    default_max_tokens: int | None = 64

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """The beam width at each step. The last one applies to all later steps."""
        if self.beam_width is None:
            # Without randomness `n` samples would all be the same, so they are the `n` best.
            is_search = self.stochastic_beams or not (self.temperature or self.max_tokens == 0)
            return (max(1, self.n or 1) if is_search else 1,)
        return (self.beam_width,) if isinstance(self.beam_width, int) else tuple(self.beam_width)

    @cached_property
    def uses_beams(self) -> bool:
        return max(self.widths) > 1 or self.stochastic_beams

    @cached_property
    def output_count(self) -> int:
        return self.widths[-1] if self.n is None else self.n

    @cached_property
    def max_rows(self) -> int:
        """The most beams or samples that can be live at once."""
        return max(self.widths) if self.uses_beams else self.output_count

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    def __post_init__(self) -> None:
        convert_fields(self)
        super().__post_init__()
        self._check_ranges()
        self._check_stochastic_beams()
        self._check_beams()
        self._check_marker()
        for name, items, most in (
            ("beam_width", self.widths, limits.WIDTHS),
            ("stop", self.stops, limits.STOPS),
            ("stop_token_ids", self.stop_token_ids, limits.STOP_TOKENS),
            ("logits_processors", self.logits_processors, limits.PROCESSORS),
        ):
            _require(len(items) <= most, name, f"takes at most {most} items")
        _require(
            all(0 < len(stop.encode(errors="replace")) <= limits.STOP_BYTES for stop in self.stops),
            "stop",
            f"strings must be 1 to {limits.STOP_BYTES} bytes long",
        )
        _require(
            all(abs(bias) <= 1e6 for bias in self.logit_bias.values()),
            "logit_bias",
            "values must be between -1e6 and 1e6",
        )

    def _check_ranges(self) -> None:
        ranges: dict[str, tuple[float, float]] = {
            "n": (1, math.inf if self.widths and self.uses_beams else limits.SAMPLES),
            # Scoring a prompt is the one reason to generate nothing.
            "max_tokens": (1 if self.prompt_logprobs is None else 0, math.inf),
            "min_tokens": (0, math.inf),
            "max_free_tokens": (0, math.inf),
            "length_penalty": (-limits.LENGTH_PENALTY, limits.LENGTH_PENALTY),
            "beam_groups": (1, math.inf),
            "diversity_penalty": (0, 1e6),
            "temperature": (0, 1e6),
            "top_k": (-1, math.inf),  # -1 and 0 both mean off
            "top_p": (0, 1),
            "min_p": (0, 1),
            "logprobs": (0, limits.LOGPROBS),
            "prompt_logprobs": (0, limits.LOGPROBS),
            "repetition_penalty": (1e-3, 1e3),
            "presence_penalty": (-100, 100),
            "frequency_penalty": (-100, 100),
        }
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                span = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
                raise InvalidRequest(f"{name} must be {span}.", name)
        _require(self.top_p > 0, "top_p", "must be above 0")
        _require(not 0 < self.temperature < 1e-12, "temperature", "must be 0 or at least 1e-12")
        _require(
            self.early_stopping in (None, True, False, "never"),
            "early_stopping",
            'must be true, false or "never"',
        )

    def _check_marker(self) -> None:
        if self.constrain_after is None:
            _require(self.max_free_tokens is None, "max_free_tokens", "needs constrain_after")
            return
        size, most = len(self.constrain_after.encode(errors="replace")), limits.MARKER_BYTES
        _require(0 < size <= most, "constrain_after", f"must be 1 to {most} bytes long")

    def _check_stochastic_beams(self) -> None:
        for is_used, other in (
            (self.beam_groups > 1, "beam_groups: a draw is already diverse"),
            (len(self.widths) > 1, "a list as beam_width: a draw has one size"),
            (self.early_stopping, "early_stopping: it stops once its draw is settled"),
        ):
            is_both = self.stochastic_beams and bool(is_used)
            _require(not is_both, "stochastic_beams", f"cannot be used with {other}")

    def _check_beams(self) -> None:
        _require(min(self.widths, default=0) >= 1, "beam_width", "must be at least 1 at every step")
        final = self.widths[-1]
        if self.uses_beams:
            _require(self.output_count <= final, "n", f"must not exceed the beam_width of {final}")
        if self.beam_groups == 1:
            _require(not self.diversity_penalty, "diversity_penalty", "needs beam_groups above 1")
            return
        _require(len(self.widths) == 1, "beam_groups", "cannot be used with per-step widths")
        _require(final % self.beam_groups == 0, "beam_groups", f"must divide beam_width {final}")
        _require(
            self.diversity_penalty > 0,
            "diversity_penalty",
            "must be above 0 with beam_groups, or every group finds the same beams",
        )


@dataclass(frozen=True, kw_only=True)
class RankParams(PromptParams):
    """The fields of `POST /rank`; docs/ranking.md gives their meanings."""

    catalog: str | None = None
    candidates: Sequence[Any] | Mapping[Any, Any] | None = None
    n: int | None = None
    prefix: str | None = None
    include: Sequence[Any] | None = None
    exclude: Sequence[Any] = ()
    filter: Mapping[str, Any] | None = None
    boost: Sequence[Mapping[str, Any]] = ()
    end: Literal["auto", "eos", "boundary", "none"] = "auto"
    length_penalty: float = 0.0
    max_rows: int | None = None
    softmax_over: SoftmaxOver | None = None  # None is a recommender folder's, or "vocabulary"
    max_per: Mapping[str, int] | None = None
    baseline: Sequence[AnyPrompt] | None = None

    def __post_init__(self) -> None:
        convert_fields(self, skip=["candidates"] if is_table(self.candidates) else ())
        super().__post_init__()
        if self.catalog is not None:  # With neither, a recommender folder gives the catalog.
            self.check_entries()
        for name, low, high in (
            ("n", 1, limits.RANK_RESULTS),
            ("length_penalty", -limits.LENGTH_PENALTY, limits.LENGTH_PENALTY),
            ("max_rows", 1, limits.MAX_ROWS),
        ):
            value = getattr(self, name)
            _require(
                value is None or low <= value <= high, name, f"must be between {low} and {high}"
            )
        ends = '"auto", "eos", "boundary" or "none"'
        _require(self.end in ("auto", "eos", "boundary", "none"), "end", f"must be {ends}")
        rules = '"vocabulary", "level" or "catalog"'
        _require(
            self.softmax_over in (None, *get_args(SoftmaxOver)), "softmax_over", f"must be {rules}"
        )
        if self.max_per:
            self._check_caps(self.max_per)
        if self.baseline is not None:
            self._check_baseline(self.baseline)

    def check_entries(self) -> None:
        if (self.catalog is None) == (self.candidates is None):
            raise InvalidRequest(
                "Give either catalog, the name of an uploaded catalog, or candidates, a list of "
                "entries for this request alone.",
                "catalog",
            )

    def scoring(self) -> "RankParams":
        """Returns a ranking of the same entries, with only the fields of `SCORING_FIELDS`."""
        names = "catalog", "candidates", *SCORING_FIELDS
        return RankParams(**{name: getattr(self, name) for name in names})

    def _check_caps(self, caps: Mapping[str, int]) -> None:
        _require(len(caps) <= limits.CAPS, "max_per", f"takes at most {limits.CAPS} attributes")
        for attribute, most in caps.items():
            rule = f"gives {quote(attribute)} the cap {quote(most)}; a cap is at least 1"
            _require(most >= 1, "max_per", rule)

    def _check_baseline(self, prompts: Sequence[AnyPrompt]) -> None:
        most = limits.BASELINE_PROMPTS
        _require(1 <= len(prompts) <= most, "baseline", f"takes 1 to {most} prompts")
        rule = "cannot be used with length_penalty: it already takes out what length costs an entry"
        _require(not self.length_penalty, "baseline", rule)


# The fields that an entry's log-probability depends on, and the salt.
SCORING_FIELDS = (
    *(each.name for each in fields(PromptParams) if each.name != "exclude_history"),
    *("prefix", "end", "softmax_over"),
)


def nth_seed(seed: int | None, number: int) -> int | None:
    """Derives a seed for one of several prompts that share `seed`, so each gets its own noise."""
    return seed if seed is None or not number else (seed + number * _SEED_STRIDE) % 2**63


def _require(condition: bool, param: str, rule: str) -> None:
    if not condition:
        raise InvalidRequest(f"{param} {rule}.", param)
