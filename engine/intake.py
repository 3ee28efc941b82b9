"""From a prompt and parameters to a request that is known to fit. Never on the engine's thread."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from . import limits
from .arrays import Ints
from .cache.slots import Slots
from .cache.trunk import Trunk
from .catalog.store import Catalogs
from .drafts.base import Drafter
from .drafts.draft_model import DraftModel, ModelDrafter
from .drafts.lookahead import Lookahead
from .drafts.lookup import Lookup, Prediction
from .drafts.speculation import DEPTH, Speculation
from .errors import InvalidRequest
from .model.batch import EMPTY
from .model.loaded import Model
from .model.place import Place, place_as_given
from .options import Options
from .params import Chat, Params, Prompt
from .processors.bans import AllowedTokens
from .processors.base import Constraint, Processor, Setting
from .processors.chain import Bounds, Chain, longest_output
from .processors.opening import Opening, build_opening
from .processors.registry import Registry
from .processors.text import TextRules
from .prompts import PromptReader
from .request import Request
from .search.endings import Endings
from .search.generation import Generation
from .search.prompt_scores import PromptScores
from .search.trace import PRUNED

_SMALL_PROMPT, _SMALL_LIST = 4096, 256  # tokens, and items of any list in a request


class Intake:
    def __init__(
        self,
        model: Model,
        slots: Slots,
        draft_model: DraftModel | None,
        registry: Registry,
        catalogs: Catalogs,
        options: Options,
    ) -> None:
        self._model, self._info, self._vocabulary = model, model.info, model.vocabulary
        self._slots, self._draft_model = slots, draft_model
        self._registry, self._catalogs, self._options = registry, catalogs, options
        self._prompts, self._numbers = PromptReader(model, slots.capacity), count(1)

    def prepare(self, prompt: Prompt, params: Params) -> Request:
        info = self._info
        if (width := max(params.widths)) > (most := self._options.max_beam_width):
            message = f"beam_width {width} exceeds this server's --max-beam-width of {most}."
            raise InvalidRequest(message, "beam_width")
        step = params.widths[0] if params.uses_beams else params.output_count
        tokens = self._prompts.read(prompt, step)
        if params.prompt_logprobs is not None and info.is_encoder_decoder:
            message = "An encoder-decoder gives its prompt no log-probabilities (echo)."
            raise InvalidRequest(message, "prompt_logprobs")
        setting = self._setting(params, tokens, place_as_given(prompt, self._vocabulary))
        opening = build_opening(prompt, params.logits_processors, setting, self._registry)
        tokens = self._prompts.read_at(opening.place, prompt, tokens, step)
        source, history = (tokens, setting.history) if info.is_encoder_decoder else (EMPTY, tokens)

        chain = self._chain(params, replace(setting, history=history, place=opening.place), opening)
        search = self._search(params, chain, opening.place, history)
        self._check_size(search, len(tokens))

        scores = None
        if params.prompt_logprobs is not None:
            scores = PromptScores(tokens, params.prompt_logprobs)
        # A cached prefix has no logits to score, and a decoder's keys depend on the encoder's.
        shares = self._options.enable_prefix_cache and not scores and not len(source)
        trunk = Trunk(
            search.state,
            self._slots,
            history,
            chain.bounds.max_tokens,
            source=source,
            shares=shares,
            salt=params.cache_salt,
        )
        speculation = self._speculation(search, source, history)
        request = Request(tokens, trunk, search, speculation, scores)
        request.warning = " ".join(p.warning for p in chain.processors if p.warning) or None
        return request

    def _setting(self, params: Params, tokens: Ints, place: Place) -> Setting:
        info, vocabulary = self._info, self._vocabulary
        vocabulary.check_ids(params.stop_token_ids, "stop_token_ids")
        vocabulary.check_ids(list(params.logit_bias), "logit_bias")
        own_ends = () if params.ignore_eos else info.end_tokens
        ends = np.array(sorted({*own_ends, *params.stop_token_ids}), np.int64)
        history = tokens if info.decoder_start is None else np.array([info.decoder_start])
        return Setting(next(self._numbers), vocabulary, history, ends, place, self._catalogs)

    def _chain(self, params: Params, setting: Setting, opening: Opening) -> Chain:
        info, ends, history = self._info, setting.end_tokens, setting.history
        processors: list[Processor] = []
        if params.allowed_token_ids is not None:
            processors.append(AllowedTokens(setting, list(params.allowed_token_ids)))
        processors += [
            opening.constraints.get(at) or self._registry.build(spec, setting)
            for at, spec in enumerate(params.logits_processors)
        ]

        for constraint in (p for p in processors if isinstance(p, Constraint)):
            constraint.check(params)
            if constraint.ends_without_token:  # It may hold any tokens, the model's end included.
                ends = np.array(sorted(set(params.stop_token_ids)), np.int64)
        max_tokens = self._max_tokens(params, processors, len(history))
        forced_last = None if params.ignore_eos else info.forced_last
        bounds = Bounds(
            info.vocab_size, ends, params.min_tokens, max_tokens, info.forced_first, forced_last
        )
        return Chain(processors, bounds)

    def _max_tokens(self, params: Params, processors: list[Processor], before: int) -> int:
        room = self._info.context - before
        if params.max_tokens is not None:
            max_tokens = params.max_tokens
        elif longest := longest_output(processors, self._info.forced_first):
            max_tokens = max(longest, params.min_tokens)
        elif params.default_max_tokens is not None:
            max_tokens = params.default_max_tokens
        else:
            max_tokens = max(1, min(room, limits.RESPONSE_VALUES // _values_per_step(params)))
        if max_tokens > room:
            raise InvalidRequest(
                f"max_tokens is {max_tokens}, but the prompt leaves {room} of the model's context "
                f"of {self._info.context} tokens. Lower max_tokens, or shorten the prompt.",
                "max_tokens",
            )
        if params.min_tokens > max_tokens:
            message = f"min_tokens {params.min_tokens} exceeds max_tokens {max_tokens}."
            raise InvalidRequest(message, "min_tokens")
        return max_tokens

    def _search(self, params: Params, chain: Chain, place: Place, history: Ints) -> Generation:
        if params.uses_beams and chain.bounds.max_tokens == 0:
            raise InvalidRequest("max_tokens must be at least 1 under beams.", "max_tokens")
        endings = Endings(chain, TextRules.of(params, chain, place, self._vocabulary))
        search = Generation(params, chain, endings, history)
        if params.uses_beams and search.most_candidates > limits.CANDIDATES:
            raise InvalidRequest(
                f"A step would rank {search.most_candidates} candidates; the limit is "
                f"{limits.CANDIDATES}. Lower beam_width, or use fewer stop_token_ids.",
                "beam_width",
            )
        return search

    def _check_size(self, search: Generation, prompt_length: int) -> None:
        params, steps = search.params, search.chain.bounds.max_tokens
        values = steps * _values_per_step(params) + prompt_length * (params.prompt_logprobs or 0)
        if values > limits.RESPONSE_VALUES:
            raise InvalidRequest(
                f"The search could come to hold {values} tokens and log-probabilities; the limit "
                f"is {limits.RESPONSE_VALUES}. Lower max_tokens, logprobs, n or beam_width.",
                "max_tokens",
            )
        if params.trace and (nodes := (2 * params.max_rows + PRUNED) * steps) > limits.TRACE_NODES:
            raise InvalidRequest(
                f"The trace could have {nodes} nodes; the limit is {limits.TRACE_NODES}. "
                "Lower max_tokens or beam_width, or drop trace.",
                "trace",
            )
        most_rows = self._options.max_logits_bytes // (4 * self._info.vocab_size)
        if params.max_rows > max(1, most_rows) and not search.chain.treats_rows_independently:
            plugin = next(p for p in search.chain.processors if not p.treats_rows_independently)
            raise InvalidRequest(
                f"The plugin {plugin.name} sees all rows at once, and --max-logits-bytes holds "
                f"{most_rows}. Lower beam_width or n.",
                "beam_width" if params.uses_beams else "n",
            )

    def _speculation(self, search: Generation, source: Ints, history: Ints) -> Speculation:
        options, params, chain = self._options, search.params, search.chain
        depth = DEPTH if options.draft_tokens is None else options.draft_tokens
        drafter: Drafter | None = None
        known = np.concatenate([source, history]) if self._vocabulary.shares_ids else history
        if params.prediction is not None:
            if params.max_rows > 1 or not depth:
                need = (
                    "beam_width 1 and n 1" if depth else "drafts, which --draft-tokens 0 turns off"
                )
                raise InvalidRequest(f"prediction needs {need}.", "prediction")
            # No more of it is read than the output could possibly reach.
            text = params.prediction[
                : limits.PREDICTION_CHARACTERS * (chain.bounds.max_tokens + 64)
            ]
            expected = self._vocabulary.encode_output(text, "prediction")
            drafter = Prediction(np.array(expected, np.int64), len(known))
        elif params.max_rows > 1:
            pass
        elif self._draft_model:
            drafter, known = ModelDrafter(self._draft_model, source), history
        elif options.speculate:
            drafter = Lookup() if options.speculate == "lookup" else Lookahead(known)
        return Speculation(search, drafter, known, depth)


def is_small(prompt: Prompt, params: Params) -> bool:
    """Whether preparing it is about as quick as a hop to another thread: it is short, and has no
    text to tokenize, nothing to compile and no catalog to build.
    """
    lists = params.logit_bias, params.stop_token_ids, params.allowed_token_ids or (), params.widths
    return (
        is_small_prompt(prompt)
        and not (params.stop or params.prediction)
        and max(map(len, lists)) <= _SMALL_LIST
        and all(map(_names_a_catalog, params.logits_processors))
        and len(params.logits_processors) <= 1
    )


def is_small_prompt(prompt: Prompt) -> bool:
    return not isinstance(prompt, str | Chat) and len(prompt) <= _SMALL_PROMPT


def _names_a_catalog(spec: str | Mapping[str, Any]) -> bool:
    args = (
        None if not isinstance(spec, Mapping) or spec.get("name") != "catalog" else spec.get("args")
    )
    if not isinstance(args, Mapping) or "entries" in args:
        return False
    return are_few_ids(args.get("include")) and are_few_ids(args.get("exclude"))


def are_few_ids(items: object) -> bool:
    """A string that turns out to be no id is tokenized, so only short ones count."""
    if not isinstance(items, list | tuple) or len(items) > _SMALL_LIST:
        return items is None
    return all(type(item) is int or (type(item) is str and len(item) <= 32) for item in items)


def _values_per_step(params: Params) -> int:
    return params.max_rows * (1 if params.logprobs is None else 2 + params.logprobs)
