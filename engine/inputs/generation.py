"""From `Params` to a beam search, a greedy search or a draw of samples."""

from dataclasses import replace
from operator import is_

import numpy as np

from ..arrays import Ints
from ..drafts.base import Drafter
from ..drafts.draft_model import ModelDrafter
from ..drafts.lookahead import Lookahead
from ..drafts.lookup import Lookup, PredictionDrafter
from ..drafts.speculation import DEPTH, Speculation
from ..errors import InvalidRequest
from ..model.generation_config import NO_DEFAULTS
from ..params import Params, Prompt, nth_seed
from ..processors.base import Constraint, Setting
from ..processors.chain import Bounds, Chain, longest_output
from ..processors.registry import constraint_kind
from ..search.beam.endings import Endings
from ..search.beam.generation import Generation
from ..search.prompt_scores import PromptScores
from .builder import BuiltSearch, Checkpoint, ReadPrompt, Resources
from .cost import ResponseSize, check_search_size, most_steps
from .opening import Opening, build_opening
from .shared_parts import SharedParts
from .thought import Thought, refuse_constraining_a_thought, specs_before_marker

_ANSWER_TOKENS = 64  # are left for an output that has no limit of its own


class GenerationBuilder:
    def __init__(
        self, params: Params, resources: Resources, prompts: int, checkpoint: Checkpoint
    ) -> None:
        """So many `prompts` share each response."""
        self._info, self._vocabulary = resources.model.info, resources.model.vocabulary
        self._options, self._registry = resources.options, resources.registry
        self._draft_model, depth = resources.draft_model, resources.options.draft_tokens
        self._draft_depth = DEPTH if depth is None else depth

        defaults = self._info.search if is_free_text(params) else NO_DEFAULTS
        params = self.params = self._checked(defaults.fill(params), params.beam_width is not None)
        steps = most_steps(params, prompts)
        self._shared = SharedParts(
            params, defaults, steps, self._vocabulary, self._registry, checkpoint
        )
        for kind, each in self._shared.kinds.items():
            kind.check_together(list(each.values()))
        self._response = ResponseSize(params, prompts)
        self.first_rows = params.widths[0] if params.uses_beams else params.output_count
        own_ends = () if params.ignore_eos else self._info.end_tokens
        self.end_tokens: Ints = np.array(sorted({*own_ends, *params.stop_token_ids}), np.int64)

    def output_tokens(self, opening: Opening | None) -> int:
        params = self.params
        if params.max_tokens is not None:
            return params.max_tokens
        answer = max(params.default_max_tokens or _ANSWER_TOKENS, params.min_tokens or 0)
        if params.constrain_after is None:
            return answer
        free = _ANSWER_TOKENS if params.max_free_tokens is None else params.max_free_tokens
        return free + len(params.constrain_after.encode(errors="replace")) + answer

    def check(self, prompt: Prompt, tokens: Ints) -> None:
        check_search_size(self.params, self.params.max_tokens or 0, len(tokens))
        refuse_constraining_a_thought(prompt, tokens, self.params, self._vocabulary)

    def opening(self, prompt: Prompt, setting: Setting) -> Opening:
        specs = specs_before_marker(self.params)
        return build_opening(prompt, specs, setting, self._shared.processor)

    def build(self, prompt: ReadPrompt) -> BuiltSearch:
        params, chain = self.params, self._chain(prompt)
        footprint = self._response.add(chain, len(prompt.tokens))
        search, scores = self._search(prompt, chain), None
        if params.prompt_logprobs is not None:
            scores = PromptScores(prompt.tokens, params.prompt_logprobs)
        return BuiltSearch(
            search,
            prompt.setting.history,
            chain.bounds.max_tokens,
            [self._shared.defaults.warning, *(p.warning for p in chain.processors)],
            footprint,
            self._speculation(search, prompt.source, prompt.setting.history),
            scores,
        )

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
        is_same = all(map(is_, specs, params.logits_processors))
        return params if is_same else replace(params, logits_processors=specs)

    def _chain(self, prompt: ReadPrompt) -> Chain:
        info, params, shared, setting = self._info, self.params, self._shared, prompt.setting
        ends, forced_first = self.end_tokens, prompt.start.forced_first
        # transformers forces a text's second token, which the output has only after such a prompt.
        if not info.is_encoder_decoder and prompt.length_as_sent == 1:
            forced_first = shared.defaults.forced_bos_token_id
        marker = params.constrain_after
        thought = Thought(prompt.given, marker, shared, setting) if marker else None
        built = prompt.opening.constraints | (thought.constraints if thought else {})
        specs = params.logits_processors
        processors = [
            *shared.checkpoint_bans(setting, has_forced_first=forced_first is not None),
            *shared.allowed_tokens(setting),
            *(built.get(at) or shared.processor(at, setting) for at in range(len(specs))),
        ]

        for processor in processors:
            processor.check(params)
            # Such an entry may hold any tokens, the model's end included.
            if isinstance(processor, Constraint) and processor.ends_without_token:
                ends = np.array(sorted(set(params.stop_token_ids)), np.int64)
        room = info.context - len(setting.history)
        longest = longest_output(processors, forced_first)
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
        bounds = Bounds(info.vocab_size, ends, min_tokens, max_tokens, forced_first, forced_last)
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

    def _search(self, prompt: ReadPrompt, chain: Chain) -> Generation:
        params, shared, setting = self.params, self._shared, prompt.setting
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
        endings = Endings(chain, shared.text_rules(chain, setting.output_start), params)
        bias, seed = (
            shared.bias if params.logit_bias else None,
            nth_seed(params.seed, prompt.number),
        )
        return Generation(params, chain, endings, setting.history, bias, seed)

    def _speculation(self, search: Generation, source: Ints, history: Ints) -> Speculation:
        options, params, shared = self._options, self.params, self._shared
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


def is_free_text(params: Params) -> bool:
    """Returns whether something is generated, and nothing says which outputs are legal."""
    if params.max_tokens == 0 or params.constrain_after or params.allowed_token_ids is not None:
        return False
    return not any(map(constraint_kind, params.logits_processors))
