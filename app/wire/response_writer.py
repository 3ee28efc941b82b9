"""The answer of /v1/responses. A whole response is the one that its events would end with."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from uuid import uuid4

from ...engine.results import Output, Progress, Result, TokenLogprob, Usage
from .answer import AnswerReader
from .body import Json, Named
from .calls import Call
from .choices import chat_logprob, new_call_id, output_extras, result_extras
from .openai import Translation
from .responses import ResponsesRequest

_ECHOED = {
    *("instructions", "tools", "tool_choice", "text", "parallel_tool_calls", "top_p"),
    *("top_logprobs", "max_tool_calls", "metadata", "user", "safety_identifier"),
    "prompt_cache_key",
}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid4().hex}"


def _logprobs(runs: Sequence[Sequence[TokenLogprob]]) -> Iterator[Json]:
    return (chat_logprob(token) for token in chain.from_iterable(runs))


@dataclass
class _Message:
    """An output item of text, which has one part."""

    id: str = field(default_factory=lambda: _new_id("msg"))
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)
    logprobs: list[Sequence[TokenLogprob]] = field(default_factory=list)

    def part(self) -> Json:
        text, logprobs = "".join(self.texts), _logprobs(self.logprobs.copy())
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def json(self) -> Json:
        parts = [] if self.status == "in_progress" else [self.part()]
        head = {"id": self.id, "type": "message", "role": "assistant", "status": self.status}
        return head | {"content": (part for part in parts)}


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
    """Long lists are generators, which `fragments` writes an item at a time."""

    def __init__(self, model: str, request: ResponsesRequest, asked: Translation) -> None:
        self.params, self._request = asked.params, request
        self._head = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
        }
        self._reader, self._numbers = AnswerReader(asked.calls), count()
        self._items: list[_Message | _FunctionCall] = []
        self._message: _Message | None = None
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
            yield from self._say(self._reader.read(progress.delta).text, progress.logprobs)

    def ending(self, result: Result) -> Iterator[Json]:
        yield from self._finish(_best(result), "", None)
        response = self._final(result)
        yield self._event(f"response.{response['status']}", response=response)

    def error(self, body: Json) -> Json:
        """The typed event. It keeps the usual `error` too, at which OpenAI's SDK raises."""
        fields = {name: body["error"][name] for name in ("code", "message", "param")}
        return self._event("error", **fields, **body)

    def _finish(
        self, output: Output, rest: str, logprobs: Sequence[TokenLogprob] | None
    ) -> Iterator[Json]:
        said = self._reader.read(rest, output.finish_reason)
        yield from self._say(said.text, logprobs)
        if not (self._message or said.call):
            yield from self._open_message()
        if self._message:
            yield from self._close_message("completed" if said.call else _status(output))
        if said.call:
            yield from self._call(_FunctionCall(said.call), _status(output))

    def _say(self, text: str, logprobs: Sequence[TokenLogprob] | None) -> Iterator[Json]:
        self._unsent += [logprobs] if logprobs else []
        if not text:
            return
        if not self._message:
            yield from self._open_message()
        yield self._delta(text)

    def _open_message(self) -> Iterator[Json]:
        self._message = _Message()
        yield self._add(self._message)
        yield self._of_part("content_part.added", part=self._message.part())

    def _delta(self, text: str) -> Json:
        assert self._message
        logprobs, self._unsent = self._unsent, []
        self._message.texts.append(text)
        self._message.logprobs += logprobs
        return self._of_part("output_text.delta", delta=text, logprobs=_logprobs(logprobs))

    def _close_message(self, status: str) -> Iterator[Json]:
        assert self._message
        if self._unsent:
            yield self._delta("")
        part = self._message.part()
        yield self._of_part("output_text.done", text=part["text"], logprobs=part["logprobs"])
        yield self._of_part("content_part.done", part=self._message.part())
        yield self._done(status)

    def _call(self, item: _FunctionCall, status: str) -> Iterator[Json]:
        name, arguments = item.call.name, item.call.arguments
        yield self._add(item)
        yield self._of_item("function_call_arguments.delta", delta=arguments)
        yield self._of_item("function_call_arguments.done", name=name, arguments=arguments)
        yield self._done(status)

    # Items are written one after another, so each of these is about the last.

    def _add(self, item: _Message | _FunctionCall) -> Json:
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
        response = self._response(_status(output)) | {"usage": _usage(result.usage)}
        if output.finish_reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["completed_at"] = int(time.time())
        return response | output_extras(output) | result_extras(result)


def _best(result: Result) -> Output:
    """Under beams there is one output, and under `best_of` there are several."""
    return max(result.outputs, key=lambda output: output.score)


def _status(output: Output) -> str:
    return "completed" if output.finish_reason == "stop" else "incomplete"


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
