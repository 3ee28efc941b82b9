"""OpenAI's responses and chunks. Both are made of the same pieces, so they cannot disagree."""

import time
from abc import ABC, abstractmethod
from codecs import getincrementaldecoder
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar
from uuid import uuid4

from ...engine.results import Output, Progress, Result, TokenLogprob, Usage
from .answer import AnswerReader
from .body import Json
from .openai import ChoiceFields, Translation


@dataclass(frozen=True)
class Piece:
    """All or part of a choice."""

    index: int  # over all prompts: choice i belongs to prompt i // n
    text: str
    logprobs: Sequence[TokenLogprob] | None
    opens: bool
    closes: bool
    output: Output | None = None  # in the closing piece, unless the choice has no legal output


class Choices(ABC):
    """Lays out the choices of one request. A subclass's `spell` gives its route's JSON.

    Long lists are generators, which `fragments` writes an item at a time.
    """

    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # of a response and of a chunk

    def __init__(self, model: str, request: ChoiceFields, asked: Translation) -> None:
        self.request, self.params = request, asked.params
        self._head = {
            "id": f"{self.prefix}-{uuid4().hex}",
            "object": self.objects[request.stream],
            "created": int(time.time()),
            "model": model,
        }
        self._opened: set[int] = set()
        self._streamed_tokens = 0
        self.prompt_tokens = 0  # known beforehand only if the request counts as it streams
        self.prompt_ids: list[list[int]] = []  # of each prompt, if the request asks for them
        self.echo_size = 0  # about how many values the echoed prompts add to the response

    @abstractmethod
    def spell(self, piece: Piece) -> Json: ...

    def response(self, results: Sequence[Result]) -> Json:
        choices = (
            choice
            for prompt, result in enumerate(results)
            for choice in self._close(prompt, result, fill=len(results) > 1)
        )
        return self._head | {"choices": choices, "usage": _usage([r.usage for r in results])}

    def progress(self, prompt: int, progress: Progress) -> Json | None:
        index = prompt * self.request.n + progress.index
        opens = index not in self._opened
        if not (progress.delta or progress.logprobs):
            return None
        self._opened.add(index)
        self._streamed_tokens += len(progress.logprobs or ())
        piece = Piece(index, progress.delta, progress.logprobs, opens, closes=False)
        return self._chunk(self._choice(piece))

    def endings(self, prompt: int, result: Result, fill: bool) -> Iterator[Json]:
        return (self._chunk(choice) for choice in self._close(prompt, result, fill))

    def usage(self, usages: Sequence[Usage]) -> Json:
        return self._head | {"choices": [], "usage": _usage(usages)}

    def _choice(self, piece: Piece) -> Json:
        choice = self.spell(piece)
        if self.request.return_token_ids:
            ids = [token.id for token in piece.logprobs or ()] if not piece.closes else []
            choice["token_ids"] = piece.output.token_ids if piece.output and piece.opens else ids
        return choice

    def _chunk(self, choice: Json) -> Json:
        chunk: Json = self._head | {"choices": (only for only in [choice])}
        if self.request.counts_as_it_streams:
            chunk["usage"] = _counts(self.prompt_tokens, self._streamed_tokens)
        return chunk

    def _close(self, prompt: int, result: Result, fill: bool) -> Iterator[Json]:
        """Yields the rest of a prompt's choices: all of each, unless part was already streamed."""
        n, outputs = self.request.n, result.outputs
        if self.params.output_count > n:  # best_of
            best = sorted(outputs, key=lambda output: -output.score)[:n]
            outputs = [replace(output, index=rank) for rank, output in enumerate(best)]
        by_index = {prompt * n + output.index: output for output in outputs}
        beside = result_extras(result)
        for index in range(prompt * n, (prompt + 1) * n):
            output, opens = by_index.get(index), index not in self._opened
            if output and opens:
                self._streamed_tokens += len(output.token_ids)
                piece = Piece(index, output.text, output.logprobs, opens, True, output)
            elif fill or not opens:  # Clients group by position, so a gap gets an empty choice.
                piece = Piece(index, "", None, opens, True, output)
            else:
                continue
            yield self._choice(piece) | output_extras(output) | beside
            beside = {}


def output_extras(output: Output | None) -> Json:
    """Returns the fields that Hornbeam adds to OpenAI's for an output."""
    extras: Json = {"score": output.score if output else None}
    if output and output.entries is not None:
        extras |= {"entry": output.entry, "entries": output.entries}
    if output and output.attributes is not None:
        extras["attributes"] = output.attributes
    return extras


def result_extras(result: Result) -> Json:
    extras = {
        "proven": result.proven,
        "catalog_version": result.catalog_version,
        "warning": result.warning,
        "trace": result.trace and (step for step in result.trace),
    }
    return {key: value for key, value in extras.items() if value is not None}


def _prompt_logprobs(tokens: Sequence[TokenLogprob] | None) -> Iterator[Json | None]:
    """Yields prompt logprobs in vLLM's shape. Only a token among the alternatives has a rank."""
    yield None  # Nothing predicts the first token.
    for token in tokens or ():
        ranks: list[tuple[int | None, TokenLogprob]] = [(None, token), *enumerate(token.top, 1)]
        yield {
            str(it.id): {"logprob": it.logprob, "rank": rank, "decoded_token": it.token}
            for rank, it in ranks
        }


def _finish_reason(piece: Piece) -> str | None:
    return piece.output.finish_reason if piece.output else "stop" if piece.closes else None


def _counts(prompt: int, completion: int) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }


def _usage(usages: Sequence[Usage]) -> Json:
    def total(name: str) -> int:
        return sum(getattr(usage, name) for usage in usages)

    return _counts(total("prompt_tokens"), total("completion_tokens")) | {
        "prompt_tokens_details": {"cached_tokens": total("cached_tokens")},
        "completion_tokens_details": {
            "accepted_prediction_tokens": total("accepted_tokens"),
            "rejected_prediction_tokens": total("drafted_tokens") - total("accepted_tokens"),
        },
    }


@dataclass
class Echo:
    """A prompt, as `echo` puts it before each of its choices."""

    text: str
    first: TokenLogprob  # Nothing predicts the first token, so its value is not used.
    rest: Sequence[TokenLogprob] = ()


class _Offsets:
    """Where each token starts in a choice's text, in characters."""

    def __init__(self) -> None:
        self.position = 0
        self._decoder = getincrementaldecoder("utf-8")("replace")

    def advance(self, token: TokenLogprob) -> int:
        start = self.position
        self.position += len(self._decoder.decode(token.bytes))
        return start


class CompletionChoices(Choices):
    prefix = "cmpl"
    objects = ("text_completion", "text_completion")

    def __init__(
        self,
        model: str,
        request: ChoiceFields,
        asked: Translation,
        logprobs: bool,
        echoes: list[Echo],
    ) -> None:
        super().__init__(model, request, asked)
        self._is_bare = asked.is_bare and not (echoes or self.params.constrain_after)
        self._logprobs = logprobs
        self._echoes = echoes
        values = 1 + 3 * (1 + (self.params.logprobs or 0)) * logprobs
        self.echo_size = request.n * values * sum(len(echo.text) for echo in echoes)
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def progress(self, prompt: int, progress: Progress) -> Json | None:
        if self._echoes and progress.prompt_logprobs:
            self._echoes[prompt].rest = progress.prompt_logprobs
        return super().progress(prompt, progress)

    def _close(self, prompt: int, result: Result, fill: bool) -> Iterator[Json]:
        if self._echoes:
            self._echoes[prompt].rest = result.prompt_logprobs or []
        for choice in super()._close(prompt, result, fill):
            if self.request.prompt_logprobs is not None:
                choice["prompt_logprobs"] = _prompt_logprobs(result.prompt_logprobs)
            yield choice

    def spell(self, piece: Piece) -> Json:
        if self._is_bare and piece.opens:
            piece = _without_space(piece)
        is_gap = piece.closes and piece.output is None
        echoes = self._echoes and piece.opens and not is_gap
        prompt = piece.index // self.request.n
        echo = self._echoes[prompt] if echoes else None
        choice: Json = {
            "index": piece.index,
            "text": echo.text + piece.text if echo else piece.text,
            "logprobs": self._spell_logprobs(piece, echo) if self._logprobs else None,
            "finish_reason": _finish_reason(piece),
        }
        if self.prompt_ids and piece.opens:
            choice["prompt_token_ids"] = self.prompt_ids[prompt]
        return choice

    def _spell_logprobs(self, piece: Piece, echo: Echo | None) -> Json:
        offsets = self._offsets[piece.index]
        tokens = [echo.first, *echo.rest] if echo else []
        starts = [offsets.advance(token) for token in tokens]
        if echo:
            offsets.position = len(echo.text)
        tokens += piece.logprobs or ()
        starts += [offsets.advance(token) for token in tokens[len(starts) :]]
        values: list[float | None] = [token.logprob for token in tokens]
        if echo:
            values[0] = None
        pairs = zip(tokens, values, strict=True)
        tops = (None if value is None else _top_by_text(token) for token, value in pairs)
        return {
            "tokens": [token.token for token in tokens],
            "token_logprobs": values,
            "top_logprobs": tops,
            "text_offset": starts,
        }


def _without_space(piece: Piece) -> Piece:
    tokens = list(piece.logprobs or ())
    tokens[:1] = [replace(token, bytes=token.bytes.removeprefix(b" ")) for token in tokens[:1]]
    return replace(piece, text=piece.text.removeprefix(" "), logprobs=tokens)


def _top_by_text(token: TokenLogprob) -> Json:
    """Maps text to logprob for the alternatives and the token. Of equal texts the likelier wins."""
    top: Json = {}
    for candidate in (*token.top, token):
        top.setdefault(candidate.token, candidate.logprob)
    return top


class ChatChoices(Choices):
    prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(
        self, model: str, request: ChoiceFields, asked: Translation, logprobs: bool
    ) -> None:
        super().__init__(model, request, asked)
        self._logprobs, self._calls = logprobs, asked.calls
        new_reader = partial(AnswerReader, asked.calls, self.params.constrain_after, asked.is_bare)
        self._readers: defaultdict[int, AnswerReader] = defaultdict(new_reader)

    def response(self, results: Sequence[Result]) -> Json:
        response = super().response(results) | self._take_prompt_ids()
        if self.request.prompt_logprobs is not None:
            response["prompt_logprobs"] = _prompt_logprobs(results[0].prompt_logprobs)
        return response

    def progress(self, prompt: int, progress: Progress) -> Json | None:
        # A call is known only once it can be parsed, so it arrives whole.
        is_call = self._calls and self._calls.is_required and not self.params.constrain_after
        return None if is_call else super().progress(prompt, progress)

    def spell(self, piece: Piece) -> Json:
        streams, reason = self.request.stream, _finish_reason(piece)
        said = self._readers[piece.index].read(piece.text, reason)
        message: Json = {"role": "assistant"} if piece.opens else {}
        message["content"] = said.text
        if said.reasoning or (self.params.constrain_after and piece.opens):
            message["reasoning_content"] = said.reasoning
        if said.call:
            function = {"name": said.call.name, "arguments": said.call.arguments}
            call: Json = {"id": new_call_id(), "type": "function", "function": function}
            message["content"] = said.text or None
            message["tool_calls"] = [call | {"index": 0} if streams else call]
            reason = "tool_calls" if reason == "stop" else reason
        content = (
            chat_logprob(token) for token in (piece.logprobs or () if self._logprobs else ())
        )
        return {
            "index": piece.index,
            "delta" if streams else "message": message,
            "logprobs": {"content": content, "refusal": None} if self._logprobs else None,
            "finish_reason": reason,
        }

    def _chunk(self, choice: Json) -> Json:
        return super()._chunk(choice) | self._take_prompt_ids()

    def _take_prompt_ids(self) -> Json:
        """Returns the prompt's token ids just once, so only a stream's first chunk has them."""
        return {"prompt_token_ids": self.prompt_ids.pop()} if self.prompt_ids else {}


def new_call_id() -> str:
    return f"call_{uuid4().hex[:24]}"


def chat_logprob(token: TokenLogprob) -> Json:
    return _chat_token(token) | {"top_logprobs": [_chat_token(top) for top in token.top]}


def _chat_token(token: TokenLogprob) -> Json:
    return {"token": token.token, "logprob": token.logprob, "bytes": list(token.bytes)}
