"""OpenAI's requests, translated into the engine's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ...engine import limits
from ...engine.errors import InvalidRequest
from ...engine.params import Params, Prompt
from ...engine.processors.specs import name_of
from ...engine.tokenizer.tools import PLAIN, ToolSupport, in_plain_form
from .body import Body, Items, Json, Neutral, expects
from .calls import Calls
from .formats import Format, ResponseFormat, StructuredOutputs
from .messages import Content, Message, Messages, TemplateFields
from .search import Integer, SearchFields, TokenIds
from .tools import Offer, ToolChoice, Tools

MAX_PROMPTS = 256
MAX_CHOICES = 65_536  # beams or samples, over all the prompts of one request
COMPLETION_TOKENS = 16


@dataclass(frozen=True)
class Translation:
    """A request in the engine's terms, with what is needed to format its response or error."""

    prompts: Sequence[Prompt]
    params: Params
    format: Format | None  # the last of the processors
    calls: Calls | None = None

    @property
    def is_bare(self) -> bool:
        return bool(self.format and self.format.is_bare)

    def restate(self, error: InvalidRequest) -> InvalidRequest:
        own = self.params.logits_processors[:-1]
        if self.format is None or self.format.name in map(name_of, own):  # Either may be at fault.
            return error
        return self.format.restate(error)


class StreamOptions(Body):
    neutral: ClassVar[Neutral] = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Prediction(Body):
    type: Literal["content"]
    content: Content


def _predicted_text(value: object) -> object:
    try:
        return Prediction.read(value).content if isinstance(value, dict) else value
    except InvalidRequest as error:
        raise ValueError('must be text or {"type": "content", "content": ...}') from error


class OpenAIFields(SearchFields):
    neutral: ClassVar[Neutral] = {
        "store": (False,),
        "service_tier": ("auto", "default"),
        "modalities": (["text"],),
        "suffix": ("",),
        "echo": (False,),
        "functions": ([],),
        "function_call": ("none",),
        "reasoning_effort": ("none",),
        "audio": (),
        "web_search_options": (),
        "spaces_between_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
        "priority": (0,),
        "verbosity": ("medium",),
    }
    labels = frozenset({"prompt_cache_retention", "prompt_cache_options"})

    n: Integer = 1
    """Choices for each prompt."""
    temperature: float = 1.0
    """0 by default when beams are asked for."""
    num_beams: Integer | None = None
    """transformers' name for beam_width."""
    use_beam_search: bool = False
    """vLLM's way to ask for beams: the width is best_of, else n."""
    best_of: Integer | None = None
    """Samples drawn, of which the n with the best scores come back."""
    prediction: (
        Annotated[str, BeforeValidator(_predicted_text, json_schema_input_type=str | Prediction)]
        | None
    ) = None
    structured_outputs: StructuredOutputs | None = None
    stream_options: StreamOptions = StreamOptions()
    # These only label a request.
    user: str | None = None
    metadata: Json | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def _translate(
        self, prompts: Sequence[Prompt], output_format: Format | None, **rest: Any
    ) -> Translation:
        """Builds the engine's request. `rest` holds further fields of `Params`."""
        width = self._width()
        samples = self.n
        if self.best_of not in (None, self.n) and width in (None, 1):
            samples = self.best_of or 0
            if samples < self.n:
                raise InvalidRequest("best_of must be at least n.", "best_of")
            if self.stream:
                raise InvalidRequest("Samples cannot stream with best_of above n.", "best_of")
        if width is None and "temperature" not in self.model_fields_set:
            rest["temperature"] = self.temperature
        if self.top_p == 0:  # This keeps only the likeliest token.
            rest |= {"top_p": 1.0, "top_k": 1}
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        processors = list(self.logits_processors)
        if output_format:
            processors.append({"name": output_format.name, "args": output_format.args})
        params = self._params(
            beam_width=width,
            n=samples,
            stop=list(filter(None, stops)),
            logits_processors=processors,
            **rest,
        )
        return Translation(prompts, params, output_format)

    def _width(self) -> int | list[int] | None:
        """Returns the beam width, or None if none is asked for. Fields that set it must agree."""
        names = sorted(self.model_fields_set & {"beam_width", "num_beams"})
        is_asked = self.use_beam_search or self.stochastic_beams
        beams = is_asked or any(getattr(self, name) != 1 for name in names)
        if beams and self.best_of is not None and (self.best_of != 1 or not names):
            names.append("best_of")
        widths = [getattr(self, name) for name in names]
        if any(width != widths[0] for width in widths):
            raise InvalidRequest(f"{' and '.join(names)} ask for different widths.", names[-1])
        return widths[0] if widths else self.n if beams else None

    def _format(self, asked: Format | None) -> Format | None:
        """Returns `asked`, from OpenAI's field, or the format in vLLM's `structured_outputs`."""
        if asked and self.structured_outputs:
            message = f"Use only one of {asked.field} and structured_outputs."
            raise InvalidRequest(message, asked.field)
        return self.structured_outputs.format() if self.structured_outputs else asked


class ChoiceFields(OpenAIFields):
    """Of the two routes that answer with choices."""

    response_format: ResponseFormat | None = None
    prompt_logprobs: Integer | None = None
    """As in vLLM: score the prompt, with this many alternatives for each token."""
    return_token_ids: bool = False
    """As in vLLM: add token_ids and prompt_token_ids."""

    @property
    def counts_as_it_streams(self) -> bool:
        return self.stream and self.stream_options.continuous_usage_stats

    def _choice_format(self) -> Format | None:
        return self._format(self.response_format.format() if self.response_format else None)

    def _choice_params(self, logprobs: int | None) -> Json:
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequest("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        if (
            logprobs is None
            and self.stream
            and (self.counts_as_it_streams or self.return_token_ids)
        ):
            logprobs = 0  # Only logprobs tell which tokens a delta holds.
        return {"logprobs": logprobs}


class CompletionRequest(ChoiceFields):
    prompt: Annotated[
        str | TokenIds | Items[str | TokenIds], expects("text, token ids, or a list of either")
    ]
    logprobs: Integer | None = None
    echo: bool = False

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return prompt if several else [prompt]

    def translate(self) -> Translation:
        rest = self._choice_params(self.logprobs) | {"default_max_tokens": COMPLETION_TOKENS}
        if self.echo and self.logprobs is not None:
            if self.prompt_logprobs not in (None, self.logprobs):
                message = "With echo, prompt_logprobs and logprobs must be equal."
                raise InvalidRequest(message, "prompt_logprobs")
            rest["prompt_logprobs"] = self.logprobs
        elif self.echo and self.max_tokens == 0:
            # The engine accepts max_tokens=0 only from a request that scores its prompt.
            rest["prompt_logprobs"] = self.prompt_logprobs or 0
        translation = self._translate(self.prompts, self._choice_format(), **rest)
        self._check_size(translation.params)
        return translation

    def _check_size(self, params: Params) -> None:
        """Limits the total over all prompts, echo included. The engine limits only each prompt."""
        prompts = self.prompts
        if len(prompts) > MAX_PROMPTS:
            raise InvalidRequest(f"A request takes at most {MAX_PROMPTS} prompts.", "prompt")
        if len(prompts) > 1 and len(prompts) * params.max_rows > MAX_CHOICES:
            raise InvalidRequest(
                f"Prompts times beams or samples must be at most {MAX_CHOICES}.", "prompt"
            )
        repeats_prompt = self.echo or self.return_token_ids or self.prompt_logprobs is not None
        echoed = sum(map(len, prompts)) if repeats_prompt else 0
        length = echoed + len(prompts) * (self.max_tokens or COMPLETION_TOKENS)
        values = (
            length * params.output_count * (1 + max(self.logprobs or 0, self.prompt_logprobs or 0))
        )
        if (echoed or len(prompts) > 1) and values > limits.RESPONSE_VALUES:
            raise InvalidRequest(
                f"The response could hold more than {limits.RESPONSE_VALUES} values. "
                "Send fewer prompts, or lower n, max_tokens or logprobs.",
                "prompt",
            )


class TurnFields(TemplateFields, OpenAIFields):
    """Of the two routes that ask for an assistant's turn."""

    top_logprobs: int = Field(default=0, ge=0, le=limits.LOGPROBS)
    parallel_tool_calls: bool = True  # It permits several calls; there is never more than one.

    def _length(self, name: str) -> int | None:
        """Returns the token limit from `max_tokens` or `name`, the route's own field for it."""
        lengths = {self.max_tokens, getattr(self, name)} - {None}
        if len(lengths) > 1:
            raise InvalidRequest(f"max_tokens and {name} differ.", "max_tokens")
        return next(iter(lengths), None)

    def _turn(
        self,
        messages: list[Message],
        offer: Offer,
        support: ToolSupport,
        answer: Format | None,
        **rest: Any,
    ) -> Translation:
        """Translates a chat with its tools. `answer` is the format of a non-call answer."""
        chat = self.chat_of(messages, [function.for_template() for function in offer.functions])
        calls = Calls.of(offer, support, answer)
        if calls and answer and answer.name != "json_schema":
            message = f"Of {answer.field}, only JSON goes with tools that may be called."
            raise InvalidRequest(message, answer.field)
        if calls is None and not support.shows_tools:  # The plain form would invite a call.
            chat = replace(chat, tools=None)
        elif calls and calls.form is PLAIN and support.shows_tools and not calls.only:
            chat = in_plain_form(chat)  # The template would teach another form.
        output_format = calls.format(offer, answer) if calls else answer
        translation = self._translate([chat], output_format, default_max_tokens=None, **rest)
        return replace(translation, calls=calls)


class ChatRequest(TurnFields, ChoiceFields):
    messages: Messages
    max_completion_tokens: Integer | None = None
    logprobs: bool = False
    tools: Tools = Field(default=[])
    tool_choice: ToolChoice = "auto"

    def translate(self, support: ToolSupport) -> Translation:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs: true.", "top_logprobs")
        return self._turn(
            self.messages,
            Offer.of(self.tools, self.tool_choice),
            support,
            self._choice_format(),
            max_tokens=self._length("max_completion_tokens"),
            **self._choice_params(self.top_logprobs if self.logprobs else None),
        )
