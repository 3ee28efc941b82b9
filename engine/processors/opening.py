"""The constraints that say how an output begins. They decide together where it does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..model.place import Place, find_place
from ..params import Prompt
from .base import Constraint, Processor, Setting
from .specs import Spec, name_of

# None of them reads the prompt's tokens, so they can be built before those are settled.
_OPENERS = ("catalog", "force_prefix", "grammar", "json_schema", "regex")


@dataclass(frozen=True)
class Opening:
    place: Place
    constraints: dict[int, Processor]  # by their index in `logits_processors`


def build_opening(
    prompt: Prompt,
    specs: Sequence[Spec],
    setting: Setting,
    build: Callable[[int, Setting], Processor],
) -> Opening:
    """`setting` has the place as given, which stands if no constraint needs another.

    `build` takes an index into `specs`.
    """
    openers = [at for at, spec in enumerate(specs) if name_of(spec) in _OPENERS]
    if not openers:
        return Opening(setting.place, {})
    place = find_place(prompt, setting.vocabulary)
    built = {at: build(at, replace(setting, place=place)) for at in openers}
    fitting = [at for at, it in built.items() if isinstance(it, Constraint) and it.fits_place]
    moves_space = place.lead != setting.place.lead or place.prompt is not None
    if len(fitting) == len(built) or not moves_space:
        return Opening(place, built)
    return Opening(setting.place, built | {at: build(at, setting) for at in fitting})
