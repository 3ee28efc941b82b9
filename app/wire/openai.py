"""OpenAI's two requests, translated into the engine's."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ...engine import limits
from ...engine.errors import InvalidRequest
from ...engine.params import Chat, Params
from .body import Body, Items, Json, Neutral, expects
from .formats import ForcedCall, ResponseFormat, StructuredOutputs, ToolChoice, Tools
from .messages import ChatFields, Content, Messages
from .search import Integer, SearchFields, TokenIds

MAX_PROMPTS = 256
MAX_CHOICES = 65_536  # beams or samples, over all the prompts of one request
COMPLETION_TOKENS = 16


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
    }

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
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    stream_options: StreamOptions = StreamOptions()
    # These only label a request.
    user: str | None = None
    metadata: Json | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @property
    def counts_as_it_streams(self) -> bool:
        return self.stream and self.stream_options.continuous_usage_stats

    def _translate(self, logprobs: int | None, call: ForcedCall | None, **rest: Any) -> Params:
        width = self._width()
        samples = self.n
        if self.best_of not in (None, self.n) and width in (None, 1):
            samples = self.best_of or 0
            if samples < self.n:
                raise InvalidRequest("best_of must be at least n.", "best_of")
            if self.stream:
                raise InvalidRequest("Samples cannot stream with best_of above n.", "best_of")
        if width is not None and "temperature" not in self.model_fields_set:
            rest["temperature"] = 0.0
        if logprobs is None and self.counts_as_it_streams:
            logprobs = 0  # Only these tell how many tokens a delta holds.
        return self._params(
            beam_width=1 if width is None else width,
            n=samples,
            logprobs=logprobs,
            logits_processors=[*self.logits_processors, *self._constraints(call)],
            **rest,
        )

    def _width(self) -> int | list[int] | None:
        """None unless beams are asked for. Every spelling that is used must agree."""
        names = sorted(self.model_fields_set & {"beam_width", "num_beams"})
        beams = self.use_beam_search or any(getattr(self, name) != 1 for name in names)
        if beams and self.best_of is not None and (self.best_of != 1 or not names):
            names.append("best_of")
        widths = [getattr(self, name) for name in names]
        if any(width != widths[0] for width in widths):
            raise InvalidRequest(f"{' and '.join(names)} ask for different widths.", names[-1])
        return widths[0] if widths else self.n if beams else None

    def _constraints(self, call: ForcedCall | None) -> list[Json]:
        sources = {
            "response_format": self.response_format,
            "structured_outputs": self.structured_outputs,
            "tool_choice": call,
        }
        asked = {
            name: it for name, source in sources.items() if source and (it := source.processor())
        }
        if len(asked) > 1:
            raise InvalidRequest(f"Use only one of {' and '.join(asked)}.", next(iter(asked)))
        return list(asked.values())


class CompletionRequest(OpenAIFields):
    neutral: ClassVar[Neutral] = {**OpenAIFields.neutral, "add_special_tokens": (True,)}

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

    def params(self) -> Params:
        # The engine generates nothing only for a request that scores its prompt.
        scores_prompt = self.echo and (self.logprobs is not None or self.max_tokens == 0)
        params = self._translate(
            self.logprobs,
            None,
            prompt_logprobs=(self.logprobs or 0) if scores_prompt else None,
            default_max_tokens=COMPLETION_TOKENS,
        )
        self._check_size(params)
        return params

    def _check_size(self, params: Params) -> None:
        """The engine bounds what one prompt may ask for. This bounds their sum, and the echo."""
        prompts = self.prompts
        if len(prompts) > MAX_PROMPTS:
            raise InvalidRequest(f"A request takes at most {MAX_PROMPTS} prompts.", "prompt")
        if len(prompts) > 1 and len(prompts) * params.max_rows > MAX_CHOICES:
            raise InvalidRequest(
                f"Prompts times beams or samples must be at most {MAX_CHOICES}.", "prompt"
            )
        echoed = sum(map(len, prompts)) if self.echo else 0
        length = echoed + len(prompts) * (self.max_tokens or COMPLETION_TOKENS)
        values = length * params.output_count * (1 + (self.logprobs or 0))
        if (echoed or len(prompts) > 1) and values > limits.RESPONSE_VALUES:
            raise InvalidRequest(
                f"The response could hold more than {limits.RESPONSE_VALUES} values. "
                "Send fewer prompts, or lower n, max_tokens or logprobs.",
                "prompt",
            )


class ChatRequest(ChatFields, OpenAIFields):
    neutral: ClassVar[Neutral] = {**OpenAIFields.neutral, "add_special_tokens": (False,)}

    messages: Messages
    max_completion_tokens: Integer | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=limits.LOGPROBS)
    tools: Tools = Field(default=[])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True  # It permits several calls; there is always one.

    def translate(self) -> tuple[Chat, Params, ForcedCall | None]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs: true.", "top_logprobs")
        lengths = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(lengths) > 1:
            raise InvalidRequest("max_tokens and max_completion_tokens differ.", "max_tokens")
        call = ForcedCall.of(self.tools, self.tool_choice)
        params = self._translate(
            self.top_logprobs if self.logprobs else None,
            call,
            max_tokens=next(iter(lengths), None),
            default_max_tokens=None,
        )
        return self.chat([tool.model_dump(exclude_none=True) for tool in self.tools]), params, call
