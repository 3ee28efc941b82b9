"""`constrain_after`: which of a request's processors wait for the marker, and how the output's
tokens are shared between the free text and the answer.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from .. import limits
from ..arrays import Ints
from ..errors import InvalidRequest
from ..params import Chat, Params, Prompt
from ..processors.base import Constraint, Processor, Setting
from ..processors.deferred import defer
from ..processors.marker import FreeText, Marker
from ..processors.registry import constraint_kind
from ..processors.specs import Spec, arguments_of
from ..tokenizer.vocabulary import Vocabulary
from .opening import build_opening
from .shared_parts import SharedParts

_OPEN_BLOCK = re.compile(r"(?:<([\w:]*think\w*)>|\[(THINK)]|<\|(channel)>thought)\s*\Z")
_TAIL = 48  # tokens, enough for such a block's opening
_NO_THINKING = 'chat_template_kwargs {"enable_thinking": false}'


def specs_before_marker(params: Params) -> Sequence[Spec]:
    """Returns `logits_processors`, with those that wait for a marker blanked out."""
    if params.constrain_after is None:
        return params.logits_processors
    return ["" if _waits(spec) else spec for spec in params.logits_processors]


class Thought:
    def __init__(self, prompt: Prompt, text: str, shared: SharedParts, setting: Setting) -> None:
        """Builds the constraints as if the marker `text` ended the prompt."""
        self._params, self._end_tokens = shared.params, setting.end_tokens
        vocabulary = setting.vocabulary
        vocabulary.require_tokenizer("constrain_after")
        specs = [s if _waits(s) else "" for s in self._params.logits_processors]
        setting = replace(setting, shown=vocabulary.special_markers)
        opening = build_opening(prompt, specs, setting, shared.processor, marker=text)
        setting = replace(setting, output_start=opening.output_start)
        # The constraints that wait, by their index in `logits_processors`.
        self.constraints = {
            at: opening.constraints.get(at) or shared.processor(at, setting)
            for at, spec in enumerate(specs)
            if spec
        }
        if opening.constraints and opening.output_start.lead:  # They write the marker's last space.
            text = text.removesuffix(" ") or text
        self._marker = Marker(text, vocabulary, setting.end_tokens)

    def share_out(self, longest: int | None, room: int, steps: int) -> tuple[int, int | None]:
        """Returns `max_tokens` and `max_free_tokens`, given the `longest` answer if it is known.

        The context has `room` for so many tokens, and the response for so many `steps`.
        """
        params, marker = self._params, self._marker.most_tokens
        free, answer = params.max_free_tokens, longest or params.default_max_tokens
        if params.max_tokens is not None:
            return params.max_tokens, free
        room = min(room, steps)
        if free is None:
            free = max(0, room - marker - (answer or room // 4))
            if params.default_max_tokens is not None:
                free = min(free, limits.FREE_TOKENS)
        total = free + marker + answer if answer else free + marker + 1
        if params.max_free_tokens and total > room >= total - free:
            raise InvalidRequest(
                f"max_free_tokens is {free}, but beside the prompt and the answer there is room "
                f"for {room - total + free}. Lower it, or shorten the prompt.",
                "max_free_tokens",
            )
        return max(total, params.min_tokens or 0, 0 if answer else room), free

    def defer(self, processors: list[Processor], free: int | None) -> list[Processor]:
        waiting = list(self.constraints.values())
        return [
            FreeText(self._marker, free, self._end_tokens),
            *(
                defer(p, self._marker) if isinstance(p, Constraint) and p in waiting else p
                for p in processors
            ),
        ]


def refuse_constraining_a_thought(
    prompt: Prompt, tokens: Ints, params: Params, vocabulary: Vocabulary
) -> None:
    specs = [spec for spec in params.logits_processors if _waits(spec)]
    if not specs or params.constrain_after is not None:
        return
    closing = _open_block(prompt, tokens, vocabulary)
    # A grammar that writes the closing tag itself is meant to cover the thought.
    if closing and not any(closing in str(arguments_of(spec)) for spec in specs):
        raise InvalidRequest(
            "The prompt leaves a thinking block open, and the constraint would hold inside it. "
            f'Send constrain_after "{closing}" to let the model think first, or {_NO_THINKING}.',
            "constrain_after",
        )


def refuse_ranking_a_thought(prompt: Prompt, tokens: Ints, vocabulary: Vocabulary) -> None:
    if closing := _open_block(prompt, tokens, vocabulary):
        is_chat = isinstance(prompt, Chat)
        raise InvalidRequest(
            "The prompt leaves a thinking block open, and entries would be scored inside it. Send "
            f'{f"{_NO_THINKING}, or " * is_chat}a prompt that closes it with "{closing}". To let '
            f'the model think first, generate with constrain_after "{closing}".',
            "chat_template_kwargs" if is_chat else "prompt",
        )


def _waits(spec: Spec) -> bool:
    kind = constraint_kind(spec)
    return kind is not None and kind.waits_for_marker


def _open_block(prompt: Prompt, tokens: Ints, vocabulary: Vocabulary) -> str | None:
    """Returns the tag that closes a block which the prompt has just opened, unless it is ids."""
    if vocabulary.has_encoder or not isinstance(prompt, str | Chat):
        return None
    tail = vocabulary.marked_pieces.join(tokens[-_TAIL:].tolist()).decode(errors="replace")
    if not (match := _OPEN_BLOCK.search(tail)):
        return None
    return f"</{match[1]}>" if match[1] else "[/THINK]" if match[2] else "<channel|>"
