"""From a prompt and parameters to a request that is known to fit. Never on the engine's thread."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from operator import is_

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
from .processors.base import Constraint, Setting
from .processors.chain import Bounds, Chain, longest_output
from .processors.opening import Opening, build_opening
from .processors.registry import Registry
from .processors.require import check_all_phrases
from .prompts import PromptReader, Start
from .request import Request
from .search.endings import Endings
from .search.generation import Generation
from .search.prompt_scores import PromptScores
from .shared_parts import SharedParts
from .sizes import ResponseSize, check_search_size, values_per_step
from .thought import Thought, open_block_warning, specs_before_marker, would_constrain_a_thought

_ANSWER_TOKENS = 64  # to leave for an output that has no limit of its own


def _go_on() -> None:
    return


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
        self._draft_depth = DEPTH if options.draft_tokens is None else options.draft_tokens

    def prepare(self, prompt: Prompt, params: Params) -> Request:
        return self.prepare_all([prompt], params)[0]

    def prepare_all(
        self, prompts: Sequence[Prompt], params: Params, checkpoint: Callable[[], None] = _go_on
    ) -> list[Request]:
        """All that is cheap to check comes first. `checkpoint` may raise to end the work early."""
        params = self._checked(params)
        shared = SharedParts(params, self._vocabulary, self._registry, checkpoint)
        step = params.widths[0] if params.uses_beams else params.output_count
        read = []
        for prompt in prompts:
            checkpoint()
            read.append(self._prompts.read(prompt, params, step, _expected_output(params)))
            check_search_size(params, params.max_tokens or 0, len(read[-1]))
        requests, response = [], ResponseSize(params)
        for prompt, tokens in zip(prompts, read, strict=True):
            checkpoint()
            requests.append(self._request(prompt, tokens, step, shared, response))
        return requests

    def _checked(self, params: Params) -> Params:
        if (width := max(params.widths)) > (most := self._options.max_beam_width):
            message = f"beam_width {width} exceeds this server's --max-beam-width of {most}."
            raise InvalidRequest(message, "beam_width")
        if params.prompt_logprobs is not None and self._info.is_encoder_decoder:
            message = "An encoder-decoder gives its prompt no log-probabilities (echo)."
            raise InvalidRequest(message, "prompt_logprobs")
        if params.prediction is not None and (params.max_rows > 1 or not self._draft_depth):
            drafts = "drafts, which --draft-tokens 0 turns off"
            need = "beam_width 1 and n 1" if self._draft_depth else drafts
            raise InvalidRequest(f"prediction needs {need}.", "prediction")
        self._vocabulary.check_ids(params.stop_token_ids, "stop_token_ids")
        self._vocabulary.check_ids(list(params.logit_bias), "logit_bias")
        specs = list(map(self._registry.check, params.logits_processors))
        if len(specs) > 1:
            check_all_phrases(specs)
        is_same = all(map(is_, specs, params.logits_processors))
        return params if is_same else replace(params, logits_processors=specs)

    def _request(
        self, prompt: Prompt, tokens: Ints, step: int, shared: SharedParts, response: ResponseSize
    ) -> Request:
        info, params = self._info, shared.params
        start = self._prompts.start(prompt, params)
        setting = self._setting(params, tokens, start, place_as_given(prompt, self._vocabulary))
        opening = build_opening(prompt, specs_before_marker(params), setting, shared.processor)
        tokens = self._prompts.read_at(
            opening.place, prompt, tokens, params, step, _expected_output(params)
        )
        source, history = (tokens, setting.history) if info.is_encoder_decoder else (EMPTY, tokens)

        setting = replace(setting, history=history, place=opening.place)
        chain = self._chain(shared, setting, opening, start)
        check_search_size(params, chain.bounds.max_tokens, len(tokens))
        response.add(chain, len(tokens))
        search = self._search(shared, chain, opening.place, history)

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
            salt=shared.salt,
        )
        speculation = self._speculation(search, shared, source, history)
        request = Request(tokens, trunk, search, speculation, scores)
        warnings = [start.warning, *(processor.warning for processor in chain.processors)]
        if isinstance(prompt, Chat) and would_constrain_a_thought(params):
            warnings.append(open_block_warning(tokens, self._vocabulary))
        request.warning = " ".join(filter(None, warnings)) or None
        return request

    def _setting(self, params: Params, tokens: Ints, start: Start, place: Place) -> Setting:
        info, vocabulary = self._info, self._vocabulary
        own_ends = () if params.ignore_eos else info.end_tokens
        ends = np.array(sorted({*own_ends, *params.stop_token_ids}), np.int64)
        history = tokens if start.token is None else np.array([start.token])
        return Setting(next(self._numbers), vocabulary, history, ends, place, self._catalogs)

    def _chain(
        self, shared: SharedParts, setting: Setting, opening: Opening, start: Start
    ) -> Chain:
        info, params, ends = self._info, shared.params, setting.end_tokens
        thought = (
            Thought(params.constrain_after, shared, setting) if params.constrain_after else None
        )
        built = opening.constraints | (thought.constraints if thought else {})
        processors = shared.allowed_tokens(setting) + [
            built.get(at) or shared.processor(at, setting)
            for at in range(len(params.logits_processors))
        ]

        for constraint in (p for p in processors if isinstance(p, Constraint)):
            constraint.check(params)
            if constraint.ends_without_token:  # It may hold any tokens, the model's end included.
                ends = np.array(sorted(set(params.stop_token_ids)), np.int64)
        room = info.context - len(setting.history)
        longest = longest_output(processors, start.forced_first)
        if thought:
            max_tokens, free = thought.share_out(longest, room)
            processors = thought.defer(processors, free)
        else:
            max_tokens = _max_tokens(params, longest, room)
        self._check_max_tokens(params, max_tokens, room)
        forced_last = None if params.ignore_eos else info.forced_last
        bounds = Bounds(
            info.vocab_size, ends, params.min_tokens, max_tokens, start.forced_first, forced_last
        )
        return Chain(processors, bounds)

    def _check_max_tokens(self, params: Params, max_tokens: int, room: int) -> None:
        if max_tokens > room:
            raise InvalidRequest(
                f"max_tokens is {max_tokens}, but the prompt leaves {room} of the model's context "
                f"of {self._info.context} tokens. The prompt is too long for that: lower "
                "max_tokens, or shorten the prompt.",
                "max_tokens",
            )
        if params.min_tokens > max_tokens:
            message = f"min_tokens {params.min_tokens} exceeds max_tokens {max_tokens}."
            raise InvalidRequest(message, "min_tokens")

    def _search(self, shared: SharedParts, chain: Chain, place: Place, history: Ints) -> Generation:
        params = shared.params
        if params.uses_beams and chain.bounds.max_tokens == 0:
            raise InvalidRequest("max_tokens must be at least 1 under beams.", "max_tokens")
        most_rows = self._options.max_logits_bytes // (4 * self._info.vocab_size)
        if params.max_rows > max(1, most_rows) and not chain.treats_rows_independently:
            plugin = next(p for p in chain.processors if not p.treats_rows_independently)
            raise InvalidRequest(
                f"The plugin {plugin.name} sees all rows at once, and --max-logits-bytes holds "
                f"{most_rows}. Lower beam_width or n.",
                "beam_width" if params.uses_beams else "n",
            )
        search = Generation(
            params, chain, Endings(chain, shared.text_rules(chain, place), params), history
        )
        shared.share_bias(search.state)
        if params.uses_beams and search.most_candidates > limits.CANDIDATES:
            raise InvalidRequest(
                f"A step would rank {search.most_candidates} candidates; the limit is "
                f"{limits.CANDIDATES}. Lower beam_width, or use fewer stop_token_ids.",
                "beam_width",
            )
        return search

    def _speculation(
        self, search: Generation, shared: SharedParts, source: Ints, history: Ints
    ) -> Speculation:
        options, params = self._options, search.params
        drafter: Drafter | None = None
        known = np.concatenate([source, history]) if self._vocabulary.shares_ids else history
        if params.prediction is not None:
            expected = shared.prediction(params.prediction, search.chain.bounds.max_tokens)
            drafter = Prediction(expected, len(known))
        elif params.max_rows > 1:
            pass
        elif self._draft_model:
            drafter, known = ModelDrafter(self._draft_model, source), history
        elif options.speculate:
            drafter = Lookup() if options.speculate == "lookup" else Lookahead(known)
        return Speculation(search, drafter, known, self._draft_depth)


def _max_tokens(params: Params, longest: int | None, room: int) -> int:
    """`longest` is the limit that the constraints set, if they do."""
    if params.max_tokens is not None:
        return params.max_tokens
    if longest:
        return max(longest, params.min_tokens)
    if params.default_max_tokens is not None:
        return params.default_max_tokens
    return max(1, min(room, limits.RESPONSE_VALUES // values_per_step(params)))


def _expected_output(params: Params) -> int:
    """The tokens to leave free when a prompt is cut to fit, before any constraint is built."""
    if params.max_tokens is not None:
        return params.max_tokens
    answer = max(params.default_max_tokens or _ANSWER_TOKENS, params.min_tokens)
    if params.constrain_after is None:
        return answer
    free = _ANSWER_TOKENS if params.max_free_tokens is None else params.max_free_tokens
    return free + len(params.constrain_after.encode(errors="replace")) + answer
