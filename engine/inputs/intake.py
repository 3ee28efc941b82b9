"""From prompts and parameters to requests that are known to fit. Never on the engine's thread."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from ..arrays import Ints
from ..cache.prefixes import Namespace
from ..cache.trunk import Trunk
from ..catalog.store import Catalogs
from ..core.request import Request
from ..errors import InvalidRequest
from ..model.batch import EMPTY
from ..params import AnyPrompt, History, Params, Prompt, RankParams
from ..processors.base import Setting
from ..processors.in_catalog import InCatalog
from ..recommender import Recommender
from ..tokenizer.output_start import OutputStart
from .baseline import BaselineBuilder
from .builder import Checkpoint, ReadPrompt, Resources, SearchBuilder
from .generation import GenerationBuilder
from .history import HistoryReader, refuse_history_fields
from .prompts import PromptReader
from .ranking import RankingBuilder


def _go_on() -> None:
    return


class Intake:
    def __init__(self, resources: Resources, recommender: Recommender) -> None:
        self._resources, self._vocabulary = resources, resources.model.vocabulary
        self._prompts = PromptReader(resources.model, resources.slots.capacity)
        self.histories = HistoryReader(resources, recommender, self._prompts)
        self._numbers, self._plain_start = count(1), OutputStart(lead=self._vocabulary.lead)

    def prepare(
        self,
        prompts: Sequence[AnyPrompt],
        params: Params | RankParams,
        tenant: str = "",
        apart: bool = False,
        checkpoint: Checkpoint = _go_on,
    ) -> list[Request]:
        """Returns a request for each prompt. The type of `params` chooses the search.

        Either all the prompts are histories, or none is.
        """
        catalogs, in_response = self._resources.catalogs, 1 if apart else len(prompts)
        plain = [prompt for prompt in prompts if not isinstance(prompt, History)]
        if len(plain) == len(prompts):
            refuse_history_fields(params)
            builder = self._builder(params, in_response, checkpoint)
            return self._prepare(builder, plain, catalogs, tenant, checkpoint)
        requests: list[Request] = []
        for number, history in enumerate(prompts):
            assert isinstance(history, History)
            read = self.histories.read(history, params, catalogs)
            if not number or params.exclude_history:  # Each then has exclusions of its own.
                builder = self._builder(read.params, in_response, checkpoint)
            catalogs = read.catalogs  # All of them are read from one version.
            requests += self._prepare(builder, [read.prompt], catalogs, tenant, checkpoint, number)
            requests[-1].sent_ids = read.ids
        return requests

    def prepare_baseline(
        self,
        params: RankParams,
        numbers: Sequence[int],
        catalog: InCatalog,
        tenant: str,
        checkpoint: Checkpoint,
    ) -> dict[int, Request]:
        """Returns a ranking for each of these prompts of a request's baseline."""
        assert params.baseline
        builder, requests = BaselineBuilder(params, catalog, self._resources), {}
        catalogs = self._resources.catalogs
        if params.catalog is not None:
            catalogs = catalogs.pinned(params.catalog, catalog.scope.as_stored)
        for at in numbers:
            try:
                if isinstance(prompt := params.baseline[at], History):
                    if params.catalog is None:
                        raise InvalidRequest("A history needs catalog here, not candidates.")
                    prompt = self.histories.read(prompt, builder.params, catalogs).prompt
                [requests[at]] = self._prepare(builder, [prompt], catalogs, tenant, checkpoint)
            except InvalidRequest as error:
                raise InvalidRequest(f"baseline[{at}]: {error.message}", "baseline") from error
        return requests

    def _builder(
        self, params: Params | RankParams, prompts: int, checkpoint: Checkpoint
    ) -> SearchBuilder:
        if isinstance(params, RankParams):
            return RankingBuilder(params, self._resources)
        return GenerationBuilder(params, self._resources, prompts, checkpoint)

    def _prepare(
        self,
        builder: SearchBuilder,
        prompts: Sequence[Prompt],
        catalogs: Catalogs,
        tenant: str,
        checkpoint: Checkpoint,
        first_number: int = 0,
    ) -> list[Request]:
        read = []
        for prompt in prompts:
            checkpoint()
            output = builder.output_tokens(None)
            read.append(self._prompts.read(prompt, builder.params, builder.first_rows, output))
            builder.check(prompt, read[-1])
        requests, namespace = [], Namespace.of(tenant, builder.params.cache_salt)
        for number, (prompt, tokens) in enumerate(zip(prompts, read, strict=True), first_number):
            checkpoint()
            joined = self._join(builder, number, prompt, tokens, catalogs)
            requests.append(self._request(builder, joined, namespace))
        return requests

    def _join(
        self, builder: SearchBuilder, number: int, prompt: Prompt, tokens: Ints, catalogs: Catalogs
    ) -> ReadPrompt:
        """Finds where the output starts, which may change the prompt's last tokens."""
        params, vocabulary, length = builder.params, self._vocabulary, len(tokens)
        start = self._prompts.start(prompt, params)
        history = tokens if start.token is None else np.array([start.token])
        setting = Setting(
            next(self._numbers),
            vocabulary,
            history,
            builder.end_tokens,
            self._plain_start,
            catalogs,
        )
        opening = builder.opening(prompt, setting)
        output = builder.output_tokens(opening)
        tokens = self._prompts.read_at(
            opening.output_start, prompt, tokens, params, builder.first_rows, output
        )
        source, history = (EMPTY, tokens) if start.token is None else (tokens, history)
        setting = replace(setting, history=history, output_start=opening.output_start)
        return ReadPrompt(number, prompt, length, tokens, source, start, setting, opening)

    def _request(self, builder: SearchBuilder, prompt: ReadPrompt, namespace: Namespace) -> Request:
        built, resources = builder.build(prompt), self._resources
        # A cached prefix has no logits to score, and a decoder's keys depend on the encoder's.
        may_share = not (built.prompt_scores or len(prompt.source))
        trunk = Trunk(
            built.search.state,
            resources.slots,
            built.trunk,
            built.trunk_growth,
            source=prompt.source,
            namespace=namespace if may_share and resources.options.enable_prefix_cache else None,
        )
        request = Request(
            prompt.tokens, trunk, built.search, built.speculation, built.prompt_scores
        )
        request.warning = " ".join(filter(None, [prompt.start.warning, *built.warnings])) or None
        request.footprint = built.footprint
        return request
