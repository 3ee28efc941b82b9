"""`--calibrate`: a baseline from a file's own prompts."""

import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from ..engine.errors import HornbeamError
from ..engine.params import Prompt, RankParams

if TYPE_CHECKING:
    from ..engine.engine import Engine

T = TypeVar("T")

_PROMPTS = 64


async def sample_baseline(
    engine: "Engine", lines: Sequence[T], read: Callable[[T], tuple[Prompt, RankParams] | None]
) -> list[Prompt]:
    """Draws the same prompts from the same lines every time. `read` gives a line's ranking, if any.

    A prompt that the engine refuses is passed over, or it would fail every other line too.
    """
    prompts: list[Prompt] = []
    for line in random.Random(0).sample(lines, len(lines)):
        with suppress(HornbeamError):
            if request := read(line):
                [job] = await engine.submit_all([request[0]], replace(request[1], baseline=None))
                job.cancel()
                prompts.append(request[0])
        if len(prompts) == _PROMPTS:
            break
    return prompts


def calibrated(params: RankParams, prompts: list[Prompt]) -> RankParams:
    """A line's own baseline wins, as over any flag."""
    return params if params.baseline or not prompts else replace(params, baseline=prompts)
