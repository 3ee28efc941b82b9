"""From a prompt and `RankParams` to a request. Never on the engine's thread."""

import numpy as np

from .. import limits
from ..arrays import NONE
from ..cache.prefixes import Namespace
from ..cache.slots import Slots
from ..cache.trunk import Trunk
from ..catalog.query.boosts import read_boosts
from ..catalog.query.scope import Query, Scope
from ..catalog.store import Catalogs
from ..core.request import Request
from ..errors import InvalidEntry, InvalidRequest, NoLegalOutput
from ..kernels.devices import choose_batch_limits
from ..model.batch import EMPTY
from ..model.loaded import Model
from ..options import Options
from ..outputs.ranking import RankReport
from ..params import Chat, Prompt, RankParams
from ..processors.text import TextRules
from ..results import End
from ..search.rank.ranking import Budget, Ranking, warm_up
from ..tokenizer.output_start import OutputStart, find_output_start
from .prompts import PromptReader
from .thought import refuse_ranking_a_thought


class RankIntake:
    def __init__(self, model: Model, slots: Slots, catalogs: Catalogs, options: Options) -> None:
        self._info, self._vocabulary = model.info, model.vocabulary
        self._slots, self._catalogs, self._options = slots, catalogs, options
        self._rows_in_a_pass = max(1, choose_batch_limits(model.device, options).batch_tokens // 2)
        self._prompts = PromptReader(model, slots.capacity)

    def is_ready_for(self, params: RankParams) -> bool:
        """Whether nothing has to be compiled, built or scanned first."""
        if params.filter is not None or params.boost:
            return False
        if params.catalog is None or not warm_up.cache_info().currsize:
            return False
        return self._catalogs.get(params.catalog).is_ready_to_rank

    def prepare(
        self, prompt: Prompt, params: RankParams, tenant: str = ""
    ) -> tuple[Request, RankReport]:
        info, vocabulary = self._info, self._vocabulary
        tokens = self._prompts.read(prompt, params, step=1, output=0)
        refuse_ranking_a_thought(prompt, tokens, vocabulary)
        start, output_start = (
            self._prompts.start(prompt, params),
            find_output_start(prompt, vocabulary),
        )
        scope = self._scope(params, output_start)
        output_start = output_start if scope.fits_start else output_start.as_given
        if (healed := output_start.before(scope.beginnings(output_start), vocabulary)).is_healed:
            output_start, scope = healed, self._scope(params, healed)
        end = self._end(params, output_start, scope)
        path = scope.trie.longest + (end != "none")  # the rows of the longest entry
        tokens = self._prompts.read_at(
            output_start, prompt, tokens, params, step=1, output=path - 1
        )

        # A forced first token costs an entry nothing, so it counts as part of the decoder's prompt.
        forced = [] if start.forced_first is None else [start.forced_first]
        source, history = EMPTY, tokens
        if start.token is not None:
            source, history = tokens, np.array([start.token, *forced])
        count = params.n or (limits.RANK_RESULTS if params.catalog is None else 10)
        slots = self._slots.capacity - len(source) - len(history) + 1
        self._check_fit(prompt, path, len(history), slots)
        enough = limits.RANK_ROWS + min(count, scope.catalog.size) * path
        rows = params.max_rows or min(enough, limits.MAX_ROWS)
        budget = Budget(rows, self._rows_in_a_pass, slots)

        warm_up()
        boosting = read_boosts(params.boost, scope)
        ranking = Ranking(scope.view(end != "none"), scope.aliases(), boosting, count, budget)
        if not ranking.entries:
            raise NoLegalOutput("No entry of the catalog is left to rank.", scope.narrowed_by)
        if ranking.count * path > limits.RESPONSE_VALUES:
            message = f"The results could hold more than {limits.RESPONSE_VALUES} tokens. Lower n."
            raise InvalidRequest(message, "n")
        ends = np.unique(np.array(() if end == "none" else info.end_tokens, np.int32))
        ranking.state.refer(end_tokens=ends)
        if end == "boundary":
            ranking.state.refer(closers=vocabulary.closers(output_start.closers))
        ranking.state.set(
            length_penalty=params.length_penalty,
            tokens_around=len(forced) + (end == "eos"),
            ends_at_boundary=end == "boundary",
            sums_ends=end == "boundary",  # Its frontier adds up plain end tokens itself.
            forced_first=NONE,
            forced_last=NONE,
            top_logprobs=NONE,
        )

        shares = self._options.enable_prefix_cache and not len(source)
        namespace = Namespace.of(tenant, params.cache_salt) if shares else None
        trunk = Trunk(ranking.state, self._slots, history, 0, source=source, namespace=namespace)
        request = Request(tokens, trunk, ranking)
        request.warning = " ".join(filter(None, [start.warning, scope.warning])) or None
        text = TextRules(
            vocabulary.showing(vocabulary.special_markers), output_start.lead.encode(), ()
        )
        return request, RankReport(request, ranking, scope.catalog, scope.trie, end, text, forced)

    def _scope(self, params: RankParams, output_start: OutputStart) -> Scope:
        query = Query(
            name=params.catalog,
            entries=params.candidates,
            prefix=params.prefix,
            include=None if params.include is None else list(params.include),
            exclude=list(params.exclude),
            filter=params.filter,
        )
        try:
            return Scope(query, self._catalogs, output_start)
        except InvalidEntry as error:
            message = error.message.replace("entries", "candidates", 1)
            raise InvalidRequest(
                message.removesuffix(". skip_unspellable loads the rest"), "candidates"
            ) from error
        except InvalidRequest as error:
            param = {"entries": "candidates", "prefixes": "prefix", None: "prefix"}.get(error.param)
            message = error.message[0].upper() + error.message[1:] if param else error.message
            raise InvalidRequest(message, param or error.param) from error

    def _end(self, params: RankParams, output_start: OutputStart, scope: Scope) -> End:
        end = scope.end(params.end, output_start)
        if end != "none" and not self._info.end_tokens:
            raise InvalidRequest(f'end "{end}" needs an end token, and this model has none.', "end")
        if end == "boundary":
            self._vocabulary.require_tokenizer('end "boundary"', "end")
        return end

    def _check_fit(self, prompt: Prompt, path: int, before: int, slots: int) -> None:
        field = "messages" if isinstance(prompt, Chat) else "prompt"
        if before + path - 1 > self._info.context:
            raise InvalidRequest(
                f"The prompt and the longest entry take {before + path - 1} tokens, and the "
                f"model's context is {self._info.context}. Shorten the prompt.",
                field,
            )
        if path > slots:
            raise InvalidRequest(
                f"The prompt and the longest entry do not fit the cache of {self._slots.capacity} "
                "tokens. Shorten the prompt, or raise --cache-tokens.",
                field,
            )
