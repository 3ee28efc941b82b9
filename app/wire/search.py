"""The fields that every generating route shares. `Params` checks their ranges."""

from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Strict

from ...engine.params import Params
from .body import Body, Items, Json, expects


def _whole(value: object) -> object:
    """Turns 4.0 into 4. JSON does not tell them apart, and a data frame with nulls writes 4.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Int64 = Annotated[int, Field(gt=-(2**63), lt=2**63)]
Integer = Annotated[Int64, BeforeValidator(_whole)]
TokenIds = Items[Int64]
_PARAMS = {field.name for field in fields(Params)}


class PromptFields(Body):
    source_language: str | None = None
    """For NLLB, M2M100 and mBART: the prompt's language, by the checkpoint's own code."""
    target_language: str | None = None
    """For the same models: the output's language."""
    truncate_prompt_tokens: Integer | None = None
    """Keep only this many tokens: a decoder's last, an encoder's first. -1 is as many as fit."""
    add_special_tokens: bool | None = None
    """Whether the tokenizer adds its start and end tokens. By default to text, not to a chat."""


class SearchFields(PromptFields):
    model: str | None = None
    """If given, a name that the model is served under."""
    beam_width: (
        Annotated[Integer | Items[Int64], expects("an integer, or a list with one for each step")]
        | None
    ) = None
    """1 is greedy or sampling. A list has one for each step. By default the checkpoint's, or n."""
    n: Integer | None = None
    """Outputs returned, best first; with a temperature at width 1, independent samples."""
    max_tokens: Integer | None = None
    """The most tokens to generate. By default what a catalog needs, or the checkpoint's."""
    min_tokens: Integer | None = None
    """No end token comes before this many tokens."""
    length_penalty: float | None = None
    """score = cumulative_logprob / length ** this. By default 0 under a catalog, and else 1."""
    early_stopping: Annotated[bool | Literal["never"], expects('true, false or "never"')] | None = (
        None
    )
    """true, false or never, as in transformers."""
    renormalize: bool = False
    """Take log-softmax after the processors, not before."""
    beam_groups: Integer = Params.beam_groups
    """Groups for diverse beam search."""
    diversity_penalty: float = Params.diversity_penalty
    """What a group pays for a token that an earlier group chose at the same step."""
    stochastic_beams: bool = Params.stochastic_beams
    """Draw beam_width different outputs at random, without replacement."""
    temperature: float = Params.temperature
    """Above 0, width 1 samples. Under beams it scales the logits."""
    top_k: Integer | None = None
    """Keep each row's k likeliest tokens."""
    top_p: float = Params.top_p
    """Keep each row's likeliest tokens up to this total probability."""
    min_p: float = Params.min_p
    """Keep the tokens at least this fraction as likely as the likeliest."""
    seed: Integer | None = None
    """Makes samples repeatable."""
    stop: Annotated[str | Items[str], expects("a string or a list of strings")] = Field(default=[])
    """Strings that end an output, and are cut from its text."""
    stop_token_ids: TokenIds = Field(default=[])
    """Further end tokens."""
    ignore_eos: bool = Params.ignore_eos
    """Go on past the model's own end tokens."""
    skip_special_tokens: bool = Params.skip_special_tokens
    """false keeps special tokens in the text. An entry's own tokens are always there."""
    logits_processors: Items[Annotated[str | Json, expects('a name or {"name", "args"}')]] = Field(
        default=[]
    )
    """Names, or {"name", "args"}, applied in order."""
    constrain_after: str | None = None
    """A marker such as </think>. Text is free up to it; catalogs, grammars and require follow."""
    max_free_tokens: Integer | None = None
    """After this many tokens, the marker of constrain_after is forced."""
    repetition_penalty: float | None = None
    """Above 1, makes the tokens of the prompt and output less likely."""
    presence_penalty: float = Params.presence_penalty
    """Subtracted from each token already generated."""
    frequency_penalty: float = Params.frequency_penalty
    """Subtracted from a token for each time it was generated."""
    logit_bias: Annotated[
        dict[Annotated[Int64, Strict(False)], float], expects("a map of token ids to numbers")
    ] = Field(default={})
    """Token id to a number that is added to its logit."""
    allowed_token_ids: TokenIds | None = None
    """The only tokens that may be generated."""
    prediction: str | None = None
    """Text that the answer is expected to resemble, used as a draft."""
    cache_salt: str | None = None
    """Only requests with the same salt share cached prompts, and then token by token."""
    trace: bool = Params.trace
    """Return the whole search tree, step by step."""
    stream: bool = False
    """Answer with server-sent events."""

    def _params(self, **translated: Any) -> Params:
        """Builds `Params` from the given fields of the same name. `translated` overrides them."""
        given = {name: getattr(self, name) for name in self.model_fields_set & _PARAMS}
        return Params(**given | translated)
