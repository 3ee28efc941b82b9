"""What the prompts of one request have in common, built for the first that needs it."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from .. import limits
from ..arrays import Ints
from ..model.generation_config import SearchDefaults
from ..params import Params
from ..processors.bans import AllowedTokens, checkpoint_bans
from ..processors.base import Processor, Restriction, Setting
from ..processors.chain import Chain
from ..processors.registry import Registry, by_kind
from ..processors.text import TextRules
from ..search.beam.rules import LogitBias
from ..tokenizer.output_start import OutputStart
from ..tokenizer.vocabulary import Vocabulary

T = TypeVar("T")


class SharedParts:
    def __init__(
        self,
        params: Params,
        defaults: SearchDefaults,
        most_steps: int,
        vocabulary: Vocabulary,
        registry: Registry,
        checkpoint: Callable[[], None],
    ) -> None:
        """`checkpoint` is called before each processor is built."""
        self.params, self.defaults = params, defaults
        self.kinds = by_kind(params.logits_processors)
        self.most_steps, self._vocabulary = most_steps, vocabulary
        self._registry, self._checkpoint = registry, checkpoint
        self._built: dict[Hashable, Any] = {}

    def processor(self, at: int, setting: Setting) -> Processor:
        """Returns the processor at this index of `logits_processors`."""
        key = at, setting.output_start
        first: Processor | None = self._built.get(key)
        if len(self.params.logits_processors) > 1 and at in self._need_no_prompt:
            setting = replace(setting, history=setting.history[:0])
        if first and not first.is_plugin:  # A plugin may keep state, so each prompt has its own.
            return first.after(setting.history)
        self._checkpoint()
        built = self._built[key] = self._registry.build(self.params.logits_processors[at], setting)
        return built

    def allowed_tokens(self, setting: Setting) -> list[Processor]:
        if (ids := self.params.allowed_token_ids) is None:
            return []
        return [self._once("allowed", lambda: AllowedTokens(setting, list(ids)))]

    def checkpoint_bans(self, setting: Setting, has_forced_first: bool) -> list[Restriction]:
        key = "bans", has_forced_first
        if key in self._built:
            return [ban.after(setting.history) for ban in self._built[key]]
        bans = list(checkpoint_bans(self.defaults, setting, self.kinds, has_forced_first))
        self._built[key] = bans
        return bans

    def text_rules(self, chain: Chain, output_start: OutputStart) -> TextRules:
        key = "text", output_start.lead
        return self._once(
            key, lambda: TextRules.of(self.params, chain, output_start, self._vocabulary)
        )

    def prediction(self, text: str, max_tokens: int) -> Ints:
        """Tokenizes as much of a prediction as the output could possibly reach."""
        length = min(len(text), limits.PREDICTION_CHARACTERS * (max_tokens + 64))
        encode = self._vocabulary.encode_output
        return self._once(
            ("prediction", length), lambda: np.array(encode(text[:length], "prediction"), np.int64)
        )

    @cached_property
    def bias(self) -> LogitBias:
        bias = self.params.logit_bias
        return LogitBias(np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32))

    @cached_property
    def _need_no_prompt(self) -> set[int]:
        return {
            list(each)[at]
            for kind, each in self.kinds.items()
            for at in kind.need_no_prompt(list(each.values()))
        }

    def _once(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._built:
            self._built[key] = build()
        built: T = self._built[key]
        return built
