"""From `RankParams` to an exact ranking."""

from hashlib import sha256
from typing import Any

import numpy as np

from .. import limits
from ..arrays import NONE, Ints
from ..catalog.query.boosts import read_boosts
from ..catalog.query.caps import CapRules
from ..core.request import Footprint
from ..errors import InvalidEntry, InvalidRequest, NoLegalOutput
from ..jit.records import Struct
from ..params import SCORING_FIELDS, Chat, History, Prompt, RankParams
from ..processors.base import Setting
from ..processors.in_catalog import InCatalog
from ..processors.specs import catalog_spec
from ..results import End
from ..search.rank.ranking import Ranking, RankLimits, RankPlan, RankRules
from ..state import OutputRules
from ..tokenizer.output_start import OutputStart
from .builder import BuiltSearch, ReadPrompt, Resources
from .cost import footprint_of_ranking
from .opening import Opening, build_opening
from .thought import refuse_ranking_a_thought


def _baseline_key(params: RankParams, catalog: InCatalog) -> bytes:
    stored = catalog.scope.as_stored
    if stored.size > limits.BASELINE_ENTRIES:
        raise InvalidRequest(
            f"baseline takes at most {limits.BASELINE_ENTRIES} entries, and there are "
            f"{stored.size}: it scores every one after each prompt. Send fewer, as candidates.",
            "baseline",
        )
    spellings = list(stored.tries) if params.catalog else None
    scoring = [getattr(params, name) for name in SCORING_FIELDS]
    prompts = params.baseline or ()
    # What a history's ids stand for may change with any version.
    version = any(isinstance(p, History) for p in prompts) and (params.catalog, stored.version)
    given = repr([*prompts, scoring, catalog.end, spellings, version])
    return sha256(stored.entries.content_digest + given.encode()).digest()


class _RankedCatalog(InCatalog):
    """Its errors name the fields of a ranking."""

    def __init__(self, setting: Setting, **args: Any) -> None:
        try:
            super().__init__(setting, **args)
        except InvalidEntry as error:
            message = error.message.replace("entries", "candidates", 1)
            raise InvalidRequest(
                message.removesuffix(". skip_unspellable loads the rest"), "candidates"
            ) from error
        except InvalidRequest as error:
            param = {"entries": "candidates", "prefixes": "prefix", None: "prefix"}.get(error.param)
            message = error.message[0].upper() + error.message[1:] if param else error.message
            raise InvalidRequest(message, param or error.param) from error

    def _check_end(self, end: End, setting: Setting) -> None:
        if end != "none" and not len(setting.end_tokens):
            raise InvalidRequest(f'end "{end}" needs an end token, and this model has none.', "end")
        if end == "boundary":
            setting.vocabulary.require_tokenizer('end "boundary"', "end")


class RankingBuilder:
    first_rows = 1

    def __init__(self, params: RankParams, resources: Resources) -> None:
        params.check_entries()
        self.params, self._resources, self._info = params, resources, resources.model.info
        self.end_tokens: Ints = np.array(sorted(self._info.end_tokens), np.int32)
        self._spec = catalog_spec(params)
        # The prompts of one call share these, where their outputs start alike.
        self._catalogs: dict[OutputStart, InCatalog] = {}
        self._plans: dict[tuple[InCatalog, int], tuple[RankPlan, Footprint]] = {}

    def output_tokens(self, opening: Opening | None) -> int:
        """An entry's last token, or its end, is scored but never computed."""
        return _catalog(opening).longest - 1 if opening else 0

    def check(self, prompt: Prompt, tokens: Ints) -> None:
        refuse_ranking_a_thought(prompt, tokens, self._resources.model.vocabulary)

    def opening(self, prompt: Prompt, setting: Setting) -> Opening:
        return build_opening(prompt, [self._spec], setting, self._catalog_for)

    def build(self, prompt: ReadPrompt) -> BuiltSearch:
        catalog, trunk = _catalog(prompt.opening), prompt.setting.history
        # A forced first token costs an entry nothing, so it counts as part of the decoder's prompt.
        if forced := [] if prompt.start.forced_first is None else [prompt.start.forced_first]:
            trunk = np.append(trunk, forced)
        slots = self._resources.slots.capacity - len(prompt.source) - len(trunk) + 1
        self._check_fit(prompt.given, catalog.longest, len(trunk), slots)
        if (key := (catalog, len(forced))) not in self._plans:
            self._plans[key] = (plan := self._plan(*key)), footprint_of_ranking(plan)
        plan, footprint = self._plans[key]
        ranking = Ranking(plan, forced, prompt.setting.output_start.lead, slots)
        return BuiltSearch(ranking, trunk, 0, [catalog.warning], footprint)

    def _catalog_for(self, number: int, setting: Setting) -> InCatalog:
        if (catalog := self._catalogs.get(setting.output_start)) is None:
            catalog = _RankedCatalog(setting, **self._spec["args"])
            self._catalogs[setting.output_start] = catalog
        return catalog

    def _plan(self, catalog: InCatalog, forced: int) -> RankPlan:
        params, scope = self.params, catalog.scope
        rules = RankRules(
            self._output_rules(catalog, forced),
            read_boosts(params.boost, scope),
            CapRules(params.max_per, scope) if params.max_per else None,
            _baseline_key(params, catalog) if params.baseline else None,
        )
        plan = RankPlan(catalog, rules, self._limits(catalog))
        if not plan.count:
            message = "No entry of the catalog is left to rank."
            raise NoLegalOutput(message, scope.narrowed_by)
        if params.baseline:
            self._check_scores_all(plan)
        return plan

    def _limits(self, catalog: InCatalog) -> RankLimits:
        params, size = self.params, catalog.scope.catalog.size
        n = params.n or (limits.RANK_RESULTS if params.catalog is None else 10)
        enough = limits.RANK_ROWS + (size if params.baseline else min(n, size)) * catalog.longest
        rows = params.max_rows or min(enough, limits.MAX_ROWS)
        return RankLimits(n, rows, max(1, self._resources.batch_tokens // 2))

    def _check_scores_all(self, plan: RankPlan) -> None:
        if not plan.scores_all:
            message = (
                f"A baseline scores every entry, and max_rows ({plan.limits.rows}) is too few."
            )
            raise InvalidRequest(message, "max_rows")

    def _output_rules(self, catalog: InCatalog, forced: int) -> Struct:
        rules = Struct(
            OutputRules,
            forced_first=NONE,
            forced_last=NONE,
            tokens_around=forced + (catalog.end == "eos"),
            length_penalty=self.params.length_penalty,
        )
        if catalog.end != "none":
            rules.set(end_tokens=self.end_tokens)
        if catalog.closers is not None:  # A ranking adds up plain end tokens itself.
            rules.set(closers=catalog.closers, ends_at_boundary=True, sums_ends=True)
        return rules

    def _check_fit(self, prompt: Prompt, longest: int, before: int, slots: int) -> None:
        field = "messages" if isinstance(prompt, Chat) else "prompt"
        if before + longest - 1 > self._info.context:
            raise InvalidRequest(
                f"The prompt and the longest entry take {before + longest - 1} tokens, and the "
                f"model's context is {self._info.context}. Shorten the prompt.",
                field,
            )
        if longest > slots:
            raise InvalidRequest(
                "The prompt and the longest entry do not fit the cache of "
                f"{self._resources.slots.capacity} tokens. Shorten the prompt, or raise "
                "--cache-tokens.",
                field,
            )


def _catalog(opening: Opening) -> InCatalog:
    catalog = opening.constraints[0]
    assert isinstance(catalog, InCatalog)
    return catalog
