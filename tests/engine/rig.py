"""The engine without its thread: a test takes each step itself, so every batch is known."""

import math
from functools import cache, partial
from itertools import cycle

from hornbeam.engine import HornbeamError, Options, Params, RankParams
from hornbeam.engine.catalog.store import Catalogs
from hornbeam.engine.core.step import Core
from hornbeam.engine.inputs.builder import Resources
from hornbeam.engine.inputs.intake import Intake
from hornbeam.engine.model.loaded import Model
from hornbeam.engine.model.loading import load_model
from hornbeam.engine.model.memory import piece_rows
from hornbeam.engine.outputs.report import report_on
from hornbeam.engine.outputs.streaming import StreamDetokenizer
from hornbeam.engine.processors.registry import Registry
from hornbeam.engine.recommender import Recommender
from hornbeam.engine.search.base import BeamSnapshot

_MOST_STEPS = 5000  # turns a hang into a failure
_LOADING = ("device", "dtype", "quantize", "enable_model_kernels", "enable_generation_config")


class Rig:
    """`options` are fields of `Options`. Rigs share loaded weights, so a new one costs little."""

    def __init__(self, model, **options):
        options = Options(**{"device": "cpu", "dtype": "float64", "cache_tokens": 4096} | options)
        draft = _model(options.draft_model, options) if options.draft_model else None
        self.core = core = Core(_model(model, options), options, draft)
        self.info, self.vocabulary = core.model.info, core.model.vocabulary
        self.stats = core.scheduler.stats
        self.catalogs = Catalogs(self.vocabulary, options.max_catalog_bytes)
        registry = Registry(options.plugins)
        self.intake = Intake(Resources.of(core, registry, self.catalogs, options), Recommender())

    def generate(self, prompt, **params):
        """One request's `Result`; `params` are fields of `Params`."""
        request = self.add(prompt, **params)
        self.run()
        return self.result(request)

    def rank(self, prompt, **params):
        """One request's `RankResult`; `params` are fields of `RankParams`."""
        result = self.add_rank(prompt, **params)
        self.run()
        return result()

    def add_rank(self, prompt, **params):
        """A function that gives the result, once the engine has run."""
        [request] = self.intake.prepare([prompt], RankParams(**params))
        self.core.scheduler.add(request)
        return partial(self.result, request)

    def generate_all(self, requests):
        """Runs (prompt, params) pairs together. Each gives its `Result`, or its error."""
        added = [self.add(prompt, **params) for prompt, params in requests]
        self.run()
        return [self.outcome(request) for request in added]

    def stream(self, prompt, reads=(True,), **params):
        """The progress before the request's end, the progress after it, and the result.

        `reads` says, over and over, which snapshots the reader finds time for.
        """
        request, reads = self.add(prompt, **params), cycle(reads)
        request.streams, detokenizer, early = (
            True,
            StreamDetokenizer(report_on(request, self.vocabulary)),
            [],
        )
        while not request.is_over:
            for owner, update in self.step():
                if owner is request and isinstance(update, BeamSnapshot) and next(reads):
                    early += detokenizer.advance(update)
        result = self.result(request)
        return early, list(detokenizer.finish(result)), result

    def add(self, prompt, **params):
        [request] = self.intake.prepare([prompt], Params(**params))
        self.core.scheduler.add(request)
        return request

    def step(self, count=1):
        return [update for _ in range(count) for update in self.core.step()]

    def run(self):
        for _ in range(_MOST_STEPS):
            if self.core.scheduler.idle:
                return
            self.step()
        raise AssertionError("The engine never went idle.")

    def result(self, request):
        if request.error:
            raise request.error
        return report_on(request, self.vocabulary).result()

    def outcome(self, request):
        try:
            return self.result(request)
        except HornbeamError as error:
            return error


def processor(name, /, **args):
    """An item of `logits_processors`."""
    return {"name": name, "args": args}


def _model(name, options):
    loaded = load_once(name, **{field: getattr(options, field) for field in _LOADING})
    rows = piece_rows(loaded.info, options)
    parts = loaded.info, loaded.vocabulary, loaded.runner, loaded.weights, loaded.source
    model = Model(*parts, options.cache_tokens, rows)
    for layer in model.cache:  # Reading a slot that nobody wrote spoils the answer.
        layer.fill_(math.nan)
    return model


@cache
def load_once(name, **options):
    return load_model(name, Options(enable_cuda_graphs=False, cache_tokens=1, **options))
