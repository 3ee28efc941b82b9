"""The search settings of a checkpoint's generation config, as defaults for free text."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from .. import limits
from ..errors import HornbeamError, LoadError
from ..params import Params
from ..plain import convert_fields

log = logging.getLogger(__name__)

# The settings that are fields of `Params`.
_FIELDS = {
    "length_penalty": "length_penalty",
    "early_stopping": "early_stopping",
    "repetition_penalty": "repetition_penalty",
    "renormalize_logits": "renormalize",
    "stop_strings": "stop",
}
_OWN = (
    *("num_beams", "num_return_sequences", "no_repeat_ngram_size", "forced_bos_token_id"),
    *("min_length", "min_new_tokens", "max_length", "max_new_tokens"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
)
# These change what transformers finds with sampling off, and have no exact counterpart here.
_UNSUPPORTED = (
    *("sequence_bias", "encoder_no_repeat_ngram_size", "encoder_repetition_penalty"),
    *("exponential_decay_length_penalty", "num_beam_groups", "diversity_penalty", "penalty_alpha"),
    *("force_words_ids", "constraints", "forced_decoder_ids", "guidance_scale", "dola_layers"),
    *("watermarking_config", "token_healing", "max_time"),
)
_SAMPLING = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff"),
)
# Values that mean "not set", beside None and []. Older configs spell out transformers' fallbacks.
_NEUTRAL = {"max_length": 20, "top_k": 50} | dict.fromkeys(
    (
        *("length_penalty", "repetition_penalty", "encoder_repetition_penalty", "num_beam_groups"),
        *("guidance_scale", "temperature", "top_p", "typical_p"),
    ),
    1,
)


@dataclass(frozen=True)
class SearchDefaults:
    """A checkpoint's default search settings, with transformers' names and meanings."""

    fields: Mapping[str, Any] = field(default_factory=dict)  # defaults for fields of `Params`
    num_beams: int = 1
    num_return_sequences: int = 1
    # These two lengths include what precedes the output: the prompt, or the decoder's start.
    min_length: int = 0
    max_length: int | None = None
    min_new_tokens: int | None = None
    max_new_tokens: int | None = None
    no_repeat_ngram_size: int = 0
    bad_words_ids: Sequence[Sequence[int]] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    forced_bos_token_id: int | None = None
    warning: str | None = None  # It names the settings that cannot be honoured.

    @classmethod
    def read(cls, config: Any, vocab_size: int, has_tokenizer: bool) -> Self:
        given = {
            name: value
            for name, value in config.to_dict().items()
            if value not in (None, [], _NEUTRAL.get(name))
        }
        lacking = _UNSUPPORTED if has_tokenizer else (*_UNSUPPORTED, "stop_strings")
        warning = None
        if ignored := [name for name in lacking if given.pop(name, None)]:
            warning = f"The checkpoint's generation config sets {', '.join(ignored)}, which "
            warning += "Hornbeam cannot honour, so free text may differ from transformers'."
            log.warning(warning)
        if sampling := [name for name in _SAMPLING if given.get(name)]:
            log.info("A request samples only as it asks, and not by the checkpoint's %s", sampling)
        if used := {name: given[name] for name in (*_OWN, *_FIELDS) if name in given}:
            log.info("Free text gets the checkpoint's %s", list(used))
        fields = {_FIELDS[name]: used.pop(name) for name in _FIELDS if name in used}
        try:
            defaults = cls(fields, **used, warning=warning)
            defaults._check(vocab_size)
        except HornbeamError as error:
            advice = "Mend it, or use --no-enable-generation-config"
            raise LoadError(f"in its generation config, {error.message} {advice}") from error
        return defaults

    def fill(self, params: Params) -> Params:
        """Returns `params` with these defaults in the fields that the request left unset."""
        silent = {k: v for k, v in self.fields.items() if getattr(params, k) in (None, (), [])}
        if params.stochastic_beams:
            silent.pop("early_stopping", None)
        # Sampling and predictions need width 1, and stochastic beams keep the requested size.
        is_search = not (params.temperature or params.stochastic_beams or params.prediction)
        if params.beam_width is None and self.num_beams > 1 and is_search:
            n = params.n or self.num_return_sequences
            silent |= {"beam_width": max(self.num_beams, n), "n": n}
        return replace(params, **silent) if silent else params

    def lengths(self, before: int) -> tuple[int, int | None]:
        """Returns the minimum and maximum length of an output that follows `before` tokens."""
        least = self.min_length - before if self.min_new_tokens is None else self.min_new_tokens
        most = self.max_new_tokens or (self.max_length and self.max_length - before)
        return max(0, least), most

    def _check(self, vocab_size: int) -> None:
        convert_fields(self)
        Params(**self.fields)
        for name in "num_beams", "num_return_sequences", "max_length", "max_new_tokens":
            if (value := getattr(self, name)) is not None and value < 1:
                raise LoadError(f"{name} must be at least 1.")
        if not 0 <= self.no_repeat_ngram_size <= limits.NGRAM:
            raise LoadError(f"no_repeat_ngram_size must be between 0 and {limits.NGRAM}.")
        for name, tokens in (
            ("bad_words_ids", [token for word in self.bad_words_ids for token in word]),
            ("forced_bos_token_id", [self.forced_bos_token_id or 0]),
        ):
            if not all(0 <= token < vocab_size for token in tokens):
                raise LoadError(f"{name} must hold token ids from 0 to {vocab_size - 1}.")


NO_DEFAULTS = SearchDefaults()
