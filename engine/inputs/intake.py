"""From a prompt and parameters to a request that is known to fit. Never on the engine's thread."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from operator import is_

import numpy as np

from .. import limits
from ..arrays import Ints
from ..cache.prefixes import Namespace
from ..cache.slots import Slots
from ..cache.trunk import Trunk
from ..catalog.store import Catalogs
from ..core.request import Request
from ..drafts.base import Drafter
from ..drafts.draft_model import DraftModel, ModelDrafter
from ..drafts.lookahead import Lookahead
from ..drafts.lookup import Lookup, PredictionDrafter
from ..drafts.speculation import DEPTH, Speculation
from ..errors import InvalidRequest
from ..model.batch import EMPTY
from ..model.generation_config import NO_DEFAULTS
from ..model.loaded import Model
from ..options import Options
from ..params import Params, Prompt, nth_seed
from ..processors.base import Constraint, Setting
from ..processors.chain import Bounds, Chain, longest_output
from ..processors.registry import Registry, is_constraint
from ..processors.require import check_all_phrases
from ..search.beam.endings import Endings
from ..search.beam.generation import Generation
from ..search.prompt_scores import PromptScores
from ..tokenizer.output_start import OutputStart
from .opening import Opening, build_opening
from .prompts import DecoderStart, PromptReader
from .shared_parts import SharedParts
from .sizes import ResponseSize, check_search_size, most_steps
from .thought import Thought, refuse_constraining_a_thought, specs_before_marker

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
        self,
        prompts: Sequence[Prompt],
        params: Params,
        tenant: str = "",
        checkpoint: Callable[[], None] = _go_on,
    ) -> list[Request]:
        """All that is cheap to check comes first. `checkpoint` may raise to end the work early."""
        defaults = self._info.search if _is_free_text(params) else NO_DEFAULTS
        is_width_given = params.beam_width is not None
        params = self._checked(defaults.fill(params), is_width_given)
        namespace, steps = Namespace.of(tenant, params.cache_salt), most_steps(params, len(prompts))
        shared = SharedParts(
            params, defaults, namespace, steps, self._vocabulary, self._registry, checkpoint
        )
        step = params.widths[0] if params.uses_beams else params.output_count
        read = []
        for prompt in prompts:
            checkpoint()
            read.append(self._prompts.read(prompt, params, step, _expected_output(params)))
            check_search_size(params, params.max_tokens or 0, len(read[-1]))
        requests, response = [], ResponseSize(params)
        for number, (prompt, tokens) in enumerate(zip(prompts, read, strict=True)):
            checkpoint()
            seed = nth_seed(params.seed, number)
            requests.append(self._request(prompt, tokens, step, seed, shared, response))
        return requests

    def _checked(self, params: Params, is_width_given: bool) -> Params:
        if (width := max(params.widths)) > (most := self._options.max_beam_width):
            origin = "" if is_width_given else ", from n or the checkpoint's num_beams,"
            raise InvalidRequest(
                f"beam_width {width}{origin} exceeds this server's --max-beam-width of {most}.",
                "n" if not is_width_given and width == params.n else "beam_width",
            )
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
        self,
        prompt: Prompt,
        tokens: Ints,
        step: int,
        seed: int | None,
        shared: SharedParts,
        response: ResponseSize,
    ) -> Request:
        info, params = self._info, shared.params
        refuse_constraining_a_thought(prompt, tokens, params, self._vocabulary)
        start = self._prompts.start(prompt, params)
        if not info.is_encoder_decoder and len(tokens) == 1:  # It is a text's second token.
            start = replace(start, forced_first=shared.defaults.forced_bos_token_id)
        setting = self._setting(params, tokens, start)
        opening = build_opening(prompt, specs_before_marker(params), setting, shared.processor)
        tokens = self._prompts.read_at(
            opening.output_start, prompt, tokens, params, step, _expected_output(params)
        )
        source, history = (tokens, setting.history) if info.is_encoder_decoder else (EMPTY, tokens)

        setting = replace(setting, history=history, output_start=opening.output_start)
        chain = self._chain(prompt, shared, setting, opening, start)
        check_search_size(params, chain.bounds.max_tokens, len(tokens))
        response.add(chain, len(tokens))
        search = self._search(shared, chain, opening.output_start, history, seed)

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
            namespace=shared.namespace if shares else None,
        )
        speculation = self._speculation(search, shared, source, history)
        request = Request(tokens, trunk, search, speculation, scores)
        warnings = [start.warning, shared.defaults.warning, *(p.warning for p in chain.processors)]
        request.warning = " ".join(filter(None, warnings)) or None
        return request

    def _setting(self, params: Params, tokens: Ints, start: DecoderStart) -> Setting:
        info, vocabulary = self._info, self._vocabulary
        own_ends = () if params.ignore_eos else info.end_tokens
        ends = np.array(sorted({*own_ends, *params.stop_token_ids}), np.int64)
        history = tokens if start.token is None else np.array([start.token])
        output_start = OutputStart(lead=vocabulary.lead)
        return Setting(next(self._numbers), vocabulary, history, ends, output_start, self._catalogs)

    def _chain(
        self,
        prompt: Prompt,
        shared: SharedParts,
        setting: Setting,
        opening: Opening,
        start: DecoderStart,
    ) -> Chain:
        info, params, ends = self._info, shared.params, setting.end_tokens
        marker = params.constrain_after
        thought = Thought(prompt, marker, shared, setting) if marker else None
        built = opening.constraints | (thought.constraints if thought else {})
        specs = params.logits_processors
        processors = [
            *shared.checkpoint_bans(setting, has_forced_first=start.forced_first is not None),
            *shared.allowed_tokens(setting),
            *(built.get(at) or shared.processor(at, setting) for at in range(len(specs))),
        ]

        for processor in processors:
            processor.check(params)
            # Such an entry may hold any tokens, the model's end included.
            if isinstance(processor, Constraint) and processor.ends_without_token:
                ends = np.array(sorted(set(params.stop_token_ids)), np.int64)
        room = info.context - len(setting.history)
        longest = longest_output(processors, start.forced_first)
        least, most = shared.defaults.lengths(len(setting.history))
        if thought:
            max_tokens, free = thought.share_out(longest, room, shared.most_steps)
            processors = thought.defer(processors, free)
        elif params.max_tokens is not None:
            max_tokens = params.max_tokens
        elif longest:
            max_tokens = max(longest, params.min_tokens or 0)
        else:
            max_tokens = self._default_max_tokens(params, least, most, min(room, shared.most_steps))
        self._check_max_tokens(params, max_tokens, room)
        min_tokens = min(least, max_tokens) if params.min_tokens is None else params.min_tokens
        forced_last = None if params.ignore_eos else info.forced_last
        bounds = Bounds(
            info.vocab_size, ends, min_tokens, max_tokens, start.forced_first, forced_last
        )
        return Chain(processors, bounds)

    def _default_max_tokens(self, params: Params, least: int, most: int | None, room: int) -> int:
        """`least` and `most` are the checkpoint's lengths."""
        if most is not None and most < 1:
            raise InvalidRequest(
                f"The prompt fills the checkpoint's max_length of {self._info.search.max_length} "
                "tokens. Send max_tokens.",
                "max_tokens",
            )
        # An encoder-decoder ends a translation or a summary by itself, so it gets room for that.
        if most or self._info.is_encoder_decoder or params.default_max_tokens is None:
            return max(1, min(room, max(most or room, params.min_tokens or 0)))
        return max(params.default_max_tokens, min(least, room))

    def _check_max_tokens(self, params: Params, max_tokens: int, room: int) -> None:
        if max_tokens > room:
            raise InvalidRequest(
                f"max_tokens is {max_tokens}, but the prompt leaves {room} of the model's context "
                f"of {self._info.context} tokens. The prompt is too long for that: lower "
                "max_tokens, or shorten the prompt.",
                "max_tokens",
            )
        if (params.min_tokens or 0) > max_tokens:
            message = f"min_tokens {params.min_tokens} exceeds max_tokens {max_tokens}."
            raise InvalidRequest(message, "min_tokens")

    def _search(
        self,
        shared: SharedParts,
        chain: Chain,
        output_start: OutputStart,
        history: Ints,
        seed: int | None,
    ) -> Generation:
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
        endings = Endings(chain, shared.text_rules(chain, output_start), params)
        search = Generation(params, chain, endings, history, seed)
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
            drafter = PredictionDrafter(expected, len(known))
        elif params.max_rows > 1:
            pass
        elif self._draft_model:
            drafter, known = ModelDrafter(self._draft_model, source), history
        elif options.speculate:
            drafter = Lookup() if options.speculate == "lookup" else Lookahead(known)
        return Speculation(search, drafter, known, self._draft_depth)


def _is_free_text(params: Params) -> bool:
    """Whether something is generated, and nothing says which outputs are legal."""
    if params.max_tokens == 0 or params.constrain_after or params.allowed_token_ids is not None:
        return False
    return not any(map(is_constraint, params.logits_processors))


def _expected_output(params: Params) -> int:
    """The tokens to leave free when a prompt is cut to fit, before any constraint is built."""
    if params.max_tokens is not None:
        return params.max_tokens
    answer = max(params.default_max_tokens or _ANSWER_TOKENS, params.min_tokens or 0)
    if params.constrain_after is None:
        return answer
    free = _ANSWER_TOKENS if params.max_free_tokens is None else params.max_free_tokens
    return free + len(params.constrain_after.encode(errors="replace")) + answer
