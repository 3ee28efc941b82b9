"""Computes each baseline once, by ranking its prompts, and keeps the recent ones."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from .. import limits
from ..catalog.catalog import Catalog
from ..core.request import Request
from ..errors import InvalidRequest, NoLegalOutput
from ..inputs.builder import Checkpoint
from ..inputs.intake import Intake
from ..inputs.ranking import baseline_params
from ..params import RankParams
from ..results import RankResult
from ..search.rank.baseline import Baseline
from ..search.rank.ranking import Ranking
from .admission import Admission
from .blocking import for_each
from .budget import ByteBudget
from .cost import HEAVY, Cost
from .job import Job

_ENTRIES_AT_ONCE = 1024  # Prompts run together until they rank about so many entries in all.
_OVERHEAD = 4096  # bytes for a baseline's objects


@dataclass(frozen=True)
class _Kept:
    baseline: Baseline
    nbytes: int
    turn: ByteBudget = field(default_factory=lambda: ByteBudget(1))  # a lock for any event loop


class Baselines:
    """The requests that need one baseline take turns at it. If one is cancelled, the next goes on
    from the prompts that it had finished.
    """

    def __init__(
        self, intake: Intake, admission: Admission, start: Callable[[Request], Job[RankResult]]
    ) -> None:
        self._intake, self._admission, self._start = intake, admission, start
        self._kept = OrderedDict[Hashable, _Kept]()  # the least recently used first
        self._lock, self.nbytes = threading.Lock(), 0

    async def attach(self, params: RankParams, tenant: str, requests: Sequence[Request]) -> None:
        """Gives each request's ranking its baseline."""
        for request in requests:
            ranking = request.search
            assert isinstance(ranking, Ranking)
            key, catalog = (tenant, ranking.rules.baseline_key), ranking.catalog.scope.catalog
            kept = self._find(key, len(params.baseline or ()), catalog.size)
            if kept.baseline.missing:
                turn = await kept.turn.take(1)
                try:
                    await self._complete(kept.baseline, params, catalog, tenant)
                except (InvalidRequest, NoLegalOutput) as error:
                    raise InvalidRequest(f"baseline: {error.message}", "baseline") from error
                finally:
                    turn.release()
                    self._trim(key, kept)
            ranking.baseline = kept.baseline

    async def _complete(
        self, baseline: Baseline, params: RankParams, catalog: Catalog, tenant: str
    ) -> None:
        if not (numbers := sorted(baseline.missing)):
            return

        def prepare(checkpoint: Checkpoint) -> dict[int, Request]:
            assert params.baseline
            prompts, whole = [params.baseline[n] for n in numbers], baseline_params(params, catalog)
            requests = self._intake.prepare(prompts, whole, tenant, checkpoint)
            return dict(zip(numbers, requests, strict=True))

        async def rank(number: int) -> None:
            ranking = await self._start(waiting.pop(number)).result()
            if len(results := ranking.results) < catalog.size and ranking.warning:
                raise InvalidRequest(ranking.warning)
            entries = np.array([result.entry for result in results], np.int64)
            baseline.record(number, entries, [r.logprob for r in results])

        # These take no places in the queue: the requests that wait for them may have filled it.
        waiting = await self._admission.in_lane(prepare, Cost(HEAVY))
        await for_each(numbers, rank, min(len(numbers), 1 + _ENTRIES_AT_ONCE // catalog.size))

    def _find(self, key: Hashable, prompts: int, entries: int) -> _Kept:
        with self._lock:
            if key not in self._kept:
                nbytes = _OVERHEAD + Baseline.bytes_for(prompts, entries)
                self._kept[key] = _Kept(Baseline(prompts, entries), nbytes)
                self.nbytes += nbytes
            self._kept.move_to_end(key)
            return self._kept[key]

    def _trim(self, key: Hashable, newest: _Kept) -> None:
        """A baseline that has got nowhere, as after a bad prompt, pushes out no other."""
        with self._lock:
            if len(newest.baseline.missing) == len(newest.baseline.logprobs) and key in self._kept:
                self.nbytes -= self._kept.pop(key).nbytes
            while self.nbytes > limits.BASELINE_BYTES:
                self.nbytes -= self._kept.popitem(last=False)[1].nbytes
