"""Writes the output of /v1/responses. An unstreamed response is the one a stream would end with."""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, count
from typing import TYPE_CHECKING, Literal
from uuid import uuid4

from ...engine.results import Output, Progress, Result, TokenLogprob, Usage
from .answer import AnswerDelta, AnswerReader
from .body import Json, Named
from .calls import Call
from .choices import chat_logprob, new_call_id, output_extras, result_extras
from .openai import Translation
from .responses import ResponsesRequest

if TYPE_CHECKING:
    from ...engine.tokenizer.vocabulary import Vocabulary

_ECHOED = {
    *("instructions", "tools", "tool_choice", "text", "parallel_tool_calls", "top_p"),
    *("top_logprobs", "max_tool_calls", "metadata", "user", "safety_identifier"),
    "prompt_cache_key",
}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid4().hex}"


@dataclass
class _Text:
    """An output item with one part: a message's text, or reasoning."""

    kind: Literal["output_text", "reasoning_text"]
    id: str
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)
    logprobs: list[Sequence[TokenLogprob]] = field(default_factory=list)

    def scores(self, runs: Sequence[Sequence[TokenLogprob]]) -> Json:
        tokens = (chat_logprob(token) for token in chain.from_iterable(list(runs)))
        return {"logprobs": tokens} if self.kind == "output_text" else {}

    def part(self) -> Json:
        part = {"type": self.kind, "text": "".join(self.texts)} | self.scores(self.logprobs)
        return part | {"annotations": []} if self.kind == "output_text" else part

    def json(self) -> Json:
        head: Json = {"type": "message", "role": "assistant"}
        if self.kind == "reasoning_text":
            head = {"type": "reasoning", "summary": []}
        parts = [] if self.status == "in_progress" else [self.part()]
        return {"id": self.id, **head, "status": self.status, "content": (part for part in parts)}


@dataclass
class _FunctionCall:
    call: Call
    id: str = field(default_factory=lambda: _new_id("fc"))
    call_id: str = field(default_factory=new_call_id)
    status: str = "in_progress"

    def json(self) -> Json:
        return {
            "id": self.id,
            "type": "function_call",
            "status": self.status,
            "call_id": self.call_id,
            "name": self.call.name,
            "arguments": "" if self.status == "in_progress" else self.call.arguments,
        }


class ResponseWriter:
    """Builds one response or its events. Long lists are generators, for `fragments` to write."""

    def __init__(
        self, model: str, request: ResponsesRequest, asked: Translation, vocabulary: "Vocabulary"
    ) -> None:
        self.params, self._request, self._vocabulary = asked.params, request, vocabulary
        self._head = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
        }
        self._reader = AnswerReader(asked.calls, asked.params.constrain_after, asked.is_bare)
        self._numbers = count()
        self._items: list[_Text | _FunctionCall] = []
        self._open: _Text | None = None
        self._unsent: list[Sequence[TokenLogprob]] = []  # of tokens whose text is held back

    def response(self, result: Result) -> Json:
        output = _best(result)
        deque(self._finish(output, output.text, output.logprobs), maxlen=0)
        return self._final(result)

    def opening(self) -> Iterator[Json]:
        yield self._event("response.created", response=self._response("in_progress"))
        yield self._event("response.in_progress", response=self._response("in_progress"))

    def progress(self, batch: list[Progress]) -> Iterator[Json]:
        for progress in batch:
            yield from self._say(self._reader.read(progress.delta), progress.logprobs)

    def ending(self, result: Result) -> Iterator[Json]:
        yield from self._finish(_best(result), "", None)
        response = self._final(result)
        yield self._event(f"response.{response['status']}", response=response)

    def error(self, body: Json) -> Json:
        """Returns the error event. It keeps the usual `error` key, so that OpenAI's SDK raises."""
        fields = {name: body["error"][name] for name in ("code", "message", "param")}
        return self._event("error", **fields, **body)

    def _finish(
        self, output: Output, rest: str, logprobs: Sequence[TokenLogprob] | None
    ) -> Iterator[Json]:
        said = self._reader.read(rest, output.finish_reason)
        yield from self._say(said, logprobs)
        is_only_reasoning = self._open and output.finish_reason == "length"
        if not (said.call or is_only_reasoning):  # Even an empty answer is a message.
            yield from self._begin("output_text")
        yield from self._end("completed" if said.call else _status(output))
        if said.call:
            yield from self._call(_FunctionCall(said.call), _status(output))

    def _say(self, said: AnswerDelta, logprobs: Sequence[TokenLogprob] | None) -> Iterator[Json]:
        self._unsent += [logprobs] if logprobs else []
        if said.reasoning:
            yield from self._begin("reasoning_text")
            yield self._delta(said.reasoning)
        if said.text:
            yield from self._begin("output_text")
            yield self._delta(said.text)

    def _begin(self, kind: Literal["output_text", "reasoning_text"]) -> Iterator[Json]:
        """Opens an output item of this kind, unless one is already open."""
        if self._open and self._open.kind == kind:
            return
        yield from self._end("completed")
        self._open = _Text(kind, _new_id("msg" if kind == "output_text" else "rs"))
        yield self._add(self._open)
        yield self._of_part("content_part.added", part=self._open.part())

    def _delta(self, text: str) -> Json:
        item = self._open
        assert item
        logprobs: list[Sequence[TokenLogprob]] = []
        if item.kind == "output_text":  # Reasoning items have no logprobs field.
            logprobs, self._unsent = self._unsent, []
        item.texts.append(text)
        item.logprobs += logprobs
        return self._of_part(f"{item.kind}.delta", delta=text, **item.scores(logprobs))

    def _end(self, status: str) -> Iterator[Json]:
        if not (item := self._open):
            return
        if self._unsent and item.kind == "output_text":
            yield self._delta("")
        text, self._open = "".join(item.texts), None
        yield self._of_part(f"{item.kind}.done", text=text, **item.scores(item.logprobs))
        yield self._of_part("content_part.done", part=item.part())
        yield self._done(status)

    def _call(self, item: _FunctionCall, status: str) -> Iterator[Json]:
        name, arguments = item.call.name, item.call.arguments
        yield self._add(item)
        yield self._of_item("function_call_arguments.delta", delta=arguments)
        yield self._of_item("function_call_arguments.done", name=name, arguments=arguments)
        yield self._done(status)

    # Items are written one after another, so the methods below act on the last item.

    def _add(self, item: _Text | _FunctionCall) -> Json:
        index = len(self._items)
        self._items.append(item)
        return self._event("response.output_item.added", output_index=index, item=item.json())

    def _done(self, status: str) -> Json:
        index, item = len(self._items) - 1, self._items[-1]
        item.status = status
        return self._event("response.output_item.done", output_index=index, item=item.json())

    def _of_item(self, kind: str, **fields: object) -> Json:
        place = {"item_id": self._items[-1].id, "output_index": len(self._items) - 1}
        return self._event(f"response.{kind}", **place, **fields)

    def _of_part(self, kind: str, **fields: object) -> Json:
        return self._of_item(kind, content_index=0, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return Named(type=kind, sequence_number=next(self._numbers), **fields)

    def _response(self, status: str) -> Json:
        echoed = self._request.model_dump(include=_ECHOED, by_alias=True, exclude_none=True)
        if echoed["text"]["format"]["type"] == "json_schema":
            echoed["text"]["format"].setdefault("name", "schema")  # OpenAI's types need one.
        return {
            **self._head,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": (item.json() for item in self._items.copy()),
            "usage": None,
            "instructions": None,
            "metadata": {},
            **echoed,
            "temperature": self.params.temperature,
            "max_output_tokens": self.params.max_tokens,
            "previous_response_id": None,
            "store": False,
            "background": False,
            "truncation": "disabled",
        }

    def _final(self, result: Result) -> Json:
        output = _best(result)
        usage = _usage(result.usage, self._reasoning_tokens(output))
        response = self._response(_status(output)) | {"usage": usage}
        if output.finish_reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["completed_at"] = int(time.time())
        return response | output_extras(output) | result_extras(result)

    def _reasoning_tokens(self, output: Output) -> int:
        """Counts tokens through the `constrain_after` marker, or all of them if it never came."""
        if (marker := self.params.constrain_after) is None:
            return 0
        pieces = [self._vocabulary.marked_pieces[token] for token in output.token_ids]
        start = b"".join(pieces).find(marker.encode())
        ends = list(accumulate(map(len, pieces)))
        return len(ends) if start < 0 else 1 + bisect_left(ends, start + len(marker.encode()))


def _best(result: Result) -> Output:
    """Returns the best output. Beam search gives one output, and `best_of` gives several."""
    return max(result.outputs, key=lambda output: output.score)


def _status(output: Output) -> str:
    return "completed" if output.finish_reason == "stop" else "incomplete"


def _usage(usage: Usage, reasoning: int) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
