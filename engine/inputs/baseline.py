"""The rankings that make a baseline: each scores all the entries after one of its prompts."""

from dataclasses import replace

from .. import limits
from ..errors import InvalidRequest
from ..params import RankParams
from ..processors.base import Setting
from ..processors.in_catalog import InCatalog
from ..search.rank.ranking import RankPlan, RankRules
from .builder import Resources
from .ranking import RankingBuilder


class BaselineBuilder(RankingBuilder):
    def __init__(self, params: RankParams, catalog: InCatalog, resources: Resources) -> None:
        """`params` and `catalog` are those of the request that needs the baseline."""
        whole = replace(params.scoring(), n=limits.RANK_RESULTS, max_rows=params.max_rows)
        super().__init__(whole, resources)
        self._end = catalog.end

    def _catalog_for(self, number: int, setting: Setting) -> InCatalog:
        catalog = super()._catalog_for(number, setting)
        if catalog.end != self._end:
            raise InvalidRequest(
                f'Entries end in "{catalog.end}" after it, and in "{self._end}" after the '
                "request's prompt. Make both chats or both text, or set end."
            )
        return catalog

    def _plan(self, catalog: InCatalog, forced: int) -> RankPlan:
        rules = RankRules(self._output_rules(catalog, forced), keeps_aliases_apart=True)
        plan = RankPlan(catalog, rules, self._limits(catalog))
        self._check_scores_all(plan)
        return plan
