"""`--calibrate`: a baseline from a file's own prompts."""

import asyncio
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from ..engine.errors import HornbeamError, InvalidRequest
from ..engine.params import AnyPrompt, RankParams

if TYPE_CHECKING:
    from ..engine.engine import Engine

T = TypeVar("T")

_PROMPTS = 64


class Calibration:
    """Draws the same prompts from the same lines every time."""

    def __init__(
        self,
        engine: "Engine",
        lines: Sequence[T],
        read: Callable[[T], tuple[AnyPrompt, RankParams] | None],
    ) -> None:
        """`read` gives a line's ranking, if it is one."""
        self._engine, self._drawn = engine, list[AnyPrompt]()
        self._baselines: dict[str, list[AnyPrompt]] = {}  # by the entries, and how they are scored
        self._lock = asyncio.Lock()
        for line in random.Random(0).sample(lines, len(lines)):
            with suppress(HornbeamError):
                self._drawn += [request[0]] if (request := read(line)) else []
            if len(self._drawn) == 2 * _PROMPTS:  # Half are spares.
                break

    async def apply(self, prompt: AnyPrompt, params: RankParams) -> RankParams:
        """Returns a line's `params` with a baseline. Its own wins, as over any flag."""
        if params.baseline:
            return params
        async with self._lock:
            if (key := repr(scoring := params.scoring())) not in self._baselines:
                await self._check(prompt, params)
                self._baselines[key] = await self._usable(scoring)
        if all(other == self._baselines[key][0] for other in self._baselines[key]):
            raise InvalidRequest(
                "--calibrate needs at least two different prompts that it can rank."
            )
        return replace(params, baseline=self._baselines[key])

    async def _usable(self, scoring: RankParams) -> list[AnyPrompt]:
        """Passes over a prompt that the engine refuses, or it would fail every other line too."""
        prompts: list[AnyPrompt] = []
        for prompt in self._drawn:
            with suppress(HornbeamError):
                await self._check(prompt, scoring)
                prompts.append(prompt)
            if len(prompts) == _PROMPTS:
                break
        return prompts

    async def _check(self, prompt: AnyPrompt, params: RankParams) -> None:
        [job] = await self._engine.submit_all([prompt], params)
        job.cancel()
