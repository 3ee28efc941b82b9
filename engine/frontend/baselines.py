"""Computes each baseline once, by ranking its prompts, and keeps the recent ones."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .. import limits
from ..core.request import Request
from ..inputs.cost import HEAVY, Cost
from ..inputs.intake import Intake
from ..params import RankParams
from ..processors.in_catalog import InCatalog
from ..search.rank.baseline import Baseline
from ..search.rank.ranking import Ranking
from .admission import Admission
from .blocking import for_each
from .budget import ByteBudget
from .job import Job

# A baseline's prompts run together, up to so many of them, or until they rank so many entries.
_PROMPTS_AT_ONCE, _ENTRIES_AT_ONCE = 8, 1024


@dataclass(eq=False)
class _Kept:
    baseline: Baseline
    users: int = 0  # the requests that compute it, or wait for it
    # Room for one is a lock. Unlike asyncio's, it serves the requests of several event loops.
    turn: ByteBudget = field(default_factory=lambda: ByteBudget(1))


class Baselines:
    """The requests that need one baseline take turns at it. If one is cancelled, the next goes on
    from the prompts that it had finished.
    """

    def __init__(
        self, intake: Intake, admission: Admission, start: Callable[[Request], Job[Any]]
    ) -> None:
        self._intake, self._admission, self._start = intake, admission, start
        self._kept = OrderedDict[Hashable, _Kept]()  # the least recently used first
        self._memory = ByteBudget(limits.BASELINE_BYTES)  # for those that are being computed
        self._lock, self.nbytes = threading.RLock(), 0
        # These take no places in the queue. The requests that wait for them have theirs.
        self.rankings: set[Request] = set()
        self.version = 0  # of the weights

    def forget(self) -> None:
        """Starts afresh for new weights. A baseline that is in use goes when its users do."""
        with self._lock:
            self._kept.clear()
            self.version, self.nbytes = self.version + 1, 0

    async def attach(self, params: RankParams, tenant: str, requests: Sequence[Request]) -> None:
        """Gives each request's ranking its baseline."""
        for request in requests:
            ranking = request.search
            assert isinstance(ranking, Ranking) and params.baseline
            shape = len(params.baseline), ranking.catalog.scope.catalog.size
            with self._using((tenant, ranking.rules.baseline_key), *shape) as kept:
                if kept.baseline.missing:
                    with await kept.turn.take(1):
                        await self._complete(kept.baseline, params, ranking.catalog, tenant)
                ranking.baseline = kept.baseline

    async def _complete(
        self, baseline: Baseline, params: RankParams, catalog: InCatalog, tenant: str
    ) -> None:
        async def rank(number: int) -> None:
            self.rankings.add(request := waiting.pop(number))
            try:
                baseline.record(number, *await self._start(request).result())
            finally:
                self.rankings.remove(request)

        if numbers := sorted(baseline.missing):
            prepare = partial(self._intake.prepare_baseline, params, numbers, catalog, tenant)
            at_once = min(_PROMPTS_AT_ONCE, 1 + _ENTRIES_AT_ONCE // catalog.scope.catalog.size)
            with await self._memory.take(baseline.nbytes):
                waiting = await self._admission.in_lane(prepare, Cost(HEAVY))
                await for_each(numbers, rank, at_once)

    @contextmanager
    def _using(self, key: Hashable, prompts: int, entries: int) -> Iterator[_Kept]:
        """A baseline counts toward `nbytes` while nobody uses it, and only then can it be dropped.

        One that has got nowhere, as after a bad prompt, is dropped at once and pushes out no other.
        """
        with self._lock:
            if (kept := self._kept.get(key)) is None:
                kept = self._kept[key] = _Kept(Baseline(prompts, entries))
            elif not kept.users:
                self.nbytes -= kept.baseline.nbytes
            kept.users += 1
        try:
            yield kept
        finally:
            with self._lock:
                kept.users -= 1
                if not kept.users and self._kept.get(key) is kept:
                    self._put_back(key, kept)

    def _put_back(self, key: Hashable, kept: _Kept) -> None:
        del self._kept[key]
        if not kept.baseline.is_blank:
            self._kept[key] = kept
            self.nbytes += kept.baseline.nbytes
        while self.nbytes > limits.BASELINE_BYTES:
            oldest = next(key for key, other in self._kept.items() if not other.users)
            self.nbytes -= self._kept.pop(oldest).baseline.nbytes
