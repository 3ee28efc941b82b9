"""The constraints that say how an output begins. They decide together where it does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..params import Prompt
from ..processors.base import Constraint, Processor, Setting
from ..processors.registry import is_constraint
from ..processors.specs import Spec, name_of
from ..tokenizer.output_start import OutputStart, find_output_start

# None of them reads the prompt's tokens, so they can be built before those are settled.
_OPENERS = ("catalog", "force_prefix", "grammar", "json_schema", "regex")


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
    """Of the output, or of its part after `marker`. `build` takes an index into `specs`.

    The place of `setting` stands if no constraint needs one.
    """
    openers = [at for at, spec in enumerate(specs) if name_of(spec) in _OPENERS]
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
    if marker is None and sum(map(is_constraint, specs)) == 1:
        [only] = built.values()
        assert isinstance(only, Constraint)
        if (output_start := output_start.before(only.beginnings, setting.vocabulary)).is_healed:
            built = build_for(output_start, openers)
    return Opening(output_start, built)
