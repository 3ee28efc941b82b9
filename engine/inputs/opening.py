"""The constraints that say how an output begins. They decide together where it does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..params import Prompt
from ..processors.base import Constraint, Processor, Setting
from ..processors.registry import constraint_kind
from ..processors.specs import Spec
from ..tokenizer.output_start import OutputStart, find_output_start


@dataclass(frozen=True)
class Opening:
    output_start: OutputStart
    constraints: dict[int, Processor]  # by their index in `logits_processors`


def build_opening(
    prompt: Prompt,
    specs: Sequence[Spec],
    setting: Setting,
    build: Callable[[int, Setting], Processor],
    marker: str | None = None,
) -> Opening:
    """Builds the constraints that open the output, or its part after `marker`, and finds where it
    starts. `build` takes an index into `specs`.

    If there are no such constraints, the output starts where `setting` says.
    """
    kinds = {at: kind for at, spec in enumerate(specs) if (kind := constraint_kind(spec))}
    openers = [at for at, kind in kinds.items() if kind.opens_output]
    if not openers:
        return Opening(setting.output_start, {})

    def build_for(output_start: OutputStart, indices: list[int]) -> dict[int, Processor]:
        return {at: build(at, replace(setting, output_start=output_start)) for at in indices}

    built = build_for(
        output_start := find_output_start(prompt, setting.vocabulary, marker), openers
    )
    fitting = [at for at, it in built.items() if isinstance(it, Constraint) and it.fits_start]
    if len(fitting) < len(built) and output_start.fallback:
        built |= build_for(output_start := output_start.as_given, fitting)
    # Another constraint would take the prompt's end for output. A marker's tokens are the model's.
    if marker is None and len(kinds) == 1:
        [only] = built.values()
        assert isinstance(only, Constraint)
        if (output_start := output_start.healed(only.beginnings, setting.vocabulary)).is_healed:
            built = build_for(output_start, openers)
    return Opening(output_start, built)
